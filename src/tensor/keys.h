/* What an element's place in its whole tensor decides. The CPU code includes this file, and the CUDA source
 * starts with it. Traces depend on these values, so they must never change. */
#ifndef SC_TENSOR_KEYS_H
#define SC_TENSOR_KEYS_H

#ifdef __CUDACC__
#define SC_KEY static __device__ __forceinline__
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdint.h>
#define SC_KEY static inline
#endif

/* A band is SC_BUCKETS places in a row. Its places go to the buckets in turn, from a start of its own, so
 * that a column does not stay in one bucket. A group of places shares one hash. */
enum { SC_BUCKETS = 1024, SC_GROUP = 8 };

/* Element (i, j) lies `i * row_stride + j * column_stride` elements after `data`,
 * and its place is `at + i * at_row_stride + j * at_column_stride`. */
typedef struct {
    void *data;
    int64_t rows, columns, row_stride, column_stride;
    int64_t at, at_row_stride, at_column_stride;
} sc_patch;

SC_KEY uint32_t sc_scramble(uint32_t x) {
    x *= 0x9e3779b1U;
    x = (x ^ x >> 15) * 0x85ebca6bU;
    return (x ^ x >> 13) * 0xc2b2ae35U;
}

/* A multiple of 32, so that a GPU still reads whole sectors. */
SC_KEY uint32_t sc_band_start(uint64_t band) { return (uint32_t)band * 0x9e3779b1U >> 27 << 5; }

SC_KEY uint32_t sc_group_key(uint64_t place) { return sc_scramble((uint32_t)(place / SC_GROUP) + 1); }

/* For element `index` of a group: the bit that flips a float's sign or not, and its odd factor in the digest.
 */
SC_KEY uint32_t sc_sign_bit(uint32_t key, uint32_t index) { return key << index & 0x80000000U; }
SC_KEY uint32_t sc_digest_factor(uint32_t key, uint32_t index) { return (key | 1) + index * 0x3c6ef372U; }

/* One of +-8/16 to +-15/16: exact in every floating type, and far from zero. */
SC_KEY float sc_pattern(uint32_t seed, int64_t place) {
    uint32_t x = sc_scramble((uint32_t)place ^ seed);
    return (float)(8 + (x >> 28 & 7)) * (x >> 31 ? -0.0625F : 0.0625F);
}

#endif
