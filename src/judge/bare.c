#include "judge/bare.h"

#include <inttypes.h>
#include <math.h>

#include "judge/resolution.h"
#include "trace/safetensors_read.h"

/* A tensor's limit, in roundoffs of its type. The narrow types are summed in fp32 and rounded a few times;
 * the wide ones are summed in themselves, so the order of a long sum counts. */
static const double roundoffs[] = {[SC_F64] = 8192, [SC_F32] = 256, [SC_BF16] = 8, [SC_F16] = 8};

enum {
    ROW_SLACK = 4,      /* one row may be this much worse than the tensor's limit */
    LONGEST_ROW = 8192, /* a longer one is cut up, or it would dilute a local fault */
    CUT_ROW = 1024,
    MOST_FINDINGS = 20,
    MAP_CELLS = 48,
};

typedef struct {
    sc_arena *arena;
    sc_verdict *verdict;
    size_t compared, failed, reshaped, informative;
    sc_reading worst; /* nearest to its limit, or furthest past it */
} comparison;

typedef struct {
    const sc_named_tensor *ref, *test;
    int64_t count, columns;
    double unit; /* both sides are read times this */
} pair;

/* `rows` runs of `columns` elements, the first at `first` and each `stride` after the last. */
static sc_diff measure(const pair *both, int64_t first, int64_t stride, int64_t rows, int64_t columns,
                       double ref_scale) {
    sc_operand sides[2];
    for (int side = 0; side < 2; side++) {
        const sc_tensor *tensor = side ? &both->test->tensor : &both->ref->tensor;
        sides[side] =
            (sc_operand){.data = (char *)tensor->data + (size_t)first * sc_dtypes[tensor->dtype].size,
                         .dtype = tensor->dtype,
                         .row_stride = stride,
                         .column_stride = 1,
                         .scale = both->unit * (side ? 1 : ref_scale),
                         .mapped = true};
    }
    return sc_measure(&sides[0], &sides[1], rows, columns);
}

static sc_diff measure_whole(const pair *both, double ref_scale) {
    int64_t rows = both->count / both->columns, rest = both->count % both->columns;
    sc_diff whole = measure(both, 0, both->columns, rows, both->columns, ref_scale);
    if (!rest) return whole;
    sc_diff tail = measure(both, both->count - rest, rest, 1, rest, ref_scale);
    int64_t worst_row = tail.worst_row_diff2 > whole.worst_row_diff2 ? rows : whole.worst_row;
    sc_diff_add(&whole, &tail);
    whole.worst_row = worst_row;
    return whole;
}

/* Against the row's own size, or a typical row's if that is more: a small row may be all cancellation. */
static double worst_row_error(const pair *both, const sc_diff *whole) {
    if (whole->worst_row_diff2 == 0) return 0;
    int64_t first = whole->worst_row * both->columns;
    sc_diff row = measure(both, first, both->columns, 1, SC_MIN(both->columns, both->count - first), 1);
    return sqrt(row.diff2 / fmax(row.ref2, whole->ref2 * (double)both->columns / (double)both->count));
}

static void draw_map(sc_verdict *verdict, const pair *both, const sc_diff *whole) {
    int64_t columns = sc_shape_last(&both->ref->tensor.shape), rows = both->count / columns;
    sc_heat_map *map = verdict->heat_map = SC_NEW(&verdict->arena, sc_heat_map, 1);
    *map = (sc_heat_map){.tensor = sc_strdup(&verdict->arena, both->ref->name),
                         .rows = (int)SC_MIN(rows, MAP_CELLS),
                         .columns = (int)SC_MIN(columns, MAP_CELLS),
                         .tensor_rows = rows,
                         .tensor_columns = columns};
    map->cells = SC_NEW(&verdict->arena, double, map->rows * map->columns);
    double typical2 = (whole->ref2 > 0 ? whole->ref2 : whole->diff2) / (double)both->count;
    for (int64_t y = 0; y < map->rows; y++)
        for (int64_t x = 0; x < map->columns; x++) {
            int64_t top = y * rows / map->rows, left = x * columns / map->columns;
            sc_diff cell = measure(both, top * columns + left, columns, (y + 1) * rows / map->rows - top,
                                   (x + 1) * columns / map->columns - left, 1);
            map->cells[y * map->columns + x] =
                cell.non_finite_mismatch ? INFINITY : sqrt(cell.diff2 / (double)cell.count / typical2);
        }
}

/* NULL once there are too many to list. */
static sc_finding *report(comparison *self, const pair *both, const char *what) {
    if (self->failed++ >= MOST_FINDINGS) return NULL;
    sc_finding *finding = sc_find(&self->verdict->findings, SC_PROVES_BUG, SC_KIND_UNEXPLAINED,
                                  both->ref->name, 1, SC_PHASE_FORWARD, "`%s` %s", both->ref->name, what);
    finding->next = "find the first place where the two programs part with `shardcheck check`; if they "
                    "computed in a coarser "
                    "type than they saved, save in that type";
    return finding;
}

static void judge_floats(comparison *self, pair *both) {
    sc_dtype type = sc_coarser(both->ref->tensor.dtype, both->test->tensor.dtype);
    sc_diff whole = measure_whole(both, 1);
    if (type == SC_F64 && (whole.ref2 < 1e-250 || isinf(whole.ref2))) { /* the squares left fp64's range */
        both->unit = isinf(whole.ref2) ? 0x1p-600 : 0x1p600;
        whole = measure_whole(both, 1);
    }
    sc_reading reading = {.tensor = sc_strdup(&self->verdict->arena, both->ref->name),
                          .step = 1,
                          .phase = SC_PHASE_FORWARD,
                          .error = whole.diff2 == 0 && !whole.non_finite_mismatch ? 0 : sc_diff_error(&whole),
                          .noise = sc_dtypes[type].roundoff,
                          .limit = roundoffs[type] * sc_dtypes[type].roundoff};
    SC_PUSH(&self->verdict->arena, &self->verdict->readings, reading);
    if (!self->worst.tensor || !(reading.error / reading.limit <= self->worst.error / self->worst.limit))
        self->worst = reading;
    self->informative += whole.ref_non_finite < whole.count;
    if (whole.ref_non_finite && !whole.non_finite_mismatch)
        sc_verdict_note(self->verdict,
                        "both files hold infinities or NaNs in the same places, which were not compared");
    if (both->ref->tensor.dtype != both->test->tensor.dtype)
        sc_verdict_note(self->verdict, "some types differ; the coarser one sets the limit");

    const char *what = NULL;
    double error = reading.error, limit = reading.limit, factor = NAN;
    if (whole.non_finite_mismatch) {
        what = sc_format(self->arena, "has %" PRId64 " infinities or NaNs that the other file lacks",
                         whole.non_finite_mismatch);
    } else if (!(error <= limit)) {
        double scale = sc_diff_scale(&whole);
        sc_diff rescaled = measure_whole(both, scale);
        if (both->count > 1 && scale != 0 && sc_diff_error(&rescaled) <= fmin(limit, error / 4))
            factor = scale;
        what = isnan(factor) ? sc_format(self->arena, "differs by %.1e, which %s rounding does not explain",
                                         error, sc_dtypes[type].label)
                             : sc_format(self->arena, "is %.4g times the reference's", factor);
    } else {
        error = worst_row_error(both, &whole);
        limit *= ROW_SLACK;
        if (error <= limit) return;
        what = sc_format(self->arena, "differs by %.1e in the %" PRId64 " values from element %" PRId64,
                         error, both->columns, whole.worst_row * both->columns);
    }
    sc_finding *finding = report(self, both, what);
    if (!finding) return;
    finding->error = error;
    finding->limit = limit;
    finding->factor = factor;
    if (self->failed == 1) draw_map(self->verdict, both, &whole);
}

static bool same_bytes(const pair *both) {
    return sc_equal(both->ref->type, both->test->type) && both->ref->bytes == both->test->bytes &&
           memcmp(both->ref->tensor.data, both->test->tensor.data, both->ref->bytes) == 0;
}

static void judge_integers(comparison *self, const pair *both) {
    self->informative++;
    bool equal = same_bytes(both);
    if (both->ref->tensor.dtype != both->test->tensor.dtype) {
        equal = true;
        for (int64_t i = 0; equal && i < both->count; i++)
            equal = sc_tensor_at(&both->ref->tensor, i) == sc_tensor_at(&both->test->tensor, i);
    }
    if (!equal) report(self, both, "holds other integers than the reference's");
}

static const char *describe(sc_arena *arena, const sc_named_tensor *item) {
    sc_text text = {.arena = arena};
    sc_text_printf(&text, "%s [", item->type);
    for (int axis = 0; axis < item->tensor.shape.axes; axis++)
        sc_text_printf(&text, "%s%" PRId64, axis ? ", " : "", item->tensor.shape.size[axis]);
    sc_text_add(&text, "]");
    return text.data;
}

static void leave_out(sc_verdict *verdict, const char *name) {
    SC_PUSH(&verdict->arena, &verdict->unmatched, sc_strdup(&verdict->arena, name));
}

static bool comparable(const sc_named_tensor *ref, const sc_named_tensor *test) {
    return sc_shape_equal(&ref->tensor.shape, &test->tensor.shape) &&
           (!ref->known || !test->known || sc_is_float(ref->tensor.dtype) == sc_is_float(test->tensor.dtype));
}

static void judge_pair(comparison *self, const sc_named_tensor *ref, const sc_named_tensor *test) {
    int64_t last = sc_shape_last(&ref->tensor.shape);
    pair both = {ref, test, sc_tensor_count(&ref->tensor), last > LONGEST_ROW ? CUT_ROW : last, 1};
    bool known = ref->known && test->known;
    if (!known && !same_bytes(&both)) {
        sc_verdict_note(self->verdict, "tensors of type %s can only be compared byte for byte",
                        ref->known ? test->type : ref->type);
        leave_out(self->verdict, ref->name);
        return;
    }
    self->compared++;
    if (both.count == 0) return;
    if (!known)
        self->informative++;
    else if (sc_is_float(ref->tensor.dtype))
        judge_floats(self, &both);
    else
        judge_integers(self, &both);
}

static sc_table by_name(sc_arena *arena, const sc_named_tensors *tensors) {
    sc_table table = {0};
    SC_EACH (sc_named_tensor, item, tensors) sc_table_put(arena, &table, sc_hash_string(item->name), item);
    return table;
}

static void judge_files(comparison *self, const sc_named_tensors *ref, const sc_named_tensors *test) {
    const sc_table refs = by_name(self->arena, ref), tests = by_name(self->arena, test);
    SC_EACH (const sc_named_tensor, item, ref) {
        const sc_named_tensor *other = sc_table_get(&tests, sc_hash_string(item->name));
        if (other && comparable(item, other))
            judge_pair(self, item, other);
        else
            leave_out(self->verdict, item->name);
    }
    SC_EACH (const sc_named_tensor, other, test) {
        const sc_named_tensor *item = sc_table_get(&refs, sc_hash_string(other->name));
        if (!item) leave_out(self->verdict, other->name);
        if (!item || comparable(item, other) || self->reshaped++ >= MOST_FINDINGS) continue;
        sc_find(&self->verdict->findings, SC_JOBS_DIFFER, SC_KIND_UNEXPLAINED, item->name, 1,
                SC_PHASE_FORWARD, "`%s` is %s in the reference and %s in the test", item->name,
                describe(self->arena, item), describe(self->arena, other))
            ->next = "save whole tensors of one shape: join the shards, and drop any padding";
    }
}

static void conclude(const comparison *self, size_t ref_count, double wanted_resolution) {
    sc_verdict *verdict = self->verdict;
    size_t left_out = verdict->unmatched.count;
    verdict->parameter_coverage = (double)self->compared / (double)SC_MAX(ref_count, 1);
    sc_verdict_fact(verdict, "compared", "%zu of the reference's %zu tensors; %zu differ", self->compared,
                    ref_count, self->failed);
    if (self->worst.tensor)
        sc_verdict_fact(verdict, "largest", "%.1e in `%s`, against a limit of %.1e", self->worst.error,
                        self->worst.tensor, self->worst.limit);
    sc_verdict_note(verdict, "bare files have no twin, so the limits come from the type alone");
    if (!verdict->findings.count) {
        sc_verdict_resolve(
            verdict, sc_resolution_among(self->arena, verdict->readings.items, verdict->readings.count));
        sc_require_resolution(verdict->resolution, wanted_resolution, &verdict->findings);
    }
    sc_verdict_decide(verdict, !left_out && self->informative);
    if (verdict->findings.count) {
        verdict->summary = verdict->findings.items[0].what;
    } else if (left_out) {
        verdict->summary =
            sc_format(&verdict->arena, "%zu tensor%s could not be compared; the other %zu agree", left_out,
                      left_out == 1 ? "" : "s", self->compared);
        verdict->next = "save the same names in both files, in fp64, fp32, bf16, fp16 or an integer type";
    } else if (!self->informative) {
        verdict->summary = "the files hold no finite value to compare";
        verdict->next = "save the results that must agree";
    } else {
        verdict->summary = "every tensor agrees within the limit of its type";
    }
}

sc_status sc_judge_bare(sc_arena *arena, const char *ref_path, const char *test_path,
                        double wanted_resolution, sc_verdict **out, sc_error *err) {
    sc_named_tensors ref, test;
    SC_TRY(sc_safetensors_read(arena, ref_path, &ref, err));
    SC_TRY(sc_safetensors_read(arena, test_path, &test, err));
    sc_verdict *verdict = *out = sc_verdict_new("tensors");
    verdict->ref = sc_strdup(&verdict->arena, ref_path);
    verdict->test = sc_strdup(&verdict->arena, test_path);
    comparison self = {.arena = arena, .verdict = verdict};
    judge_files(&self, &ref, &test);
    conclude(&self, ref.count, wanted_resolution);
    return SC_OK;
}
