/* What a reference that keeps sketches stores of a starting matrix: the values along its first row and
 * column, where a shard's corner nearly always lies, and every element's sign. That is a sixteenth of a
 * 16-bit matrix. It is enough to place a shard, even one that was cast to another type. Whether the values
 * are the same is left to the digest: see start.c. */
#ifndef SC_ALIGN_WEIGHTS_OUTLINE_H
#define SC_ALIGN_WEIGHTS_OUTLINE_H

#include "align/weights/layout.h"

/* The first row and the first column, as keys. */
typedef struct sc_edges {
    uint16_t *row, *column;
} sc_edges;

static inline uint16_t sc_edge_key(const sc_tensor *tensor, int64_t at) {
    return sc_f32_to_bf16((float)sc_tensor_at(tensor, at));
}

/* A bit for each element, lowest first. */
uint8_t *sc_signs_of(sc_arena *arena, const sc_tensor *values);
static inline unsigned sc_sign_at(const uint8_t *signs, int64_t at) { return signs[at / 8] >> at % 8 & 1; }

/* The bytes to store for a rank's part of a matrix. False if signs would not tell its places apart. */
bool sc_outline_make(sc_arena *arena, const sc_parameter *parameter, sc_tensor *out);

/* Both are put together from the reference's pieces when first asked for, so only one thread may ask. */
const sc_edges *sc_whole_edges(const sc_reference *reference, const sc_whole *whole);
const uint8_t *sc_whole_signs(const sc_reference *reference, const sc_whole *whole);

/* How far row `row` of a block has its whole's signs, up to `most` values. `own` are the signs of its part.
 */
int64_t sc_sign_run(const sc_reference *reference, const uint8_t *own, const sc_block *block, int64_t row,
                    int64_t most);

#endif
