/* The C library's file calls, each with its paths sent through sc_place_for(). The headers that declare them
 * are left out, since they rename and redefine them. */
#include <errno.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "launch/preload/next.h"

/* Sends `path` to its place, or returns from the calling function. */
#define PLACE(access, folder, path, failure)                                                                 \
    char path##_buffer[PATH_MAX];                                                                            \
    const char *path##_given = path;                                                                         \
    path = sc_place_for(access, folder, path, path##_buffer);                                                \
    if (path##_given && !path) return failure

#define ONE_PATH(...) RETURNING(int, __VA_ARGS__)
#define RETURNING(type, name, access, folder, parameters, arguments)                                         \
    EXPORTED type name parameters {                                                                          \
        PLACE(access, folder, path, -1);                                                                     \
        return NEXT(name) arguments;                                                                         \
    }

#define TWO_PATHS(name, first, second, from_folder, to_folder, parameters, arguments)                        \
    EXPORTED int name parameters {                                                                           \
        PLACE(first, from_folder, from, -1);                                                                 \
        PLACE(second, to_folder, to, -1);                                                                    \
        return NEXT(name) arguments;                                                                         \
    }

static sc_access access_of(int flags) {
    return flags & O_TRUNC ? SC_REWRITE : flags & (O_ACCMODE | O_CREAT) ? SC_WRITE : SC_READ;
}

#define OPEN(name, folder, parameters, arguments)                                                            \
    EXPORTED int name parameters {                                                                           \
        va_list rest;                                                                                        \
        va_start(rest, flags);                                                                               \
        unsigned mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(rest, unsigned) : 0;                        \
        va_end(rest);                                                                                        \
        PLACE(access_of(flags), folder, path, -1);                                                           \
        return NEXT(name) arguments;                                                                         \
    }

#define OPEN_STREAM(name, parameters, arguments)                                                             \
    EXPORTED void *name parameters {                                                                         \
        PLACE(*mode == 'w' ? SC_REWRITE : strpbrk(mode, "a+") ? SC_WRITE : SC_READ, AT_FDCWD, path, NULL);   \
        return NEXT(name) arguments;                                                                         \
    }

/* `mkdir -p` tries every folder on the way, and must hear that the user's are there. */
#define MAKE_FOLDER(name, folder, parameters, arguments)                                                     \
    EXPORTED int name parameters {                                                                           \
        if (NEXT(faccessat)(folder, path, 0, 0) == 0) return errno = EEXIST, -1;                             \
        PLACE(SC_CHANGE, folder, path, -1);                                                                  \
        return NEXT(name) arguments;                                                                         \
    }

#define OPEN_FILE(name, parameters, arguments)                                                               \
    EXPORTED int name parameters { return sc_may_change_open(file) ? NEXT(name) arguments : -1; }

/* The C library makes these through calls of its own. It fills in the Xs of the name that we hand it. */
#define TEMPORARY(name, parameters, arguments)                                                               \
    EXPORTED int name parameters {                                                                           \
        char buffer[PATH_MAX], *given = path;                                                                \
        path = (char *)sc_place_for(SC_CHANGE, AT_FDCWD, given, buffer);                                     \
        if (!path) return -1;                                                                                \
        int file = NEXT(name) arguments;                                                                     \
        copy_name(given, path);                                                                              \
        return file;                                                                                         \
    }

static void copy_name(char *to, const char *from) {
    char *name = strrchr(to, '/') ? strrchr(to, '/') + 1 : to;
    if (to != from) memcpy(name, from + strlen(from) - strlen(name), strlen(name) + 1);
}

EXPORTED char *mkdtemp(char *path) {
    char buffer[PATH_MAX], *place = (char *)sc_place_for(SC_CHANGE, AT_FDCWD, path, buffer);
    const char *made = place ? NEXT(mkdtemp)(place) : NULL;
    if (!made) return NULL;
    copy_name(path, place);
    return path;
}

EXPORTED void *opendir(const char *path) {
    PLACE(SC_READ, AT_FDCWD, path, NULL);
    return NEXT(opendir)(path);
}

#define SOCKET(name, binds)                                                                                  \
    EXPORTED int name(int socket, const struct sockaddr_un *address, unsigned size) {                        \
        struct sockaddr_un ours;                                                                             \
        bool moved = sc_place_socket(binds, address, size, &ours);                                           \
        return NEXT(name)(socket, moved ? &ours : address, moved ? sizeof ours : size);                      \
    }

/* clang-format off */
/* NOLINTBEGIN: the C library chose these names and parameters */
OPEN(open, AT_FDCWD, (const char *path, int flags, ...), (path, flags, mode))
OPEN(open64, AT_FDCWD, (const char *path, int flags, ...), (path, flags, mode))
OPEN(openat, at, (int at, const char *path, int flags, ...), (at, path, flags, mode))
OPEN(openat64, at, (int at, const char *path, int flags, ...), (at, path, flags, mode))
ONE_PATH(__open_2, access_of(flags), AT_FDCWD, (const char *path, int flags), (path, flags))
ONE_PATH(__open64_2, access_of(flags), AT_FDCWD, (const char *path, int flags), (path, flags))
ONE_PATH(__openat_2, access_of(flags), at, (int at, const char *path, int flags), (at, path, flags))
ONE_PATH(__openat64_2, access_of(flags), at, (int at, const char *path, int flags), (at, path, flags))
OPEN_STREAM(fopen, (const char *path, const char *mode), (path, mode))
OPEN_STREAM(fopen64, (const char *path, const char *mode), (path, mode))
OPEN_STREAM(freopen, (const char *path, const char *mode, void *stream), (path, mode, stream))
OPEN_STREAM(freopen64, (const char *path, const char *mode, void *stream), (path, mode, stream))

ONE_PATH(access, SC_READ, AT_FDCWD, (const char *path, int mode), (path, mode))
ONE_PATH(faccessat, SC_READ, at, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
ONE_PATH(chdir, SC_USE, AT_FDCWD, (const char *path), (path))
ONE_PATH(stat, SC_READ, AT_FDCWD, (const char *path, void *out), (path, out))
ONE_PATH(stat64, SC_READ, AT_FDCWD, (const char *path, void *out), (path, out))
ONE_PATH(lstat, SC_READ, AT_FDCWD, (const char *path, void *out), (path, out))
ONE_PATH(lstat64, SC_READ, AT_FDCWD, (const char *path, void *out), (path, out))
ONE_PATH(fstatat, SC_READ, at, (int at, const char *path, void *out, int flags), (at, path, out, flags))
ONE_PATH(fstatat64, SC_READ, at, (int at, const char *path, void *out, int flags), (at, path, out, flags))
ONE_PATH(statx, SC_READ, at, (int at, const char *path, int flags, unsigned mask, void *out), (at, path, flags, mask, out))
ONE_PATH(__xstat, SC_READ, AT_FDCWD, (int version, const char *path, void *out), (version, path, out))
ONE_PATH(__lxstat, SC_READ, AT_FDCWD, (int version, const char *path, void *out), (version, path, out))
RETURNING(long, readlink, SC_READ, AT_FDCWD, (const char *path, char *out, size_t size), (path, out, size))
RETURNING(long, readlinkat, SC_READ, at, (int at, const char *path, char *out, size_t size), (at, path, out, size))
RETURNING(long, getxattr, SC_READ, AT_FDCWD, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
RETURNING(long, lgetxattr, SC_READ, AT_FDCWD, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
RETURNING(long, llistxattr, SC_READ, AT_FDCWD, (const char *path, char *out, size_t size), (path, out, size))

ONE_PATH(creat, SC_REWRITE, AT_FDCWD, (const char *path, unsigned mode), (path, mode))
ONE_PATH(creat64, SC_REWRITE, AT_FDCWD, (const char *path, unsigned mode), (path, mode))
ONE_PATH(truncate, SC_WRITE, AT_FDCWD, (const char *path, long size), (path, size))
ONE_PATH(truncate64, SC_WRITE, AT_FDCWD, (const char *path, int64_t size), (path, size))
ONE_PATH(chmod, SC_WRITE, AT_FDCWD, (const char *path, unsigned mode), (path, mode))
ONE_PATH(fchmodat, SC_WRITE, at, (int at, const char *path, unsigned mode, int flags), (at, path, mode, flags))
ONE_PATH(chown, SC_WRITE, AT_FDCWD, (const char *path, unsigned user, unsigned group), (path, user, group))
ONE_PATH(fchownat, flags & AT_SYMLINK_NOFOLLOW ? SC_TOUCH : SC_WRITE, at, (int at, const char *path, unsigned user, unsigned group, int flags), (at, path, user, group, flags))
ONE_PATH(utime, SC_WRITE, AT_FDCWD, (const char *path, const void *times), (path, times))
ONE_PATH(utimes, SC_WRITE, AT_FDCWD, (const char *path, const void *times), (path, times))
ONE_PATH(utimensat, flags & AT_SYMLINK_NOFOLLOW ? SC_TOUCH : SC_WRITE, at, (int at, const char *path, const void *times, int flags), (at, path, times, flags))
ONE_PATH(setxattr, SC_WRITE, AT_FDCWD, (const char *path, const char *name, const void *value, size_t size, int flags), (path, name, value, size, flags))
ONE_PATH(removexattr, SC_WRITE, AT_FDCWD, (const char *path, const char *name), (path, name))
ONE_PATH(lchown, SC_TOUCH, AT_FDCWD, (const char *path, unsigned user, unsigned group), (path, user, group))
ONE_PATH(lutimes, SC_TOUCH, AT_FDCWD, (const char *path, const void *times), (path, times))
OPEN_FILE(fchmod, (int file, unsigned mode), (file, mode))
OPEN_FILE(fchown, (int file, unsigned user, unsigned group), (file, user, group))
OPEN_FILE(futimens, (int file, const void *times), (file, times))

TEMPORARY(mkstemp, (char *path), (path))
TEMPORARY(mkstemp64, (char *path), (path))
TEMPORARY(mkostemp, (char *path, int flags), (path, flags))
TEMPORARY(mkostemp64, (char *path, int flags), (path, flags))
TEMPORARY(mkstemps, (char *path, int ending), (path, ending))
TEMPORARY(mkstemps64, (char *path, int ending), (path, ending))
ONE_PATH(mkfifo, SC_CHANGE, AT_FDCWD, (const char *path, unsigned mode), (path, mode))
ONE_PATH(mkfifoat, SC_CHANGE, at, (int at, const char *path, unsigned mode), (at, path, mode))
MAKE_FOLDER(mkdir, AT_FDCWD, (const char *path, unsigned mode), (path, mode))
MAKE_FOLDER(mkdirat, at, (int at, const char *path, unsigned mode), (at, path, mode))
ONE_PATH(remove, SC_REMOVE, AT_FDCWD, (const char *path), (path))
ONE_PATH(rmdir, SC_REMOVE, AT_FDCWD, (const char *path), (path))
ONE_PATH(unlink, SC_REMOVE, AT_FDCWD, (const char *path), (path))
ONE_PATH(unlinkat, SC_REMOVE, at, (int at, const char *path, int flags), (at, path, flags))
ONE_PATH(symlink, SC_CHANGE, AT_FDCWD, (const char *target, const char *path), (target, path))
ONE_PATH(symlinkat, SC_CHANGE, at, (const char *target, int at, const char *path), (target, at, path))
TWO_PATHS(rename, SC_RENAME, SC_REPLACE, AT_FDCWD, AT_FDCWD, (const char *from, const char *to), (from, to))
TWO_PATHS(renameat, SC_RENAME, SC_REPLACE, at, to_at, (int at, const char *from, int to_at, const char *to), (at, from, to_at, to))
TWO_PATHS(renameat2, SC_RENAME, SC_REPLACE, at, to_at, (int at, const char *from, int to_at, const char *to, unsigned flags), (at, from, to_at, to, flags))
/* A second name for a user's file would let writes reach it. */
TWO_PATHS(link, SC_WRITE, SC_CHANGE, AT_FDCWD, AT_FDCWD, (const char *from, const char *to), (from, to))
TWO_PATHS(linkat, SC_WRITE, SC_CHANGE, at, to_at, (int at, const char *from, int to_at, const char *to, int flags), (at, from, to_at, to, flags))
SOCKET(bind, true)
SOCKET(connect, false)
/* NOLINTEND */
/* clang-format on */
