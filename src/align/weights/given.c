#include "align/weights/given.h"

#include <stdio.h>

#include "align/weights/map_text.h"

enum { NEAREST = 3 };

typedef struct {
    const char *name;
    sc_piece *piece;
} named_piece;
typedef SC_VEC(named_piece) named_pieces;

struct sc_given {
    sc_map_lines lines;
    sc_strings names; /* of the reference's weights */
    sc_table wholes;  /* by those */
    int world;
    bool *used;       /* by line */
    sc_error failure; /* the first */
};

/* A tied weight has a name in each module that holds it. */
static named_pieces names_of(sc_arena *arena, const sc_pieces *pieces) {
    named_pieces all = {0};
    SC_EACH (sc_piece *const, piece, pieces)
        SC_PUSH(arena, &all, (named_piece){(*piece)->parameter->name, *piece});
    for (size_t m = 0; pieces->count && m < pieces->items[0]->record->modules.count; m++) {
        const sc_module *module = &pieces->items[0]->record->modules.items[m];
        SC_EACH (const int, id, &module->parameters) {
            const char *own = (size_t)*id < pieces->count ? pieces->items[*id]->parameter->name : "",
                       *leaf = strrchr(own, '.'),
                       *name = leaf && *module->name ? sc_format(arena, "%s%s", module->name, leaf) : own;
            if (!sc_equal(name, own)) SC_PUSH(arena, &all, (named_piece){name, pieces->items[*id]});
        }
    }
    return all;
}

SC_PRINTF(4, 5)
static void refuse(sc_given *given, const sc_map_line *line, const char *hint, const char *format, ...) {
    SC_SCRATCH(scratch);
    va_list arguments;
    va_start(arguments, format);
    const char *message = sc_vformat(scratch, format, arguments);
    va_end(arguments);
    if (!given->failure.status)
        sc_describe(&given->failure, SC_ERR_USAGE, &(sc_diag){.line = line->line, .hint = hint}, "%s",
                    message);
}

static bool names_any(const char *pattern, const sc_strings *names) {
    SC_SCRATCH(scratch);
    sc_name_match match;
    SC_EACH (const char *, name, names)
        if (sc_name_matches(scratch, pattern, *name, &match)) return true;
    return false;
}

/* As it was typed, but for `{}`. */
static const char *shown(sc_arena *arena, const char *pattern) {
    sc_text text = {.arena = arena};
    for (const char *at = pattern; *at; at++) {
        bool nameless = sc_starts_with(at, "{*");
        sc_text_append(&text, at + nameless, 1);
        at += nameless ? strcspn(at, "}") : 0;
    }
    return sc_text_string(&text);
}

static const char *nearest(sc_arena *arena, const char *name, const sc_strings *names) {
    sc_text text = {.arena = arena};
    sc_strings found = sc_nearest_words(arena, name, names, NEAREST);
    SC_EACH (const char *, word, &found) sc_text_printf(&text, "%s`%s`", text.size ? ", " : "", *word);
    return sc_format(arena, "its nearest names are %s; `show --alignment` lists all", sc_text_string(&text));
}

/* People write a plain pair of names either way round. A line that reads both ways follows the others. */
static void orient(sc_arena *arena, sc_given *given) {
    bool *may_turn = SC_NEW(arena, bool, given->lines.count),
         *must_turn = SC_NEW(arena, bool, given->lines.count), some_must = false, all_may = true;
    for (size_t i = 0; i < given->lines.count; i++) {
        const sc_map_line *line = &given->lines.items[i];
        all_may &= may_turn[i] = line->plain && names_any(line->name, &given->names);
        some_must |= must_turn[i] = may_turn[i] && !names_any(line->sources.items[0], &given->names);
    }
    for (size_t i = 0; i < given->lines.count; i++) {
        sc_map_line *line = &given->lines.items[i];
        if (!must_turn[i] && !(some_must && all_may)) continue;
        const char *theirs = line->name;
        line->name = line->sources.items[0];
        line->sources.items[0] = theirs;
        line->expression = shown(arena, theirs);
    }
}

void sc_placer_give(sc_placer *placer, const char *text, int world) {
    if (!text) return;
    sc_arena *arena = placer->arena;
    const sc_reference *reference = placer->reference;
    sc_given *given = placer->given = SC_NEW(arena, sc_given, 1);
    given->world = world;
    if (sc_map_text_parse(arena, text, &given->lines, &given->failure) != SC_OK) given->lines.count = 0;
    given->used = SC_NEW(arena, bool, given->lines.count);
    for (int rank = 0; rank < reference->layout.trace->world; rank++) {
        named_pieces all = names_of(arena, &reference->layout.ranks[rank]);
        SC_EACH (const named_piece, one, &all) {
            const char *name = one->name + (sc_starts_with(one->name, "module.") ? strlen("module.") : 0);
            if (!one->piece->map.count || sc_table_get(&given->wholes, sc_hash_string(name))) continue;
            sc_table_put(arena, &given->wholes, sc_hash_string(name),
                         &reference->wholes.items[one->piece->map.items[0].whole]);
            SC_PUSH(arena, &given->names, name);
        }
    }
    orient(arena, given);
}

static sc_shape squeezed(const sc_shape *shape) {
    sc_shape kept = {0};
    for (int axis = 0; axis < shape->axes; axis++)
        if (shape->size[axis] != 1) kept.size[kept.axes++] = shape->size[axis];
    return kept;
}

static bool same_but_for_ones(const sc_shape *a, const sc_shape *b) {
    sc_shape one = squeezed(a), other = squeezed(b);
    return sc_shape_equal(&one, &other);
}

/* One piece, and the line that speaks of it. */
typedef struct {
    const sc_map_line *line;
    const char *name;
    const sc_weight_view *view;
    sc_evaluation evaluation;
} claim;

/* A weight's own line comes before its module's, and a full name before one with wildcards. */
static int64_t closeness(const claim *c) {
    const sc_name_match *match = &c->evaluation.match;
    return -(int64_t)(strlen(match->rest) * INT16_MAX + match->wildcards.count);
}

static bool has_values(const sc_placer *placer, const sc_piece *piece) {
    return !piece->parameter->start.absent && sc_map_fits(placer->reference, piece, &piece->map);
}

static void take(sc_placer *placer, sc_piece *piece, const sc_weight_view *view) {
    piece->map = sc_view_map(placer->arena, view, piece->parameter);
    piece->placement = !has_values(placer, piece) ? SC_BY_SHAPE
                       : piece->constant          ? SC_BY_STRUCTURE
                                                  : SC_BY_VALUE;
}

/* The line does not say which shard. The values do, or else the ranks are taken to be in order. */
static void take_some_shard(sc_placer *placer, sc_piece *piece, const sc_weight_view *view, int axis,
                            int64_t rank) {
    if (sc_is_vector(sc_view_shape(view))) return; /* it follows its matrix */
    if (sc_place_by_value(placer, piece) &&
        sc_map_count(&piece->map, -1) == sc_tensor_count(sc_piece_start(piece))) {
        piece->placement = SC_BY_VALUE;
        return;
    }
    int64_t size = piece->parameter->whole.size[axis],
            first = rank % (sc_view_shape(view)->size[axis] / size) * size;
    take(placer, piece, sc_view_slice(placer->arena, view, axis, first, first + size, 1));
    piece->placement = SC_BY_GUESS;
}

static int64_t shard_number(const sc_piece *piece) {
    return SC_MAX(sc_json_integer(sc_json_get(piece->parameter->split, "index"), piece->record->rank), 0);
}

static void place(sc_placer *placer, sc_piece *piece, const claim *c) {
    SC_SCRATCH(scratch);
    const char *missing = c->evaluation.missing;
    if (!c->view) {
        refuse(placer->given, c->line,
               missing ? nearest(scratch, missing, &placer->given->names)
                       : "correct the line; docs/alignment.md has examples",
               "%s, for `%s`", c->evaluation.problem, c->name);
        return;
    }
    const sc_shape *own = &piece->parameter->whole, *theirs = sc_view_shape(c->view);
    int axis = sc_split_axis(own, theirs);
    bool alone = c->line->sources.count == 1, whole = same_but_for_ones(own, theirs),
         shard = alone && axis >= 0 && !sc_piece_declared(piece) &&
                 theirs->size[axis] % own->size[axis] == 0 &&
                 theirs->size[axis] / own->size[axis] <= placer->given->world;
    if (!whole && !shard) {
        const sc_weight_view *turned =
            sc_view_transpose(scratch, c->view, theirs->axes - 2, theirs->axes - 1);
        /* The search knows how a vocabulary is padded. */
        bool padded =
            c->line->plain && SC_MAX(axis, sc_split_axis(theirs, own)) == 0 && c->evaluation.source->table;
        if (!padded)
            refuse(
                placer->given, c->line,
                turned && sc_shape_equal(own, sc_view_shape(turned)) ? "add `.T` to transpose it"
                : axis >= 0
                    ? "take a part with `[FIRST:END]`, or each rank's own with `shard(NAME, COUNT, AXIS)`"
                    : "check the names and the axes; `show --alignment` lists the weights with their shapes",
                "`%s` has the shape %s in the test, and this line gives %s", c->name,
                sc_shape_text(scratch, own), sc_shape_text(scratch, theirs));
        return;
    }
    if (piece->placement == SC_UNPLACED && whole) take(placer, piece, c->view);
    if (piece->placement == SC_UNPLACED) take_some_shard(placer, piece, c->view, axis, shard_number(piece));
    if (piece->map.count) piece->given = c->line->line;
}

static bool agree(sc_arena *scratch, const sc_weight_view *a, const sc_weight_view *b) {
    const sc_shape *shape = sc_view_shape(a);
    if (!sc_shape_equal(shape, sc_view_shape(b))) return false;
    const sc_parameter all = {.start = {&(sc_tensor){.shape = *shape}, .first = -1}, .whole = *shape};
    sc_map one = sc_view_map(scratch, a, &all), other = sc_view_map(scratch, b, &all);
    for (int64_t i = 0, count = sc_shape_count(shape); i < count; i += 1 + count / SC_KEY_SAMPLES) {
        sc_place x = sc_map_find(&one, i), y = sc_map_find(&other, i);
        if (x.whole != y.whole || x.at != y.at) return false;
    }
    return true;
}

static void consider(sc_given *given, sc_arena *scratch, const named_piece *one, const sc_map_line *line,
                     claim *best) {
    claim c = {line, one->name, .evaluation = {&given->wholes, .shard = shard_number(one->piece)}};
    if (!sc_name_matches(scratch, line->name, one->name, &c.evaluation.match)) return;
    c.view = sc_map_evaluate(scratch, line->expression, &c.evaluation);
    if (c.evaluation.missing && *c.evaluation.match.rest)
        return; /* a module may have weights that the other lacks */
    given->used[line - given->lines.items] = true;
    if (!best->line || closeness(&c) > closeness(best) || (closeness(&c) == closeness(best) && !c.view))
        *best = c;
    else if (closeness(&c) == closeness(best) && best->view && !agree(scratch, best->view, c.view))
        refuse(given, line, "remove one of the two", "line %d gives `%s` another source", best->line->line,
               one->name);
}

void sc_place_given(sc_placer *placer) {
    if (!placer->given) return;
    SC_SCRATCH(scratch);
    named_pieces all = names_of(scratch, &placer->by_id);
    claim *claims = SC_NEW(scratch, claim, placer->by_id.count);
    SC_EACH (const named_piece, one, &all)
        SC_EACH (const sc_map_line, line, &placer->given->lines)
            consider(placer->given, scratch, one, line, &claims[one->piece->parameter->id]);
    for (size_t id = 0; id < placer->by_id.count; id++)
        if (claims[id].line) place(placer, placer->by_id.items[id], &claims[id]);
}

static void check_sources(sc_arena *arena, sc_given *given, const sc_map_line *line) {
    SC_EACH (const char *, source, &line->sources) {
        if (names_any(*source, &given->names)) continue;
        const char *name = shown(arena, *source);
        refuse(given, line,
               names_any(line->name, &given->names)
                   ? sc_format(arena, "the test's name goes on the left; otherwise %s",
                               nearest(arena, name, &given->names))
                   : nearest(arena, name, &given->names),
               "the reference has no weight `%s`", name);
    }
}

static void check_against(sc_placer *placer, const sc_trace *test) {
    sc_arena *arena = placer->arena;
    sc_given *given = placer->given;
    sc_layout layout = sc_layout_new(arena, test);
    sc_strings names = {0};
    sc_table seen = {0};
    for (int rank = 0; rank < test->world; rank++) {
        placer->by_id = layout.ranks[rank];
        sc_place_given(placer);
        named_pieces all = names_of(arena, &layout.ranks[rank]);
        SC_EACH (const named_piece, one, &all)
            if (sc_table_add(arena, &seen, sc_hash_string(one->name))) SC_PUSH(arena, &names, one->name);
    }
    SC_EACH (const sc_map_line, line, &given->lines) {
        if (given->used[line - given->lines.items]) continue;
        const char *name = shown(arena, line->name);
        if (names_any(line->name, &names))
            refuse(given, line, "give each weight a line of its own",
                   "no weight in `%s` has a namesake in the reference's module", name);
        refuse(given, line, nearest(arena, name, &names), "the test has no weight `%s`", name);
    }
}

sc_status sc_map_check(const char *path, const char *text, const sc_trace *ref, const sc_trace *test,
                       sc_error *err) {
    if (!text) return SC_OK;
    SC_SCRATCH(scratch);
    sc_placer placer = sc_placer_new(scratch, sc_reference_build(scratch, ref));
    sc_placer_give(&placer, text, test ? test->world : 1);
    SC_EACH (const sc_map_line, line, &placer.given->lines) check_sources(scratch, placer.given, line);
    if (test && !placer.given->failure.status) check_against(&placer, test);
    if (!placer.given->failure.status) return SC_OK;
    *err = placer.given->failure;
    (void)snprintf(err->file, sizeof err->file, "%s", path);
    return err->status;
}
