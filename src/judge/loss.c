#include "judge/loss.h"

#include <math.h>

sc_loss sc_loss_of(const sc_trace *trace, int step, const uint64_t *data_keys) {
    sc_loss loss = {
        .lowest = INFINITY, .highest = -INFINITY, .smallest_term = INFINITY, .largest_term = -INFINITY};
    int ranks = 0, first_rank = -1;
    double first_sum = 0;
    for (int rank = 0; rank < trace->world && sc_trace_step(trace, rank, step); rank++) {
        double sum = 0;
        bool any = false;
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries) {
            if (entry->moment != SC_AT_LOSS || !sc_entry_counts(trace, entry, false)) continue;
            double term = sc_tensor_at(&entry->tensor, 0) / entry->scale;
            sum += term;
            any = true;
            loss.smallest_term = fmin(loss.smallest_term, term);
            loss.largest_term = fmax(loss.largest_term, term);
            loss.unit = fmax(loss.unit, sc_dtypes[entry->tensor.dtype].roundoff);
        }
        if (!any) continue;
        if (!ranks++) {
            first_rank = rank;
            first_sum = sum;
        }
        loss.ranks_disagree |= data_keys && data_keys[rank] && data_keys[rank] == data_keys[first_rank] &&
                               fabs(sum - first_sum) > 1e-5 * fabs(sum);
        loss.mean += sum;
        loss.lowest = fmin(loss.lowest, sum);
        loss.highest = fmax(loss.highest, sum);
    }
    loss.mean = ranks ? loss.mean / ranks : NAN;
    return loss;
}

/* The twin's loss is a single draw, and can land on the reference's by luck. Its spread follows from the
 * last activation: each value's move, times its gradient, added with random signs. */
static double expected_spread(const sc_trial *trial, int step) {
    const sc_layout *twin = trial->evidence[step].twin;
    const sc_step *ref = sc_trace_step(trial->ref, trial->ref->world - 1, step),
                  *other = sc_trace_step(twin->trace, trial->ref->world - 1, step);
    const sc_entry *gradient = NULL, *values[2] = {NULL, NULL};
    SC_EACH (const sc_entry, entry, &ref->entries)
        if (!gradient && entry->moment == SC_AT_BACKWARD && entry->output &&
            sc_tensor_count(&entry->tensor) > 1 && sc_entry_counts(trial->ref, entry, false))
            gradient = entry;
    for (int i = 0; gradient && i < 2; i++)
        SC_EACH (const sc_entry, entry, &(i ? other : ref)->entries)
            if (entry->moment == SC_AT_FORWARD && entry->output && entry->call == gradient->call &&
                sc_shape_equal(&entry->tensor.shape, &gradient->tensor.shape))
                values[i] = entry;
    if (!values[0] || !values[1]) return 0;
    sc_values theirs = sc_entry_values(values[0]), moved = sc_entry_values(values[1]),
              slope = sc_entry_values(gradient);
    double scale = 1;
    SC_EACH (const sc_entry, entry, &ref->entries) scale = entry->moment == SC_AT_LOSS ? entry->scale : scale;
    double spread2 = sc_values_measure(&theirs, &moved).diff2 / (double)sc_tensor_count(&gradient->tensor) *
                     sc_values_measure(&slope, &slope).ref2;
    return sqrt(spread2 * sc_micro_batches(trial->ref, step)) / (ref->loss_factor * scale);
}

static double relative_noise(const sc_trial *trial, int step, const sc_loss_reading *reading) {
    const sc_limits *limits = &trial->limits;
    /* The loss's own type, and each token's loss rounded to the computing type. */
    double noise = fmax(fmax(reading->ref.unit, reading->test.unit) / 2,
                        limits->unit / (2 * sqrt((double)SC_MAX(trial->evidence[step].tokens, 1))));
    noise = fmax(noise, fmin(limits->unit, 0x1p-24));
    if (!trial->has_twin) return fmax(noise, limits->assumed_noise / 16);
    for (int other = 1; other <= trial->steps; other++) {
        const sc_layout *twin = trial->evidence[other].twin;
        double ref = sc_loss_of(trial->ref, other, NULL).mean;
        if (twin) noise = fmax(noise, fabs(sc_loss_of(twin->trace, other, NULL).mean / ref - 1));
    }
    if (trial->evidence[step].twin)
        noise = fmax(noise, expected_spread(trial, step) / fabs(reading->ref.mean));
    return noise * (1 + trial->evidence[step].weight_noise);
}

/* The nearest ratio of two numbers that divide the ranks and micro-batches, or a power of two from loss
 * scaling. */
static double allowed_factor(const sc_trial *trial, int step, double ratio) {
    int64_t ours = (int64_t)trial->test->world * sc_micro_batches(trial->test, step),
            theirs = (int64_t)trial->ref->world * sc_micro_batches(trial->ref, step);
    double best = ratio > 6 || ratio < 1.0 / 6 ? exp2(round(log2(ratio))) : 1;
    for (int64_t a = 1; a <= ours; a++)
        for (int64_t b = 1; ours % a == 0 && b <= theirs; b++) {
            const double tried[] = {(double)a / (double)b, (double)b / (double)a, (double)(a * b),
                                    1 / (double)(a * b)};
            for (size_t i = 0; theirs % b == 0 && i < SC_COUNT(tried); i++)
                if (fabs(log(ratio / tried[i])) < fabs(log(ratio / best))) best = tried[i];
        }
    return best;
}

static bool weighting_explains(const sc_trial *trial, int step, const sc_loss_reading *r) {
    double large = fmax(r->test.mean / r->ref.mean, r->ref.mean / r->test.mean),
           terms = sc_micro_batches(trial->test, step);
    double ranks = trial->test->world * terms * trial->ref->world;
    if (large > 8 && fabs(large * ranks - round(large * ranks)) <= large * ranks * r->limit)
        return true; /* a sum, divided by the token count later */
    if (trial->evidence[step].data_groups < 2 && terms < 2) return false;
    double wanted = r->ref.mean * r->factor / terms;
    return wanted >= r->test.smallest_term && wanted <= r->test.largest_term;
}

sc_loss_reading sc_read_loss(const sc_trial *trial, int step) {
    sc_loss_reading r = {.ref = sc_loss_of(trial->ref, step, NULL),
                         .test = sc_loss_of(trial->test, step, trial->evidence[step].data_keys),
                         .factor = 1};
    r.known = r.ref.lowest <= r.ref.highest && (r.test.lowest <= r.test.highest || r.test.unit > 0);
    r.right = !r.known || r.ref.mean == r.test.mean;
    if (r.right) return r;
    double ratio = r.test.mean / r.ref.mean;
    if (ratio > 0 && isfinite(ratio)) r.factor = allowed_factor(trial, step, ratio);
    double stale = sc_stale_count_factor(trial, step),
           with_stale = stale * allowed_factor(trial, step, fabs(ratio) / stale);
    if (fabs(ratio / with_stale - 1) < fabs(ratio / r.factor - 1)) r.factor = with_stale;
    r.error = isfinite(ratio) ? fabs(ratio / r.factor - 1) : INFINITY;
    r.limit = trial->limits.loss_ratio * relative_noise(trial, step, &r);
    r.right = r.error <= r.limit;
    r.by_weighting = !r.right && isfinite(r.error) && weighting_explains(trial, step, &r);
    return r;
}
