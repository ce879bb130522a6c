/* Gives our variables back to a child that would start without them, as under `env -i`, and so unguarded. */
#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/preload/next.h"

enum { KEPT = 4, ENTRY_BYTES = 3 * PATH_MAX };

/* python_path.c brings PYTHONPATH back. */
static const char *const names[KEPT] = {
    "LD_PRELOAD=", "SHARDCHECK_PLAN=", "SHARDCHECK_SITE=", "SHARDCHECK_REDIRECTED="};
static char *ours[KEPT]; /* whole entries, as this process got them */

static size_t count_of(char *const *list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

static size_t place_of(const char *name, char *const *list) {
    size_t at = 0;
    while (list[at] && strncmp(list[at], name, strlen(name)) != 0) at++;
    return at;
}

/* Not by getenv(): bash has its own, which is not ready yet. */
__attribute__((constructor)) static void remember(void) {
    const char *all = environ ? environ[place_of(*names, environ)] : NULL,
               *end = all ? strstr(all, "/writes.so") : NULL, *folder = end;
    if (!end) return;
    while (folder > all && !strchr("=: ", folder[-1])) folder--;
    int size = (int)(end - folder);
    if (asprintf(ours, "%s%.*s/python_path.so:%.*s/writes.so", *names, size, folder, size, folder) < 0)
        *ours = NULL;
    for (size_t i = 1; i < KEPT; i++) {
        const char *entry = environ[place_of(names[i], environ)];
        ours[i] = entry ? strdup(entry) : NULL;
    }
}

/* `out` is zeroed, with room for ours. Nothing is allocated, since this may run after vfork(). */
static char **mend(char *const *given, char **out, char preloads[ENTRY_BYTES]) {
    if (given) memcpy((void *)out, (const void *)given, count_of(given) * sizeof *out);
    const char *libraries = *ours ? *ours + strlen(*names) : NULL;
    for (size_t i = 0; libraries && i < KEPT; i++) {
        char **entry = out + place_of(names[i], out);
        const char *value = *entry ? *entry + strlen(names[i]) : "";
        if (!*value && ours[i])
            *entry = ours[i];
        else if (i == 0 && !strstr(value, "/writes.so") &&
                 snprintf(preloads, ENTRY_BYTES, "%s:%s", *entry, libraries) > 0)
            *entry = preloads; /* the user's stay first, which a sanitizer insists on */
    }
    return out;
}

#define MEND(given)                                                                                          \
    char *room[count_of(given) + KEPT + 1], preloads[ENTRY_BYTES];                                           \
    char **mended = mend(given, (char **)memset((void *)room, 0, sizeof room), preloads)

/* The program may be one that the command has written. */
#define START(name, parameters, given, call)                                                                 \
    EXPORTED int name parameters {                                                                           \
        char buffer[PATH_MAX];                                                                               \
        MEND(given);                                                                                         \
        if (strchr(path, '/')) path = sc_place_for(SC_USE, AT_FDCWD, path, buffer);                          \
        return call;                                                                                         \
    }

#define START_LISTED(name, call)                                                                             \
    EXPORTED int name(const char *path, const char *first, ...) {                                            \
        va_list rest;                                                                                        \
        size_t count = 1;                                                                                    \
        va_start(rest, first);                                                                               \
        for (const char *word = first; word; word = va_arg(rest, char *)) count++;                           \
        va_end(rest);                                                                                        \
        char *words[count];                                                                                  \
        va_start(rest, first);                                                                               \
        for (size_t i = 0; i < count; i++) words[i] = i ? va_arg(rest, char *) : (char *)first;              \
        int result = call;                                                                                   \
        va_end(rest);                                                                                        \
        return result;                                                                                       \
    }

/* For the calls that take no environment, and start a shell by the C library's own means. */
static void mend_own(void) {
    MEND(environ);
    for (size_t i = 0; i < KEPT; i++) {
        const char *entry = mended[place_of(names[i], mended)];
        if (entry && (!environ || entry != environ[place_of(names[i], environ)]))
            setenv(strndupa(entry, strlen(names[i]) - 1), entry + strlen(names[i]), 1);
    }
}

/* clang-format off */
/* NOLINTBEGIN: the C library chose these names and parameters */
#define SPAWNING (pid_t *id, const char *path, const posix_spawn_file_actions_t *files, const posix_spawnattr_t *how, char *const words[], char *const given[])
START(posix_spawn, SPAWNING, given, NEXT(posix_spawn)(id, path, files, how, words, mended))
START(posix_spawnp, SPAWNING, given, NEXT(posix_spawnp)(id, path, files, how, words, mended))
START(execve, (const char *path, char *const words[], char *const given[]), given, NEXT(execve)(path, words, mended))
START(execvpe, (const char *path, char *const words[], char *const given[]), given, NEXT(execvpe)(path, words, mended))
START(execv, (const char *path, char *const words[]), environ, NEXT(execve)(path, words, mended))
START(execvp, (const char *path, char *const words[]), environ, NEXT(execvpe)(path, words, mended))
START_LISTED(execl, execv(path, words))
START_LISTED(execlp, execvp(path, words))
START_LISTED(execle, execve(path, words, va_arg(rest, char **)))
EXPORTED int system(const char *command) { return mend_own(), NEXT(system)(command); }
EXPORTED FILE *popen(const char *command, const char *mode) { return mend_own(), NEXT(popen)(command, mode); }
/* NOLINTEND */
/* clang-format on */
