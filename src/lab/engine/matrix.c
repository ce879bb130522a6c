#include "lab/engine/matrix.h"

#include "base/threads.h"
#include "tensor/matmul.h"

/* For fewer values than WORTH_A_THREAD, waking a thread costs more than it saves. */
enum { WORTH_A_THREAD = 1 << 15, RANGES_PER_THREAD = 4, SQUARE_PIECES = 16 };

typedef struct {
    sc_range_work work;
    void *context;
    int64_t count, ranges;
} spread_job;

static sc_status run_range(void *context, size_t index, sc_error *err) {
    (void)err;
    const spread_job *job = context;
    int64_t range = (int64_t)index;
    job->work(job->context, job->count * range / job->ranges, job->count * (range + 1) / job->ranges);
    return SC_OK;
}

void sc_spread(int threads, int64_t count, int64_t cost, sc_range_work work, void *context) {
    threads = (int)SC_MIN(threads, count * cost / WORTH_A_THREAD);
    if (threads < 2 || count < 2) {
        work(context, 0, count);
        return;
    }
    spread_job job = {work, context, count, SC_MIN(count, (int64_t)threads * RANGES_PER_THREAD)};
    (void)sc_parallel_for((size_t)job.ranges, threads, run_range, &job, NULL); /* no range can fail */
}

void sc_mat_clear(sc_mat m) {
    for (int64_t row = 0; row < m.rows; row++) memset(sc_mat_at(m, row, 0), 0, sc_mat_bytes(m, m.columns));
}

void sc_mat_copy(sc_mat to, sc_mat from) {
    if (to.data == from.data) return;
    for (int64_t row = 0; row < to.rows; row++)
        memcpy(sc_mat_at(to, row, 0), sc_mat_at(from, row, 0), sc_mat_bytes(to, to.columns));
}

void sc_mat_round(sc_mat m, sc_dtype dtype) {
    if (dtype != SC_BF16 && dtype != SC_F16) return;
    const sc_engine_kernels *kernels = sc_engine_kernels_for(m.storage);
    for (int64_t row = 0; row < m.rows; row++) kernels->round(sc_mat_at(m, row, 0), m.columns, dtype);
}

void sc_mat_scale(sc_mat m, double factor) {
    const sc_engine_kernels *kernels = sc_engine_kernels_for(m.storage);
    for (int64_t row = 0; row < m.rows; row++) kernels->affine(sc_mat_at(m, row, 0), m.columns, factor, -0.0);
}

typedef struct {
    sc_mat sum, term;
    sc_dtype dtype;
} add_job;

static void add_rows(void *context, int64_t begin, int64_t end) {
    const add_job *job = context;
    const sc_engine_kernels *kernels = sc_engine_kernels_for(job->sum.storage);
    for (int64_t row = begin; row < end; row++) {
        void *sum = sc_mat_at(job->sum, row, 0);
        kernels->add(sum, sc_mat_at(job->term, job->term.rows == 1 ? 0 : row, 0), job->sum.columns);
        kernels->round(sum, job->sum.columns, job->dtype);
    }
}

void sc_mat_add(int threads, sc_mat sum, sc_mat term, sc_dtype dtype) {
    sc_spread(threads, sum.rows, sum.columns, add_rows, &(add_job){sum, term, dtype});
}

typedef struct {
    sc_mat values;
    double sums[SQUARE_PIECES];
} squares_job;

static void square_pieces(void *context, int64_t begin, int64_t end) {
    squares_job *job = context;
    const sc_engine_kernels *kernels = sc_engine_kernels_for(job->values.storage);
    for (int64_t index = begin; index < end; index++) {
        sc_mat piece =
            (job->values.rows == 1 ? sc_column_block : sc_row_block)(job->values, index, SQUARE_PIECES);
        for (int64_t row = 0; row < piece.rows; row++)
            job->sums[index] +=
                kernels->dot(sc_mat_at(piece, row, 0), sc_mat_at(piece, row, 0), piece.columns);
    }
}

double sc_mat_squares(int threads, sc_mat m) {
    squares_job job = {.values = m};
    sc_spread(threads, SQUARE_PIECES, sc_mat_count(m) / SQUARE_PIECES, square_pieces, &job);
    double total = 0;
    for (int piece = 0; piece < SQUARE_PIECES; piece++) total += job.sums[piece];
    return total;
}

void sc_mat_multiply(int threads, sc_mat product, sc_mat left, sc_mat right, unsigned how) {
    sc_matmul(&(sc_product){.dtype = product.storage,
                            .m = product.rows,
                            .n = product.columns,
                            .k = how & SC_TRANSPOSE_LEFT ? left.rows : left.columns,
                            .a = left.data,
                            .b = right.data,
                            .c = product.data,
                            .lda = left.stride,
                            .ldb = right.stride,
                            .ldc = product.stride,
                            .transpose_a = how & SC_TRANSPOSE_LEFT,
                            .transpose_b = how & SC_TRANSPOSE_RIGHT,
                            .accumulate = how & SC_ACCUMULATE,
                            .threads = threads});
}

static sc_mat stacked(sc_mat total, sc_mat spare, int64_t level) {
    if (level == 0) return total;
    return sc_mat_rows(sc_mat_shaped(spare, level * total.rows, total.columns), (level - 1) * total.rows,
                       total.rows);
}

/* A stack of subtotals: each trailing one in a term's index completes a pair. */
void sc_tree_sum(int threads, sc_mat total, int64_t count, sc_term term, void *context, sc_mat spare) {
    int64_t level = 0;
    for (int64_t index = 0; index < count; index++, level++) {
        term(context, index, stacked(total, spare, level));
        for (int64_t pairs = index; pairs & 1; pairs >>= 1, level--)
            sc_mat_add(threads, stacked(total, spare, level - 1), stacked(total, spare, level),
                       total.storage);
    }
}
