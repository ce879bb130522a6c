/* Do the weights that start equal on several ranks get equal gradients and stay equal, and only those?
 * With no reference, only their values and declared places say which are copies. */
#include "audit/probes.h"

enum { SAMPLES = 32 };
static const double MOSTLY_ZERO =
    0.4; /* a rank that uses only its slice of a whole weight has half or more */
static const double NEGLIGIBLE = 1e-4; /* of a rank's largest gradient: one that is zero but for rounding */
static const double PARTED = 1e-3;     /* of what the steps have moved a weight */

typedef struct {
    const sc_held *a, *b;
    int step;
    double gap;
    const sc_gradient_run *of_a, *of_b; /* NULL if it is the weights that differ */
    const char *excuse;
} parting;

static bool is_embedding(const sc_held *weight) {
    return weight->layer && sc_mentions(weight->layer->class_name, (const char *[]){"embed", NULL});
}

static bool is_matrix(const sc_held *weight) { return sc_number_in(weight->json, "axes") > 1; }

static bool in_one_place(const sc_held *a, const sc_held *b) {
    return sc_equal(sc_text_in(a->json, "place"), sc_text_in(b->json, "place"));
}

/* Shards of a constant start equal too. But no layout splits the norm at a block's entrance, its like in the
 * same block, or one that all heads share. */
static bool normalises_a_stream(const sc_held *weight) {
    const sc_layer *layer = weight->layer;
    if (!layer || (size_t)layer->parent >= weight->rank->layers.count || !layer->in.hash ||
        !sc_mentions(layer->class_name, (const char *[]){"layernorm", "rmsnorm", NULL}))
        return false;
    const sc_layer *block = &weight->rank->layers.items[layer->parent];
    if (sc_mentions(block->class_name, (const char *[]){"attention", "attn", NULL}) &&
        sc_number_in(layer->in_json, "axes") == 4 && sc_number_in(block->in_json, "axes") == 3)
        return !is_matrix(weight);
    SC_EACH (const sc_held, other, &weight->rank->weights)
        if (other->layer && other->layer->parent == layer->parent &&
            other->layer->in.hash == block->in.hash &&
            sc_equal(other->layer->class_name, layer->class_name) &&
            other->start.count == weight->start.count)
            return block->out.count == block->in.count && layer->in.count == block->in.count &&
                   (other->layer == layer || !sc_mentions(layer->name, (const char *[]){"q_", "k_", NULL}));
    return false;
}

/* A stage that gets its input through an attribute, as Megatron's do, shows only by its names. */
static bool on_other_stages(const sc_held *a, const sc_held *b) {
    return a->rank != b->rank && (a->rank->stage != b->rank->stage || !sc_equal(a->name, b->name));
}

static bool hold_the_same_matrices(const sc_audit_rank *a, const sc_audit_rank *b) {
    SC_EACH (const sc_held, weight, &a->weights) {
        size_t id = (size_t)(weight - a->weights.items);
        if (is_matrix(weight) && (id >= b->weights.count || b->weights.items[id].family != weight->family))
            return false;
    }
    return true;
}

/* Whole models, each with its own batch. */
static bool are_replicas(const sc_audit_rank *a, const sc_audit_rank *b) {
    bool drawn = false;
    SC_EACH (const sc_held, weight, &a->weights) drawn |= weight->random && is_matrix(weight);
    return drawn && a->batch[1] != b->batch[1] && hold_the_same_matrices(a, b);
}

static bool are_copies(const sc_held *a, const sc_held *b) {
    if (on_other_stages(a, b)) return a->random && (is_embedding(a) || is_embedding(b));
    return a->rank != b->rank && in_one_place(a, b) &&
           (a->random || normalises_a_stream(a) || (!is_embedding(a) && are_replicas(a->rank, b->rank)));
}

static bool mostly_zero(const sc_gradient_run *piece) {
    double values[SAMPLES];
    int count = sc_numbers_in(piece->json, "samples", values, SAMPLES), zeros = 0;
    for (int i = 0; i < count; i++) zeros += values[i] == 0;
    return zeros >= MOSTLY_ZERO * count;
}

static double largest_gradient(const sc_audit_rank *rank, int step) {
    double largest = 0;
    SC_EACH (const sc_held, weight, &rank->weights)
        SC_EACH (const sc_gradient_run, piece, &weight->gradients[step])
            largest = fmax(largest, piece->digest.norm);
    return largest;
}

/* Ranks with one batch each compute their copy, and its rounding. Others get theirs from a reduction. */
static double negligible(const sc_held *a, const sc_held *b, int step) {
    return a->rank->batch[step] == b->rank->batch[step] ? NEGLIGIBLE * largest_gradient(a->rank, step) : 0;
}

static bool equal_again(const sc_audited *run, const sc_held *a, const sc_held *b, int step) {
    for (int later = step + 1; later <= run->steps + 1; later++)
        if (a->at[later].hash == b->at[later].hash && a->at[later].hash &&
            a->at[later].hash != a->at[step].hash)
            return true;
    return false;
}

static const char *excuse_for(const parting *found) {
    SC_EACH_EVENT (event, found->a->rank, "optimizer")
        if (sc_true_in(event->json, "reduces") &&
            found->a->at[found->step + 1].hash == found->b->at[found->step + 1].hash)
            return "the optimizer reduces the gradients itself";
    if (found->a->rank->stage == SC_UNKNOWN_STAGE && found->b->rank->stage == SC_UNKNOWN_STAGE)
        return "these are two stages of a pipeline from one seed";
    if (sc_is_expert(found->a->name) && found->step == 1) return "these are two experts from one seed";
    bool tied = on_other_stages(found->a, found->b);
    if (found->of_a && !tied && mostly_zero(found->of_a) && mostly_zero(found->of_b))
        return "each rank uses only its own part of it";
    return NULL;
}

/* Weights may drift by rounding unless their gradients were the same bits. Copies that were
 * once brought together again, as in local SGD, will be so after the last step too. */
static parting first_parting(const sc_audited *run, const sc_held *a, const sc_held *b) {
    bool same_bits = true, rejoined = false;
    for (int step = 1; step <= run->steps; step++) {
        SC_EACH (const sc_gradient_run, x, &a->gradients[step])
            SC_EACH (const sc_gradient_run, y, &b->gradients[step]) {
                if (x->first != y->first || x->digest.count != y->digest.count) continue;
                if (sc_true_in(x->json, "partial")) continue;
                same_bits &= x->digest.hash == y->digest.hash;
                double gap = sc_digest_gap(&x->digest, &y->digest),
                       smaller = fmin(x->digest.norm, y->digest.norm);
                if (!(gap > sc_copy_limit(run) && smaller > negligible(a, b, step))) continue;
                rejoined |= equal_again(run, a, b, step);
                if (!rejoined) return (parting){a, b, step, gap, x, y};
            }
        const sc_digest *x = &a->at[step + 1], *y = &b->at[step + 1];
        bool one_idle = on_other_stages(a, b) && !(a->gradients[step].count && b->gradients[step].count);
        same_bits &= !one_idle;
        if (!same_bits || !x->hash || !y->hash ||
            !(sc_digest_gap(x, y) > PARTED * sc_digest_gap(x, &a->start)))
            continue;
        if (!equal_again(run, a, b, step + 1)) return (parting){a, b, step, sc_digest_gap(x, y)};
    }
    return (parting){0};
}

/* A clip turns one weight's unequal gradients into a factor on all the others'. */
static bool differ_by_a_factor(const parting *found, double *factor) {
    return found->of_a && found->a->start.count > 2 &&
           sc_digest_fit(found->of_b->digest.sums, found->of_a->digest.sums, factor) < 1e-2;
}

/* Sure ones first, then as backward goes: from the last weight to the first. */
static bool comes_before(const parting *a, const parting *b) {
    if (!b->a || !a->excuse != !b->excuse) return !b->a || !a->excuse;
    if (a->step != b->step) return a->step < b->step;
    if (!a->of_a != !b->of_a) return a->of_a;
    bool scaled = differ_by_a_factor(a, &(double){0});
    return scaled != differ_by_a_factor(b, &(double){0}) ? !scaled : a->a->order > b->a->order;
}

static bool others_scale_alike(const parting *found, double factor) {
    SC_EACH (const sc_held, weight, &found->b->rank->weights)
        SC_EACH (const sc_gradient_run, piece, &weight->gradients[found->step])
            if (piece->original != piece && piece->original->weight->rank == found->a->rank &&
                piece->digest.norm > 0)
                return false;
    return factor > 0;
}

static sc_finding *name_gradients(sc_findings *out, sc_effect effect, const parting *found) {
    const sc_held *a = found->a, *b = found->b;
    int step = found->step;
    double factor = 0;
    if (differ_by_a_factor(found, &factor) && others_scale_alike(found, factor)) {
        sc_finding *finding = sc_find(
            out, effect, SC_KIND_GRAD_NORM_PARTIAL, a->name, step, SC_PHASE_NORM,
            "the ranks clip or scale their copies of the gradient of `%s` by different factors", a->name);
        finding->factor = factor;
        finding->next = "compute one norm over all shards and stages, and apply its factor to every copy";
        return finding;
    }
    const char *what = sc_format(
        out->arena, "`%s` starts equal on two ranks, but they give it different gradients", a->name);
    if (on_other_stages(a, b))
        return sc_find(out, effect, SC_KIND_TIED_GRAD_NOT_SYNCED, a->name, step, SC_PHASE_GRAD, "%s", what);
    if (a->rank->batch[step] != b->rank->batch[step])
        return sc_find(out, effect, SC_KIND_DP_GRAD_NOT_SYNCED, a->name, step, SC_PHASE_GRAD, "%s", what);
    if (step == 1 && a->rank->batch[1] && hold_the_same_matrices(a->rank, b->rank))
        return sc_find(
            out, effect, SC_KIND_SHARDS_SAME_INIT, a->name, 1, SC_PHASE_INIT,
            "two ranks that split one model start with the same values of `%s`, and of every other matrix",
            a->name);
    if (a->layer && b->layer && a->layer->out.hash && a->layer->out.hash == b->layer->out.hash) {
        sc_finding *finding =
            sc_find(out, effect, SC_KIND_INPUT_GRAD_NOT_REDUCED, sc_holder_name(a), step, SC_PHASE_BACKWARD,
                    "`%s` gives the same output on two ranks, but different gradients come back to it",
                    sc_holder_name(a));
        finding->next = "sum the gradient over the ranks in backward, where this output enters a split layer";
        return finding;
    }
    return sc_find(out, effect, SC_KIND_REPLICATED_GRAD_NOT_REDUCED, a->name, step, SC_PHASE_GRAD, "%s",
                   what);
}

/* Of three or more that should agree. */
static const sc_held *odd_one_out(const parting *found) {
    size_t with_a = 0, with_b = 0, count = found->a->family->count;
    SC_EACH (sc_held *const, member, found->a->family) {
        with_a += (*member)->at[found->step + 1].hash == found->a->at[found->step + 1].hash;
        with_b += (*member)->at[found->step + 1].hash == found->b->at[found->step + 1].hash;
    }
    return count < 3 ? NULL : with_a == count - 1 ? found->b : with_b == count - 1 ? found->a : NULL;
}

static void report(sc_probing *self, const parting *found) {
    sc_findings *out = self->out;
    const sc_held *a = found->a, *odd = odd_one_out(found);
    sc_effect effect = found->excuse ? SC_NOT_COMPARED : SC_PROVES_BUG;
    sc_finding *finding =
        found->of_a ? name_gradients(out, effect, found)
                    : sc_find(out, effect, SC_KIND_STALE_PARAMS, a->name, found->step, SC_PHASE_UPDATE,
                              "the copies of `%s` differ between ranks after the step", a->name);
    finding->error = found->gap;
    sc_add_ranks(out, finding, a->rank, found->b->rank);
    if (found->excuse)
        finding->next =
            sc_format(out->arena, "that is right if %s; otherwise %s", found->excuse, finding->next);
    if (odd)
        finding->what =
            sc_format(out->arena, "%s; only rank %d disagrees, on host %s, device %s", finding->what,
                      odd->rank->index, odd->rank->host, sc_text_in(odd->json, "device"));
}

static bool repeats_a_shard(sc_probing *self, const sc_held *a, const sc_held *b) {
    if (!a->random || a->rank->stage != b->rank->stage || !sc_equal(a->name, b->name) || in_one_place(a, b) ||
        !(sc_true_in(a->json, "gathered") || first_parting(self->run, a, b).a))
        return false;
    bool cloned = sc_is_expert(a->name);
    sc_finding *finding =
        sc_find(self->out, cloned ? SC_NOTE : SC_PROVES_BUG, SC_KIND_SHARDS_SAME_INIT, a->name, 1,
                SC_PHASE_INIT, "two shards of `%s` start with the same values", a->name);
    sc_add_ranks(self->out, finding, a->rank, b->rank);
    return !cloned;
}

/* Only a reduction gives two matrices the same bits as their gradient. */
static bool starts_apart(sc_probing *self) {
    SC_SCRATCH(scratch);
    sc_table by_gradient = {0};
    SC_EACH_RANK (rank, self->run)
        SC_EACH (sc_held, weight, &rank->weights)
            SC_EACH (const sc_gradient_run, piece, &weight->gradients[1]) {
                if (!is_matrix(weight) || !weight->random || !(piece->digest.norm > 0) || mostly_zero(piece))
                    continue;
                uint64_t key = sc_hash_pair(piece->digest.hash, sc_hash_string(weight->name));
                const sc_held *other = sc_table_get(&by_gradient, key);
                sc_table_put(scratch, &by_gradient, key, weight);
                if (!other || !in_one_place(other, weight) || other->at[1].hash == weight->at[1].hash ||
                    !other->at[1].hash || !weight->at[1].hash)
                    continue;
                sc_finding *finding = sc_find(
                    self->out, SC_PROVES_BUG, SC_KIND_REPLICA_INIT_DIFFERS, weight->name, 1, SC_PHASE_INIT,
                    "the ranks share the gradient of `%s`, but start it from different values", weight->name);
                sc_add_ranks(self->out, finding, other->rank, rank);
                return true;
            }
    return false;
}

bool sc_probe_weights(sc_probing *self) {
    parting first = {0};
    size_t compared = 0;
    if (starts_apart(self)) return true;
    SC_EACH (sc_family *const, family, &self->run->families) {
        bool any = false;
        for (size_t i = 1; i < (*family)->count; i++) {
            const sc_held *b = (*family)->items[i], *a = NULL;
            if (repeats_a_shard(self, (*family)->items[0], b)) return true;
            for (size_t j = 0; j < i && !a; j++)
                if (are_copies((*family)->items[j], b)) a = (*family)->items[j];
            if (!a) continue;
            any = true;
            parting found = first_parting(self->run, a, b);
            found.excuse = found.a ? excuse_for(&found) : NULL;
            if (found.a && comes_before(&found, &first)) first = found;
        }
        compared += any;
    }
    if (first.a) report(self, &first);
    if (compared)
        sc_add_clause(&self->passed, "%zu weights and their gradients agree between copies", compared);
    return compared;
}
