/* A training program may use ONNX Runtime to prepare its data, in any of its processes. So
 * python/shardcheck/onnx records in a folder of its own, which counts only if PyTorch had no better claim. */
#include "launch/job.h"

#include <stdio.h>

#include "launch/outcome.h"

static sc_strings records_in(sc_arena *arena, const char *folder) {
    sc_strings names = {0}, ours = {0};
    (void)sc_folder_list(arena, folder, &names, NULL);
    SC_EACH (const char *, name, &names)
        if (sc_rank_of_file(*name) >= 0) SC_PUSH(arena, &ours, *name);
    return ours;
}

sc_status sc_job_take_engine_record(sc_arena *arena, const sc_job *job, sc_error *err) {
    const char *from = sc_path_join(arena, job->signs, "onnx"), *to = job->plan.folder;
    if (!sc_is_folder(from)) return SC_OK;
    if (sc_path_exists(sc_path_join(arena, job->signs, "began"))) { /* PyTorch opened a record */
        const sc_json *mark = sc_closing_mark(arena, to, 0);
        if (!mark || sc_json_integer(sc_json_get(mark, "steps"), 1) ||
            !sc_path_exists(sc_path_join(arena, job->signs, "onnx-last")))
            return SC_OK;
    }
    sc_strings names = records_in(arena, from);
    SC_EACH (const char *, name, &names)
        if (rename(sc_path_join(arena, from, *name), sc_path_join(arena, to, *name)) != 0)
            return sc_fail_errno(err, "move the trace", sc_path_join(arena, from, *name));
    return SC_OK;
}
