#include "tensor/matmul.h"

#include <math.h>

void sc_matmul_scalar(const sc_product *p) {
    int64_t a_row = p->transpose_a ? 1 : p->lda, a_step = p->transpose_a ? p->lda : 1;
    int64_t b_column = p->transpose_b ? p->ldb : 1, b_step = p->transpose_b ? 1 : p->ldb;
    for (int64_t i = 0; i < p->m; i++) {
        for (int64_t j = 0; j < p->n; j++) {
            int64_t a = i * a_row, b = j * b_column, c = i * p->ldc + j;
            if (p->dtype == SC_F64) {
                double sum = p->accumulate ? ((double *)p->c)[c] : 0;
                for (int64_t s = 0; s < p->k; s++, a += a_step, b += b_step)
                    sum = fma(((const double *)p->a)[a], ((const double *)p->b)[b], sum);
                ((double *)p->c)[c] = sum;
            } else {
                float sum = p->accumulate ? ((float *)p->c)[c] : 0;
                for (int64_t s = 0; s < p->k; s++, a += a_step, b += b_step)
                    sum = fmaf(((const float *)p->a)[a], ((const float *)p->b)[b], sum);
                ((float *)p->c)[c] = sum;
            }
        }
    }
}

void sc_matmul(const sc_product *product) { sc_matmul_scalar(product); }
