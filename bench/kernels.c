/* Times one kernel, and prints the best time of a call in seconds. bench/kernels.py drives it.
 *
 *     bench_kernels diff TYPE ROWS COLUMNS      also prints the time of a plain read of the same bytes
 *     bench_kernels matmul TYPE M N K NN|NT|TN
 *     bench_kernels simd
 *
 * SHARDCHECK_THREADS and SHARDCHECK_SIMD apply. */
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/text.h"
#include "base/threads.h"
#include "tensor/cpu.h"
#include "tensor/diff.h"
#include "tensor/matmul.h"

enum { READ_TASK_BYTES = 2 << 20, PATTERN_VALUES = 1 << 16 };

static char *random_values(sc_arena *arena, sc_dtype dtype, int64_t count, double factor) {
    size_t size = sc_dtypes[dtype].size;
    char *data = sc_alloc(arena, (size_t)count, size);
    for (int64_t i = 0; i < SC_MIN(count, PATTERN_VALUES); i++)
        sc_store(data, dtype, i, factor * ((double)(sc_hash_pair(1, (uint64_t)i) >> 11) * 0x1p-52 - 1));
    for (int64_t i = PATTERN_VALUES; i < count; i += PATTERN_VALUES)
        memcpy(data + (size_t)i * size, data, (size_t)SC_MIN(count - i, PATTERN_VALUES) * size);
    return data;
}

static double best_time(void (*run)(void *), void *context, int64_t calls_per_timing) {
    double best = INFINITY, start = sc_seconds();
    for (int timings = 0; timings < 3 || sc_seconds() - start < 0.1; timings++) {
        double before = sc_seconds();
        for (int64_t i = 0; i < calls_per_timing; i++) run(context);
        best = fmin(best, (sc_seconds() - before) / (double)calls_per_timing);
    }
    return best;
}

typedef struct {
    sc_operand ref, test;
    int64_t rows, columns;
    size_t bytes;
    _Atomic uint64_t seen;
} comparison;

static void compare(void *context) {
    comparison *c = context;
    sc_measure(&c->ref, &c->test, c->rows, c->columns);
}

/* The fastest read that we know: both tensors side by side, prefetched, one word of each cache line. */
static sc_status read_task(void *context, size_t index, sc_error *err) {
    (void)err;
    comparison *c = context;
    const uint64_t *ref = c->ref.data, *test = c->test.data;
    size_t end = SC_MIN(c->bytes, (index + 1) * READ_TASK_BYTES) / 8;
    uint64_t seen = 0;
    for (size_t at = index * READ_TASK_BYTES / 8; at < end; at += 8) {
        __builtin_prefetch(ref + at + 256);
        __builtin_prefetch(test + at + 256);
        seen += ref[at] ^ test[at];
    }
    c->seen += seen;
    return SC_OK;
}

static void read_plainly(void *context) {
    comparison *c = context;
    sc_parallel_for((c->bytes + READ_TASK_BYTES - 1) / READ_TASK_BYTES, 0, read_task, c, NULL);
}

static void time_diff(sc_arena *arena, sc_dtype dtype, int64_t rows, int64_t columns) {
    int64_t count = rows * columns, calls = 1 + 10000 / count;
    comparison c = {{random_values(arena, dtype, count, 1), dtype, columns, 1, 1},
                    {random_values(arena, dtype, count, 1.003), dtype, columns, 1, 1},
                    rows,
                    columns,
                    (size_t)count * sc_dtypes[dtype].size};
    double comparing = best_time(compare, &c, calls);
    printf("%.6g %.6g\n", comparing, best_time(read_plainly, &c, calls));
}

static void multiply(void *product) { sc_matmul(product); }

static void time_matmul(sc_arena *arena, sc_dtype dtype, int64_t m, int64_t n, int64_t k, const char *form) {
    sc_product p = {dtype,
                    m,
                    n,
                    k,
                    random_values(arena, dtype, m * k, 1),
                    random_values(arena, dtype, k * n, 1),
                    random_values(arena, dtype, m * n, 1),
                    .transpose_a = sc_starts_with(form, "T"),
                    .transpose_b = sc_ends_with(form, "T"),
                    .threads = sc_core_count()};
    p.lda = p.transpose_a ? m : k;
    p.ldb = p.transpose_b ? k : n;
    p.ldc = n;
    printf("%.6g\n", best_time(multiply, &p, 1 + 1000000 / (m * n * k)));
}

int main(int count, char **words) {
    sc_arena arena = {0};
    sc_dtype dtype = SC_F32;
    int64_t sizes[3] = {0};
    bool valid = count >= 5 && sc_dtype_parse(words[2], &dtype) && sc_is_float(dtype);
    for (int i = 3; i < SC_MIN(count, 6); i++)
        valid = valid && sc_parse_integer(words[i], &sizes[i - 3]) && sizes[i - 3] > 0;
    if (count == 2 && sc_equal(words[1], "simd")) {
        puts(sc_simd_name(sc_simd_active()));
    } else if (valid && count == 5 && sc_equal(words[1], "diff")) {
        time_diff(&arena, dtype, sizes[0], sizes[1]);
    } else if (valid && count == 7 && sc_equal(words[1], "matmul") && dtype <= SC_F32) {
        time_matmul(&arena, dtype, sizes[0], sizes[1], sizes[2], words[6]);
    } else {
        fputs("usage: bench_kernels diff TYPE ROWS COLUMNS | matmul TYPE M N K NN|NT|TN | simd\n", stderr);
        return 2;
    }
    sc_arena_free(&arena);
    return 0;
}
