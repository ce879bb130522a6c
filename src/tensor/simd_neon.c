#include "tensor/kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define KERNEL static
#define INLINE static SC_SPECIALISED

enum { VECTOR_BYTES = 16, TILE_VECTORS = 4, SQUARE_F32 = 4, SQUARE_F64 = 2 };
typedef float32x4_t floats;
typedef float64x2_t doubles;

INLINE floats splat_float(float x) { return vdupq_n_f32(x); }
INLINE doubles splat_double(double x) { return vdupq_n_f64(x); }
INLINE floats fma_floats(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE doubles fma_doubles(doubles a, doubles b, doubles c) { return vfmaq_f64(c, a, b); }
INLINE floats load_f32(const char *at) { return (floats)vld1q_u8((const uint8_t *)at); }
INLINE void store_f32(char *at, floats x) { vst1q_u8((uint8_t *)at, (uint8x16_t)x); }
INLINE floats load_f16(const char *at) { return vcvt_f32_f16((float16x4_t)vld1_u8((const uint8_t *)at)); }
INLINE floats load_bf16(const char *at) {
    return (floats)vshll_n_u16((uint16x4_t)vld1_u8((const uint8_t *)at), 16);
}
INLINE doubles widen_low(floats x) { return vcvt_f64_f32(vget_low_f32(x)); }
INLINE doubles widen_high(floats x) { return vcvt_high_f64_f32(x); }
INLINE float add_floats(floats x) { return vaddvq_f32(x); }
INLINE double add_doubles(doubles x) { return vaddvq_f64(x); }

INLINE void store_pairs(char *first, char *second, floats a, floats b) {
    store_f32(first, (floats)vzip1q_f64((doubles)a, (doubles)b));
    store_f32(second, (floats)vzip2q_f64((doubles)a, (doubles)b));
}

KERNEL void transpose_f32(const char *from, int64_t from_row, char *to, int64_t to_row, int64_t count) {
    for (int64_t done = 0; done < count; done += 4, from += 16, to += 4 * to_row) {
        floats r0 = load_f32(from), r1 = load_f32(from + from_row);
        floats r2 = load_f32(from + 2 * from_row), r3 = load_f32(from + 3 * from_row);
        store_pairs(to, to + to_row, vzip1q_f32(r0, r1), vzip1q_f32(r2, r3));
        store_pairs(to + 2 * to_row, to + 3 * to_row, vzip2q_f32(r0, r1), vzip2q_f32(r2, r3));
    }
}

KERNEL void transpose_f64(const char *from, int64_t from_row, char *to, int64_t to_row, int64_t count) {
    for (int64_t done = 0; done < count; done += 2, from += 16, to += 2 * to_row)
        store_pairs(to, to + to_row, load_f32(from), load_f32(from + from_row));
}

#include "tensor/diff_simd.h"
#include "tensor/matmul_simd.h"

const sc_kernels sc_neon_kernels = SC_KERNEL_TABLE;
#endif
