/* Writes the stand-in gradient on the CPU, eight values at a time. tensor/keys.h defines it. */
#include "align/weights/steer.h"
#include "tensor/cpu.h"

enum { LANES = 8, STAGED = 256 };
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t narrow __attribute__((vector_size(2 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

/* `size * sc_pattern(seed, at + i)`, for up to STAGED values. */
static inline __attribute__((always_inline)) void stage(float *out, uint32_t seed, uint32_t at, int count,
                                                        float size) {
    words places = (words){0, 1, 2, 3, 4, 5, 6, 7} + at;
    for (int i = 0; i < count; i += LANES, places += LANES) {
        words x = (places ^ seed) * 0x9e3779b1U;
        x = (x ^ x >> 15) * 0x85ebca6bU;
        x = (x ^ x >> 13) * 0xc2b2ae35U;
        floats values = __builtin_convertvector((integers)(8 + (x >> 28 & 7)), floats) * (size * 0.0625F);
        words bits = (words)values ^ (x & 0x80000000U);
        memcpy(out + i, &bits, sizeof bits);
    }
}

static inline __attribute__((always_inline)) void
fill_evenly(sc_tensor *gradient, int64_t index, int64_t count, uint32_t seed, int64_t at, float size) {
    for (int64_t done = 0; done < count; done += STAGED) {
        int part = (int)SC_MIN(count - done, STAGED);
        float staged[STAGED];
        uint16_t halves[STAGED];
        stage(staged, seed, (uint32_t)(at + done), part, size);
        if (gradient->dtype == SC_F32) {
            memcpy((float *)gradient->data + index + done, staged, (size_t)part * sizeof *staged);
            continue;
        }
        for (int i = 0; i < part; i += LANES) { /* they are exact in bf16 */
            words bits;
            memcpy(&bits, staged + i, sizeof bits);
            narrow high = __builtin_convertvector(bits >> 16, narrow);
            memcpy(halves + i, &high, sizeof high);
        }
        memcpy((uint16_t *)gradient->data + index + done, halves, (size_t)part * sizeof *halves);
    }
}

/* sc_stand_in_at() for places in a row, a stretch inside or outside the corner at a time. */
static inline __attribute__((always_inline)) void fill_stretches(sc_tensor *gradient, int64_t index,
                                                                 const sc_fill *fill, int64_t at) {
    const sc_corner corner = fill->corner;
    for (int64_t end = at + fill->block.columns, count = 0; at < end; at += count, index += count) {
        bool inside = false;
        count = end - at;
        if (at < corner.end) {
            int64_t column = (uint32_t)at % (uint32_t)corner.width, half = (corner.width + 1) / 2;
            inside = column < half;
            count = SC_MIN(SC_MIN(count, corner.end - at), (inside ? half : corner.width) - column);
            count = SC_MIN(count, (int64_t)UINT32_MAX + 1 - (uint32_t)at); /* where the column wraps */
        }
        float factor = inside ? 2 : corner.end ? 0.5F : 1;
        fill_evenly(gradient, index, count, inside ? 0 : fill->seed, at, fill->size * factor);
    }
}

#if defined(__x86_64__)
SC_TARGET_AVX2 static void fill_stretches_avx2(sc_tensor *gradient, int64_t index, const sc_fill *fill,
                                               int64_t at) {
    fill_stretches(gradient, index, fill, at);
}
#endif

void sc_stand_in_row(sc_tensor *gradient, const sc_fill *fill, int64_t row) {
    int64_t index = fill->block.first + row * fill->block.row_stride,
            at = fill->block.at + row * fill->block.at_row_stride, stride = fill->block.at_column_stride;
    if (stride != 1 || (gradient->dtype != SC_F32 && gradient->dtype != SC_BF16) ||
        sc_simd_active() == SC_SIMD_SCALAR) {
        for (int64_t i = 0; i < fill->block.columns; i++)
            sc_store(gradient->data, gradient->dtype, index + i,
                     fill->size * sc_stand_in_at(fill->seed, fill->corner, at + i * stride));
        return;
    }
#if defined(__x86_64__)
    fill_stretches_avx2(gradient, index, fill, at);
#else
    fill_stretches(gradient, index, fill, at);
#endif
}
