/* Pairs pieces with wholes by declared placements, names, shapes and order, where their values differ. */
#ifndef SC_ALIGN_WEIGHTS_PAIR_H
#define SC_ALIGN_WEIGHTS_PAIR_H

#include "align/weights/place.h"

/* First drops placements by value that are accidents of a shared random stream. */
void sc_pair_the_rest(sc_placer *placer, sc_layout *layout, unsigned fusions);

#endif
