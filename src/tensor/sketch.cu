/* The GPU kernels, compiled by NVRTC after keys.h. THREADS, BLOCKS, IN_FLIGHT and STAGES come from tensor/cuda.c.
 *
 * A thread owns one group of buckets, and fetches from each band the values that belong there. So sums stay in
 * registers, and their order is fixed: no floating atomics, and the same bits every time. */
enum { WARP = 32, WARPS = THREADS / WARP, SLICE = WARP * SC_GROUP, SLICES = SC_BUCKETS / SLICE, BATCH = 32 };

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

/* As in cuda.c: the launches whose blocks' shares are still to be added up. */
struct batch {
    struct {
        result *out;
        const result *shares;
        int count, add;
    } launches[BATCH];
    int count;
};

/* Any patch, RUN for a single row whose groups are aligned in memory, or ROWS for several such. SHIFTED is for
 * 16-bit rows that are aligned in no way, but have no gaps in memory or in their places; SHIFTED_RUN for one such,
 * as in a flat shard. Arithmetic bounds those two, and one row needs less. */
enum form { RUN, ROWS, SHIFTED_RUN, SHIFTED, ANY };
#define ONE_ROW (FORM == RUN || FORM == SHIFTED_RUN)
#define SHIFTS (FORM == SHIFTED_RUN || FORM == SHIFTED)

/* Where a warp is: each row reaches into at most `bands` bands, and warps take (row, band) pairs in turn. */
template <form FORM> struct cursor {
    uint32_t bands, row, band, rows_on, bands_on;

    __device__ cursor(uint32_t bands, uint32_t shares) : bands(bands) {
        uint32_t first = blockIdx.x / SLICES * WARPS + threadIdx.x / WARP, step = shares * WARPS;
        row = ONE_ROW ? 0 : first / bands, band = first - row * bands;
        rows_on = ONE_ROW ? 0 : step / bands, bands_on = step - rows_on * bands;
    }
    __device__ bool inside(const sc_patch &p) const { return ONE_ROW ? band < bands : row < (uint32_t)p.rows; }
    __device__ void advance() {
        row += rows_on, band += bands_on;
        if (!ONE_ROW && band >= bands) band -= bands, row++;
    }
};

/* `pair ^ sc_sign_bits(shifted_key, 0)` in one instruction, which the compiler would split into three. */
static __device__ uint32_t flip_pair(uint32_t pair, uint32_t shifted_key) {
    uint32_t flipped;
    asm("lop3.b32 %0, %1, %2, 0x80008000, 0x78;" : "=r"(flipped) : "r"(pair), "r"(shifted_key));
    return flipped;
}

/* The values of one band that belong in this thread's buckets. */
template <class Type, form FORM> struct group {
    typedef typename Type::stored stored;
    enum { WIDE = sizeof(stored) == 4, WORDS = WIDE ? SC_GROUP : SC_GROUP / 2, LAST = WORDS - !SHIFTS };
    uint32_t words[LAST + 1], key;
    uint32_t shift; /* for SHIFTED: the bits of `words` that come before the group, modulo 32 */
    uint32_t held; /* for ANY: a bit for each value that the patch has */

    __device__ void fetch(const sc_patch &p, cursor<FORM> &at) {
        const uint32_t own = blockIdx.x % SLICES * WARP + threadIdx.x % WARP;
        const int64_t start = p.at + at.row * p.at_row_stride;
        const uint32_t first = FORM >= SHIFTED_RUN ? sc_group_of_place(start)
                                               : sc_group_of_place(p.at) + at.row * sc_group_of_place(p.at_row_stride);
        const uint32_t band = (first / SC_BAND_GROUPS + at.band) % (1U << 25);
        const uint32_t number = band * SC_BAND_GROUPS + (own - sc_band_start(band)) % SC_BAND_GROUPS;
        const bool there = ONE_ROW || at.inside(p);
#pragma unroll
        for (int w = 0; w < WORDS; w++) words[w] = 0;
        key = sc_group_key(number);
        const int64_t offset = (int64_t)(int)(number - first) * SC_GROUP - (start & (SC_GROUP - 1));
        if (FORM == ANY)
            fetch_each(p, at.row, offset, there);
        else if (SHIFTS)
            fetch_shifted(p, at.row, (int)(number - first) * SC_GROUP - ((int)start & (SC_GROUP - 1)), there);
        else
            fetch_aligned(p, at.row, number - first, there);
        at.advance();
    }

    __device__ void fetch_aligned(const sc_patch &p, uint32_t row, uint32_t offset, bool there) {
        const uint4 *from = (const uint4 *)p.data + (uint64_t)(row * sc_group_of_place(p.row_stride) + offset) * (WORDS / 4);
        there &= offset < sc_group_of_place(p.columns);
        if (!there) key = 0; /* so that zeros add nothing */
#pragma unroll
        for (int w = 0; w < WORDS; w += 4) {
            uint4 four = there ? __ldg(from + w / 4) : make_uint4(0, 0, 0, 0);
            words[w] = four.x, words[w + 1] = four.y, words[w + 2] = four.z, words[w + 3] = four.w;
        }
    }

    /* Reads the four or five aligned words that the group lies in. `offset` counts places from the row's first.
     * A thread with no whole group reads the patch's first, so that only a row's ends need a branch. */
    __device__ void fetch_shifted(const sc_patch &p, uint32_t row, int offset, bool there) {
        const uint32_t *base = (const uint32_t *)((uint64_t)p.data & ~3ULL);
        const int columns = (int)p.columns;
        const uint32_t index = row * (uint32_t)p.row_stride + offset + (uint32_t)((uint64_t)p.data / 2 % 2);
        const bool whole = there && offset >= 0 && offset <= columns - SC_GROUP;
        const uint32_t read = whole ? index : 0;
        shift = read * 16;
#pragma unroll
        for (int w = 0; w < WORDS; w++) words[w] = __ldg(base + read / 2 + w);
        words[LAST] = __ldg(base + (read + 1) / 2 + WORDS - 1);
        if (whole) return;
        uint4 four = make_uint4(0, 0, 0, 0);
        if (there && offset > -SC_GROUP && offset < columns)
            four = at_an_end((const stored *)base + (int)index, -offset, columns - offset, key);
        else
            key = 0;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }

    /* A group of which the row has only some values. The others become zeros whose sign the key will clear. */
    static __device__ __noinline__ uint4 at_an_end(const stored *values, int first, int end, uint32_t key) {
        uint32_t pairs[SC_GROUP / 2] = {};
#pragma unroll
        for (int j = 0; j < SC_GROUP; j++)
            pairs[j / 2] |= j >= first && j < end ? (uint32_t)__ldg(values + j) << j % 2 * 16
                                                  : sc_sign_bits(key, j / 2) & 0xffffU << j % 2 * 16;
        return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }

    __device__ void fetch_each(const sc_patch &p, uint32_t row, int64_t offset, bool there) {
        const stored *line = (const stored *)p.data + row * p.row_stride;
        held = 0;
#pragma unroll
        for (int j = 0; j < SC_GROUP; j++) {
            int64_t column = p.at_column_stride == 1 ? offset + j : spread_column(offset + j, p.at_column_stride);
            bool has = there && (uint64_t)column < (uint64_t)p.columns;
            uint32_t value = has ? __ldg(line + column * p.column_stride) : 0;
            words[WIDE ? j : j / 2] |= WIDE ? value : value << j % 2 * 16;
            held |= has << j;
        }
    }

    static __device__ __noinline__ int64_t spread_column(int64_t offset, int64_t stride) {
        return offset % stride ? -1 : offset / stride;
    }

    __device__ uint32_t pair(int w) const {
        return SHIFTS ? __funnelshift_r(words[w], words[w + SHIFTS], shift) : words[w];
    }

    __device__ uint32_t signed_bits(int j) const {
        uint32_t bits = WIDE ? words[j] ^ (sc_sign_bits(key, j / 2) << (j % 2 ? 0 : 16) & 0x80000000U)
                             : Type::widen(flip_pair(pair(j / 2), key << j / 2) >> j % 2 * 16);
        return FORM != ANY || held >> j & 1 ? bits : 0;
    }
};

/* Adds up the block's warps, in a fixed order. */
static __device__ void write_share(const double *sums, uint64_t digest, result *share) {
    __shared__ double table[WARPS][SLICE];
    __shared__ uint64_t digests[WARPS];
    unsigned slice = blockIdx.x % SLICES, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
#pragma unroll
    for (int j = 0; j < SC_GROUP; j++) table[warp][j * WARP + lane] = sums[j]; /* by bank, not by bucket */
    for (int away = WARP / 2; away; away /= 2) digest += __shfl_xor_sync(~0U, digest, away);
    if (!lane) digests[warp] = digest;
    __syncthreads();
    if (threadIdx.x < SLICE) {
        double sum = 0;
        for (int w = 0; w < WARPS; w++) sum += table[w][threadIdx.x];
        share->buckets[slice * SLICE + lane * SC_GROUP + warp] = sum;
    }
    if (threadIdx.x == THREADS - 1) {
        for (int w = 0; w < WARPS - 1; w++) digest += digests[w];
        share->digests[slice] = digest;
    }
}

template <class Group, int COUNT>
static __device__ __forceinline__ void add_groups(const Group (&groups)[COUNT], double *sums, uint64_t *digests) {
#pragma unroll
    for (int j = 0; j < SC_GROUP; j++) {
        float sum = -0.0F; /* few terms, so that the sketch's own rounding stays under the values' */
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            uint32_t bits = groups[i].signed_bits(j);
            sum += __uint_as_float(bits);
            digests[j] += (uint64_t)bits * groups[i].key;
        }
        sums[j] += sum;
    }
}

template <class Type, form FORM>
static __device__ void sketch(sc_patch p, uint32_t bands, uint32_t count, result *shares) {
    enum { AT_ONCE = FORM == ANY ? 1 : IN_FLIGHT / STAGES / SC_GROUP / sizeof(typename Type::stored) };
    cursor<FORM> at(bands, count);
    group<Type, FORM> groups[STAGES][AT_ONCE];
    double sums[SC_GROUP] = {};
    uint64_t digests[SC_GROUP] = {};
#pragma unroll
    for (int i = 0; i < STAGES * AT_ONCE; i++) groups[i / AT_ONCE][i % AT_ONCE].fetch(p, at);
    while (at.inside(p))
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) { /* one stage is added while the others load */
            add_groups(groups[stage], sums, digests);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) groups[stage][i].fetch(p, at);
        }
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) add_groups(groups[stage], sums, digests);
    uint64_t digest = 0;
#pragma unroll
    for (int j = 0; j < SC_GROUP; j++) digest += digests[j] * sc_digest_factor(j);
    write_share(sums, digest, &shares[blockIdx.x / SLICES]);
}

/* Block y does the job of that number. */
template <class Type> static __device__ __forceinline__ void runs(const sc_jobs &jobs) {
    const auto &job = jobs.each[blockIdx.y];
    const sc_patch p = {job.patch.data, 1, job.patch.columns, 0, 1, job.patch.at, 0, 1};
    if (blockIdx.x / SLICES < job.shares) sketch<Type, RUN>(p, job.bands, job.shares, (result *)job.out);
}

/* Block y serves the launch of that number if it begins a sketch, and with it those that add to it. */
extern "C" __global__ void gather(batch all) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y;
    if (first && all.launches[first].add) return;
    result *out = all.launches[first].out;
    bool has_digest = index < SLICES;
    double sum = all.launches[first].add ? out->buckets[index] : 0;
    uint64_t digest = all.launches[first].add && has_digest ? out->digests[index] : 0;
    for (unsigned at = first; at < all.count && (at == first || all.launches[at].add); at++) {
        const result *shares = all.launches[at].shares;
#pragma unroll 11
        for (int i = 0; i < all.launches[at].count; i++) {
            sum += __ldg(&shares[i].buckets[index]);
            digest += has_digest ? __ldg(&shares[i].digests[index]) : 0;
        }
    }
    out->buckets[index] = sum;
    if (has_digest) out->digests[index] = digest;
}

template <class Type> static __device__ void nudge(sc_patch p, uint32_t seed, float unit) {
    typename Type::stored *values = (typename Type::stored *)p.data;
    for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < p.columns; i += gridDim.x * THREADS) {
        uint32_t bits = Type::widen(values[i]), exponent = bits & 0x7f800000U;
        float step = copysignf(__uint_as_float(exponent) * unit, sc_pattern(seed, i));
        if (exponent && exponent != 0x7f800000U) values[i] = Type::narrow(__uint_as_float(bits) + step);
    }
}

template <class Type> static __device__ void fill(sc_patch p, uint32_t seed, float size, sc_corner corner) {
    for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y) {
        typename Type::stored *line = (typename Type::stored *)p.data + row * p.row_stride;
        int64_t at = p.at + row * p.at_row_stride;
        for (int64_t j = blockIdx.x * THREADS + threadIdx.x; j < p.columns; j += gridDim.x * THREADS)
            line[j * p.column_stride] =
                Type::narrow(size * sc_stand_in_at(seed, corner, at + j * p.at_column_stride));
    }
}

/* For rows as in RUN and ROWS, where the corner cuts no group. */
template <class Type> static __device__ __forceinline__ void fill_groups(const sc_jobs &jobs) {
    enum { WIDE = sizeof(typename Type::stored) == 4, WORDS = WIDE ? SC_GROUP : SC_GROUP / 2 };
    const auto &job = jobs.each[blockIdx.y];
    const sc_patch p = job.patch;
    const sc_corner corner = job.corner;
    const int64_t across = p.columns / SC_GROUP;
    for (int64_t g = blockIdx.x * THREADS + threadIdx.x; g < p.rows * across; g += gridDim.x * THREADS) {
        const int64_t row = p.rows > 1 ? g / across : 0, column = (g - row * across) * SC_GROUP,
                      place = p.at + row * p.at_row_stride + column;
        const bool inside = sc_in_corner(corner, place);
        const float scale = job.size * (!corner.end ? 1 : inside ? 2 : 0.5F);
        uint32_t words[WORDS] = {};
#pragma unroll
        for (int j = 0; j < SC_GROUP; j++) {
            uint32_t bits = Type::narrow(scale * sc_pattern(inside ? 0 : job.seed, place + j));
            words[WIDE ? j : j / 2] |= WIDE ? bits : bits << j % 2 * 16;
        }
        uint4 *to = (uint4 *)((typename Type::stored *)p.data + row * p.row_stride + column);
#pragma unroll
        for (int w = 0; w < WORDS; w += 4) to[w / 4] = make_uint4(words[w], words[w + 1], words[w + 2], words[w + 3]);
    }
}

/* All kernels take 2 s to compile, so cuda.c adds one such line for the kernel that it needs. */
#define SKETCH(name, Type, FORM)                                                                             \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)                                            \
        name##_##Type(sc_patch p, uint32_t bands, result *shares) {                                          \
        sketch<Type, FORM>(p, bands, gridDim.x / SLICES, shares);                                            \
    }
#define JOBS(name, Type)                                                                                     \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) name##_##Type(const sc_jobs jobs) {        \
        name<Type>(jobs);                                                                                    \
    }
#define FILL(name, Type)                                                                                     \
    extern "C" __global__ void name##_##Type(sc_patch p, uint32_t seed, float size, sc_corner corner) {      \
        name<Type>(p, seed, size, corner);                                                                   \
    }
#define NUDGE(name, Type)                                                                                    \
    extern "C" __global__ void name##_##Type(sc_patch p, uint32_t seed, float unit) { name<Type>(p, seed, unit); }
