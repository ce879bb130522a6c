#include "align/weights/steer.h"

#include "align/weights/place.h"

sc_treatment sc_treatment_of(const char *name, const sc_shape *whole, bool constant, bool stir, int format) {
    sc_treatment treatment = {.stirred = stir && constant && sc_is_vector(whole),
                              .uniform = constant && !stir,
                              .salt = sc_hash_string(name)};
    if (format >= 2 && !treatment.uniform)
        treatment.corner = (sc_corner){sc_shape_count(whole) / 2, SC_MIN(sc_shape_last(whole), INT32_MAX)};
    return treatment;
}

sc_treatment *sc_treatments_of(sc_arena *arena, const sc_reference *reference) {
    sc_treatment *treatments = SC_NEW(arena, sc_treatment, reference->wholes.count);
    SC_EACH (const sc_whole, whole, &reference->wholes) {
        treatments[whole->index] =
            sc_treatment_of(whole->name, &whole->start.tensor.shape, whole->constant,
                            reference->layout.trace->stir, reference->layout.trace->format);
        treatments[whole->index].stirred = whole->stirred;
    }
    return treatments;
}

static double stirred(const sc_treatment *treatment, int64_t at, double value) {
    /* A norm weight has no salt: it is then right even where a rank mistakes one norm for another. */
    if (value != 0) return value * (1 + SC_STIRRED_FRACTION * sc_pattern(0x5717, at));
    return SC_STIRRED_ZERO * sc_pattern((uint32_t)treatment->salt, at);
}

bool sc_stir(const sc_steering *steering, int64_t first, sc_tensor *values) {
    SC_SCRATCH(scratch);
    sc_map map = sc_map_clip(scratch, &steering->map, first, sc_tensor_count(values));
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
    return changed;
}

sc_fills sc_stand_in_fills(sc_arena *arena, const sc_steering *steering, int step, int64_t first,
                           int64_t count) {
    sc_map map = sc_map_clip(arena, &steering->map, first, count);
    uint32_t seed = (uint32_t)sc_mix((uint64_t)step);
    sc_fills fills = {0};
    /* Padding stays as it is. A constant that found no place is most likely uniform in the reference too. */
    if (sc_map_count(&map, -1) < count)
        SC_PUSH(arena, &fills,
                (sc_fill){{0, 1, count, 0, count}, seed, steering->map.count ? 0 : SC_STAND_IN_SIZE});
    SC_EACH (sc_block, b, &map) {
        if (steering->treatments[b->whole].uniform) b->at = b->at_row_stride = b->at_column_stride = 0;
        SC_PUSH(arena, &fills, (sc_fill){*b, seed, SC_STAND_IN_SIZE, steering->treatments[b->whole].corner});
    }
    return fills;
}

void sc_stand_in(const sc_steering *steering, int step, int64_t first, sc_tensor *gradient) {
    SC_SCRATCH(scratch);
    sc_fills fills = sc_stand_in_fills(scratch, steering, step, first, sc_tensor_count(gradient));
    SC_EACH (const sc_fill, fill, &fills)
        for (int64_t row = 0; row < fill->block.rows; row++) sc_stand_in_row(gradient, fill, row);
}

uint64_t sc_steering_key(const sc_steering *steering, int64_t count) {
    uint64_t key = 0;
    for (int64_t i = 0; count && i < SC_KEY_SAMPLES; i++) {
        sc_place place = sc_map_find(&steering->map, i * (count - 1) / (SC_KEY_SAMPLES - 1));
        bool keyed = place.whole >= 0 && !steering->treatments[place.whole].uniform;
        key = sc_hash_pair(key, keyed ? (uint64_t)place.at + 1 : 0);
        sc_corner corner = keyed ? steering->treatments[place.whole].corner : (sc_corner){0};
        if (corner.end) key = sc_hash_pair(key, sc_hash_pair((uint64_t)corner.end, (uint64_t)corner.width));
    }
    return key;
}
