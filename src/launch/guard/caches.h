/* The caches of compilers and downloaders, which a steered run may really fill. */
#ifndef SC_LAUNCH_GUARD_CACHES_H
#define SC_LAUNCH_GUARD_CACHES_H

#include "base/file.h"

/* Absolute and free of links. Some may not exist yet. */
sc_strings sc_cache_folders(sc_arena *arena);
const char *sc_temporary_folder(sc_arena *arena);

#endif
