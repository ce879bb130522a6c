/* Holds one tensor against another, a slab at a time, so that neither is ever in memory. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/threads.h"
#include "judge/bare/comparison.h"

/* A tensor's limit, in roundoffs of its type. The narrow types are summed in fp32 and rounded a few times;
 * the wide ones are summed in themselves, so the order of a long sum counts. fp8 is only stored. */
static const double roundoffs[] = {[SC_F64] = 8192, [SC_F32] = 256, [SC_BF16] = 8, [SC_F16] = 8};
static const double WIDEST_LIMIT = 0.5; /* where most values underflow in fp8, zeros would pass too */

enum {
    ROW_SLACK = 4,      /* one row may be this much worse than the tensor's limit */
    LONGEST_ROW = 8192, /* a longer one is cut up, or it would dilute a local fault */
    CUT_ROW = 1024,
    MAP_CELLS = 48,
    SLAB = 1 << 19, /* values */
    SLABS_IN_A_TASK = 8,
};

typedef struct {
    sc_pair of;
    int64_t count, columns;
    double unit; /* both sides are read times this */
    double ref_scale;
    sc_diff *parts;
} measurement;

static measurement measurement_of(sc_pair pair) {
    int64_t last = sc_shape_last(&pair.test->shape);
    return (measurement){pair, sc_shape_count(&pair.test->shape), last > LONGEST_ROW ? CUT_ROW : last, 1, 1};
}

/* Not from an arena, which would clear pages that most tensors never need. */
static void *room_for(sc_arena *scratch, const sc_stored *tensor, int64_t count) {
    void *room = malloc((size_t)SC_MIN(count, SLAB) * sc_stored_size(tensor) + 1);
    if (!room) return sc_alloc(scratch, SIZE_MAX, 2); /* which reports that memory ran out */
    sc_arena_defer(scratch, free, room);
    return room;
}

static const void *gather(const sc_pair *pair, int64_t first, int64_t count, void *room) {
    SC_SCRATCH(scratch);
    sc_map map = sc_map_clip(scratch, pair->map, first, count);
    SC_EACH (sc_block, block, &map)
        sc_map_gather(&(sc_map){block, 1, 1}, block->whole, &pair->wholes[block->whole],
                      &(sc_tensor){room, pair->ref->dtype});
    return room;
}

static void read_slab(const measurement *m, int64_t first, int64_t count, void *const rooms[2],
                      sc_operand out[2]) {
    for (int side = 0; side < 2; side++) {
        const sc_stored *tensor = side ? m->of.test : m->of.ref;
        const void *data = !side && m->of.map ? gather(&m->of, first, count, rooms[side])
                                              : sc_stored_read(tensor, first, count, rooms[side]);
        out[side] = (sc_operand){
            data, tensor->dtype, m->columns, 1, m->unit * (side ? 1 : m->ref_scale), data != rooms[side]};
    }
}

/* `first` begins a row. */
static sc_diff measure_run(const measurement *m, int64_t first, int64_t count) {
    SC_SCRATCH(scratch);
    void *const rooms[] = {room_for(scratch, m->of.ref, count), room_for(scratch, m->of.test, count)};
    sc_diff total = {0};
    for (int64_t end = first + count; first < end;) {
        int64_t width = SC_MIN(m->columns, end - first), rows = SC_MIN(SLAB, end - first) / width;
        sc_operand sides[2];
        read_slab(m, first, rows * width, rooms, sides);
        sc_diff part = sc_measure(&sides[0], &sides[1], rows, width);
        part.worst_row += first / m->columns;
        sc_diff_add(&total, &part);
        first += rows * width;
    }
    return total;
}

static int64_t task_values(const measurement *m) { return SLAB / m->columns * m->columns * SLABS_IN_A_TASK; }

static sc_status measure_task(void *context, size_t index, sc_error *err) {
    (void)err;
    const measurement *m = context;
    int64_t first = (int64_t)index * task_values(m);
    m->parts[index] = measure_run(m, first, SC_MIN(task_values(m), m->count - first));
    return SC_OK;
}

static void release(const sc_stored *tensor) {
    SC_EACH (const sc_chunk, chunk, &tensor->chunks) {
        int64_t span = 1;
        for (int axis = 0; axis < tensor->shape.axes; axis++)
            span += (chunk->size[axis] - 1) * chunk->stride[axis];
        sc_file_release(chunk->data, (size_t)span * tensor->size);
    }
}

static sc_diff measure_whole(measurement m, double ref_scale) {
    SC_SCRATCH(scratch);
    size_t tasks = (size_t)((m.count + task_values(&m) - 1) / task_values(&m));
    m.parts = SC_NEW(scratch, sc_diff, tasks);
    m.ref_scale = ref_scale;
    if (sc_parallel_for(tasks, 0, measure_task, &m, NULL) != SC_OK) sc_alloc(scratch, SIZE_MAX, 2);
    sc_diff whole = {0};
    for (size_t i = 0; i < tasks; i++) sc_diff_add(&whole, &m.parts[i]);
    release(m.of.ref);
    release(m.of.test);
    return whole;
}

/* Against the row's own size, or a typical row's if that is more: a small row may be all cancellation. */
static double worst_row_error(const measurement *m, const sc_diff *whole) {
    if (whole->worst_row_diff2 == 0) return 0;
    int64_t first = whole->worst_row * m->columns;
    sc_diff row = measure_run(m, first, SC_MIN(m->columns, m->count - first));
    return sqrt(row.diff2 / fmax(row.ref2, whole->ref2 * (double)m->columns / (double)m->count));
}

static void draw_map(sc_verdict *verdict, const measurement *m, const sc_diff *whole) {
    SC_SCRATCH(scratch);
    int64_t columns = sc_shape_last(&m->of.test->shape), rows = m->count / columns;
    sc_heat_map *map = verdict->heat_map = SC_NEW(&verdict->arena, sc_heat_map, 1);
    *map = (sc_heat_map){.tensor = sc_strdup(&verdict->arena, m->of.ref->name),
                         .rows = (int)SC_MIN(rows, MAP_CELLS),
                         .columns = (int)SC_MIN(columns, MAP_CELLS),
                         .tensor_rows = rows,
                         .tensor_columns = columns};
    map->cells = SC_NEW(&verdict->arena, double, map->rows * map->columns);
    sc_diff *cells = SC_NEW(scratch, sc_diff, map->rows * map->columns);
    void *const rooms[] = {room_for(scratch, m->of.ref, m->count), room_for(scratch, m->of.test, m->count)};
    for (int64_t first = 0; first < m->count; first += SLAB) {
        int64_t end = SC_MIN(first + SLAB, m->count);
        sc_operand sides[2];
        read_slab(m, first, end - first, rooms, sides);
        for (int64_t at = first; at < end;) {
            int64_t x = at % columns * map->columns / columns,
                    length = SC_MIN(((x + 1) * columns + map->columns - 1) / map->columns - at % columns,
                                    end - at);
            sc_operand runs[] = {sides[0], sides[1]};
            for (sc_operand *run = runs; run < runs + 2; run++)
                run->data = (const char *)run->data + (size_t)(at - first) * sc_dtypes[run->dtype].size;
            sc_diff run = sc_measure(&runs[0], &runs[1], 1, length);
            sc_diff_add(&cells[at / columns * map->rows / rows * map->columns + x], &run);
            at += length;
        }
        for (const sc_operand *side = sides; side < sides + 2; side++)
            if (side->mapped)
                sc_file_release(side->data, (size_t)(end - first) * sc_dtypes[side->dtype].size);
    }
    double typical2 = (whole->ref2 > 0 ? whole->ref2 : whole->diff2) / (double)m->count;
    for (int i = 0; i < map->rows * map->columns; i++)
        map->cells[i] = cells[i].non_finite_mismatch
                            ? INFINITY
                            : sqrt(cells[i].diff2 / (double)cells[i].count / typical2);
}

/* NULL once there are too many to list. */
static sc_finding *report(sc_comparison *self, sc_pair pair, const char *what) {
    if (self->failed++ >= SC_MOST_BARE_FINDINGS) return NULL;
    sc_finding *finding = sc_find(&self->verdict->findings, SC_PROVES_BUG, SC_KIND_UNEXPLAINED,
                                  pair.ref->name, 1, SC_PHASE_FORWARD, "`%s` %s", pair.ref->name, what);
    finding->next =
        "if one is a copy of the other, read the code that saves or converts this tensor; if two programs "
        "computed them, find where they part with `shardcheck check`, and save in the type that they "
        "compute in";
    return finding;
}

static const sc_stored *coarser_of(sc_pair pair) {
    return pair.test->roundoff > pair.ref->roundoff ? pair.test : pair.ref;
}

static sc_reading read_floats(measurement *m, sc_diff *whole) {
    const sc_stored *coarser = coarser_of(m->of);
    *whole = measure_whole(*m, 1);
    if (coarser->dtype == SC_F64 &&
        (whole->ref2 < 1e-250 || isinf(whole->ref2))) { /* the squares left fp64's range */
        m->unit = isinf(whole->ref2) ? 0x1p-600 : 0x1p600;
        *whole = measure_whole(*m, 1);
    }
    double underflow = whole->diff2 > 0 && whole->ref2 > 0
                           ? coarser->smallest / 2 * sqrt((double)m->count / whole->ref2)
                           : 0;
    return (sc_reading){.step = 1,
                        .phase = SC_PHASE_FORWARD,
                        .error = whole->diff2 == 0 && !whole->non_finite_mismatch ? 0 : sc_diff_error(whole),
                        .noise = coarser->roundoff,
                        .limit = coarser->fp8 ? hypot(coarser->roundoff, underflow)
                                              : roundoffs[coarser->dtype] * coarser->roundoff};
}

static void leave_out(sc_comparison *self, const sc_stored *tensor, const char *why) {
    SC_PUSH(&self->verdict->arena, &self->verdict->unmatched, sc_strdup(&self->verdict->arena, tensor->name));
    sc_verdict_note(self->verdict, "tensors of type %s %s", tensor->label, why);
    self->compared--;
}

static void count_agreement(sc_comparison *self, sc_pair pair, const sc_reading *reading) {
    bool cast = !sc_equal(pair.ref->type, pair.test->type);
    if (reading->limit > WIDEST_LIMIT) {
        leave_out(self, coarser_of(pair),
                  "with no scale cannot hold such small values, so these were not compared");
        return;
    }
    if (cast)
        sc_note_change(self, SC_CAST, "`%s` from %s to %s", pair.ref->name, pair.ref->label,
                       pair.test->label);
    self->identical += reading->error == 0;
    self->inexact += reading->error > (!cast ? 0 : coarser_of(pair)->fp8 ? reading->limit : reading->noise);
}

static void judge_floats(sc_comparison *self, sc_pair pair) {
    measurement m = measurement_of(pair);
    sc_diff whole;
    sc_reading reading = read_floats(&m, &whole);
    reading.tensor = sc_strdup(&self->verdict->arena, pair.ref->name);
    SC_PUSH(&self->verdict->arena, &self->verdict->readings, reading);
    if (!self->worst.tensor || !(reading.error / reading.limit <= self->worst.error / self->worst.limit))
        self->worst = reading;
    self->informative += whole.ref_non_finite < whole.count;
    if (whole.ref_non_finite && !whole.non_finite_mismatch)
        sc_verdict_note(self->verdict,
                        "both files hold infinities or NaNs in the same places, which were not compared");

    const char *what = NULL;
    double error = reading.error, limit = reading.limit, factor = NAN;
    if (whole.non_finite_mismatch) {
        what = sc_format(self->arena, "has %" PRId64 " infinities or NaNs that the other file lacks",
                         whole.non_finite_mismatch);
    } else if (!(error <= limit)) {
        double scale = sc_diff_scale(&whole);
        if (m.count > 1 && scale != 0 && self->failed < SC_MOST_BARE_FINDINGS) {
            sc_diff rescaled = measure_whole(m, scale);
            if (sc_diff_error(&rescaled) <= fmin(limit, error / 4)) factor = scale;
        }
        what = isnan(factor) ? sc_format(self->arena, "differs by %.1e, which %s rounding does not explain",
                                         error, coarser_of(pair)->label)
                             : sc_format(self->arena, "is %.4g times the reference's", factor);
    } else {
        error = worst_row_error(&m, &whole);
        limit *= ROW_SLACK;
        if (error <= limit) {
            count_agreement(self, pair, &reading);
            return;
        }
        what = sc_format(self->arena, "differs by %.1e in the %" PRId64 " values from element %" PRId64,
                         error, m.columns, whole.worst_row * m.columns);
    }
    sc_finding *finding = report(self, pair, what);
    if (!finding) return;
    finding->error = error;
    finding->limit = limit;
    finding->factor = factor;
    if (self->failed == 1) draw_map(self->verdict, &m, &whole);
    bool same_size =
        fabs(sc_diff_test2(&whole) - whole.ref2) <= 2 * reading.limit * whole.ref2 + 1e-4 * whole.diff2;
    if (!pair.map && isnan(factor)) sc_name_misplacement(self, pair, same_size, finding);
}

static bool are_equal(sc_pair pair) {
    SC_SCRATCH(scratch);
    bool same_type = sc_equal(pair.ref->type, pair.test->type) && pair.ref->size == pair.test->size,
         equal = same_type || (pair.ref->known && pair.test->known);
    measurement m = measurement_of(pair);
    void *const rooms[] = {room_for(scratch, pair.ref, m.count), room_for(scratch, pair.test, m.count)};
    for (int64_t first = 0; equal && first < m.count; first += SLAB) {
        int64_t count = SC_MIN(m.count - first, SLAB);
        sc_operand sides[2];
        read_slab(&m, first, count, rooms, sides);
        if (same_type) equal = memcmp(sides[0].data, sides[1].data, (size_t)count * pair.ref->size) == 0;
        for (int64_t i = 0; !same_type && equal && i < count; i++)
            equal = sc_load(sides[0].data, sides[0].dtype, i) == sc_load(sides[1].data, sides[1].dtype, i);
        for (int side = 0; side < 2; side++)
            if (sides[side].mapped)
                sc_file_release(sides[side].data, (size_t)count * (side ? pair.test : pair.ref)->size);
    }
    return equal;
}

static bool are_floats(sc_pair pair) { return sc_is_float(pair.ref->dtype) && sc_is_float(pair.test->dtype); }

void sc_judge_pair(sc_comparison *self, sc_pair pair) {
    self->compared++;
    if (!sc_shape_count(&pair.test->shape)) {
        self->identical++;
    } else if (are_floats(pair)) {
        judge_floats(self, pair);
    } else if (are_equal(pair)) {
        self->informative++;
        count_agreement(self, pair, &(sc_reading){0});
    } else if (pair.ref->known && pair.test->known) {
        report(self, pair, "holds other integers than the reference's");
    } else {
        leave_out(self, pair.ref->known ? pair.test : pair.ref, "can only be compared byte for byte");
    }
}

bool sc_pair_agrees(sc_pair pair) {
    if (!sc_shape_count(&pair.test->shape)) return true;
    if (!are_floats(pair))
        return sc_is_float(pair.ref->dtype) == sc_is_float(pair.test->dtype) && are_equal(pair);
    measurement m = measurement_of(pair);
    sc_diff whole;
    sc_reading reading = read_floats(&m, &whole);
    return reading.error <= reading.limit && reading.limit <= WIDEST_LIMIT &&
           worst_row_error(&m, &whole) <= ROW_SLACK * reading.limit;
}

uint64_t sc_values_in_any_order(const sc_stored *tensor, sc_dtype type) {
    SC_SCRATCH(scratch);
    int64_t all = sc_shape_count(&tensor->shape);
    void *room = room_for(scratch, tensor, all);
    uint64_t sum = 0;
    for (int64_t first = 0; first < all; first += SLAB) {
        int64_t count = SC_MIN(all - first, SLAB);
        const void *values = sc_stored_read(tensor, first, count, room);
        for (int64_t i = 0; i < count; i++) {
            uint64_t bits = 0;
            sc_store(&bits, type, 0, sc_load(values, tensor->dtype, i));
            sum += sc_mix(bits + 1);
        }
        if (values != room) sc_file_release(values, (size_t)count * tensor->size);
    }
    return sum;
}
