/* What two aligned logs show, before their settings are considered. */
#ifndef SC_LOGS_JUDGE_SIGNS_H
#define SC_LOGS_JUDGE_SIGNS_H

#include "logs/judge/limits.h"
#include "verdict/verdict.h"

/* A moment of training, for asking whether a cause comes before a sign. */
static inline int64_t sc_moment(int64_t age, bool backward) { return 2 * age + backward; }

typedef struct {
    sc_finding finding; /* its answer holds if the runs were set up alike */
    int64_t moment;
    bool needs_settings; /* other weights or data would look the same */
    bool unmistakable;   /* no other draw of weights, data or masks gives it */
} sc_log_sign;

typedef SC_VEC(sc_log_sign) sc_log_signs;

/* The gravest first. None: the logs agree. */
sc_log_signs sc_find_log_signs(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits);

/* A sign with no numbers yet. */
SC_PRINTF(6, 7)
sc_log_sign sc_log_sign_at(sc_arena *arena, sc_answer answer, sc_kind kind, const sc_log_point *point,
                           sc_phase phase, const char *what, ...);
/* A constant factor on the loss or the norm, or a constant ln N on the loss. */
bool sc_find_log_factor(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits,
                        sc_log_sign *out);
/* Whether the first loss is so close that both runs must have had the same weights and batch. */
bool sc_same_start(const sc_log_series *series, const sc_log_limits *limits);
/* The median of test over reference across the first norms; NaN if there are none. */
double sc_norm_ratio(const sc_log_series *series);

#endif
