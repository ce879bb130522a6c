#include "judge/blocks.h"

#include "align/weights/align.h"
#include "align/weights/place.h"
#include "judge/gather.h"

static bool is_narrow(sc_arithmetic arithmetic) {
    return arithmetic.fp8 || sc_type_precision(arithmetic.type)->narrow;
}

static bool joined_alike(const sc_bypass *a, const sc_bypass *b) {
    return a->streams == b->streams &&
           (a->source == b->source || a->source == SC_FIRST_STREAM || b->source == SC_FIRST_STREAM);
}

/* The first weight that the runs did not bypass alike, or NULL. */
static const sc_whole *bypassed_otherwise(const sc_facts *facts) {
    const sc_in_block *ours = sc_blocks_of(facts->arena, &facts->layout, facts->wholes),
                      *theirs = facts->blocks.of;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        int i = whole->index;
        if (whole->used && (ours[i].first != theirs[i].first ||
                            (ours[i].first >= 0 && !joined_alike(ours[i].bypass, theirs[i].bypass))))
            return whole;
    }
    return NULL;
}

static bool overflowed(const sc_trace *trace, int step) {
    for (int rank = 0; rank < trace->world; rank++)
        if (sc_trace_step(trace, rank, step)->overflows) return true;
    return false;
}

static const char *why_not_taken(const sc_facts *facts, const sc_trace *trace) {
    if (trace->no_bypass) return trace->no_bypass;
    if (!is_narrow(sc_trace_arithmetic(trace)))
        return "that step is not taken, as its type is too fine to need it";
    if (trace->format < SC_FORMAT_WITH_BYPASS)
        return "an older shardcheck recorded it, and a new recording would be sharper";
    if (trace->ended_before_bypass)
        return "the program ended before the one more step that this takes; try fewer `--steps`";
    return trace == facts->ref
               ? "it calls no repeated modules that keep their input's shape, or they are compiled as one"
               : "it calls no modules that hold the weights of the reference's blocks, or they are compiled "
                 "as one";
}

static const char *why_not(const sc_facts *facts, int step) {
    const sc_trace *lacking = facts->ref->bypassed_step != step    ? facts->ref
                              : facts->test->bypassed_step != step ? facts->test
                                                                   : NULL;
    if (lacking)
        return sc_format(facts->arena, "in the %s, %s", lacking == facts->ref ? "reference" : "test",
                         why_not_taken(facts, lacking));
    const sc_whole *other = bypassed_otherwise(facts);
    if (other)
        return sc_format(facts->arena, "the runs' blocks are built or joined differently, at `%s`",
                         other->name);
    if (overflowed(facts->ref, step) || overflowed(facts->test, step)) return "that step overflowed";
    return NULL;
}

/* Nothing that the blocks compute reaches the loss in this step. So if the loss, or a gradient outside them,
 * is further off than an ordinary step allows, the two runs' streams are not the same. */
static bool streams_agree(const sc_facts *facts, int step) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_gradient *g = &facts->at[step].gradients[whole->index],
                          *plain = &facts->at[1].gradients[whole->index];
        if (facts->blocks.of[whole->index].first < 0 && g->testable && plain->testable &&
            !(g->error <= sc_with_drift(facts, step, fmax(g->limit, plain->limit / plain->size * g->size))))
            return false;
    }
    return !facts->at[step].loss.wrong;
}

/* What the twin and the test say of one weight in all the blocks. */
typedef struct {
    SC_VEC(double) noises, ratios, factors;
} siblings;

static uint64_t role_of(const sc_whole *whole) {
    return sc_hash_pair(sc_name_role(whole->name), (uint64_t)sc_whole_count(whole));
}

static void sharpen_limits(sc_facts *facts, int step) {
    sc_step_facts *at = &facts->at[step];
    sc_table by_role = {0};
    sc_block_evidence seen = {.along_share = sc_along_share(facts, step, step)};
    double twin_factor = sc_median_factor(facts, step, true);
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_gradient *g = &at->gradients[whole->index];
        if (!whole->used || !g->testable) continue;
        siblings *all = SC_TABLE_ITEM(facts->arena, &by_role, role_of(whole), siblings);
        SC_PUSH(facts->arena, &all->noises, g->noise / g->size);
        SC_PUSH(facts->arena, &all->ratios, g->error / g->noise);
        SC_PUSH(facts->arena, &all->factors, fabs(sc_diff_scale(&g->twin_diff) - twin_factor));
    }
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        sc_gradient *g = &at->gradients[whole->index];
        if (!whole->used || !g->testable) {
            g->error = 0; /* the ordinary steps hold such a gradient to being zero or small */
            continue;
        }
        siblings *all = sc_table_get(&by_role, role_of(whole));
        seen.values = sc_whole_count(whole);
        seen.is_vector = sc_is_vector(&whole->start.tensor.shape);
        seen.noise = g->noise / g->size;
        seen.limit = g->limit / g->size;
        seen.twin_factor = fabs(sc_diff_scale(&g->twin_diff) - twin_factor);
        seen.siblings = (int)all->ratios.count;
        seen.siblings_noise = sc_median(all->noises.items, all->noises.count);
        seen.siblings_ratio = sc_median(all->ratios.items, all->ratios.count);
        seen.siblings_factor = sc_median(all->factors.items, all->factors.count);
        sc_block_limits limits =
            sc_block_limits_for(sc_tensor_precision(facts->arithmetic, g->stored), &seen);
        g->unwidened_limit *= limits.error / seen.limit;
        g->limit = limits.error * g->size;
        g->factor = sc_diff_scale(&g->diff) / at->factor - 1;
        g->factor_limit = limits.factor;
        at->wrong_gradients += sc_gradient_is_wrong(facts, step, whole->index);
    }
}

/* The median factor is surely known as well as a typical gradient's own. */
static void judge_common_factor(sc_facts *facts, int step) {
    sc_step_facts *at = &facts->at[step];
    SC_VEC(double) limits = {0};
    for (const sc_gradient *g = at->gradients; g < at->gradients + facts->wholes; g++)
        if (g->factor_limit > 0) SC_PUSH(facts->arena, &limits, g->factor_limit);
    at->factor_limit = sc_with_drift(facts, step, sc_median(limits.items, limits.count));
    at->wrong_factor = !at->clip_acts && !at->wrong_gradients && sc_factor_is_off(facts, step);
}

/* Where the runs part earlier, the updates were not followed this far. */
static bool reached_alike(sc_facts *facts, int step) {
    if (facts->lock_steps < step || facts->same_batch_steps < facts->steps) return false;
    sc_step_update *last = &facts->at[step - 1].update, kept = *last;
    if (!kept.compared) sc_gather_update(facts, step - 1);
    bool same_weights = last->recorded && !last->wrong;
    *last = kept;
    sc_step_batch *batch = &facts->at[step].batch;
    batch->ref = sc_batch_of(facts->arena, facts->ref, step, false);
    sc_gather_batch(facts, step);
    return same_weights && (batch->same || !batch->input);
}

static sc_status skip(sc_facts *facts, const char *why) {
    facts->blocks.why_not = why;
    return SC_OK;
}

sc_status sc_gather_blocks(sc_facts *facts, sc_error *err) {
    if (!facts->steered || !is_narrow(facts->coarsest)) return SC_OK;
    int step = facts->steps + 1;
    sc_step_facts *at = &facts->at[step];
    facts->blocks.of = sc_blocks_of(facts->arena, &facts->reference->layout, facts->wholes);
    for (int whole = 0; whole < facts->wholes; whole++)
        facts->blocks.count += facts->blocks.of[whole].first == whole;
    const char *why = why_not(facts, step);
    if (why) return skip(facts, why);
    if (!reached_alike(facts, step))
        return skip(facts, "the runs reached that step with other weights or data");
    SC_TRY(sc_gather_step_gradients(facts, step, err));
    if (!at->twin) return skip(facts, "no twin took that step");
    at->loss = sc_compare_losses(facts, step);
    at->factor = sc_median_factor(facts, step, false);
    SC_TRY(sc_gather_errors(facts, step, at->factor, err));
    if (!streams_agree(facts, step))
        return skip(facts, "with their blocks left out, the runs do not compute the same");
    sharpen_limits(facts, step);
    judge_common_factor(facts, step);
    sc_gather_hand_overs(facts, step);
    facts->blocks.step = step;
    return SC_OK;
}

bool sc_block_is_wrong(const sc_facts *facts, int whole) {
    const sc_in_block *of = facts->blocks.of;
    for (int other = 0; of[whole].first >= 0 && other < facts->wholes; other++)
        if (of[other].first == of[whole].first && sc_gradient_is_wrong(facts, facts->blocks.step, other))
            return true;
    return of[whole].first >= 0 && sc_wrong_hand_over(facts, of[whole].first);
}

int sc_wrong_blocks(const sc_facts *facts) {
    int wrong = 0;
    for (int whole = 0; facts->blocks.step && whole < facts->wholes; whole++)
        wrong += facts->blocks.of[whole].first == whole && sc_block_is_wrong(facts, whole);
    return wrong;
}

int sc_worst_in_blocks(const sc_facts *facts) {
    int worst = 0;
    double most = 0;
    for (int whole = 0; whole < facts->wholes; whole++) {
        const sc_gradient *g = &facts->at[facts->blocks.step].gradients[whole];
        if (!sc_gradient_is_wrong(facts, facts->blocks.step, whole)) continue;
        double past =
            isfinite(g->error) ? fmax(g->error / g->limit, fabs(g->factor) / g->factor_limit) : INFINITY;
        if (past <= most) continue;
        most = past;
        worst = whole;
    }
    return worst;
}
