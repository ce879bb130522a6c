/* A matrix's bands are blocks of its rows, or of its columns if it has more of those. A small sketch of each
 * keeps its norm and its error, so a faint part of a fused weight can be looked at alone. */
#ifndef SC_ALIGN_WEIGHTS_BANDS_H
#define SC_ALIGN_WEIGHTS_BANDS_H

#include "align/weights/layout.h"

enum { SC_MOST_BANDS = 192, SC_BANDED_STEP = 1 };

static inline int sc_band_axis(const sc_shape *matrix) { return matrix->size[1] > matrix->size[0]; }
static inline int sc_band_count(const sc_shape *matrix) {
    return (int)SC_MIN(matrix->size[sc_band_axis(matrix)], SC_MOST_BANDS);
}
/* The row or column that a band begins with. */
static inline int64_t sc_band_first(const sc_shape *matrix, int band) {
    return matrix->size[sc_band_axis(matrix)] * band / sc_band_count(matrix);
}

/* Cuts a map along the bands of its wholes. A block's `whole` becomes `whole * SC_MOST_BANDS + band`. With no
 * `wholes`, the map lies in one of shape `own`. Empty if a whole is no matrix, or is crossed aslant. */
sc_map sc_map_bands(sc_arena *arena, const sc_map *map, const sc_whole *wholes, const sc_shape *own);
/* The sketches of a whole's gradient at SC_BANDED_STEP, as a row for each band. False if they do not cover
 * it. */
bool sc_gradient_bands(sc_arena *scratch, const sc_layout *layout, const sc_whole *whole, sc_values *out);

#endif
