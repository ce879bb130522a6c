#include "tensor/cpu.h"
#include "tensor/kernels.h"

#if defined(__x86_64__)
#define KERNEL SC_TARGET_AVX2 static
#define INLINE SC_TARGET_AVX2 static SC_SPECIALISED
#include "tensor/simd_x86.h"

enum { VECTOR_BYTES = 32, TILE_VECTORS = 2 };
typedef __m256 floats;
typedef __m256d doubles;

INLINE floats splat_float(float x) { return _mm256_set1_ps(x); }
INLINE doubles splat_double(double x) { return _mm256_set1_pd(x); }
INLINE floats fma_floats(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE doubles fma_doubles(doubles a, doubles b, doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE floats load_f32(const char *at) { return _mm256_loadu_ps((const void *)at); }
INLINE void store_f32(char *at, floats x) { _mm256_storeu_ps((void *)at, x); }
INLINE floats load_f16(const char *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)at)); }
INLINE floats load_bf16(const char *at) {
    return (floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at)), 16);
}
INLINE doubles widen_low(floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
INLINE doubles widen_high(floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

INLINE float add_floats(floats x) {
    __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE double add_doubles(doubles x) {
    __m128d sum = _mm256_castpd256_pd128(x) + _mm256_extractf128_pd(x, 1);
    return sum[0] + sum[1];
}

#include "tensor/diff_simd.h"
#include "tensor/matmul_simd.h"

const sc_kernels sc_avx2_kernels = SC_KERNEL_TABLE;
#endif
