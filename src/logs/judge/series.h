/* Two logs side by side, step by step. */
#ifndef SC_LOGS_JUDGE_SERIES_H
#define SC_LOGS_JUDGE_SERIES_H

#include <math.h>

#include "logs/formats/log.h"

/* One quantity in both runs. */
typedef struct {
    double ref, test;
    float slack; /* how far apart printing alone can put two equal values */
    bool in_ref, in_test;
} sc_log_pair;

typedef struct {
    int64_t step; /* from 1 */
    int64_t age;  /* 1 plus the updates since the runs began: rounding has had that long to grow */
    sc_log_pair loss, norm;
    bool ref_skipped, test_skipped;
} sc_log_point;

typedef struct {
    const sc_log *ref, *test;
    sc_log_part part;
    sc_log_point *points;
    size_t count, losses, norms; /* the last two count the pairs that can be compared */
    size_t means_apart;          /* steps whose losses are means over different steps */
    int shift; /* added to the test's steps, as its file writes them, to meet the reference's */
    struct {
        int64_t from_one; /* added to the reference's steps */
        int64_t began;    /* the step that both runs were resumed from */
    } origin;
    bool shift_guessed, ages_unknown, resumed;
    bool coarse_values;                 /* the loss or the norm was rounded to bf16 before it was printed */
    bool one_run;                       /* both sides are the same rows of one file */
    bool zero_losses;                   /* every loss is 0 in both runs, so none counts as compared */
    bool ref_norm_zero, test_norm_zero; /* at every step: it was never computed */
    size_t skips_part; /* the first point where only one run skipped; `count` if there is none */
    int64_t ref_skips, test_skips;
    struct {
        const sc_log_point *at; /* where the logged learning rates first differ, or NULL */
        double ref, test;
        bool compared;
    } rate;
} sc_log_series;

sc_status sc_log_align(sc_arena *arena, const sc_log *ref, const sc_log *test, bool one_file,
                       sc_log_series *out, sc_error *err);
/* For a further loss or norm, whose steps are counted as the lead's are. */
sc_status sc_log_align_like(const sc_log_series *lead, sc_arena *arena, const sc_log *ref, const sc_log *test,
                            sc_log_series *out);

static inline int64_t sc_last_step(const sc_log *log) { return log->steps.items[log->steps.count - 1].step; }
static inline bool sc_pair_finite(const sc_log_pair *pair) {
    return pair->in_ref && pair->in_test && isfinite(pair->ref) && isfinite(pair->test);
}
/* The part of the gap that printing does not explain. */
static inline double sc_pair_gap(const sc_log_pair *pair) {
    return fmax(fabs(pair->test - pair->ref) - pair->slack, 0);
}
static inline double sc_pair_relative_gap(const sc_log_pair *pair) {
    return sc_pair_gap(pair) > 0 ? sc_pair_gap(pair) / fmax(fabs(pair->ref), pair->slack + 1e-300) : 0;
}

/* The first point with a finite loss in both runs, or NULL. */
const sc_log_point *sc_first_loss(const sc_log_series *series);

#endif
