/* Matrix products whose bits depend on nothing but the values. */
#ifndef SC_TENSOR_MATMUL_H
#define SC_TENSOR_MATMUL_H

#include "tensor/dtype.h"

/* C (m x n) = A (m x k) times B (k x n). Matrices are row-major; `ld*` is the count of elements from one
 * stored row to the next. A transposed A is stored as k x m, and a transposed B as n x k. */
typedef struct {
    sc_dtype dtype; /* of all three: SC_F32 or SC_F64 */
    int64_t m, n, k;
    const void *a, *b;
    void *c; /* overlaps neither */
    int64_t lda, ldb, ldc;
    bool transpose_a, transpose_b;
    bool accumulate;
    int threads; /* at most this many; 0 and 1 both stay on the caller's thread */
} sc_product;

/* Each element is this chain, whatever the shape, the threads and the instruction set:
 *
 *     sum = accumulate ? C[i][j] : 0;  for p in 0 .. k - 1: sum = fma(A[i][p], B[p][j], sum)
 *
 * So a product cut along k and accumulated piece by piece, in order, has the bits of the whole. */
void sc_matmul(const sc_product *product);

/* The chain as written above: the reference for the fast kernels. */
void sc_matmul_scalar(const sc_product *product);

#endif
