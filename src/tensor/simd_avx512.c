#include "tensor/cpu.h"
#include "tensor/kernels.h"

#if defined(__x86_64__)
#define KERNEL SC_TARGET_AVX512 static
#define INLINE SC_TARGET_AVX512 static SC_SPECIALISED
#include "tensor/simd_x86.h"

enum { VECTOR_BYTES = 64, TILE_VECTORS = 4 };
typedef __m512 floats;
typedef __m512d doubles;

INLINE floats splat_float(float x) { return _mm512_set1_ps(x); }
INLINE doubles splat_double(double x) { return _mm512_set1_pd(x); }
INLINE floats fma_floats(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE doubles fma_doubles(doubles a, doubles b, doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE floats load_f32(const char *at) { return _mm512_loadu_ps(at); }
INLINE void store_f32(char *at, floats x) { _mm512_storeu_ps(at, x); }
INLINE floats load_f16(const char *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)at)); }
INLINE floats load_bf16(const char *at) {
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)at)), 16);
}
INLINE doubles widen_low(floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
INLINE doubles widen_high(floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
INLINE float add_floats(floats x) { return _mm512_reduce_add_ps(x); }
INLINE double add_doubles(doubles x) { return _mm512_reduce_add_pd(x); }

#include "tensor/diff_simd.h"
#include "tensor/matmul_simd.h"

const sc_kernels sc_avx512_kernels = SC_KERNEL_TABLE;
#endif
