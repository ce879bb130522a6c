/* Puts the sketches of shards together, and compares them as if they were the tensors. */
#ifndef SC_ALIGN_WEIGHTS_SKETCH_H
#define SC_ALIGN_WEIGHTS_SKETCH_H

#include "align/weights/layout.h"
#include "trace/sketches.h"

/* The wholes that a map names, in the order of the rows of its sketch. */
sc_ids sc_map_wholes(sc_arena *arena, const sc_map *map);
/* Equal for references whose wholes are the same, under the same numbers. */
uint64_t sc_reference_key(const sc_reference *reference);

/* Gives a piece the map that its run found and checked against the reference's values, if it recorded one. */
void sc_place_as_recorded(sc_arena *arena, const sc_reference *reference, sc_piece *piece);
/* Whether a piece's sketches, and the starting values that it left to the reference, still fit its map. */
bool sc_piece_keeps_its_keys(const sc_piece *piece);

/* Adds the values that a map puts in one whole. */
void sc_sketch_add_map(sc_sketch *sketch, const sc_map *map, int whole, const sc_tensor *values);
/* Adds up the parts into copies of the whole: each has a sketch, covers all of it, and reads as zeros.
 * There are as many as it takes for every different part to be in one. */
sc_parts sc_sketch_copies(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole);
/* Whether the parts can be sorted into whole copies, with nothing left over. */
bool sc_parts_tile(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole);

/* As sc_map_measure(), where either side has a sketch. `map` is NULL for two tensors of one size. */
sc_diff sc_sketch_measure(const sc_map *map, int whole, const sc_values *ref, const sc_values *part);

/* start.c: whether two runs start from the same values, also where one of them did not keep those */
/* The parts of a whole that a run starts from and uses. */
sc_parts sc_start_parts(sc_arena *scratch, const sc_layout *layout, int whole);
/* Makes those parts comparable with `ref`. For values that were not kept, the weights that step 1 read stand
 * in, since no matrix is stirred. False if nothing is left to compare. */
bool sc_starts_to_compare(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                          const sc_whole *whole, sc_parts *parts, sc_values *ref);

#endif
