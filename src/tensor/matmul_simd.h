/* One tile of a product, held in registers. A simd_*.c includes this after its vector operations.
 * `dtype`, `rows` and `vectors` are constants wherever they are inlined; fp64 travels as the bits of
 * `floats`. */
#ifndef SC_TENSOR_MATMUL_SIMD_H
#define SC_TENSOR_MATMUL_SIMD_H

#define UNROLLED _Pragma("GCC unroll 8")

INLINE floats splat_element(sc_dtype dtype, const char *at) {
    return dtype == SC_F64 ? (floats)splat_double(*(const double *)at) : splat_float(*(const float *)at);
}

INLINE floats fma_elements(sc_dtype dtype, floats a, floats b, floats c) {
    return dtype == SC_F64 ? (floats)fma_doubles((doubles)a, (doubles)b, (doubles)c) : fma_floats(a, b, c);
}

INLINE void multiply_tile(const sc_tile *tile, sc_dtype dtype, int64_t rows, int64_t vectors) {
    const char *a = tile->a, *b = tile->b;
    char *c = tile->c;
    int64_t a_row = tile->a_row, a_step = tile->a_step, b_step = tile->b_step, c_row = tile->c_row;
    floats sums[SC_TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++) {
            const char *at = c + i * c_row + j * VECTOR_BYTES;
            sums[i][j] = tile->accumulate ? load_f32(at) : splat_float(0);
            __builtin_prefetch(at + vectors * VECTOR_BYTES, 1); /* the next tile's */
        }
    }
#pragma GCC unroll 2
    for (int64_t left = tile->k; left > 0; left--, a += a_step, b += b_step) {
        floats b_row[TILE_VECTORS];
        UNROLLED for (int64_t j = 0; j < vectors; j++) b_row[j] = load_f32(b + j * VECTOR_BYTES);
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            floats factor = splat_element(dtype, a + i * a_row);
            UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] =
                fma_elements(dtype, factor, b_row[j], sums[i][j]);
        }
    }
    /* Or GCC saves each address that it loaded from on the stack. */
    __asm__("" : "+r"(c)); /* NOLINT(portability-no-assembler): it is empty */
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++)
            store_f32(c + i * c_row + j * VECTOR_BYTES, sums[i][j]);
    }
}

INLINE void multiply_rows(const sc_tile *tile, sc_dtype dtype, int rows) {
    if (tile->vectors == TILE_VECTORS)
        multiply_tile(tile, dtype, rows, TILE_VECTORS);
    else if (TILE_VECTORS > 3 && tile->vectors == 3)
        multiply_tile(tile, dtype, rows, 3);
    else if (TILE_VECTORS > 2 && tile->vectors == 2)
        multiply_tile(tile, dtype, rows, 2);
    else
        multiply_tile(tile, dtype, rows, 1);
}

INLINE void multiply(const sc_tile *tile, sc_dtype dtype) {
    switch (tile->rows) {
    case 1: multiply_rows(tile, dtype, 1); break;
    case 2: multiply_rows(tile, dtype, 2); break;
    case 3: multiply_rows(tile, dtype, 3); break;
    case 4: multiply_rows(tile, dtype, 4); break;
    case 5: multiply_rows(tile, dtype, 5); break;
    default: multiply_rows(tile, dtype, SC_TILE_ROWS);
    }
}

KERNEL void multiply_f32(const sc_tile *tile) { multiply(tile, SC_F32); }
KERNEL void multiply_f64(const sc_tile *tile) { multiply(tile, SC_F64); }

#endif
