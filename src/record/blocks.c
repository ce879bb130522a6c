/* Whether a run takes the bypassed step, and which modules are its blocks. The reference finds them from its
 * structure; every other run takes the modules that hold the same weights. */
#include "align/weights/blocks.h"
#include "record/recorder_state.h"

enum { NO_WEIGHTS = -2, NO_BLOCK = -1 };

static bool is_repeated(const sc_record *record, const sc_module *module) {
    SC_EACH (const sc_module, other, &record->modules)
        if (other != module && other->keeps_shape && other->parent == module->parent &&
            sc_equal(other->class_name, module->class_name))
            return true;
    return false;
}

/* A stack is a module with two children of one class that keep their input's shape. Its blocks are all
 * children that do, so a dense first layer among experts counts too. Stacks within a block, such as its
 * experts, do not. */
static void find_blocks(sc_recorder *recorder) {
    const sc_record *record = &recorder->record;
    bool *is_stack = SC_NEW(&recorder->scratch, bool, record->modules.count),
         *within = SC_NEW(&recorder->scratch, bool, record->modules.count);
    SC_EACH (const sc_module, module, &record->modules)
        if (module->keeps_shape && module->parent >= 0 && !is_stack[module->parent])
            is_stack[module->parent] = is_repeated(record, module);
    SC_EACH (const sc_module, module, &record->modules) {
        if (module->parent < 0) continue;
        bool is_block = module->keeps_shape && is_stack[module->parent] && !within[module->parent];
        within[module->id] = is_block || within[module->parent];
        /* A twin moves the first activation, and that must reach the stream. */
        recorder->bypassed[module->id] = is_block && !module->comes_first;
    }
}

static void follow_by_name(sc_recorder *recorder) {
    if (recorder->rank >= recorder->reference->world) return;
    SC_EACH (const sc_module, theirs, &recorder->reference->ranks[recorder->rank].modules)
        SC_EACH (const sc_module, module, &recorder->record.modules)
            if (theirs->bypass.streams && sc_equal(theirs->name, module->name))
                recorder->bypassed[module->id] = true;
}

static void merge(int *block, int other) {
    if (other != NO_WEIGHTS) *block = *block == NO_WEIGHTS || *block == other ? other : NO_BLOCK;
}

/* The outermost modules whose weights all lie in one block of the reference. */
static void follow_by_weights(sc_recorder *recorder) {
    const sc_record *record = &recorder->record;
    const sc_reference *reference = recorder->placer.reference;
    const sc_in_block *theirs =
        sc_blocks_of(&recorder->scratch, &reference->layout, (int)reference->wholes.count);
    int *block = SC_NEW(&recorder->scratch, int, record->modules.count);
    bool *within = SC_NEW(&recorder->scratch, bool, record->modules.count);
    for (size_t id = 0; id < record->modules.count; id++) block[id] = NO_WEIGHTS;
    for (size_t id = record->modules.count; id-- > 0;) { /* children come after their parents */
        const sc_module *module = &record->modules.items[id];
        SC_EACH (const int, held, &module->parameters) {
            if ((size_t)*held >= recorder->parameters.count) continue;
            SC_EACH (const sc_block, place, &recorder->parameters.items[*held].steering.map) {
                const sc_whole *whole = &reference->wholes.items[place->whole];
                if (whole->used && !whole->constant) merge(&block[id], theirs[place->whole].first);
            }
        }
        if (module->parent >= 0) merge(&block[module->parent], block[id]);
    }
    SC_EACH (const sc_module, module, &record->modules) {
        bool covered = module->parent >= 0 && within[module->parent];
        recorder->bypassed[module->id] = module->keeps_shape && block[module->id] >= 0 && !covered;
        within[module->id] = covered || recorder->bypassed[module->id];
    }
}

/* All ranks must decide alike, with no collective. So a parallel reference takes the step even if this rank
 * has nothing to bypass. */
static bool choose_blocks(sc_recorder *recorder) {
    const sc_trace *reference = recorder->reference;
    recorder->bypassed =
        SC_NEW(&recorder->arena, bool, recorder->known_modules = recorder->record.modules.count);
    if (reference) {
        if (reference->bypassed_step != recorder->plan.steps + 1) return false;
        (recorder->treatments ? follow_by_weights : follow_by_name)(recorder);
        return true;
    }
    if (recorder->narrow) find_blocks(recorder);
    bool any = recorder->world > 1;
    for (size_t id = 0; id < recorder->known_modules; id++) any |= recorder->bypassed[id];
    return any;
}

sc_status sc_plan_bypassed_step(sc_recorder *recorder, sc_error *err) {
    const sc_plan *plan = &recorder->plan;
    if (!plan->steer || sc_writer_step(recorder->writer) != plan->steps || plan->steps >= SC_MAX_STEPS)
        return SC_OK;
    if (plan->no_bypass) {
        sc_json_put_string(sc_writer_begin(recorder->writer, "no_bypass", NULL), "text", plan->no_bypass);
        return sc_writer_end(recorder->writer, err);
    }
    recorder->takes_bypassed_step = choose_blocks(recorder);
    if (!recorder->takes_bypassed_step) return SC_OK;
    sc_writer_begin(recorder->writer, "bypass_follows", NULL);
    return sc_writer_end(recorder->writer, err);
}

int sc_recorder_last_step(const sc_recorder *recorder) {
    return (int)recorder->plan.steps + recorder->takes_bypassed_step;
}

bool sc_recorder_bypasses(const sc_recorder *recorder, int module) {
    return recorder->takes_bypassed_step &&
           sc_writer_step(recorder->writer) == sc_recorder_last_step(recorder) &&
           (size_t)module < recorder->known_modules && recorder->bypassed[module];
}
