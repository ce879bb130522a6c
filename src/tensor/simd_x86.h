/* Transposes, which AVX2 and AVX-512 share. Each vector is loaded as two halves, from rows half a square
 * apart, so that no shuffle crosses a 128-bit lane. */
#ifndef SC_TENSOR_SIMD_X86_H
#define SC_TENSOR_SIMD_X86_H

#include <immintrin.h>

enum { SQUARE_F32 = 8, SQUARE_F64 = 4 };

INLINE __m256 load_halves(const char *low, int64_t apart) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps((const void *)low)),
                                _mm_loadu_ps((const void *)(low + apart)), 1);
}

KERNEL void transpose_f32(const char *from, int64_t from_row, char *to, int64_t to_row, int64_t count) {
    for (int64_t done = 0; done < count; done += 4, from += 16, to += 4 * to_row) {
        __m256 r0 = load_halves(from, 4 * from_row), r1 = load_halves(from + from_row, 4 * from_row);
        __m256 r2 = load_halves(from + 2 * from_row, 4 * from_row);
        __m256 r3 = load_halves(from + 3 * from_row, 4 * from_row);
        __m256 low01 = _mm256_unpacklo_ps(r0, r1), high01 = _mm256_unpackhi_ps(r0, r1);
        __m256 low23 = _mm256_unpacklo_ps(r2, r3), high23 = _mm256_unpackhi_ps(r2, r3);
        _mm256_storeu_ps((void *)to, _mm256_shuffle_ps(low01, low23, 0x44));
        _mm256_storeu_ps((void *)(to + to_row), _mm256_shuffle_ps(low01, low23, 0xee));
        _mm256_storeu_ps((void *)(to + 2 * to_row), _mm256_shuffle_ps(high01, high23, 0x44));
        _mm256_storeu_ps((void *)(to + 3 * to_row), _mm256_shuffle_ps(high01, high23, 0xee));
    }
}

KERNEL void transpose_f64(const char *from, int64_t from_row, char *to, int64_t to_row, int64_t count) {
    for (int64_t done = 0; done < count; done += 2, from += 16, to += 2 * to_row) {
        __m256d r0 = (__m256d)load_halves(from, 2 * from_row);
        __m256d r1 = (__m256d)load_halves(from + from_row, 2 * from_row);
        _mm256_storeu_pd((void *)to, _mm256_unpacklo_pd(r0, r1));
        _mm256_storeu_pd((void *)(to + to_row), _mm256_unpackhi_pd(r0, r1));
    }
}

#endif
