#ifndef SC_LAUNCH_DESCENDANTS_H
#define SC_LAUNCH_DESCENDANTS_H

#include <stddef.h>
#include <sys/types.h>

typedef struct {
    pid_t id, parent;
    char name[16];
} sc_descendant;

enum { SC_MOST_PROCESSES = 1 << 16 };

/* Every process below `top`, parents first. `all` has room for SC_MOST_PROCESSES. */
size_t sc_descendants(pid_t top, sc_descendant *all);

#endif
