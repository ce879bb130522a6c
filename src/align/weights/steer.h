/* The values that steering puts into a run. Each follows an element's place in its whole tensor,
 * so every layout gets the same ones without talking to another rank. */
#ifndef SC_ALIGN_WEIGHTS_STEER_H
#define SC_ALIGN_WEIGHTS_STEER_H

#include "align/weights/layout.h"

/* What steering does with one whole. */
typedef struct {
    bool stirred;
    bool uniform;  /* a constant that is not stirred gets one gradient throughout, and so needs no place */
    uint64_t salt; /* keeps the stirred biases of a deep model from adding up along the residual stream */
    sc_corner corner;
} sc_treatment;

/* A piece's map, and the treatment of each whole that it can name. */
typedef struct {
    sc_map map;
    const sc_treatment *treatments;
} sc_steering;

/* How a reference treats a parameter of its own, if it writes traces of this format. */
sc_treatment sc_treatment_of(const char *name, const sc_shape *whole, bool constant, bool stir, int format);
sc_treatment *sc_treatments_of(sc_arena *arena, const sc_reference *reference);

/* Both work on the piece's elements from `first` on. sc_stir() returns whether it changed any. */
bool sc_stir(const sc_steering *steering, int64_t first, sc_tensor *values);
void sc_stand_in(const sc_steering *steering, int step, int64_t first, sc_tensor *gradient);
/* The stand-in as blocks to fill in turn, each with `size * sc_stand_in_at(seed, corner, place)`. */
typedef struct {
    sc_block block;
    uint32_t seed;
    float size;
    sc_corner corner;
} sc_fill;
typedef SC_VEC(sc_fill) sc_fills;
sc_fills sc_stand_in_fills(sc_arena *arena, const sc_steering *steering, int step, int64_t first,
                           int64_t count);
/* Equal for two steerings that give a piece of `count` elements the same values. */
uint64_t sc_steering_key(const sc_steering *steering, int64_t count);
void sc_stand_in_row(sc_tensor *gradient, const sc_fill *fill, int64_t row); /* of the fill's block */

#endif
