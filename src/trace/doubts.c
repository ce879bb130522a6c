#include "trace/doubts.h"

enum { MOST_DOUBTS = 20 };

/* A cause acts from the run's start unless `when_seen`: most are noticed only after they have acted. None is
 * narrowed to its parameters, since one wrong weight or gradient reaches all others through the clip or the
 * next forward. */
static const struct {
    const char *cause, *text;
    bool when_seen;
    sc_onset onset;
    bool cancels;
} causes[] = {
    {"start_overwritten", "the program overwrote the starting weights that shardcheck gave it"},
    {"start_read_early", "the program read its starting weights before shardcheck had changed them"},
    {"buffer_drifted", "changed before the recorded steps, so it may differ between the runs"},
    {"lookalikes", "the optimizer's copies of parameters with equal starting values could not be told apart"},
    {"untraced_tensor", "the optimizer updates a tensor that could not be traced to the model's parameters"},
    {"late_optimizer", "the optimizer was made after `backward`, too late to scale the loss"},
    {"nested_step", "one optimizer's step ran inside another's"},
    {"closure_unused", "the optimizer never called its closure, so its gradients were not seen"},
    {"use_precision_aware_optimizer",
     "`--use-precision-aware-optimizer` hides the gradients and master weights; check without it"},
    {"optimizer_cpu_offload",
     "`--optimizer-cpu-offload` hides the gradients and master weights; check without it"},
    {"scaled_formats",
     "delayed fp8 scaling, FP4 and custom recipes round in ways that no limit covers; check with current "
     "scaling, or in bf16"},
    {"graph_not_pinned", "pins do not reach into a CUDA graph", true},
    {"graph_not_scaled",
     "a CUDA graph makes gradients that do not come from its loss, so they missed its factor", true},
    {"moe_router_fusion",
     "`--moe-router-fusion` hides the choice of experts, so a near tie may go another way; check without it"},
    {"muon_unseen", "DeepSpeed's Muon replaced a gradient that could not be traced to its weight"},
    {"routing_unseen", "with less capture, a near tie between experts does not follow the reference"},
    {"inner_gradient",
     "only one run feeds a result of `torch.autograd.grad` into a later pass, and it carries shardcheck's "
     "factor; "
     "`create_graph=True` keeps that out",
     .cancels = true},
    /* The first evaluation has read the weights, so earlier steps are whole. */
    {"closure_repeated", "the optimizer evaluates its closure more than once in a step", true},
    /* Our factor enters at `backward`, after the forward has been recorded. */
    {"no_loss", "`backward` was given a gradient and no loss, so the loss could not be scaled", true,
     SC_ACTS_FROM_LOSS},
    /* Only the optimizer reads these settings, and it gets its gradients as they are. */
    {"mixed_shard", "a flat shard holds parameters whose optimizer settings differ in the reference", true,
     SC_ACTS_FROM_UPDATE},
};

sc_doubt sc_doubt_of(sc_arena *arena, const sc_json *event, int step) {
    const char *cause = sc_json_string(sc_json_get(event, "cause"), ""),
               *buffer = sc_json_string(sc_json_get(event, "name"), NULL);
    for (size_t i = 0; i < SC_COUNT(causes); i++)
        if (sc_equal(causes[i].cause, cause))
            return (sc_doubt){buffer ? sc_format(arena, "the buffer `%s` %s", buffer, causes[i].text)
                                     : causes[i].text,
                              causes[i].when_seen ? step : 1, causes[i].onset, causes[i].cancels};
    return (sc_doubt){sc_json_string(sc_json_get(event, "text"), cause), 1, SC_ACTS_ANYWHERE};
}

void sc_doubts_add(sc_arena *arena, sc_doubts *list, sc_doubt doubt) {
    SC_EACH (sc_doubt, known, list)
        if (sc_equal(known->text, doubt.text) || known - list->items == MOST_DOUBTS - 1) {
            known->step = SC_MIN(known->step, doubt.step);
            known->onset = SC_MIN(known->onset, doubt.onset);
            return;
        }
    doubt.text = sc_strdup(arena, doubt.text);
    SC_PUSH(arena, list, doubt);
}
