#include "launch/launch.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/threads.h"
#include "launch/ahead.h"
#include "launch/fallback.h"
#include "launch/guard/landlock.h"
#include "launch/job.h"
#include "launch/outcome.h"
#include "report/overview.h"
#include "trace/sketches.h"

enum { SEARCHED_BYTES = 256 << 10, AWAIT_END_SECONDS = 10 };

sc_strings sc_shell_words(sc_arena *arena, const char *command) {
    sc_strings words = {0};
    SC_PUSH(arena, &words, access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh");
    SC_PUSH(arena, &words, "-c");
    SC_PUSH(arena, &words, command);
    return words;
}

sc_job sc_job_for(const sc_launcher *launcher, const char *name, const char *command, sc_plan plan) {
    sc_arena *arena = launcher->arena;
    plan.run = sc_unique_id(arena);
    plan.stop = true;
    return (sc_job){.name = name,
                    .words = sc_shell_words(arena, command),
                    .plan = plan,
                    .log = sc_format(arena, "%s.log", sc_path_join(arena, launcher->workspace->shown, name))};
}

bool sc_job_turns_to_sketches(sc_launcher *launcher, sc_job *job) {
    if (!sc_equal(job->plan.trace, "auto") || !sc_trace_went_over_budget(launcher->arena, job->plan.folder))
        return false;
    sc_emitf(&launcher->progress, "      whole tensors would take over %.0f MiB: again, with sketches\n",
             sc_full_trace_limit() / 0x1p20);
    job->plan.trace = "sketch";
    return true;
}

static const char *output_of(sc_arena *arena, const sc_job *job) {
    return sc_file_tail(arena, job->log, SEARCHED_BYTES, SEARCHED_BYTES);
}

/* Whether a test that failed names a file that the reference wrote before it trained, or that file's folder.
 */
static bool misses_start(sc_launcher *launcher, const char *output) {
    sc_arena *arena = launcher->arena;
    sc_scratch start = sc_file_guard_scratch(&launcher->guard, "start");
    sc_strings paths = sc_scratch_changes(arena, &start);
    SC_EACH (const char *, path, &paths) {
        const char *folder = sc_path_parent(arena, *path);
        if (strstr(output, strrchr(*path, '/') + 1)) return true;
        if (!sc_path_exists(folder) && strstr(output, strrchr(folder, '/') + 1)) return true;
    }
    return false;
}

/* After a failure: changes what the guard may have done to cause it, and says so. False if there is nothing.
 */
static bool can_retry(sc_launcher *launcher, const sc_job *job, bool is_test) {
    if (!job->plan.scratch) return false;
    const char *output = output_of(launcher->arena, job);
    if (sc_ahead_was_in_the_way(launcher, job, output)) {
        sc_emit(&launcher->progress,
                "      it may have lacked a port or memory: again, with no other launch starting\n");
        sc_ahead_drop(launcher);
        return launcher->one_at_a_time = true;
    }
    if (is_test && !launcher->shares_start && misses_start(launcher, output)) {
        sc_emit(&launcher->progress,
                "      again, with the files that the reference wrote before it trained\n");
        return launcher->shares_start = true;
    }
    if (!sc_overlay_was_in_the_way(&launcher->guard, &job->guarded, output) || !sc_landlock_works())
        return false;
    sc_emit(&launcher->progress, "      it met a limit of the guard's overlay: again, under Landlock\n");
    sc_file_guard_weaken(&launcher->guard);
    return true;
}

/* Every launch starts from the user's real files. What the reference wrote before it trained is put by, for a
 * test that fails without it; a checkpoint to resume from never is. */
static sc_status run_in_scratch(sc_launcher *launcher, sc_job *job, bool is_test, sc_error *err) {
    bool is_reference = !job->plan.reference, inherits = is_test && launcher->shares_start;
    if (!job->ahead) job->scratch = is_reference || inherits ? "start" : "run";
    if (!inherits && !job->ahead) sc_file_guard_discard(&launcher->guard, job->scratch);
    SC_TRY(sc_job_run(launcher, job, err));
    if (job->plan.scratch && (is_reference || inherits))
        sc_scratch_roll_back(launcher->arena, &job->guarded.scratch,
                             sc_path_join(launcher->arena, job->signs, inherits ? "plan.json" : "began"));
    else
        sc_file_guard_discard(&launcher->guard, job->scratch);
    return SC_OK;
}

/* A program that cannot foresee its epoch's end tells afterwards where the record should have begun. */
static bool missed_epoch_end(sc_launcher *launcher, sc_job *job) {
    int64_t first = sc_missed_first_step(launcher->arena, job);
    if (!first) return false;
    sc_emitf(&launcher->progress, "      its first epoch has ended: again, from step %lld\n",
             (long long)first);
    job->plan.from_step = first;
    return true;
}

static sc_status run_until_settled(sc_launcher *launcher, const char *name, sc_job *job, sc_error *err) {
    bool is_test = job->plan.reference && (!job->plan.twin || job->plan.of_test);
    for (;; launcher->planned++) {
        job->ahead = sc_ahead_take(launcher, name, job);
        if (!job->ahead) SC_TRY(sc_workspace_add_launch(launcher->workspace, name, &job->plan.folder, err));
        sc_status status = run_in_scratch(launcher, job, is_test, err);
        if (status == SC_ERR_COMMAND && sc_job_turns_to_sketches(launcher, job)) continue;
        if (status == SC_ERR_COMMAND && missed_epoch_end(launcher, job)) continue;
        if ((status != SC_ERR_COMMAND && status != SC_ERR_IO) || !can_retry(launcher, job, is_test))
            return status;
    }
}

sc_status sc_launch(sc_launcher *launcher, const char *name, const char *role, const char *command,
                    sc_plan plan, sc_trace **out, sc_error *err) {
    sc_arena *arena = launcher->arena;
    sc_job job = sc_job_for(launcher, name, command, plan);
    job.role = role;
    int number = launcher->launched + 1;
    sc_emitf(&launcher->progress, "[%d/%d] %s: %s\n", number, SC_MAX(launcher->planned, number), role,
             sc_printable(arena, command, false));
    double started = sc_seconds();
    SC_TRY(sc_run_or_fall_back(run_until_settled, launcher, name, &job, err));
    if (sc_trace_open(arena, job.plan.folder, out, err) != SC_OK)
        return sc_job_quote_output(arena, &job, err);
    const sc_trace *trace = *out;
    SC_TRY(sc_trace_verify(trace, err));
    if (!plan.reference) launcher->has_light_reference = sc_ahead_is_light(arena, &job, trace);
    sc_emitf(&launcher->progress, "      %s in %.1f s%s\n", sc_trace_extent(arena, trace),
             sc_seconds() - started, job.ahead && job.early ? " more; it began beside the twin" : "");
    sc_warn_of_disk(launcher, arena, (double)trace->bytes, false);
    return SC_OK;
}

void sc_launcher_report(const sc_launcher *launcher, sc_verdict *verdict) {
    const char *summary = sc_file_guard_summary(&launcher->guard);
    if (verdict && summary) sc_verdict_fact(verdict, "guard", "%s", summary);
    for (size_t i = 0; verdict && i < launcher->notes.count; i++)
        sc_verdict_note(verdict, "%s", launcher->notes.items[i]);
}

void sc_launch_await_end(sc_arena *arena, const char *plan_path) {
    sc_plan plan;
    if (sc_plan_read(arena, plan_path, &plan, NULL) != SC_OK || !plan.stop) return;
    const char *signs = sc_path_parent(arena, plan_path), *ended = sc_path_join(arena, signs, "ended");
    if (!sc_path_exists(sc_path_join(arena, signs, "launched")) ||
        sc_file_write(sc_path_join(arena, signs, "stopped"), "", 0, 0666, NULL) != SC_OK)
        return;
    for (double since = sc_seconds(); sc_seconds() < since + AWAIT_END_SECONDS && !sc_path_exists(ended);)
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
}
