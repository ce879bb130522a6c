/* The folder where a steered program's writes go; python/shardcheck/guard fills it. */
#ifndef SC_LAUNCH_SCRATCH_H
#define SC_LAUNCH_SCRATCH_H

#include "base/arena.h"

/* Removes what was written since the file `mark` last changed, and every folder that is then empty. */
void sc_scratch_roll_back(sc_arena *arena, const char *scratch, const char *mark);

#endif
