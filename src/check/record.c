#include "check/record.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/threads.h"
#include "check/check.h"
#include "check/seams.h"
#include "launch/outcome.h"

enum { ID_BYTES = 1024, AWAIT_FOLDER_SECONDS = 120 };

/* An id that the scheduler gives all tasks of one launch, or NULL. Ranks that share a PyTorch store need
 * none: they agree there (python/shardcheck/inject/peers.py). */
static const char *schedulers_id(sc_arena *arena) {
    const char *chosen = getenv("SHARDCHECK_RUN"), *job = getenv("SLURM_JOB_ID"),
               *step = getenv("SLURM_STEP_ID");
    const char *tasks = getenv("SLURM_NTASKS"), *restarts = getenv("SLURM_RESTART_COUNT");
    if (chosen && *chosen) return chosen;
    if (!job || !step || sc_equal(tasks, "1")) return NULL;
    return sc_format(arena, "slurm-%s.%s.%s", job, step, restarts ? restarts : "0");
}

/* All commands under one `srun` have one id. So each task notes the launch that it has finished, and takes
 * its next `record` for a new one. NULL outside Slurm. */
static const char *tasks_note(const sc_workspace *workspace) {
    const char *task = getenv("SLURM_PROCID"), *rank = getenv("RANK");
    if (!getenv("SLURM_STEP_ID") || getenv("SHARDCHECK_RUN")) return NULL;
    return sc_format(workspace->arena, "%s/finished-%s-%s", workspace->hidden, task ? task : "",
                     rank ? rank : "");
}

/* The id of this writer's launch, given that of the launch whose trace the folder holds. */
static const char *next_id(const sc_workspace *workspace, const char *shared_id, const char *held) {
    sc_arena *arena = workspace->arena;
    const char *prefix = sc_format(arena, "%s+", shared_id), *note = tasks_note(workspace);
    int64_t number = 0;
    if (!sc_equal(held, shared_id) &&
        !(sc_starts_with(held, prefix) && sc_parse_integer(held + strlen(prefix), &number)))
        return shared_id;
    bool finished = note && sc_equal(sc_file_tail(arena, note, 1, ID_BYTES), held);
    return finished ? sc_format(arena, "%s%" PRId64, prefix, number + 1) : held;
}

/* A writer that comes late must not clear what its own launch has already recorded, and one that comes early
 * must wait for the last launch's writers to leave. */
static sc_status join_launch(sc_workspace *workspace, const sc_strings *kept, const char **id,
                             sc_error *err) {
    sc_arena *arena = workspace->arena;
    const char *stamp = sc_path_join(arena, workspace->hidden, "run"), *shared_id = schedulers_id(arena);
    bool joins = false;
    *id = sc_unique_id(arena);
    for (double since = sc_seconds(); shared_id; sc_workspace_step_out(workspace)) {
        const char *held = sc_file_tail(arena, stamp, 1, ID_BYTES);
        *id = next_id(workspace, shared_id, held);
        joins = sc_equal(*id, held);
        if (joins || workspace->alone) break;
        if (sc_seconds() > since + AWAIT_FOLDER_SECONDS)
            return sc_fail(err, SC_ERR_USAGE,
                           (&(sc_diag){.file = workspace->shown,
                                       .hint = "wait for it, or name another folder with `-o`"}),
                           "another launch is still recording in the output folder");
    }
    sc_workspace view = *workspace;
    view.alone &= !joins;
    SC_TRY(sc_workspace_clear(&view, kept, err));
    if (view.alone) SC_TRY(sc_file_write(stamp, *id, strlen(*id), 0666, err));
    sc_workspace_admit(workspace);
    return SC_OK;
}

static sc_status follow_reference(sc_arena *arena, sc_plan *plan, sc_error *err) {
    const char *folder = plan->reference, *inner = sc_path_join(arena, folder, "ref");
    sc_trace *trace = NULL;
    SC_TRY(sc_trace_open(arena, sc_is_folder(inner) ? inner : folder, &trace, err));
    if (!trace->steer)
        return sc_fail(err, SC_ERR_USAGE,
                       (&(sc_diag){.file = folder, .hint = "record the reference with `--steer`"}),
                       "a steered run needs a steered reference, and this one was only watched");
    SC_TRY(sc_check_first_step(plan->from_step, trace, err));
    SC_TRY(sc_check_lifted(plan->in_fp32, trace, err));
    const sc_plan given = *plan;
    *plan = sc_plan_to_follow(arena, trace);
    plan->twin = given.twin;
    plan->seams = given.seams;
    plan->no_bypass = given.no_bypass;
    return SC_OK;
}

/* The ranks that ran under this writer, each of which left a sign `rankN`. */
static sc_status own_ranks(sc_arena *arena, const sc_job *job, sc_recorded *out, sc_error *err) {
    sc_strings names;
    SC_TRY(sc_folder_list(arena, job->signs, &names, err));
    SC_EACH (const char *, name, &names) {
        int64_t rank = 0;
        if (!sc_starts_with(*name, "rank") || !sc_parse_integer(*name + 4, &rank)) continue;
        const sc_json *mark = sc_closing_mark(arena, job->plan.folder, rank);
        if (!mark)
            return sc_fail(err, SC_ERR_COMMAND,
                           (&(sc_diag){.file = job->plan.folder,
                                       .hint = "look in the command's output for why it ended early"}),
                           "rank %" PRId64 " did not finish its record", rank);
        out->world = (int)sc_json_integer(sc_json_get(mark, "world"), 0);
        SC_PUSH(arena, &out->ranks, (int)rank);
    }
    return SC_OK;
}

/* Moves this writer's ranks into the output folder. A program in C claims none, and holds them all. */
static sc_status publish(const sc_workspace *workspace, const char *signs, sc_error *err) {
    sc_arena *arena = workspace->arena;
    bool has_claims = sc_path_exists(sc_path_join(arena, signs, "began"));
    sc_strings names;
    SC_TRY(sc_folder_list(arena, workspace->incoming, &names, err));
    SC_EACH (const char *, name, &names) {
        const char *claim = sc_format(arena, "%s/rank%d", signs, sc_rank_of_file(*name));
        const char *from = sc_path_join(arena, workspace->incoming, *name);
        char link[1];
        /* A later segment's folder goes as one. */
        if ((has_claims && !sc_path_exists(claim) && !sc_is_folder(from)) ||
            readlink(from, link, sizeof link) > 0)
            continue;
        if (rename(from, sc_path_join(arena, workspace->folder, *name)) != 0)
            return sc_fail_errno(err, "move the trace", from);
        /* Other writers' ranks still look there for the closing mark. */
        if (!sc_ends_with(*name, ".safetensors") && symlink(sc_format(arena, "../../%s", *name), from) != 0)
            return sc_fail_errno(err, "make the link", from);
    }
    return SC_OK;
}

/* The output folder may hold the user's own files too, so a guarded program cannot be let into it. */
static sc_status run_steered(sc_launcher *launcher, sc_job *job, sc_error *err) {
    const sc_workspace *workspace = launcher->workspace;
    job->scratch = "run";
    job->plan.folder = workspace->incoming;
    SC_TRY(sc_folder_make(workspace->incoming, err));
    sc_status status = sc_job_run(launcher, job, err);
    if (status != SC_OK && status != SC_ERR_INTERRUPTED && sc_job_turns_to_sketches(launcher, job)) {
        sc_tree_remove(workspace->incoming);
        sc_file_guard_discard(&launcher->guard, job->scratch);
        return run_steered(launcher, job, err);
    }
    job->plan.folder = workspace->folder;
    sc_status published = job->signs ? publish(workspace, job->signs, status == SC_OK ? err : NULL) : SC_OK;
    const char *summary = sc_file_guard_summary(&launcher->guard);
    if (summary) sc_emitf(&launcher->progress, "the guard %s\n", summary);
    return status == SC_OK ? published : status;
}

static void plan_for_seams(sc_arena *arena, sc_job *job) {
    sc_plan *plan = &job->plan;
    sc_text command = {.arena = arena};
    SC_EACH (const char *, word, &job->words) sc_text_printf(&command, "%s ", *word);
    bool is_test = plan->reference && !plan->twin;
    plan->resumes =
        plan->seams > 0 || (is_test && sc_seams_expected(arena, "", command.data, SC_GUESS_SEAMS).awaited);
    if (!is_test || plan->seams < 0) plan->seams = 0;
    if (plan->resumes && sc_equal(plan->trace, "auto")) plan->trace = "full";
}

sc_status sc_recording_run(sc_arena *arena, const sc_recording *recording, sc_recorded *out, sc_error *err) {
    sc_launcher launcher = {.arena = arena,
                            .progress = recording->progress,
                            .interrupt = recording->interrupt,
                            .signals = recording->signals,
                            .guard = {recording->no_guard, recording->allow_write},
                            .timeout = recording->timeout};
    sc_job job = {.role = "the command",
                  .words = recording->words,
                  .plan = recording->plan,
                  .keep_stdout = recording->keep_stdout,
                  .has_peers = true};
    sc_strings kept = {0};
    SC_TRY(sc_check_steps(job.plan.steps, err));
    SC_TRY(sc_check_trace_kind(job.plan.trace, err));
    SC_TRY(sc_check_first_step(job.plan.from_step, NULL, err));
    if (job.plan.reference) {
        SC_TRY(follow_reference(arena, &job.plan, err));
        SC_PUSH(arena, &kept, job.plan.reference);
    }
    plan_for_seams(arena, &job);
    SC_TRY(sc_workspace_open(arena, recording->output, true, &launcher.workspace, err));
    SC_TRY(join_launch(launcher.workspace, &kept, &job.plan.run, err));
    SC_TRY(sc_runtime_install(launcher.workspace, &launcher.runtime, err));
    job.plan.stop = job.plan.steer || job.plan.audit;
    job.plan.folder = launcher.workspace->folder;
    sc_status status = job.plan.stop ? run_steered(&launcher, &job, err) : sc_job_run(&launcher, &job, err);
    const char *note = tasks_note(launcher.workspace);
    if (note) (void)sc_file_write(note, job.plan.run, strlen(job.plan.run), 0666, NULL);
    *out = (sc_recorded){.own_exit = job.own_exit, .guard = sc_file_guard_summary(&launcher.guard)};
    SC_TRY(status);
    if (job.plan.watch_replicas) return SC_OK;
    SC_TRY(own_ranks(arena, &job, out, err));
    if (job.plan.audit) return SC_OK;
    if (out->ranks.count && out->ranks.count < (size_t)out->world) return SC_OK;
    return sc_trace_open(arena, recording->output, &out->trace, err);
}
