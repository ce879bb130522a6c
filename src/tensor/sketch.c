#include "tensor/sketch.h"

#include "tensor/cpu.h"

typedef uint16_t halves __attribute__((vector_size(2 * SC_GROUP)));
typedef uint32_t words __attribute__((vector_size(4 * SC_GROUP)));
typedef uint64_t pairs __attribute__((vector_size(4 * SC_GROUP)));
typedef float floats __attribute__((vector_size(4 * SC_GROUP)));
typedef double doubles __attribute__((vector_size(8 * SC_GROUP)));

static double *buckets_of(sc_sketch *sketch, uint32_t group) {
    return sketch->buckets +
           (size_t)((group + sc_band_start(group / SC_BAND_GROUPS)) % SC_BAND_GROUPS) * SC_GROUP;
}

static void add_value(sc_sketch *sketch, float value, int64_t place) {
    uint32_t group = sc_group_of_place(place), key = sc_group_key(group),
             index = (uint32_t)(place % SC_GROUP), bits = 0;
    if (sc_sign_bits(key, index / 2) >> (index % 2 ? 31 : 15) & 1) value = -value;
    memcpy(&bits, &value, sizeof bits);
    buckets_of(sketch, group)[index] += value;
    sketch->digest += (uint64_t)bits * key * sc_digest_factor(index);
}

static void add_values(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype, int64_t row, int64_t from,
                       int64_t to) {
    for (int64_t j = from; j < to; j++)
        add_value(sketch,
                  (float)sc_load(patch->data, dtype, row * patch->row_stride + j * patch->column_stride),
                  patch->at + row * patch->at_row_stride + j * patch->at_column_stride);
}

void sc_sketch_add_scalar(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype) {
    for (int64_t row = 0; row < patch->rows; row++) add_values(sketch, patch, dtype, row, 0, patch->columns);
}

static inline __attribute__((always_inline)) void add_groups(sc_sketch *sketch, const char *data, bool narrow,
                                                             int64_t place, int64_t groups) {
    const words to_sign = {16, 0, 17, 1, 18, 2, 19, 3}; /* as sc_sign_bits() */
    pairs even = {0}, odd = {0};
    uint32_t group = sc_group_of_place(place);
    for (int64_t i = 0; i < groups; i++, group++) {
        words bits;
        halves stored;
        if (narrow) {
            memcpy(&stored, data + (size_t)i * sizeof stored, sizeof stored);
            bits = __builtin_convertvector(stored, words) << 16;
        } else {
            memcpy(&bits, data + (size_t)i * sizeof bits, sizeof bits);
        }
        words keys = (words){0} + sc_group_key(group);
        bits ^= keys << to_sign & 0x80000000U;
        even += ((pairs)bits & UINT32_MAX) * ((pairs)keys >> 32);
        odd += ((pairs)bits >> 32) * ((pairs)keys >> 32);
        double *buckets = buckets_of(sketch, group);
        doubles sums;
        memcpy(&sums, buckets, sizeof sums);
        sums += __builtin_convertvector((floats)bits, doubles);
        memcpy(buckets, &sums, sizeof sums);
    }
    for (uint32_t pair = 0; pair < SC_GROUP / 2; pair++)
        sketch->digest +=
            even[pair] * sc_digest_factor(2 * pair) + odd[pair] * sc_digest_factor(2 * pair + 1);
}

#if defined(__x86_64__)
SC_TARGET_AVX2 static void add_groups_avx2(sc_sketch *sketch, const char *data, bool narrow, int64_t place,
                                           int64_t groups) {
    add_groups(sketch, data, narrow, place, groups);
}
#endif

static void add_groups_widest(sc_sketch *sketch, const char *data, bool narrow, int64_t place,
                              int64_t groups) {
#if defined(__x86_64__)
    if (sc_simd_active() >= SC_SIMD_AVX2) {
        add_groups_avx2(sketch, data, narrow, place, groups);
        return;
    }
#endif
    add_groups(sketch, data, narrow, place, groups);
}

/* A row that the vector code cannot read where it lies. */
static void add_staged(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype, int64_t first, int64_t place,
                       int64_t groups) {
    float staged[SC_BUCKETS];
    for (int64_t done = 0; done < groups * SC_GROUP; done += SC_BUCKETS) {
        int64_t count = SC_MIN(groups * SC_GROUP - done, SC_BUCKETS);
        for (int64_t j = 0; j < count; j++)
            staged[j] = (float)sc_load(patch->data, dtype, first + (done + j) * patch->column_stride);
        add_groups_widest(sketch, (const char *)staged, false, place + done, count / SC_GROUP);
    }
}

void sc_sketch_add(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype) {
    const sc_patch p = sc_patch_upright(patch);
    if (p.at_column_stride != 1) {
        sc_sketch_add_scalar(sketch, &p, dtype);
        return;
    }
    for (int64_t row = 0; row < p.rows; row++) {
        int64_t at = p.at + row * p.at_row_stride, head = SC_MIN(-at & (SC_GROUP - 1), p.columns),
                groups = (p.columns - head) / SC_GROUP, first = row * p.row_stride + head * p.column_stride;
        add_values(sketch, &p, dtype, row, 0, head);
        if (p.column_stride == 1 && (dtype == SC_F32 || dtype == SC_BF16))
            add_groups_widest(sketch, (const char *)p.data + first * (int64_t)sc_dtypes[dtype].size,
                              dtype == SC_BF16, at + head, groups);
        else
            add_staged(sketch, &p, dtype, first, at + head, groups);
        add_values(sketch, &p, dtype, row, head + groups * SC_GROUP, p.columns);
    }
}

sc_patch sc_patch_upright(const sc_patch *patch) {
    sc_patch p = *patch;
    if (p.rows > 1 && p.at_row_stride > 0 && (p.at_row_stride < p.at_column_stride || p.columns == 1))
        p = (sc_patch){p.data, p.columns,          p.rows,         p.column_stride, p.row_stride,
                       p.at,   p.at_column_stride, p.at_row_stride};
    if (p.row_stride == p.columns * p.column_stride && p.at_row_stride == p.columns * p.at_column_stride) {
        p.columns *= p.rows;
        p.rows = 1;
    }
    if (p.rows == 1) p.row_stride = p.at_row_stride = 0;
    return p;
}
