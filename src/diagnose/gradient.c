/* Faults in how weight gradients are reduced, kept or clipped, where the activations' gradients are right. */
#include "diagnose/signatures.h"
#include "verdict/advice.h"

enum { MOST_TIED = 2 };                /* wrong gradients, if only a tied weight is at fault */
static const double SAME_COUNT = 0.02, /* between the factor and the number of micro-batches */
    SAME_AS_LOSS = 0.1;                /* and between it and the loss's */

static const double SAME_DIRECTION = 0.9, /* a cosine */
    PART_OF_IT = 0.9;                     /* of the right gradient: some micro-batch is missing */

static bool follows_a_right_step(const sc_origin *o) { return o->step > 1 && !sc_is_bypassed(o); }

static bool held_by_fewer_ranks_than_others(const sc_origin *o, int whole) {
    for (int other = 0; other < o->facts->wholes; other++)
        if (!sc_gradient_is_wrong(o->facts, o->step, other) && o->at->gradients[other].testable &&
            o->facts->layout.by_whole[other].count > o->facts->layout.by_whole[whole].count)
            return true;
    return false;
}

static sc_signature of_disagreeing_copies(const sc_origin *o, int whole, bool most_fail) {
    double sum = sc_copies_add_up(o, whole);
    const char *adds_up = "the ranks' copies of its gradient disagree, and add up to the right one";
    if (sc_is_tied_across_stages(o->facts, whole) && o->at->wrong_gradients <= MOST_TIED)
        return (sc_signature){SC_KIND_TIED_GRAD_NOT_SYNCED,
                              sum > 0 ? adds_up : "the gradients of its tied copies disagree"};
    if (o->at->batch.groups > 1 && most_fail)
        return (sc_signature){SC_KIND_DP_GRAD_NOT_SYNCED,
                              "each data-parallel rank keeps a gradient of its own"};
    if (sum > 0) return (sc_signature){SC_KIND_REPLICATED_GRAD_NOT_REDUCED, adds_up};
    return (sc_signature){follows_a_right_step(o) ? SC_KIND_BUFFER_RACE : SC_KIND_UNEXPLAINED,
                          "the ranks' copies of its gradient disagree"};
}

sc_signature sc_scaled_gradient(const sc_origin *o) {
    double factor = o->multiple;
    const char *scaled = sc_format(
        o->facts->arena, "its gradient is %.4g times the reference's, unlike other weights'", factor);
    if (held_by_fewer_ranks_than_others(o, o->whole))
        return (sc_signature){SC_KIND_EXPERT_GRAD_SCALE, scaled, factor};
    if (factor > 1 && o->at->batch.groups < 2 && sc_layout_explains(o->facts, factor, SC_NEAR_COUNT))
        return (sc_signature){SC_KIND_GRAD_REDUCED_TWICE, scaled, factor};
    return (sc_signature){SC_KIND_GRAD_WRONG_DIVISOR, scaled, factor};
}

/* Whether the sum of two steps' gradients leaves far less error, up to a factor from a clip. */
static bool holds_the_last_step(const sc_origin *o, const sc_parts *parts, const sc_values *ref) {
    SC_SCRATCH(scratch);
    sc_values last;
    if (!sc_whole_values(scratch, o->facts->reference, o->whole, SC_AT_GRAD, o->step - 1, &last) ||
        !last.tensor.data || !ref->tensor.data)
        return false;
    sc_values difference = {sc_tensor_new(scratch, SC_F64, &ref->tensor.shape), 1}, ours;
    if (!sc_parts_join(scratch, parts, o->whole, &ref->tensor.shape, &ours)) return false;
    /* What the test has, and the step before had, across this step's gradient. */
    sc_values before = {sc_tensor_new(scratch, SC_F64, &ref->tensor.shape), 1};
    sc_diff ours_along = sc_values_measure(ref, &ours), last_along = sc_values_measure(ref, &last);
    for (int64_t i = 0; i < sc_tensor_count(&ref->tensor); i++) {
        double now = ref->scale * sc_tensor_at(&ref->tensor, i);
        ((double *)difference.tensor.data)[i] =
            ours.scale * sc_tensor_at(&ours.tensor, i) - sc_diff_scale(&ours_along) * now;
        ((double *)before.tensor.data)[i] =
            last.scale * sc_tensor_at(&last.tensor, i) - sc_diff_scale(&last_along) * now;
    }
    sc_diff both = sc_values_measure(&before, &difference);
    return sc_diff_scale(&both) * sqrt(both.ref2 / sc_diff_test2(&both)) > SAME_DIRECTION;
}

static bool backward_was_right(const sc_origin *o) {
    for (size_t i = 0; i < o->sites.count; i++)
        if (o->sites.items[i].backward && o->seen[i].type > SC_WRONG) return true;
    return false;
}

static sc_signature signature_of(const sc_origin *o, int whole) {
    const sc_facts *facts = o->facts;
    const sc_gradient *gradient = &o->at->gradients[whole];
    int testable = 0;
    for (int other = 0; other < facts->wholes; other++) testable += o->at->gradients[other].testable;
    bool most_fail = 4 * o->at->wrong_gradients > 3 * testable;
    sc_parts parts = sc_whole_parts(facts->arena, &facts->layout, whole, SC_AT_GRAD, o->step);
    sc_values ref;
    if (!parts.count) return (sc_signature){SC_KIND_UNEXPLAINED, "it gets no gradient in the test"};
    if (!sc_whole_values(facts->arena, facts->reference, whole, SC_AT_GRAD, o->step, &ref))
        return (sc_signature){SC_KIND_UNEXPLAINED, "it gets a gradient only in the test"};
    if (gradient->diff.non_finite_mismatch)
        return (sc_signature){SC_KIND_UNEXPLAINED, "its gradient is not finite in one of the runs"};
    if (gradient->copies_gap > gradient->copies_limit) return of_disagreeing_copies(o, whole, most_fail);
    if (o->multiple > 0) return sc_scaled_gradient(o);
    if (o->phase == SC_PHASE_NORM)
        return (sc_signature){SC_KIND_GRAD_NORM_PARTIAL,
                              "the gradients agree until they are large enough to be clipped, as if each "
                              "rank clipped its own before they were summed"};
    if (follows_a_right_step(o) && holds_the_last_step(o, &parts, &ref))
        return (sc_signature){SC_KIND_ACCUMULATION_LOST, "the gradients still hold those of the step before"};
    if (!backward_was_right(o))
        return (sc_signature){SC_KIND_UNEXPLAINED,
                              "its gradient is wrong, and no activation's gradient shows why"};
    if (most_fail && sc_micro_batches(facts->test, o->step) > 1)
        return (sc_signature){sc_diff_scale(&gradient->diff) < PART_OF_IT ? SC_KIND_ACCUMULATION_LOST
                                                                          : SC_KIND_UNEXPLAINED,
                              "each micro-batch's backward is right, but their sum is not"};
    if (follows_a_right_step(o) && !most_fail && parts.count > 1 && o->at->batch.groups > 1)
        return (sc_signature){
            SC_KIND_BUFFER_RACE,
            "backward is right, but a few reduced gradients are not, though they were in earlier steps"};
    return (sc_signature){SC_KIND_UNEXPLAINED,
                          "the gradient of its module's output is right, but its own is not"};
}

void sc_name_gradient(const sc_origin *o, sc_findings *out) {
    sc_finding *finding = sc_name_whole(o, out, signature_of(o, o->whole));
    if (finding->kind == SC_KIND_UNEXPLAINED && sc_micro_batches(o->facts->test, o->step) > 1 &&
        2 * o->at->wrong_gradients > o->facts->wholes)
        finding->next =
            "look at how the gradients are accumulated, reduced and cleared between backward and the step";
    if (o->phase == SC_PHASE_NORM)
        finding->next = "clip after the gradients are summed over the ranks, not before";
}

void sc_name_factor(const sc_origin *o, sc_findings *out) {
    double factor = o->at->factor, ratio = o->at->loss.test.mean / o->at->loss.ref.mean;
    int micro_batches = sc_micro_batches(o->facts->test, o->step), largest = 0;
    /* Ranks may rightly hold shares of the loss, so a smaller one is at fault only by a count of
     * micro-batches. */
    bool from_loss = fabs(ratio / factor - 1) < fmin(SAME_AS_LOSS, fabs(factor - 1) / 2) &&
                     (factor > 1 || (micro_batches > 1 && fabs(factor * micro_batches - 1) < SAME_COUNT));
    bool undivided = from_loss && micro_batches > 1 && fabs(factor / micro_batches - 1) < SAME_COUNT;
    for (int whole = 0; whole < o->facts->wholes; whole++)
        if (o->at->gradients[whole].size > o->at->gradients[largest].size) largest = whole;
    sc_finding *finding =
        sc_name(o, out, from_loss ? "loss" : sc_whole_at(o->facts, largest)->name,
                undivided ? SC_KIND_LOSS_NOT_DIVIDED : SC_KIND_GRAD_WRONG_DIVISOR,
                sc_format(o->facts->arena, "%s are %.5g times the reference's",
                          from_loss ? "the loss and all gradients" : "this gradient and all others", factor));
    if (from_loss) finding->phase = SC_PHASE_LOSS;
    if (from_loss && !undivided) finding->next = SC_FACTOR_IN_LOSS;
    sc_add_factor(o->facts, out, finding);
}

static sc_signature of_clipping(const sc_origin *o) {
    switch (o->clipping.pattern) {
    case SC_CLIPS_UNEVENLY:
        return (sc_signature){SC_KIND_CLIP_ON_ONE_RANK,
                              "on some ranks this gradient is not clipped by the same factor as the others"};
    case SC_CLIPS_BY_OWN_PART:
        return (sc_signature){SC_KIND_GRAD_NORM_PARTIAL,
                              "the gradients are right, but each rank clips by the norm of its own part"};
    case SC_CLIPS_COUNTING_COPIES:
        return (sc_signature){
            SC_KIND_GRAD_NORM_COUNTS_REPLICAS,
            "the gradients are right, but the clipping norm counts every copy of a replicated weight"};
    default:
        return (sc_signature){
            o->at->factor > 1 ? SC_KIND_GRAD_NORM_PARTIAL : SC_KIND_GRAD_NORM_COUNTS_REPLICAS,
            sc_format(
                o->facts->arena,
                "the gradients are right, but they are clipped as if their norm were %.4g times what it is",
                1 / o->at->factor)};
    }
}

void sc_name_clipping(const sc_origin *o, sc_findings *out) {
    sc_signature found = of_clipping(o);
    sc_finding *finding = sc_name(o, out, o->clipping.odd_one ? o->clipping.odd_one->name : "grad_norm",
                                  found.kind, found.what);
    finding->consequences = 0;
    if (o->clipping.pattern == SC_CLIPS_BY_OTHER_NORM)
        finding->next =
            "compare how the norm is computed: each weight must count once, over all shards and stages";
    sc_add_factor(o->facts, out, finding);
    if (!o->clipping.odd_one) return;
    finding->factor = o->clipping.odd_factor;
    finding->error = fmax(fabs(finding->factor - 1), finding->limit);
}
