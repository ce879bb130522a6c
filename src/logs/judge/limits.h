/* How far rounding can move a logged loss or gradient norm. docs/logs.md gives the reasoning. */
#ifndef SC_LOGS_JUDGE_LIMITS_H
#define SC_LOGS_JUDGE_LIMITS_H

#include "logs/judge/series.h"

typedef struct {
    const char *name;
    double roundoff;   /* half the spacing of its values at 1 */
    double norm_limit; /* relative, at the first step */
    bool narrow;       /* products are rounded far more coarsely than sums */
} sc_log_precision;

enum { SC_AGE_GROUPS = 64 };

typedef struct {
    const sc_log_precision *precision;
    bool assumed;         /* neither the logs nor the user gave it */
    double loss, norm;    /* at the first step: absolute, and relative */
    double first_loss;    /* its size */
    size_t baselines;     /* those that differ from the reference at all */
    int64_t baseline_age; /* how far they reach; 0 with none */
    double healthy_loss[SC_AGE_GROUPS],
        healthy_norm[SC_AGE_GROUPS]; /* their largest gaps, by the power of two of the age */
} sc_log_limits;

const sc_log_precision *sc_precision_named(const char *name); /* NULL if there is none */
const sc_log_precision *sc_precision_of(const sc_log *log);   /* NULL if the log does not say */

/* `name` may be NULL, and then so is *out. */
sc_status sc_precision_option(const char *name, const sc_log_precision **out, sc_error *err);

/* `given` may be NULL. */
sc_log_limits sc_log_limits_for(const sc_log_series *series, const sc_log_precision *given);
/* `healthy` is the reference against a run that is known to be right. */
void sc_log_limits_add_baseline(sc_log_limits *limits, const sc_log_series *healthy);

/* Before chaos sets in. */
double sc_loss_limit(const sc_log_limits *limits, int64_t age);
double sc_norm_limit(const sc_log_limits *limits, int64_t age);
/* Once it has: the widest that healthy runs get at one step, and for long in one direction. */
double sc_chaos_limit(const sc_log_limits *limits, double loss, double roughness);
double sc_drift_limit(const sc_log_limits *limits, double loss, int64_t age);
/* The baselines' largest loss gap around that age. */
double sc_healthy_gap(const sc_log_limits *limits, int64_t age);

#endif
