/* One run of a command: starting it under its plan and its guard, watching it, and ending it. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/progress.h"
#include "base/threads.h"
#include "launch/ahead.h"
#include "launch/job.h"
#include "launch/outcome.h"

/* Seconds. One that we only watch gets longer, to save. */
enum { LOOK_EVERY = 1, REPORT_EVERY = 20, LINGER = 20, GRACE = 3, GRACE_TO_SAVE = 30, CTRL_C_PATIENCE = 2 };
enum { STRAY_LOOKS = 15 }; /* in a row, so that a script may ask PyTorch for its version */
enum { SIGNALLED = 128 };
static const double SHORTEST_POLL = 0.002, LONGEST_POLL = 0.02;

static double folder_bytes(sc_arena *arena, const char *folder) {
    sc_strings names = {0};
    double bytes = 0;
    struct stat info;
    if (sc_folder_list(arena, folder, &names, NULL) != SC_OK) return 0;
    SC_EACH (const char *, name, &names)
        if (stat(sc_path_join(arena, folder, *name), &info) == 0) bytes += (double)info.st_size;
    return bytes;
}

/* Each launch to come needs as much as this one, and one that is running may well double. */
void sc_warn_of_disk(sc_launcher *launcher, sc_arena *arena, double trace_bytes, bool running) {
    double needed = trace_bytes * (launcher->planned - launcher->launched + running);
    double free_bytes = sc_free_bytes(launcher->workspace->folder);
    if (launcher->warned_of_disk || needed <= free_bytes) return;
    launcher->warned_of_disk = true;
    sc_emitf(&launcher->progress,
             "warning: the traces may need another %s, and the disk has %s free; try fewer `--steps`, or "
             "another folder with `-o`\n",
             sc_format_bytes(arena, needed), sc_format_bytes(arena, free_bytes));
}

static bool all_steps_closed(sc_arena *arena, const sc_plan *plan) {
    const sc_json *first = sc_closing_mark(arena, plan->folder, 0);
    if (sc_json_integer(sc_json_get(first, "steps"), 0) < plan->steps) return false;
    for (int64_t rank = 1; rank < sc_json_integer(sc_json_get(first, "world"), 1); rank++)
        if (!sc_closing_mark(arena, plan->folder, rank)) return false;
    return true;
}

typedef struct {
    sc_launcher *launcher;
    const sc_job *job;
    const sc_process *process;
    sc_arena arena; /* of one look */
    int stray_looks;
    double elapsed, reported_at, closed_at;
} watcher;

static sc_status look(void *context, sc_error *err) {
    (void)err;
    watcher *self = context;
    const sc_job *job = self->job;
    if (job->plan.stop && !job->plan.seams && isinf(self->closed_at) &&
        all_steps_closed(&self->arena, &job->plan))
        self->closed_at = self->elapsed;
    (void)folder_bytes(&self->arena, job->signs); /* listing makes NFS forget that a sign was missing */
    self->stray_looks = sc_job_has_stray(&self->arena, job, self->process) ? self->stray_looks + 1 : 0;
    sc_ahead_mind_memory(self->launcher);
    sc_ahead_mind_cores(self->launcher, &self->arena, job);
    bool due = self->elapsed - self->reported_at >= REPORT_EVERY;
    if (job->has_peers && !due) return SC_OK; /* a thousand writers must not list one folder every second */
    double bytes = folder_bytes(&self->arena, job->plan.folder);
    if (!job->has_peers || !sc_closing_mark(&self->arena, job->plan.folder, 0))
        sc_warn_of_disk(self->launcher, &self->arena, bytes, true);
    if (due) self->reported_at = self->elapsed;
    if (due && job->log)
        sc_emitf(&self->launcher->progress, "      %.0f s, %s recorded; last output: %s\n", self->elapsed,
                 sc_format_bytes(&self->arena, bytes),
                 sc_printable(&self->arena, sc_file_tail(&self->arena, job->log, 1, 100), false));
    return SC_OK;
}

static void pass_signals(const sc_launcher *launcher, const sc_process *process, int *passed) {
    for (int number = 1; launcher->signals && number < SC_SIGNAL_COUNT; number++) {
        int count = launcher->signals[number];
        if (count != passed[number]) sc_process_pass(process, number);
        passed[number] = count;
    }
}

static sc_ending watch(sc_launcher *launcher, const sc_job *job, sc_process *process) {
    watcher self = {.launcher = launcher, .job = job, .process = process, .closed_at = INFINITY};
    const char *stopped = sc_path_join(launcher->arena, job->signs, "stopped");
    double started = sc_seconds(), looked_at = 0;
    int passed[SC_SIGNAL_COUNT] = {0};
    for (bool ended = false;;
         ended = sc_process_wait(process, fmin(SHORTEST_POLL + self.elapsed / 20, LONGEST_POLL))) {
        self.elapsed = sc_seconds() - started;
        pass_signals(launcher, process, passed);
        if (launcher->interrupt && *launcher->interrupt && !launcher->signals) return SC_INTERRUPTED;
        if (job->plan.stop && sc_path_exists(stopped)) return SC_STOPPED;
        if (ended) return SC_ENDED;
        if (self.stray_looks >= STRAY_LOOKS) return SC_STRAYED;
        bool late = launcher->timeout > 0 && self.elapsed > launcher->timeout;
        if (late || self.elapsed > self.closed_at + LINGER)
            return isinf(self.closed_at) ? SC_TIMED_OUT : SC_STOPPED;
        if (self.elapsed - looked_at < LOOK_EVERY) continue;
        looked_at = self.elapsed;
        (void)sc_guard(look, &self, NULL); /* it only informs, and must not unwind past a running command */
        sc_arena_free(&self.arena);
    }
}

static bool is_attached(const sc_job *job) { return !job->log && (!job->plan.stop || isatty(STDIN_FILENO)); }

static sc_status start(const sc_job *job, sc_process_spec *spec, sc_process *process, sc_error *err) {
    if (!job->log) {
        spec->input = STDIN_FILENO;
        spec->output = job->keep_stdout ? STDERR_FILENO : STDOUT_FILENO;
        spec->errors = STDERR_FILENO;
        spec->attached = is_attached(job);
        return sc_process_start(spec, process, err);
    }
    spec->output = spec->errors = open(job->log, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666);
    if (spec->output < 0) return sc_fail_errno(err, "create the file", job->log);
    spec->input = open("/dev/null", O_RDONLY | O_CLOEXEC);
    sc_status status = spec->input < 0 ? sc_fail_errno(err, "open the file", "/dev/null")
                                       : sc_process_start(spec, process, err);
    if (spec->input >= 0) close(spec->input);
    close(spec->output);
    return status;
}

static sc_status leave_sign(sc_arena *arena, const sc_job *job, const char *name, sc_error *err) {
    return sc_file_write(sc_path_join(arena, job->signs, name), "", 0, 0666, err);
}

static sc_status open_guard(sc_launcher *launcher, sc_error *err) {
    const sc_workspace *at = launcher->workspace;
    sc_guard_home home = {at->arena,   at->shown, at->folder,
                          at->scratch, at->own,   sc_path_join(at->arena, at->hidden, "lock")};
    return sc_file_guard_open(&launcher->guard, &home, &launcher->progress, err);
}

static sc_status prepare_guard(sc_launcher *launcher, sc_job *job, sc_process_spec *spec, sc_error *err) {
    sc_arena *arena = launcher->arena;
    sc_file_guard *guard = &launcher->guard;
    sc_strings ours = {0};
    SC_PUSH(arena, &ours, job->plan.folder);
    SC_PUSH(arena, &ours, launcher->runtime.python_path); /* Python keeps its compiled code there */
    SC_TRY(sc_file_guard_prepare(guard, sc_file_guard_scratch(guard, job->scratch), job->signs, &ours,
                                 job->ahead, &job->guarded, err));
    job->plan.scratch = job->guarded.scratch.shared;
    spec->prepare = sc_file_guard_enter;
    spec->context = &job->guarded;
    SC_PUSH(arena, &spec->litter, launcher->workspace->scratch);
    SC_PUSH(arena, &spec->litter, guard->local);
    SC_PUSH(arena, &spec->litter, guard->temporary);
    SC_PUSH(arena, &spec->litter, job->guarded.temporary);
    return SC_OK;
}

static void end(sc_launcher *launcher, const sc_job *job, sc_process *process, sc_ending ending) {
    bool ctrl_c = is_attached(job) && ending == SC_INTERRUPTED && *launcher->interrupt == SIGINT;
    if (ending == SC_STOPPED || ending == SC_STRAYED)
        sc_process_cut(process);
    else
        sc_process_stop(process, ctrl_c ? CTRL_C_PATIENCE : 0, job->plan.stop ? GRACE : GRACE_TO_SAVE);
    (void)leave_sign(launcher->arena, job, "ended", NULL); /* for the ranks that are out of our reach */
}

static sc_own_exit own_exit_of(const sc_launcher *launcher, const sc_process *process) {
    int status = process->wait_status;
    sc_own_exit own = {.code = WIFEXITED(status) ? WEXITSTATUS(status) : SIGNALLED + WTERMSIG(status)};
    for (int number = 1; launcher->signals && number < SC_SIGNAL_COUNT; number++)
        own.signalled |= launcher->signals[number] > 0;
    return own;
}

static sc_status start_under_guard(sc_launcher *launcher, sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    const char *plan_path = sc_path_join(arena, job->signs, "plan.json");
    sc_strings words = {0};
    sc_strings_add(arena, &words, &job->words);
    SC_PUSH(arena, &words, NULL);
    sc_process_spec spec = {.words = (char *const *)words.items, .watched = !job->plan.stop};
    if (job->scratch && !launcher->guard.off) SC_TRY(prepare_guard(launcher, job, &spec, err));
    job->plan.has_peers = job->has_peers;
    SC_TRY(sc_plan_write(arena, plan_path, &job->plan, err));
    spec.environment = sc_job_environment(launcher, job, plan_path);
    SC_TRY(start(job, &spec, &job->process, err));
    job->started = true;
    return SC_OK;
}

sc_status sc_job_start(sc_launcher *launcher, sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    if (launcher->interrupt && *launcher->interrupt)
        return sc_fail(err, SC_ERR_INTERRUPTED, NULL, "interrupted");
    if (job->scratch && !launcher->guard.home.arena) SC_TRY(open_guard(launcher, err));
    job->signs = sc_format(arena, "%s/launch-%s", launcher->workspace->own, sc_unique_id(arena));
    SC_TRY(sc_folder_make(job->signs, err));
    SC_TRY(leave_sign(arena, job, "launched", err));
    if (job->has_peers) SC_TRY(leave_sign(arena, job, "peers", err));
    if (job->ahead) SC_TRY(leave_sign(arena, job, SC_SIGN_WAIT, err));
    if (job->held) SC_TRY(leave_sign(arena, job, SC_SIGN_HOLD, err));
    SC_TRY(sc_job_make_site(launcher, job, err));
    return start_under_guard(launcher, job, err);
}

sc_status sc_job_run(sc_launcher *launcher, sc_job *job, sc_error *err) {
    if (!job->started) SC_TRY(sc_job_start(launcher, job, err));
    launcher->launched++;
    launcher->planned = SC_MAX(launcher->planned, launcher->launched);
    sc_ending ending = watch(launcher, job, &job->process);
    while (job->process.start_error == SC_NOT_PREPARED) { /* trying is the only sure test of a level */
        sc_file_guard_weaken(&launcher->guard);
        SC_TRY(start_under_guard(launcher, job, err));
        ending = watch(launcher, job, &job->process);
    }
    end(launcher, job, &job->process, ending);
    job->started = false;
    job->ended_by_itself = ending == SC_ENDED;
    if (job->plan.scratch) sc_file_guard_collect(&launcher->guard, &job->guarded);
    SC_TRY(sc_job_take_engine_record(launcher->arena, job, err));
    if (!job->plan.stop) sc_job_take_last_start(launcher, job);
    sc_job_clean_up(launcher, job);
    sc_progress_begin(); /* of reading what it recorded */
    if (ending == SC_ENDED) job->own_exit = own_exit_of(launcher, &job->process);
    job->breakage = sc_job_breakage(launcher->arena, job, &job->process, ending);
    return sc_job_outcome(launcher, job, &job->process, ending, err);
}
