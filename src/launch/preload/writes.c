#include "launch/preload/writes.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launch/guard/landlock.h"
#include "launch/guard/rules.h"

enum { RULES_BYTES = 64 << 10, MOST_LINKS = 40 };

/* Python redirects its own writes, so there only those that it missed come here. */
extern void Py_Initialize(void) __attribute__((weak));

static const char *rules[SC_MOST_RULES];
static size_t rule_count; /* 0 while there is nothing to do */
static char signs[PATH_MAX], files[PATH_MAX];
static _Thread_local bool busy; /* our own calls are not checked */

static bool join(char out[PATH_MAX], const char *folder, const char *name) {
    bool parted = *name == '/' || !*name || strcmp(folder, "/") == 0;
    return snprintf(out, PATH_MAX, "%s%s%s", folder, parted ? "" : "/", name) < PATH_MAX;
}

static bool is_within(const char *path, const char *folder) {
    size_t size = strlen(folder);
    return strncmp(path, folder, size) == 0 && (size == 1 || path[size] == 0 || path[size] == '/');
}

/* Not stat(), whose symbol older C libraries lack. */
static bool exists(const char *path) {
    char target[1];
    return access(path, F_OK) == 0 || readlink(path, target, sizeof target) > 0;
}

static bool opens(const char *path, int flags) {
    int file = open(path, flags | O_CLOEXEC);
    return file >= 0 && close(file) == 0;
}

static void make_folders(const char *path) {
    char prefix[PATH_MAX];
    for (size_t end = 1; !exists(path) && end <= strlen(path); end++) {
        if (path[end] && path[end] != '/') continue;
        snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
        mkdir(prefix, 0777);
    }
}

/* Resolves the links in a path whose last parts need not exist. */
static bool resolve(const char *path, bool follow, int links, char out[PATH_MAX]) {
    char parent[PATH_MAX], text[PATH_MAX];
    if (follow && realpath(path, out)) return true;
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/') size--;
    snprintf(text, sizeof text, "%.*s", (int)size, path);
    char *slash = strrchr(text, '/');
    if (!slash || !slash[1] || links > MOST_LINKS || strcmp(slash, "/..") == 0) return realpath(path, out);
    *slash = 0;
    if (!resolve(*text ? text : "/", true, links, parent)) return false;
    if (!join(out, parent, strcmp(slash + 1, ".") == 0 ? "" : slash + 1)) return false;
    ssize_t target = follow ? readlink(out, text, sizeof text - 1) : 0; /* a link to what is not there yet */
    if (target <= 0) return true;
    text[target] = 0;
    return join(out, *text == '/' ? "" : parent, text) && join(text, "", out) &&
           resolve(text, true, links + 1, out);
}

static bool make_absolute(int folder, const char *path, char out[PATH_MAX]) {
    char base[PATH_MAX] = "";
    snprintf(out, PATH_MAX, "/proc/self/fd/%d", folder);
    return (*path == '/' || realpath(folder == AT_FDCWD ? "." : out, base)) && join(out, base, path);
}

static bool is_writable(const char *path) {
    char output[PATH_MAX];
    for (size_t i = SC_RULE_TEMPORARY; i < rule_count; i++)
        if (is_within(path, rules[i])) return true;
    return (realpath("/proc/self/fd/1", output) && strcmp(path, output) == 0) ||
           (realpath("/proc/self/fd/2", output) && strcmp(path, output) == 0);
}

static const char *refuse(const char *path) {
    char list[PATH_MAX];
    bool matters = !strstr(path, "/__pycache__") && join(list, signs, SC_SIGN_REFUSED);
    int file = matters ? open(list, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666) : -1;
    if (file >= 0) {
        dprintf(file, "%s\n", path);
        close(file);
    }
    return NULL;
}

/* Gives a new file's place in the scratch folder its parent, if the program can see that parent. */
static void make_room(const char *ours) {
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s", (int)(strrchr(ours, '/') - ours), ours);
    const char *users = parent + strlen(files);
    if (exists(*users ? users : "/")) make_folders(parent);
}

static bool may_change(const char *path, sc_access access) {
    char target[PATH_MAX];
    return resolve(path, access == SC_WRITE, 0, target) && is_writable(target);
}

/* `seen` is the path by which the program knows the file, and `ours` its place in the scratch folder. */
static const char *place(sc_access access, int folder, const char *path, char ours[PATH_MAX]) {
    char given[PATH_MAX], seen[PATH_MAX];
    if (access == SC_READ && (Py_Initialize || !exists(files))) return path;
    if (!make_absolute(folder, path, given)) return access == SC_READ ? path : NULL;
    if (access != SC_READ && may_change(given, access)) return path;
    const char *outside = is_within(given, files) ? given + strlen(files) : given;
    if (!resolve(outside, access == SC_WRITE, 0, seen) || !join(ours, files, seen))
        return access == SC_READ ? path : refuse(outside);
    bool is_ours = exists(ours) && !opens(seen, O_PATH | O_DIRECTORY);
    if (access == SC_READ) return is_ours || (!exists(given) && join(ours, "", seen)) ? ours : path;
    bool is_users = exists(seen) && (access == SC_CHANGE || !is_ours);
    if (Py_Initialize || is_users || !may_change(ours, access)) return refuse(seen);
    make_room(ours);
    return ours;
}

const char *sc_place_for(sc_access access, int folder, const char *path, char buffer[PATH_MAX]) {
    if (!rule_count || busy || !path || !*path) return path;
    int before = errno;
    busy = true;
    const char *chosen = place(access, folder, path, buffer);
    busy = false;
    errno = chosen ? before : EACCES;
    return chosen;
}

static size_t read_rules(void) {
    static char text[RULES_BYTES];
    char path[PATH_MAX];
    int file = join(path, signs, "guard") ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return 0;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    size_t count = 0;
    for (const char *field = text; field < text + size && count < SC_MOST_RULES; field += strlen(field) + 1)
        rules[count++] = field;
    return count > SC_RULE_TEMPORARY ? count : 0;
}

__attribute__((constructor)) static void start(void) {
    const char *plan = getenv("SHARDCHECK_PLAN"), *name = plan ? strrchr(plan, '/') : NULL;
    char marker[PATH_MAX];
    if (!name) return;
    snprintf(signs, sizeof signs, "%.*s", (int)(name - plan), plan);
    if (join(marker, signs, SC_SIGN_IN_VIEW) && exists(marker)) return;
    size_t count = read_rules();
    if (!count || !join(files, rules[SC_RULE_SCRATCH], "files")) return;
    if (opens(rules[SC_RULE_PROBE], O_WRONLY)) {
        mkdir(rules[SC_RULE_TEMPORARY], S_IRWXU);
        for (size_t i = SC_RULE_TEMPORARY; i < count; i++) make_folders(rules[i]);
        if (*rules[SC_RULE_LANDLOCK])
            sc_landlock_confine(rules + SC_RULE_TEMPORARY, count - SC_RULE_TEMPORARY);
    }
    setenv("TMPDIR", rules[SC_RULE_TEMPORARY], 1);
    rule_count = count;
}
