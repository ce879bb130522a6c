#include "diagnose/diagnose.h"

#include "align/limits.h"
#include "diagnose/signatures.h"
#include "judge/blocks.h"

static const double SAME_DIRECTION =
    0.8; /* a cosine: other weights on the same tokens leave more than this */

sc_finding *sc_name(const sc_origin *o, sc_findings *out, const char *tensor, sc_kind kind,
                    const char *what) {
    sc_finding *finding = sc_find(out, SC_MISMATCH, kind, tensor, o->step, o->phase, "%s", what);
    finding->consequences = o->at->wrong_gradients;
    return finding;
}

sc_finding *sc_name_site(const sc_origin *o, sc_findings *out, const char *tensor, sc_kind kind,
                         const char *what) {
    const sc_activation *seen = &o->seen[o->site];
    const sc_relation *relation = &o->relation;
    sc_finding *finding = sc_name(o, out, tensor, kind, what);
    sc_diff total = {0};
    SC_EACH (const sc_overlay, overlay, &relation->overlays) {
        sc_diff_add(&total, &overlay->diff);
        if (!overlay->right && !relation->summed) sc_add_rank(out, finding, overlay->rank);
    }
    SC_EACH (const sc_entry *const, entry, &o->sites.items[o->site].test.items[0].entries)
        if (relation->summed || relation->type != SC_WRONG) sc_add_rank(out, finding, (*entry)->rank);
    finding->error = seen->type == SC_WRONG ? seen->error : sc_diff_error(&total);
    finding->limit = seen->limit;
    return finding;
}

sc_finding *sc_name_whole(const sc_origin *o, sc_findings *out, sc_signature found) {
    const sc_gradient *gradient = &o->at->gradients[o->whole];
    sc_finding *finding = sc_name(o, out, sc_whole_at(o->facts, o->whole)->name, found.kind, found.what);
    finding->error = gradient->error / gradient->size;
    finding->limit = gradient->limit / gradient->size;
    if (gradient->error <= gradient->limit && gradient->factor != 0) {
        finding->error = fabs(gradient->factor);
        finding->limit = gradient->factor_limit;
    }
    if (found.factor > 0) finding->factor = found.factor;
    finding->consequences--;
    sc_add_holders(o->facts, out, finding, o->whole);
    return finding;
}

static bool has_routes(const sc_trace *trace) {
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, 0, 1)->entries)
        if (entry->moment == SC_AT_ROUTE) return true;
    return false;
}

static bool outputs_were_compared(const sc_origin *o) {
    for (size_t i = 0; sc_is_forward(o, i); i++)
        if (o->seen[i].type > SC_WRONG && !o->sites.items[i].is_loss) return true;
    return false;
}

static sc_signature loss_signature(const sc_origin *o) {
    if (o->weighted_by_batch)
        return (sc_signature){SC_KIND_MEAN_OF_MEANS,
                              "each micro-batch or rank weighs its tokens by its own count"};
    if (!outputs_were_compared(o))
        return (sc_signature){SC_KIND_UNEXPLAINED, "the losses differ, and no activation could be compared"};
    size_t first = sc_first_backward_site(o);
    if (has_routes(o->facts->ref) && o->at->wrong_gradients && first < o->sites.count &&
        o->seen[first].type > SC_WRONG)
        return (sc_signature){SC_KIND_AUX_LOSS_SCALE,
                              "the model's outputs and their gradient agree, so another term of the loss "
                              "differs, in a model with routers"};
    bool split = o->facts->wholes && sc_vocabulary_is_split(o);
    return (sc_signature){
        split ? SC_KIND_VOCAB_LOSS_LOCAL : SC_KIND_UNEXPLAINED,
        o->at->loss.test.ranks_disagree
            ? "the model's outputs agree, but ranks with the same batch get different losses"
        : split ? "the model's outputs agree, but the loss that is made from their shards does not"
                : "the model's outputs agree, but the loss does not"};
}

/* Uneven weights on the tokens are a small fault beside a wrong divisor, so that one is named first. */
static bool name_large_factor(const sc_origin *o, sc_findings *out) {
    if (!o->weighted_by_batch) return false;
    sc_diff all = {0};
    for (int whole = 0; whole < o->facts->wholes; whole++) sc_diff_add(&all, &o->at->gradients[whole].diff);
    double factor = sc_diff_scale(&all), cosine = factor * sqrt(all.ref2 / sc_diff_test2(&all));
    if (!(cosine > SAME_DIRECTION && fmax(factor, 1 / factor) >= SC_COUNT_FACTOR)) return false;
    bool undivided =
        factor > 1 && sc_micro_batches(o->facts->test, o->step) > sc_micro_batches(o->facts->ref, o->step);
    sc_finding *finding =
        sc_name(o, out, "loss", undivided ? SC_KIND_LOSS_NOT_DIVIDED : SC_KIND_GRAD_WRONG_DIVISOR,
                sc_format(o->facts->arena,
                          "the gradients are %.3g times the reference's; besides, each micro-batch or rank "
                          "weighs its tokens by its own count",
                          factor));
    sc_add_factor(o->facts, out, finding);
    finding->factor = factor;
    finding->error = fabs(factor - 1);
    finding->next = sc_kind_advice(SC_KIND_MEAN_OF_MEANS);
    return true;
}

static void name_loss(const sc_origin *o, sc_findings *out) {
    if (name_large_factor(o, out)) return;
    const sc_facts *facts = o->facts;
    sc_signature found = loss_signature(o);
    sc_finding *finding = sc_name(o, out, "loss", found.kind, found.what);
    if (!o->at->loss.equal) {
        finding->error = o->at->loss.error;
        finding->limit = o->at->loss.limit;
    }

    if (found.kind == SC_KIND_UNEXPLAINED)
        finding->next =
            "compare the code that turns the outputs into the loss, and the labels and masks that it reads";
    for (int rank = 0; rank < facts->test->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(facts->test, rank, o->step)->entries)
            if (entry->moment == SC_AT_LOSS) sc_add_rank(out, finding, rank);
}

static void name_output(const sc_origin *o, sc_findings *out) {
    sc_name_site(o, out, sc_module_name(o->sites.items[o->site].module),
                 o->seen[o->site].type == SC_TERMS ? SC_KIND_OUTPUT_NOT_REDUCED : SC_KIND_UNEXPLAINED,
                 "the model's outputs differ");
}

static void name_hand_over(const sc_origin *o, sc_findings *out) {
    const sc_hand_over *wrong = sc_wrong_hand_over(o->facts, -1);
    const sc_whole *whole = sc_whole_at(o->facts, wrong->block);
    const sc_module *block = sc_block_holding(whole->first);
    sc_finding *finding = sc_name(
        o, out, block ? block->name : whole->name, SC_KIND_UNEXPLAINED,
        sc_format(o->facts->arena,
                  "its weights' gradients are right, but its %s is %.3g times as long as the reference's",
                  wrong->backward ? "input's gradient" : "output", wrong->factor));
    finding->factor = wrong->factor;
    finding->error = fabs(wrong->factor - 1);
    finding->limit = wrong->limit;
    finding->next = wrong->backward
                        ? "compare the backward of this block's first operations, and the hooks on its input"
                        : "compare the forward of this block's last operations, and the hooks on its output";
    sc_add_holders(o->facts, out, finding, wrong->block);
}

sc_finding sc_diagnose(sc_arena *arena, const sc_origin *origin) {
    static void (*const by_source[])(const sc_origin *,
                                     sc_findings *) = {[SC_FROM_FORWARD] = sc_name_forward,
                                                       [SC_FROM_OUTPUT] = name_output,
                                                       [SC_FROM_LOSS] = name_loss,
                                                       [SC_FROM_BACKWARD] = sc_name_backward,
                                                       [SC_FROM_GRADIENT] = sc_name_gradient,
                                                       [SC_FROM_HAND_OVER] = name_hand_over,
                                                       [SC_FROM_FACTOR] = sc_name_factor,
                                                       [SC_FROM_CLIP] = sc_name_clipping};
    sc_findings named = {arena};
    if (!sc_name_in_loop(origin, &named))
        (origin->by_sketches ? sc_name_by_sketches : by_source[origin->source])(origin, &named);
    return named.items[0];
}
