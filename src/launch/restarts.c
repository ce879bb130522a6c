/* torchrun may start a watched job's ranks again. python/shardcheck/inject/restarts.py then records them in a
 * folder of their own. */
#include "launch/job.h"

#include <stdio.h>
#include <unistd.h>

#include "trace/replica_log.h"

static bool move(sc_arena *arena, const char *from, const char *to, const char *name) {
    return rename(sc_path_join(arena, from, name), sc_path_join(arena, to, name)) == 0;
}

/* A rank may have run under several writers in turn. The one that moves its index moves the rest. */
static void take_rank(sc_arena *arena, const sc_job *job, const char *from, const sc_strings *names,
                      int rank) {
    const char *to = job->plan.folder;
    unlink(sc_format(arena, "%s/rank%d.failed", to, rank));
    if (!sc_path_exists(sc_format(arena, "%s/rank%d", job->signs, rank)) ||
        !move(arena, from, to, sc_format(arena, "rank%d.jsonl", rank)))
        return;
    SC_EACH (const char *, name, names)
        if (sc_rank_of_file(*name) == rank) move(arena, from, to, *name);
}

void sc_job_take_last_start(const sc_launcher *launcher, const sc_job *job) {
    sc_arena *arena = launcher->arena;
    int last = sc_restart_count(arena, job->plan.folder);
    const char *from = sc_restart_folder(arena, job->plan.folder, last);
    sc_strings names = {0};
    if (!last || job->plan.watch_replicas || sc_folder_list(arena, from, &names, NULL) != SC_OK) return;
    SC_EACH (const char *, name, &names)
        if (sc_ends_with(*name, ".jsonl") && sc_rank_of_file(*name) >= 0)
            take_rank(arena, job, from, &names, sc_rank_of_file(*name));
    if (last == 1) rmdir(from); /* or another writer would take the one before it for the last */
    sc_emit(&launcher->progress,
            "the job was restarted before its steps were recorded: the trace is of its last start\n");
}
