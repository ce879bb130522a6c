#include "launch/launch.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/threads.h"
#include "launch/outcome.h"
#include "launch/scratch.h"
#include "report/overview.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

/* Seconds. A scheduler's SIGTERM may be a program's cue to save, so one that we only watch gets longer. */
enum { LOOK_EVERY = 1, REPORT_EVERY = 20, LINGER = 20, GRACE = 3, GRACE_TO_SAVE = 30, CTRL_C_PATIENCE = 2 };

sc_strings sc_shell_words(sc_arena *arena, const char *command) {
    sc_strings words = {0};
    SC_PUSH(arena, &words, access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh");
    SC_PUSH(arena, &words, "-c");
    SC_PUSH(arena, &words, command);
    return words;
}

static char **job_environment(const sc_launcher *launcher, const sc_job *job, const char *plan_path) {
    sc_arena *arena = launcher->arena;
    const char *users_path = getenv("PYTHONPATH");
    bool has_path = users_path && *users_path;
    sc_strings ours = {0}, all = {0};
    SC_PUSH(arena, &ours,
            sc_format(arena, "PYTHONPATH=%s%s%s", launcher->runtime.python_path, has_path ? ":" : "",
                      has_path ? users_path : ""));
    SC_PUSH(arena, &ours, sc_format(arena, SC_PLAN_VARIABLE "=%s", plan_path));
    SC_PUSH(arena, &ours, sc_format(arena, "SHARDCHECK_LIBRARY=%s", launcher->runtime.library));
    if (job->log) SC_PUSH(arena, &ours, "PYTHONUNBUFFERED=1"); /* or a hung program's last lines are lost */
    for (char **entry = environ; *entry; entry++) {
        bool replaced = false;
        SC_EACH (const char *, own, &ours) replaced |= strncmp(*entry, *own, strcspn(*own, "=") + 1) == 0;
        if (!replaced) SC_PUSH(arena, &all, *entry);
    }
    SC_EACH (const char *, own, &ours) SC_PUSH(arena, &all, *own);
    SC_PUSH(arena, &all, NULL);
    return (char **)all.items;
}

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
static void warn_of_disk(sc_launcher *launcher, sc_arena *arena, double trace_bytes, bool running) {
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
    sc_arena arena; /* of one look */
    double elapsed, reported_at, closed_at;
} watcher;

static sc_status look(void *context, sc_error *err) {
    (void)err;
    watcher *self = context;
    const sc_job *job = self->job;
    if (job->plan.stop && isinf(self->closed_at) && all_steps_closed(&self->arena, &job->plan))
        self->closed_at = self->elapsed;
    bool due = self->elapsed - self->reported_at >= REPORT_EVERY;
    if (job->has_peers && !due) return SC_OK; /* a thousand writers must not list one folder every second */
    double bytes = folder_bytes(&self->arena, job->plan.folder);
    if (!job->has_peers || !sc_closing_mark(&self->arena, job->plan.folder, 0))
        warn_of_disk(self->launcher, &self->arena, bytes, true);
    if (due) self->reported_at = self->elapsed;
    if (due && job->log)
        sc_emitf(&self->launcher->progress, "      %.0f s, %s recorded; last output: %s\n", self->elapsed,
                 sc_format_bytes(&self->arena, bytes),
                 sc_printable(&self->arena, sc_file_tail(&self->arena, job->log, 1, 100), false));
    return SC_OK;
}

static sc_ending watch(sc_launcher *launcher, const sc_job *job, sc_process *process) {
    watcher self = {.launcher = launcher, .job = job, .closed_at = INFINITY};
    double started = sc_seconds(), looked_at = 0;
    for (bool ended = false;; ended = sc_process_wait(process, 0.05)) {
        self.elapsed = sc_seconds() - started;
        if (launcher->interrupt && *launcher->interrupt) return SC_INTERRUPTED;
        if (ended) return SC_ENDED;
        bool late = launcher->timeout > 0 && self.elapsed > launcher->timeout;
        if (late || self.elapsed > self.closed_at + LINGER)
            return isinf(self.closed_at) ? SC_TIMED_OUT : SC_LINGERED;
        if (self.elapsed - looked_at < LOOK_EVERY) continue;
        looked_at = self.elapsed;
        (void)sc_guard(look, &self, NULL); /* it only informs, and must not unwind past a running command */
        sc_arena_free(&self.arena);
    }
}

static sc_status start(const sc_job *job, sc_process_spec *spec, sc_process *process, sc_error *err) {
    if (!job->log) {
        spec->input = STDIN_FILENO;
        spec->output = job->keep_stdout ? STDERR_FILENO : STDOUT_FILENO;
        spec->errors = STDERR_FILENO;
        spec->attached = isatty(STDIN_FILENO);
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

sc_status sc_job_run(sc_launcher *launcher, sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    if (launcher->interrupt && *launcher->interrupt)
        return sc_fail(err, SC_ERR_INTERRUPTED, NULL, "interrupted");
    job->signs = sc_format(arena, "%s/launch%d", launcher->workspace->own, ++launcher->launched);
    launcher->planned = SC_MAX(launcher->planned, launcher->launched);
    const char *plan_path = sc_path_join(arena, job->signs, "plan.json");
    SC_TRY(sc_folder_make(job->signs, err));
    if (job->plan.scratch) SC_TRY(sc_folder_make(job->plan.scratch, err));
    if (job->has_peers) SC_TRY(sc_file_write(sc_path_join(arena, job->signs, "peers"), "", 0, 0666, err));
    SC_TRY(sc_plan_write(arena, plan_path, &job->plan, err));
    sc_strings words = {0};
    SC_EACH (const char *, word, &job->words) SC_PUSH(arena, &words, *word);
    SC_PUSH(arena, &words, NULL);
    sc_process_spec spec = {.words = (char *const *)words.items,
                            .environment = job_environment(launcher, job, plan_path),
                            .leave_orphans = !job->plan.stop,
                            .litter = job->plan.scratch ? launcher->workspace->scratch : NULL};
    sc_process process;
    SC_TRY(start(job, &spec, &process, err));
    sc_ending ending = watch(launcher, job, &process);
    int signal_number = ending == SC_INTERRUPTED ? *launcher->interrupt : 0;
    sc_process_stop(&process, spec.attached && signal_number == SIGINT ? CTRL_C_PATIENCE : 0,
                    !job->plan.steer && signal_number == SIGTERM ? GRACE_TO_SAVE : GRACE);
    return sc_job_outcome(launcher, job, &process, ending, err);
}

/* A twin starts from the files that the reference found. A test also sees what the reference wrote before it
 * trained, such as shared starting weights, but no checkpoint that it might resume from. */
static sc_status run_in_scratch(sc_launcher *launcher, sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    bool is_test = job->plan.reference && !job->plan.twin;
    job->plan.scratch = sc_path_join(arena, launcher->workspace->scratch, job->plan.twin ? "twin" : "runs");
    if (!is_test) sc_tree_remove(job->plan.scratch);
    SC_TRY(sc_job_run(launcher, job, err));
    sc_scratch_roll_back(arena, job->plan.scratch,
                         sc_path_join(arena, job->signs, job->plan.reference ? "plan.json" : "stepped"));
    return SC_OK;
}

sc_status sc_launch(sc_launcher *launcher, const char *name, const char *role, const char *command,
                    sc_plan plan, sc_trace **out, sc_error *err) {
    sc_arena *arena = launcher->arena;
    sc_job job = {.role = role, .words = sc_shell_words(arena, command), .plan = plan};
    job.log = sc_format(arena, "%s.log", sc_path_join(arena, launcher->workspace->shown, name));
    job.plan.run = sc_unique_id(arena);
    job.plan.stop = true;
    SC_TRY(sc_workspace_add_launch(launcher->workspace, name, &job.plan.folder, err));
    int number = launcher->launched + 1;
    sc_emitf(&launcher->progress, "[%d/%d] %s: %s\n", number, SC_MAX(launcher->planned, number), role,
             sc_printable(arena, command, false));
    double started = sc_seconds();
    SC_TRY(run_in_scratch(launcher, &job, err));
    if (sc_trace_open(arena, job.plan.folder, out, err) != SC_OK)
        return sc_job_quote_output(arena, &job, err);
    const sc_trace *trace = *out;
    SC_TRY(sc_trace_verify(trace, err));
    sc_emitf(&launcher->progress, "      %s in %.1f s\n", sc_trace_extent(arena, trace),
             sc_seconds() - started);
    warn_of_disk(launcher, arena, (double)trace->bytes, false);
    return SC_OK;
}
