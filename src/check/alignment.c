#include "check/alignment.h"

#include "align/weights/align.h"
#include "align/weights/map_text.h"
#include "align/weights/place.h"
#include "check/check.h"

enum { MOST_RUNS = 4, MOST_SOURCES = 4, WIDEST_COLUMN = 64 };

/* Pieces that several ranks hold alike are one row. */
typedef struct {
    const sc_piece *piece;
    sc_ids ranks;
    sc_strings sources;
    const char *by;
    bool same_values;
} row;

typedef struct {
    sc_arena *arena;
    const sc_reference *reference;
    SC_VEC(row) rows;
    sc_table by_text; /* to the row's number, from 1 */
    SC_VEC(const sc_whole *) left_over;
} listing;

/* Sets the indices of each axis that one line of a block touches. */
static void mark_line(const sc_shape *shape, int64_t first, int64_t stride, int64_t count,
                      bool *const *touched) {
    int64_t inner = sc_shape_count(shape);
    for (int axis = 0; axis < shape->axes; axis++) {
        int64_t size = shape->size[axis];
        inner /= size;
        int64_t low = first / inner, high = (first + (count - 1) * stride) / inner;
        if (stride <= inner)
            for (int64_t i = low; i <= high && i < low + size; i++) touched[axis][i % size] = true;
        else
            for (int64_t i = 0; i < (stride % (inner * size) ? count : 1); i++)
                touched[axis][(first + i * stride) / inner % size] = true;
    }
}

/* As ":", "0:16" or "0:8+16:24". Returns how many indices that is. */
static int64_t put_runs(sc_text *out, const bool *touched, int64_t size) {
    int64_t count = 0, runs = 0;
    for (int64_t first = 0, end = 0; first < size; first = end + 1) {
        for (end = first; end < size && touched[end];) end++;
        count += end - first;
        if (end == first || ++runs > MOST_RUNS + 1) continue;
        sc_text_add(out, runs > 1 ? "+" : "");
        if (runs > MOST_RUNS || end - first == size)
            sc_text_add(out, runs > MOST_RUNS ? "..." : ":");
        else if (end - first == 1)
            sc_text_printf(out, "%lld", (long long)first);
        else
            sc_text_printf(out, "%lld:%lld", (long long)first, (long long)end);
    }
    return count;
}

static const char *source_text(sc_arena *arena, const sc_map *map, const sc_whole *whole) {
    SC_SCRATCH(scratch);
    const sc_shape *shape = &whole->start.tensor.shape;
    bool *touched[SC_MAX_AXES], turned = false, shuffled = false;
    for (int axis = 0; axis < shape->axes; axis++) touched[axis] = SC_NEW(scratch, bool, shape->size[axis]);
    int64_t last = -1, box = 1, count = sc_map_count(map, whole->index);
    SC_EACH (const sc_block, b, map)
        for (int64_t r = 0; b->whole == whole->index && r < b->rows; r++) {
            int64_t first = b->at + r * b->at_row_stride;
            mark_line(shape, first, b->at_column_stride, b->columns, touched);
            turned |=
                b->columns > 1 && b->at_column_stride > 1 && b->at_column_stride >= sc_shape_last(shape);
            shuffled |= first < last;
            last = first;
        }
    sc_text index = {.arena = scratch};
    for (int axis = 0; axis < shape->axes; axis++) {
        sc_text_add(&index, axis ? ", " : "[");
        box *= put_runs(&index, touched[axis], shape->size[axis]);
    }
    return sc_format(arena, "%s%s%s%s", box > count ? "part of " : "", whole->name,
                     count < sc_whole_count(whole) ? sc_format(scratch, "%s]", sc_text_string(&index)) : "",
                     turned     ? " transposed"
                     : shuffled ? " reordered"
                                : "");
}

static const char *evidence(const sc_piece *piece) {
    if (!piece->map.count) return piece->padding_of ? "padding" : "nothing";
    if (piece->placement == SC_BY_GUESS || piece->ambiguous) return "guess";
    return piece->given                      ? "map"
           : piece->placement == SC_BY_VALUE ? "values"
           : piece->placement == SC_BY_SHAPE ? "name"
                                             : "neighbours";
}

static void add_piece(listing *l, const sc_piece *piece) {
    row new = {piece, .by = evidence(piece)};
    new.same_values =
        piece->map.count && (piece->parameter->start.absent || sc_map_fits(l->reference, piece, &piece->map));
    sc_table seen = {0};
    uint64_t key = sc_hash_pair(sc_hash_string(piece->parameter->name), sc_hash_string(new.by));
    SC_EACH (const sc_block, block, &piece->map) {
        if (!sc_table_add(l->arena, &seen, (uint64_t)block->whole)) continue;
        SC_PUSH(l->arena, &new.sources,
                source_text(l->arena, &piece->map, &l->reference->wholes.items[block->whole]));
        key =
            sc_hash_pair(key, sc_hash_pair((uint64_t)block->whole, sc_map_region(&piece->map, block->whole)));
    }
    size_t *number = SC_TABLE_ITEM(l->arena, &l->by_text, key, size_t);
    if (!*number) SC_PUSH(l->arena, &l->rows, new);
    if (!*number) *number = l->rows.count;
    SC_PUSH(l->arena, &l->rows.items[*number - 1].ranks, piece->record->rank);
}

static const char *ranks_text(sc_arena *arena, const sc_ids *ranks) {
    sc_text text = {.arena = arena};
    for (size_t first = 0, last = 0; first < ranks->count; first = ++last) {
        while (last + 1 < ranks->count && ranks->items[last + 1] == ranks->items[last] + 1) last++;
        sc_text_printf(&text, "%s%d", first ? "," : "", ranks->items[first]);
        if (last > first) sc_text_printf(&text, "-%d", ranks->items[last]);
    }
    return sc_text_string(&text);
}

static const char *titled(sc_arena *arena, const char *name, const sc_shape *shape) {
    return sc_printable(arena, sc_format(arena, "%s %s", name, sc_shape_text(arena, shape)), false);
}

static const char *title_of(sc_arena *arena, const row *r) {
    return titled(arena, r->piece->parameter->name, &sc_piece_start(r->piece)->shape);
}

static void put_text(const listing *l, sc_text *out) {
    sc_arena *arena = l->arena;
    size_t width = strlen("test"), guessed = 0;
    SC_EACH (const row, r, &l->rows) width = SC_MIN(SC_MAX(width, strlen(title_of(arena, r))), WIDEST_COLUMN);
    sc_text_printf(out, "%-*s  %-5s  %-6s  %-12s  reference\n", (int)width, "test", "ranks", "values",
                   "matched by");
    SC_EACH (const row, r, &l->rows) {
        const char *by = sc_equal(r->by, "map") ? sc_format(arena, "map line %d", r->piece->given) : r->by;
        sc_text_printf(out, "%-*s  %-5s  %-6s  %-*s", (int)width, title_of(arena, r),
                       ranks_text(arena, &r->ranks), r->same_values ? "same" : "other",
                       r->sources.count ? 14 : 0, by);
        for (size_t i = 0; i < SC_MIN(r->sources.count, MOST_SOURCES); i++)
            sc_text_printf(out, "%s%s", i ? ", " : "", sc_printable(arena, r->sources.items[i], false));
        if (r->sources.count > MOST_SOURCES)
            sc_text_printf(out, ", and %zu more", r->sources.count - MOST_SOURCES);
        sc_text_add(out, "\n");
        guessed += sc_equal(r->by, "guess") || sc_equal(r->by, "nothing");
    }
    if (l->left_over.count) sc_text_add(out, "\nIn the reference, and not wholly in the test:\n");
    SC_EACH (const sc_whole *const, whole, &l->left_over)
        sc_text_printf(out, "  %s\n", titled(arena, (*whole)->name, &(*whole)->start.tensor.shape));
    if (guessed)
        sc_text_add(
            out, "\nTo settle a guess or to add a match, give `check` a `--map`: see docs/alignment.md.\n");
}

static void put_json(const listing *l, sc_text *out) {
    sc_json_open(out, "weights", '[');
    SC_EACH (const row, r, &l->rows) {
        const sc_shape *shape = &sc_piece_start(r->piece)->shape;
        sc_json_open(out, NULL, '{');
        sc_json_put_string(out, "name", r->piece->parameter->name);
        sc_json_put_integers(out, "shape", shape->size, (size_t)shape->axes);
        sc_json_open(out, "ranks", '[');
        SC_EACH (const int, rank, &r->ranks) sc_json_put_integer(out, NULL, *rank);
        sc_json_close(out, ']');
        sc_json_put_string(out, "matched_by", r->by);
        sc_json_put_bool(out, "same_values", r->same_values);
        sc_json_put_or_null(out, "line", r->piece->given, r->piece->given);
        sc_json_put_strings(out, "reference", &r->sources);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
    sc_json_open(out, "left_over", '[');
    SC_EACH (const sc_whole *const, whole, &l->left_over) sc_json_put_string(out, NULL, (*whole)->name);
    sc_json_close(out, ']');
}

static listing list(sc_arena *arena, const sc_trace *ref, const sc_trace *test) {
    listing l = {arena, sc_reference_build(arena, ref)};
    sc_layout layout = sc_align(arena, l.reference, test, 0);
    for (int rank = 0; rank < test->world; rank++)
        SC_EACH (sc_piece *const, piece, &layout.ranks[rank])
            if (sc_tensor_count(sc_piece_start(*piece))) add_piece(&l, *piece);
    SC_EACH (const sc_whole, whole, &l.reference->wholes) {
        SC_SCRATCH(scratch);
        sc_parts parts = sc_whole_parts(scratch, &layout, whole->index, SC_AT_START, 0);
        if (sc_parts_cover(scratch, &parts, whole, NULL) < sc_whole_count(whole))
            SC_PUSH(arena, &l.left_over, whole);
    }
    return l;
}

sc_status sc_show_alignment(const sc_strings *folders, const char *map, bool json, sc_text *out,
                            sc_error *err) {
    sc_arena *arena = out->arena;
    const char *first = folders->items[0], *ref = sc_path_join(arena, first, "ref"),
               *test = folders->count > 1 ? folders->items[1] : sc_path_join(arena, first, "test");
    if (!sc_path_exists(first)) return sc_fail_errno(err, "open the folder", first);
    if (folders->count == 1 && !(sc_is_folder(ref) && sc_is_folder(test)))
        return sc_fail_at(err, SC_ERR_USAGE, first,
                          "name the two traces: `shardcheck show --alignment REF TEST`",
                          "this folder holds no `%s` of a `check`", sc_is_folder(ref) ? "test" : "ref");
    sc_baseline baseline;
    sc_trace *trace = NULL;
    SC_TRY(sc_baseline_load(arena, first, "", &(sc_strings){0}, &baseline, err));
    SC_TRY(sc_test_load(arena, test, map, baseline.trace, &trace, err));
    listing l = list(arena, baseline.trace, trace);
    if (json) sc_json_open_document(out);
    (json ? put_json : put_text)(&l, out);
    if (json) sc_text_add(out, "}\n");
    return SC_OK;
}
