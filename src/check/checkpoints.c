/* We read no pickle. The user's Python lists where the values of such files lie, and we read them there. */
#include "check/checkpoints.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "judge/bare/bare.h"
#include "launch/process.h"
#include "launch/runtime.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

#define NAME_A_PYTHON "activate the environment that has PyTorch, or name its Python in SHARDCHECK_PYTHON"
enum { NO_PYTORCH = 3 }; /* the script's exit code */

static sc_status run(const sc_strings *words, const char *folder, const char *log, sc_process *process,
                     sc_error *err) {
    int output = open(log, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (output < 0) return sc_fail_errno(err, "create the file", log);
    sc_process_spec spec = {(char *const *)words->items, environ, output, output, output,
                            .litter = {&folder, 1}};
    sc_status status = sc_process_start(&spec, process, err);
    close(output);
    SC_TRY(status);
    while (!sc_process_wait(process, 1)) continue;
    sc_process_cut(process);
    return SC_OK;
}

/* The script lies in a folder of its own, so that Python imports nothing from beside a checkpoint. */
static sc_status list_in(sc_arena *arena, const char *folder, const sc_strings *paths, sc_error *err) {
    const char *script = sc_path_join(arena, folder, "list_checkpoints.py"),
               *log = sc_path_join(arena, folder, "log"), *chosen = getenv("SHARDCHECK_PYTHON");
    for (const sc_embedded_file *file = sc_python_files; file->path; file++)
        if (sc_equal(file->path, "shardcheck/checkpoints.py"))
            SC_TRY(sc_file_write(script, file->data, file->size, 0600, err));
    const char *pythons[] = {chosen && *chosen ? chosen : "python", chosen && *chosen ? NULL : "python3",
                             NULL};
    bool started = false;
    for (const char **python = pythons; *python; python++) {
        sc_strings words = {0};
        sc_strings_add(arena, &words, SC_STRINGS_OF(((const char *[]){*python, script, folder})));
        sc_strings_add(arena, &words, paths);
        SC_PUSH(arena, &words, NULL);
        sc_process process;
        SC_TRY(run(&words, folder, log, &process, err));
        if (process.start_error) continue;
        if (!process.wait_status) return SC_OK;
        started = true;
        if (WIFEXITED(process.wait_status) && WEXITSTATUS(process.wait_status) == NO_PYTORCH) continue;
        sc_diag place = {
            .file = paths->items[0], .hint = NAME_A_PYTHON, .excerpt = sc_file_tail(arena, log, 8, 2000)};
        return sc_fail(err, SC_ERR_COMMAND, &place, "`%s` failed to read the checkpoints", *python);
    }
    return sc_fail_at(err, SC_ERR_COMMAND, paths->items[0], NAME_A_PYTHON,
                      started ? "this format is read by PyTorch, and `%s` cannot import it"
                              : "this format is read by Python, and `%s` was not found",
                      pythons[0]);
}

/* One launch serves both sides, since importing PyTorch takes seconds. */
static sc_status add_pickled(sc_arena *arena, sc_checkpoint sides[2], sc_error *err) {
    SC_SCRATCH(scratch);
    sc_strings paths = {0};
    for (int side = 0; side < 2; side++) sc_strings_add(scratch, &paths, &sides[side].pickled);
    if (!paths.count) return SC_OK;
    const char *folder = NULL;
    SC_TRY(sc_temporary_folder_make(scratch, &folder, err));
    SC_TRY(list_in(scratch, folder, &paths, err));
    for (size_t i = 0; i < paths.count; i++)
        SC_TRY(sc_checkpoint_add_listed(arena, &sides[i >= sides[0].pickled.count],
                                        sc_format(scratch, "%s/%zu.jsonl", folder, i), err));
    return SC_OK;
}

sc_status sc_compare_checkpoints(sc_arena *arena, const char *ref, const char *test, double wanted_resolution,
                                 sc_verdict **out, sc_error *err) {
    sc_checkpoint sides[2];
    SC_TRY(sc_checkpoint_open(arena, ref, &sides[0], err));
    SC_TRY(sc_checkpoint_open(arena, test, &sides[1], err));
    SC_TRY(add_pickled(arena, sides, err));
    for (int side = 0; side < 2; side++) SC_TRY(sc_checkpoint_finish(arena, &sides[side], err));
    return sc_judge_bare(arena, &sides[0], &sides[1], wanted_resolution, out, err);
}
