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

bool sc_trace_has_epochs(const sc_trace *trace) {
    return trace->steps && sc_trace_step(trace, 0, trace->steps)->course.epoch.number;
}

bool sc_trace_reaches_epoch_end(const sc_trace *trace) {
    for (int step = 1; step <= trace->steps; step++) {
        const sc_epoch *epoch = &sc_trace_step(trace, 0, step)->course.epoch;
        if (epoch->ran_out || epoch->number != sc_trace_step(trace, 0, 1)->course.epoch.number) return true;
    }
    return false;
}

sc_graphs sc_trace_graphs(const sc_trace *trace) {
    sc_graphs graphs = {0};
    for (const sc_record *record = trace->ranks; record < trace->ranks + trace->world; record++) {
        int replayed = 0;
        SC_EACH (const sc_step, step, &record->steps) {
            /* Signs of a warm-up say nothing once they have ceased. */
            bool counts = step->course.graph > SC_GRAPH_DUE || step - record->steps.items + 1 >= trace->steps;
            if (counts && step->course.graph > graphs.most) graphs.most = step->course.graph;
            if (step->course.graph_owner) graphs.owner = step->course.graph_owner;
            replayed += step->course.graph == SC_GRAPH_REPLAYED && step - record->steps.items < trace->steps;
        }
        graphs.replayed_steps = SC_MAX(graphs.replayed_steps, replayed);
    }
    return graphs;
}

bool sc_runs_are_warming_up(const sc_trace *ref, const sc_trace *test) {
    sc_graphs a = sc_trace_graphs(ref), b = sc_trace_graphs(test);
    unsigned most = SC_MAX(a.most, b.most), least = SC_MIN(most, SC_GRAPH_DUE);
    return most && most != SC_GRAPH_HIDDEN &&
           ((a.most >= least && a.replayed_steps < 2) || (b.most >= least && b.replayed_steps < 2));
}
