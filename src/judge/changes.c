#include "judge/changes.h"

#include "align/weights/place.h"
#include "judge/gather.h"
#include "judge/parts.h"
#include "judge/updates.h"

static const double STRIDE_BAND = 0.2, /* a move this near the typical one is as long */
    STRIDE_SHARE = 0.7,  /* of the change's square, in such moves: it follows signs. Noise has 0.35 */
    FLIP = 0.5,          /* of the typical move: a value that is further off went another way */
    SAME_DISTANCE = 0.2, /* two distances this near may have one cause */
    OWN_COPY = 4; /* times the change: a pinned weight so far off came from a copy that pinning missed */
enum { FEWEST_FOR_A_RULE = 8 }; /* fewer values are alike by chance */

/* A run's weight against the reference's. */
typedef struct {
    double gap, factor;
    double flips, rest; /* how many values went another way, and the distance of the others */
} distance;

typedef struct {
    double size, weight, stride; /* `stride` is the typical move, or 0 if the change does not follow signs */
    bool sketched, has_twin;
    sc_dtype type;
    distance test, twin;
} measured;

static bool is_sketched(const sc_values *values) { return values->sketch || values->stored; }

static double stride_of(const sc_tensor *before, const sc_tensor *after) {
    double square = 0, fourth = 0, near = 0;
    int64_t count = sc_tensor_count(before);
    for (int64_t i = 0; i < count; i++) {
        double move = sc_tensor_at(after, i) - sc_tensor_at(before, i);
        square += move * move;
        fourth += move * move * move * move;
    }
    double stride = sqrt(fourth / square);
    for (int64_t i = 0; i < count; i++) {
        double move = fabs(sc_tensor_at(after, i) - sc_tensor_at(before, i));
        near += fabs(move / stride - 1) <= STRIDE_BAND ? move * move : 0;
    }
    return near > STRIDE_SHARE * square ? stride : 0;
}

static distance distance_of(sc_arena *scratch, const sc_whole *whole, const sc_parts *parts,
                            const sc_values *before, const sc_values *after, double stride) {
    sc_diff diff = sc_parts_measure(parts, whole->index, after, 1);
    distance found = {sc_distance(&diff), NAN, 0, sc_distance(&diff)};
    sc_values own;
    const uint8_t *covered = NULL;
    if (is_sketched(before) || is_sketched(after) || !isfinite(found.gap) ||
        !sc_parts_join(scratch, parts, whole->index, &whole->start.tensor.shape, &own) || is_sketched(&own))
        return found;
    sc_parts_cover(scratch, parts, whole, &covered);
    double along = 0, square = 0, rest2 = 0;
    for (int64_t i = sc_whole_count(whole); i-- > 0;) {
        if (!(covered[i / 8] >> i % 8 & 1)) continue;
        double theirs = sc_tensor_at(&after->tensor, i), move = theirs - sc_tensor_at(&before->tensor, i),
               off = sc_tensor_at(&own.tensor, i) - theirs;
        if (!isfinite(move)) continue;
        along += off * move;
        square += move * move;
        found.flips += stride && fabs(off) > FLIP * stride;
        rest2 += fabs(off) > FLIP * stride ? 0 : off * off;
    }
    found.factor = 1 + along / square;
    if (stride) found.rest = sqrt(rest2);
    return found;
}

/* False if a run did not record the weight after this step. `stride` is NaN at the first. */
static bool measure(const sc_facts *facts, const sc_whole *whole, int step, double stride, measured *m) {
    SC_SCRATCH(scratch);
    sc_values before, after;
    sc_parts parts = sc_live_weights(scratch, facts, whole->index, step + 1), twins = {0};
    if (!parts.count || !sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, 1, &before) ||
        !sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, step + 1, &after))
        return false;
    if (facts->at[1].twin)
        twins = sc_whole_parts(scratch, facts->at[1].twin, whole->index, SC_AT_WEIGHT, step + 1);
    sc_diff change = sc_values_measure(&after, &before);
    *m = (measured){sqrt(change.diff2),
                    sqrt(change.ref2),
                    stride,
                    is_sketched(&before) || is_sketched(&after),
                    twins.count > 0,
                    sc_coarser(parts.items[0].values.tensor.dtype, whole->start.tensor.dtype)};
    if (isnan(stride)) m->stride = m->sketched ? 0 : stride_of(&before.tensor, &after.tensor);
    m->test = distance_of(scratch, whole, &parts, &before, &after, m->stride);
    if (m->has_twin) m->twin = distance_of(scratch, whole, &twins, &before, &after, m->stride);
    return true;
}

static sc_change judge(const sc_facts *facts, const sc_whole *whole, int step, const measured *m,
                       sc_gradient_evidence seen) {
    seen.size = m->size;
    seen.twin_error = m->twin.rest;
    seen.values = sc_whole_count(whole);
    seen.is_vector = sc_is_vector(&whole->start.tensor.shape);
    seen.has_twin = m->has_twin;
    sc_change_limits limits =
        sc_change_limits_for(facts->arithmetic, &seen,
                             &(sc_change_evidence){sc_type_precision(m->type), step, m->weight, m->stride,
                                                   m->twin.flips, m->sketched});
    sc_change change = {true,         m->size,      m->test.gap,   m->test.factor, m->test.rest,
                        limits.noise, limits.limit, m->stride > 0, limits.testable};
    const sc_gradient *gradient = &facts->at[1].gradients[whole->index];
    if (!gradient->testable && (gradient->size > 0 || gradient->error > 0) && m->stride)
        return change; /* signs of noise */
    double values = (double)seen.values;
    if (!(m->test.rest <= limits.limit)) {
        bool scaled = 2 * pow((m->test.factor - 1) * m->size, 2) > m->test.gap * m->test.gap;
        bool plain = seen.is_vector || m->stride || scaled || !(m->test.gap <= limits.narrow_rule);
        change.state = plain ? SC_CHANGE_WRONG : SC_CHANGE_UNSURE;
    } else if (m->test.flips > limits.flips && m->test.gap > limits.roundoff) {
        change.state =
            sc_flips_prove(limits.flips / values, m->test.flips, values) ? SC_CHANGE_WRONG : SC_CHANGE_UNSURE;
        change.error = m->test.gap;
    }
    bool pinning_missed = facts->at[1].batch.stale_count != 1 || m->test.gap > OWN_COPY * m->size;
    if (change.state && facts->test->pinned && pinning_missed) change.state = SC_CHANGE_UNSURE;
    return change;
}

/* A few values that move alike say nothing of the rule, so there the larger weights decide. */
static void settle_rules(const sc_facts *facts, measured *all) {
    int by_sign = 0;
    for (int whole = 0; whole < facts->wholes; whole++)
        by_sign += sc_whole_count(sc_whole_at(facts, whole)) >= FEWEST_FOR_A_RULE &&
                   (all[whole].stride || all[whole].sketched);
    SC_EACH (const sc_whole, whole, &facts->reference->wholes)
        if (!by_sign && all[whole->index].stride) measure(facts, whole, 1, 0, &all[whole->index]);
}

/* With no twin, the noise of a sign is unknown, and so is which vectors have only noise for a gradient. */
static void weigh_without_twin(const sc_facts *facts, sc_change *changes) {
    int wrong = 0, moved = 0;
    for (const sc_change *c = changes; c < changes + facts->wholes; c++) {
        wrong += c->state == SC_CHANGE_WRONG && c->gap > facts->arithmetic->assumed_doubt * c->limit;
        moved += c->size > 0;
    }
    for (int whole = 0; whole < facts->wholes && 2 * wrong <= moved; whole++) {
        bool noisy = changes[whole].by_sign && sc_is_vector(&sc_whole_at(facts, whole)->start.tensor.shape);
        if (changes[whole].state) changes[whole].state = noisy ? SC_CHANGE_FITS : SC_CHANGE_UNSURE;
    }
}

/* `all` keeps the first step's strides for the later ones. */
static sc_change *compare_step(const sc_facts *facts, int step, measured *all) {
    sc_change *changes = SC_NEW(facts->arena, sc_change, facts->wholes);
    SC_VEC(double) noises = {0};
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        measured *m = &all[whole->index];
        changes[whole->index].recorded =
            whole->used && measure(facts, whole, step, step > 1 ? m->stride : NAN, m);
    }
    if (step == 1) settle_rules(facts, all);
    for (int whole = 0; whole < facts->wholes; whole++)
        if (changes[whole].recorded && all[whole].size > 0)
            SC_PUSH(facts->arena, &noises, all[whole].twin.rest / all[whole].size);
    sc_gradient_evidence shared = {.model_noise = sc_median(noises.items, noises.count),
                                   .along_share = facts->along_share,
                                   .further_terms =
                                       sc_micro_batches(facts->test, 1) + facts->test->world - 2};
    SC_EACH (const sc_whole, whole, &facts->reference->wholes)
        if (changes[whole->index].recorded)
            changes[whole->index] = judge(facts, whole, step, &all[whole->index], shared);
    if (!facts->at[1].twin) weigh_without_twin(facts, changes);
    return changes;
}

/* A program may update its own copy of the weights, which it made before they were stirred. */
static bool stirring_was_undone(const sc_facts *facts, const sc_change *changes) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (!changes[whole->index].state || !whole->first->parameter->stirred) continue;
        SC_SCRATCH(scratch);
        sc_values start, stirred;
        if (sc_whole_values(scratch, facts->reference, whole->index, SC_AT_START, 0, &start) &&
            sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, 1, &stirred) &&
            fabs(changes[whole->index].gap / sqrt(sc_values_measure(&start, &stirred).diff2) - 1) <
                SAME_DISTANCE)
            return true;
    }
    return false;
}

/* Gradients that are reduced or averaged only inside the update differ, but the changes do not. */
static bool changes_overrule_gradients(const sc_facts *facts, const sc_change *changes) {
    const sc_step_facts *at = &facts->at[1];
    bool overrule = facts->parted && !at->loss.wrong &&
                    (facts->test->world > 1 || facts->ref->world > 1 || sc_batch_is_recut(facts, 1));
    for (int whole = 0; whole < facts->wholes; whole++) {
        const sc_gradient *g = &at->gradients[whole];
        const sc_change *c = &changes[whole];
        bool off = g->testable && (at->wrong_factor || sc_gradient_is_wrong(facts, 1, whole));
        overrule &= !c->state && (!off || (c->testable && !c->by_sign &&
                                           sc_distance(&g->diff) / g->size > 2 * c->limit / c->size));
    }
    return overrule;
}

/* The runs now drift, the faster if some signs have flipped, so only a wide gap counts. */
static void follow_later_steps(sc_facts *facts, measured *all) {
    bool flipped = false;
    for (int step = 2; step <= facts->same_batch_steps && step <= facts->at[1].twin->trace->steps; step++) {
        for (int whole = 0; whole < facts->wholes; whole++)
            flipped |= all[whole].test.flips > 0 || all[whole].sketched;
        sc_change *changes = compare_step(facts, step, all);
        for (sc_change *c = changes; c < changes + facts->wholes; c++) {
            c->limit = sc_drifted_change_limit(c->limit, c->size, flipped);
            c->state = c->state && !(c->error <= c->limit) ? SC_CHANGE_UNSURE : SC_CHANGE_FITS;
        }
        facts->at[step].changes = changes;
    }
}

sc_status sc_gather_changes(sc_facts *facts, sc_error *err) {
    if (!facts->by_hand || facts->steered_alone || !facts->compared_steps || !facts->same_start) return SC_OK;
    measured *all = SC_NEW(facts->arena, measured, facts->wholes);
    sc_change *changes = compare_step(facts, 1, all);
    if (changes_overrule_gradients(facts, changes)) {
        facts->no_gradients = true;
        facts->parted = facts->at[1].wrong_factor = false;
        SC_TRY(sc_gather_gradients(facts, err));
        SC_TRY(sc_gather_steps(facts, err));
    }
    if (facts->parted) return SC_OK;
    if (stirring_was_undone(facts, changes)) {
        facts->steering_failed = true;
        return SC_OK;
    }
    facts->at[1].changes = changes;
    for (int whole = 0; whole < facts->wholes; whole++)
        facts->parted |= changes[whole].state == SC_CHANGE_WRONG;
    if (!facts->parted && facts->at[1].twin) follow_later_steps(facts, all);
    return SC_OK;
}
