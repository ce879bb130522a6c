/* Preloaded into a guarded launch. In the private view it does nothing. A process outside one, even on
 * another machine, confines itself with Landlock, and has the C library's file calls checked: writes go to
 * the scratch folder, and removing or renaming one of the user's files is refused and noted. */
#ifndef SC_LAUNCH_PRELOAD_WRITES_H
#define SC_LAUNCH_PRELOAD_WRITES_H

#include <limits.h>
#include <stdbool.h>
#include <sys/un.h>

typedef enum {
    SC_READ,    /* also of a folder, or of a file's status */
    SC_USE,     /* the same, by a call that Python's guard cannot redirect */
    SC_WRITE,   /* to the file that a link leads to, which may be new */
    SC_REWRITE, /* the same, where the old contents are lost */
    SC_TOUCH,   /* changes the owner or times, and follows no link */
    SC_CHANGE,  /* makes the name itself */
    SC_REMOVE,
    SC_RENAME,
    SC_REPLACE, /* puts another file in the name's place */
} sc_access;

/* The path to use instead, or NULL with errno set if the call must fail. `folder` is as for openat(). */
const char *sc_place_for(sc_access access, int folder, const char *path, char buffer[PATH_MAX]);
/* Whether the mode, owner or times of an open file may change. Sets errno if not. */
bool sc_may_change_open(int file);
/* Where the new files of an open folder of the user's are. False if they need no listing. */
bool sc_new_files_of(int folder, char out[PATH_MAX]);
/* Whether to bind or connect to `out` instead. */
bool sc_place_socket(bool binds, const struct sockaddr_un *address, size_t size, struct sockaddr_un *out);

#endif
