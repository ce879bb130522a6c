/* What the parts of the judge share while they weigh two traces. */
#ifndef SC_JUDGE_TRIAL_H
#define SC_JUDGE_TRIAL_H

#include "align/activations/batch.h"
#include "align/weights/layout.h"
#include "judge/compare.h"
#include "judge/limits.h"

/* What a finding counts for. judge/decide.c turns these into the answer. */
typedef enum {
    SC_PROOF,      /* a bug, whatever else differs */
    SC_FAILURE,    /* an invariant failed: a bug, unless the jobs differ or the evidence is in doubt */
    SC_SPLIT,      /* copies disagree: a bug, but a failure says better where */
    SC_OMEN,       /* proves nothing, but names the cause if there is a bug */
    SC_DIFFERENCE, /* the jobs differ */
    SC_SUSPICION,  /* the jobs may differ: it counts only if an invariant failed */
    SC_RANDOM,     /* the same, and only if the forward differs */
    SC_NO_MATCH,   /* rules out `rounding`, and any failure that it could explain */
    SC_GAP,        /* something was not compared: rules out `rounding` */
    SC_IN_DOUBT,   /* a failure may be our own doing: rules out `bug` */
    SC_STANDINGS
} sc_standing;

/* One whole's gradient at one step. Sizes are L2 norms. */
typedef struct {
    double size, noise, limit;
    double copies_limit; /* copies come from one kernel, so they get no allowance for its bias */
    bool telling;        /* not zero, and not mostly noise */
    sc_diff diff;        /* the test against the reference, as they are */
    sc_diff twin_diff;
    double error;      /* once the step's common factor is out */
    double copies_gap; /* between copies within the test */
} sc_gradient;

typedef struct {
    sc_gradient *gradients; /* by whole */
    const sc_layout *twin;  /* the first that shares this step's weights and batch, or NULL */
    uint64_t *data_keys;    /* by test rank; equal for ranks with the same batch, 0 for one without */
    int data_groups;
    int64_t tokens;
    double weight_noise; /* how far rounding in the optimizers has moved the weights apart, in units */
    double ref_norm;
    bool clip_acts, sequence_split;
} sc_step_evidence;

typedef struct {
    sc_arena *arena;
    const sc_trace *ref, *test, *unpinned; /* see sc_runs */
    const sc_reference *reference;
    sc_layout layout; /* the test's */
    SC_VEC(sc_layout) twins;
    const sc_layout *test_twin;
    sc_limits limits;
    sc_dtype compute;
    int steps;            /* that both runs have */
    int comparable_steps; /* before a run skipped a batch alone */
    bool steered, has_twin;
    int lock_steps;  /* steps that start from the same weights, if the runs are right */
    int sound_steps; /* steps in which steering has kept the test's copies equal */
    bool same_start;
    bool updates_are_coarse;    /* narrow weights or state give the updates a loose limit */
    bool maybe_unreduced;       /* gradients may still be summed after they were read */
    sc_step_evidence *evidence; /* by step, from 1 */
    sc_verdict *verdict;
    SC_VEC(sc_standing) standings; /* of the verdict's findings */
    sc_follow_up follow_up;
    sc_ids suspects;    /* with sketches: the wholes near the fault */
    bool forward_right; /* at the failing step: so unmatched weights and random masks did not cause it */
    int compared_steps;
} sc_trial;

/* SC_FIND(trial, standing, kind, tensor, step, phase, what, ...) gives the new finding. */
#define SC_FIND(trial, standing, ...)                                                                        \
    sc_find(&sc_trial_stand(trial, standing)->findings, SC_MISMATCH, __VA_ARGS__)
sc_verdict *sc_trial_stand(sc_trial *trial, sc_standing standing);
sc_finding *sc_trial_first(const sc_trial *trial, sc_standing standing); /* NULL if there is none */
void sc_finding_add_rank(sc_trial *trial, sc_finding *finding, int rank);
void sc_finding_add_holders(sc_trial *trial, sc_finding *finding, int whole);
static inline const sc_whole *sc_trial_whole(const sc_trial *trial, int index) {
    return &trial->reference->wholes.items[index];
}
static inline int sc_trial_wholes(const sc_trial *trial) { return (int)trial->reference->wholes.count; }
/* Whether `factor` is n or 1/n for an n that the number of ranks or micro-batches explains. */
bool sc_layout_explains(const sc_trial *trial, double factor, double tolerance);
/* The factor on the loss of a pinned test that still divides by the count of its own unmasked labels; else 1.
 */
double sc_stale_count_factor(const sc_trial *trial, int step);
bool sc_is_tied_across_stages(const sc_trial *trial, int whole);
int sc_micro_batches(const sc_trace *trace, int step);

bool sc_twin_holds(const sc_trial *trial, const sc_layout *twin,
                   int step); /* it shares the reference's weights and batch */
bool sc_gradient_fails(const sc_trial *trial, int step, int whole);
/* The nearest number such as a person picks for a threshold, or 0 if none is within the tolerance. */
double sc_round_near(double value, double tolerance);
double sc_median(double *values, size_t count); /* sorts them */

/* How far apart the copies among some parts are, as an L2 norm. `rank` gets one that disagrees. */
double sc_copies_gap(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole, int *rank);
/* Compares parts with a whole. Where there are copies, the worst counts. */
sc_diff sc_parts_measure(const sc_parts *parts, int whole, const sc_values *ref, double factor);

/* How far a whole's starting parts are from the reference's; 0 if a cast explains it. It leaves in `parts`
 * what it compared. */
double sc_start_error(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                      const sc_whole *whole, sc_parts *parts);

/* The checks, in the order in which compare.c makes them. Those that return a bool say whether all was well.
 */
void sc_check_start(sc_trial *trial);
void sc_check_steering(sc_trial *trial);
void sc_check_settings(sc_trial *trial);
void sc_check_batches(sc_trial *trial);
void sc_check_randomness(sc_trial *trial);
sc_status sc_measure_noise(sc_trial *trial, sc_error *err);
sc_status sc_measure_gradients(sc_trial *trial, int step, double factor, sc_error *err);
sc_status sc_check_step(sc_trial *trial, int step, bool *well, sc_error *err);
bool sc_check_faint_parts(sc_trial *trial);
bool sc_check_weights(sc_trial *trial, int step);
void sc_check_token_losses(sc_trial *trial, int step);
void sc_check_copies(sc_trial *trial, int step);
void sc_check_outputs(sc_trial *trial);
void sc_weigh(sc_trial *trial);
const char *sc_summary_of(sc_arena *arena, const sc_finding *finding);

#endif
