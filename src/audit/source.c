/* Gives an audit's findings their lines in the program, by the rules that `check` has for that. */
#include "diagnose/source.h"
#include "audit/probes.h"
#include "diagnose/diagnose.h"
#include "trace/index.h"

const sc_trace *sc_audited_code(const sc_audited *run, const char *folder) {
    static const char *const events[] = {"layer", "pass", "line", "call"};
    sc_trace *trace = SC_NEW(run->arena, sc_trace, 1);
    *trace = (sc_trace){folder, .world = (int)run->ranks.count, .steps = run->steps,
                        .ranks = SC_NEW(run->arena, sc_record, run->ranks.count)};
    sc_keeper keeper = {run->arena, run->arena};
    SC_EACH_RANK (rank, run) {
        trace->ranks[rank->index].rank = rank->index;
        for (size_t i = 0; i < SC_COUNT(events); i++)
            SC_EACH_EVENT (event, rank, events[i])
                if (sc_index_apply(&keeper, trace, &trace->ranks[rank->index], event->json)) return NULL;
    }
    return trace;
}

/* The module of this name, or the one that holds this weight. */
static sc_called named_on(const sc_trace *trace, const sc_audit_rank *rank, const char *name) {
    const sc_layer *found = NULL;
    SC_EACH (const sc_held, weight, &rank->weights)
        if (sc_equal(weight->name, name)) found = weight->layer;
    SC_EACH (const sc_layer, layer, &rank->layers)
        if (!found && sc_equal(*layer->name ? layer->name : "model", name)) found = layer;
    return found ? sc_called_module(trace, rank->index, (int)(found - rank->layers.items), 0, -1)
                 : (sc_called){0};
}

void sc_audit_sources(const sc_probing *self, sc_findings *findings) {
    const sc_audited *run = self->run;
    const sc_facts facts = {run->arena, .test = self->code};
    if (!facts.test) return;
    SC_EACH (sc_finding, finding, findings) {
        sc_called subject = {0};
        if (finding->ranks.count)
            subject = named_on(facts.test, &run->ranks.items[finding->ranks.items[0]], finding->tensor);
        SC_EACH_RANK (rank, run)
            if (!subject.call) subject = named_on(facts.test, rank, finding->tensor);
        sc_locate(findings->arena, &facts, finding, subject);
    }
    sc_advise_by_framework(findings, facts.test);
}
