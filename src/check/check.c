#include <inttypes.h>

#include "align/weights/given.h"
#include "align/weights/map_text.h"
#include "align/weights/sketch.h"
#include "check/rounds.h"
#include "check/seams.h"
#include "launch/ahead.h"
#include "report/report.h"
#include "trace/window.h"

enum { MOST_TWINS = 16 };

typedef struct {
    const sc_check_options *options;
    const char *map; /* the text of the user's, or NULL */
    sc_launcher launcher;
    sc_baseline baseline;
    sc_baseline stored_lifted; /* where the folder of a stored reference has it in fp32 too */
    sc_error lift_failure;     /* of the reference, under `--in-fp32` */
    sc_table rerecorded;       /* baselines by their suffix: one serves all tests that ask for it */
    sc_seams *seams;           /* by test */
    size_t current;            /* the test whose rounds are running */
    sc_listener listener;
    sc_next_test first_test;
    sc_verdict **verdicts;
} experiment;

sc_status sc_check_steps(int64_t steps, sc_error *err) {
    if (steps >= 1 && steps <= SC_MAX_STEPS) return SC_OK;
    return sc_refuse(err, "3 steps are usually enough", "`--steps` must be from 1 to %d, not %" PRId64,
                     SC_MAX_STEPS, steps);
}

sc_status sc_check_wanted_resolution(double share, sc_error *err) {
    if (share >= 0 && share < 1) return SC_OK;
    return sc_refuse(err, "it is a share: `--resolution 0.02` asks for 2%",
                     "`--resolution` must be between 0 and 1, not %g", share);
}

sc_status sc_check_trace_kind(const char *kind, sc_error *err) {
    if (!kind || sc_equal(kind, "full") || sc_equal(kind, "sketch") || sc_equal(kind, "auto") ||
        sc_equal(kind, SC_SKETCH_AND_WEIGHTS))
        return SC_OK;
    return sc_refuse(err, "use `full`, `sketch`, `sketch+weights` or `auto`", "`--trace` cannot be `%s`",
                     kind);
}

sc_status sc_check_first_step(int64_t step, const sc_trace *reference, sc_error *err) {
    if (step == SC_EPOCH_END) {
        if (!reference || sc_trace_reaches_epoch_end(reference)) return SC_OK;
        return sc_fail_at(err, SC_ERR_USAGE, reference->folder,
                          "leave out `--from-step`, or record the reference again with it",
                          "no epoch ends in the steps of this reference");
    }
    if (step < 0 || step > INT32_MAX)
        return sc_refuse(err, "steps count from 1", "`--from-step` cannot be %" PRId64, step);
    if (!reference || !step || step == reference->lead_in + 1) return SC_OK;
    return sc_fail_at(err, SC_ERR_USAGE, reference->folder,
                      "leave out `--from-step`, or record the reference again with it",
                      "this reference begins at step %" PRId64 ", not %" PRId64, reference->lead_in + 1,
                      step);
}

sc_status sc_check_lifted(bool in_fp32, const sc_trace *reference, sc_error *err) {
    if (!in_fp32 || reference->in_fp32) return SC_OK;
    return sc_fail_at(err, SC_ERR_USAGE, reference->folder,
                      "leave out `--in-fp32`, or record the reference again with it",
                      "this reference was not lifted to fp32");
}

static const char *plural(size_t count) { return count == 1 ? "" : "s"; }

static int64_t steps_asked(const sc_check_options *options) {
    return options->steps == SC_ENOUGH_STEPS ? SC_DEFAULT_STEPS : options->steps;
}

static void announce(experiment *self, size_t tests) {
    sc_launcher *launcher = &self->launcher;
    bool stored = self->baseline.trace;
    size_t twins = (size_t)self->options->twins,
           steps = (size_t)(stored ? self->baseline.plan.steps : steps_asked(self->options));
    launcher->planned = (int)(stored ? tests : 1 + twins + tests);
    const char *first =
        stored ? "" : sc_format(launcher->arena, "the reference, %zu twin%s, ", twins, plural(twins));
    sc_emitf(&launcher->progress, "%d launch%s of %zu step%s (%s%zu test%s)%s; output in %s\n",
             launcher->planned, launcher->planned == 1 ? "" : "es", steps, plural(steps), first, tests,
             plural(tests), self->options->pin ? ", and more if the set-ups differ" : "",
             sc_printable(launcher->arena, launcher->workspace->shown, false));
}

static sc_status load(sc_arena *arena, const char *folder, const char *suffix, const sc_strings *twins,
                      sc_baseline *out, sc_strings *kept, sc_error *err) {
    SC_TRY(sc_baseline_load(arena, folder, suffix, twins, out, err));
    SC_PUSH(arena, kept, out->trace->folder);
    SC_EACH (const sc_trace *, twin, &out->twins) SC_PUSH(arena, kept, (*twin)->folder);
    return SC_OK;
}

/* The steps must reach past every test's last seam, and the reference keep its weights there. */
static sc_status plan_for_seams(experiment *self, const char *ref, const sc_strings *tests, sc_plan *plan,
                                sc_error *err) {
    sc_arena *arena = self->launcher.arena;
    const sc_trace *stored = self->baseline.trace;
    self->seams = SC_NEW(arena, sc_seams, tests->count);
    for (size_t i = 0; i < tests->count; i++) {
        sc_seams *seams = &self->seams[i];
        *seams = sc_seams_expected(arena, stored ? "" : ref, tests->items[i], self->options->seams);
        if (!seams->count) continue;
        SC_TRY(sc_seams_scout(&self->launcher, tests->count > 1 ? sc_format(arena, "test%zu", i + 1) : "test",
                              tests->items[i], stored ? stored->lead_in + 1 : plan->from_step, plan->steps,
                              seams, err));
        seams->awaited |= stored && seams->steps > stored->steps;
        plan->steps = SC_MAX(plan->steps, seams->steps);
        plan->resumes |= seams->count > 0;
    }
    if (plan->resumes && sc_equal(plan->trace, "auto")) plan->trace = "full";
    return SC_OK;
}

static sc_status prepare(experiment *self, const char *ref, const sc_strings *tests, sc_error *err) {
    const sc_check_options *options = self->options;
    sc_launcher *launcher = &self->launcher;
    sc_arena *arena = launcher->arena;
    sc_strings kept = {0}, twins = {(const char **)options->stored_twins, options->stored_twin_count};
    if (sc_is_folder(ref)) {
        SC_TRY(load(arena, ref, "", &twins, &self->baseline, &kept, err));
        if (sc_is_folder(sc_path_join(arena, ref, "ref" SC_LIFTED)))
            SC_TRY(load(arena, ref, SC_LIFTED, &(sc_strings){0}, &self->stored_lifted, &kept, err));
        if (options->in_fp32 && self->stored_lifted.trace) self->baseline = self->stored_lifted;
        SC_TRY(sc_check_first_step(options->from_step, self->baseline.trace, err));
        SC_TRY(sc_check_lifted(options->in_fp32, self->baseline.trace, err));
    } else if (twins.count) {
        return sc_refuse(err, "`--twins N` sets how many twins to launch",
                         "`--twin` goes with a stored reference, and `%s` is no folder", ref);
    }
    SC_TRY(sc_workspace_open(arena, options->output, false, &launcher->workspace, err));
    SC_TRY(sc_workspace_clear(launcher->workspace, &kept, err));
    SC_TRY(sc_runtime_install(launcher->workspace, &launcher->runtime, err));
    announce(self, tests->count);
    const char *no_bypass = self->baseline.plan.no_bypass = options->no_bypass ? SC_NO_BYPASS_GIVEN : NULL;
    sc_plan plan = {.steps = steps_asked(options),
                    .open_ended = options->steps == SC_ENOUGH_STEPS,
                    .in_fp32 = options->in_fp32,
                    .from_step = options->from_step,
                    .stir = options->thorough,
                    .no_bypass = no_bypass,
                    .trace = options->trace ? options->trace : "auto"};
    SC_TRY(plan_for_seams(self, ref, tests, &plan, err));
    if (self->baseline.trace) return SC_OK;
    sc_status status = sc_baseline_record(launcher, "", ref, plan, (int)options->twins, self->first_test,
                                          &self->baseline, err);
    if (status != SC_ERR_COMMAND || !plan.in_fp32) return status;
    self->lift_failure = *err;
    plan.in_fp32 = false;
    launcher->planned += launcher->launched;
    sc_emit(&launcher->progress, "the reference breaks in fp32: again, in its own types\n");
    return sc_baseline_record(launcher, "", ref, plan, (int)options->twins, self->first_test, &self->baseline,
                              err);
}

static sc_status save_pins(sc_launcher *launcher, const char *name, const char *pins, sc_plan *plan,
                           sc_error *err) {
    plan->pins = pins ? sc_format(launcher->arena, "%s/%s.pins.json", launcher->workspace->own, name) : NULL;
    return pins ? sc_file_write(plan->pins, pins, strlen(pins), 0666, err) : SC_OK;
}

static sc_status record_again(experiment *self, const char *command, const sc_request *request,
                              sc_baseline *out, sc_error *err) {
    sc_launcher *launcher = &self->launcher;
    sc_baseline *known =
        SC_TABLE_ITEM(launcher->arena, &self->rerecorded, sc_hash_string(request->ref_suffix), sc_baseline);
    if (!known->trace) {
        /* Twins follow no values of the reference's, so those that there are serve one with its weights too.
         */
        int twins = request->test ? 0 : (int)out->twins.count;
        launcher->planned += 1 + twins;
        SC_TRY(save_pins(launcher, request->ref_suffix + 1, request->ref_pins, &out->plan, err));
        sc_plan of_test = {0};
        SC_TRY(save_pins(launcher, request->name, request->pins.text, &of_test, err));
        sc_next_test next = {request->test || request->to_pin ? NULL : request->name, command, request->focus,
                             of_test.pins, self->map};
        SC_TRY(sc_baseline_record(launcher, request->ref_suffix, out->command, out->plan, twins, next, out,
                                  err));
        if (!twins) out->twins = request->baseline.twins;
        *known = *out;
    }
    *out = *known;
    out->unpinned = request->baseline.unpinned;
    out->across_precisions = request->baseline.across_precisions;
    return SC_OK;
}

static bool start_alike(const sc_trace *a, const sc_trace *b) {
    SC_SCRATCH(scratch);
    return sc_reference_key(sc_reference_build(scratch, a)) ==
           sc_reference_key(sc_reference_build(scratch, b));
}

static sc_status launch_test(sc_launcher *launcher, const char *command, const sc_round *round,
                             sc_trace **out, sc_error *err) {
    const sc_request *request = &round->request;
    const char *name = request->name, *role = request->role;
    sc_plan plan = round->baseline.plan;
    if (request->focus) plan.focus = request->focus;
    SC_TRY(save_pins(launcher, name, request->pins.text, &plan, err));
    plan.twin = plan.of_test = request->twin;
    plan.parts = 0; /* the test has its pins */
    if (plan.shaken) {
        command = round->baseline.command;
        plan.twin = 1;
        plan.map = NULL;
        plan.seams = 0;
    }
    if (request->twin) name = sc_format(launcher->arena, "%s-twin", name);
    if (request->twin) role = sc_format(launcher->arena, "a twin of %s", role);
    return sc_launch_steps(launcher, name, role, command, plan, out, err);
}

/* The one place that launches a test, or a reference again. */
static sc_status run_round(void *context, const char *command, sc_round *round, sc_error *err) {
    experiment *self = context;
    sc_launcher *launcher = &self->launcher;
    const sc_request *request = &round->request;
    bool launches = !request->test || request->twin;
    sc_trace *launched = NULL;
    round->baseline = request->baseline;
    launcher->planned += launches && (request->twin || request->why || request->purpose != SC_ROUND_FIRST);
    if (request->why) sc_emitf(&launcher->progress, "%s\n", request->why);
    if (request->ref_suffix) SC_TRY(record_again(self, command, request, &round->baseline, err));
    if (request->to_pin)
        round->request.pins =
            sc_pin_test(launcher->arena, round->baseline.trace, request->to_pin, SC_PIN_ALL, 0);
    const sc_seams *seams = &self->seams[self->current];
    round->baseline.plan.resumes = seams->awaited;
    round->baseline.plan.seams = seams->last < round->baseline.plan.steps ? seams->count : 0;
    round->baseline.plan.map = self->map;
    if (launches) SC_TRY(launch_test(launcher, command, round, &launched, err));
    if (launches && request->purpose == SC_ROUND_FIRST)
        SC_TRY(sc_map_check(self->options->map, self->map, round->baseline.trace, launched, err));
    round->test = request->test ? request->test : launched;
    round->free_bytes = sc_free_bytes(launcher->workspace->folder);
    round->mixes_rows = request->purpose == SC_ROUND_SHAKEN && sc_mixes_rows(&round->baseline, launched);
    if (request->purpose == SC_ROUND_SHARE || request->purpose == SC_ROUND_SHAKEN ||
        (request->ref_suffix && !launches && !start_alike(request->baseline.trace, round->baseline.trace)))
        return SC_OK;
    sc_baseline baseline = round->baseline;
    baseline.wanted_resolution = self->options->resolution;
    baseline.test_twin = request->twin ? launched : NULL;
    SC_TRY(sc_baseline_judge(&baseline, round->test, &round->verdict, &round->asks, err));
    round->asks.norms_frozen &= baseline.command != NULL; /* a stored reference still serves the other pins */
    round->verdict->test = sc_strdup(&round->verdict->arena, command);
    return SC_OK;
}

/* A failure to save loses nothing yet, since the caller gets the verdicts too. */
static void save(const experiment *self, size_t count) {
    sc_text json = {.arena = self->launcher.arena};
    sc_report_json(&json, (sc_verdicts){(const sc_verdict *const *)self->verdicts, count});
    (void)sc_file_write(sc_path_join(json.arena, self->launcher.workspace->folder, SC_VERDICT_FILE),
                        json.data, json.size, 0666, NULL);
}

static void tell(const experiment *self, size_t count, bool final) {
    save(self, count);
    if (self->listener.hear)
        self->listener.hear(self->listener.context, (const sc_verdict *const *)self->verdicts, count, final);
}

static void tell_so_far(void *context, sc_verdict *verdict) {
    experiment *self = context;
    self->verdicts[self->current] = verdict;
    tell(self, self->current + 1, false);
    self->verdicts[self->current] = NULL;
}

static const char *test_name(sc_arena *arena, const sc_strings *tests, size_t index) {
    return tests->count == 1 ? "test" : sc_format(arena, "test%zu", index + 1);
}

static void drop_waiting(experiment *self) { sc_ahead_drop(&self->launcher); }

sc_status sc_check_all(sc_arena *arena, const char *ref, const sc_strings *tests,
                       const sc_check_options *options, sc_listener listener, sc_verdict **verdicts,
                       sc_error *err) {
    SC_TRY(sc_check_steps(steps_asked(options), err));
    SC_TRY(sc_check_first_step(options->from_step, NULL, err));
    SC_TRY(sc_check_trace_kind(options->trace, err));
    SC_TRY(sc_check_wanted_resolution(options->resolution, err));
    if (options->twins < 0 || options->twins > MOST_TWINS)
        return sc_refuse(err, "1 twin is usually enough", "`--twins` must be from 0 to %d", MOST_TWINS);
    experiment self __attribute__((cleanup(drop_waiting))) = {
        .options = options,
        .listener = listener,
        .first_test = {test_name(arena, tests, 0), tests->items[0]},
        .verdicts = verdicts,
        .launcher = {
            .arena = arena,
            .progress = options->progress,
            .interrupt = options->interrupt,
            .guard = {options->no_guard, {(const char **)options->allow_write, options->allow_write_count}},
            .timeout = options->timeout}};
    if (options->map) SC_TRY(sc_map_text_read(arena, options->map, &self.map, err));
    self.first_test.map = self.map;
    SC_TRY(prepare(&self, ref, tests, err));
    SC_TRY(sc_map_check(options->map, self.map, self.baseline.trace, NULL, err));
    self.baseline.plan.map = self.map;
    for (size_t i = 0; i < tests->count; i++) {
        bool only = tests->count == 1;
        self.current = i;
        sc_rounds rounds = {arena,
                            tests->items[i],
                            options->pin,
                            {SC_ROUND_FIRST, .baseline = self.baseline, .name = test_name(arena, tests, i),
                             .role = only ? "the test" : sc_format(arena, "test %zu", i + 1)}};
        rounds.stored_lifted = self.stored_lifted.trace ? &self.stored_lifted : NULL;
        rounds.cannot_lift = self.lift_failure.status;
        rounds.tell = listener.hear ? tell_so_far : NULL;
        if (i + 1 < tests->count)
            sc_launch_ahead(&self.launcher, test_name(arena, tests, i + 1), tests->items[i + 1],
                            self.baseline.plan);
        SC_TRY(sc_run_rounds(&rounds, run_round, &self, &verdicts[i], err));
        const sc_round *last = rounds.count ? &rounds.items[rounds.count - 1] : NULL;
        if (last && last->asks.other_rotary && !last->request.pins.text)
            SC_TRY(sc_try_other_rotary(&self.launcher, &last->baseline, last->test, verdicts[i], err));
        sc_launcher_report(&self.launcher, verdicts[i]);
        if (rounds.cannot_lift) sc_note_failed_lift(verdicts[i], &self.lift_failure);
        if (i + 1 < tests->count) tell(&self, i + 1, true);
    }
    save(&self, tests->count);
    return SC_OK;
}
