/* How our code gets into a command's Python processes. */
#include "launch/job.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

sc_status sc_job_make_site(const sc_launcher *launcher, sc_job *job, sc_error *err) {
    sc_arena *arena = launcher->arena;
    const sc_runtime *runtime = &launcher->runtime;
    const char *fields[] = {runtime->python_path, runtime->library,
                            sc_path_join(arena, job->signs, "plan.json"),
                            job->plan.stop ? "steered" : "watched"};
    sc_text launch = {.arena = arena};
    for (size_t i = 0; i < SC_COUNT(fields); i++) sc_text_append(&launch, fields[i], strlen(fields[i]) + 1);
    sc_bytes hook;
    job->site = sc_path_join(arena, launcher->workspace->sites, sc_unique_id(arena));
    SC_TRY(sc_file_map(arena, sc_path_join(arena, runtime->python_path, "shardcheck/inject/sitecustomize.py"),
                       &hook, err));
    SC_TRY(sc_folder_make(job->site, err));
    SC_TRY(sc_file_write(sc_path_join(arena, job->site, "launch"), launch.data, launch.size, 0666, err));
    return sc_file_write(sc_path_join(arena, job->site, "sitecustomize.py"), hook.data, hook.size, 0666, err);
}

static void put_first(sc_arena *arena, sc_strings *variables, const char *name, const char *entry) {
    const char *users = getenv(name);
    bool has_more = users && *users;
    SC_PUSH(arena, variables,
            sc_format(arena, "%s=%s%s%s", name, entry, has_more ? ":" : "", has_more ? users : ""));
}

/* LD_PRELOAD cannot hold a space, so a guarded job may reach the runtime through a link. NULL if there is
 * none. */
static const char *preloads(const sc_launcher *launcher, const sc_job *job) {
    sc_arena *arena = launcher->arena;
    const char *folder = launcher->runtime.python_path;
    if (strchr(folder, ' ') && job->plan.scratch) {
        const char *link = sc_path_join(arena, job->guarded.temporary, "shardcheck");
        if (symlink(folder, link) == 0) folder = link;
    }
    const char *python_path = sc_path_join(arena, folder, "python_path.so");
    if (strchr(folder, ' ') || !sc_path_exists(python_path)) return NULL;
    return job->plan.scratch ? sc_format(arena, "%s:%s/writes.so", python_path, folder) : python_path;
}

char **sc_job_environment(const sc_launcher *launcher, const sc_job *job, const char *plan_path) {
    sc_arena *arena = launcher->arena;
    const char *preloaded = preloads(launcher, job);
    sc_strings ours = {0}, all = {0};
    put_first(arena, &ours, "PYTHONPATH", job->site);
    if (preloaded) put_first(arena, &ours, "LD_PRELOAD", preloaded);
    SC_PUSH(arena, &ours, sc_format(arena, "SHARDCHECK_SITE=%s", job->site));
    SC_PUSH(arena, &ours, sc_format(arena, SC_PLAN_VARIABLE "=%s", plan_path));
    if (job->log) SC_PUSH(arena, &ours, "PYTHONUNBUFFERED=1"); /* or a hung program's last lines are lost */
    /* Idle OpenMP threads spin by default, and two such programs on the same cores take many times as long.
     */
    if (launcher->waiting.count && !getenv("OMP_WAIT_POLICY"))
        SC_PUSH(arena, &ours, "OMP_WAIT_POLICY=PASSIVE");
    for (char **entry = environ; *entry; entry++) {
        bool replaced = false;
        SC_EACH (const char *, own, &ours) replaced |= strncmp(*entry, *own, strcspn(*own, "=") + 1) == 0;
        if (!replaced) SC_PUSH(arena, &all, *entry);
    }
    sc_strings_add(arena, &all, &ours);
    SC_PUSH(arena, &all, NULL);
    return (char **)all.items;
}

/* Adds a line `NAME=A:B:C` less the entries that lie in our folder, or nothing if it has no others. */
static void add_without_ours(sc_text *out, const char *line, const char *our_folder) {
    char *rest = sc_strdup(out->arena, line);
    const char *name = strsep(&rest, "=");
    bool any = false;
    for (const char *entry = strsep(&rest, ":"); entry; entry = strsep(&rest, ":")) {
        if (strstr(entry, our_folder)) continue;
        sc_text_printf(out, "%s%s%s", any ? "" : name, any ? ":" : "=", entry);
        any = true;
    }
    if (any) sc_text_add(out, "\n");
}

static void forget_us(sc_arena *arena, const char *path, const char *our_folder) {
    sc_bytes file;
    struct stat info;
    if (sc_file_map(arena, path, &file, NULL) != SC_OK || stat(path, &info) != 0) return;
    char *rest = sc_strndup(arena, file.data, file.size);
    if (!strstr(rest, our_folder)) return;
    sc_text kept = {.arena = arena};
    for (const char *line = strsep(&rest, "\n"); line; line = strsep(&rest, "\n")) {
        if (strstr(line, our_folder))
            add_without_ours(&kept, line, our_folder);
        else
            sc_text_printf(&kept, "%s%s", line, rest ? "\n" : "");
    }
    (void)sc_file_write(sc_path_resolved(arena, path), sc_text_string(&kept), kept.size, info.st_mode & 0777,
                        NULL);
}

void sc_job_clean_up(const sc_launcher *launcher, const sc_job *job) {
    sc_arena *arena = launcher->arena;
    const char *chosen = getenv("DS_ENV_FILE"), *name = chosen ? chosen : ".deepspeed_env",
               *home = getenv("HOME");
    if (!job->plan.stop) sc_tree_remove(job->site);
    forget_us(arena, name, launcher->workspace->hidden);
    if (home) forget_us(arena, sc_path_join(arena, home, name), launcher->workspace->hidden);
}
