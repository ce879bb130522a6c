#include "judge/facts.h"

static const double RANKS_AGREE = 1e-5, /* above the order of a sum in fp32 */
    LOSS_SCALE_FROM = 6,                /* a larger ratio may be a power of two from loss scaling */
    TOKEN_COUNT_FROM = 8;               /* and a larger one still a sum that is divided later */

int sc_micro_batches(const sc_trace *trace, int step) {
    int most = 1;
    for (int rank = 0; rank < trace->world && sc_trace_step(trace, rank, step); rank++) {
        int losses = 0;
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries)
            losses += entry->moment == SC_AT_LOSS && sc_entry_counts(trace, entry, false);
        most = SC_MAX(most, losses);
    }
    return most;
}

sc_loss sc_loss_of(const sc_trace *trace, int step, const uint64_t *batch_keys) {
    sc_loss loss = {.smallest_term = INFINITY, .largest_term = -INFINITY};
    int ranks = 0, first_rank = -1;
    double first_sum = 0;
    for (int rank = 0; rank < trace->world && sc_trace_step(trace, rank, step); rank++) {
        double sum = 0;
        bool any = false;
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries) {
            if (entry->moment != SC_AT_LOSS || !sc_entry_counts(trace, entry, false)) continue;
            double term = sc_tensor_at(entry->tensor, 0) / entry->scale;
            sum += term;
            any = true;
            loss.smallest_term = fmin(loss.smallest_term, term);
            loss.largest_term = fmax(loss.largest_term, term);
            loss.roundoff = fmax(loss.roundoff, sc_dtypes[entry->tensor->dtype].roundoff);
        }
        if (!any) continue;
        if (!ranks++) {
            first_rank = rank;
            first_sum = sum;
        }
        loss.ranks_disagree |= batch_keys && batch_keys[rank] && batch_keys[rank] == batch_keys[first_rank] &&
                               fabs(sum - first_sum) > RANKS_AGREE * fabs(sum);
        loss.mean += sum;
        loss.is_number |= !isnan(sum);
    }
    loss.mean = ranks ? loss.mean / ranks : NAN;
    return loss;
}

/* The twin's loss is a single draw, and can land on the reference's by luck. Its spread follows from the
 * last activation: each value's move, times its gradient, added with random signs. */
static double expected_spread(const sc_facts *facts, int step) {
    const sc_layout *twin = facts->at[step].twin;
    const sc_step *ref = sc_trace_step(facts->ref, facts->ref->world - 1, step),
                  *other = sc_trace_step(twin->trace, facts->ref->world - 1, step);
    const sc_entry *gradient = NULL, *values[2] = {NULL, NULL};
    SC_EACH (const sc_entry, entry, &ref->entries)
        if (!gradient && entry->moment == SC_AT_BACKWARD && entry->output &&
            sc_tensor_count(entry->tensor) > 1 && sc_entry_counts(facts->ref, entry, false))
            gradient = entry;
    for (int i = 0; gradient && i < 2; i++)
        SC_EACH (const sc_entry, entry, &(i ? other : ref)->entries)
            if (entry->moment == SC_AT_FORWARD && entry->output && entry->call == gradient->call &&
                sc_shape_equal(&entry->tensor->shape, &gradient->tensor->shape))
                values[i] = entry;
    if (!values[0] || !values[1]) return 0;
    sc_values theirs = sc_entry_values(values[0]), moved = sc_entry_values(values[1]),
              slope = sc_entry_values(gradient);
    double scale = 1;
    SC_EACH (const sc_entry, entry, &ref->entries) scale = entry->moment == SC_AT_LOSS ? entry->scale : scale;
    double spread2 = sc_values_measure(&theirs, &moved).diff2 / (double)sc_tensor_count(gradient->tensor) *
                     sc_values_measure(&slope, &slope).ref2;
    return sqrt(spread2 * sc_micro_batches(facts->ref, step)) / (ref->loss_factor * scale);
}

static double limit_of(const sc_facts *facts, int step, const sc_loss_gap *gap) {
    const sc_step_facts *at = &facts->at[step];
    sc_loss_evidence seen = {
        .has_twin = facts->has_twin,
        .own_roundoff = fmax(gap->ref.roundoff, gap->test.roundoff),
        .tokens = at->batch.test_input ? (int64_t)at->batch.input->items.count : 0,
        .twin_error = at->twin ? facts->twin_scale * expected_spread(facts, step) / fabs(gap->ref.mean) : 0,
        .weight_noise = at->weight_noise};
    /* Rounded weights move the loss for all tokens alike. */
    if (facts->across_precisions)
        seen.own_roundoff = fmax(seen.own_roundoff, sc_least_noise(facts->arithmetic));
    for (int other = 1; other <= facts->steps; other++) {
        if (!facts->at[other].twin) continue;
        double ref = sc_loss_of(facts->ref, other, NULL).mean,
               twin = sc_loss_of(facts->at[other].twin->trace, other, NULL).mean;
        seen.twin_error = fmax(seen.twin_error, fabs(twin / ref - 1));
    }
    return sc_step_loss_limit(facts->arithmetic, &seen);
}

/* The nearest ratio of two numbers that divide the ranks and micro-batches, or a power of two from loss
 * scaling. */
static double allowed_factor(const sc_facts *facts, int step, double ratio) {
    int64_t ours = (int64_t)facts->test->world * sc_micro_batches(facts->test, step),
            theirs = (int64_t)facts->ref->world * sc_micro_batches(facts->ref, step);
    double best = fmax(ratio, 1 / ratio) > LOSS_SCALE_FROM ? exp2(round(log2(ratio))) : 1;
    for (int64_t a = 1; a <= ours; a++)
        for (int64_t b = 1; ours % a == 0 && b <= theirs; b++) {
            const double tried[] = {(double)a / (double)b, (double)b / (double)a, (double)(a * b),
                                    1 / (double)(a * b)};
            for (size_t i = 0; theirs % b == 0 && i < SC_COUNT(tried); i++)
                if (fabs(log(ratio / tried[i])) < fabs(log(ratio / best))) best = tried[i];
        }
    return best;
}

static bool weighting_explains(const sc_facts *facts, int step, const sc_loss_gap *gap) {
    double large = fmax(gap->test.mean / gap->ref.mean, gap->ref.mean / gap->test.mean),
           terms = sc_micro_batches(facts->test, step);
    double ranks = facts->test->world * terms * facts->ref->world;
    if (large > TOKEN_COUNT_FROM && fabs(large * ranks - round(large * ranks)) <= large * ranks * gap->limit)
        return true;
    if (facts->at[step].batch.groups < 2 && terms < 2) return false;
    double wanted = gap->ref.mean * gap->factor / terms;
    return wanted >= gap->test.smallest_term && wanted <= gap->test.largest_term;
}

sc_loss_gap sc_compare_losses(const sc_facts *facts, int step) {
    const sc_step_batch *batch = &facts->at[step].batch;
    sc_loss_gap gap = {sc_loss_of(facts->ref, step, NULL), sc_loss_of(facts->test, step, batch->keys),
                       .factor = 1};
    gap.known = gap.ref.is_number && (gap.test.is_number || gap.test.roundoff > 0);
    gap.equal = !gap.known || gap.ref.mean == gap.test.mean;
    if (gap.equal) return gap;
    double ratio = gap.test.mean / gap.ref.mean;
    if (ratio > 0 && isfinite(ratio)) gap.factor = allowed_factor(facts, step, ratio);
    double stale = batch->stale_count * allowed_factor(facts, step, fabs(ratio) / batch->stale_count);
    if (fabs(ratio / stale - 1) < fabs(ratio / gap.factor - 1)) gap.factor = stale;
    gap.error = isfinite(ratio) ? fabs(ratio / gap.factor - 1) : INFINITY;
    gap.limit = limit_of(facts, step, &gap);
    gap.equal = gap.error <= gap.limit;
    gap.wrong = !gap.equal && !(isfinite(gap.error) && weighting_explains(facts, step, &gap));
    return gap;
}
