/* Were the replays of a CUDA graph compared, and not only the eager steps before them? */
#include "judge/checks/check.h"
#include "trace/window.h"

static const char *switch_of(const char *owner) {
    if (sc_equal(owner, "torchtitan")) return "switch the graphs off with `--training.disable_cuda_graphs`";
    if (sc_equal(owner, "megatron")) return "switch the graphs off with `--cuda-graph-impl none`";
    return "run the step eagerly, in place of `torch.cuda.graph` and `replay`";
}

static void check_run(const sc_facts *facts, sc_findings *out, const sc_trace *trace, const char *role) {
    sc_graphs graphs = sc_trace_graphs(trace);
    const char *off = sc_format(out->arena, "for the check, %s", switch_of(graphs.owner));
    if (graphs.most == SC_GRAPH_HIDDEN || (!trace->steps && graphs.most == SC_GRAPH_DUE)) {
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, trace->steps + 1, SC_PHASE_FORWARD,
                "the %s replays a CUDA graph whose work could not be recorded", role)
            ->next = off;
    } else if (graphs.replayed_steps) {
        SC_NOTE_THAT(
            out,
            "the %s replays a CUDA graph in %d of the steps; the activations inside it were not recorded",
            role, graphs.replayed_steps);
    } else if (trace->steps && graphs.most >= SC_GRAPH_DUE) {
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, facts->steps, SC_PHASE_FORWARD,
                "the %s's steps are only the eager warm-up of a CUDA graph", role)
            ->next = sc_format(out->arena, "reach the replays with more `--steps`; or, %s", off);
    } else if (trace->steps && graphs.most) {
        SC_NOTE_THAT(out, "the %s may capture a CUDA graph later; none was replayed in these steps", role);
    }
}

sc_outcome sc_check_graphs(const sc_facts *facts, sc_findings *out) {
    check_run(facts, out, facts->ref, "reference");
    check_run(facts, out, facts->test, "test");
    return sc_outcome_of(out);
}
