/* A process that has loaded PyTorch without our code, as under `python -I`, would train to its end. */
#include "launch/job.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "launch/descendants.h"

/* python/shardcheck/inject maps a file of the job's site, and forked children inherit that. */
static bool is_stray(sc_arena *arena, pid_t id, const char *site_name) {
    FILE *maps = fopen(sc_format(arena, "/proc/%ld/maps", (long)id), "re");
    char line[PATH_MAX];
    bool has_torch = false, has_ours = false;
    while (maps && !has_ours && fgets(line, sizeof line, maps)) {
        has_torch = has_torch || strstr(line, "/libtorch_python.");
        has_ours = strstr(line, site_name);
    }
    if (maps) (void)fclose(maps);
    return has_torch && !has_ours;
}

bool sc_job_has_stray(sc_arena *arena, const sc_job *job, const sc_process *process) {
    if (!job->plan.stop || sc_path_exists(sc_path_join(arena, job->signs, "began"))) return false;
    sc_descendant *all = SC_NEW(arena, sc_descendant, SC_MOST_PROCESSES);
    size_t count = sc_descendants(process->keeper, all);
    for (size_t i = 0; i < count; i++)
        if (is_stray(arena, all[i].id, strrchr(job->site, '/'))) return true;
    return false;
}
