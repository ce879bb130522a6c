/* Where sketches show a difference, records all runs again with enough in full to name and place it. */
#include "align/weights/sketch.h"
#include "check/check.h"
#include "launch/outcome.h"
#include "trace/sketches.h"

/* A recording that is known to be needed may be larger than one that `--trace auto` would begin with. */
enum { TIMES_THE_USUAL_LIMIT = 4 };

static void keep_better(sc_test_run *test, sc_test_run *again) {
    sc_verdict *first = test->verdict;
    if (first->answer == SC_BUG && again->verdict->answer == SC_ROUNDING) {
        first->answer = SC_INCONCLUSIVE;
        SC_EACH (sc_finding, finding, &first->findings) {
            finding->answer = SC_INCONCLUSIVE;
            finding->next = "check again, with more `--steps`: a fault that comes and goes is often a race";
        }
        first->summary =
            "the evidence is not enough: the runs parted once, and agreed when they were recorded again";
        test->follow_up = (sc_follow_up){0};
        sc_verdict_free(again->verdict);
        return;
    }
    sc_verdict_note(again->verdict, "sketches showed a difference first, so %s recorded again in full",
                    again->trace->sketched ? "its neighbourhood was" : "the runs were");
    sc_verdict_free(first);
    *test = *again;
}

static bool start_alike(const sc_trace *a, const sc_trace *b) {
    sc_arena scratch = {0};
    bool alike = sc_reference_key(sc_reference_build(&scratch, a)) ==
                 sc_reference_key(sc_reference_build(&scratch, b));
    sc_arena_free(&scratch);
    return alike;
}

static sc_status record_with_weights(sc_launcher *launcher, const sc_baseline *first, sc_baseline *out,
                                     sc_error *err) {
    sc_plan plan = first->plan;
    plan.trace = SC_SKETCH_AND_WEIGHTS;
    launcher->planned++;
    sc_emit(&launcher->progress,
            "the starting weights are in question: recording the reference again, with them\n");
    SC_TRY(sc_baseline_record(launcher, "-weights", first->command, plan, 0, out, err));
    out->twins = first->twins; /* they follow no values of the reference's, so they serve both recordings */
    return SC_OK;
}

sc_status sc_fetch_weights(sc_launcher *launcher, sc_baseline *baseline, sc_baseline *weighty,
                           sc_test_run *test, sc_error *err) {
    if (!test->follow_up.start_values || !baseline->command) return SC_OK;
    if (!weighty->trace) SC_TRY(record_with_weights(launcher, baseline, weighty, err));
    bool alike = start_alike(baseline->trace, weighty->trace);
    *baseline = *weighty;
    sc_verdict_free(test->verdict);
    test->verdict = NULL;
    if (alike) SC_TRY(sc_baseline_judge(baseline, test->trace, &test->verdict, &test->follow_up, err));
    if (alike && test->verdict->answer != SC_INCONCLUSIVE) {
        test->verdict->test = sc_strdup(&test->verdict->arena, test->command);
        return SC_OK;
    }
    /* Values may place what signs could not. */
    sc_verdict_free(test->verdict);
    *test = (sc_test_run){.name = sc_format(launcher->arena, "%s-weights", test->name),
                          .role = test->role,
                          .command = test->command};
    launcher->planned++;
    return sc_test_launch(launcher, baseline, test, err);
}

sc_status sc_look_closer(sc_launcher *launcher, sc_baseline *baseline, sc_test_run *test, sc_error *err) {
    if (!baseline->trace->sketched || !baseline->command || test->verdict->answer == SC_ROUNDING)
        return SC_OK;
    const sc_follow_up *asked = &test->follow_up;
    size_t twins = baseline->twins.count;
    double own = sc_trace_full_bytes(baseline->trace), theirs = sc_trace_full_bytes(test->trace);
    bool whole = SC_MAX(own, theirs) <= TIMES_THE_USUAL_LIMIT * sc_full_trace_limit() &&
                 own * (double)(1 + twins) + theirs < sc_free_bytes(launcher->workspace->folder) / 2;
    if (!whole && (!asked->ref_focus || (test->verdict->answer == SC_SETUP && !asked->same_masks)))
        return SC_OK;
    sc_plan plan = baseline->plan;
    plan.trace = whole ? "full" : baseline->trace->outlined ? "sketch" : SC_SKETCH_AND_WEIGHTS;
    plan.focus = whole ? NULL : sc_strdup(launcher->arena, asked->ref_focus);
    plan.focus_step = whole ? 0 : asked->focus_step;
    launcher->planned += 2 + (int)twins;
    sc_emitf(&launcher->progress, "the sketches differ: recording again, with %s in full\n",
             whole ? "everything" : "that place");
    sc_baseline closer;
    sc_test_run again = {.name = sc_format(launcher->arena, "%s-closer", test->name),
                         .role = test->role,
                         .command = test->command,
                         .pins = test->pins};
    SC_TRY(sc_baseline_record(launcher, sc_format(launcher->arena, "-for-%s", again.name), baseline->command,
                              plan, (int)twins, &closer, err));
    sc_baseline for_test = closer;
    for_test.plan.focus = whole ? NULL : asked->test_focus;
    SC_TRY(sc_test_launch(launcher, &for_test, &again, err));
    keep_better(test, &again);
    *baseline = closer;
    return SC_OK;
}
