/* The comparison kernel: everything that judging needs of two tensors, in one pass. */
#ifndef SC_TENSOR_DIFF_H
#define SC_TENSOR_DIFF_H

#include "tensor/dtype.h"

/* A rectangle of values, each read times `scale`. Strides count elements. */
typedef struct {
    const void *data;
    sc_dtype dtype;
    int64_t row_stride, column_stride;
    double scale;
    bool mapped; /* from sc_file_map(): pages are released once read, which bounds memory */
} sc_operand;

/* Sums over the pairs in which both values are finite, with d = test - ref. */
typedef struct {
    double diff2, ref2, diff_ref; /* of d * d, ref * ref and d * ref */
    double worst_row_diff2;       /* the largest sum of d * d in one row */
    int64_t worst_row;
    int64_t count;
    int64_t ref_non_finite, test_non_finite;
    int64_t
        non_finite_mismatch; /* pairs with a non-finite value that are not the same infinity, or both NaN */
} sc_diff;

/* Any two types. Large inputs use all cores; the result does not depend on how many there are.
 * Each sum is good to 1e-5 of its size, so what is left once a large factor is taken out cannot be had by
 * subtracting sums: measure again with that factor in `scale`. */
sc_diff sc_measure(const sc_operand *ref, const sc_operand *test, int64_t rows, int64_t columns);
/* One value at a time, in doubles: the reference for the fast kernels. */
sc_diff sc_measure_scalar(const sc_operand *ref, const sc_operand *test, int64_t rows, int64_t columns);
void sc_diff_add(sc_diff *total, const sc_diff *part);

double
sc_diff_error(const sc_diff *diff); /* |test - ref| / |ref|; infinite if only ref is zero, or on a mismatch */
double sc_diff_scale(const sc_diff *diff); /* <test, ref> / <ref, ref>; 1 if ref is zero */
double sc_diff_test2(const sc_diff *diff); /* the sum of test * test */

#endif
