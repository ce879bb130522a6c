#include "check/pinning.h"

#include <math.h>

#include "align/activations/batch.h"
#include "align/weights/align.h"
#include "align/weights/sketch.h"
#include "judge/parts.h"
#include "judge/settings.h"

typedef struct {
    sc_arena *arena;
    const sc_reference *source;
    const sc_layout *target;
    const sc_layout *test; /* when the target is the reference itself */
    unsigned wanted;
    sc_text out;
    sc_pinning result;
} pinner;

static void put_map(pinner *p, const sc_piece *piece) {
    sc_json_open(&p->out, "map", '[');
    SC_EACH (const sc_block, b, &piece->map) {
        const int64_t numbers[] = {b->whole,      b->rows, b->columns,       b->first,
                                   b->row_stride, b->at,   b->at_row_stride, b->at_column_stride};
        sc_json_put_integers(&p->out, NULL, numbers, SC_COUNT(numbers));
    }
    sc_json_close(&p->out, ']');
}

static bool is_padding(const sc_piece *piece, int64_t index, const uint8_t *covered) {
    sc_place place = sc_map_find(&piece->map, index);
    return place.whole < 0 || (covered && !(covered[place.at / 8] >> place.at % 8 & 1));
}

/* Which elements of a piece's whole the test has, or NULL if it has all or none of them. */
static const uint8_t *covered_by(sc_arena *scratch, const pinner *p, const sc_layout *test,
                                 const sc_piece *piece) {
    const sc_whole *whole = &p->source->wholes.items[piece->map.items[0].whole];
    const uint8_t *covered = NULL;
    sc_parts parts = sc_whole_parts(scratch, test, whole->index, SC_AT_START, 0);
    int64_t count = sc_parts_cover(scratch, &parts, whole, &covered);
    return (count || whole->table) && count < sc_whole_count(whole) ? covered : NULL;
}

/* Padding is the last lines of a matrix, on one of its two axes. */
static void put_padding(pinner *p, const sc_piece *piece) {
    const sc_shape *shape = &sc_piece_start(piece)->shape;
    if (shape->axes != 2 || !sc_shape_count(shape) || !piece->used || (p->test && !piece->map.count)) return;
    SC_SCRATCH(scratch);
    const uint8_t *covered = p->test ? covered_by(scratch, p, p->test, piece) : NULL;
    int axis = is_padding(piece, (shape->size[0] - 1) * shape->size[1], covered) ? 0 : 1;
    int64_t real = shape->size[axis], step = axis ? 1 : shape->size[1];
    while (real > 0 && is_padding(piece, (real - 1) * step, covered)) real--;
    if (real == shape->size[axis]) return;
    p->result.pinned |= SC_PIN_PADDING;
    sc_json_open(&p->out, "padding", '{');
    sc_text_printf(&p->out, "\"axis\": %d, \"masked\": [[%lld, %lld]]}", axis, (long long)real,
                   (long long)(shape->size[axis] - real));
}

static void put_optimizer_settings(pinner *p, const sc_piece *piece) {
    sc_json_open(&p->out, "settings", '[');
    for (int step = 1; step <= p->target->trace->steps; step++) {
        const sc_optimizer_group *theirs =
                                     sc_group_of_whole(&p->source->layout, piece->map.items[0].whole, step),
                                 *ours = sc_group_of(piece, step);
        bool any = false;
        SC_JSON_EACH (setting, ours && theirs ? theirs->settings : NULL) {
            const sc_json *own = sc_json_get(ours->settings, setting->key);
            if (!own || !sc_is_optimizer_setting(setting) || sc_settings_equal(setting, own)) continue;
            if (!any) sc_json_open(&p->out, NULL, '{');
            sc_json_put_value(&p->out, setting->key, setting);
            any = true;
        }
        if (any)
            sc_json_close(&p->out, '}');
        else
            sc_json_put_value(&p->out, NULL, NULL);
        p->result.pinned |= any ? SC_PIN_SETTINGS : 0;
    }
    sc_json_close(&p->out, ']');
}

static void put_parameters(pinner *p, int rank, bool weights) {
    sc_json_open(&p->out, "parameters", '[');
    SC_EACH (sc_piece *const, listed, &p->target->ranks[rank]) {
        const sc_piece *piece = *listed;
        sc_json_open(&p->out, NULL, '{');
        sc_json_put_integer(&p->out, "id", piece->parameter->id);
        sc_json_put_string(&p->out, "name", piece->parameter->name);
        if (weights) put_map(p, piece);
        if (weights)
            p->result.ambiguous |=
                piece->ambiguous |
                (piece->placement == SC_BY_GUESS && !piece->constant ? SC_AMBIGUOUS_ORDER : 0);
        if (p->wanted & SC_PIN_PADDING) put_padding(p, piece);
        if (p->wanted & SC_PIN_SETTINGS && piece->map.count) put_optimizer_settings(p, piece);
        sc_json_close(&p->out, '}');
    }
    sc_json_close(&p->out, ']');
}

static void put_modules(pinner *p, int rank, const sc_module_differences *differences) {
    const sc_module *open = NULL;
    sc_json_open(&p->out, "modules", '[');
    SC_EACH (const sc_module_difference, d, differences) {
        if (d->rank != rank || sc_is_buffer(d->theirs)) continue;
        if (d->test != open) {
            sc_text_add(&p->out, open ? "}}" : "");
            sc_json_open(&p->out, NULL, '{');
            sc_json_put_integer(&p->out, "id", d->test->id);
            sc_json_open(&p->out, "settings", '{');
        }
        open = d->test;
        sc_json_put_value(&p->out, d->theirs->key, d->theirs);
        p->result.pinned |= SC_PIN_SETTINGS;
        p->result.loss_settings = true;
    }
    sc_text_add(&p->out, open ? "}}]" : "]");
}

static void put_run_settings(pinner *p) {
    const sc_trace *source = p->source->layout.trace, *target = p->target->trace;
    double theirs = sc_trace_step(source, 0, 1)->max_norm, ours = sc_trace_step(target, 0, 1)->max_norm;
    if (isfinite(theirs) && isfinite(ours) && theirs != ours) {
        sc_json_open(&p->out, "clip", '{');
        sc_json_put_number(&p->out, "max_norm", theirs);
        sc_json_close(&p->out, '}');
        p->result.pinned |= SC_PIN_SETTINGS;
    }
    sc_json_open(&p->out, "label", '{');
    SC_JSON_EACH (setting, sc_loss_settings(source)) {
        const sc_json *own = sc_json_get(sc_loss_settings(target), setting->key);
        if (!own || sc_settings_equal(setting, own) || sc_equal(setting->key, "ignore_index")) continue;
        sc_json_put_value(&p->out, setting->key, setting);
        p->result.pinned |= SC_PIN_SETTINGS;
        p->result.loss_settings = true;
    }
    sc_json_close(&p->out, '}');
}

static bool starts_elsewhere(const pinner *p) {
    SC_EACH (const sc_whole, whole, &p->source->wholes) {
        SC_SCRATCH(scratch);
        sc_parts parts = sc_start_parts(scratch, p->target, whole->index);
        if (sc_start_error(scratch, p->source, p->target, whole, &parts) != 0) return true;
    }
    return false;
}

/* Numbers the ranks' batches, given the ranks in order. */
static int64_t data_rank(sc_arena *arena, const sc_batch *batch, sc_table *earlier, int rank) {
    uint64_t key = 1;
    SC_EACH (const sc_slot, slot, batch)
        if (!slot->local) key = sc_hash_pair(key, slot->rank_hashes[rank]);
    int64_t *number = SC_TABLE_ITEM(arena, earlier, key, int64_t);
    if (!*number) *number = (int64_t)earlier->count;
    return *number - 1;
}

static sc_pinning write_pins(pinner *p) {
    const sc_trace *source = p->source->layout.trace, *target = p->target->trace;
    bool weights = p->wanted & SC_PIN_WEIGHTS && !source->outlined && (p->test || starts_elsewhere(p));
    const sc_batch_pins *batches =
        p->wanted & SC_PIN_BATCHES ? sc_batch_pins_new(p->arena, source, target, p->test) : NULL;
    sc_module_differences differences = {0};
    sc_batch first_batch = sc_batch_of(p->arena, target, 1, false);
    sc_table earlier = {0};
    p->result.pinned = weights ? SC_PIN_WEIGHTS : 0;
    sc_json_open(&p->out, NULL, '{');
    sc_json_put_string(&p->out, "source", sc_path_absolute(p->arena, source->folder));
    if (p->wanted & SC_PIN_SETTINGS) {
        differences = sc_differing_modules(p->arena, p->source, p->target);
        put_run_settings(p);
    }
    sc_json_open(&p->out, "ranks", '[');
    for (int rank = 0; rank < target->world; rank++) {
        sc_json_open(&p->out, NULL, '{');
        put_parameters(p, rank, weights);
        put_modules(p, rank, &differences);
        sc_json_put_integer(&p->out, "data_rank", data_rank(p->arena, &first_batch, &earlier, rank));
        if (batches) sc_batch_pins_put(batches, rank, &p->out, &p->result);
        sc_json_close(&p->out, '}');
    }
    sc_text_add(&p->out, "]}\n");
    p->result.text = p->out.data;
    return p->result;
}

/* A stage that holds layers 0 and 2 draws for the second what one rank draws for layer 1. Names tell, where
 * the test has every one of the reference's and so has not renumbered its layers. */
static bool values_contradict_names(sc_arena *arena, const sc_reference *reference, const sc_layout *layout) {
    bool *named = SC_NEW(arena, bool, reference->wholes.count), contradict = false;
    for (int rank = 0; rank < layout->trace->world; rank++)
        SC_EACH (sc_piece *const, piece, &layout->ranks[rank]) {
            const sc_ids *namesakes = sc_wholes_named(reference, (*piece)->parameter->name);
            if (namesakes->count != 1) continue;
            named[namesakes->items[0]] = true;
            contradict |= (*piece)->placement == SC_BY_VALUE && !(*piece)->given &&
                          !sc_map_count(&(*piece)->map, namesakes->items[0]);
        }
    SC_EACH (const sc_whole, whole, &reference->wholes) contradict &= named[whole->index] || !whole->used;
    return contradict;
}

sc_pinning sc_pin_test(sc_arena *arena, const sc_trace *source, const sc_trace *target, unsigned wanted,
                       unsigned fusions) {
    if (source->opaque || target->opaque) return (sc_pinning){0};
    const sc_reference *reference = sc_reference_build(arena, source);
    sc_layout layout = sc_align(arena, reference, target, fusions);
    if (layout.foreign || values_contradict_names(arena, reference, &layout))
        layout = sc_align(arena, reference, target, fusions | SC_IGNORE_VALUES);
    pinner p = {arena, reference, &layout, NULL, wanted, {.arena = arena}};
    SC_EACH (const sc_whole, whole, &reference->wholes) {
        SC_SCRATCH(scratch);
        p.result.source_padding |=
            whole->used && whole->first->map.count && covered_by(scratch, &p, &layout, whole->first);
    }
    return write_pins(&p);
}

sc_pinning sc_pin_reference(sc_arena *arena, const sc_trace *reference, const sc_trace *test, bool repeat) {
    const sc_reference *own = sc_reference_build(arena, reference);
    sc_layout layout = sc_align(arena, own, test, 0);
    return write_pins(&(pinner){arena,
                                own,
                                &own->layout,
                                &layout,
                                SC_PIN_PADDING | (repeat ? SC_PIN_WEIGHTS | SC_PIN_BATCHES : 0),
                                {.arena = arena}});
}
