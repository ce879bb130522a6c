/* Gathers the facts of two logs, runs the checks, and has their findings decided. */
#include "logs/judge/verdict.h"

#include "logs/judge/facts.h"

static sc_status add_baselines(sc_verdict *verdict, sc_log_facts *logs, const sc_log_judging *how,
                               sc_error *err) {
    for (size_t i = 0; i < how->baseline_count; i++) {
        sc_log_series healthy;
        size_t before = logs->limits.baselines;
        SC_TRY(sc_log_align(&verdict->arena, logs->series.ref, how->baselines[i], false, &healthy, err));
        sc_log_limits_add_baseline(&logs->limits, &healthy);
        if (logs->limits.baselines == before)
            sc_verdict_note(verdict,
                            "the baseline `%s` equals the reference, so it measures no noise: give a healthy "
                            "run in another layout",
                            how->baselines[i]->path);
    }
    return SC_OK;
}

sc_status sc_judge_logs(const sc_log *ref, const sc_log *test, const sc_log_judging *how, sc_verdict *verdict,
                        sc_error *err) {
    const sc_log_judging defaults = {0};
    if (!how) how = &defaults;
    const sc_log_precision *given = NULL;
    SC_TRY(sc_precision_option(how->precision, &given, err));
    sc_log_facts facts = {&verdict->arena, .padding_gap = NAN};
    sc_match_leads(facts.arena, &ref, &test);
    SC_TRY(sc_log_align(facts.arena, ref, test, how->one_file, &facts.series, err));
    facts.limits = sc_log_limits_for(&facts.series, given);
    SC_TRY(add_baselines(verdict, &facts, how, err));
    sc_find_log_causes(&facts);
    sc_find_log_symptoms(&facts);
    sc_find_other_symptoms(&facts, how);
    sc_run_log_checks(&facts, &verdict->findings);
    sc_verdict_decide(verdict, true);
    verdict->ref = sc_strdup(facts.arena, ref->path);
    verdict->test = sc_strdup(facts.arena, test->path);
    sc_add_log_evidence(verdict, &facts);
    return SC_OK;
}
