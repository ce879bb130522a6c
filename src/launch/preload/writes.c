#include "launch/preload/writes.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launch/guard/landlock.h"
#include "launch/guard/rules.h"

enum { RULES_BYTES = 64 << 10, MOST_LINKS = 40, COPY_BYTES = 1 << 30 };

#define SHARED_MEMORY "/dev/shm/"

/* Python redirects its own writes, so there only those that it missed come here. */
extern void Py_Initialize(void) __attribute__((weak));

static const char *rules[SC_MOST_RULES];
static size_t rule_count; /* 0 while there is nothing to do */
static char signs[PATH_MAX], files[PATH_MAX];
static bool in_view; /* then nothing needs refusing */
static struct timespec launched;
static _Thread_local bool busy; /* our own calls are not checked */

static bool join(char out[PATH_MAX], const char *folder, const char *name) {
    bool parted = *name == '/' || !*name || strcmp(folder, "/") == 0;
    return snprintf(out, PATH_MAX, "%s%s%s", folder, parted ? "" : "/", name) < PATH_MAX;
}

static bool is_within(const char *path, const char *folder) {
    size_t size = strlen(folder);
    return strncmp(path, folder, size) == 0 && (size == 1 || path[size] == 0 || path[size] == '/');
}

/* Not lstat(), whose symbol older C libraries lack. All is zero if nothing is there. */
static struct stat status_of(const char *path) {
    struct stat info = {0};
    syscall(SYS_newfstatat, AT_FDCWD, path, &info, AT_SYMLINK_NOFOLLOW);
    return info;
}

static bool exists(const char *path) { return status_of(path).st_mode != 0; }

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
    if (!slash || !slash[1] || links > MOST_LINKS) return realpath(path, out);
    *slash = 0;
    if (!resolve(*text ? text : "/", true, links, parent)) return false;
    bool climbs = strcmp(slash + 1, "..") == 0;
    if (climbs) strrchr(parent, '/')[strrchr(parent, '/') == parent] = 0; /* the root stays */
    if (!join(out, parent, climbs || strcmp(slash + 1, ".") == 0 ? "" : slash + 1)) return false;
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

/* Landlock must leave /dev/shm open, for the memory that processes share. But users keep files there too. */
static bool is_users_in_memory(const char *path) {
    char top[PATH_MAX];
    size_t start = strlen(SHARED_MEMORY);
    if (Py_Initialize || strncmp(path, SHARED_MEMORY, start) != 0) return false;
    snprintf(top, sizeof top, "%.*s", (int)(start + strcspn(path + start, "/")), path);
    struct stat info = status_of(top);
    return info.st_mode &&
           (info.st_mtim.tv_sec < launched.tv_sec ||
            (info.st_mtim.tv_sec == launched.tv_sec && info.st_mtim.tv_nsec <= launched.tv_nsec));
}

static bool is_writable(const char *path) {
    char output[PATH_MAX];
    for (size_t i = SC_RULE_TEMPORARY; i < rule_count; i++)
        if (is_within(path, rules[i]) && (strcmp(rules[i], "/dev") != 0 || !is_users_in_memory(path)))
            return true;
    return (realpath("/proc/self/fd/1", output) && strcmp(path, output) == 0) ||
           (realpath("/proc/self/fd/2", output) && strcmp(path, output) == 0);
}

static bool refuse(sc_access access, const char *path) {
    const char *action = access == SC_REMOVE    ? "remove"
                         : access == SC_RENAME  ? "rename"
                         : access == SC_REPLACE ? "replace"
                                                : SC_REFUSED_WRITE;
    char list[PATH_MAX];
    bool matters = !in_view && !strstr(path, "/__pycache__") && join(list, signs, SC_SIGN_REFUSED);
    int file = matters ? open(list, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666) : -1;
    if (file >= 0) {
        dprintf(file, "%s %s\n", action, path);
        close(file);
    }
    return !in_view;
}

/* Gives a new file's place in the scratch folder its parent, if the program can see that parent. */
static void make_room(const char *ours) {
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s", (int)(strrchr(ours, '/') - ours), ours);
    const char *users = parent + strlen(files);
    if (exists(*users ? users : "/")) make_folders(parent);
}

static bool follows_links(sc_access access) { return access == SC_WRITE || access == SC_REWRITE; }

static bool may_change(const char *path, sc_access access) {
    char target[PATH_MAX];
    return resolve(path, follows_links(access), 0, target) && is_writable(target);
}

/* Gives the program its own copy of a user's file or folder. */
static void copy_up(const char *users, const char *ours, bool with_contents) {
    struct stat info = status_of(users);
    if (S_ISDIR(info.st_mode)) mkdir(ours, 0777);
    int copy = S_ISREG(info.st_mode) ? open(ours, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, info.st_mode) : -1;
    if (copy < 0) return;
    int original = with_contents ? open(users, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t sent = original >= 0;
    while (sent > 0) sent = sendfile(copy, original, NULL, COPY_BYTES);
    if (sent < 0) unlink(ours);
    if (original >= 0) close(original);
    close(copy);
}

/* Whether one of the user's links leads to a file that the program has written. */
static bool leads_to_ours(const char *link, char ours[PATH_MAX]) {
    char target[PATH_MAX];
    return resolve(link, true, 0, target) && join(ours, files, target) && S_ISREG(status_of(ours).st_mode);
}

/* From a folder of ours, `..` leads among the user's files again. */
static bool leaves_new_folder(const char *path, char seen[PATH_MAX]) {
    char target[PATH_MAX];
    return !Py_Initialize && is_within(path, files) && strstr(path, "/..") &&
           resolve(path, false, 0, target) && is_within(target, files) &&
           join(seen, target[strlen(files)] ? "" : "/", target + strlen(files));
}

/* `seen` is the path by which the program knows the file, and `ours` its place in the scratch folder. */
static const char *place(sc_access access, int folder, const char *path, char ours[PATH_MAX]) {
    char given[PATH_MAX], seen[PATH_MAX];
    bool reads = access == SC_READ || access == SC_USE;
    bool redirected = Py_Initialize && (access == SC_READ || is_within(path, files));
    if (reads && (redirected || !exists(files))) return path;
    if (!make_absolute(folder, path, given)) return reads ? path : NULL;
    if (leaves_new_folder(given, seen)) {
        const char *chosen = place(access, AT_FDCWD, seen, ours);
        return chosen && (chosen == ours || join(ours, "", seen)) ? ours : NULL;
    }
    if (!reads && may_change(given, access)) return path;
    const char *outside = is_within(given, files) ? given + strlen(files) : given;
    if (!resolve(outside, follows_links(access), 0, seen) || !join(ours, files, seen))
        return !reads && refuse(access, outside) ? NULL : path;
    mode_t users = status_of(seen).st_mode;
    bool is_ours = exists(ours) && !(users && opens(seen, O_PATH | O_DIRECTORY));
    if (reads && !is_ours && S_ISLNK(users)) return leads_to_ours(seen, ours) ? ours : path;
    if (reads) return is_ours || (!exists(given) && join(ours, "", seen)) ? ours : path;
    if (access == SC_TOUCH && (S_ISREG(users) || S_ISDIR(users)) && !S_ISLNK(status_of(ours).st_mode))
        access = SC_WRITE;
    if (users && follows_links(access) && !S_ISREG(users) && !S_ISDIR(users)) return path; /* a pipe, say */
    bool would_vanish = users && !follows_links(access) && (access != SC_REPLACE || S_ISDIR(users));
    if (Py_Initialize || would_vanish || !may_change(ours, access)) return refuse(access, seen) ? NULL : path;
    make_room(ours);
    if (users && follows_links(access)) copy_up(seen, ours, access == SC_WRITE);
    return ours;
}

bool sc_may_change_open(int file) {
    char link[PATH_MAX], path[PATH_MAX];
    if (!rule_count || busy) return true;
    busy = true;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    bool may = !realpath(link, path) || is_writable(path) || !refuse(SC_TOUCH, path);
    busy = false;
    if (!may) errno = EACCES;
    return may;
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

bool sc_new_files_of(int folder, char out[PATH_MAX]) {
    char path[PATH_MAX];
    return rule_count && !Py_Initialize && make_absolute(folder, "", path) && !is_writable(path) &&
           join(out, files, path);
}

/* A socket's path is too short for the scratch folder. So it lies in our TMPDIR, and a link stands for it. */
static bool place_socket(bool binds, const char *path, char *out, size_t room) {
    static _Atomic unsigned count;
    char given[PATH_MAX], seen[PATH_MAX], ours[PATH_MAX];
    if (!make_absolute(AT_FDCWD, path, given)) return false;
    const char *outside = is_within(given, files) ? given + strlen(files) : given;
    if (!resolve(outside, !binds, 0, seen) || !join(ours, files, seen)) return false;
    if (is_writable(seen)) return false;
    if (!binds) return realpath(ours, seen) && snprintf(out, room, "%s", seen) < (int)room;
    if (snprintf(out, room, "%s/socket-%d-%u", rules[SC_RULE_TEMPORARY], getpid(), count++) >= (int)room)
        return false;
    make_room(ours);
    if (symlink(out, ours) != 0) /* then binding must fail too: the name is taken, or its folder is missing */
        (void)snprintf(out, room, "%s", errno == EEXIST ? "/" : "/proc/0/0");
    return true;
}

bool sc_place_socket(bool binds, const struct sockaddr_un *address, size_t size, struct sockaddr_un *out) {
    char path[sizeof *out] = "";
    size_t start = offsetof(struct sockaddr_un, sun_path);
    if (!rule_count || !address || size <= start || size > sizeof *out || address->sun_family != AF_UNIX)
        return false;
    memcpy(path, address->sun_path, size - start);
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    busy = true;
    bool moved = *path && place_socket(binds, path, out->sun_path, sizeof out->sun_path);
    busy = false;
    return moved;
}

static size_t read_rules(void) {
    static char text[RULES_BYTES];
    char path[PATH_MAX];
    int file = join(path, signs, "guard") ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return 0;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    launched = status_of(path).st_mtim;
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
    in_view = join(marker, signs, SC_SIGN_IN_VIEW) && exists(marker);
    if (in_view && !getenv("SHARDCHECK_REDIRECTED")) return; /* set by a rank that must share its writes */
    size_t count = read_rules();
    if (!count || !join(files, rules[SC_RULE_SCRATCH], "files")) return;
    if (!in_view && opens(rules[SC_RULE_PROBE], O_WRONLY)) {
        mkdir(rules[SC_RULE_TEMPORARY], S_IRWXU);
        for (size_t i = SC_RULE_TEMPORARY; i < count; i++) make_folders(rules[i]);
        if (*rules[SC_RULE_LANDLOCK])
            sc_landlock_confine(rules + SC_RULE_TEMPORARY, count - SC_RULE_TEMPORARY);
    }
    setenv("TMPDIR", rules[SC_RULE_TEMPORARY], 1);
    rule_count = count;
}
