/* Preloaded into a guarded launch. In the private view it does nothing. A process outside one, even on
 * another machine, confines itself with Landlock, and has the C library's file calls checked: new files go to
 * the scratch folder, and a change to one of the user's is refused and noted. */
#ifndef SC_LAUNCH_PRELOAD_WRITES_H
#define SC_LAUNCH_PRELOAD_WRITES_H

#include <limits.h>

typedef enum {
    SC_READ,   /* also of a folder, or of a file's status */
    SC_WRITE,  /* to the file that a link leads to, which may be new */
    SC_CHANGE, /* makes, removes or renames the name itself */
} sc_access;

/* The path to use instead, or NULL with errno set if the call must fail. `folder` is as for openat(). */
const char *sc_place_for(sc_access access, int folder, const char *path, char buffer[PATH_MAX]);

#endif
