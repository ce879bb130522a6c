/* What diff.c and matmul.c ask of an instruction set. Each simd_*.c defines a few vector operations, and
 * builds its table from the shared loops in diff_simd.h and matmul_simd.h. */
#ifndef SC_TENSOR_KERNELS_H
#define SC_TENSOR_KERNELS_H

#include "tensor/diff.h"

/* Inlining gives each type and tile size its own loop. Instrumenting all of those takes a minute. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SC_SPECIALISED inline
#else
#define SC_SPECIALISED inline __attribute__((always_inline))
#endif

/* A block is small enough to stay in the first-level cache, and to be summed in float lanes. */
enum { SC_BLOCK_VALUES = 2048, SC_BLOCK_ROWS = 64 };

/* Rows of adjacent values, in a floating type. */
typedef struct {
    const char *data;
    int64_t row_bytes;
    sc_dtype dtype;
    double scale;
} sc_block;

/* Sets the three sums and the worst row. False if they cannot be trusted: try the next slower kernel. */
typedef bool (*sc_diff_kernel)(const sc_block *ref, const sc_block *test, int rows, int columns,
                               sc_diff *out);

enum { SC_TILE_ROWS = 6 };

/* Up to SC_TILE_ROWS rows and `tile_vectors` whole vectors of a product. Strides count bytes. */
typedef struct {
    const char *a, *b;
    char *c;
    int64_t a_row, a_step, b_step, c_row;
    int64_t k;
    int rows, vectors;
    bool accumulate;
} sc_tile;

typedef struct {
    void (*multiply)(const sc_tile *tile);
    /* Transposes `square` rows of `count` values, a multiple of `square`. Strides count bytes. */
    void (*transpose)(const char *from, int64_t from_row, char *to, int64_t to_row, int64_t count);
    int square;
} sc_matmul_kernels;

typedef struct {
    sc_diff_kernel diff_in_floats;  /* any two of fp32, bf16 and fp16 */
    sc_diff_kernel diff_in_doubles; /* both of one type */
    int vector_bytes, tile_vectors;
    sc_matmul_kernels f32, f64;
} sc_kernels;

/* Of the functions and sizes that each simd_*.c defines under these names. */
#define SC_KERNEL_TABLE                                                                                      \
    {                                                                                                        \
        diff_in_floats, diff_in_doubles, VECTOR_BYTES, TILE_VECTORS,                                         \
            {multiply_f32, transpose_f32, SQUARE_F32}, {                                                     \
            multiply_f64, transpose_f64, SQUARE_F64                                                          \
        }                                                                                                    \
    }
extern const sc_kernels sc_avx2_kernels, sc_avx512_kernels, sc_neon_kernels;

/* NULL where only the scalar references run. */
const sc_kernels *sc_active_kernels(void);

#endif
