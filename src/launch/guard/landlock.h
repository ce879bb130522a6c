/* Landlock: the kernel refuses this thread, and all that it starts, any write outside some folders. */
#ifndef SC_LAUNCH_GUARD_LANDLOCK_H
#define SC_LAUNCH_GUARD_LANDLOCK_H

#include <stdbool.h>
#include <stddef.h>

bool sc_landlock_works(void);
bool sc_landlock_confine(const char *const *writable, size_t count);

#endif
