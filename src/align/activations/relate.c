#include "align/activations/relate.h"

#include <math.h>

typedef SC_VEC(const int64_t *) row_maps;
typedef SC_VEC(sc_map) column_maps;

typedef struct {
    sc_relater *relater;
    const sc_site *site;
    sc_rows ref;
    double tolerance;
    sc_row_index *index; /* of `ref` */
} attempt;

double sc_activation_scale(const sc_trace *trace, const sc_entry *entry) {
    return entry->moment == SC_AT_BACKWARD ? 1 / sc_trace_step(trace, entry->rank, entry->step)->loss_factor
                                           : 1;
}

/* The features that a weight's lines stand for, if it has `width` lines on this axis. */
static sc_map follow_weight(const attempt *a, const sc_piece *piece, int axis, int64_t width) {
    const sc_shape *shape = &sc_piece_start(piece)->shape;
    int64_t count = sc_shape_count(shape), rows = shape->axes ? shape->size[0] : 1,
            columns = count / SC_MAX(rows, 1);
    sc_map map = {0};
    if (piece->parameter->gathered && !piece->parameter->start.ranges) return map;
    if ((axis ? columns : rows) != width || !count) return map;
    const sc_whole *whole = &a->relater->reference->wholes.items[a->site->whole];
    int64_t their_rows = whole->start.tensor.shape.axes ? whole->start.tensor.shape.size[0] : 1,
            their_columns = sc_whole_count(whole) / their_rows;
    for (int64_t i = 0, along = axis ? 1 : columns, across = axis ? columns : 1; i < width; i++) {
        sc_place first = sc_map_find(&piece->map, i * along),
                 second = sc_map_find(&piece->map, i * along + across);
        if (first.whole != whole->index) continue;
        bool is_row = their_columns == 1 || first.at / their_columns == second.at / their_columns;
        if ((is_row ? their_rows : their_columns) != a->ref.width) return (sc_map){0};
        sc_map_extend(a->relater->arena, &map, i,
                      (sc_place){0, is_row ? first.at / their_columns : first.at % their_columns});
    }
    return map;
}

static column_maps *remembered_columns(const attempt *a, int rank, int64_t width) {
    uint64_t key = sc_hash_pair(sc_hash_pair((uint64_t)rank, (uint64_t)width), (uint64_t)a->ref.width);
    return SC_TABLE_ITEM(a->relater->arena, &a->relater->column_maps, key, column_maps);
}

static void add_candidate(sc_arena *arena, column_maps *candidates, sc_map map) {
    SC_EACH (const sc_map, earlier, candidates)
        if (earlier->count == map.count &&
            (!map.count || !memcmp(&earlier->items->rows, &map.items->rows, 7 * sizeof(int64_t))))
            return;
    if (map.count) SC_PUSH(arena, candidates, map);
}

static sc_map one_run(sc_arena *arena, int64_t at, int64_t count) {
    sc_map map = {0};
    SC_PUSH(arena, &map, sc_block_run(0, 0, at, count));
    return map;
}

/* Most likely first: the module's own weight, the same features, those of earlier weights, plain chunks. */
static column_maps column_candidates(const attempt *a, const sc_entry *entry, int64_t width) {
    sc_arena *arena = a->relater->arena;
    column_maps candidates = {0}, *remembered = remembered_columns(a, entry->rank, width);
    const sc_layout *test = a->relater->test;
    if (width == a->ref.width) add_candidate(arena, &candidates, one_run(arena, 0, width));
    SC_EACH (const int, id, &test->trace->ranks[entry->rank].modules.items[entry->module].parameters)
        for (int axis = 0; axis < 2 && a->site->whole >= 0; axis++) {
            sc_map map = follow_weight(a, test->ranks[entry->rank].items[*id], axis, width);
            add_candidate(arena, &candidates, map);
            if (map.count && width != a->ref.width) add_candidate(arena, remembered, map);
        }
    if (width == a->ref.width) return candidates;
    for (size_t i = remembered->count; i > 0 && candidates.count < SC_REMEMBERED_MAPS; i--)
        add_candidate(arena, &candidates, remembered->items[i - 1]);
    int64_t shards = (a->ref.width + width - 1) / width;
    for (int64_t i = 0; i < SC_MIN(shards, SC_MOST_CHUNKS); i++) {
        int64_t at = (entry->rank + i) % shards * width;
        add_candidate(arena, &candidates, one_run(arena, at, SC_MIN(width, a->ref.width - at)));
    }
    return candidates;
}

static sc_diff measure_rows(const sc_rows *ref, const sc_overlay *o, const sc_rows *test,
                            double *row_errors2) {
    sc_diff total = {0};
    for (int64_t row = 0; row < test->count; row++) {
        sc_diff diff = sc_row_measure(ref, o->row_map[row], test, row, &o->columns);
        row_errors2[row] = diff.non_finite_mismatch ? INFINITY : diff.diff2;
        sc_diff_add(&total, &diff);
    }
    return total;
}

static void score(const attempt *a, sc_overlay *o) {
    SC_SCRATCH(scratch);
    double *row_errors2 = SC_NEW(scratch, double, o->rows.count);
    sc_diff left = o->diff = measure_rows(&a->ref, o, &o->rows, row_errors2);
    o->factor = sc_diff_scale(&o->diff);
    if (a->site->backward && o->factor > 0 && fabs(o->factor - 1) > SC_FACTOR_TOLERANCE * a->tolerance) {
        sc_rows scaled = o->rows;
        scaled.scale /= o->factor;
        left = measure_rows(&a->ref, o, &scaled, row_errors2);
    }
    o->error = sc_diff_error(&left);
    double typical2 = left.ref2 / (double)o->rows.count, wrong = 0, far_off = 0;
    for (int64_t row = 0; row < o->rows.count; row++) {
        wrong += row_errors2[row] > pow(SC_WRONG_ROW * a->tolerance, 2) * typical2;
        far_off += row_errors2[row] > pow(SC_FAR_OFF_ROW * a->tolerance, 2) * typical2;
    }
    o->wrong_rows = wrong / (double)o->rows.count;
    o->right = o->error <= a->tolerance && (far_off == 0 || a->site->backward);
}

static void keep_better(const attempt *a, sc_overlay *best, const sc_map *columns, const int64_t *row_map) {
    if (!row_map || best->right) return;
    sc_overlay tried = {.rank = best->rank, .rows = best->rows, .row_map = row_map, .columns = *columns};
    score(a, &tried);
    if (!best->row_map || tried.right || tried.error < SC_BETTER_MAP * best->error) *best = tried;
}

static const int64_t *in_order(sc_arena *arena, int64_t count) {
    int64_t *map = SC_NEW(arena, int64_t, count);
    for (int64_t row = 0; row < count; row++) map[row] = row;
    return map;
}

typedef struct {
    const int64_t *row_map;
    bool settled;
} outcome;

/* One module's output is the next one's input, so the same search comes up again. `content` is the hash of
 * the test's rows, or 0 if they have none. */
static const int64_t *search(const attempt *a, const sc_rows *rows, uint64_t content, const sc_map *columns) {
    const double terms[] = {a->tolerance, a->site->backward, (double)a->ref.width, (double)rows->width};
    uint64_t key = sc_hash_pair(sc_hash_bytes(terms, sizeof terms), content);
    SC_EACH (const sc_entry *const, entry, &a->site->ref) key = sc_hash_pair(key, (*entry)->hash);
    SC_EACH (const sc_block, b, columns)
        key = sc_hash_pair(key, sc_hash_bytes((int64_t[]){b->first, b->at, b->columns}, sizeof(int64_t[3])));
    sc_relater *relater = a->relater;
    outcome *known = SC_TABLE_ITEM(relater->arena, &relater->searches, key, outcome);
    if (!known->settled)
        *known = (outcome){
            sc_rows_match(relater->arena, a->index, rows, columns, a->tolerance, a->site->backward), content};
    return known->row_map;
}

static sc_overlay overlay(const attempt *a, const sc_entry *entry, int turn, const sc_tensor *values) {
    sc_relater *relater = a->relater;
    sc_overlay best = {
        .rank = entry->rank,
        .rows = sc_rows_of(relater->scratch, values, 1, sc_activation_scale(relater->test->trace, entry)),
        .error = INFINITY};
    uint64_t key = sc_hash_pair(sc_hash_pair((uint64_t)entry->rank, (uint64_t)turn),
                                sc_hash_pair((uint64_t)best.rows.count, (uint64_t)a->ref.count));
    row_maps *known = SC_TABLE_ITEM(relater->arena, &relater->row_maps, key, row_maps);
    column_maps candidates = column_candidates(a, entry, best.rows.width);
    SC_EACH (const sc_map, columns, &candidates)
        for (size_t back = 1; back <= SC_MIN(known->count, SC_REMEMBERED_MAPS); back++)
            keep_better(a, &best, columns, known->items[known->count - back]);
    if (best.right) return best;
    if (!known->count && best.rows.count == a->ref.count)
        SC_EACH (const sc_map, columns, &candidates)
            keep_better(a, &best, columns, in_order(relater->arena, best.rows.count));
    for (size_t i = 0; i < SC_MIN(candidates.count, (size_t)2 * SC_REMEMBERED_MAPS) && !best.right; i++)
        keep_better(a, &best, &candidates.items[i],
                    search(a, &best.rows, values == entry->tensor ? entry->hash : 0, &candidates.items[i]));
    bool in_place = best.right && best.row_map[best.rows.count / 2] == best.rows.count / 2 &&
                    best.row_map[SC_MIN(1, best.rows.count - 1)] <= 1;
    best.reordered =
        best.right && (known->count > 0 || (relater->row_maps.count > (size_t)relater->test->trace->world &&
                                            best.rows.count == a->ref.count && !in_place));
    if (best.right) SC_PUSH(relater->arena, known, best.row_map);
    return best;
}

sc_diff sc_overlay_offset(const sc_rows *ref, const sc_overlay *o) {
    sc_diff offset = {0};
    if (!o->row_map || o->rows.count < SC_ROWS_FOR_AN_OFFSET) return offset;
    SC_EACH (const sc_block, block, &o->columns)
        for (int64_t j = 0; j < block->columns; j++) {
            double ours = 0, theirs = 0, rows = (double)o->rows.count;
            for (int64_t row = 0; row < o->rows.count; row++) {
                ours += sc_row_value(&o->rows, row, block->first + j);
                theirs += sc_row_value(ref, o->row_map[row], block->at + j);
            }
            offset.diff2 += (ours - theirs) * (ours - theirs) / rows;
            offset.diff_ref += (ours - theirs) * theirs / rows;
            offset.ref2 += theirs * theirs / rows;
        }
    return offset;
}

static bool is_only_offset(const attempt *a, const sc_overlay *o) {
    if (o->right || a->site->backward || !isfinite(o->error)) return false;
    double left2 = o->diff.diff2 - sc_overlay_offset(&a->ref, o).diff2;
    return left2 <= fmax(a->tolerance * a->tolerance * o->diff.ref2, SC_OFFSET_LEFTOVER * o->diff.diff2);
}

/* A row counts as found where an equal one was: nothing tells them apart. */
static int64_t covered_values(sc_arena *scratch, const sc_rows *ref, const int64_t *covered) {
    int64_t total = 0;
    for (int64_t row = 0; row < ref->count; row++) total += SC_MIN(covered[row], ref->width);
    if (!total || total == ref->count * ref->width) return total;
    sc_table by_values = {0};
    int64_t **most = SC_NEW(scratch, int64_t *, ref->count);
    for (int64_t row = 0; row < ref->count; row++) {
        most[row] = SC_TABLE_ITEM(
            scratch, &by_values,
            sc_hash_bytes(ref->row[row], (size_t)ref->width * sc_dtypes[ref->dtype].size), int64_t);
        *most[row] = SC_MAX(*most[row], SC_MIN(covered[row], ref->width));
    }
    total = 0;
    for (int64_t row = 0; row < ref->count; row++) total += *most[row];
    return total;
}

static void summarise(const attempt *a, sc_relation *relation) {
    SC_SCRATCH(scratch);
    int64_t *covered = SC_NEW(scratch, int64_t, a->ref.count);
    sc_table seen = {0};
    double low = INFINITY, high = 0;
    bool right = true, whole_rows = true, related = true;
    SC_EACH (const sc_overlay, o, &relation->overlays) right &= o->right;
    sc_diff pooled = {0};
    relation->error = 0;
    SC_EACH (const sc_overlay, o, &relation->overlays) {
        related &= o->columns.count > 0 || o->rows.width == a->ref.width;
        relation->error = fmax(relation->error, o->error);
        relation->reordered |= o->reordered;
        whole_rows &= sc_map_count(&o->columns, 0) == a->ref.width;
        sc_diff_add(&pooled, &o->diff);
        low = o->diff.ref2 > 0 ? fmin(low, o->factor) : low;
        high = o->diff.ref2 > 0 ? fmax(high, o->factor) : high;
        for (int64_t row = 0; right && o->row_map && row < o->rows.count; row++) {
            uint64_t region = sc_hash_pair((uint64_t)o->row_map[row], sc_map_region(&o->columns, 0));
            if (sc_table_add(scratch, &seen, region))
                covered[o->row_map[row]] += sc_map_count(&o->columns, 0);
        }
    }
    relation->coverage =
        (double)covered_values(scratch, &a->ref, covered) / (double)(a->ref.count * a->ref.width);
    relation->factor = sc_diff_scale(&pooled);
    relation->factor_spread = low > 0 && high >= low ? high / low - 1 : 0;
    relation->type = related ? SC_WRONG : SC_UNRELATED;
    if (right) relation->type = whole_rows ? SC_COPIES : SC_SLICES;
}

/* For each entry, the next with its turn, shape and batch; or their count. */
static const size_t *next_with_same_work(const attempt *a, const sc_counterpart *c) {
    SC_SCRATCH(scratch);
    size_t *next = SC_NEW(a->relater->scratch, size_t, c->entries.count);
    sc_table latest = {0};
    for (size_t i = c->entries.count; i-- > 0;) {
        const sc_entry *entry = c->entries.items[i];
        const sc_shape *shape = &entry->tensor->shape;
        uint64_t work =
            sc_hash_pair(sc_hash_bytes(shape->size, (size_t)shape->axes * sizeof *shape->size),
                         sc_hash_pair((uint64_t)c->turns.items[i], a->relater->data_keys[entry->rank]));
        size_t *later = SC_TABLE_ITEM(scratch, &latest, work, size_t);
        next[i] = *later ? *later : c->entries.count;
        *later = i;
    }
    return next;
}

static sc_tensor sum_of(sc_arena *arena, const sc_entries *terms) {
    const sc_tensor *first = terms->items[0]->tensor;
    sc_tensor sum = sc_tensor_new(arena, first->dtype == SC_F64 ? SC_F64 : SC_F32, &first->shape);
    SC_EACH (const sc_entry *const, term, terms) sc_tensor_add(&sum, (*term)->tensor);
    return sum;
}

/* Sums over ranks that did the same work, at most `most` neighbours at a time. Returns the largest group's
 * size. */
static size_t relate_sums(const attempt *a, const sc_counterpart *c, size_t most, sc_relation *relation) {
    sc_arena *arena = a->relater->arena;
    bool *taken = SC_NEW(arena, bool, c->entries.count);
    const size_t *next = next_with_same_work(a, c);
    size_t largest = 0;
    *relation = (sc_relation){.ref = a->ref, .summed = true};
    for (size_t i = 0; i < c->entries.count; i++) {
        sc_entries terms = {0};
        for (size_t j = i; j < c->entries.count && terms.count < most && !taken[j]; j = next[j]) {
            taken[j] = true;
            SC_PUSH(arena, &terms, c->entries.items[j]);
            relation->copies_disagree |= c->entries.items[j]->hash != c->entries.items[i]->hash;
        }
        largest = SC_MAX(largest, terms.count);
        if (terms.count == 1) return 1;
        if (!terms.count) continue;
        sc_tensor sum = sum_of(a->relater->scratch, &terms);
        sc_overlay summed = overlay(a, c->entries.items[i], c->turns.items[i], &sum);
        bool offset = is_only_offset(a, &summed);
        summed.right |= offset;
        relation->offset |= offset;
        SC_PUSH(arena, &relation->overlays, summed);
    }
    summarise(a, relation);
    if (relation->type > SC_WRONG) relation->type = SC_TERMS;
    return largest;
}

static sc_relation relate_counterpart(const attempt *a, const sc_counterpart *c) {
    sc_relation relation = {.ref = a->ref};
    for (size_t i = 0; i < c->entries.count; i++) {
        sc_overlay one = overlay(a, c->entries.items[i], c->turns.items[i], c->entries.items[i]->tensor);
        SC_PUSH(a->relater->arena, &relation.overlays, one);
    }
    summarise(a, &relation);
    for (size_t most = c->entries.count; relation.type == SC_WRONG && most > 1;) {
        sc_relation sums;
        size_t largest = relate_sums(a, c, most, &sums);
        if (largest < 2 || !sums.copies_disagree) break;
        relation.copies_disagree |=
            sc_map_count(&relation.overlays.items[0].columns, 0) == a->ref.width && most == c->entries.count;
        if (sums.type == SC_TERMS || sums.error < SC_BETTER_SUM * relation.error) relation = sums;
        most = largest / 2; /* a later pipeline stage does not show which ranks share a batch */
    }
    return relation;
}

sc_relation sc_relate(sc_relater *relater, const sc_site *site, double tolerance) {
    sc_tensor *tensors = SC_NEW(relater->arena, sc_tensor, site->ref.count);
    for (size_t i = 0; i < site->ref.count; i++) tensors[i] = *site->ref.items[i]->tensor;
    attempt a = {relater, site,
                 sc_rows_of(relater->scratch, tensors, site->ref.count,
                            sc_activation_scale(relater->reference->layout.trace, site->ref.items[0])),
                 tolerance};
    SC_SCRATCH(searches);
    a.index = SC_NEW(searches, sc_row_index, 1);
    *a.index = (sc_row_index){&a.ref, searches};
    sc_relation best = {.ref = a.ref, .error = INFINITY, .factor = 1};
    SC_EACH (const sc_counterpart, counterpart, &site->test) {
        sc_relation relation = relate_counterpart(&a, counterpart);
        if (relation.type > best.type || (relation.type == best.type && relation.error < best.error))
            best = relation;
        SC_EACH (const sc_entry *const, entry, &counterpart->entries) sc_tensor_release((*entry)->tensor);
    }
    for (size_t i = 0; i < site->ref.count; i++) sc_tensor_release(&tensors[i]);
    return best;
}
