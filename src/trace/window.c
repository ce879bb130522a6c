#include "trace/window.h"

#include "base/hash.h"

/* By its weights, since a framework may update them through another optimizer than the program's. */
static int steps_of(const sc_record *record, int steps, const sc_ids *held) {
    SC_SCRATCH(scratch);
    sc_table own = {0};
    SC_EACH (const int, id, held) sc_table_add(scratch, &own, sc_mix((uint64_t)*id));
    int count = 0;
    for (int step = 0; step < steps; step++) {
        bool updated = false;
        SC_EACH (const sc_optimizer_group, group, &record->steps.items[step].groups)
            SC_EACH (const int, id, &group->parameters)
                updated |= sc_table_get(&own, sc_mix((uint64_t)*id)) != NULL;
        count += updated;
    }
    return count;
}

sc_rarest_optimizer sc_trace_rarest_optimizer(const sc_trace *trace) {
    sc_rarest_optimizer rarest = {trace->steps};
    for (const sc_record *record = trace->ranks; record < trace->ranks + trace->world; record++)
        SC_EACH (const sc_optimizer_group, optimizer, &record->optimizers) {
            const sc_ids *held = &optimizer->parameters;
            if (!held->count || (size_t)held->items[0] >= record->parameters.count) continue;
            int steps = steps_of(record, trace->steps, held);
            if (steps < rarest.steps)
                rarest = (sc_rarest_optimizer){steps, optimizer->class_name,
                                               record->parameters.items[held->items[0]].name};
        }
    return rarest;
}
