/* What pair.c shares with stacks.c. Both pair weights whose values differ from the reference's. */
#ifndef SC_ALIGN_WEIGHTS_PAIRING_H
#define SC_ALIGN_WEIGHTS_PAIRING_H

#include "align/weights/place.h"

typedef struct {
    int64_t filled; /* elements that different pieces have taken */
    int last_rank;
} sc_filling;

typedef struct {
    sc_arena *arena;
    sc_placer *placer;
    const sc_reference *reference;
    sc_layout *layout;
    unsigned fusions;
    sc_filling *fillings;
    sc_table roles, by_values, by_name; /* the last two to a piece that is paired */
    int64_t shards;                     /* into how many parts a weight is usually cut */
    enum { SC_NO_STACK_YET, SC_STACKS_UPRIGHT, SC_STACKS_TURNED } stacks;
} sc_pairing;

/* Whether a matrix of the reference still has room for a piece of this rank. */
bool sc_is_open(const sc_pairing *p, const sc_piece *piece, const sc_whole *whole);
/* For a piece that has its map: replicas find it under `values`, a hash. */
void sc_settle(sc_pairing *p, sc_piece *piece, uint64_t values);

/* Experts that one run stacks in a tensor, and the other keeps in a module each. It fills in the map if it
 * can, and settles the other experts' pieces. */
void sc_pair_stacked(sc_pairing *p, sc_piece *piece);

#endif
