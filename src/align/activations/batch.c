#include "align/activations/batch.h"

#include <stdlib.h>

#include "align/weights/align.h"

uint64_t sc_slot_key(const sc_trace *trace, const sc_entry *entry, bool loose) {
    uint64_t key = sc_hash_pair(sc_hash_string(entry->slot),
                                2 * (uint64_t)entry->moment + sc_is_float(entry->tensor->dtype));
    const sc_record *record = &trace->ranks[entry->rank];
    int root = entry->moment == SC_AT_INPUT ? record->passes.items[entry->pass].root : -1;
    return loose || root < 0 ? key : sc_hash_pair(key, sc_name_role(record->modules.items[root].name));
}

static sc_slot *slot_for(sc_arena *arena, sc_batch *batch, const sc_trace *trace, const sc_entry *entry) {
    uint64_t key = sc_slot_key(trace, entry, false);
    SC_EACH (sc_slot, slot, batch)
        if (slot->key == key) return slot;
    SC_PUSH(arena, batch,
            (sc_slot){.key = key,
                      .loose_key = sc_slot_key(trace, entry, true),
                      .name = entry->slot,
                      .moment = entry->moment,
                      .local = sc_starts_with(entry->slot, "local:"),
                      .integer = !sc_is_float(entry->tensor->dtype),
                      .rank_hashes = SC_NEW(arena, uint64_t, trace->world)});
    return &batch->items[batch->count - 1];
}

static void add_items(sc_arena *arena, sc_slot *slot, const sc_tensor *tensor) {
    int64_t count = sc_tensor_count(tensor),
            width = slot->integer || tensor->shape.axes < 2 ? 1 : sc_shape_last(&tensor->shape);
    for (int64_t at = 0; at < count; at += width) {
        double value = slot->integer ? sc_tensor_at(tensor, at) : 0;
        uint64_t item = 0;
        memcpy(&item, &value, sizeof item);
        for (int64_t j = 0; !slot->integer && j < width;
             j++) /* rounded, so that a cast of the same data is the same */
            item = sc_mix(item + sc_f32_to_bf16((float)sc_tensor_at(tensor, at + j)) + 1);
        SC_PUSH(arena, &slot->items, item);
        slot->hash += sc_mix(item + 1);
    }
}

static int by_value(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static void keep_distinct_ranks(sc_arena *arena, sc_slot *slot) {
    sc_table first_rank = {0};
    size_t kept = 0;
    SC_EACH (const sc_entry *, entry, &slot->entries) {
        uint64_t hash = slot->rank_hashes[(*entry)->rank];
        const sc_entry *first = sc_table_get(&first_rank, hash);
        if (first && first->rank != (*entry)->rank) continue;
        sc_table_put(arena, &first_rank, hash, (void *)*entry);
        slot->entries.items[kept++] = *entry;
        add_items(arena, slot, (*entry)->tensor);
    }
    slot->entries.count = kept;
    if (slot->items.count) qsort(slot->items.items, slot->items.count, sizeof(uint64_t), by_value);
}

sc_batch sc_batch_of(sc_arena *arena, const sc_trace *trace, int step, bool even_if_dropped) {
    sc_batch batch = {0};
    for (int rank = 0; rank < trace->world; rank++) {
        const sc_step *recorded = sc_trace_step(trace, rank, step);
        for (size_t i = 0; recorded && i < recorded->entries.count; i++) {
            const sc_entry *entry = &recorded->entries.items[i];
            if ((entry->moment != SC_AT_INPUT && entry->moment != SC_AT_LABEL) ||
                !sc_entry_counts(trace, entry, even_if_dropped))
                continue;
            sc_slot *slot = slot_for(arena, &batch, trace, entry);
            SC_PUSH(arena, &slot->entries, entry);
            slot->rank_hashes[rank] = sc_hash_pair(slot->rank_hashes[rank], entry->hash);
        }
    }
    SC_EACH (sc_slot, slot, &batch) keep_distinct_ranks(arena, slot);
    return batch;
}

const sc_slot *sc_batch_slot(const sc_batch *batch, const sc_slot *like) {
    const sc_slot *found = NULL;
    SC_EACH (const sc_slot, slot, batch) {
        if (slot->key == like->key) return slot;
        if (!found && slot->loose_key == like->loose_key) found = slot;
    }
    return found;
}

static size_t run_of(const sc_slot *slot, size_t *at, uint64_t item) {
    size_t from = *at;
    while (*at < slot->items.count && slot->items.items[*at] == item) ++*at;
    return *at - from;
}

static bool rows_differ_in_length(const sc_slot *ref, const sc_slot *test) {
    SC_EACH (const sc_entry *const, entry, &test->entries)
        if (sc_shape_last(&(*entry)->tensor->shape) != sc_shape_last(&ref->entries.items[0]->tensor->shape))
            return true;
    return false;
}

sc_overlap sc_slot_overlap(const sc_slot *ref, const sc_slot *test) {
    size_t fewer = 0, more = 0, kinds = 0;
    bool proportional = ref->items.count && test->items.count;
    for (size_t i = 0, j = 0; i < ref->items.count || j < test->items.count; kinds++) {
        bool from_ref =
            j == test->items.count || (i < ref->items.count && ref->items.items[i] < test->items.items[j]);
        uint64_t item = from_ref ? ref->items.items[i] : test->items.items[j];
        size_t theirs = run_of(ref, &i, item), ours = run_of(test, &j, item);
        fewer += ours < theirs;
        more += ours > theirs;
        proportional &= theirs * test->items.count == ours * ref->items.count;
    }
    if (proportional || fewer + more == 0 ||
        (fewer + more == 1 && kinds > 2 && rows_differ_in_length(ref, test)))
        return SC_SAME_ITEMS;
    if (fewer && more) return SC_OTHER_ITEMS;
    return fewer ? SC_FEWER_ITEMS : SC_MORE_ITEMS;
}
