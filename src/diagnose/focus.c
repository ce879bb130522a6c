/* With sketches: which modules a second recording should keep in full. */
#include "diagnose/diagnose.h"

/* How many wholes, in the order of calls, are kept before and after a suspect one. */
enum { BEFORE = 3, AFTER = 4, MOST_BEFORE = 12, AFTER_OUTPUT = 2 };

typedef struct {
    const sc_facts *facts;
    sc_ids wholes;
    int step;
} suspects;

static void suspect(suspects *all, int first, int last, int step) {
    for (int whole = SC_MAX(first, 0); whole <= SC_MIN(last, all->facts->wholes - 1); whole++)
        SC_PUSH(all->facts->arena, &all->wholes, whole);
    all->step = step;
}

static void suspect_origin(suspects *all, const sc_origin *o) {
    int latest = 0, right = 0, wholes = all->facts->wholes;
    int block = sc_is_bypassed(o) ? all->facts->blocks.of[o->whole].first : -1;
    for (int whole = block; block >= 0 && whole < wholes; whole++)
        if (all->facts->blocks.of[whole].first == block) suspect(all, whole, whole, o->step);
    if (block >= 0) return;
    for (int i = 0; i <= o->site; i++) {
        latest = SC_MAX(latest, SC_MAX(o->sites.items[i].whole, o->sites.items[i].last_inside));
        if (o->seen[i].type == SC_COPIES) right = latest;
    }
    if (o->source == SC_FROM_FORWARD)
        suspect(all, SC_MAX(right - BEFORE, latest - MOST_BEFORE), latest + AFTER_OUTPUT, o->step);
    if (o->source == SC_FROM_LOSS) suspect(all, wholes - 1 - BEFORE, wholes, o->step);
    if (o->source == SC_FROM_GRADIENT) suspect(all, o->whole - BEFORE, o->whole + AFTER, o->step);
}

/* Marks the modules that hold a suspect, those around them, and their children that hold no weights. The
 * root's output may be all the logits, so it is kept only near the end. */
static void mark_modules(const sc_record *record, const bool *holds_suspect, bool with_root, bool *marked,
                         bool *weighty) {
    for (size_t id = record->modules.count; id-- > 0;) { /* parents come first */
        const sc_module *module = &record->modules.items[id];
        weighty[id] |= module->parameters.count > 0;
        SC_EACH (const int, held, &module->parameters) marked[id] |= holds_suspect[*held];
        if (module->parent < 0) continue;
        weighty[module->parent] |= weighty[id];
        marked[module->parent] |= marked[id];
    }
    SC_EACH (const sc_module, module, &record->modules)
        marked[module->id] |= module->parent >= 0 && !weighty[module->id] && marked[module->parent];
    SC_EACH (const sc_module, module, &record->modules)
        marked[module->id] &= module->parent >= 0 || with_root || module->parameters.count;
}

static const char *names_of(sc_arena *arena, const suspects *all, const sc_layout *layout) {
    const sc_facts *facts = all->facts;
    sc_text names = {.arena = arena};
    sc_table listed = {0};
    for (int rank = 0; rank < layout->trace->world; rank++) {
        const sc_record *record = &layout->trace->ranks[rank];
        bool *holds_suspect = SC_NEW(facts->arena, bool, record->parameters.count), at_the_end = false;
        bool *marked = SC_NEW(facts->arena, bool, 2 * record->modules.count);
        SC_EACH (const int, whole, &all->wholes) {
            at_the_end |= *whole == facts->wholes - 1;
            SC_EACH (sc_piece *const, piece, &layout->ranks[rank])
                holds_suspect[(*piece)->parameter->id] |= sc_map_count(&(*piece)->map, *whole) > 0;
        }
        mark_modules(record, holds_suspect, at_the_end, marked, marked + record->modules.count);
        SC_EACH (const sc_module, module, &record->modules)
            if (marked[module->id] && sc_table_add(facts->arena, &listed, sc_hash_string(module->name)))
                sc_text_printf(&names, "%s\n", module->name);
    }
    return names.data;
}

sc_focus sc_focus_for(sc_arena *arena, const sc_facts *facts, const sc_finding *cause) {
    suspects all = {facts};
    for (int whole = 0; whole < facts->wholes; whole++)
        if (facts->same_start && !facts->starts[whole].sketches_fit) suspect(&all, whole, whole, 0);
    if (facts->origin && facts->origin->by_sketches) suspect_origin(&all, facts->origin);
    bool names_a_weight = cause->tensor && cause->phase != SC_PHASE_INIT && cause->answer != SC_SETUP &&
                          (cause->phase == SC_PHASE_UPDATE || cause->kind == SC_KIND_UNEXPLAINED);
    if (!all.wholes.count && names_a_weight)
        SC_EACH (const int, whole, sc_wholes_named(facts->reference, cause->tensor))
            suspect(&all, *whole, *whole, (int)cause->step);
    if (!all.wholes.count) return (sc_focus){0};
    return (sc_focus){names_of(arena, &all, &facts->reference->layout), names_of(arena, &all, &facts->layout),
                      all.step};
}
