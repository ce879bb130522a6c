#include "trace/frozen.h"

/* What the passes of one frozen model read; or all training passes. */
typedef struct {
    int steps;        /* from the first on, in which it was called */
    uint64_t data[2]; /* of the first two */
    bool feeds;
} reader;

static reader *reader_of(reader *by_root, const sc_pass *pass) {
    return pass->training ? by_root : pass->frozen && pass->root >= 0 ? by_root + pass->root + 1 : NULL;
}

static bool reads_new_data(const reader *one) { return one->data[0] != one->data[1]; }

/* Its weights may ask for gradients, and never get any. */
static void freeze_weights(sc_record *record, const reader *by_root) {
    SC_EACH (const sc_module, module, &record->modules) {
        int up = module->id;
        while (up >= 0 && !by_root[up + 1].feeds) up = record->modules.items[up].parent;
        SC_EACH (const int, id, &module->parameters) record->parameters.items[*id].trainable &= up < 0;
    }
}

bool sc_adopt_frozen_passes(sc_arena *scratch, sc_record *record) {
    int steps = (int)record->steps.count - 1;
    if (steps < 2) return false;
    reader *by_root = SC_NEW(scratch, reader, record->modules.count + 1);
    SC_EACH (const sc_pass, pass, &record->passes) {
        reader *one = reader_of(by_root, pass);
        if (one && pass->step == one->steps + 1) one->steps++;
    }
    for (int step = 0; step < 2; step++)
        SC_EACH (const sc_entry, entry, &record->steps.items[step].entries) {
            if (entry->moment != SC_AT_INPUT || sc_starts_with(entry->slot, "local:")) continue;
            reader *one = reader_of(by_root, &record->passes.items[entry->pass]);
            if (one) one->data[step] += entry->hash;
        }
    bool evaluating = false, fed = false;
    SC_EACH (sc_pass, pass, &record->passes) {
        reader *one = pass->training ? NULL : reader_of(by_root, pass);
        /* One that is given no data goes on with the work of the pass before it. */
        if (!one || one->data[0]) evaluating = one && !reads_new_data(one) && reads_new_data(by_root);
        if (one) pass->training = one->feeds = one->steps >= steps && !evaluating;
        fed |= pass->frozen && pass->training;
    }
    freeze_weights(record, by_root);
    return fed;
}
