/* Places one rank's pieces in the reference's wholes, with nothing but that rank's own record.
 * Steering does this while the program runs, and the judge does it again. */
#ifndef SC_ALIGN_WEIGHTS_PLACE_H
#define SC_ALIGN_WEIGHTS_PLACE_H

#include "align/weights/layout.h"

typedef struct sc_given sc_given;

typedef struct {
    sc_arena *arena;
    const sc_reference *reference;
    sc_given *given; /* the user's map, or NULL */
    bool any_values; /* go by shapes and names alone */
    /* For the rank at hand: */
    sc_pieces by_id, in_order;
    sc_table claims;       /* places that a piece has taken, so that equal wholes are dealt out in turn */
    int64_t search_budget; /* elements that searches without a hint may still read */
} sc_placer;

sc_placer sc_placer_new(sc_arena *arena, const sc_reference *reference);
void sc_place_rank(sc_placer *placer, const sc_pieces *pieces);

/* The steps of sc_place_rank(). Each fills in the map if it can. */
bool sc_place_equal(sc_placer *placer, sc_piece *piece);
bool sc_place_by_value(sc_placer *placer, sc_piece *piece);
bool sc_place_interleaved(sc_placer *placer, sc_piece *piece);
bool sc_place_after_matrix(sc_placer *placer, sc_piece *piece);
bool sc_place_by_neighbours(sc_placer *placer, sc_piece *piece);

/* Whether the piece's starting values are the reference's under this map, to the coarser of their types. Of
 * an outline, only the signs can be held against them. */
bool sc_map_fits(const sc_reference *reference, const sc_piece *piece, const sc_map *map);
/* The one axis on which `part` is shorter than `whole`; -1 if they differ otherwise, or not at all. */
int sc_split_axis(const sc_shape *part, const sc_shape *whole);
/* Shard `index` of a whole, for a part of this shape. Empty if there is no such shard. */
sc_map sc_map_shard(sc_arena *arena, const sc_whole *whole, const sc_shape *part, int64_t index);
/* The length of a row: the last axis, unless that is too short to tell rows apart by. */
int64_t sc_row_length(const sc_shape *shape);
bool sc_is_vector(const sc_shape *shape);

/* Places by structure alone what is still open. */
void sc_place_rest(sc_placer *placer, const sc_pieces *pieces);

/* Pairs pieces with wholes by declared placements, names, shapes and order, where their values differ. */
/* First drops placements by value that are accidents of a shared random stream. */
void sc_pair_the_rest(sc_placer *placer, sc_layout *layout, unsigned fusions);

#endif
