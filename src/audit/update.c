/* Probe 3: does the clip use the whole gradient's norm, and does the optimizer move the weights by its
 * formula? */
#include <string.h>

#include "audit/probes.h"

enum { SAMPLES = 32, FIRST_LARGE = 3 }; /* the step from which the loss is made large, and then twice that */
static const double FORMULA_LIMIT = 0.02, ROUNDING = 2.4e-7;
static const double FAR_OVER = 16, SHORT = 0.97; /* times the threshold */

typedef struct {
    double whole, every_copy,
        *own; /* norms: of the gradient, of all that any rank holds, and of each rank's */
    bool known;
} norms;

static double same_norm(const sc_audited *run) { return run->narrow ? 1e-2 : 2e-5; }

static norms norms_at(const sc_audited *run, int step) {
    norms found = {.own = SC_NEW(run->arena, double, run->ranks.count), .known = true};
    SC_EACH_RANK (rank, run)
        SC_EACH (const sc_held, weight, &rank->weights) {
            found.known &= weight != weight->family->items[0] || sc_gradient_cover(weight->family, step) >= 0;
            SC_EACH (const sc_gradient_run, piece, &weight->gradients[step]) {
                found.known &= !sc_true_in(piece->json, "partial");
                found.own[rank->index] = hypot(found.own[rank->index], piece->digest.norm);
                found.every_copy = hypot(found.every_copy, piece->digest.norm);
                if (piece->original == piece) found.whole = hypot(found.whole, piece->digest.norm);
            }
        }
    return found;
}

/* The one threshold that known clipping functions were given at this step, or NaN. */
static double threshold_at(const sc_audited *run, int step) {
    double threshold = NAN;
    SC_EACH_RANK (rank, run)
        SC_EACH_EVENT (event, rank, "clip") {
            if (event->step != step) continue;
            if (!isnan(threshold) && threshold != sc_number_in(event->json, "max_norm")) return NAN;
            threshold = sc_number_in(event->json, "max_norm");
        }
    return threshold;
}

/* The program's "scale" on the loss, or our "factor". */
static double on_the_loss(const sc_audited *run, int step, const char *key) {
    double found = NAN;
    SC_EACH_EVENT (event, &run->ranks.items[0], "backward")
        if (event->step == step) found = sc_number_in(event->json, key);
    return found;
}

/* The step before had an idle clip, so it shows how large these steps' gradients were. */
static bool falls_short(const sc_audited *run, const norms at[2], double threshold) {
    int idle = FIRST_LARGE - 1;
    double unclipped = norms_at(run, idle).whole / on_the_loss(run, idle, "factor") *
                       on_the_loss(run, FIRST_LARGE, "factor");
    return unclipped > FAR_OVER * threshold && fmax(at[0].whole, at[1].whole) < SHORT * threshold;
}

static bool clips_each_tensor(const sc_audited *run, const sc_audit_rank *rank) {
    int same = 0, all = 0;
    SC_EACH (const sc_held, weight, &rank->weights) {
        if (!weight->gradients[FIRST_LARGE].count || !weight->gradients[FIRST_LARGE + 1].count) continue;
        same += sc_near(weight->gradients[FIRST_LARGE].items[0].digest.norm,
                        weight->gradients[FIRST_LARGE + 1].items[0].digest.norm, same_norm(run));
        all++;
    }
    return all > 1 && 2 * same > all;
}

/* A rank whose part of the gradient was clipped by itself: to the threshold, or just as another's part. */
static const sc_audit_rank *clipped_alone(const sc_audited *run, const norms at[2], double threshold) {
    double near = same_norm(run);
    SC_EACH_RANK (rank, run) {
        double own = at[0].own[rank->index], together = 0;
        if (!(own > 0 && own < (1 - 10 * near) * at[0].whole) || !sc_near(at[1].own[rank->index], own, near))
            continue;
        if (sc_near(own, threshold, near)) return rank;
        SC_EACH_RANK (other, run) together += sc_near(at[0].own[other->index], own, near);
        if (together == (double)run->ranks.count && !run->narrow && isnan(threshold) &&
            !clips_each_tensor(run, rank) &&
            sc_near(pow(at[0].whole / own, 2), round(pow(at[0].whole / own, 2)), 10 * near))
            return rank;
    }
    return NULL;
}

static void test_clip(sc_probing *self) {
    const sc_audited *run = self->run;
    if (run->steps <= FIRST_LARGE) {
        sc_add_clause(&self->skipped, "the clip needs %d steps to be tested", FIRST_LARGE + 1);
        return;
    }
    if (sc_ranks_step_alone(run, FIRST_LARGE - 1)) {
        sc_add_clause(&self->skipped, "the ranks share no gradient, so each may clip its own");
        return;
    }
    const norms at[2] = {norms_at(run, FIRST_LARGE), norms_at(run, FIRST_LARGE + 1)};
    if (!at[0].known || !at[1].known || !(at[0].whole > 0)) {
        sc_add_clause(&self->skipped, "the gradient's norm cannot be put together from the ranks' parts");
        return;
    }
    double threshold = threshold_at(run, FIRST_LARGE), near = same_norm(run),
           scale = on_the_loss(run, FIRST_LARGE, "scale");
    bool steady = sc_near(at[1].whole, at[0].whole, near);
    const sc_audit_rank *alone = clipped_alone(run, at, threshold);
    sc_finding *finding = NULL;
    if (alone) {
        finding = sc_find(
            self->out, SC_PROVES_BUG, SC_KIND_GRAD_NORM_PARTIAL, "grad_norm", FIRST_LARGE, SC_PHASE_NORM,
            "the clip brings one rank's part of the gradient to %.4g, and leaves the whole at %.4g",
            at[0].own[alone->index], at[0].whole);
        finding->factor = at[0].whole / at[0].own[alone->index];
        sc_add_ranks(self->out, finding, alone, alone);
    } else if (scale > 1 && sc_near(at[0].whole * scale, threshold, 10 * near)) {
        finding =
            sc_find(self->out, SC_PROVES_BUG, SC_KIND_UNEXPLAINED, "grad_norm", FIRST_LARGE, SC_PHASE_NORM,
                    "the gradients are clipped while they still carry the loss scale of %g", scale);
        finding->factor = 1 / scale;
        finding->next = "call `scaler.unscale_(optimizer)` before clipping";
    } else if (!sc_near(at[1].whole, at[0].whole, 5 * near) &&
               sc_near(at[1].every_copy, at[0].every_copy, near / 10)) {
        sc_find(self->out, SC_PROVES_BUG, SC_KIND_GRAD_NORM_COUNTS_REPLICAS, "grad_norm", FIRST_LARGE,
                SC_PHASE_NORM,
                "the clip holds a norm steady that counts every copy of a weight, and leaves the true one at "
                "%.5g and then %.5g",
                at[0].whole, at[1].whole);
    } else if (steady && (isnan(threshold) || sc_near(at[0].whole, threshold, 10 * near))) {
        sc_add_clause(&self->passed, "the clip holds the whole gradient's norm at %.4g", at[0].whole);
    } else if (at[0].whole > (1 + 10 * near) * threshold) {
        bool split = false;
        SC_EACH_RANK (rank, run) split |= at[0].own[rank->index] < (1 - near) * at[0].whole;
        finding = sc_find(self->out, split ? SC_NOT_COMPARED : SC_NOTE, SC_KIND_GRAD_NORM_PARTIAL,
                          "grad_norm", FIRST_LARGE, SC_PHASE_NORM,
                          "the clip's threshold is %.4g, but it leaves the whole gradient's norm at %.4g",
                          threshold, at[0].whole);
        finding->next = "that is right if it is meant for some weights only; otherwise sum the squared norm "
                        "over all shards and stages";
    } else if (falls_short(run, at, threshold)) {
        sc_find(self->out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, "grad_norm", FIRST_LARGE, SC_PHASE_NORM,
                "the clip acts at %.4g, but the optimizer gets a gradient whose norm is only %.4g", threshold,
                at[0].whole)
            ->next =
            "clip after the gradients are averaged and scaled, and count each weight once in the norm";
    } else {
        sc_add_clause(&self->skipped, "no clip by the whole gradient's norm was seen to act");
    }
}

typedef struct {
    const sc_json *settings;
    bool adam, decoupled, first;
    double steps, betas[2];
} rule;

static double setting(const rule *r, const char *name) {
    return sc_json_number(sc_json_get(r->settings, name), sc_true_in(r->settings, name));
}

/* As PyTorch documents Adam, AdamW and SGD. */
static double change_by(const rule *r, double weight, double gradient, double mean, double square) {
    double lr = setting(r, "lr"), decay = setting(r, "weight_decay"), momentum = setting(r, "momentum");
    gradient = (setting(r, "maximize") != 0 ? -gradient : gradient) + (r->decoupled ? 0 : decay * weight);
    if (!r->adam) {
        double buffer =
            r->first || momentum == 0 ? gradient : momentum * mean + (1 - setting(r, "dampening")) * gradient;
        return -lr * (setting(r, "nesterov") != 0 ? gradient + momentum * buffer : buffer);
    }
    mean = (r->betas[0] * mean + (1 - r->betas[0]) * gradient) / (1 - pow(r->betas[0], r->steps + 1));
    square = (r->betas[1] * square + (1 - r->betas[1]) * gradient * gradient) /
             (1 - pow(r->betas[1], r->steps + 1));
    return -lr * (mean / (sqrt(square) + setting(r, "eps")) + (r->decoupled ? decay * weight : 0));
}

/* Beyond the weights' rounding, for the size of the update. */
static double formula_error(const sc_json *json, rule r) {
    double weight[SAMPLES], gradient[SAMPLES], mean[SAMPLES], square[SAMPLES], after[SAMPLES], gap = 0,
                                                                                               size = 0;
    int count = sc_numbers_in(json, "weight", weight, SAMPLES);
    sc_numbers_in(json, "gradient", gradient, SAMPLES);
    sc_numbers_in(json, "after", after, SAMPLES);
    sc_numbers_in(json, "exp_avg_sq", square, SAMPLES);
    r.first = !sc_numbers_in(json, r.adam ? "exp_avg" : "momentum_buffer", mean, SAMPLES);
    for (int i = 0; i < count; i++) {
        double change = change_by(&r, weight[i], gradient[i] / sc_json_number(sc_json_get(json, "scale"), 1),
                                  mean[i], square[i]);
        gap = hypot(gap, fmax(0, fabs(after[i] - weight[i] - change) - ROUNDING * fabs(weight[i])));
        size = hypot(size, fmax(fabs(change), fabs(after[i] - weight[i])));
    }
    return gap > 0 ? gap / size : 0;
}

/* NaN for an optimizer that we do not know. Others' Adams differ in where epsilon goes, which shows only in
 * the step with a small gradient. */
static double error_of_step(const sc_event *event) {
    const char *path = sc_text_in(event->json, "class"),
               *name = strrchr(path, '.') ? strrchr(path, '.') + 1 : path;
    static const char *const adams[] = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"};
    bool own = sc_starts_with(path, "torch.optim.");
    rule r = {sc_json_get(event->json, "settings"), sc_strings_hold(SC_STRINGS_OF(adams), name),
              .steps = sc_number_in(event->json, "steps")};
    if ((!r.adam && !sc_equal(name, "SGD")) || (!own && event->step > 1) || setting(&r, "amsgrad") != 0 ||
        sc_ends_with(sc_text_in(event->json, "dtype"), "16") ||
        (r.adam && sc_numbers_in(r.settings, "betas", r.betas, 2) < 2))
        return NAN;
    r.decoupled = sc_equal(name, "AdamW") || setting(&r, "decoupled_weight_decay") != 0;
    double error = formula_error(event->json, r);
    r.decoupled = r.adam;
    return own ? error : fmin(error, formula_error(event->json, r));
}

static void test_formula(sc_probing *self) {
    const char *known = NULL, *unknown = NULL;
    SC_EACH_RANK (rank, self->run)
        SC_EACH_EVENT (event, rank, "formula") {
            const sc_held *weight = sc_weight_of(rank, sc_json_get(event->json, "parameter"));
            const char *path = sc_text_in(event->json, "class"),
                       *name = strrchr(path, '.') ? strrchr(path, '.') + 1 : path;
            double error = error_of_step(event);
            if (!isnan(error)) known = name;
            if (isnan(error) && event->step == 1) unknown = name;
            if (!(error > FORMULA_LIMIT) || !weight) continue;
            sc_finding *finding = sc_find(
                self->out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, weight->name, event->step, SC_PHASE_UPDATE,
                "`%s` moves `%s` otherwise than the formula of %s says", path, weight->name, name);
            finding->error = error, finding->limit = FORMULA_LIMIT;
            finding->next = "that is right for a variant of the rule, or a hook on the step; otherwise "
                            "compare it with PyTorch's own";
            return;
        }
    if (known) sc_add_clause(&self->passed, "%s follows its formula", known);
    if (unknown) sc_add_clause(&self->skipped, "the step of %s was not recomputed", unknown);
}

static bool never_moves(const sc_audited *run, const sc_held *weight) {
    for (int step = 2; step <= run->steps + 1; step++)
        if (weight->at[step].hash && weight->at[step].hash != weight->at[1].hash) return false;
    return run->steps > 2 && weight->at[SC_MIN(run->steps, SC_AUDIT_STEPS)].hash;
}

static bool master_moves(const sc_audit_rank *rank, const sc_held *weight) {
    SC_EACH_EVENT (event, rank, "formula") {
        double before[SAMPLES], after[SAMPLES];
        if (sc_weight_of(rank, sc_json_get(event->json, "parameter")) != weight ||
            !weight->gradients[1].count || !(weight->gradients[1].items[0].digest.norm > 0) ||
            sc_ends_with(sc_text_in(weight->json, "dtype"), "16"))
            continue;
        sc_numbers_in(event->json, "weight", before, SAMPLES);
        sc_numbers_in(event->json, "after", after, SAMPLES);
        if (!sc_near(after[0], before[0], 1e-5) && sc_true_in(weight->gradients[1].items[0].json, "flat"))
            return true;
    }
    return false;
}

static bool is_left_out(const sc_audit_rank *rank, const sc_held *weight, bool *strays) {
    bool left_out = false;
    SC_EACH_EVENT (event, rank, "update") {
        *strays &= sc_number_in(event->json, "strays") > 0;
        SC_JSON_EACH (id, sc_json_get(event->json, "left_out")) left_out |= sc_weight_of(rank, id) == weight;
    }
    return left_out;
}

static void test_moves(sc_probing *self) {
    const sc_audited *run = self->run;
    const sc_held *idle = NULL;
    int idle_count = 0, moving = 0;
    SC_EACH (sc_family *const, family, &run->families) {
        const sc_held *weight = (*family)->items[0];
        bool strays = true, stays = true;
        if (!sc_true_in(weight->json, "trainable") || !weight->start.count) continue;
        SC_EACH (sc_held *const, member, *family) stays &= never_moves(run, *member);
        moving += !stays;
        if (!stays) continue;
        if (is_left_out(weight->rank, weight, &strays) && strays) {
            sc_find(self->out, SC_PROVES_BUG, SC_KIND_UNEXPLAINED, weight->name, 1, SC_PHASE_UPDATE,
                    "`%s` gets a gradient and never moves, while the optimizer holds tensors that are in no "
                    "model and get none",
                    weight->name)
                ->next = "make the optimizer from the model's final weights: after sharding, moving or "
                         "loading it, and before any forward";
            return;
        }
        if (master_moves(weight->rank, weight)) {
            sc_find(self->out, SC_PROVES_BUG, SC_KIND_STALE_PARAMS, weight->name, 1, SC_PHASE_UPDATE,
                    "the optimizer updates a copy of `%s`, and the model never gets it", weight->name);
            return;
        }
        if (!idle_count++) idle = weight;
    }
    if (idle)
        sc_find(self->out, moving ? SC_NOTE : SC_NOT_COMPARED, SC_KIND_ZERO_GRADIENT, idle->name, 1,
                SC_PHASE_UPDATE, "%d trainable weight%s did not move in %d steps, such as `%s`", idle_count,
                idle_count == 1 ? "" : "s", run->steps, idle->name)
            ->next = "check the learning rate, and that the optimizer holds the model's weights";
    if (moving)
        sc_add_clause(&self->passed, idle ? "the other weights move" : "every trainable weight moves");
}

void sc_probe_update(sc_probing *self) {
    if (!self->run->steps || !sc_events_of(self->run->ranks.items, "update")->count) {
        sc_add_clause(&self->skipped, "no `torch.optim` optimizer took a step");
        return;
    }
    test_moves(self);
    test_clip(self);
    test_formula(self);
}
