/* The one structure that every report is made from. */
#ifndef SC_VERDICT_VERDICT_H
#define SC_VERDICT_VERDICT_H

#include "verdict/decide.h"

typedef struct {
    const char *label, *text;
} sc_fact;

/* One compared tensor, in the model's order. */
typedef struct {
    const char *tensor;
    int64_t step;
    sc_phase phase;
    double error, noise, limit;
    const char *block; /* the repeated layer that holds it, or NULL */
    bool alone;        /* from the step in which each block ran alone */
} sc_reading;

/* One step of a curve; NaN where a run has no value. */
typedef struct {
    int64_t step;
    double ref_loss, test_loss, ref_norm, test_norm;
    double loss_factor; /* the part of test_loss over ref_loss that the layout could explain; 0 if unknown */
} sc_curve_point;

/* The first wrong tensor in coarse cells: each cell's error, relative to the tensor's typical value. */
typedef struct {
    const char *tensor;
    int rows, columns;
    int64_t tensor_rows, tensor_columns;
    double *cells;                               /* NaN where nothing was compared */
    SC_VEC(int64_t) row_borders, column_borders; /* where shards meet, in the tensor's own rows and columns */
    const char *part;                            /* such as "The input of", or NULL for the tensor itself */
    bool activation;                             /* its rows are tokens or samples */
} sc_heat_map;

/* A cause's signed part of the first loss gap, test less reference. */
typedef struct {
    const char *cause;
    double loss_gap;
} sc_share;

/* How large a fault could have hidden: relative limits, over all gradients or other compared tensors. */
typedef struct {
    const char *tensor; /* with the worst; NULL if there is no resolution */
    double median, worst;
    double factor; /* the smallest that would be found on any one gradient; NaN where there are none */
    double between_blocks; /* the ordinary steps' median, where the bypassed step set the others; else 0 */
} sc_resolution;

typedef enum { SC_NOT_TESTED, SC_PASSED, SC_FAILED } sc_outcome;
typedef struct {
    const char *name;
    sc_outcome outcome;
} sc_check_outcome;

/* One of an audit's. `text` says what it showed, or why it does not apply. */
typedef struct {
    const char *name;
    sc_outcome outcome;
    const char *text;
} sc_probe;

struct sc_verdict {
    sc_arena arena; /* owns everything below */
    sc_answer answer;
    const char *summary;
    const char *evidence;      /* "tensors", "sketches" or "logs" */
    const char *ref, *test;    /* what was compared: commands or paths */
    sc_findings findings;      /* the first cause comes first */
    SC_VEC(sc_fact) facts;     /* the evidence, a line each */
    sc_strings notes;          /* what was not compared, and what weakens the evidence */
    const char *next;          /* the next step where no finding gives one */
    double parameter_coverage; /* 0 to 1; NaN where there are no parameters to cover */
    sc_strings unmatched;
    sc_strings uncompared;    /* buffers and untrained weights that were not shown to agree */
    sc_resolution resolution; /* where the runs agree */
    SC_VEC(sc_check_outcome) checks;
    SC_VEC(sc_probe) probes; /* of an audit, which has no reference and so cannot show `rounding` */
    SC_VEC(sc_reading) readings;
    SC_VEC(sc_curve_point) curve;
    sc_heat_map *heat_map;
    SC_VEC(sc_share) shares;            /* in after_alignment */
    sc_strings switched_off;            /* in after_alignment: what pinning replaced, and so did not test */
    struct sc_verdict *after_alignment; /* owned */
};

sc_verdict *sc_verdict_new(const char *evidence); /* under sc_guard() */
/* A copy that may be added to and decided again, and shares the rest with `verdict`. NULL stays NULL. */
sc_verdict *sc_verdict_borrow(const sc_verdict *verdict);
void sc_verdict_free_with(sc_arena *arena, sc_verdict *verdict);

/* Replaces the verdict's findings with those that count, and sets its answer: see sc_decide(). */
sc_decision sc_verdict_decide(sc_verdict *verdict, bool complete);
SC_PRINTF(3, 4) void sc_verdict_fact(sc_verdict *verdict, const char *label, const char *text, ...);
SC_PRINTF(2, 3) void sc_verdict_note(sc_verdict *verdict, const char *text, ...); /* repeats are dropped */

const char *sc_answer_name(sc_answer answer);
const char *sc_probe_outcome_name(sc_outcome outcome);
static inline bool sc_is_clean(sc_answer answer) { return answer == SC_ROUNDING || answer == SC_CONSISTENT; }

#endif
