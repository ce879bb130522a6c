/* A rectangle is cut into tasks for the threads, and a task into blocks for the kernels. The cuts depend
 * only on the shape and strides, and parts are added in order, so threads cannot change the result. */
#include "tensor/diff.h"

#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/threads.h"
#include "tensor/kernels.h"

enum {
    TINY_VALUES = 4, /* up to here, plain code is faster than setting up a kernel */
    TASK_VALUES = 1 << 19,
    TASKS_PER_WAVE = 512,     /* whose results are held at once */
    RELEASE_BYTES = 64 << 10, /* the system maps this much around a page anyway */
};

typedef struct {
    int64_t row, column, rows, columns;
} rectangle;

static void note_non_finite(sc_diff *sums, double ref, double test) {
    sums->ref_non_finite += !isfinite(ref);
    sums->test_non_finite += !isfinite(test);
    sums->non_finite_mismatch += ref != test && !(isnan(ref) && isnan(test));
}

sc_diff sc_measure_scalar(const sc_operand *ref, const sc_operand *test, int64_t rows, int64_t columns) {
    sc_diff sums = {.count = rows * columns};
    for (int64_t i = 0; i < rows; i++) {
        double row_diff2 = 0;
        for (int64_t j = 0; j < columns; j++) {
            double r =
                ref->scale * sc_load(ref->data, ref->dtype, i * ref->row_stride + j * ref->column_stride);
            double t = test->scale *
                       sc_load(test->data, test->dtype, i * test->row_stride + j * test->column_stride);
            if (!isfinite(r) || !isfinite(t)) {
                note_non_finite(&sums, r, t);
                continue;
            }
            row_diff2 += (t - r) * (t - r);
            sums.ref2 += r * r;
            sums.diff_ref += (t - r) * r;
        }
        sums.diff2 += row_diff2;
        if (row_diff2 <= sums.worst_row_diff2) continue;
        sums.worst_row_diff2 = row_diff2;
        sums.worst_row = i;
    }
    return sums;
}

void sc_diff_add(sc_diff *total, const sc_diff *part) {
    total->diff2 += part->diff2;
    total->ref2 += part->ref2;
    total->diff_ref += part->diff_ref;
    total->count += part->count;
    total->ref_non_finite += part->ref_non_finite;
    total->test_non_finite += part->test_non_finite;
    total->non_finite_mismatch += part->non_finite_mismatch;
    if (part->worst_row_diff2 <= total->worst_row_diff2) return;
    total->worst_row_diff2 = part->worst_row_diff2;
    total->worst_row = part->worst_row;
}

/* Adds parts that come in reading order: each is some whole rows, or the next piece of one row. */
typedef struct {
    sc_diff total;
    double open_row_diff2;
} running_sum;

static void add_part(running_sum *sum, sc_diff *part, const rectangle *place) {
    if (place->column > 0) part->worst_row_diff2 += sum->open_row_diff2;
    sum->open_row_diff2 = part->worst_row_diff2;
    part->worst_row += place->row;
    sc_diff_add(&sum->total, part);
}

static int64_t element_size(const sc_operand *operand) { return (int64_t)sc_dtypes[operand->dtype].size; }

static sc_operand corner(const sc_operand *whole, const rectangle *place) {
    sc_operand part = *whole;
    int64_t first = place->row * whole->row_stride + place->column * whole->column_stride;
    part.data = (const char *)whole->data + first * element_size(whole);
    return part;
}

static sc_block block_of(const sc_operand *operand) {
    return (sc_block){operand->data, operand->row_stride * element_size(operand), operand->dtype,
                      operand->scale};
}

static sc_block gather(const sc_operand *operand, int rows, int columns, double *values) {
    int64_t step = operand->column_stride * element_size(operand);
    for (int64_t i = 0; i < rows; i++) {
        const char *at = (const char *)operand->data + i * operand->row_stride * element_size(operand);
        double *to = values + i * columns;
        float single = 0;
        uint16_t half = 0;
        for (int64_t j = 0; j < columns; j++) {
            if (operand->dtype == SC_F32)
                to[j] = *(float *)memcpy(&single, at + j * step, sizeof single);
            else if (operand->dtype == SC_BF16)
                to[j] = sc_bf16_to_f32(*(uint16_t *)memcpy(&half, at + j * step, sizeof half));
            else
                to[j] = sc_load(at + j * step, operand->dtype, 0);
        }
    }
    return (sc_block){(const char *)values, columns * (int64_t)sizeof *values, SC_F64, operand->scale};
}

__attribute__((noinline)) static bool measure_gathered(const sc_kernels *kernels, const sc_operand *ref,
                                                       const sc_operand *test, int rows, int columns,
                                                       sc_diff *out) {
    double ref_values[SC_BLOCK_VALUES], test_values[SC_BLOCK_VALUES];
    sc_block r = gather(ref, rows, columns, ref_values), t = gather(test, rows, columns, test_values);
    return kernels->diff_in_doubles(&r, &t, rows, columns, out);
}

/* Float lanes if they can be trusted, else doubles, else the reference, which counts non-finite values.
 * What floats failed on once they are likely to fail on again, so *try_floats remembers. */
static sc_diff measure_block(const sc_operand *ref, const sc_operand *test, int rows, int columns,
                             bool *try_floats) {
    const sc_kernels *kernels = sc_active_kernels();
    if (!kernels || rows * columns <= TINY_VALUES) return sc_measure_scalar(ref, test, rows, columns);
    bool adjacent = columns == 1 || (ref->column_stride == 1 && test->column_stride == 1);
    bool direct = adjacent && sc_is_float(ref->dtype) && sc_is_float(test->dtype);
    sc_block r = block_of(ref), t = block_of(test);
    sc_diff sums;
    *try_floats = *try_floats && direct && ref->dtype != SC_F64 && test->dtype != SC_F64 &&
                  kernels->diff_in_floats(&r, &t, rows, columns, &sums);
    bool trusted = *try_floats;
    if (!trusted && direct && ref->dtype == test->dtype)
        trusted = kernels->diff_in_doubles(&r, &t, rows, columns, &sums);
    else if (!trusted)
        trusted = measure_gathered(kernels, ref, test, rows, columns, &sums);
    if (!trusted) return sc_measure_scalar(ref, test, rows, columns);
    sums.count = (int64_t)rows * columns;
    return sums;
}

static sc_diff measure_blocks(const sc_operand *ref, const sc_operand *test, int64_t rows, int64_t columns) {
    int64_t height = SC_MAX(SC_MIN(SC_BLOCK_VALUES / columns, SC_BLOCK_ROWS), 1);
    running_sum sum = {0};
    bool try_floats = true;
    for (int64_t i = 0; i < rows; i += height) {
        for (int64_t j = 0; j < columns; j += SC_BLOCK_VALUES) {
            rectangle place = {i, j, SC_MIN(height, rows - i), SC_MIN(SC_BLOCK_VALUES, columns - j)};
            sc_operand r = corner(ref, &place), t = corner(test, &place);
            sc_diff part = measure_block(&r, &t, (int)place.rows, (int)place.columns, &try_floats);
            add_part(&sum, &part, &place);
        }
    }
    return sum.total;
}

static void release(const sc_operand *operand, int64_t rows, int64_t columns) {
    if (!operand->mapped) return;
    int64_t down = (rows - 1) * operand->row_stride, across = (columns - 1) * operand->column_stride;
    int64_t lowest = SC_MIN(down, 0) + SC_MIN(across, 0), size = element_size(operand);
    int64_t bytes = (llabs(down) + llabs(across) + 1) * size;
    if (bytes >= RELEASE_BYTES) sc_file_release((const char *)operand->data + lowest * size, (size_t)bytes);
}

typedef struct {
    const sc_operand *ref, *test;
    int64_t rows, columns;
    int64_t task_rows, tasks_across, first_task;
    sc_diff *parts;
} task_plan;

static rectangle task_place(const task_plan *plan, int64_t task) {
    int64_t row = task / plan->tasks_across * plan->task_rows,
            column = task % plan->tasks_across * TASK_VALUES;
    return (rectangle){row, column, SC_MIN(plan->task_rows, plan->rows - row),
                       SC_MIN(TASK_VALUES, plan->columns - column)};
}

/* The rows of a transposed operand share their pages, so the next task would only map them again. */
static bool is_transposed(const sc_operand *operand) {
    return llabs(operand->column_stride) > SC_MAX(llabs(operand->row_stride), 1);
}

static sc_status measure_task(void *context, size_t index, sc_error *err) {
    (void)err;
    const task_plan *plan = context;
    rectangle place = task_place(plan, plan->first_task + (int64_t)index);
    sc_operand r = corner(plan->ref, &place), t = corner(plan->test, &place);
    plan->parts[index] = measure_blocks(&r, &t, place.rows, place.columns);
    if (!is_transposed(&r)) release(&r, place.rows, place.columns);
    if (!is_transposed(&t)) release(&t, place.rows, place.columns);
    return SC_OK;
}

__attribute__((noinline)) static sc_diff measure_tasks(task_plan plan) {
    sc_diff parts[TASKS_PER_WAVE];
    plan.parts = parts;
    plan.tasks_across = (plan.columns + TASK_VALUES - 1) / TASK_VALUES;
    int64_t tasks = (plan.rows + plan.task_rows - 1) / plan.task_rows * plan.tasks_across;
    running_sum sum = {0};
    for (; plan.first_task < tasks; plan.first_task += TASKS_PER_WAVE) {
        int64_t count = SC_MIN(tasks - plan.first_task, TASKS_PER_WAVE);
        sc_parallel_for((size_t)count, plan.rows * plan.columns > TASK_VALUES ? 0 : 1, measure_task, &plan,
                        NULL);
        for (int64_t i = 0; i < count; i++) {
            rectangle place = task_place(&plan, plan.first_task + i);
            add_part(&sum, &parts[i], &place);
        }
        /* Also the pages that one task's faults mapped again after its neighbour had released them. */
        release(plan.ref, plan.rows, plan.columns);
        release(plan.test, plan.rows, plan.columns);
    }
    return sum.total;
}

sc_diff sc_measure(const sc_operand *ref, const sc_operand *test, int64_t rows, int64_t columns) {
    if (rows <= 0 || columns <= 0) return (sc_diff){0};
    /* A narrow slice of wide rows maps the pages of whole rows. */
    int64_t stride = rows > 1 ? SC_MAX(llabs(ref->row_stride), llabs(test->row_stride)) : 0;
    int64_t row_span = SC_MAX(columns, stride / 4);
    if (rows * row_span > TASK_VALUES)
        return measure_tasks(
            (task_plan){ref, test, rows, columns, .task_rows = SC_MAX(TASK_VALUES / row_span, 1)});
    bool try_floats = true, one_block = rows <= SC_BLOCK_ROWS && rows * columns <= SC_BLOCK_VALUES;
    sc_diff sums = one_block ? measure_block(ref, test, (int)rows, (int)columns, &try_floats)
                             : measure_blocks(ref, test, rows, columns);
    release(ref, rows, columns);
    release(test, rows, columns);
    return sums;
}

double sc_diff_error(const sc_diff *diff) {
    if (diff->non_finite_mismatch || isinf(diff->diff2)) return INFINITY;
    return diff->diff2 == 0 ? 0 : sqrt(diff->diff2) / sqrt(diff->ref2);
}

double sc_diff_scale(const sc_diff *diff) { return diff->ref2 > 0 ? 1 + diff->diff_ref / diff->ref2 : 1; }

double sc_diff_test2(const sc_diff *diff) { return fmax(diff->ref2 + 2 * diff->diff_ref + diff->diff2, 0); }
