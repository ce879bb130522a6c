/* A listing of one of the user's folders goes on with the command's new files there. */
#undef _FILE_OFFSET_BITS /* which would give readdir() the name of readdir64() */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launch/preload/next.h"

enum { MOST_OPEN = 1024 };

static DIR *ours[MOST_OPEN]; /* by the descriptor of the user's folder, once that has been read to its end */

static DIR **ours_for(DIR *users) {
    int file = users ? dirfd(users) : -1;
    return file >= 0 && file < MOST_OPEN ? ours + file : NULL;
}

static void forget(DIR *users) {
    DIR **more = ours_for(users), *open = more ? *more : NULL;
    if (!open) return;
    *more = NULL;
    closedir(open);
}

/* NULL if there is none. */
static DIR *continuation(DIR *users) {
    char path[PATH_MAX];
    DIR **more = ours_for(users);
    if (more && !*more && sc_new_files_of(dirfd(users), path)) *more = NEXT(opendir)(path);
    return more ? *more : NULL;
}

static bool holds(DIR *users, const char *name) {
    struct stat info;
    return syscall(SYS_newfstatat, dirfd(users), name, &info, AT_SYMLINK_NOFOLLOW) == 0;
}

#define READ(name, type)                                                                                     \
    EXPORTED struct type *name(DIR *users) {                                                                 \
        struct type *entry = NEXT(name)(users);                                                              \
        int before = errno;                                                                                  \
        DIR *more = entry ? NULL : continuation(users);                                                      \
        while (more && (entry = NEXT(name)(more)) && holds(users, entry->d_name)) continue;                  \
        errno = before;                                                                                      \
        return entry;                                                                                        \
    }

/* NOLINTBEGIN: the C library chose these names and parameters */
READ(readdir, dirent)
READ(readdir64, dirent64)
EXPORTED void rewinddir(DIR *users) { forget(users), NEXT(rewinddir)(users); }
EXPORTED int closedir(DIR *users) { return forget(users), NEXT(closedir)(users); }
/* NOLINTEND */
