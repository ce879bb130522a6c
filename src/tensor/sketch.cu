/* The GPU kernels, compiled by NVRTC after keys.h. THREADS and IN_FLIGHT come from tensor/cuda.c.
 *
 * A thread owns one group of buckets, and fetches from each band the values that belong there. So sums stay in
 * registers, and their order is fixed: no floating atomics, and the same bits every time. */
enum { WARP = 32, WARPS = THREADS / WARP, SLICE = WARP * SC_GROUP, SLICES = SC_BUCKETS / SLICE };

struct fp32 {
    typedef uint32_t stored;
    static __device__ uint32_t widen(uint32_t bits) { return bits; }
    static __device__ stored narrow(float exact) { return __float_as_uint(exact); }
};

struct bf16 {
    typedef unsigned short stored;
    static __device__ uint32_t widen(stored bits) { return (uint32_t)bits << 16; }
    static __device__ stored narrow(float exact) { return __float_as_uint(exact) >> 16; }
};

struct fp16 {
    typedef unsigned short stored;
    static __device__ uint32_t widen(stored bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return __float_as_uint(value);
    }
    static __device__ stored narrow(float exact) {
        stored bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(exact));
        return bits;
    }
};

/* As sc_cuda_sketch in cuda.h. */
struct result {
    double buckets[SC_BUCKETS];
    uint64_t digests[SLICES];
};

struct workspace {
    unsigned finished[SLICES];
    result shares[1]; /* one for every SLICES blocks */
};

template <class Type> struct group {
    enum { WIDE = sizeof(typename Type::stored) == 4, WORDS = WIDE ? SC_GROUP : SC_GROUP / 2 };
    uint32_t words[WORDS];

    __device__ uint32_t bits(int j) const { return Type::widen(WIDE ? words[j] : words[j / 2] >> j % 2 * 16); }

    /* `offset` counts places from the row's first. What the row does not hold reads as zero. */
    template <bool PACKED> __device__ void fetch(const sc_patch &p, uint32_t row, int64_t offset) {
        const typename Type::stored *line = (const typename Type::stored *)p.data + row * p.row_stride;
#pragma unroll
        for (int w = 0; w < WORDS; w++) words[w] = 0;
        if (row >= p.rows) return;
        if (PACKED) {
            if ((uint64_t)offset >= (uint64_t)p.columns) return;
#pragma unroll
            for (int w = 0; w < WORDS; w += 4) {
                uint4 four = __ldg((const uint4 *)(line + offset) + w / 4);
                words[w] = four.x, words[w + 1] = four.y, words[w + 2] = four.z, words[w + 3] = four.w;
            }
            return;
        }
#pragma unroll
        for (int j = 0; j < SC_GROUP; j++) {
            int64_t column = offset + j;
            if (p.at_column_stride != 1) column = spread_column(column, p.at_column_stride);
            if ((uint64_t)column >= (uint64_t)p.columns) continue;
            uint32_t value = __ldg(line + column * p.column_stride);
            words[WIDE ? j : j / 2] |= WIDE ? value : value << j % 2 * 16;
        }
    }

    static __device__ __noinline__ int64_t spread_column(int64_t offset, int64_t stride) {
        return offset % stride ? -1 : offset / stride;
    }
};

/* Adds up the blocks' shares of one slice, in a fixed order. The last block to finish does it. */
static __device__ void gather(workspace *work, result *out, bool add, double (*table)[SLICE]) {
    enum { LANES = THREADS / SLICE };
    unsigned slice = blockIdx.x % SLICES, shares = gridDim.x / SLICES, lane = threadIdx.x / SLICE;
    unsigned bucket = slice * SLICE + threadIdx.x % SLICE;
    double sum = 0;
    uint64_t digest = 0;
    if (threadIdx.x < WARP)
        for (unsigned i = threadIdx.x; i < shares; i += WARP) digest += __ldcg(&work->shares[i].digests[slice]);
#pragma unroll 17
    for (unsigned i = lane; i < shares; i += LANES) sum += __ldcg(&work->shares[i].buckets[bucket]);
    table[lane][threadIdx.x % SLICE] = sum;
    for (int away = WARP / 2; away; away /= 2) digest += __shfl_xor_sync(~0U, digest, away);
    __syncthreads();
    if (lane) return;
    for (int other = 1; other < LANES; other++) sum += table[other][threadIdx.x];
    out->buckets[bucket] = add ? out->buckets[bucket] + sum : sum;
    if (threadIdx.x) return;
    out->digests[slice] = add ? out->digests[slice] + digest : digest;
    work->finished[slice] = 0;
}

static __device__ void finish(const double *sums, uint64_t digest, workspace *work, result *out, bool add) {
    __shared__ double table[WARPS][SLICE];
    __shared__ uint64_t digests[WARPS];
    __shared__ bool last;
    unsigned slice = blockIdx.x % SLICES, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
#pragma unroll
    for (int j = 0; j < SC_GROUP; j++) table[warp][j * WARP + lane] = sums[j]; /* by bank, not by bucket */
    for (int away = WARP / 2; away; away /= 2) digest += __shfl_xor_sync(~0U, digest, away);
    if (!lane) digests[warp] = digest;
    __syncthreads();
    result *share = &work->shares[blockIdx.x / SLICES];
    if (threadIdx.x < SLICE) {
        double sum = 0;
        for (int w = 0; w < WARPS; w++) sum += table[w][threadIdx.x];
        share->buckets[slice * SLICE + lane * SC_GROUP + warp] = sum;
    }
    if (threadIdx.x == THREADS - 1) {
        for (int w = 0; w < WARPS - 1; w++) digest += digests[w];
        share->digests[slice] = digest;
    }
    __syncthreads();
    if (!threadIdx.x) {
        __threadfence();
        last = atomicAdd(&work->finished[slice], 1) == gridDim.x / SLICES - 1;
        __threadfence();
    }
    __syncthreads();
    if (last) gather(work, out, add, table);
}

/* Each row reaches into at most `bands` bands. Warps take (row, band) pairs in turn. */
template <class Type, bool PACKED>
static __device__ void sketch(sc_patch p, uint32_t bands, workspace *work, result *out, bool add) {
    enum { AT_ONCE = PACKED ? IN_FLIGHT / sizeof(group<Type>) : 2 };
    const uint32_t own = blockIdx.x % SLICES * SLICE + threadIdx.x % WARP * SC_GROUP;
    const uint32_t first = blockIdx.x / SLICES * WARPS + threadIdx.x / WARP, step = gridDim.x / SLICES * WARPS;
    const uint32_t rows_on = step / bands, bands_on = step % bands;
    uint32_t row = first / bands, band = first % bands;
    double sums[SC_GROUP] = {};
    uint64_t digests[2] = {};
    while (row < p.rows) {
        group<Type> groups[AT_ONCE];
        uint32_t keys[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            uint64_t start = p.at + row * p.at_row_stride, whole_band = start / SC_BUCKETS + band;
            uint64_t place = whole_band * SC_BUCKETS + (own - sc_band_start(whole_band)) % SC_BUCKETS;
            groups[i].template fetch<PACKED>(p, row, place - start);
            keys[i] = sc_group_key(place);
            row += rows_on, band += bands_on;
            if (band >= bands) band -= bands, row++;
        }
#pragma unroll
        for (int j = 0; j < SC_GROUP; j++) {
            float sum = 0; /* only a few terms, so that the sketch's own rounding stays under the values' */
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                uint32_t bits = groups[i].bits(j);
                sum += __uint_as_float(bits ^ sc_sign_bit(keys[i], j));
                digests[i % 2] += (uint64_t)bits * sc_digest_factor(keys[i], j);
            }
            sums[j] += sum;
        }
    }
    finish(sums, digests[0] + digests[1], work, out, add);
}

template <class Type> static __device__ void fill(sc_patch p, uint32_t seed, float size) {
    for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y) {
        typename Type::stored *line = (typename Type::stored *)p.data + row * p.row_stride;
        int64_t at = p.at + row * p.at_row_stride;
        for (int64_t j = blockIdx.x * THREADS + threadIdx.x; j < p.columns; j += gridDim.x * THREADS)
            line[j * p.column_stride] = Type::narrow(size * sc_pattern(seed, at + j * p.at_column_stride));
    }
}

#define KERNELS(Type)                                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)                                            \
        packed_##Type(sc_patch p, uint32_t bands, workspace *work, result *out, int add) {                   \
        sketch<Type, true>(p, bands, work, out, add);                                                        \
    }                                                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)                                            \
        strided_##Type(sc_patch p, uint32_t bands, workspace *work, result *out, int add) {                  \
        sketch<Type, false>(p, bands, work, out, add);                                                       \
    }                                                                                                        \
    extern "C" __global__ void fill_##Type(sc_patch p, uint32_t seed, float size) { fill<Type>(p, seed, size); }

KERNELS(fp32)
KERNELS(bf16)
KERNELS(fp16)
