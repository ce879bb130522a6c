/* Aligns a whole run. Where values leave a choice, the gradient makes it. */
#include <math.h>

#include "align/weights/align.h"
#include "align/weights/given.h"
#include "align/weights/sketch.h"
#include "base/progress.h"

typedef struct {
    sc_arena *arena;
    const sc_reference *reference;
    sc_layout *layout;
    sc_piece *piece;
    int step;
    sc_map best;
    double best_cosine;
} choice;

static double cosine_under(const choice *c, const sc_map *map, int whole) {
    SC_SCRATCH(scratch);
    sc_piece tried = *c->piece;
    tried.map = *map;
    sc_parts parts = {0};
    sc_piece_parts(scratch, c->layout, &tried, SC_AT_GRAD, c->step, &parts);
    sc_values ref;
    sc_diff total = {0};
    if (sc_whole_values(scratch, c->reference, whole, SC_AT_GRAD, c->step, &ref))
        SC_EACH (const sc_part, part, &parts) {
            sc_diff diff = sc_map_measure(&part->map, whole, &ref, &part->values);
            sc_diff_add(&total, &diff);
        }
    double norms = sqrt(total.ref2) * sqrt(sc_diff_test2(&total));
    return norms > 0 ? (total.ref2 + total.diff_ref) / norms : 0;
}

static void consider(choice *c, sc_map map, int whole) {
    double cosine = map.count ? cosine_under(c, &map, whole) : 0;
    if (cosine <= c->best_cosine) return;
    c->best = map;
    c->best_cosine = cosine;
}

static void consider_shards(choice *c, const sc_whole *whole) {
    for (int64_t index = 0; index < SC_MOST_GRADIENT_SHARDS; index++) {
        sc_map map = sc_map_shard(c->arena, whole, &sc_piece_start(c->piece)->shape, index);
        if (!map.count) return;
        if (sc_map_fits(c->reference, c->piece, &map)) consider(c, map, whole->index);
    }
}

/* The cosine that unrelated vectors of so few values pass about once in 100,000 tries. */
static double beyond_chance(int64_t count) {
    return count < 2 ? 1 : sqrt(1 - pow(SC_CHANCE_MATCH, 2 / (double)(count - 1)));
}

static bool is_namesake(const choice *c, const sc_piece *piece, int whole) {
    return sc_equal(piece->parameter->name, c->reference->wholes.items[whole].name);
}

static void choose_by_gradient(choice *c, int whole) {
    const sc_whole *wholes = c->reference->wholes.items;
    const sc_ids *alike = sc_wholes_like(c->reference, wholes[whole].hash);
    bool alone = sc_map_count(&c->piece->map, whole) == sc_map_count(&c->piece->map, -1);
    bool shard = alone && !c->piece->parameter->sketched && !sc_piece_declared(c->piece) &&
                 sc_split_axis(&sc_piece_start(c->piece)->shape, &wholes[whole].start.tensor.shape) >= 0 &&
                 (c->piece->placement == SC_BY_GUESS ||
                  wholes[whole].start.tensor.shape.axes > 2); /* stacked experts may be equal */
    if ((alike->count < 2 && !shard) || alike->count > SC_MOST_EQUAL_WEIGHTS) return;
    double present = cosine_under(c, &c->piece->map, whole);
    if (present > 1 - SC_SETTLED_MISFIT) return;
    c->best = c->piece->map;
    c->best_cosine = fmax(1 - SC_SAME_MISFIT, 1 - SC_CLEARLY_BETTER * (1 - present));
    if (!shard && is_namesake(c, c->piece, whole))
        c->best_cosine = fmax(c->best_cosine, beyond_chance(sc_map_count(&c->piece->map, whole)));
    SC_EACH (const int, equal, alike) {
        if (*equal != whole && !sc_map_count(&c->piece->map, *equal))
            consider(c, sc_map_retarget(c->arena, &c->piece->map, whole, *equal), *equal);
        if (shard) consider_shards(c, &wholes[*equal]);
    }
    c->piece->map = c->best;
}

/* A constant piece that nothing placed, as when a stage holds only a norm or every name differs. */
static void place_by_gradient(choice *c) {
    c->best = (sc_map){0};
    c->best_cosine = 1 - SC_SAME_MISFIT;
    const sc_parameter *parameter = c->piece->parameter;
    SC_EACH (const sc_whole, whole, &c->reference->wholes) {
        if (!whole->constant) continue;
        if (!sc_piece_declared(c->piece)) consider_shards(c, whole);
        if (sc_whole_count(whole) != sc_shape_count(&parameter->whole)) continue;
        sc_map map = sc_map_declared(c->arena, whole->index, &parameter->whole, &parameter->start);
        if (sc_map_fits(c->reference, c->piece, &map)) consider(c, map, whole->index);
    }
    c->piece->map = c->best;
    if (c->best.count) c->piece->placement = SC_BY_STRUCTURE;
}

/* The first step with a gradient that is not zero. */
static int first_gradient_step(const sc_piece *piece) {
    SC_EACH (const sc_entry *const, entry, &piece->tensors)
        if ((*entry)->moment == SC_AT_GRAD && ((*entry)->sketch || !sc_is_constant((*entry)->tensor)))
            return (*entry)->step;
    return 0;
}

static void refine(choice *c) {
    sc_piece *piece = c->piece;
    c->step = first_gradient_step(piece);
    if (!c->step || (piece->given && piece->placement != SC_BY_GUESS)) return;
    if (!piece->map.count && piece->constant) place_by_gradient(c);
    SC_SCRATCH(scratch);
    sc_table seen = {0};
    for (size_t i = 0; i < piece->map.count; i++) {
        int whole = piece->map.items[i].whole;
        if (!sc_table_get(&seen, (uint64_t)whole)) choose_by_gradient(c, whole);
        sc_table_put(scratch, &seen, (uint64_t)piece->map.items[SC_MIN(i, piece->map.count - 1)].whole,
                     piece);
    }
}

/* A fault can make a gradient look like a neighbour's, as along a residual stream. That neighbour's own piece
 * then fits clearly better; or it is wrong too, and no other place has drawn it from its namesake. */
static bool another_fits_better(choice c, const sc_pieces *pieces, bool left_its_namesake) {
    const sc_piece *moved = c.piece;
    int whole = moved->map.items[0].whole;
    c.step = first_gradient_step(moved);
    double misfit = 1 - cosine_under(&c, &moved->map, whole);
    SC_EACH (sc_piece *const, other, pieces) {
        c.piece = *other;
        if (*other != moved && sc_map_count(&c.piece->map, whole) &&
            sc_map_region(&c.piece->map, whole) == sc_map_region(&moved->map, whole) &&
            (1 - cosine_under(&c, &c.piece->map, whole) < SC_CLEARLY_BETTER * misfit ||
             (left_its_namesake && is_namesake(&c, c.piece, whole) &&
              cosine_under(&c, &c.piece->map, whole) > 0)))
            return true;
    }
    return false;
}

static void refine_rank(choice c, const sc_pieces *pieces) {
    SC_SCRATCH(scratch);
    sc_map *before = SC_NEW(scratch, sc_map, pieces->count);
    for (size_t i = 0; i < pieces->count; i++) {
        c.piece = pieces->items[i];
        before[i] = c.piece->map;
        refine(&c);
    }
    for (size_t i = 0; i < pieces->count; i++) {
        c.piece = pieces->items[i];
        if (before[i].count && before[i].items[0].whole != c.piece->map.items[0].whole &&
            another_fits_better(c, pieces, is_namesake(&c, c.piece, before[i].items[0].whole)))
            c.piece->map = before[i];
    }
}

sc_layout sc_align(sc_arena *arena, const sc_reference *reference, const sc_trace *test, unsigned fusions) {
    sc_layout layout = sc_layout_new(arena, test);
    sc_placer placer = sc_placer_new(arena, reference);
    sc_placer_give(&placer, test->map, test->world);
    for (int rank = 0; rank < test->world; rank++) {
        sc_progress("aligning ranks", (size_t)rank, (size_t)test->world);
        SC_EACH (sc_piece *, piece, &layout.ranks[rank]) sc_place_as_recorded(arena, reference, *piece);
        sc_place_rank(&placer, &layout.ranks[rank]);
        refine_rank((choice){.arena = arena, .reference = reference, .layout = &layout}, &layout.ranks[rank]);
        sc_record_release(&test->ranks[rank]);
    }
    sc_pair_the_rest(&placer, &layout, fusions);
    sc_layout_index(arena, &layout, reference);
    return layout;
}
