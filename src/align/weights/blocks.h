/* Which weights lie in the blocks that a run bypassed. A block is known by its first whole, so that two runs
 * can name one alike whatever their modules are called. */
#ifndef SC_ALIGN_WEIGHTS_BLOCKS_H
#define SC_ALIGN_WEIGHTS_BLOCKS_H

#include "align/weights/layout.h"

typedef struct {
    int first;               /* -1 for a whole outside all blocks */
    const sc_bypass *bypass; /* as some rank saw it: one that knows the stream's source, if any does */
} sc_in_block;

/* By whole. */
sc_in_block *sc_blocks_of(sc_arena *arena, const sc_layout *layout, int wholes);
/* The bypassed module that a module is, or lies in; or NULL. */
const sc_module *sc_enclosing_block(const sc_record *record, const sc_module *module);
const sc_module *sc_block_holding(const sc_piece *piece); /* or NULL */

#endif
