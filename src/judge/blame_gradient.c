/* Faults in how weight gradients are reduced or kept, where the activations' gradients are right. */
#include <math.h>

#include "judge/blame.h"

static const sc_gradient *gradient_of(const sc_failure *f, int whole) {
    return &f->trial->evidence[f->step].gradients[whole];
}

/* The factor by which parts are a multiple of the reference's gradient, or 0 if they are none. */
static double multiple_of_reference(const sc_failure *f, const sc_parts *parts, int whole,
                                    const sc_values *ref) {
    sc_diff diff = sc_parts_measure(parts, whole, ref, 1);
    double factor = sc_diff_scale(&diff);
    if (!(factor > 0) || !isfinite(factor)) return 0;
    diff = sc_parts_measure(parts, whole, ref, factor);
    return sqrt(diff.diff2) <= gradient_of(f, whole)->limit && !diff.non_finite_mismatch ? factor : 0;
}

double sc_copies_add_up(const sc_failure *f, int whole) {
    if (!(gradient_of(f, whole)->copies_gap > gradient_of(f, whole)->noise)) return 0;
    sc_arena scratch = {0};
    const sc_shape *shape = &sc_trial_whole(f->trial, whole)->start.tensor.shape;
    sc_parts parts = sc_whole_parts(&scratch, &f->trial->layout, whole, SC_AT_GRAD, f->step);
    sc_tensor sum = sc_tensor_new(&scratch, SC_F64, shape);
    SC_EACH (const sc_part, part, &parts)
        SC_EACH (const sc_block, b, &part->map)
            for (int64_t i = 0; b->whole == whole && i < b->rows * b->columns; i++)
                ((double *)sum.data)[b->at + i / b->columns * b->at_row_stride +
                                     i % b->columns * b->at_column_stride] +=
                    part->values.scale *
                    sc_tensor_at(&part->values.tensor,
                                 b->first + i / b->columns * b->row_stride + i % b->columns);
    sc_block all = sc_block_run(whole, 0, 0, sc_shape_count(shape));
    sc_part summed = {parts.items[0].piece, parts.items[0].entry, {sum, 1, false}, {&all, 1, 1}};
    sc_values ref;
    double factor = sc_whole_values(&scratch, f->trial->reference, whole, SC_AT_GRAD, f->step, &ref)
                        ? multiple_of_reference(f, &(sc_parts){&summed, 1, 1}, whole, &ref)
                        : 0;
    sc_arena_free(&scratch);
    return factor;
}

static bool held_by_fewer_ranks_than_others(const sc_failure *f, int whole) {
    for (int other = 0; other < sc_trial_wholes(f->trial); other++)
        if (!sc_gradient_fails(f->trial, f->step, other) && gradient_of(f, other)->telling &&
            f->trial->layout.by_whole[other].count > f->trial->layout.by_whole[whole].count)
            return true;
    return false;
}

/* Values that a narrower type holds exactly came through it, whatever type they are stored in now. */
static bool came_through_narrow_type(const sc_parts *parts) {
    int64_t seen = 0;
    for (int64_t i = 0; parts->count && i < sc_tensor_count(&parts->items[0].values.tensor) && seen < 256;
         i++) {
        int exponent = 0;
        double mantissa = frexp(sc_tensor_at(&parts->items[0].values.tensor, i), &exponent) * 0x1p11;
        if (mantissa != round(mantissa)) return false;
        seen += mantissa != 0;
    }
    return seen >= 8;
}

static sc_signature of_disagreeing_copies(const sc_failure *f, int whole, bool most_fail) {
    double sum = sc_copies_add_up(f, whole);
    const char *adds_up = "the ranks' copies of its gradient disagree, and add up to the right one";
    if (sc_is_tied_across_stages(f->trial, whole) && f->gradients < 3)
        return (sc_signature){SC_KIND_TIED_GRAD_NOT_SYNCED,
                              sum > 0 ? adds_up : "the gradients of its tied copies disagree"};
    if (f->trial->evidence[f->step].data_groups > 1 && most_fail)
        return (sc_signature){SC_KIND_DP_GRAD_NOT_SYNCED,
                              "each data-parallel rank keeps a gradient of its own"};
    if (sum > 0) return (sc_signature){SC_KIND_REPLICATED_GRAD_NOT_REDUCED, adds_up};
    return (sc_signature){f->step > 1 || !most_fail ? SC_KIND_BUFFER_RACE : SC_KIND_UNEXPLAINED,
                          "the ranks' copies of its gradient disagree"};
}

/* Gradients that are never cleared would have shown at step 2 already. */
static bool begins_with_the_clip(const sc_failure *f) {
    const sc_step *step = sc_trace_step(f->trial->test, 0, f->step);
    return f->step > 2 && step->loss_factor == 1 && f->trial->test->steer && f->trial->test->world > 1 &&
           (f->trial->evidence[f->step].clip_acts || step->max_value > 0) &&
           2 * f->gradients > sc_trial_wholes(f->trial);
}

static sc_signature signature_of(const sc_failure *f, int whole, sc_arena *scratch) {
    const sc_trial *trial = f->trial;
    const sc_gradient *gradient = gradient_of(f, whole);
    int telling = 0;
    for (int other = 0; other < sc_trial_wholes(trial); other++) telling += gradient_of(f, other)->telling;
    bool most_fail = 4 * f->gradients > 3 * telling;
    sc_parts parts = sc_whole_parts(scratch, &trial->layout, whole, SC_AT_GRAD, f->step);
    sc_values ref;
    if (!parts.count) return (sc_signature){SC_KIND_UNEXPLAINED, "it gets no gradient in the test"};
    if (!sc_whole_values(scratch, trial->reference, whole, SC_AT_GRAD, f->step, &ref))
        return (sc_signature){SC_KIND_UNEXPLAINED, "it gets a gradient only in the test"};
    if (gradient->diff.non_finite_mismatch)
        return (sc_signature){SC_KIND_UNEXPLAINED, "its gradient is not finite in one of the runs"};
    if (gradient->copies_gap > gradient->copies_limit) return of_disagreeing_copies(f, whole, most_fail);
    double factor = multiple_of_reference(f, &parts, whole, &ref);
    const char *scaled =
        sc_format(trial->arena, "its gradient is %.4g times the reference's, unlike other weights'", factor);
    if (factor > 0 && held_by_fewer_ranks_than_others(f, whole))
        return (sc_signature){SC_KIND_EXPERT_GRAD_SCALE, scaled, factor};
    if (factor > 1 && trial->evidence[f->step].data_groups < 2 && sc_layout_explains(trial, factor, 0.05))
        return (sc_signature){SC_KIND_GRAD_REDUCED_TWICE, scaled, factor};
    if (factor > 0) return (sc_signature){SC_KIND_GRAD_WRONG_DIVISOR, scaled, factor};
    if (begins_with_the_clip(f))
        return (sc_signature){SC_KIND_GRAD_NORM_PARTIAL,
                              "the gradients agree until they are large enough to be clipped, as if each "
                              "rank clipped its own before they were summed"};
    if (most_fail && f->step > 1)
        return (sc_signature){SC_KIND_ACCUMULATION_LOST, "the gradients still hold those of the step before"};
    if (most_fail && sc_micro_batches(trial->test, f->step) > 1)
        return (sc_signature){SC_KIND_ACCUMULATION_LOST,
                              "each micro-batch's backward is right, but their sum is not"};
    bool shared = !most_fail && parts.count > 1 && trial->evidence[f->step].data_groups > 1;
    return (sc_signature){shared ? SC_KIND_BUFFER_RACE : SC_KIND_UNEXPLAINED,
                          "the gradient of its output is right, but its own is not"};
}

static bool is_coarse_reduction(const sc_failure *f, int whole, sc_arena *scratch) {
    for (int other = 0; other < sc_trial_wholes(f->trial); other++)
        if (gradient_of(f, other)->telling &&
            !(gradient_of(f, other)->error < 4 * sc_dtypes[SC_BF16].roundoff * gradient_of(f, other)->size))
            return false;
    sc_parts ours = sc_whole_parts(scratch, &f->trial->layout, whole, SC_AT_GRAD, f->step),
             theirs = sc_whole_parts(scratch, &f->trial->reference->layout, whole, SC_AT_GRAD, f->step);
    return came_through_narrow_type(&ours) != came_through_narrow_type(&theirs);
}

void sc_blame_gradient(sc_failure *f, int whole) {
    sc_trial *trial = f->trial;
    sc_arena scratch = {0};
    const char *name = sc_trial_whole(trial, whole)->name;
    if (is_coarse_reduction(f, whole, &scratch))
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_PRECISION_FLAGS, name, f->step, SC_PHASE_GRAD,
                "one run sums its gradients in a 16-bit type")
            ->next = "reduce and accumulate gradients in the same type in both runs";
    sc_signature found = signature_of(f, whole, &scratch);
    sc_arena_free(&scratch);
    const sc_gradient *gradient = gradient_of(f, whole);
    sc_finding *finding =
        SC_FIND(trial, SC_FAILURE, found.kind, name, f->step, SC_PHASE_GRAD, "%s", found.what);
    if ((found.kind == SC_KIND_GRAD_NORM_PARTIAL)) {
        finding->phase = SC_PHASE_NORM;
        finding->next = "clip after the gradients are summed over the ranks, not before";
    }
    finding->error = gradient->error / gradient->size;
    finding->limit = gradient->limit / gradient->size;
    if (found.factor > 0) finding->factor = found.factor;
    finding->consequences = f->gradients - 1;
    sc_finding_add_holders(trial, finding, whole);
    sc_heat_map_of_gradient(f, whole);
}
