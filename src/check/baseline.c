#include <inttypes.h>
#include <stdio.h>

#include "align/weights/given.h"
#include "align/weights/map_text.h"
#include "check/checkpoints.h"
#include "check/rounds.h"
#include "check/seams.h"
#include "checkpoint/checkpoint.h"
#include "launch/ahead.h"
#include "trace/window.h"

sc_plan sc_plan_to_follow(sc_arena *arena, const sc_trace *reference) {
    return (sc_plan){.steps = SC_MAX(reference->steps, 1),
                     .from_step = reference->lead_in + 1,
                     .steer = reference->steer,
                     .stir = reference->stir,
                     .dropout_off = reference->dropout_off,
                     .norms_frozen = reference->norms_frozen,
                     .host_seeded = reference->host_seeded,
                     .in_fp32 = reference->in_fp32,
                     .reference = sc_path_absolute(arena, reference->folder)};
}

sc_status sc_launch_steps(sc_launcher *launcher, const char *name, const char *role, const char *command,
                          sc_plan plan, sc_trace **out, sc_error *err) {
    sc_arena *arena = launcher->arena;
    sc_status status = sc_launch(launcher, name, role, command, plan, out, err);
    if (status == SC_OK || status == SC_ERR_INTERRUPTED || status == SC_ERR_MEMORY ||
        !sc_trace_reached(arena, sc_path_join(arena, launcher->workspace->folder, name), "bypass_follows"))
        return status;
    const char *log = sc_format(arena, "%s.log", sc_path_join(arena, launcher->workspace->shown, name)),
               *kept =
                   sc_format(arena, "%s-bypassed.log", sc_path_join(arena, launcher->workspace->shown, name));
    plan.no_bypass = sc_format(arena, "the program failed in that step; its output is in %s",
                               rename(log, kept) ? log : kept);
    sc_emit(&launcher->progress,
            "      it failed in the extra step that runs each block alone: again, without that\n");
    launcher->planned++;
    return sc_launch(launcher, name, role, command, plan, out, err);
}

/* A second step shows what an optimizer keeps, and gradients that were never cleared. */
static bool lengthen(sc_launcher *launcher, const sc_trace *trace, sc_plan *plan) {
    sc_rarest_optimizer rarest = sc_trace_rarest_optimizer(trace);
    if (!rarest.weight || rarest.steps > 1 || trace->steps < plan->steps || plan->steps >= SC_LONGEST_WINDOW)
        return false;
    plan->steps = SC_MIN(plan->steps * (rarest.steps ? 2 : 4), SC_LONGEST_WINDOW);
    sc_emitf(&launcher->progress, "an optimizer has not yet stepped twice: again, for %" PRId64 " steps\n",
             plan->steps);
    launcher->planned++;
    return true;
}

static const char *twin_name(sc_arena *arena, int64_t number, const char *suffix) {
    return sc_format(arena, "twin%" PRId64 "%s", number, suffix);
}

/* With the plans that they will have if the reference goes as planned. */
static void start_followers(sc_launcher *launcher, const char *suffix, const char *command, sc_plan plan,
                            int twins, sc_next_test next) {
    if (plan.from_step == SC_EPOCH_END) return; /* they get the step that the reference finds */
    plan.reference = sc_format(launcher->arena, "%s/ref%s", launcher->workspace->folder, suffix);
    for (plan.twin = 1; plan.twin <= twins; plan.twin++)
        sc_launch_ahead(launcher, twin_name(launcher->arena, plan.twin, suffix), command, plan);
    plan.twin = 0;
    plan.pins = next.pins;
    plan.map = next.map;
    if (next.focus) plan.focus = next.focus;
    if (next.name) sc_launch_ahead(launcher, next.name, next.command, plan);
}

sc_status sc_baseline_record(sc_launcher *launcher, const char *suffix, const char *command, sc_plan plan,
                             int twins, sc_next_test next, sc_baseline *out, sc_error *err) {
    sc_arena *arena = launcher->arena;
    const char *name = sc_format(arena, "ref%s", suffix);
    sc_trace *trace = NULL;
    plan.steer = true;
    plan.reference = plan.map = NULL; /* these are for the tests of an earlier round */
    plan.seams = 0;
    start_followers(launcher, suffix, command, plan, twins, next);
    SC_TRY(sc_launch_steps(launcher, name, "the reference", command, plan, &trace, err));
    plan.from_step = trace->lead_in + 1;
    if (trace->sketched && sc_equal(plan.trace, "auto")) {
        plan.trace = trace->steps ? "sketch" : "full";
        if (!trace->steps) {
            sc_emit(&launcher->progress, "the reference takes no step: again, with whole tensors\n");
            launcher->planned++;
            SC_TRY(sc_launch_steps(launcher, name, "the reference", command, plan, &trace, err));
        }
    }
    while (plan.open_ended && !*suffix && lengthen(launcher, trace, &plan))
        SC_TRY(sc_launch_steps(launcher, name, "the reference", command, plan, &trace, err));
    if (trace->steps > 0 && trace->steps < plan.steps) {
        sc_emitf(&launcher->progress,
                 "the reference ends after step %" PRId64
                 ": one more launch, so that this step tests the clipping\n",
                 trace->lead_in + trace->steps);
        plan.steps = trace->steps;
        launcher->planned++;
        SC_TRY(sc_launch_steps(launcher, name, "the reference", command, plan, &trace, err));
    }
    start_followers(launcher, suffix, command, plan, twins, next); /* again, if the plan has changed */
    plan.reference = trace->folder;
    *out = (sc_baseline){.command = command, .plan = plan, .trace = trace};
    for (plan.twin = 1; plan.twin <= twins; plan.twin++) {
        const char *role = twins == 1 ? "the twin" : sc_format(arena, "twin %" PRId64, plan.twin);
        SC_TRY(
            sc_launch_steps(launcher, twin_name(arena, plan.twin, suffix), role, command, plan, &trace, err));
        SC_PUSH(arena, &out->twins, trace);
    }
    return SC_OK;
}

static sc_status read_trace(sc_arena *arena, const char *folder, sc_trace **out, sc_error *err) {
    SC_TRY(sc_trace_open(arena, folder, out, err));
    return sc_trace_verify(*out, err);
}

sc_status sc_baseline_load(sc_arena *arena, const char *folder, const char *suffix,
                           const sc_strings *more_twins, sc_baseline *out, sc_error *err) {
    sc_strings twins = {0};
    sc_strings_add(arena, &twins, more_twins);
    const char *inner = sc_format(arena, "%s/ref%s", folder, suffix);
    if (sc_is_folder(inner)) {
        for (int number = 1; sc_is_folder(sc_format(arena, "%s/twin%d%s", folder, number, suffix)); number++)
            SC_PUSH(arena, &twins, sc_format(arena, "%s/twin%d%s", folder, number, suffix));
        folder = inner;
    }
    sc_trace *trace = NULL;
    SC_TRY(read_trace(arena, folder, &trace, err));
    *out = (sc_baseline){.plan = sc_plan_to_follow(arena, trace), .trace = trace};
    SC_EACH (const char *, twin, &twins) {
        SC_TRY(read_trace(arena, *twin, &trace, err));
        SC_PUSH(arena, &out->twins, trace);
    }
    return SC_OK;
}

sc_status sc_test_load(sc_arena *arena, const char *folder, const char *map, const sc_trace *ref,
                       sc_trace **out, sc_error *err) {
    SC_TRY(read_trace(arena, folder, out, err));
    if (map) SC_TRY(sc_map_text_read(arena, map, &(*out)->map, err));
    return sc_map_check(map ? map : sc_format(arena, "the map in %s", folder), (*out)->map, ref, *out, err);
}

sc_status sc_baseline_judge(const sc_baseline *baseline, const sc_trace *test, sc_verdict **out,
                            sc_follow_up *follow_up, sc_error *err) {
    const sc_runs runs = {.ref = baseline->trace,
                          .test = test,
                          .twins = baseline->twins.items,
                          .twin_count = baseline->twins.count,
                          .test_twin = baseline->test_twin,
                          .unpinned = baseline->unpinned,
                          /* What differs after a lift is only how far it got in each run. */
                          .across_precisions =
                              baseline->across_precisions || (baseline->trace->in_fp32 && test->in_fp32),
                          .wanted_resolution = baseline->wanted_resolution};
    SC_TRY(sc_judge_segments(&runs, out, follow_up, err));
    if (test->map && (*out)->answer == SC_BUG)
        sc_verdict_note(
            *out,
            "a wrong line in the map would look like a bug too; `show --alignment` lists what it matched");
    if (test->replayed)
        sc_verdict_note(
            *out, "%.0f choices of experts were near ties and followed the reference, so they test nothing",
            test->replayed);
    (*out)->ref = sc_strdup(&(*out)->arena, baseline->command ? baseline->command : baseline->trace->folder);
    (*out)->test = sc_strdup(&(*out)->arena, test->folder);
    return SC_OK;
}

/* Or what is left of one, or an output folder. */
static bool is_trace(sc_arena *arena, const char *path) {
    sc_strings names = {0};
    (void)sc_folder_list(arena, path, &names, NULL);
    SC_EACH (const char *, name, &names)
        if (sc_rank_of_file(*name) >= 0) return true;
    return sc_path_exists(sc_path_join(arena, path, "ref/rank0.jsonl"));
}

sc_status sc_compare_paths(sc_arena *arena, const char *ref, const char *test, const sc_strings *twins,
                           const char *map, double wanted_resolution, sc_verdict **out, sc_error *err) {
    SC_TRY(sc_check_wanted_resolution(wanted_resolution, err));
    if (!sc_path_exists(ref)) return sc_fail_errno(err, "open the reference", ref);
    if (!sc_path_exists(test)) return sc_fail_errno(err, "open the test", test);
    const char *other = !is_trace(arena, ref) ? ref : !is_trace(arena, test) ? test : NULL;
    bool has_trace = is_trace(arena, ref) || is_trace(arena, test);
    if (other && has_trace && (!sc_is_folder(other) || sc_looks_like_checkpoint(arena, other)))
        return sc_fail_at(err, SC_ERR_USAGE, other, "name two trace folders, or two checkpoints",
                          "a file or a checkpoint cannot be compared with a trace");
    if (!has_trace) {
        if (twins->count) return sc_refuse(err, "leave out `--twin`", "checkpoints have no twin");
        if (map) return sc_refuse(err, "leave out `--map`", "a map is for two traces, not for checkpoints");
        return sc_compare_checkpoints(arena, ref, test, wanted_resolution, out, err);
    }
    sc_baseline baseline;
    sc_trace *trace = NULL;
    sc_follow_up asks = {0};
    SC_TRY(sc_baseline_load(arena, ref, "", twins, &baseline, err));
    SC_TRY(sc_test_load(arena, test, map, baseline.trace, &trace, err));
    baseline.wanted_resolution = wanted_resolution;
    SC_TRY(sc_baseline_judge(&baseline, trace, out, &asks, err));
    if (asks.graph_pools && sc_parts_stay_apart(trace)) sc_name_statistics(*out, *out);
    return SC_OK;
}
