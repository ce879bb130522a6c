#include "kernel_test.h"

#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "tensor/diff.h"

typedef struct {
    sc_operand ref, test;
    int64_t rows, columns;
    char *memory[2];
} pair;

static void put(const sc_operand *operand, int64_t i, int64_t j, double value) {
    int64_t index = i * operand->row_stride + j * operand->column_stride, whole = (int64_t)value;
    size_t size = sc_dtypes[operand->dtype].size;
    if (sc_is_float(operand->dtype))
        sc_store((void *)operand->data, operand->dtype, index, value);
    else
        memcpy((char *)operand->data + index * (int64_t)size, &whole, size);
}

/* Unaligned, ending where its allocation ends, and with NaN between the values. */
static char *allocate(sc_operand *operand, int64_t rows, int64_t columns) {
    int64_t count = (rows - 1) * operand->row_stride + (columns - 1) * operand->column_stride + 1;
    size_t bytes = (size_t)count * sc_dtypes[operand->dtype].size + 1;
    char *memory = memset(malloc(bytes), 0xff, bytes);
    operand->data = memory + 1;
    return memory;
}

static void fill(pair *p, double size, double noise) {
    p->memory[0] = allocate(&p->ref, p->rows, p->columns);
    p->memory[1] = allocate(&p->test, p->rows, p->columns);
    for (int64_t i = 0; i < p->rows; i++) {
        for (int64_t j = 0; j < p->columns; j++) {
            double value = size * random_signed();
            put(&p->ref, i, j, value / p->ref.scale);
            put(&p->test, i, j, value * (1 + noise * random_signed()) / p->test.scale);
        }
    }
}

static pair dense(sc_dtype dtype, int64_t rows, int64_t columns) {
    sc_operand operand = {.dtype = dtype, .row_stride = columns, .column_stride = 1, .scale = 1};
    return (pair){operand, operand, rows, columns};
}

static void discard(pair *p) {
    free(p->memory[0]);
    free(p->memory[1]);
}

static bool near(double got, double want, double size) { return fabs(got - want) <= 1e-5 * size; }

static double row_diff2(const pair *p, int64_t row) {
    sc_operand ref = p->ref, test = p->test;
    ref.data = (const char *)ref.data + row * ref.row_stride * (int64_t)sc_dtypes[ref.dtype].size;
    test.data = (const char *)test.data + row * test.row_stride * (int64_t)sc_dtypes[test.dtype].size;
    return sc_measure_scalar(&ref, &test, 1, p->columns).diff2;
}

static sc_diff check(const pair *p) {
    sc_diff want = sc_measure_scalar(&p->ref, &p->test, p->rows, p->columns);
    for (int simd = -1; next_simd(&simd);) {
        sc_diff got = sc_measure(&p->ref, &p->test, p->rows, p->columns);
        bool sums = near(got.diff2, want.diff2, want.diff2) && near(got.ref2, want.ref2, want.ref2) &&
                    near(got.diff_ref, want.diff_ref, sqrt(want.diff2) * sqrt(want.ref2));
        bool worst = near(got.worst_row_diff2, want.worst_row_diff2, want.worst_row_diff2) &&
                     near(row_diff2(p, got.worst_row), want.worst_row_diff2, want.worst_row_diff2);
        bool counts = got.count == p->rows * p->columns && got.ref_non_finite == want.ref_non_finite &&
                      got.test_non_finite == want.test_non_finite &&
                      got.non_finite_mismatch == want.non_finite_mismatch;
        if (!sums || !worst || !counts)
            fail_msg("%s: %s and %s, %d x %d: sums %d, worst row %d, counts %d; diff2 %g for %g",
                     sc_simd_name((sc_simd)simd), sc_dtypes[p->ref.dtype].label,
                     sc_dtypes[p->test.dtype].label, (int)p->rows, (int)p->columns, sums, worst, counts,
                     got.diff2, want.diff2);
    }
    return want;
}

static void reference_gives_the_sums_worked_by_hand(void **state) {
    (void)state;
    const float ref[] = {1, 2, INFINITY, 2, NAN, 4}, test[] = {0.5F, 1.5F, INFINITY, 2.5F, 0, 2};
    sc_diff d =
        sc_measure_scalar(&(sc_operand){ref, SC_F32, 3, 1, 1}, &(sc_operand){test, SC_F32, 3, 1, 2}, 2, 3);
    assert_true(d.diff2 == 10 && d.ref2 == 25 && d.diff_ref == 8 && d.worst_row == 1 &&
                d.worst_row_diff2 == 9);
    assert_true(d.count == 6 && d.ref_non_finite == 2 && d.test_non_finite == 1 &&
                d.non_finite_mismatch == 1);
    assert_true(sc_diff_test2(&d) == 51 && sc_diff_scale(&d) == 1.32 && isinf(sc_diff_error(&d)));
    assert_true(sc_diff_error(&(sc_diff){.diff2 = 1, .ref2 = 4}) == 0.5);
    assert_true(sc_diff_error(&(sc_diff){0}) == 0 && sc_diff_scale(&(sc_diff){0}) == 1);
    assert_true(isinf(sc_diff_error(&(sc_diff){.diff2 = 1e-90})));
}

static void any_types_shapes_and_strides_agree(void **state) {
    (void)state;
    for (int round = 0; round < 1200; round++) {
        int64_t types = round % 4 ? SC_F16 + 1 : SC_BOOL;
        pair p = round % 10 ? dense(SC_F32, 1 + random_below(70), 1 + random_below(70))
                            : dense(SC_F32, 1 + random_below(3), 1 + random_below(5000));
        p.ref.dtype = (sc_dtype)random_below(types);
        p.test.dtype = (sc_dtype)random_below(types);
        p.ref.row_stride += random_below(3);
        if (round % 7 == 0) p.test = (sc_operand){NULL, p.test.dtype, 1, p.rows, 1};
        if (round % 3 == 0) p.test.scale = 1 / 1.37;
        fill(&p, 50, round % 5 ? 0.02 : 2);
        check(&p);
        discard(&p);
    }
}

static void one_unit_is_seen_at_any_size_and_scale(void **state) {
    (void)state;
    static const double scales[][2] = {{1, 1},   {1, 1024},      {1, 1 / 1.37},
                                       {0.3, 7}, {1e-20, 1e-20}, {1, 1e-15}};
    for (int exponent = -30; exponent <= 30; exponent += 2) {
        for (size_t i = 0; i < SC_COUNT(scales); i++) {
            pair p = dense(SC_F32, 3, 333);
            p.ref.scale = scales[i][0];
            p.test.scale = scales[i][1];
            if (exponent - log10(p.test.scale) > 37) continue;
            fill(&p, pow(10, exponent), 0x1p-23);
            sc_diff d = check(&p);
            assert_true(sc_diff_error(&d) > 1e-8 && sc_diff_error(&d) < 2e-7);
            discard(&p);
        }
    }
}

static void equal_is_exactly_zero_and_one_tiny_change_is_not(void **state) {
    (void)state;
    for (sc_dtype dtype = SC_F64; dtype <= SC_F16; dtype++) {
        pair p = dense(dtype, 9, 1001);
        p.ref.scale = p.test.scale = 1 / 1.37;
        fill(&p, 1, 0);
        assert_true(check(&p).diff2 == 0);
        put(&p.ref, 7, 1000, 0);
        put(&p.test, 7, 1000, dtype == SC_F16 ? 0x1p-24 : 1e-37);
        sc_diff d = check(&p);
        assert_true(d.diff2 > 0 && d.worst_row == 7);
        discard(&p);
    }
}

static void non_finite_values_are_counted_and_left_out(void **state) {
    (void)state;
    static const struct {
        double ref, test;
        int mismatch;
    } cases[] = {{NAN, NAN, 0}, {-INFINITY, -INFINITY, 0}, {INFINITY, -INFINITY, 1},
                 {1, NAN, 1},   {INFINITY, 1, 1},          {NAN, INFINITY, 1}};
    for (size_t i = 0; i < 4 * SC_COUNT(cases); i++) {
        pair p = dense((sc_dtype)(i % 4), 40, 77);
        fill(&p, 1, 0.01);
        int64_t row = random_below(40), column = i % 3 ? random_below(77) : 76;
        put(&p.ref, row, column, cases[i / 4].ref);
        put(&p.test, row, column, cases[i / 4].test);
        sc_diff d = check(&p);
        assert_true(d.non_finite_mismatch == cases[i / 4].mismatch && d.diff2 < 1);
        discard(&p);
    }
}

static void a_vanishing_test_keeps_its_own_size(void **state) {
    (void)state;
    pair p = dense(SC_F32, 4, 900);
    fill(&p, 1, 0);
    p.test.scale = 1e-4;
    for (int simd = -1; next_simd(&simd);) {
        sc_diff d = sc_measure(&p.ref, &p.test, p.rows, p.columns);
        assert_true(near(sc_diff_test2(&d) / d.ref2, 1e-8, 1e-8) && near(sc_diff_scale(&d), 1e-4, 1e-4));
    }
    discard(&p);
}

static void rows_may_repeat_or_run_backwards(void **state) {
    (void)state;
    pair p = dense(SC_BF16, 20, 13);
    fill(&p, 1, 0.01);
    p.ref.data = (const char *)p.ref.data + p.columns * 19 * 2;
    p.ref.row_stride = -p.columns;
    p.test.row_stride = 0;
    check(&p);
    discard(&p);
}

static void threads_do_not_change_the_result(void **state) {
    (void)state;
    pair pairs[] = {dense(SC_BF16, 2, 600001), dense(SC_F32, 9001, 130)};
    for (size_t i = 0; i < SC_COUNT(pairs); i++) {
        pair *p = &pairs[i];
        fill(p, 1, 0.01);
        put(&p->test, p->rows - 1, 3, 5);
        assert_true(check(p).worst_row == p->rows - 1);
        setenv("SHARDCHECK_THREADS", "1", 1);
        sc_diff one = sc_measure(&p->ref, &p->test, p->rows, p->columns);
        setenv("SHARDCHECK_THREADS", "3", 1);
        sc_diff three = sc_measure(&p->ref, &p->test, p->rows, p->columns);
        assert_true(one.diff2 == three.diff2 && one.ref2 == three.ref2 && one.diff_ref == three.diff_ref);
        discard(p);
    }
}

static long resident_megabytes(void) {
    char line[128] = "0 0";
    FILE *file = fopen("/proc/self/statm", "r");
    if (!file) return 0;
    const char *second = fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
    fclose(file);
    return second ? strtol(second, NULL, 10) * sysconf(_SC_PAGESIZE) >> 20 : 0;
}

static void mapped_pages_are_released(void **state) {
    (void)state;
    enum { ROWS = 4096, COLUMNS = 2048 };
    char path[] = "/tmp/shardcheck-diff-XXXXXX";
    const double last = 3;
    int file = mkstemp(path);
    sc_arena arena = {0};
    sc_bytes bytes = {0};
    assert_true(sc_file_write_at(file, path, &last, sizeof last, sizeof last * (ROWS * COLUMNS - 1), NULL) ==
                SC_OK);
    assert_true(sc_file_map(&arena, path, &bytes, NULL) == SC_OK);
    close(file);
    unlink(path);
    long before = resident_megabytes();
    sc_operand ref = {bytes.data, SC_F64, COLUMNS, 1, 1, true},
               test = {bytes.data, SC_F64, COLUMNS, 1, 2, true};
    sc_diff d = sc_measure(&ref, &test, ROWS, COLUMNS);
    assert_true(d.diff2 == 9 && d.worst_row == ROWS - 1);
    assert_true(resident_megabytes() - before < 32); /* of 64 */
    sc_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(reference_gives_the_sums_worked_by_hand),
                                       cmocka_unit_test(any_types_shapes_and_strides_agree),
                                       cmocka_unit_test(one_unit_is_seen_at_any_size_and_scale),
                                       cmocka_unit_test(equal_is_exactly_zero_and_one_tiny_change_is_not),
                                       cmocka_unit_test(non_finite_values_are_counted_and_left_out),
                                       cmocka_unit_test(a_vanishing_test_keeps_its_own_size),
                                       cmocka_unit_test(rows_may_repeat_or_run_backwards),
                                       cmocka_unit_test(threads_do_not_change_the_result),
                                       cmocka_unit_test(mapped_pages_are_released)};
    print_simds();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
