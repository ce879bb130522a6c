/* Faults of the training loop. What the program called, and in which order, tells them from their
 * look-alikes. */
#include "diagnose/signatures.h"
#include "diagnose/source.h"

static const double SAME_COUNT = 0.02, /* between a factor and a ratio of counts */
    SAME_LOSS = 1e-5,                  /* on two ranks: above the order of a sum in fp32 */
    SHORT = 0.9;                       /* of the reference's gradient: a part is missing */

static sc_diff all_gradients(const sc_origin *o) {
    sc_diff all = {0};
    for (int whole = 0; whole < o->facts->wholes; whole++) sc_diff_add(&all, &o->at->gradients[whole].diff);
    return all;
}

static sc_finding *name_all(const sc_origin *o, sc_findings *out, const char *tensor, sc_phase phase,
                            sc_kind kind, const char *what) {
    sc_finding *finding = sc_name(o, out, tensor, kind, what);
    sc_add_factor(o->facts, out, finding);
    finding->phase = phase;
    if (!o->at->wrong_factor) {
        sc_diff all = all_gradients(o);
        finding->error = sc_diff_error(&all);
        finding->factor = finding->limit = NAN;
    }
    return finding;
}

static bool name_short_window(const sc_origin *o, sc_findings *out) {
    int now = sc_micro_batches(o->facts->test, o->step), usual = now;
    for (int step = 1; step <= o->facts->steps; step++)
        usual = SC_MAX(usual, sc_micro_batches(o->facts->test, step));
    const sc_loss_gap *loss = &o->at->loss;
    sc_diff all = all_gradients(o);
    /* A clip may hide the gradients' factor. */
    bool of_loss = !loss->equal || loss->factor != 1;
    double factor = of_loss ? loss->test.mean / loss->ref.mean : sc_diff_scale(&all);
    if (now == usual || o->at->wrong_gradients || !(fabs(factor * usual / now - 1) < SAME_COUNT))
        return false;
    sc_finding *finding = name_all(
        o, out, "loss", SC_PHASE_LOSS, SC_KIND_SHORT_WINDOW,
        sc_format(o->facts->arena,
                  "this step has %d of the usual %d micro-batches, and its %s %.3g times the reference's",
                  now, usual, of_loss ? "loss is" : "gradients are", factor));
    finding->factor = factor;
    finding->error = 1 - factor;
    return true;
}

static bool name_early_clip(const sc_origin *o, sc_findings *out) {
    const sc_call_site *clip = sc_call_within_window(o->facts->test->ranks, "clip", o->step);
    bool may_act =
        sc_trace_step(o->facts->test, 0, o->step)->loss_factor >= 1 && (o->step > 1 || o->at->clip_acts);
    if (!clip || !may_act || o->source < SC_FROM_GRADIENT || sc_is_bypassed(o)) return false;
    sc_finding *finding =
        name_all(o, out, "grad_norm", SC_PHASE_NORM, SC_KIND_CLIP_BEFORE_SUM,
                 "the gradients are clipped before the step's last backward, and differ once "
                 "they are large enough for that to act");
    sc_point_at(out->arena, finding, clip, "the clip");
    return true;
}

/* The gradients have the length that a clip leaves them while they still carry the loss scale. */
static bool name_scaled_clip(const sc_origin *o, sc_findings *out) {
    const sc_step *step = sc_trace_step(o->facts->test, 0, o->step);
    double scale = 1;
    SC_EACH (const sc_entry, entry, &step->entries)
        scale = entry->moment == SC_AT_LOSS ? entry->scale : scale;
    double norm = o->at->factor * o->at->ref_norm * step->loss_factor * scale;
    if (!o->at->wrong_factor || !(scale > 1 && fabs(norm / step->max_norm - 1) < SAME_COUNT)) return false;
    name_all(o, out, "grad_norm", SC_PHASE_NORM, SC_KIND_CLIP_BEFORE_UNSCALE,
             sc_format(o->facts->arena,
                       "the gradients' norm is the clipping threshold of %g, divided by the loss scale of %g",
                       step->max_norm, scale));
    return true;
}

static bool name_untied(const sc_origin *o, sc_findings *out) {
    const sc_pieces *pieces = &o->facts->layout.by_whole[o->whole];
    SC_EACH (sc_piece *const, other, pieces) {
        const sc_piece *first = pieces->items[0];
        if (*other == first || (*other)->record != first->record || first->constant ||
            sc_map_region(&first->map, o->whole) != sc_map_region(&(*other)->map, o->whole))
            continue;
        const char *what =
            sc_format(o->facts->arena,
                      "it is one weight in the reference, and two on one rank of the test: `%s` "
                      "and `%s`, each with a gradient of its own",
                      first->parameter->name, (*other)->parameter->name);
        sc_name_whole(o, out, (sc_signature){SC_KIND_WEIGHTS_UNTIED, what});
        return true;
    }
    return false;
}

static bool got_gradient(const sc_called *holder, int step) {
    SC_EACH (const sc_entry, entry, &holder->record->steps.items[step - 1].entries)
        if (entry->moment == SC_AT_BACKWARD && entry->module == holder->module->id) return true;
    return false;
}

/* The call from which on the modules around `holder` ran without gradients. */
static const sc_call_site *outermost_without_gradient(const sc_trace *test, sc_called holder) {
    const sc_call_site *found = holder.call;
    for (int up = holder.module->parent; up >= 0; up = holder.record->modules.items[up].parent) {
        const sc_call_site *call = sc_called_module(test, holder.record->rank, up, 0, -1).call;
        if (call && call->mode == holder.call->mode) found = call;
    }
    return found;
}

static bool name_lost_gradient(const sc_origin *o, sc_findings *out) {
    if (sc_diff_test2(&o->at->gradients[o->whole].diff) > 0) return false;
    sc_called holder = sc_called_holder(o->facts, o->whole);
    if (!holder.call) return false;
    bool reached = got_gradient(&holder, o->step);
    if (reached && !sc_whole_parts(o->facts->arena, &o->facts->layout, o->whole, SC_AT_GRAD, o->step).count) {
        sc_finding *finding = sc_name_whole(
            o, out,
            (sc_signature){SC_KIND_UNEXPLAINED,
                           "backward reaches its module, but the optimizer gets no gradient for it"});
        finding->next =
            "check that the optimizer holds the very tensor that the model uses: make it after the "
            "model is wrapped or moved, and before any forward";
        sc_point_at(out->arena, finding, sc_first_call(holder.record, "step", o->step),
                    "the optimizer's step");
        return true;
    }
    if (reached || holder.call->mode == SC_WITH_GRADIENT) return false;
    bool reentrant = holder.call->mode == SC_INSIDE_FUNCTION;
    sc_finding *finding = sc_name_whole(
        o, out,
        reentrant
            ? (sc_signature){SC_KIND_REENTRANT_CHECKPOINT,
                             "it gets no gradient: its module ran inside an `autograd.Function`, as under "
                             "a reentrant checkpoint, and backward never came back to it"}
            : (sc_signature){SC_KIND_UNEXPLAINED, "it gets no gradient: its module ran under `no_grad`"});
    if (!reentrant) finding->next = "call this module with gradients enabled";
    sc_point_at(out->arena, finding, outermost_without_gradient(o->facts->test, holder),
                "the call without gradients");
    return true;
}

/* The last all-gather of values before the first backward, unless a collective of that sums any. */
static const sc_call_site *gather_without_backward(const sc_record *record, bool only_detaching) {
    const sc_call_site *gather = NULL;
    int backwards = 0;
    SC_EACH (const sc_call_site, call, &record->code.calls) {
        backwards += sc_equal(call->what, "backward");
        if (backwards > 1) break;
        if (!backwards && sc_equal(call->what, "all_gather") && call->values > 1 &&
            (call->detaches || (!only_detaching && !(gather && gather->detaches))))
            gather = call;
        if (call->backward && *call->op && gather && !gather->detaches) return NULL;
    }
    return gather;
}

static double first_loss(const sc_origin *o, int rank) {
    SC_EACH (const sc_entry, entry, &sc_trace_step(o->facts->test, rank, o->step)->entries)
        if (entry->moment == SC_AT_LOSS) return sc_tensor_at(entry->tensor, 0);
    return NAN;
}

/* A gather for a metric is as common, so the loss or the first wrong gradient must lead to it. */
static bool name_gather(const sc_origin *o, sc_findings *out) {
    const sc_facts *facts = o->facts;
    if (o->source < SC_FROM_BACKWARD || o->source == SC_FROM_CLIP || !o->at->loss.equal) return false;
    sc_diff wrong = o->whole >= 0 ? o->at->gradients[o->whole].diff : all_gradients(o);
    bool one_loss = o->at->batch.groups > 1 && !(sc_diff_scale(&wrong) > SHORT) &&
                    fabs(first_loss(o, facts->test->world - 1) / first_loss(o, 0) - 1) < SAME_LOSS;
    const sc_call_site *gather = gather_without_backward(facts->test->ranks, !one_loss);
    if (!gather || gather_without_backward(facts->ref->ranks, true)) return false;
    bool next_to_it = false;
    if (o->source == SC_FROM_BACKWARD) {
        sc_called wrong_at = sc_called_at(o, (size_t)o->site);
        next_to_it = o->phase == SC_PHASE_LOSS ||
                     (wrong_at.module && gather->module >= 0 &&
                      (gather->module == wrong_at.module->id || gather->module == wrong_at.module->parent));
    }
    if (!one_loss && !next_to_it) return false;
    const char *what =
        sc_format(facts->arena, "the loss is right, but %s; an all-gather before it %s",
                  o->at->wrong_factor
                      ? sc_format(facts->arena, "all gradients are %.3g times the reference's", o->at->factor)
                      : "the gradients are not",
                  gather->detaches ? "takes a tensor of the graph, and passes no gradient back"
                                   : "has no sum over the ranks in backward");
    sc_finding *finding = name_all(o, out, "loss", SC_PHASE_BACKWARD, SC_KIND_GATHER_DROPS_GRADIENT, what);
    sc_point_at(out->arena, finding, gather, "the all-gather");
    return true;
}

/* Where the clip acts, one lost gradient changes all the others, so the first wrong one need not be it. */
static bool name_one_weight(const sc_origin *o, sc_findings *out) {
    sc_origin other = *o;
    other.phase = SC_PHASE_GRAD;
    for (other.whole = o->facts->wholes; o->phase >= SC_PHASE_BACKWARD && other.whole-- > 0;) {
        bool suspect = other.whole == o->whole || (o->phase > SC_PHASE_BACKWARD && o->at->clip_acts &&
                                                   sc_gradient_is_wrong(o->facts, o->step, other.whole));
        if (suspect &&
            ((o->phase > SC_PHASE_BACKWARD && name_untied(&other, out)) || name_lost_gradient(&other, out)))
            return true;
    }
    return false;
}

bool sc_name_in_loop(const sc_origin *o, sc_findings *out) {
    return o->facts->steps && o->source != SC_FROM_FORWARD &&
           (name_short_window(o, out) || name_early_clip(o, out) || name_scaled_clip(o, out) ||
            name_gather(o, out) || name_one_weight(o, out));
}
