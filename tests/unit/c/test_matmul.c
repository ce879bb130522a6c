#include "kernel_test.h"

#include "tensor/matmul.h"

/* Exactly as long as the matrix, so that a sanitizer sees any step outside it. */
static void *random_matrix(sc_dtype dtype, int64_t rows, int64_t columns, int64_t leading, size_t *bytes) {
    int64_t count = rows && columns ? (rows - 1) * leading + columns : 1;
    *bytes = (size_t)count * sc_dtypes[dtype].size;
    void *data = malloc(*bytes);
    for (int64_t i = 0; i < count; i++) sc_store(data, dtype, i, random_signed());
    return data;
}

static void check_bits(sc_product p, int64_t gap) {
    int64_t a_columns = p.transpose_a ? p.m : p.k, b_columns = p.transpose_b ? p.k : p.n;
    size_t bytes = 0;
    p.lda = a_columns + gap;
    p.ldb = b_columns + gap;
    p.ldc = p.n + gap;
    void *a = random_matrix(p.dtype, p.transpose_a ? p.k : p.m, a_columns, p.lda, &bytes);
    void *b = random_matrix(p.dtype, p.transpose_b ? p.n : p.k, b_columns, p.ldb, &bytes);
    void *start = random_matrix(p.dtype, p.m, p.n, p.ldc, &bytes), *want = malloc(bytes),
         *got = malloc(bytes);
    p.a = a;
    p.b = b;
    p.c = memcpy(want, start, bytes);
    sc_matmul_scalar(&p);
    for (int simd = SC_SIMD_SCALAR; next_simd(&simd);) {
        p.c = memcpy(got, start, bytes);
        sc_matmul(&p);
        if (memcmp(got, want, bytes) != 0)
            fail_msg("%s %s: %d x %d x %d, transposed %d %d, accumulate %d, %d threads",
                     sc_simd_name((sc_simd)simd), sc_dtypes[p.dtype].label, (int)p.m, (int)p.n, (int)p.k,
                     p.transpose_a, p.transpose_b, p.accumulate, p.threads);
    }
    void *owned[] = {a, b, start, want, got};
    for (size_t i = 0; i < SC_COUNT(owned); i++) free(owned[i]);
}

static sc_product variant(int64_t bits, int64_t m, int64_t n, int64_t k) {
    return (sc_product){.dtype = bits & 1 ? SC_F64 : SC_F32,
                        .m = m,
                        .n = n,
                        .k = k,
                        .transpose_a = bits & 2,
                        .transpose_b = bits & 4,
                        .accumulate = bits & 8};
}

static void reference_multiplies(void **state) {
    (void)state;
    const float a[] = {1, 2, 3, 4, 5, 6}, b[] = {7, 8, 9, 10, 11, 12};
    float c[4] = {NAN, NAN, NAN, NAN};
    sc_matmul_scalar(&(sc_product){SC_F32, 2, 2, 3, a, b, c, .lda = 3, .ldb = 2, .ldc = 2});
    assert_true(c[0] == 58 && c[1] == 64 && c[2] == 139 && c[3] == 154);
    sc_matmul_scalar(&(sc_product){SC_F32, 2, 2, 3, a, b, c, 2, 3, 2, .transpose_a = true,
                                   .transpose_b = true, .accumulate = true});
    assert_true(c[0] == 58 + 76 && c[1] == 64 + 103 && c[2] == 139 + 100 && c[3] == 154 + 136);
}

static void small_shapes_have_the_reference_bits(void **state) {
    (void)state;
    for (int64_t i = 0; i < 800; i++)
        check_bits(variant(i, random_below(15), random_below(80), random_below(20)), random_below(3));
}

static void shapes_past_each_block_have_the_reference_bits(void **state) {
    (void)state;
    for (int64_t i = 0; i < 16; i++) {
        check_bits(variant(i, 7, 290, 261), i % 3);
        check_bits(variant(i, 101, 64, 24), 0);
        check_bits(variant(i, 50, 9, 530), 1);
    }
}

static void threads_do_not_change_the_bits(void **state) {
    (void)state;
    sc_product products[] = {variant(4, 33, 4000, 64), variant(10, 3001, 45, 64), variant(9, 263, 255, 254)};
    for (size_t i = 0; i < SC_COUNT(products); i++) {
        products[i].threads = 4;
        check_bits(products[i], 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(reference_multiplies),
                                       cmocka_unit_test(small_shapes_have_the_reference_bits),
                                       cmocka_unit_test(shapes_past_each_block_have_the_reference_bits),
                                       cmocka_unit_test(threads_do_not_change_the_bits)};
    print_simds();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
