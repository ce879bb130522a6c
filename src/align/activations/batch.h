/* A step's batch data, in a form that does not depend on how rows and positions were dealt to ranks. */
#ifndef SC_ALIGN_ACTIVATIONS_BATCH_H
#define SC_ALIGN_ACTIVATIONS_BATCH_H

#include "trace/trace.h"

/* One argument, label or variable, over all passes and ranks. Ranks that hold the same data count once. */
typedef struct {
    uint64_t key, loose_key; /* with and without the module that it went to */
    const char *name;
    sc_moment moment;
    bool local, integer;
    sc_entries entries;
    uint64_t *rank_hashes;  /* 0 for a rank without it */
    SC_VEC(uint64_t) items; /* sorted: integers, or hashes of floating rows */
    uint64_t hash;          /* of the items */
} sc_slot;
typedef SC_VEC(sc_slot) sc_batch;

static inline int64_t sc_entry_rows(const sc_entry *entry) {
    return entry->tensor->shape.axes ? entry->tensor->shape.size[0] : 0;
}

sc_batch sc_batch_of(sc_arena *arena, const sc_trace *trace, int step, bool even_if_dropped);
const sc_slot *sc_batch_slot(const sc_batch *batch, const sc_slot *like); /* NULL if there is none */
uint64_t sc_slot_key(const sc_trace *trace, const sc_entry *entry, bool loose);

typedef enum { SC_SAME_ITEMS, SC_FEWER_ITEMS, SC_MORE_ITEMS, SC_OTHER_ITEMS } sc_overlap;
/* Repeating all items equally changes nothing, nor does padding where rows have another length. */
sc_overlap sc_slot_overlap(const sc_slot *ref, const sc_slot *test);

#endif
