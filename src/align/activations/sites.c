#include "align/activations/sites.h"

#include <stdlib.h>

#include "align/weights/align.h"
#include "align/weights/place.h"

const char *sc_module_name(const sc_module *module) {
    return *module->name ? module->name : module->class_name;
}

enum { KEY_HOLDS, KEY_OWNS, KEY_BEGINS, KEY_CHILD };

static uint64_t key_of(uint64_t type, uint64_t a, uint64_t b) {
    return sc_hash_pair(sc_hash_pair(type, a), b);
}

typedef struct {
    uint64_t set; /* of the wholes in and under the module */
    int count, lowest, highest;
} holding;

static holding *holdings_of(sc_arena *arena, const sc_record *record, const sc_pieces *pieces) {
    holding *held = SC_NEW(arena, holding, record->modules.count);
    SC_SCRATCH(scratch);
    sc_table seen = {0};
    SC_EACH (const sc_module, module, &record->modules)
        SC_EACH (const int, id, &module->parameters)
            SC_EACH (const sc_block, block, &pieces->items[*id]->map)
                for (int up = module->id; up >= 0; up = record->modules.items[up].parent) {
                    if (!sc_table_add(scratch, &seen, sc_hash_pair((uint64_t)up, (uint64_t)block->whole)))
                        break;
                    held[up].lowest = held[up].count++ ? SC_MIN(held[up].lowest, block->whole) : block->whole;
                    held[up].highest = SC_MAX(held[up].highest, block->whole);
                    held[up].set += sc_mix((uint64_t)block->whole + 1);
                }
    return held;
}

static const sc_piece *main_piece(const sc_module *module, const sc_pieces *pieces) {
    const sc_piece *best = NULL;
    SC_EACH (const int, id, &module->parameters) {
        const sc_piece *piece = pieces->items[*id];
        if (piece->map.count &&
            (!best || (sc_is_vector(&best->parameter->whole) && !sc_is_vector(&piece->parameter->whole))))
            best = piece;
    }
    return best;
}

static void add_own_keys(sc_arena *arena, sc_identity *identity, const sc_piece *piece) {
    identity->whole = piece->map.items[0].whole;
    SC_EACH (const sc_block, block, &piece->map) {
        uint64_t key = key_of(KEY_OWNS, (uint64_t)block->whole, identity->lookup);
        bool known = false;
        SC_EACH (const uint64_t, earlier, &identity->keys) known |= *earlier == key;
        if (!known) SC_PUSH(arena, &identity->keys, key);
        identity->fused |= block->whole != identity->whole;
    }
}

sc_identity *sc_identities(sc_arena *arena, const sc_layout *layout, int rank) {
    const sc_record *record = &layout->trace->ranks[rank];
    const sc_pieces *pieces = &layout->ranks[rank];
    const holding *held = holdings_of(arena, record, pieces);
    sc_identity *identities = SC_NEW(arena, sc_identity, record->modules.count);
    bool *takes_floats = SC_NEW(arena, bool, record->modules.count),
         *holds_deeper = SC_NEW(arena, bool, record->modules.count);
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries)
            if (entry->moment == SC_AT_FORWARD && !entry->output) takes_floats[entry->module] = true;
    SC_EACH (const sc_module, module, &record->modules)
        if (module->parent >= 0 && held[module->id].count) holds_deeper[module->parent] = true;
    SC_EACH (const sc_module, module, &record->modules) {
        sc_identity *identity = &identities[module->id];
        const sc_identity *parent = module->parent >= 0 ? &identities[module->parent] : NULL;
        const holding *own = &held[module->id];
        const sc_piece *piece = holds_deeper[module->id] ? NULL : main_piece(module, pieces);
        /* A tied weight serves two modules; what they take tells them apart. */
        *identity = (sc_identity){
            .lookup = !takes_floats[module->id], .whole = -1, .depth = parent ? parent->depth + 1 : 0};
        identity->last_inside = piece || !own->count ? -1 : own->highest;
        if (own->count)
            SC_PUSH(arena, &identity->keys, key_of(KEY_HOLDS, own->set, own->count <= 2 && identity->lookup));
        if (piece) add_own_keys(arena, identity, piece);
        /* Where experts are spread over ranks, their container holds less but starts alike. */
        else if (own->count && parent)
            SC_PUSH(arena, &identity->keys,
                    key_of(KEY_BEGINS, (uint64_t)own->lowest, sc_name_role(module->name)));
        const char *dot = strrchr(module->name, '.');
        for (size_t i = 0; !own->count && parent && i < parent->keys.count; i++)
            SC_PUSH(arena, &identity->keys,
                    key_of(KEY_CHILD, parent->keys.items[i], sc_hash_string(dot ? dot + 1 : module->name)));
        if (!own->count && !parent)
            SC_PUSH(arena, &identity->keys, key_of(KEY_CHILD, 0, sc_hash_string(sc_module_name(module))));
    }
    return identities;
}

typedef struct {
    const sc_entry *entry;
    const sc_identity *identity;
    uint64_t position; /* which of the module's tensors: moment, role, and which of its calls in a pass */
} mention;
typedef SC_VEC(mention) mentions;

static mentions mentions_of(sc_arena *arena, const sc_layout *layout, int step_number) {
    mentions all = {0};
    for (int rank = 0; rank < layout->trace->world; rank++) {
        const sc_step *step = sc_trace_step(layout->trace, rank, step_number);
        if (!step) continue;
        const sc_identity *identities = sc_identities(arena, layout, rank);
        sc_table calls_so_far = {0}, occurrences = {0};
        SC_EACH (const sc_entry, entry, &step->entries) {
            if ((entry->moment != SC_AT_FORWARD && entry->moment != SC_AT_BACKWARD) ||
                !sc_entry_counts(layout->trace, entry, false))
                continue;
            if (!sc_is_float(entry->tensor->dtype) || !sc_tensor_count(entry->tensor)) continue;
            int *occurrence = SC_TABLE_ITEM(
                arena, &occurrences, sc_hash_pair((uint64_t)entry->module, (uint64_t)entry->call), int);
            if (!*occurrence && entry->moment == SC_AT_BACKWARD) *occurrence = 1;
            if (!*occurrence)
                *occurrence = ++*SC_TABLE_ITEM(
                    arena, &calls_so_far, sc_hash_pair((uint64_t)entry->module, (uint64_t)entry->pass), int);
            SC_PUSH(arena, &all,
                    (mention){entry, &identities[entry->module],
                              key_of(entry->moment, entry->output, (uint64_t)*occurrence)});
        }
    }
    return all;
}

static sc_table by_key(sc_arena *arena, const mentions *all) {
    sc_table table = {0};
    SC_EACH (const mention, m, all)
        SC_EACH (const uint64_t, key, &m->identity->keys) {
            mentions *list = SC_TABLE_ITEM(arena, &table, sc_hash_pair(*key, m->position), mentions);
            SC_PUSH(arena, list, *m);
        }
    return table;
}

static int by_call(const void *a, const void *b) {
    const sc_entry *x = *(const sc_entry *const *)a, *y = *(const sc_entry *const *)b;
    return x->rank != y->rank ? x->rank - y->rank : x->call - y->call;
}

static void sort_by_call(sc_entries *entries) {
    if (entries->count) qsort((void *)entries->items, entries->count, sizeof(const sc_entry *), by_call);
}

static void number_turns(sc_arena *arena, sc_counterpart *counterpart) {
    sort_by_call(&counterpart->entries);
    const sc_entry *const *entries = counterpart->entries.items;
    int turn = 0;
    for (size_t i = 0; i < counterpart->entries.count; i++) {
        turn = i && entries[i]->rank == entries[i - 1]->rank ? turn + 1 : 0;
        SC_PUSH(arena, &counterpart->turns, turn);
    }
}

static uint64_t depth_bit(const mention *m) { return (uint64_t)1 << m->identity->depth % 64; }

/* A pipeline stage's part of a container begins as the whole one does, but ends elsewhere. So does a list of
 * stages that begins with this stage. */
static uint64_t depths_that_end_alike(const mention *own, const mentions *list) {
    uint64_t depths = 0;
    SC_EACH (const mention, m, list)
        if (own->identity->last_inside < 0 || m->identity->last_inside < 0 ||
            m->identity->last_inside == own->identity->last_inside)
            depths |= depth_bit(m);
    return depths;
}

/* A model that is given labels returns its loss first, and otherwise its logits. */
static bool only_the_test_returns_a_loss(const mention *own, const mentions *list) {
    bool loss = false;
    SC_EACH (const mention, m, list) {
        if (sc_shape_last(&m->entry->tensor->shape) == sc_shape_last(&own->entry->tensor->shape))
            return false;
        loss |= !m->entry->tensor->shape.axes;
    }
    return loss && own->identity->depth == 0;
}

static void find_counterparts(sc_arena *arena, sc_site *site, const mention *own, const sc_table *test) {
    sc_table seen = {0};
    sc_ids depths = {0};
    SC_EACH (const uint64_t, key, &own->identity->keys) {
        const mentions *list = sc_table_get(test, sc_hash_pair(*key, own->position));
        if (!list || only_the_test_returns_a_loss(own, list)) continue;
        uint64_t fitting = site->output ? depths_that_end_alike(own, list) : UINT64_MAX;
        SC_EACH (const mention, m, list) {
            if (!(fitting & depth_bit(m))) continue;
            /* One input gradient of a fused layer is the sum of several of the reference's. */
            if (site->backward && !site->output && m->identity->fused) continue;
            if (!sc_table_add(arena, &seen, (uintptr_t)m->entry)) continue;
            size_t at = 0;
            while (at < depths.count && depths.items[at] != m->identity->depth) at++;
            if (at == depths.count) {
                SC_PUSH(arena, &depths, m->identity->depth);
                SC_PUSH(arena, &site->test, (sc_counterpart){0});
            }
            SC_PUSH(arena, &site->test.items[at].entries, m->entry);
        }
    }
    SC_EACH (sc_counterpart, counterpart, &site->test) number_turns(arena, counterpart);
}

static uint64_t site_key(const mention *m) {
    uint64_t first = m->identity->keys.count ? m->identity->keys.items[0] : (uintptr_t)m->identity;
    return key_of(first, m->position, (uint64_t)m->identity->depth);
}

bool sc_is_ranks_copy(sc_arena *arena, sc_table *holders, uint64_t place, const sc_entry *entry) {
    uint64_t key = sc_hash_pair(place, entry->hash);
    const sc_entry *first = sc_table_get(holders, key);
    if (!first) sc_table_put(arena, holders, key, (void *)entry);
    return first && first->rank != entry->rank;
}

static sc_table entries_by_site(sc_arena *arena, const mentions *all) {
    sc_table table = {0}, holders = {0};
    SC_EACH (const mention, m, all) {
        sc_entries *list = SC_TABLE_ITEM(arena, &table, site_key(m), sc_entries);
        if (!sc_is_ranks_copy(arena, &holders, site_key(m), m->entry)) SC_PUSH(arena, list, m->entry);
    }
    return table;
}

static void link_enclosing(sc_sites *sites) {
    SC_SCRATCH(scratch);
    sc_table next_output = {0}; /* by module */
    for (size_t i = sites->count; i-- > 0;) {
        sc_site *site = &sites->items[i];
        if (site->backward) continue;
        const sc_module *modules = site->record->modules.items;
        for (int up = site->module->parent; up >= 0 && site->enclosing < 0; up = modules[up].parent) {
            const sc_site *later = sc_table_get(&next_output, (uintptr_t)&modules[up]);
            if (later) site->enclosing = (int)(later - sites->items);
        }
        if (site->output && site->test.count)
            sc_table_put(scratch, &next_output, (uintptr_t)site->module, site);
    }
}

static int64_t size_of(const sc_site *site) { return sc_tensor_count(site->ref.items[0]->tensor); }

static void mark_losses(sc_sites *sites) {
    const sc_site *last = NULL;
    SC_EACH (const sc_site, site, sites)
        if (!site->backward && site->output && site->whole >= 0) last = site;
    SC_EACH (sc_site, site, sites) {
        site->is_loss = size_of(site) == 1;
        for (const sc_site *later = last; later && later < sites->items + sites->count && !later->backward;
             later++)
            site->is_loss |=
                later->module == site->module && later->output && site->output &&
                SC_LOSS_SHRINKS * size_of(later) <= size_of(last) &&
                size_of(later) <= size_of(last) / sc_shape_last(&last->ref.items[0]->tensor->shape);
    }
}

sc_sites sc_sites_of(sc_arena *arena, const sc_reference *reference, const sc_layout *twin,
                     const sc_layout *test, int step) {
    mentions refs = mentions_of(arena, &reference->layout, step), tests = mentions_of(arena, test, step),
             twins = {0};
    if (twin) twins = mentions_of(arena, twin, step);
    sc_table ref_entries = entries_by_site(arena, &refs), twin_entries = entries_by_site(arena, &twins),
             test_by_key = by_key(arena, &tests), made = {0};
    sc_sites sites = {0};
    for (int backward = 0; backward < 2; backward++)
        SC_EACH (const mention, m, &refs) {
            if ((m->entry->moment == SC_AT_BACKWARD) != backward || !sc_table_add(arena, &made, site_key(m)))
                continue;
            const sc_record *record = &reference->layout.trace->ranks[m->entry->rank];
            sc_site site = {.record = record,
                            .module = &record->modules.items[m->entry->module],
                            .backward = backward,
                            .output = m->entry->output,
                            .lookup = m->identity->lookup,
                            .whole = m->identity->whole,
                            .last_inside = m->identity->last_inside,
                            .enclosing = -1,
                            .ref = *SC_TABLE_ITEM(arena, &ref_entries, site_key(m), sc_entries),
                            .twin = *SC_TABLE_ITEM(arena, &twin_entries, site_key(m), sc_entries)};
            sort_by_call(&site.ref);
            sort_by_call(&site.twin);
            find_counterparts(arena, &site, m, &test_by_key);
            SC_PUSH(arena, &sites, site);
        }
    link_enclosing(&sites);
    mark_losses(&sites);
    return sites;
}
