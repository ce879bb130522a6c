#include "launch/outcome.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

enum { QUOTED_LINES = 20, SEARCHED_BYTES = 256 << 10, NEARLY_FULL = 1 << 20, SHELL_NOT_FOUND = 127 };

static char *read_end(sc_arena *arena, const char *path, size_t most_bytes) {
    char *text = sc_alloc(arena, most_bytes + 1, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return text;
    off_t size = lseek(file, 0, SEEK_END);
    ssize_t count = pread(file, text, most_bytes, SC_MAX(size - (off_t)most_bytes, 0));
    close(file);
    for (ssize_t i = 0; i < count; i++)
        if (text[i] == 0 || text[i] == '\r') text[i] = text[i] && text[i + 1] != '\n' ? '\n' : ' ';
    return text;
}

/* Cuts the text at `end`, and gives its last lines. */
static const char *last_lines(const char *text, char *end, int lines, size_t most_bytes) {
    while (end > text && end[-1] == '\n') end--;
    *end = 0;
    const char *start = end;
    while (start > text && (size_t)(end - start) < most_bytes && (start[-1] != '\n' || --lines > 0)) start--;
    return start;
}

const char *sc_file_tail(sc_arena *arena, const char *path, int lines, size_t most_bytes) {
    char *text = read_end(arena, path, most_bytes);
    return last_lines(text, text + strlen(text), lines, most_bytes);
}

/* torchrun ends with a page about itself. The rank's own error stands just before that. */
static char *launchers_epilogue(char *text) {
    char *end = strstr(text, "elastic/multiprocessing/api.py");
    if (!end || !strstr(end, "ChildFailedError")) return NULL;
    while (end > text && end[-1] != '\n') end--;
    return end > text ? end : NULL;
}

sc_status sc_job_quote_output(sc_arena *arena, const sc_job *job, sc_error *err) {
    if (!job->log || *err->excerpt) return err->status;
    char *text = read_end(arena, job->log, SEARCHED_BYTES), *end = text + strlen(text),
         *epilogue = launchers_epilogue(text);
    const char *cause = epilogue ? strstr(epilogue, "Root Cause") : NULL;
    size_t room = sizeof err->excerpt - 1;
    if (cause) {
        const char *last = last_lines(cause, end, QUOTED_LINES, room / 4);
        snprintf(err->excerpt, sizeof err->excerpt, "%s\n...\n%s",
                 last_lines(text, epilogue, QUOTED_LINES, room / 2), last);
    } else {
        snprintf(err->excerpt, sizeof err->excerpt, "%s", last_lines(text, end, QUOTED_LINES, room));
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

double sc_free_bytes(const char *folder) {
    struct statvfs disk;
    return statvfs(folder, &disk) == 0 && disk.f_blocks ? (double)disk.f_bavail * (double)disk.f_frsize
                                                        : INFINITY;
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
    char *message = path ? read_end(arena, path, sizeof err->message + sizeof err->hint) : "";
    if (!*message) return SC_OK;
    char *hint = message + strcspn(message, "\n");
    if (*hint) *hint++ = 0;
    hint[strcspn(hint, "\n")] = 0;
    if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status))
        return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = hint}, "%s failed with exit code %d: %s",
                       job->role, WEXITSTATUS(wait_status), message);
    return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = hint}, "%s could not be recorded: %s", job->role,
                   message);
}

static sc_status command_failure(const sc_job *job, const sc_process *process, sc_error *err) {
    int status = process->wait_status;
    if (process->start_error)
        return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = "check the program's name and PATH"},
                       "cannot start `%s`: %s", job->words.items[0], strerror(process->start_error));
    if (status == 0) return SC_OK;
    const char *hint = job->plan.steer ? "run it alone: if it works there, try `--no-thorough`, since "
                                         "steering changes losses and weights"
                                       : "run it alone, and fix what its output reports";
    if (WIFSIGNALED(status)) {
        if (WTERMSIG(status) == SIGKILL)
            hint = "the system may have run out of memory: try a smaller model or batch";
        return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = hint}, "%s was killed by signal %d (%s)",
                       job->role, WTERMSIG(status), strsignal(WTERMSIG(status)));
    }
    char index[4096];
    snprintf(index, sizeof index, "%s/rank0.jsonl", job->plan.folder);
    if (!sc_path_exists(index))
        hint = "it failed before anything was recorded: run it alone, and fix what its output reports";
    if (WEXITSTATUS(status) == SHELL_NOT_FOUND) hint = "check the program's name and PATH";
    return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = hint}, "%s failed with exit code %d", job->role,
                   WEXITSTATUS(status));
}

static sc_status nothing_recorded(sc_arena *arena, const sc_job *job, sc_error *err) {
    bool began = find_file(arena, job->signs, "torch");
    if (began && (job->plan.from_step > 1 || job->plan.watch_replicas))
        return sc_fail(
            err, SC_ERR_COMMAND,
            &(sc_diag){.hint =
                           "let it train that long; only the steps of a `torch.optim` optimizer are counted"},
            "%s recorded nothing: it ended before optimizer step %" PRId64, job->role,
            SC_MAX(job->plan.from_step, 1));
    if (!find_file(arena, job->signs, "python"))
        return sc_fail(err, SC_ERR_COMMAND,
                       &(sc_diag){.hint =
                                      "start Python without `-I`, `-E` and `-S`; add to PYTHONPATH instead "
                                      "of replacing it; and "
                                      "pass PYTHONPATH and SHARDCHECK_* into any container or remote shell"},
                       "%s recorded nothing: no Python process loaded the injected capture code", job->role);
    if (!find_file(arena, job->signs, "torch"))
        return sc_fail(err, SC_ERR_COMMAND,
                       &(sc_diag){.hint = "name a command that trains a PyTorch model; a script that starts "
                                          "it must keep PYTHONPATH"},
                       "%s recorded nothing: it never imported PyTorch, and called no module", job->role);
    return sc_fail(err, SC_ERR_COMMAND,
                   &(sc_diag){.hint = "the program must call a `torch.nn.Module`, as in `model(x)`; a "
                                      "launcher must pass PYTHONPATH "
                                      "and SHARDCHECK_* on to its workers"},
                   "%s recorded nothing: it called no module", job->role);
}

static sc_status diagnose(const sc_launcher *launcher, const sc_job *job, const sc_process *process,
                          sc_ending ending, sc_error *err) {
    sc_arena *arena = launcher->arena;
    SC_TRY(recording_failure(arena, job, process->wait_status, err));
    bool recorded = find_file(arena, job->plan.folder, ".jsonl");
    if ((process->wait_status || !recorded || find_file(arena, job->plan.folder, ".failed")) &&
        sc_free_bytes(job->plan.folder) < NEARLY_FULL)
        return sc_fail(err, SC_ERR_IO,
                       (&(sc_diag){.file = job->plan.folder,
                                   .hint = "free some space, or choose another folder with `-o`"}),
                       "%s could not be recorded: the disk is full", job->role);
    if (ending == SC_TIMED_OUT)
        return sc_fail(
            err, SC_ERR_COMMAND,
            &(sc_diag){.hint =
                           "raise `--timeout`; if it hangs, look for a collective that only some ranks call"},
            "%s timed out: it was stopped after %g s", job->role, launcher->timeout);
    if (ending == SC_ENDED) SC_TRY(command_failure(job, process, err));
    return recorded ? SC_OK : nothing_recorded(arena, job, err);
}

sc_status sc_job_outcome(const sc_launcher *launcher, const sc_job *job, const sc_process *process,
                         sc_ending ending, sc_error *err) {
    if (ending == SC_INTERRUPTED)
        return sc_fail(err, SC_ERR_INTERRUPTED, NULL, "interrupted; %s was stopped", job->role);
    if (diagnose(launcher, job, process, ending, err) == SC_OK) return SC_OK;
    return sc_job_quote_output(launcher->arena, job, err);
}
