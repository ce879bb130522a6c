/* Where a steered program's writes went. Redirection fills `files` (python/shardcheck/guard/overlay.py),
 * which all machines share. Overlays fill `layers` (view.h), which is on this one. */
#ifndef SC_LAUNCH_GUARD_SCRATCH_H
#define SC_LAUNCH_GUARD_SCRATCH_H

#include "base/file.h"

typedef struct {
    const char *shared, *layers;
} sc_scratch;

/* The paths, as the program knew them, of the files that it wrote or removed and the folders that it made. */
sc_strings sc_scratch_changes(sc_arena *arena, const sc_scratch *scratch);
/* Removes what was written since the file `mark` last changed, and every folder that is then empty. */
void sc_scratch_roll_back(sc_arena *arena, const sc_scratch *scratch, const char *mark);
/* Makes real a folder that the program created in a layer, where that takes only a rename. */
void sc_scratch_keep(sc_arena *arena, const sc_scratch *scratch, const char *folder);

#endif
