#include "align/activations/returned.h"

#include <ctype.h>

static bool is_root_output(const sc_record *record, const sc_entry *entry) {
    return entry->moment == SC_AT_FORWARD && entry->output &&
           entry->module == record->passes.items[entry->pass].root;
}

static void add(sc_arena *arena, sc_returns *all, sc_table *holders, const sc_returned *kind,
                const sc_entry *entry) {
    sc_returned *known = (sc_returned *)sc_same_slot(all, kind);
    if (!known) {
        SC_PUSH(arena, all, *kind);
        known = &all->items[all->count - 1];
    }
    if (!sc_is_ranks_copy(arena, holders, sc_hash_pair(kind->model, sc_hash_string(kind->slot)), entry))
        SC_PUSH(arena, &known->entries, entry);
}

sc_returns sc_returns_of(sc_arena *arena, const sc_layout *layout) {
    sc_returns all = {0};
    sc_table holders = {0};
    uint64_t last = 0;
    for (int rank = 0; rank < layout->trace->world; rank++) {
        const sc_record *record = &layout->trace->ranks[rank];
        const sc_step *step = sc_trace_step(layout->trace, rank, 1);
        if (!step) continue;
        const sc_identity *identities = sc_identities(arena, layout, rank);
        bool *listed = SC_NEW(arena, bool, record->passes.count); /* a lone floating tensor is not */
        SC_EACH (const sc_entry, entry, &step->entries)
            if (entry->moment == SC_AT_OUTPUT) listed[entry->pass] = true;
        SC_EACH (const sc_entry, entry, &step->entries) {
            bool lone = is_root_output(record, entry) && !listed[entry->pass];
            if ((entry->moment != SC_AT_OUTPUT && !lone) || entry->absent) continue;
            const sc_identity *model = &identities[entry->module];
            if (!model->keys.count) continue;
            last = model->keys.items[0];
            add(arena, &all, &holders, &(sc_returned){last, lone ? "" : entry->slot, model->whole}, entry);
        }
    }
    SC_EACH (sc_returned, returned, &all) returned->last = returned->model == last;
    return all;
}

const sc_returned *sc_same_slot(const sc_returns *among, const sc_returned *own) {
    SC_EACH (const sc_returned, other, among)
        if (other->model == own->model && sc_equal(other->slot, own->slot)) return other;
    return NULL;
}

static size_t count_under(const sc_returns *all, const sc_returned *own, size_t prefix) {
    size_t count = 0;
    SC_EACH (const sc_returned, other, all)
        count += other->model == own->model && !strncmp(other->slot, own->slot, prefix);
    return count;
}

const sc_returned *sc_namesake(const sc_returns *among, const sc_returns *siblings, const sc_returned *own) {
    for (size_t at = 0; own->slot[at]; at++)
        if (isdigit((unsigned char)own->slot[at]) && (!at || own->slot[at - 1] == '.') &&
            count_under(among, own, at) != count_under(siblings, own, at))
            return NULL;
    return sc_same_slot(among, own);
}

bool sc_in_one_list(const sc_returned *a, const sc_returned *b) {
    const char *x = a->slot, *y = b->slot;
    const sc_tensor *one = a->entries.items[0]->tensor, *other = b->entries.items[0]->tensor;
    bool numbered = false;
    while (*x && *y) {
        size_t ours = strspn(x, "0123456789"), theirs = strspn(y, "0123456789");
        bool numbers = ours && theirs;
        if (!numbers && *x != *y) return false;
        numbered |= numbers;
        x += numbers ? ours : 1;
        y += numbers ? theirs : 1;
    }
    return numbered && *x == *y && a->model == b->model && one->dtype == other->dtype &&
           one->shape.axes == other->shape.axes;
}
