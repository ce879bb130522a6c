#ifndef SC_LAUNCH_DESCENDANTS_H
#define SC_LAUNCH_DESCENDANTS_H

#include <stddef.h>
#include <sys/types.h>

typedef struct {
    pid_t id, parent;
    char name[16];
} sc_descendant;

/* Every process below the calling one, parents first. For the keeper: the next call overwrites the list. */
size_t sc_descendants(const sc_descendant **out);

#endif
