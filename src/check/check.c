#include "check/check.h"

#include <inttypes.h>

enum { MOST_TWINS = 16 };

typedef struct {
    const sc_check_options *options;
    sc_launcher launcher;
    sc_baseline baseline;
    sc_baseline unstirred, weighty; /* each recorded once the first test needs it */
} experiment;

sc_status sc_check_steps(int64_t steps, sc_error *err) {
    if (steps >= 1 && steps <= SC_MAX_STEPS) return SC_OK;
    return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "3 steps are usually enough"},
                   "`--steps` must be from 1 to %d, not %" PRId64, SC_MAX_STEPS, steps);
}

sc_status sc_check_trace_kind(const char *kind, sc_error *err) {
    if (!kind || sc_equal(kind, "full") || sc_equal(kind, "sketch") || sc_equal(kind, "auto") ||
        sc_equal(kind, SC_SKETCH_AND_WEIGHTS))
        return SC_OK;
    return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "use `full`, `sketch`, `sketch+weights` or `auto`"},
                   "`--trace` cannot be `%s`", kind);
}

sc_status sc_check_first_step(int64_t step, const sc_trace *reference, sc_error *err) {
    if (step < 0 || step > INT32_MAX)
        return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "steps count from 1"},
                       "`--from-step` cannot be %" PRId64, step);
    if (!reference || !step || step == reference->lead_in + 1) return SC_OK;
    return sc_fail(err, SC_ERR_USAGE,
                   (&(sc_diag){.file = reference->folder,
                               .hint = "leave out `--from-step`, or record the reference again with it"}),
                   "this reference begins at step %" PRId64 ", not %" PRId64, reference->lead_in + 1, step);
}

static const char *plural(size_t count) { return count == 1 ? "" : "s"; }

static void announce(experiment *self, size_t tests) {
    sc_launcher *launcher = &self->launcher;
    bool stored = self->baseline.trace;
    size_t twins = (size_t)self->options->twins,
           steps = (size_t)(stored ? self->baseline.plan.steps : self->options->steps);
    launcher->planned = (int)(stored ? tests : 1 + twins + tests);
    const char *first =
        stored ? "" : sc_format(launcher->arena, "the reference, %zu twin%s, ", twins, plural(twins));
    sc_emitf(&launcher->progress, "%d launch%s of %zu step%s (%s%zu test%s)%s; output in %s\n",
             launcher->planned, launcher->planned == 1 ? "" : "es", steps, plural(steps), first, tests,
             plural(tests), self->options->pin ? ", and more if the set-ups differ" : "",
             sc_printable(launcher->arena, launcher->workspace->shown, false));
}

static sc_status prepare(experiment *self, const char *ref, size_t tests, sc_error *err) {
    const sc_check_options *options = self->options;
    sc_launcher *launcher = &self->launcher;
    sc_arena *arena = launcher->arena;
    sc_strings kept = {0}, twins = {(const char **)options->stored_twins, options->stored_twin_count};
    if (sc_is_folder(ref)) {
        SC_TRY(sc_baseline_load(arena, ref, &twins, &self->baseline, err));
        SC_TRY(sc_check_first_step(options->from_step, self->baseline.trace, err));
        SC_PUSH(arena, &kept, self->baseline.trace->folder);
        SC_EACH (const sc_trace *, twin, &self->baseline.twins) SC_PUSH(arena, &kept, (*twin)->folder);
    } else if (twins.count) {
        return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "`--twins N` sets how many twins to launch"},
                       "`--twin` goes with a stored reference, and `%s` is no folder", ref);
    }
    SC_TRY(sc_workspace_open(arena, options->output, false, &launcher->workspace, err));
    SC_TRY(sc_workspace_clear(launcher->workspace, &kept, err));
    SC_TRY(sc_runtime_install(launcher->workspace, &launcher->runtime, err));
    announce(self, tests);
    if (self->baseline.trace) return SC_OK;
    const sc_plan plan = {.steps = options->steps,
                          .from_step = options->from_step,
                          .stir = options->thorough,
                          .trace = options->trace ? options->trace : "auto"};
    return sc_baseline_record(launcher, "", ref, plan, (int)options->twins, &self->baseline, err);
}

static sc_status repeat_unstirred(experiment *self, sc_test_run *test, sc_error *err) {
    sc_launcher *launcher = &self->launcher;
    int twins = (int)self->options->twins;
    launcher->planned += self->unstirred.trace ? 1 : 2 + twins;
    sc_emit(
        &launcher->progress,
        "constant weights could not be moved apart alike in both runs: again, leaving them as they are\n");
    if (!self->unstirred.trace) {
        sc_plan plan = self->baseline.plan;
        plan.stir = false;
        if (self->baseline.trace->outlined) plan.trace = SC_SKETCH_AND_WEIGHTS; /* placing has failed once */
        SC_TRY(sc_baseline_record(launcher, "-unstirred", self->baseline.command, plan, twins,
                                  &self->unstirred, err));
    }
    sc_verdict_free(test->verdict);
    *test = (sc_test_run){.name = sc_format(launcher->arena, "%s-unstirred", test->name),
                          .role = test->role,
                          .command = test->command};
    return sc_test_launch(launcher, &self->unstirred, test, err);
}

static sc_status run_test(experiment *self, sc_test_run *test, sc_error *err) {
    sc_baseline baseline = self->baseline;
    SC_TRY(sc_test_launch(&self->launcher, &baseline, test, err));
    SC_TRY(sc_fetch_weights(&self->launcher, &baseline, &self->weighty, test, err));
    if (test->follow_up.unstirred && baseline.plan.stir) {
        if (baseline.command) {
            SC_TRY(repeat_unstirred(self, test, err));
            baseline = self->unstirred;
        } else {
            sc_verdict_note(test->verdict,
                            "this pair needs a reference that was stored with `--no-thorough`");
        }
    }
    if (!baseline.command)
        sc_verdict_note(test->verdict,
                        "the reference is a stored trace: record it again when its code or data change");
    SC_TRY(sc_look_closer(&self->launcher, &baseline, test, err));
    return test->follow_up.pinned && self->options->pin ? sc_realign(&self->launcher, &baseline, test, err)
                                                        : SC_OK;
}

sc_status sc_check_all(sc_arena *arena, const char *ref, const sc_strings *tests,
                       const sc_check_options *options, sc_verdict **verdicts, sc_error *err) {
    SC_TRY(sc_check_steps(options->steps, err));
    SC_TRY(sc_check_first_step(options->from_step, NULL, err));
    SC_TRY(sc_check_trace_kind(options->trace, err));
    if (options->twins < 0 || options->twins > MOST_TWINS)
        return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "1 twin is usually enough"},
                       "`--twins` must be from 0 to %d", MOST_TWINS);
    experiment self = {.options = options,
                       .launcher = {.arena = arena,
                                    .progress = options->progress,
                                    .interrupt = options->interrupt,
                                    .timeout = options->timeout}};
    SC_TRY(prepare(&self, ref, tests->count, err));
    for (size_t i = 0; i < tests->count; i++) {
        bool only = tests->count == 1;
        sc_test_run test = {.name = only ? "test" : sc_format(arena, "test%zu", i + 1),
                            .role = only ? "the test" : sc_format(arena, "test %zu", i + 1),
                            .command = tests->items[i]};
        sc_status status = run_test(&self, &test, err);
        verdicts[i] = test.verdict;
        SC_TRY(status);
    }
    return SC_OK;
}
