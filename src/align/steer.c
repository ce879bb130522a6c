#include "align/steer.h"

#include "align/place.h"

sc_treatment sc_treatment_of(const char *name, const sc_shape *whole, bool constant, bool stir) {
    return (sc_treatment){.stirred = stir && constant && sc_is_vector(whole),
                          .uniform = constant && !stir,
                          .salt = sc_hash_string(name)};
}

sc_treatment *sc_treatments_of(sc_arena *arena, const sc_reference *reference) {
    sc_treatment *treatments = SC_NEW(arena, sc_treatment, reference->wholes.count);
    SC_EACH (const sc_whole, whole, &reference->wholes) {
        treatments[whole->index] = sc_treatment_of(whole->name, &whole->start.tensor.shape, whole->constant,
                                                   reference->layout.trace->stir);
        treatments[whole->index].stirred = whole->stirred;
    }
    return treatments;
}

/* One of +-8/16 to +-15/16: exact in every floating type, and far from zero. */
static float pattern(uint32_t seed, int64_t at) {
    uint32_t x = ((uint32_t)at ^ seed) * 0x9e3779b1U;
    x = (x ^ x >> 15) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return (float)(8 + (x >> 28 & 7)) * (x >> 31 ? -0.0625F : 0.0625F);
}

#define STAND_IN_SIZE 0x1p-7F
#define STIRRED_ZERO_SIZE 0x1p-4
#define STIRRED_FRACTION 0x1p-3

static double stirred(const sc_treatment *treatment, int64_t at, double value) {
    /* A norm weight has no salt: it is then right even where a rank mistakes one norm for another. */
    if (value != 0) return value * (1 + STIRRED_FRACTION * pattern(0x5717, at));
    return STIRRED_ZERO_SIZE * pattern((uint32_t)treatment->salt, at);
}

bool sc_stir(const sc_steering *steering, int64_t first, sc_tensor *values) {
    sc_arena scratch = {0};
    sc_map map = sc_map_clip(&scratch, &steering->map, first, sc_tensor_count(values));
    bool changed = false;
    SC_EACH (const sc_block, b, &map) {
        const sc_treatment *treatment = &steering->treatments[b->whole];
        for (int64_t i = 0; treatment->stirred && i < b->rows * b->columns; i++) {
            int64_t row = i / b->columns, column = i % b->columns,
                    index = b->first + row * b->row_stride + column;
            int64_t at = b->at + row * b->at_row_stride + column * b->at_column_stride;
            sc_store(values->data, values->dtype, index, stirred(treatment, at, sc_tensor_at(values, index)));
            changed = true;
        }
    }
    sc_arena_free(&scratch);
    return changed;
}

static void fill_run(sc_tensor *gradient, int64_t index, int64_t count, uint32_t seed, int64_t at,
                     int64_t stride) {
    if (gradient->dtype != SC_F32) {
        for (int64_t i = 0; i < count; i++)
            sc_store(gradient->data, gradient->dtype, index + i,
                     STAND_IN_SIZE * pattern(seed, at + i * stride));
        return;
    }
    float *out = (float *)gradient->data + index;
    for (int64_t i = 0; i < count; i++) out[i] = STAND_IN_SIZE * pattern(seed, at + i * stride);
}

void sc_stand_in(const sc_steering *steering, int step, int64_t first, sc_tensor *gradient) {
    sc_arena scratch = {0};
    int64_t count = sc_tensor_count(gradient);
    sc_map map = sc_map_clip(&scratch, &steering->map, first, count);
    uint32_t seed = (uint32_t)sc_mix((uint64_t)step);
    /* Padding stays as it is. A constant that found no place is most likely uniform in the reference too. */
    if (!steering->map.count)
        fill_run(gradient, 0, count, seed, 0, 0);
    else if (sc_map_count(&map, -1) < count)
        memset(gradient->data, 0, sc_tensor_bytes(gradient));
    SC_EACH (const sc_block, b, &map) {
        int64_t keyed = !steering->treatments[b->whole].uniform;
        for (int64_t row = 0; row < b->rows; row++)
            fill_run(gradient, b->first + row * b->row_stride, b->columns, seed,
                     keyed * (b->at + row * b->at_row_stride), keyed * b->at_column_stride);
    }
    sc_arena_free(&scratch);
}

uint64_t sc_steering_key(const sc_steering *steering, int64_t count) {
    enum { SAMPLES = 61 };
    uint64_t key = 0;
    for (int64_t i = 0; count && i < SAMPLES; i++) {
        sc_place place = sc_map_find(&steering->map, i * (count - 1) / (SAMPLES - 1));
        bool keyed = place.whole >= 0 && !steering->treatments[place.whole].uniform;
        key = sc_hash_pair(key, keyed ? (uint64_t)place.at + 1 : 0);
    }
    return key;
}
