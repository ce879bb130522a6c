/* The sums of one block. A simd_*.c includes this after its vector operations.
 * Element types are constants wherever they are inlined. */
#ifndef SC_TENSOR_DIFF_SIMD_H
#define SC_TENSOR_DIFF_SIMD_H

#include <math.h>

enum { LANES = VECTOR_BYTES / 4, PREFETCH_BYTES = 2048 };
typedef int32_t lane_bits __attribute__((vector_size(VECTOR_BYTES)));

/* Squares under 2^-126 are lost in float lanes. A block of them is nothing beside a sum of this size. */
#define SMALLEST_FLOAT_SUM 0x1p-80

typedef struct {
    floats diff2, ref2, diff_ref;
    lane_bits any_diff;
} float_sums;

typedef struct {
    doubles diff2, ref2, diff_ref;
} double_sums;

INLINE int64_t element_bytes(sc_dtype dtype) { return dtype == SC_F64 ? 8 : 2 << (dtype == SC_F32); }

INLINE floats load_floats(sc_dtype dtype, const char *at) {
    if (dtype == SC_BF16) return load_bf16(at);
    return dtype == SC_F16 ? load_f16(at) : load_f32(at);
}

/* Keeps the first `count` 32-bit lanes, from -LANES to 2 * LANES, and clears the rest. */
INLINE floats keep_first(floats x, int64_t count) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (floats)((lane_bits)x & ((lane_bits)load_f32((const char *)numbers) < (int32_t)count));
}

/* Where LANES values can be read, of which the first `count` are those at `at`. Reading on into the
 * block's later rows is safe, and faster than a copy. */
INLINE const char *readable(const char *at, int64_t count, int64_t size, const char *end, char *copy) {
    if (end - at >= LANES * size) return at;
    memset(copy, 0, (size_t)(LANES * size));
    return memcpy(copy, at, (size_t)(count * size));
}

INLINE const char *block_end(const sc_block *block, int rows, int columns) {
    return block->data + SC_MAX(block->row_bytes, 0) * (rows - 1) + columns * element_bytes(block->dtype);
}

INLINE void prefetch(const char *at, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(at + PREFETCH_BYTES + line);
}

INLINE void note_row(sc_diff *out, int row, double diff2) {
    out->diff2 += diff2;
    if (diff2 <= out->worst_row_diff2) return;
    out->worst_row_diff2 = diff2;
    out->worst_row = row;
}

/* test * (high + low) - ref. The first FMA cancels exactly, so one unit of difference survives any factor. */
INLINE void add_in_floats(float_sums *sums, floats ref, floats test, floats high, floats low) {
    floats diff = fma_floats(test, low, fma_floats(test, high, -ref));
    sums->diff2 = fma_floats(diff, diff, sums->diff2);
    sums->ref2 = fma_floats(ref, ref, sums->ref2);
    sums->diff_ref = fma_floats(diff, ref, sums->diff_ref);
    sums->any_diff |= (lane_bits)diff;
}

INLINE bool all_zero(lane_bits bits) { return add_floats((floats)((bits & INT32_MAX) != 0)) == 0; }

INLINE bool sum_in_floats(const sc_block *ref, sc_dtype ref_type, const sc_block *test, sc_dtype test_type,
                          int rows, int columns, sc_diff *out) {
    double factor = test->scale / ref->scale, unit = ref->scale * ref->scale;
    if (!(fabs(factor) > 0x1p-40 && fabs(factor) < 0x1p40)) return false;
    floats high = splat_float((float)factor), low = splat_float((float)(factor - (float)factor));
    int64_t ref_size = element_bytes(ref_type), test_size = element_bytes(test_type);
    const char *ref_end = block_end(ref, rows, columns), *test_end = block_end(test, rows, columns);
    float_sums even = {0}, odd = {0};
    sc_diff sums = {0};
    for (int row = 0; row < rows; row++) {
        const char *r = ref->data + row * ref->row_bytes, *t = test->data + row * test->row_bytes;
        int left = columns;
        even.diff2 = odd.diff2 = splat_float(0);
        for (; left >= 2 * LANES; left -= 2 * LANES, r += ref_size * 2 * LANES, t += test_size * 2 * LANES) {
            prefetch(r, ref_size * 2 * LANES);
            prefetch(t, test_size * 2 * LANES);
            add_in_floats(&even, load_floats(ref_type, r), load_floats(test_type, t), high, low);
            add_in_floats(&odd, load_floats(ref_type, r + LANES * ref_size),
                          load_floats(test_type, t + LANES * test_size), high, low);
        }
        for (; left > 0; left -= LANES, r += LANES * ref_size, t += LANES * test_size) {
            char ref_copy[VECTOR_BYTES], test_copy[VECTOR_BYTES];
            prefetch(r, 1);
            prefetch(t, 1);
            floats x = load_floats(ref_type, readable(r, left, ref_size, ref_end, ref_copy));
            floats y = load_floats(test_type, readable(t, left, test_size, test_end, test_copy));
            add_in_floats(&even, keep_first(x, left), keep_first(y, left), high, low);
        }
        note_row(&sums, row, add_floats(even.diff2 + odd.diff2));
    }
    sums.ref2 = add_floats(even.ref2 + odd.ref2);
    sums.diff_ref = add_floats(even.diff_ref + odd.diff_ref);
    /* Far from the reference, callers find the test's own size by subtracting sums; that takes doubles. */
    if (!(sums.ref2 >= SMALLEST_FLOAT_SUM && sums.ref2 < INFINITY && sums.diff2 < sums.ref2 / 16))
        return false;
    if (sums.diff2 < SMALLEST_FLOAT_SUM && !all_zero(even.any_diff | odd.any_diff)) return false;
    *out = (sc_diff){sums.diff2 * unit, sums.ref2 * unit, sums.diff_ref * unit, sums.worst_row_diff2 * unit,
                     sums.worst_row};
    return isfinite(out->ref2);
}

INLINE bool sum_against(const sc_block *ref, sc_dtype ref_type, const sc_block *test, int rows, int columns,
                        sc_diff *out) {
    if (test->dtype == SC_F32) return sum_in_floats(ref, ref_type, test, SC_F32, rows, columns, out);
    if (test->dtype == SC_BF16) return sum_in_floats(ref, ref_type, test, SC_BF16, rows, columns, out);
    return sum_in_floats(ref, ref_type, test, SC_F16, rows, columns, out);
}

KERNEL bool diff_in_floats(const sc_block *ref, const sc_block *test, int rows, int columns, sc_diff *out) {
    if (ref->dtype == SC_F32) return sum_against(ref, SC_F32, test, rows, columns, out);
    if (ref->dtype == SC_BF16) return sum_against(ref, SC_BF16, test, rows, columns, out);
    return sum_against(ref, SC_F16, test, rows, columns, out);
}

typedef struct {
    doubles low, high;
} double_pair;

/* LANES values times `scale`, with those past `count` as zero. */
INLINE double_pair load_doubles(sc_dtype dtype, const char *at, int64_t count, doubles scale) {
    bool whole = __builtin_constant_p(count) && count == LANES;
    floats first = load_floats(dtype, at);
    if (dtype != SC_F64) {
        if (!whole) first = keep_first(first, count);
        return (double_pair){widen_low(first) * scale, widen_high(first) * scale};
    }
    floats second = load_f32(at + VECTOR_BYTES);
    if (!whole) {
        first = keep_first(first, 2 * count);
        second = keep_first(second, 2 * count - LANES);
    }
    return (double_pair){(doubles)first * scale, (doubles)second * scale};
}

INLINE void add_in_doubles(double_sums *sums, doubles ref, doubles test) {
    doubles diff = test - ref;
    sums->diff2 = fma_doubles(diff, diff, sums->diff2);
    sums->ref2 = fma_doubles(ref, ref, sums->ref2);
    sums->diff_ref = fma_doubles(diff, ref, sums->diff_ref);
}

INLINE bool sum_in_doubles(const sc_block *ref, const sc_block *test, sc_dtype dtype, int rows, int columns,
                           sc_diff *out) {
    doubles ref_scale = splat_double(ref->scale), test_scale = splat_double(test->scale);
    int64_t size = element_bytes(dtype);
    const char *ref_end = block_end(ref, rows, columns), *test_end = block_end(test, rows, columns);
    double_sums low = {0}, high = {0};
    sc_diff sums = {0};
    for (int row = 0; row < rows; row++) {
        const char *r = ref->data + row * ref->row_bytes, *t = test->data + row * test->row_bytes;
        int left = columns;
        low.diff2 = high.diff2 = splat_double(0);
        for (; left >= LANES; left -= LANES, r += LANES * size, t += LANES * size) {
            prefetch(r, LANES * size);
            prefetch(t, LANES * size);
            double_pair x = load_doubles(dtype, r, LANES, ref_scale),
                        y = load_doubles(dtype, t, LANES, test_scale);
            add_in_doubles(&low, x.low, y.low);
            add_in_doubles(&high, x.high, y.high);
        }
        if (left) {
            char ref_copy[2 * VECTOR_BYTES], test_copy[2 * VECTOR_BYTES];
            double_pair x = load_doubles(dtype, readable(r, left, size, ref_end, ref_copy), left, ref_scale);
            double_pair y =
                load_doubles(dtype, readable(t, left, size, test_end, test_copy), left, test_scale);
            add_in_doubles(&low, x.low, y.low);
            add_in_doubles(&high, x.high, y.high);
        }
        note_row(&sums, row, add_doubles(low.diff2 + high.diff2));
    }
    sums.ref2 = add_doubles(low.ref2 + high.ref2);
    sums.diff_ref = add_doubles(low.diff_ref + high.diff_ref);
    *out = sums;
    return isfinite(sums.diff2 + sums.ref2);
}

KERNEL bool diff_in_doubles(const sc_block *ref, const sc_block *test, int rows, int columns, sc_diff *out) {
    switch (ref->dtype) {
    case SC_F32: return sum_in_doubles(ref, test, SC_F32, rows, columns, out);
    case SC_BF16: return sum_in_doubles(ref, test, SC_BF16, rows, columns, out);
    case SC_F16: return sum_in_doubles(ref, test, SC_F16, rows, columns, out);
    default: return sum_in_doubles(ref, test, SC_F64, rows, columns, out);
    }
}

#endif
