/* A stack has one layer for each expert. A layer is one of the expert's matrices, or its gate and up
 * projections fused, and may be transposed. */
#include <stdlib.h>

#include "align/weights/align.h"
#include "align/weights/pairing.h"
#include "align/weights/views.h"

/* A name, cut at its last number: `experts.`, 3 and `.w1.weight`. */
typedef struct {
    const char *name, *after;
    size_t before; /* its length */
    int64_t number;
    const sc_shape *shape;
} member;

static bool cut_name(const char *name, const sc_shape *shape, member *out) {
    *out = (member){name, .shape = shape};
    for (const char *at = name; *at; at += strcspn(at, "."), at += *at == '.') {
        const char *digits = at + sc_unnumbered_length(at);
        char *end = NULL;
        if (*digits < '0' || *digits > '9') continue;
        out->number = strtoll(digits, &end, 10);
        out->before = (size_t)(digits - name);
        out->after = end;
    }
    return out->after && out->number < INT32_MAX && shape->axes == 2;
}

static bool same_list(const member *a, const member *b) {
    return a->before == b->before && strncmp(a->name, b->name, a->before) == 0;
}

/* The matrices of one expert that are still to be paired, in the order of calls. */
typedef struct {
    member items[SC_LOOK_AHEAD];
    int count;
} expert;

static void add_if_own(expert *e, const member *m) {
    bool own = !e->count || (same_list(e->items, m) && e->items[0].number == m->number);
    if (own && e->count < SC_LOOK_AHEAD) e->items[e->count++] = *m;
}

typedef struct {
    const member *parts[2]; /* the second is NULL unless they are fused */
    bool turned;
} fit;

static fit fit_as(const expert *e, const sc_shape *stack, bool turned) {
    int64_t rows = stack->size[1 + turned], columns = stack->size[2 - turned];
    for (const member *m = e->items; m < e->items + e->count; m++) {
        if (m->shape->size[1] != columns) continue;
        if (m->shape->size[0] == rows) return (fit){{m}, turned};
        for (const member *other = m + 1; 2 * m->shape->size[0] == rows && other < e->items + e->count;
             other++)
            if (sc_shape_equal(other->shape, m->shape)) return (fit){{m, other}, turned};
    }
    return (fit){{NULL}};
}

/* A transposed up projection has the shape of a down projection. So the first stack is taken to hold the
 * first matrix, and the others to lie as that one does. */
static fit fit_of(sc_pairing *p, const expert *e, const sc_shape *stack) {
    fit upright = fit_as(e, stack, false), turned = fit_as(e, stack, true);
    bool turn = p->stacks ? p->stacks == SC_STACKS_TURNED
                          : turned.parts[0] == e->items && upright.parts[0] != e->items;
    fit found = !upright.parts[0] || (turn && turned.parts[0]) ? turned : upright;
    if (found.parts[0]) p->stacks = found.turned ? SC_STACKS_TURNED : SC_STACKS_UPRIGHT;
    if (found.parts[1] && p->fusions & SC_OTHER_QKV_SPLIT)
        return (fit){{found.parts[1], found.parts[0]}, found.turned};
    return found;
}

static bool interleaved(const sc_pairing *p) { return p->fusions & SC_OTHER_GATE_SPLIT; }

static void take(sc_pairing *p, sc_piece *piece, const sc_weight_view *view, const fit *f) {
    if (!view || !sc_shape_equal(sc_view_shape(view), &piece->parameter->whole)) return;
    piece->map = sc_view_map(p->arena, view, piece->parameter);
    piece->ambiguous |= SC_AMBIGUOUS_ORDER | (f->parts[1] ? SC_AMBIGUOUS_FUSION : 0);
    SC_EACH (const sc_block, block, &piece->map)
        p->fillings[block->whole].filled += block->rows * block->columns;
}

static const sc_whole *whole_of(const sc_pairing *p, const member *m, int64_t number) {
    const char *name =
        sc_format(p->arena, "%.*s%lld%s", (int)m->before, m->name, (long long)number, m->after);
    const sc_ids *named = sc_wholes_named(p->reference, name);
    return named->count ? &p->reference->wholes.items[named->items[0]] : NULL;
}

static const sc_weight_view *layer_of(const sc_pairing *p, const fit *f, int64_t number) {
    sc_weight_views parts = {0};
    for (int i = 0; i < 2 && f->parts[i]; i++) {
        const sc_whole *whole = whole_of(p, f->parts[i], number);
        SC_PUSH(p->arena, &parts, whole ? sc_view_of(p->arena, whole) : NULL);
    }
    const sc_weight_view *layer = sc_view_cat(p->arena, &parts, 0);
    if (layer && interleaved(p))
        layer = sc_view_reshape(p->arena, sc_view_stack(p->arena, &parts, 1), sc_view_shape(layer));
    return f->turned ? sc_view_transpose(p->arena, layer, 0, 1) : layer;
}

static expert open_expert(const sc_pairing *p, const sc_piece *piece, int passed) {
    expert e = {0};
    member m;
    SC_EACH (const sc_whole, whole, &p->reference->wholes)
        if (sc_is_open(p, piece, whole) && cut_name(whole->name, &whole->start.tensor.shape, &m) &&
            passed-- <= 0)
            add_if_own(&e, &m);
    return e;
}

/* The test stacks. Ranks that declare nothing take the experts in turn. */
static void pair_stack(sc_pairing *p, sc_piece *piece) {
    const sc_shape *stack = &piece->parameter->whole;
    expert e;
    fit f = {{NULL}};
    for (int passed = 0; passed < SC_LOOK_AHEAD && !f.parts[0]; passed++) { /* such as a router's */
        e = open_expert(p, piece, passed);
        f = fit_of(p, &e, stack);
    }
    if (!f.parts[0]) return;
    int64_t first = 0;
    const sc_whole *whole = sc_piece_declared(piece) ? NULL : whole_of(p, f.parts[0], first);
    while (whole && !sc_is_open(p, piece, whole)) whole = whole_of(p, f.parts[0], ++first);
    sc_weight_views layers = {0};
    for (int64_t i = 0; i < stack->size[0]; i++) SC_PUSH(p->arena, &layers, layer_of(p, &f, first + i));
    take(p, piece, sc_view_stack(p->arena, &layers, 0), &f);
    for (int i = 0; piece->map.count && i < 2 && f.parts[i]; i++)
        for (int64_t number = 0; (whole = whole_of(p, f.parts[i], number)); number++)
            p->fillings[whole->index].last_rank = piece->record->rank;
}

static bool is_waiting(const sc_piece *piece, const member *like, member *out) {
    return !piece->map.count && !piece->constant &&
           cut_name(piece->parameter->name, &piece->parameter->whole, out) && same_list(like, out);
}

/* Deals one stack out to all experts of a list. Ranks that count theirs from 0 take them in turn. */
static bool deal_stack(sc_pairing *p, const member *own, const sc_whole *whole) {
    const sc_shape *stack = &whole->start.tensor.shape;
    int64_t lowest = own->number, highest = own->number;
    expert e = {0};
    member m;
    SC_EACH (sc_piece *const, piece, &p->placer->in_order) {
        if (!is_waiting(*piece, own, &m)) continue;
        add_if_own(&e, &m);
        lowest = SC_MIN(lowest, m.number);
        highest = SC_MAX(highest, m.number);
    }
    fit f = highest < stack->size[0] ? fit_of(p, &e, stack) : (fit){{NULL}};
    int64_t filled = p->fillings[whole->index].filled,
            first = lowest || highest + 1 == stack->size[0] ? 0 : filled / (stack->size[1] * stack->size[2]);
    SC_EACH (sc_piece *const, piece, &p->placer->in_order)
        for (int i = 0; i < 2 && f.parts[i]; i++) {
            if (!is_waiting(*piece, own, &m) || !sc_equal(m.after, f.parts[i]->after)) continue;
            const sc_weight_view *view =
                sc_view_select(p->arena, sc_view_of(p->arena, whole), 0, first + m.number);
            int64_t rows = m.shape->size[0];
            if (f.turned) view = sc_view_transpose(p->arena, view, 0, 1);
            if (f.parts[1])
                view = interleaved(p) ? sc_view_slice(p->arena, view, 0, i, 2 * rows, 2)
                                      : sc_view_slice(p->arena, view, 0, i * rows, (i + 1) * rows, 1);
            take(p, *piece, view, &f);
            sc_settle(p, *piece, sc_start_hash(&(*piece)->parameter->start));
        }
    return p->fillings[whole->index].filled > filled;
}

void sc_pair_stacked(sc_pairing *p, sc_piece *piece) {
    member own;
    if (piece->parameter->whole.axes == 3) pair_stack(p, piece);
    if (!cut_name(piece->parameter->name, &piece->parameter->whole, &own)) return;
    /* Layers are numbered too, so a stack must come next, unless the name tells. */
    int chances = sc_names_an_expert(own.name) ? SC_LOOK_AHEAD : 1;
    SC_EACH (const sc_whole, whole, &p->reference->wholes) {
        if (piece->map.count || !chances) return;
        if (sc_is_open(p, piece, whole))
            chances -= whole->start.tensor.shape.axes != 3 || !deal_stack(p, &own, whole);
    }
}
