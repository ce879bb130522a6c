#include "launch/outcome.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

enum { QUOTED_LINES = 20, SEARCHED_BYTES = 256 << 10, SHELL_NOT_FOUND = 127 };

#define INJECTION_HINT                                                                                       \
    "start Python without `-I`, `-E`, `-S` and `env -i`, and pass PYTHONPATH into any container or remote "  \
    "shell"
#define PROGRAM_FAILED "the program "       /* how python/shardcheck/recorder/exits.py begins */
#define CAPTURE_FAILED "the capture failed" /* and recorder/record.py */

/* torchrun ends with a page about itself. The rank's own error stands just before that. */
static char *launchers_epilogue(char *text) {
    char *end = strstr(text, "elastic/multiprocessing/api.py");
    if (!end || !strstr(end, "ChildFailedError")) return NULL;
    while (end > text && end[-1] != '\n') end--;
    return end > text ? end : NULL;
}

sc_status sc_job_quote_output(sc_arena *arena, const sc_job *job, sc_error *err) {
    if (!job->log || *err->excerpt) return err->status;
    char *text = sc_file_end(arena, job->log, SEARCHED_BYTES), *end = text + strlen(text),
         *epilogue = launchers_epilogue(text);
    const char *cause = epilogue ? strstr(epilogue, "Root Cause") : NULL;
    size_t room = sizeof err->excerpt - 1;
    if (cause) {
        const char *last = sc_last_lines(cause, end, QUOTED_LINES, room / 4);
        snprintf(err->excerpt, sizeof err->excerpt, "%s\n...\n%s",
                 sc_last_lines(text, epilogue, QUOTED_LINES, room / 2), last);
    } else {
        snprintf(err->excerpt, sizeof err->excerpt, "%s", sc_last_lines(text, end, QUOTED_LINES, room));
    }
    if (!*err->file) snprintf(err->file, sizeof err->file, "%s", job->log);
    return err->status;
}

const sc_json *sc_closing_mark(sc_arena *arena, const char *folder, int64_t rank) {
    const char *line =
        sc_file_tail(arena, sc_format(arena, "%s/rank%" PRId64 ".jsonl", folder, rank), 1, 64 << 10);
    sc_json *mark = NULL;
    if (sc_json_parse(arena, line, strlen(line), &mark, NULL, NULL) != SC_OK) return NULL;
    return sc_equal(sc_json_string(sc_json_get(mark, "event"), NULL), "close") ? mark : NULL;
}

/* The path of the first file in the folder whose name has this ending, or NULL. */
static const char *find_file(sc_arena *arena, const char *folder, const char *ending) {
    sc_strings names = {0};
    if (sc_folder_list(arena, folder, &names, NULL) != SC_OK) return NULL;
    SC_EACH (const char *, name, &names)
        if (sc_ends_with(*name, ending)) return sc_path_join(arena, folder, *name);
    return NULL;
}

static sc_status recording_failure(sc_arena *arena, const sc_job *job, int wait_status, sc_error *err) {
    const char *path = find_file(arena, job->plan.folder, ".failed");
    if (!path) path = find_file(arena, job->signs, "failed");
    char *lines = path ? sc_file_end(arena, path, sizeof err->message + sizeof err->hint) : NULL;
    if (!lines || !*lines) return SC_OK;
    const char *message = strsep(&lines, "\n"), *hint = strsep(&lines, "\n");
    if (sc_starts_with(message, PROGRAM_FAILED) && !WIFEXITED(wait_status))
        return sc_fail_with(err, SC_ERR_COMMAND, hint, "%s failed: %s", job->role, message);
    if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status))
        return sc_fail_with(err, SC_ERR_COMMAND, hint, "%s failed with exit code %d: %s", job->role,
                            WEXITSTATUS(wait_status), message);
    return sc_fail_with(err, SC_ERR_COMMAND, hint, "%s could not be recorded: %s", job->role, message);
}

sc_breakage sc_job_breakage(sc_arena *arena, const sc_job *job, const sc_process *process, sc_ending ending) {
    if (!job->log || (ending != SC_ENDED && ending != SC_STOPPED)) return SC_NOTHING_BROKE;
    const char *path = find_file(arena, job->plan.folder, ".failed"),
               *words = path ? sc_file_end(arena, path, SEARCHED_BYTES) : "";
    if (sc_starts_with(words, CAPTURE_FAILED)) return SC_CAPTURE_BROKE;
    if (path) return sc_starts_with(words, PROGRAM_FAILED) ? SC_PROGRAM_BROKE : SC_NOTHING_BROKE;
    if (ending != SC_ENDED || !process->wait_status || find_file(arena, job->signs, "failed"))
        return SC_NOTHING_BROKE;
    bool met_capture = find_file(arena, job->plan.folder, ".jsonl") ||
                       strstr(sc_file_end(arena, job->log, SEARCHED_BYTES), "/shardcheck/pytorch/");
    return met_capture ? SC_PROGRAM_BROKE : SC_NOTHING_BROKE;
}

static sc_status command_failure(const sc_job *job, const sc_process *process, sc_error *err) {
    int status = process->wait_status;
    if (process->start_error)
        return sc_fail_with(err, SC_ERR_COMMAND, "check the program's name and PATH", "cannot start `%s`: %s",
                            job->words.items[0], strerror(process->start_error));
    if (status == 0) return SC_OK;
    const char *hint = job->plan.steer ? "run it alone: if it works there, try `--no-thorough`, since "
                                         "steering changes losses and weights"
                                       : "run it alone, and fix what its output reports";
    if (WIFSIGNALED(status)) {
        if (WTERMSIG(status) == SIGKILL)
            hint = "the system may have run out of memory: try a smaller model or batch";
        return sc_fail_with(err, SC_ERR_COMMAND, hint, "%s was killed by signal %d (%s)", job->role,
                            WTERMSIG(status), strsignal(WTERMSIG(status)));
    }
    char index[4096];
    snprintf(index, sizeof index, "%s/rank0.jsonl", job->plan.folder);
    if (!sc_path_exists(index))
        hint = "it failed before anything was recorded: run it alone, and fix what its output reports";
    if (WEXITSTATUS(status) == SHELL_NOT_FOUND) hint = "check the program's name and PATH";
    return sc_fail_with(err, SC_ERR_COMMAND, hint, "%s failed with exit code %d", job->role,
                        WEXITSTATUS(status));
}

int64_t sc_missed_first_step(sc_arena *arena, const sc_job *job) {
    int64_t first = 0;
    if (job->plan.from_step != SC_EPOCH_END || !find_file(arena, job->signs, "epoch-missed")) return 0;
    return sc_parse_integer(sc_file_end(arena, sc_path_join(arena, job->signs, "epoch"), 32), &first) ? first
                                                                                                      : 0;
}

static sc_status epoch_end_failure(sc_arena *arena, const sc_job *job, sc_error *err) {
    int64_t first = sc_missed_first_step(arena, job);
    if (first)
        return sc_fail_with(
            err, SC_ERR_COMMAND, sc_format(arena, "record it with `--from-step %" PRId64 "`", first),
            "%s was not recorded: the end of its first epoch could not be foreseen", job->role);
    if (!find_file(arena, job->signs, "no-epochs")) return SC_OK;
    return sc_fail_with(
        err, SC_ERR_COMMAND, "give `--from-step` the number of the epoch's last step but one",
        "%s shows no epochs: it takes no batch from a `DataLoader`, and has no variable `epoch`", job->role);
}

static sc_status nothing_recorded(sc_arena *arena, const sc_job *job, sc_error *err) {
    bool began = find_file(arena, job->signs, "torch");
    if (began && job->plan.from_step == SC_EPOCH_END)
        return sc_fail_with(
            err, SC_ERR_COMMAND,
            "let it train into a second epoch, on less data if need be, or give `--from-step` a number",
            "%s recorded nothing: it ended before an epoch was seen to end", job->role);
    if (began && (job->plan.from_step > 1 || job->plan.watch_replicas))
        return sc_fail_with(err, SC_ERR_COMMAND,
                            "let it train that long; only the steps of a `torch.optim` optimizer are counted",
                            "%s recorded nothing: it ended before optimizer step %" PRId64, job->role,
                            SC_MAX(job->plan.from_step, 1));
    if (!find_file(arena, job->signs, "python"))
        return sc_fail_with(err, SC_ERR_COMMAND, INJECTION_HINT,
                            "%s recorded nothing: no Python process loaded the injected capture code",
                            job->role);
    if (!find_file(arena, job->signs, "torch"))
        return sc_fail_with(
            err, SC_ERR_COMMAND,
            "name a command that trains a PyTorch model, or runs ONNX Runtime; a script that starts "
            "it must keep PYTHONPATH",
            "%s recorded nothing: it never imported PyTorch, and called no module", job->role);
    return sc_fail_with(err, SC_ERR_COMMAND,
                        "the program must call a `torch.nn.Module`, as in `model(x)`, outside `torch.func` "
                        "transforms and TorchScript; a "
                        "launcher must pass PYTHONPATH on to its workers",
                        "%s recorded nothing: it called no module", job->role);
}

/* `record` keeps no log, and has only what Python said of its last exception. */
static sc_status blame_guard(const sc_launcher *launcher, const sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    const char *words = job->log ? job->log : sc_path_join(arena, job->signs, "raised");
    const char *failure = find_file(arena, job->plan.folder, ".failed");
    if (failure && !sc_path_exists(words)) words = failure;
    return sc_file_guard_explain(&launcher->guard, &job->guarded, job->role,
                                 sc_file_end(arena, words, SEARCHED_BYTES), err);
}

static sc_status diagnose(const sc_launcher *launcher, const sc_job *job, const sc_process *process,
                          sc_ending ending, sc_error *err) {
    sc_arena *arena = launcher->arena;
    bool failed =
        (ending == SC_ENDED && process->wait_status) || find_file(arena, job->plan.folder, ".failed");
    SC_TRY(epoch_end_failure(arena, job, err));
    if (failed && job->plan.scratch) SC_TRY(blame_guard(launcher, job, err));
    SC_TRY(recording_failure(arena, job, process->wait_status, err));
    bool recorded = find_file(arena, job->plan.folder, ".jsonl");
    if ((failed || !recorded) && sc_free_bytes(job->plan.folder) < SC_NEARLY_FULL)
        return sc_fail_at(err, SC_ERR_IO, job->plan.folder,
                          "free some space, or choose another folder with `-o`",
                          "%s could not be recorded: the disk is full", job->role);
    if (ending == SC_STRAYED)
        return sc_fail_with(
            err, SC_ERR_COMMAND, INJECTION_HINT,
            "%s was stopped early: it runs PyTorch in a process that did not load the injected capture code",
            job->role);
    if (ending == SC_TIMED_OUT)
        return sc_fail_with(err, SC_ERR_COMMAND,
                            "raise `--timeout`; if it hangs, look for a collective that only some ranks call",
                            "%s timed out: it was stopped after %g s", job->role, launcher->timeout);
    if (ending == SC_ENDED) SC_TRY(command_failure(job, process, err));
    return recorded || job->plan.uncaptured ? SC_OK : nothing_recorded(arena, job, err);
}

sc_status sc_job_outcome(const sc_launcher *launcher, const sc_job *job, const sc_process *process,
                         sc_ending ending, sc_error *err) {
    if (ending == SC_INTERRUPTED)
        return sc_fail(err, SC_ERR_INTERRUPTED, NULL, "interrupted; %s was stopped", job->role);
    if (job->own_exit.signalled && job->own_exit.code)
        return sc_fail(err, SC_ERR_INTERRUPTED, NULL, "%s ended with exit code %d after a signal", job->role,
                       job->own_exit.code);
    if (diagnose(launcher, job, process, ending, err) == SC_OK) return SC_OK;
    return sc_job_quote_output(launcher->arena, job, err);
}
