#include "tensor/matmul.h"

#include <math.h>
#include <stdlib.h>

#include "base/threads.h"
#include "tensor/kernels.h"

enum {
    DEPTH = 256,            /* of k at a time: a tile's rows of A stay in the first-level cache */
    BLOCK_ROW_BYTES = 1024, /* of B at a time: DEPTH such rows stay in the second */
    STRIP_ROWS = 48,        /* of a transposed A, copied at a time */
    WIDEST_TILE_BYTES = 256,
    CACHE_LINE = 64,
    THREAD_FMAS = 4 << 20, /* less work than this does not pay for starting a thread */
};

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

/* One thread's product, with every stride in bytes. */
typedef struct {
    const sc_product *p;
    const sc_matmul_kernels *kernels;
    int64_t size, vector_bytes, panel_bytes;
    int64_t a_row, a_step, b_column, b_step, c_row;
    char *panels, *strip;
} work;

/* The part of the product that one block of B feeds. */
typedef struct {
    int64_t column, columns, step, steps;
    int64_t first_packed; /* columns before this one are read from B itself */
    /* With few rows of A, reading B is the slow part, so each tile fetches a share of the next block. */
    const char *upcoming;
    int64_t upcoming_share;
} block;

static void copy_element(char *to, const char *from, int64_t size) {
    if (size == sizeof(float))
        memcpy(to, from, sizeof(float));
    else
        memcpy(to, from, sizeof(double));
}

static void pack_transposed(const work *w, const char *b, int64_t columns, int64_t steps, char *panel) {
    int64_t square = w->kernels->square;
    int64_t whole_columns = columns & -square, whole_steps = steps & -square;
    for (int64_t j = 0; j < whole_columns; j += square)
        w->kernels->transpose(b + j * w->b_column, w->b_column, panel + j * w->size, w->panel_bytes,
                              whole_steps);
    for (int64_t j = whole_steps == steps ? whole_columns : 0; j < columns; j++)
        for (int64_t s = j < whole_columns ? whole_steps : 0; s < steps; s++)
            copy_element(panel + s * w->panel_bytes + j * w->size, b + j * w->b_column + s * w->size,
                         w->size);
}

static void copy_lines(char *to, const char *from, int64_t bytes) {
    int64_t at = 0;
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) memcpy(to + at, from + at, CACHE_LINE);
    if (at < bytes) memcpy(to + at, from + at, (size_t)(bytes - at));
}

/* Copies B's block into panels, each one tile wide, so that a tile reads adjacent memory. */
static void pack_block(const work *w, const block *part) {
    const char *b = (const char *)w->p->b + part->column * w->b_column + part->step * w->b_step;
    int64_t width = w->panel_bytes / w->size, panel_size = part->steps * w->panel_bytes;
    if (part->columns % width) memset(w->panels + part->columns / width * panel_size, 0, (size_t)panel_size);
    if (w->p->transpose_b) {
        for (int64_t j = 0; j < part->columns; j += width)
            pack_transposed(w, b + j * w->b_column, SC_MIN(width, part->columns - j), part->steps,
                            w->panels + j * w->size * part->steps);
        return;
    }
    for (int64_t s = 0; s < part->steps; s++)
        for (int64_t j = part->first_packed; j < part->columns; j += width)
            copy_lines(w->panels + j * w->size * part->steps + s * w->panel_bytes,
                       b + s * w->b_step + j * w->size, SC_MIN(width, part->columns - j) * w->size);
}

/* A tile that ends inside a vector goes through a copy, so that nothing past C's rows is touched. */
static void multiply_ragged(const work *w, sc_tile tile, int64_t bytes) {
    _Alignas(CACHE_LINE) char copy[SC_TILE_ROWS][WIDEST_TILE_BYTES] = {{0}};
    char *c = tile.c;
    for (int i = 0; i < tile.rows && tile.accumulate; i++) memcpy(copy[i], c + i * w->c_row, (size_t)bytes);
    tile.c = (char *)copy;
    tile.c_row = WIDEST_TILE_BYTES;
    tile.vectors = (int)((bytes + w->vector_bytes - 1) / w->vector_bytes);
    w->kernels->multiply(&tile);
    for (int i = 0; i < tile.rows; i++) memcpy(c + i * w->c_row, copy[i], (size_t)bytes);
}

static void prefetch_lines(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + at, 0, 2);
}

static void multiply_across(const work *w, block *part, sc_tile *tile) {
    const char *b = (const char *)w->p->b + part->column * w->b_column + part->step * w->b_step;
    int64_t row_bytes = part->columns * w->size;
    char *c = tile->c;
    tile->vectors = (int)(w->panel_bytes / w->vector_bytes);
    for (int64_t at = 0; at < row_bytes; at += w->panel_bytes) {
        bool packed = at >= part->first_packed * w->size;
        int64_t bytes = row_bytes - at;
        tile->b = packed ? w->panels + at * part->steps : b + at;
        tile->b_step = packed ? w->panel_bytes : w->b_step;
        tile->c = c + at;
        prefetch_lines(part->upcoming, part->upcoming_share);
        part->upcoming += part->upcoming_share;
        if (bytes < w->panel_bytes) tile->vectors = (int)(bytes / w->vector_bytes);
        if (bytes < w->panel_bytes && bytes % w->vector_bytes)
            multiply_ragged(w, *tile, bytes);
        else
            w->kernels->multiply(tile);
    }
}

static void multiply_strip(const work *w, block *part, int64_t first_row, int64_t rows) {
    const char *a = (const char *)w->p->a + first_row * w->a_row + part->step * w->a_step;
    sc_tile tile = {.a_row = w->a_row,
                    .a_step = w->a_step,
                    .c_row = w->c_row,
                    .k = part->steps,
                    .accumulate = w->p->accumulate || part->step > 0};
    if (w->p->transpose_a) {
        tile.a_step = STRIP_ROWS * w->size;
        for (int64_t s = 0; s < part->steps; s++) {
            copy_lines(w->strip + s * tile.a_step, a + s * w->a_step, rows * w->size);
            prefetch_lines(a + s * w->a_step + tile.a_step, tile.a_step); /* the next strip */
        }
        a = w->strip;
    }
    /* Tiles of equal height: a last one of one or two rows would wait on each FMA. */
    for (int64_t i = 0, tiles = (rows + SC_TILE_ROWS - 1) / SC_TILE_ROWS; i < rows; i += tile.rows, tiles--) {
        tile.rows = (int)((rows - i + tiles - 1) / tiles);
        tile.a = a + i * w->a_row;
        tile.c = (char *)w->p->c + (first_row + i) * w->c_row + part->column * w->size;
        multiply_across(w, part, &tile);
    }
}

static void multiply_blocks(const work *w) {
    const sc_product *p = w->p;
    int64_t block_columns = BLOCK_ROW_BYTES / w->size, width = w->panel_bytes / w->size;
    bool read_in_place = !p->transpose_b && (p->m <= SC_TILE_ROWS || w->b_step <= WIDEST_TILE_BYTES);
    for (int64_t column = 0; column < p->n; column += block_columns) {
        for (int64_t step = 0; step < p->k; step += DEPTH) {
            block part = {column, SC_MIN(block_columns, p->n - column), step, SC_MIN(DEPTH, p->k - step)};
            if (read_in_place) part.first_packed = part.columns / width * width;
            part.upcoming = (const char *)p->b + (column + part.columns) * w->b_column;
            if (p->transpose_b && p->ldb == part.steps && p->m <= STRIP_ROWS && column + part.columns < p->n)
                part.upcoming_share =
                    w->panel_bytes * part.steps / ((p->m + SC_TILE_ROWS - 1) / SC_TILE_ROWS);
            pack_block(w, &part);
            for (int64_t row = 0; row < p->m; row += STRIP_ROWS)
                multiply_strip(w, &part, row, SC_MIN(STRIP_ROWS, p->m - row));
        }
    }
}

static void multiply_here(const sc_product *p) {
    const sc_kernels *kernels = sc_active_kernels();
    int64_t size = (int64_t)sc_dtypes[p->dtype].size, depth = SC_MIN(p->k, DEPTH);
    int64_t panels_size = depth * BLOCK_ROW_BYTES, strip_size = depth * STRIP_ROWS * size;
    char *scratch = kernels && p->k > 0 ? malloc((size_t)(panels_size + strip_size + CACHE_LINE)) : NULL;
    if (!scratch) {
        sc_matmul_scalar(p);
        return;
    }
    work w = {.p = p,
              .kernels = p->dtype == SC_F64 ? &kernels->f64 : &kernels->f32,
              .size = size,
              .vector_bytes = kernels->vector_bytes,
              .panel_bytes = (int64_t)kernels->vector_bytes * kernels->tile_vectors,
              .a_row = (p->transpose_a ? 1 : p->lda) * size,
              .a_step = (p->transpose_a ? p->lda : 1) * size,
              .b_column = (p->transpose_b ? p->ldb : 1) * size,
              .b_step = (p->transpose_b ? 1 : p->ldb) * size,
              .c_row = p->ldc * size,
              .panels = scratch + (-(uintptr_t)scratch & (CACHE_LINE - 1))};
    w.strip = w.panels + panels_size;
    multiply_blocks(&w);
    free(scratch);
}

/* C is cut into a grid, one cell a thread. k is never cut, as that would change the order of the sums. */
typedef struct {
    const sc_product *whole;
    int64_t rows, columns, across;
} grid;

static int64_t share(int64_t total, int64_t parts, int64_t unit) {
    return ((total + parts - 1) / parts + unit - 1) / unit * unit;
}

/* The squarest cells: a thread reads rows + columns values for each step of k. */
static grid cut(const sc_product *p, int64_t threads) {
    grid best = {p, p->m, p->n, 1};
    for (int64_t across = 1; across <= threads; across++) {
        int64_t rows = share(p->m, threads / across, 1), columns = share(p->n, across, CACHE_LINE);
        columns = SC_MIN(columns, p->n);
        if ((rows + 16) * (columns + 16) < (best.rows + 16) * (best.columns + 16))
            best = (grid){p, rows, columns, (p->n + columns - 1) / columns};
    }
    return best;
}

static sc_status multiply_cell(void *context, size_t index, sc_error *err) {
    (void)err;
    const grid *cells = context;
    sc_product p = *cells->whole;
    int64_t size = (int64_t)sc_dtypes[p.dtype].size;
    int64_t row = (int64_t)index / cells->across * cells->rows,
            column = (int64_t)index % cells->across * cells->columns;
    p.m = SC_MIN(cells->rows, p.m - row);
    p.n = SC_MIN(cells->columns, p.n - column);
    p.a = (const char *)p.a + row * (p.transpose_a ? 1 : p.lda) * size;
    p.b = (const char *)p.b + column * (p.transpose_b ? p.ldb : 1) * size;
    p.c = (char *)p.c + (row * p.ldc + column) * size;
    multiply_here(&p);
    return SC_OK;
}

void sc_matmul(const sc_product *p) {
    if (p->m <= 0 || p->n <= 0) return;
    int64_t threads = SC_MIN(p->threads, p->m * p->n * p->k / THREAD_FMAS);
    if (threads <= 1) {
        multiply_here(p);
        return;
    }
    grid cells = cut(p, threads);
    int64_t count = (p->m + cells.rows - 1) / cells.rows * cells.across;
    sc_parallel_for((size_t)count, (int)threads, multiply_cell, &cells, NULL);
}
