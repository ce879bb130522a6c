/* The probes of an audit, one a file. Each reads the run, and adds what it sees to a list of its own. */
#ifndef SC_AUDIT_PROBES_H
#define SC_AUDIT_PROBES_H

#include "audit/run.h"
#include "trace/trace.h"
#include "verdict/verdict.h"

/* Relative gaps between weights in the loss, for both parts of the probe of dealing. */
#define SC_UNEVEN_WEIGHT 0.01 /* beyond this, parts of a batch count differently */
#define SC_EXACT_WEIGHT 3e-3  /* within this, a weight fits a formula */

/* What finite differences showed. */
typedef struct {
    int step;
    double factor;   /* of the whole gradient on the slope of the ranks' losses; NaN unless they agree */
    bool *repeats;   /* by rank: its terms are a lower rank's, to the bit */
    bool inexact;    /* some terms were taken for copies, but not to the bit */
    int closer_look; /* directions that would place or settle a failure, or 0 */
} sc_slopes;

typedef struct {
    const sc_audited *run;
    const sc_trace *code; /* or NULL */
    sc_findings *out;
    sc_slopes slopes; /* from the probe of the gradient on */
    sc_text passed;   /* what the current probe has shown */
    sc_text skipped;  /* and why it could show no more */
} sc_probing;

void sc_probe_copies(sc_probing *self);
void sc_probe_gradient(sc_probing *self);
void sc_probe_update(sc_probing *self);
void sc_probe_dealing(sc_probing *self);
void sc_probe_leaks(sc_probing *self);
void sc_probe_repeat(sc_probing *self);

/* Parts of the probe of copies. Each says whether it had anything to test. */
bool sc_probe_weights(sc_probing *self);
/* Part of the probe of dealing. */
void sc_probe_rows(sc_probing *self);
/* Whether a replay showed that no row sees another, and whether the model predicts the next token. */
bool sc_rows_are_apart(const sc_audited *run, const sc_audit_rank *rank, bool *causal);
bool sc_mixes_by_design(const sc_json *call); /* rows, to judge by its names */
static inline double sc_forward_noise(const sc_audited *run) { return run->narrow ? 0.03 : 1e-4; }
/* The first call that a replay did not repeat within rounding, or NULL. */
const sc_json *sc_unrepeated_call(const sc_audited *run);
/* A weight whose gradient was changed after backward by more than a reduction and one factor, or NULL. */
const sc_held *sc_edited_gradient(const sc_audited *run, int step);

/* A trace with no tensors: only the modules, and the lines that called them. NULL if those do not fit. */
const sc_trace *sc_audited_code(const sc_audited *run, const char *folder);
void sc_audit_sources(const sc_probing *self, sc_findings *findings);

SC_PRINTF(2, 3) void sc_add_clause(sc_text *text, const char *clause, ...);
void sc_add_ranks(sc_findings *out, sc_finding *finding, const sc_audit_rank *a, const sc_audit_rank *b);
bool sc_is_expert(const char *name);
static inline const char *sc_holder_name(const sc_held *weight) {
    return weight->layer && *weight->layer->name ? weight->layer->name : weight->name;
}

#endif
