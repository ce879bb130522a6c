/* Finds tensors whose names differ by their values. Whole ones are known by a glance; the rest go to the
 * aligner of traces, as the parameters of two runs that took no step. */
#include <math.h>

#include "align/weights/place.h"
#include "judge/bare/comparison.h"

enum { GLANCE = 256, FEWEST_CORRELATED = 32, MOST_TRIED = 4 };
static const double CORRELATED = 0.9; /* unrelated values, if not very few, never are */

typedef struct sc_glance {
    int count;
    double values[GLANCE]; /* from the middle: a tensor's ends may be padding */
} glance;

static const glance *glance_at(sc_comparison *self, sc_item *item) {
    if (item->glance) return item->glance;
    const sc_stored *tensor = item->stored;
    glance *seen = SC_NEW(self->arena, glance, 1);
    int64_t count = sc_shape_count(&tensor->shape);
    seen->count = tensor->known ? (int)SC_MIN(count, GLANCE) : 0;
    double room[GLANCE];
    const void *values =
        seen->count ? sc_stored_read(tensor, (count - seen->count) / 2, seen->count, room) : room;
    for (int i = 0; i < seen->count; i++) seen->values[i] = sc_load(values, tensor->dtype, i);
    if (values != room) sc_file_release(values, (size_t)seen->count * tensor->size);
    return item->glance = seen;
}

/* Squared and relative; it gives up once it is past `enough`. */
static double distance(const glance *a, const glance *b, double enough) {
    double gap = 0, size = 0;
    for (int i = 0; i < a->count && i < b->count; i++) {
        if (!isfinite(a->values[i]) && !isfinite(b->values[i])) continue;
        gap += (a->values[i] - b->values[i]) * (a->values[i] - b->values[i]);
        size += a->values[i] * a->values[i];
        if (i == 15 && gap > 4 * enough * size) break;
    }
    return gap == 0 ? 0 : gap / size;
}

static double correlation(const glance *a, const glance *b) {
    double x = 0, y = 0, xx = 0, yy = 0, xy = 0, n = SC_MIN(a->count, b->count);
    for (int i = 0; i < n; i++) {
        x += a->values[i], y += b->values[i];
        xx += a->values[i] * a->values[i], yy += b->values[i] * b->values[i],
            xy += a->values[i] * b->values[i];
    }
    return n < FEWEST_CORRELATED ? 0 : (xy - x * y / n) / sqrt((xx - x * x / n) * (yy - y * y / n));
}

static bool is_level(const glance *seen) {
    for (int i = 1; i < seen->count; i++)
        if (seen->values[i] != seen->values[0]) return false;
    return true;
}

static bool are_alike(const sc_item *a, const sc_item *b) {
    return sc_shape_count(&a->stored->shape) == sc_shape_count(&b->stored->shape) &&
           sc_is_float(a->stored->dtype) == sc_is_float(b->stored->dtype);
}

/* The item that looks most like `own`: among the settled ones, or the open ones. A glance proves nothing. */
static sc_item *lookalike(sc_comparison *self, sc_item *own, const sc_items *among, bool settled) {
    sc_item *best = NULL;
    double nearest = 1.0 / 16;
    SC_EACH (sc_item, other, among) {
        if (other->settled != settled || other == own || !are_alike(own, other)) continue;
        double gap = distance(glance_at(self, other), glance_at(self, own), 1.0 / 16);
        if (gap < nearest) best = other, nearest = gap;
        if (gap == 0) break;
    }
    return best;
}

/* An item with the values of `own`, or NULL. */
static sc_item *equal_among(sc_comparison *self, sc_item *own, const sc_items *among, bool settled) {
    sc_item *tried[MOST_TRIED], *found = NULL;
    int count = 0;
    while (!found && count < MOST_TRIED) {
        sc_item *other = lookalike(self, own, among, settled);
        if (!other) break;
        if (sc_pair_agrees((sc_pair){other->stored, own->stored})) found = other;
        tried[count++] = other;
        other->settled = !settled;
    }
    while (count) tried[--count]->settled = settled;
    return found;
}

bool sc_is_transposed(const sc_stored *ref, const sc_stored *test) {
    int last = ref->shape.axes - 1;
    if (last < 1 || ref->fp8) return false;
    SC_SCRATCH(scratch);
    sc_stored turned = *ref;
    turned.chunks.items = SC_COPY(scratch, ref->chunks.items, ref->chunks.count);
#define TURN(axes)                                                                                           \
    ((axes)[last] ^= (axes)[last - 1], (axes)[last - 1] ^= (axes)[last], (axes)[last] ^= (axes)[last - 1])
    TURN(turned.shape.size);
    SC_EACH (sc_chunk, chunk, &turned.chunks) TURN(chunk->at), TURN(chunk->size), TURN(chunk->stride);
    return sc_shape_equal(&turned.shape, &test->shape) && sc_pair_agrees((sc_pair){&turned, test});
}

static bool is_permuted(const sc_stored *ref, const sc_stored *test) {
    sc_dtype type = sc_coarser(ref->dtype, test->dtype);
    return sc_values_in_any_order(ref, type) == sc_values_in_any_order(test, type);
}

void sc_name_misplacement(sc_comparison *self, sc_pair pair, bool same_size, sc_finding *finding) {
    sc_item own = {pair.test};
    const sc_item *source = NULL;
    for (int settled = 0; settled < 2 && !source && !is_level(glance_at(self, &own)); settled++)
        source = equal_among(self, &own, &self->ref, settled);
    const char *what = NULL;
    if (source) {
        finding->kind = SC_KIND_TENSOR_MISPLACED;
        what = sc_format(self->arena, "holds the values of the reference's `%s`", source->stored->name);
    } else if (same_size && sc_is_transposed(pair.ref, pair.test)) {
        finding->kind = SC_KIND_TENSOR_TRANSPOSED;
        what = "is transposed";
    } else if (same_size && is_permuted(pair.ref, pair.test)) {
        finding->kind = SC_KIND_TENSOR_PERMUTED;
        what = "is permuted: it holds the same values in another order";
    } else {
        return;
    }
    finding->what = sc_format(&self->verdict->arena, "`%s` %s", pair.ref->name, what);
    finding->next = sc_kind_advice(finding->kind);
}

static void note_pair(sc_comparison *self, sc_change_of_form change, sc_item *ref, sc_item *test) {
    ref->settled = test->settled = true;
    sc_note_change(self, change, "`%s` to `%s`", ref->stored->name, test->stored->name);
}

static void judge_renamed(sc_comparison *self, sc_item *ref, sc_item *test) {
    note_pair(self, sc_shape_equal(&ref->stored->shape, &test->stored->shape) ? SC_RENAMED : SC_RESHAPED, ref,
              test);
    sc_judge_pair(self, (sc_pair){ref->stored, test->stored});
}

/* Constants and single numbers are equal by chance, so they wait until the others have shown how names
 * change. */
static void pair_equals(sc_comparison *self, bool level) {
    SC_EACH (sc_item, test, &self->test) {
        if (test->settled || is_level(glance_at(self, test)) != level) continue;
        sc_item *ref = equal_among(self, test, &self->ref, false);
        if (ref && !level) sc_add_rename(self, ref->stored->name, test->stored->name);
        if (ref) judge_renamed(self, ref, test);
    }
}

/* A tensor that has other values is still known by its name, or by their shape. */
static void pair_the_wrong(sc_comparison *self) {
    SC_EACH (sc_item, test, &self->test)
        SC_EACH (sc_item, ref, &self->ref)
            if (!test->settled && !ref->settled && are_alike(ref, test) &&
                sc_shape_equal(&ref->stored->shape, &test->stored->shape) &&
                (sc_follows_renames(self, ref->stored->name, test->stored->name) ||
                 fabs(correlation(glance_at(self, ref), glance_at(self, test))) > CORRELATED))
                judge_renamed(self, ref, test);
}

/* The open floating tensors of one side. */
typedef struct {
    sc_trace trace;
    sc_record record;
    SC_VEC(sc_item *) items; /* by parameter id */
} side;

static sc_status as_trace(sc_arena *arena, const sc_items *items, side *out, sc_error *err) {
    *out = (side){.trace = {.world = 1, .ranks = &out->record}};
    SC_EACH (sc_item, item, items) {
        const sc_stored *stored = item->stored;
        if (item->settled || !sc_is_float(stored->dtype) || !sc_shape_count(&stored->shape)) continue;
        int id = (int)out->items.count;
        sc_tensor *values = SC_NEW(arena, sc_tensor, 1);
        SC_TRY(sc_stored_map(arena, stored, values, err));
        /* Tensors with equal values were paired before, so the hash only has to tell them apart. */
        sc_parameter parameter = {id, stored->name, .start = {values, sc_mix((uintptr_t)stored), .first = -1},
                                  .whole = stored->shape};
        SC_PUSH(arena, &out->record.parameters, parameter);
        SC_PUSH(arena, &out->items, item);
    }
    return SC_OK;
}

typedef struct {
    sc_comparison *self;
    side ref, test;
    const sc_reference *reference;
    sc_tensor *wholes;
    sc_parts *parts; /* by whole */
    bool *differs;   /* the same */
} search;

static sc_item *item_of(const search *s, int whole) {
    return s->ref.items.items[s->reference->wholes.items[whole].first->parameter->id];
}

static void describe_place(const search *s, const sc_piece *piece, const sc_stored *test) {
    SC_SCRATCH(scratch);
    sc_strings names = {0};
    sc_table ends = {0};
    bool transposed = false, permuted = false;
    SC_EACH (const sc_block, block, &piece->map) {
        int64_t *end = SC_TABLE_ITEM(scratch, &ends, sc_mix((uint64_t)block->whole + 1), int64_t),
                row = sc_row_length(&s->wholes[block->whole].shape);
        if (!*end)
            SC_PUSH(scratch, &names, sc_format(scratch, "`%s`", item_of(s, block->whole)->stored->name));
        bool turned = block->at_column_stride >= row && row > 1 && block->columns > 1;
        transposed |= turned;
        permuted |= turned ? block->at_column_stride != row || (block->rows > 1 && block->at_row_stride != 1)
                           : block->at_column_stride != 1 || block->at < *end;
        *end = block->at + (block->rows - 1) * block->at_row_stride +
               (block->columns - 1) * block->at_column_stride + 1;
    }
    const sc_stored *first = item_of(s, piece->map.items[0].whole)->stored;
    sc_text sources = {.arena = scratch};
    for (size_t i = 0; i < SC_MIN(names.count, 3); i++)
        sc_text_printf(&sources, "%s%s", i ? " + " : "", names.items[i]);
    if (names.count > 3) sc_text_printf(&sources, " + %zu more", names.count - 3);
    bool fused = names.count > 1,
         split = !fused && sc_shape_count(&first->shape) > sc_shape_count(&test->shape),
         holds[SC_CHANGES] = {[SC_FUSED] = fused,
                              [SC_SPLIT] = split,
                              [SC_TRANSPOSED] = transposed,
                              [SC_PERMUTED] = permuted,
                              [SC_RENAMED] = !(fused || split || transposed || permuted)};
    for (int change = 0; change < SC_CHANGES; change++)
        if (holds[change]) sc_note_change(s->self, change, "%s to `%s`", sources.data, test->name);
    sc_add_rename(s->self, first->name, test->name);
}

static void place(search *s, sc_placer *placer, sc_piece *piece) {
    sc_item *item = s->test.items.items[piece->parameter->id];
    if (!sc_place_by_value(placer, piece)) return;
    item->found = (double)sc_map_count(&piece->map, -1) / (double)sc_tensor_count(sc_piece_start(piece));
    item->settled = item->found == 1;
    int last = -1;
    const sc_stored *coarsest = NULL;
    SC_EACH (const sc_block, block, &piece->map) {
        const sc_stored *source = item_of(s, block->whole)->stored;
        sc_parts *parts = &s->parts[block->whole];
        if (!coarsest || source->roundoff > coarsest->roundoff) coarsest = source;
        if (item->settled && (!parts->count || parts->items[parts->count - 1].piece != piece))
            SC_PUSH(s->self->arena, parts,
                    (sc_part){piece, .values.tensor = *sc_piece_start(piece), .map = piece->map});
    }
    if (item->settled && coarsest) {
        describe_place(s, piece, item->stored);
        size_t compared = s->self->compared, identical = s->self->identical;
        sc_judge_pair(s->self, (sc_pair){coarsest, item->stored, &piece->map, s->wholes});
        SC_EACH (const sc_block, block, &piece->map)
            s->differs[block->whole] |= s->self->identical == identical;
        s->self->compared = compared; /* the reference's tensors count once they are covered */
        s->self->identical = identical;
    }
    sc_tensor_release(sc_piece_start(piece));
    SC_EACH (const sc_block, block, &piece->map) {
        if (block->whole != last) sc_tensor_release(&s->wholes[block->whole]);
        last = block->whole;
    }
}

static sc_status search_pieces(sc_comparison *self, sc_error *err) {
    SC_SCRATCH(scratch);
    search s = {self};
    SC_TRY(as_trace(scratch, &self->ref, &s.ref, err));
    if (s.ref.items.count) SC_TRY(as_trace(scratch, &self->test, &s.test, err));
    if (!s.test.items.count) return SC_OK;
    s.reference = sc_reference_build(scratch, &s.ref.trace);
    s.wholes = SC_NEW(scratch, sc_tensor, s.reference->wholes.count);
    s.differs = SC_NEW(scratch, bool, s.reference->wholes.count);
    s.parts = SC_NEW(scratch, sc_parts, s.reference->wholes.count);
    SC_EACH (const sc_whole, whole, &s.reference->wholes) s.wholes[whole->index] = whole->start.tensor;
    sc_placer placer = sc_placer_new(scratch, s.reference);
    placer.search_budget = SC_SEARCH_BUDGET;
    sc_pieces pieces = sc_pieces_of(scratch, &s.test.trace, &s.test.record);
    SC_EACH (sc_piece *, piece, &pieces) place(&s, &placer, *piece);
    SC_EACH (const sc_whole, whole, &s.reference->wholes) {
        SC_SCRATCH(mask);
        sc_item *item = item_of(&s, whole->index);
        item->found =
            (double)sc_parts_cover(mask, &s.parts[whole->index], whole, NULL) / (double)sc_whole_count(whole);
        item->settled = item->found == 1;
        self->compared += item->settled;
        self->identical += item->settled && !s.differs[whole->index];
    }
    return SC_OK;
}

/* The aligner needs a few values in a row, which an order of the columns or axes may not leave. */
static void pair_the_permuted(sc_comparison *self) {
    sc_table sums = {0};
    SC_EACH (sc_item, test, &self->test)
        SC_EACH (sc_item, ref, &self->ref) {
            if (test->settled || ref->settled || !are_alike(ref, test) || !sc_is_float(ref->stored->dtype))
                continue;
            sc_dtype type = sc_coarser(ref->stored->dtype, test->stored->dtype);
            uint64_t both[2];
            for (int i = 0; i < 2; i++) {
                const sc_stored *stored = (i ? test : ref)->stored;
                uint64_t *sum =
                    SC_TABLE_ITEM(self->arena, &sums, sc_hash_pair((uintptr_t)stored, type), uint64_t);
                both[i] = *sum = *sum ? *sum : sc_values_in_any_order(stored, type);
            }
            if (both[0] != both[1] || is_level(glance_at(self, test))) continue;
            note_pair(self, sc_is_transposed(ref->stored, test->stored) ? SC_TRANSPOSED : SC_PERMUTED, ref,
                      test);
            self->compared++, self->informative++;
        }
}

/* A file may hold tied weights once or twice. */
static void pair_the_tied(sc_comparison *self, const sc_items *items) {
    SC_EACH (sc_item, own, items) {
        if (own->settled || is_level(glance_at(self, own))) continue;
        const sc_item *other = equal_among(self, own, items, true);
        if (!other || distance(own->glance, other->glance, 1) > 0) continue;
        sc_note_change(self, SC_TIED, "`%s` is only in the %s, where it equals `%s`", own->stored->name,
                       items == &self->ref ? "reference" : "test", other->stored->name);
        own->settled = true;
        self->compared += items == &self->ref;
    }
}

/* NaN unless all its values are one. */
static double constant_of(sc_comparison *self, sc_item *item) {
    SC_SCRATCH(scratch);
    sc_tensor all;
    const glance *seen = item->settled ? NULL : glance_at(self, item);
    if (!seen || seen->count < 2 || !is_level(seen) ||
        sc_stored_map(scratch, item->stored, &all, NULL) != SC_OK)
        return NAN;
    bool constant = sc_is_constant(&all);
    sc_tensor_release(&all);
    return constant ? seen->values[0] : NAN;
}

/* Zero biases that were fused with their matrices have no place to be found, so they are counted. */
static void pair_fused_constants(sc_comparison *self) {
    const sc_items *sides[] = {&self->ref, &self->test};
    for (int value = 0; value < 2 && self->changes[SC_FUSED].count + self->changes[SC_SPLIT].count; value++) {
        SC_VEC(sc_item *) found = {0};
        int64_t balance = 0;
        size_t in_ref = 0;
        for (int i = 0; i < 2; i++)
            SC_EACH (sc_item, item, sides[i]) {
                if (constant_of(self, item) != value) continue;
                SC_PUSH(self->arena, &found, item);
                balance += (i ? 1 : -1) * sc_shape_count(&item->stored->shape);
                in_ref += !i;
            }
        if (balance) continue;
        SC_EACH (sc_item *, item, &found) (*item)->settled = true;
        self->compared += in_ref;
    }
}

sc_status sc_pair_by_value(sc_comparison *self, sc_error *err) {
    pair_equals(self, false);
    SC_TRY(search_pieces(self, err));
    pair_the_wrong(self);
    pair_the_permuted(self);
    pair_equals(self, true);
    pair_fused_constants(self);
    pair_the_tied(self, &self->ref);
    pair_the_tied(self, &self->test);
    return SC_OK;
}
