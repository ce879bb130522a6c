#include "trace/frozen.h"

#include "base/hash.h"

/* What the passes of one frozen model read; or all training passes. */
typedef struct {
    int steps[2];     /* the first two in which it was called */
    uint64_t data[2]; /* in those */
    bool feeds;
} reader;

static reader *reader_of(reader *by_root, const sc_pass *pass) {
    return pass->training ? by_root : pass->frozen && pass->root >= 0 ? by_root + pass->root + 1 : NULL;
}

static bool reads_new_data(const reader *one) { return one->data[0] != one->data[1]; }

static reader *find_readers(sc_arena *scratch, const sc_record *record) {
    reader *by_root = SC_NEW(scratch, reader, record->modules.count + 1);
    SC_EACH (const sc_pass, pass, &record->passes) {
        reader *one = reader_of(by_root, pass);
        if (one && !one->steps[1] && pass->step != one->steps[0]) one->steps[one->steps[0] != 0] = pass->step;
    }
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries) {
            if (entry->moment != SC_AT_INPUT || sc_starts_with(entry->slot, "local:")) continue;
            reader *one = reader_of(by_root, &record->passes.items[entry->pass]);
            if (one && entry->step <= one->steps[1]) one->data[entry->step > one->steps[0]] += entry->hash;
        }
    return by_root;
}

/* Its weights may ask for gradients, and never get any. */
static void freeze_weights(sc_record *record, const reader *by_root) {
    SC_EACH (const sc_module, module, &record->modules) {
        int up = module->id;
        while (up >= 0 && !by_root[up + 1].feeds) up = record->modules.items[up].parent;
        if (up < 0) continue;
        SC_EACH (const int, id, &module->parameters) {
            record->parameters.items[*id].frozen = true;
            record->parameters.items[*id].trainable = false;
        }
    }
}

bool sc_adopt_frozen_passes(sc_arena *scratch, sc_record *record) {
    reader *by_root = find_readers(scratch, record);
    bool evaluating = false, fed = false;
    SC_EACH (sc_pass, pass, &record->passes) {
        reader *one = pass->training ? NULL : reader_of(by_root, pass);
        /* One that is given no data goes on with the work of the pass before it. */
        if (!one || one->data[0]) evaluating = one && !reads_new_data(one) && reads_new_data(by_root);
        if (one) pass->training = one->feeds = one->steps[1] && !evaluating;
        fed |= pass->frozen && pass->training;
    }
    freeze_weights(record, by_root);
    return fed;
}

void sc_mark_rehearsals(sc_arena *scratch, sc_record *record) {
    sc_table trained = {0};
    SC_EACH (const sc_pass, pass, &record->passes)
        if (pass->has_gradient)
            sc_table_add(scratch, &trained, sc_hash_pair((uint64_t)pass->root, (uint64_t)pass->step));
    SC_EACH (sc_pass, pass, &record->passes)
        pass->rehearsal = pass->root >= 0 && !pass->has_gradient && !pass->frozen &&
                          sc_table_get(&trained, sc_hash_pair((uint64_t)pass->root, (uint64_t)pass->step));
}
