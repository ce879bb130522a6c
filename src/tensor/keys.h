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
#include <stdbool.h>
#include <stdint.h>
#define SC_KEY static inline
#endif

/* A band is SC_BUCKETS places in a row. Its places go to the buckets in turn, from a start of its own, so
 * that a column does not stay in one bucket. A group of places shares one hash. */
enum { SC_BUCKETS = 1024, SC_GROUP = 8, SC_BAND_GROUPS = SC_BUCKETS / SC_GROUP };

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

/* Groups count from the whole's start, and wrap after 2^35 places. */
SC_KEY uint32_t sc_group_of_place(int64_t place) { return (uint32_t)((uint64_t)place / SC_GROUP); }
SC_KEY uint32_t sc_group_key(uint32_t group) { return sc_scramble(group + 1) | 1; }

/* In groups. A multiple of 4, so that a GPU still reads whole sectors. */
SC_KEY uint32_t sc_band_start(uint32_t band) { return band * 0x9e3779b1U >> 27 << 2; }

/* The bits that flip the signs of elements `2 * pair` (bit 15) and `2 * pair + 1` (bit 31) of a group. */
SC_KEY uint32_t sc_sign_bits(uint32_t key, uint32_t pair) { return key << pair & 0x80008000U; }

/* A value's term in the digest is its signed fp32 bits, times its group's key, times this. */
SC_KEY uint64_t sc_digest_factor(uint32_t index) { return 1 + index * 0x3c6ef372fe94f82aULL; }

/* One of +-8/16 to +-15/16: exact in every floating type, and far from zero. */
SC_KEY float sc_pattern(uint32_t seed, int64_t place) {
    uint32_t x = sc_scramble((uint32_t)place ^ seed);
    return (float)(8 + (x >> 28 & 7)) * (x >> 31 ? -0.0625F : 0.0625F);
}

/* The places before `end` that lie in the first half of a row of `width`. All zeros for no corner. */
typedef struct {
    int64_t end, width;
} sc_corner;

SC_KEY bool sc_in_corner(sc_corner corner, int64_t place) {
    return place < corner.end && (uint32_t)place % (uint32_t)corner.width * 2 < (uint32_t)corner.width;
}

/* The stand-in gradient. It is four times larger in its corner, so that no shard has the statistics of the
 * whole: an optimizer that takes a shard's norm for the whole's then makes a plainly different update. There
 * it also stays the same from step to step, which Adam's normalising does not undo. */
SC_KEY float sc_stand_in_at(uint32_t seed, sc_corner corner, int64_t place) {
    if (!corner.end) return sc_pattern(seed, place);
    return sc_in_corner(corner, place) ? 2 * sc_pattern(0, place) : sc_pattern(seed, place) / 2;
}

/* One row's sketch, in so many `shares`, or one patch's stand-in. */
typedef struct {
    sc_patch patch;
    sc_corner corner;
    void *out;
    uint32_t bands, shares, seed;
    float size;
} sc_job_on_gpu;

/* Those that share a launch, whose arguments may take 4 kB. */
enum { SC_MOST_JOBS = 32 };
typedef struct {
    sc_job_on_gpu each[SC_MOST_JOBS];
} sc_jobs;

#endif
