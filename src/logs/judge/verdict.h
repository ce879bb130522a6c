/* The verdict from two training logs. */
#ifndef SC_LOGS_JUDGE_VERDICT_H
#define SC_LOGS_JUDGE_VERDICT_H

#include "logs/formats/log.h"
#include "verdict/verdict.h"

typedef struct {
    const char *precision;          /* NULL: as the logs say */
    const sc_log *const *baselines; /* runs known to be healthy */
    size_t baseline_count;
    bool one_file; /* both logs were read from it, so they may share a column */
} sc_log_judging;

/* Fills in a verdict from sc_verdict_new("logs"), which then needs nothing from the logs. `how` may be NULL.
 * Fails where a log has no loss, or the two have no step in common. Call it under sc_guard().
 * To judge two paths in one call, see sc_compare_logs() in shardcheck.h. */
sc_status sc_judge_logs(const sc_log *ref, const sc_log *test, const sc_log_judging *how, sc_verdict *verdict,
                        sc_error *err);

/* The same for a log whose `runs` has several. */
sc_status sc_judge_runs(const sc_log *log, const sc_log_judging *how, sc_verdict *verdict, sc_error *err);

#endif
