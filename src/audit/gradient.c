/* Probe 2: is the gradient that the optimizer gets the gradient of the loss, up to one factor on all of it?
 */
#include <stdlib.h>

#include "audit/slopes.h"

enum { SAMPLES = 32, STALE_RUN = 12 };
/* Of a direction's size. Healthy programs stayed under a tenth of the first. */
static const double WIDE_TOLERANCE = 2e-3, NARROW_TOLERANCE = 0.06;
static const double ERRORS = 4;         /* times the error that the higher differences show */
static const double SURE = 2;           /* times the limit */
static const double TESTABLE = 0.25;    /* the widest limit that tests anything */
static const double LEAST_TESTED = 0.5; /* of the weights */

typedef struct {
    sc_probing *probing;
    const sc_audited *run;
    sc_measured measured;
    double factor;
} fit;

static double tolerance(const sc_audited *run) { return run->narrow ? NARROW_TOLERANCE : WIDE_TOLERANCE; }

static double limit_of(const fit *self, const sc_direction *direction, double factor) {
    return tolerance(self->run) * direction->size + ERRORS * fabs(factor) * direction->error;
}

static double gap_of(const sc_direction *direction, double factor) {
    return fabs(direction->predicted - factor * direction->measured);
}

static double size_of(const sc_direction *direction, double factor) {
    return fmax(direction->size, fabs(factor * direction->measured));
}

static bool is_testable(const fit *self, const sc_direction *direction, double factor) {
    return direction->last && !direction->partial &&
           limit_of(self, direction, factor) < TESTABLE * size_of(direction, factor);
}

static double excess(const fit *self, const sc_direction *direction, double factor) {
    return is_testable(self, direction, factor)
               ? gap_of(direction, factor) / limit_of(self, direction, factor)
               : 0;
}

static bool gives_a_factor(const fit *self, const sc_direction *direction) {
    double factor = direction->predicted / direction->measured;
    return factor != 0 && is_testable(self, direction, factor) &&
           limit_of(self, direction, factor) < TESTABLE * fabs(direction->predicted);
}

/* By least squares over the directions that roughly agree with `rough`. */
static double refined(const fit *self, double rough) {
    double products = 0, squares = 0;
    SC_EACH (const sc_direction, direction, &self->measured.directions) {
        double limit = limit_of(self, direction, rough);
        if (!is_testable(self, direction, rough) || gap_of(direction, rough) > limit + 0.02 * direction->size)
            continue;
        products += direction->predicted * direction->measured / (limit * limit);
        squares += pow(direction->measured / limit, 2);
    }
    return products / squares;
}

/* The factor that most directions agree with. */
static double common_factor(const fit *self) {
    double best = NAN;
    int most = 0;
    SC_EACH (const sc_direction, candidate, &self->measured.directions) {
        if (!gives_a_factor(self, candidate)) continue;
        double factor = refined(self, candidate->predicted / candidate->measured);
        int count = 1;
        SC_EACH (const sc_direction, direction, &self->measured.directions)
            count += is_testable(self, direction, factor) && excess(self, direction, factor) <= 1;
        if (count > most) most = count, best = factor;
    }
    return best;
}

static int as_backward_goes(const void *a, const void *b) {
    const sc_held *x = ((const sc_direction *)a)->last, *y = ((const sc_direction *)b)->last;
    if (!x || !y) return !x - !y;
    return x->rank->stage != y->rank->stage ? y->rank->stage - x->rank->stage : y->order - x->order;
}

static bool has_leftovers(const sc_audited *run, int step) {
    SC_EACH_RANK (rank, run)
        SC_EACH (const sc_held, weight, &rank->weights)
            if (weight->leftover[step] && weight->direction >= 0) return true;
    return false;
}

static bool is_stale(const sc_held *weight, int step) {
    double now[SAMPLES], before[SAMPLES];
    if (!weight->gradients[step].count || !weight->gradients[step - 1].count) return false;
    sc_numbers_in(weight->gradients[step].items[0].json, "samples", now, SAMPLES);
    sc_numbers_in(weight->gradients[step - 1].items[0].json, "samples", before, SAMPLES);
    int run = 0;
    for (int i = 1; i < SAMPLES && run < STALE_RUN; i++)
        run = now[i] != 0 && now[i] != now[i - 1] &&
                      sc_near(now[i] / before[i], now[i - 1] / before[i - 1], 1e-5)
                  ? run + 1
                  : 0;
    return run == STALE_RUN;
}

/* A filter over the steps would leave every gradient like the last. */
static const sc_held *stale_gradient(const sc_audited *run, int step) {
    SC_EACH_RANK (rank, run) {
        const sc_held *first = NULL;
        size_t count = 0;
        SC_EACH (const sc_held, weight, &rank->weights)
            if (step > 1 && is_stale(weight, step) && !count++) first = weight;
        if (first && run->ranks.count > 1 && 2 * count < rank->weights.count) return first;
    }
    return NULL;
}

/* Why a wrong gradient may be meant, or NULL. */
static const char *excuse(const fit *self) {
    static const char *const doubts[][2] = {
        {"hook", "a hook may change gradients during backward"},
        {"written", "the forward changes a tensor behind autograd's back"},
        {"hidden", "the forward may stop a gradient where that cannot be followed"},
        {"recomputed", "a reentrant checkpoint hides any stop-gradient inside it"},
        {"function", "a function with a backward of its own could not be followed"},
        {"losses", "one pass gets several backward calls, each perhaps for some of the weights"},
        {"models", "several models share the step's backward passes"}};
    SC_EACH_RANK (rank, self->run) {
        SC_EACH_EVENT (event, rank, "probed")
            SC_JSON_EACH (doubt, sc_json_get(event->json, "doubts"))
                for (size_t i = 0; i < SC_COUNT(doubts); i++)
                    if (sc_equal(sc_json_string(doubt, ""), doubts[i][0])) return doubts[i][1];
        SC_EACH_EVENT (event, rank, "optimizer")
            if (sc_true_in(event->json, "reduces")) return "the optimizer may reduce the gradients itself";
        if (sc_events_of(rank, "unsure")->count) return "the capture could not follow all of the step";
    }
    SC_EACH (const sc_direction, direction, &self->measured.directions)
        if (direction->idle_weight && excess(self, direction, self->factor) > 1)
            return "a weight that gets no gradient may be frozen";
    const sc_held *edited = sc_edited_gradient(self->run, self->probing->slopes.step);
    return edited ? sc_format(self->run->arena, "the program edits the gradient of `%s` after backward",
                              edited->name)
                  : NULL;
}

/* Where only some kinds of weight are wrong, the fault lies with them. Else it came in on the way back. */
static sc_finding *place(const fit *self, sc_effect effect) {
    sc_findings *out = self->probing->out;
    int step = self->probing->slopes.step, wrong = 0, experts = 0, biases = 0, right_after = 0;
    double factor = self->factor;
    SC_EACH (const sc_direction, direction, &self->measured.directions) {
        if (!gives_a_factor(self, direction)) continue;
        double first = refined(self, direction->predicted / direction->measured);
        factor = isnan(first) ? factor : first;
        break;
    }
    const sc_direction *first = NULL, *last = NULL;
    for (int attempt = 0; !first; attempt++, factor = first ? factor : self->factor)
        SC_EACH (const sc_direction, direction, &self->measured.directions) {
            if (excess(self, direction, factor) <= (attempt ? 1 : SURE)) {
                right_after += first && is_testable(self, direction, factor);
                continue;
            }
            first = first ? first : direction, last = direction;
            wrong++;
            experts += sc_is_expert(direction->last->name);
            biases += sc_ends_with(direction->last->name, "bias");
        }
    double own = first->predicted / (factor * first->measured);
    const sc_held *weight = first->last;
    bool alone = self->probing->slopes.closer_look == 0, spreads = wrong > right_after;
    sc_finding *finding = NULL;
    if (alone && experts == wrong)
        finding = sc_find(out, effect, SC_KIND_EXPERT_GRAD_SCALE, weight->name, step, SC_PHASE_GRAD,
                          "the experts' gradients are %.3g times the loss's, beside the other weights'", own);
    else if (alone && biases == wrong && own < 1 && sc_near(1 / own, round(1 / own), 0.02))
        finding = sc_find(out, effect, SC_KIND_BIAS_ADDED_N_TIMES, sc_holder_name(last->last), step,
                          SC_PHASE_FORWARD, "`%s` acts on the loss %.0f times as much as its gradient says",
                          last->last->name, 1 / own);
    else if (alone && !spreads)
        finding = sc_find(out, effect, SC_KIND_UNEXPLAINED, weight->name, step, SC_PHASE_GRAD,
                          "the gradient of `%s` is not the loss's gradient", weight->name);
    else
        finding = sc_find(
            out, effect,
            alone && own > 1.5 && sc_near(own, round(own), 0.02) ? SC_KIND_GRAD_REDUCED_TWICE
                                                                 : SC_KIND_UNEXPLAINED,
            sc_holder_name(weight), step, SC_PHASE_BACKWARD,
            alone
                ? "backward is right until it reaches `%s`, and from there on the gradient is not the loss's"
                : "the gradient is not the loss's, in or before the module `%s`",
            sc_holder_name(weight));
    if (finding->kind == SC_KIND_UNEXPLAINED)
        finding->next = "check the backward of this module and of what reads its output: each collective "
                        "there needs its counterpart";
    else
        finding->factor = own;
    finding->error = gap_of(first, factor) / size_of(first, factor);
    finding->limit = limit_of(self, first, factor) / size_of(first, factor);
    finding->consequences = wrong - 1;
    return finding;
}

static void report(fit *self, bool sure) {
    sc_findings *out = self->probing->out;
    sc_slopes *slopes = &self->probing->slopes;
    const sc_held *stale = stale_gradient(self->run, slopes->step);
    const char *why = excuse(self);
    if (has_leftovers(self->run, slopes->step) && !why) {
        sc_find(out, SC_PROVES_BUG, SC_KIND_ACCUMULATION_LOST, "gradients", slopes->step, SC_PHASE_GRAD,
                "the gradients still hold those of the step before");
        return;
    }
    if (stale) {
        sc_find(out, SC_PROVES_BUG, SC_KIND_BUFFER_RACE, stale->name, slopes->step, SC_PHASE_GRAD,
                "part of the gradient of `%s` is that of the step before", stale->name);
        return;
    }
    size_t most = 0;
    SC_EACH_RANK (rank, self->run) most = SC_MAX(most, rank->weights.count);
    if ((int)SC_MIN(most, SC_MOST_DIRECTIONS) > self->run->directions)
        slopes->closer_look = (int)SC_MIN(most, SC_MOST_DIRECTIONS);
    qsort(self->measured.directions.items, self->measured.directions.count, sizeof(sc_direction),
          as_backward_goes);
    sc_finding *finding = place(self, sure && !why ? SC_PROVES_BUG : SC_NOT_COMPARED);
    if (why) finding->what = sc_format(out->arena, "%s, but %s", finding->what, why);
    if (!why && !sure)
        finding->what = sc_format(out->arena, "%s, by little more than the limit", finding->what);
    if (why) slopes->closer_look = 0;
}

static void report_functions(const fit *self) {
    SC_EACH (const sc_own_backward, function, &self->measured.functions) {
        double largest = 0;
        for (int i = 0; i < self->run->directions; i++) {
            const sc_direction *direction = &self->measured.directions.items[i];
            double added = fabs(self->factor * function->slopes[i]);
            double limit =
                limit_of(self, direction, self->factor) + ERRORS * fabs(self->factor) * function->errors[i];
            if (is_testable(self, direction, self->factor) && added > SURE * limit)
                largest = fmax(largest, added / size_of(direction, self->factor));
        }
        if (largest == 0) continue;
        sc_finding *finding =
            sc_find(self->probing->out, function->passes_on ? SC_NOTE : SC_NOT_COMPARED, SC_KIND_UNEXPLAINED,
                    function->name, self->probing->slopes.step, SC_PHASE_BACKWARD,
                    function->passes_on
                        ? "`%s` scales a gradient or adds a loss in its backward, which was taken as meant"
                        : "the backward of `%s` is not the derivative of its forward",
                    function->name);
        finding->error = largest;
        finding->next = "that is right for a surrogate gradient; otherwise test the function with "
                        "`torch.autograd.gradcheck`";
    }
}

static const char *why_not(const sc_audited *run, sc_slopes *slopes) {
    SC_EACH_RANK (rank, run) {
        const sc_events *probed = sc_events_of(rank, "probed");
        if (!probed->count)
            return run->steps > 1 && sc_events_of(rank, "update")->count
                       ? "no backward was seen outside a module's own `forward`, so no pass could be replayed"
                       : "it needs two steps of a `torch.optim` optimizer";
        if (*sc_text_in(probed->items[0].json, "missed")) return sc_text_in(probed->items[0].json, "missed");
        slopes->step = probed->items[0].step;
    }
    if (slopes->step > run->steps) return "the replayed step was never finished";
    const sc_json *call = sc_unrepeated_call(run);
    return call ? sc_format(run->arena, "a pass cannot be replayed: `%s` gives another output",
                            sc_text_in(call, "module"))
                : NULL;
}

static void test_slopes(sc_probing *probing) {
    const sc_audited *run = probing->run;
    const char *reason = why_not(run, &probing->slopes);
    if (reason) {
        sc_add_clause(&probing->skipped, "%s", reason);
        return;
    }
    fit self = {probing, run, sc_measure_slopes(run, &probing->slopes)};
    self.factor = common_factor(&self);
    int weights = 0, tested = 0, directions = 0, unseen = 0;
    double worst = 0, widest = 0;
    SC_EACH (const sc_direction, direction, &self.measured.directions) {
        bool idle = !direction->partial && direction->size == 0 && direction->measured == 0;
        weights += idle ? 0 : direction->weights;
        unseen += direction->partial ? direction->weights : 0;
        if (!is_testable(&self, direction, self.factor)) continue;
        tested += direction->weights, directions++;
        worst = fmax(worst, excess(&self, direction, self.factor));
        widest = fmax(widest, limit_of(&self, direction, self.factor) / size_of(direction, self.factor));
    }
    report_functions(&self);
    if (worst > 1) {
        report(&self, worst > SURE);
    } else if (directions < 2 || tested < LEAST_TESTED * weights || !self.measured.replayed) {
        sc_add_clause(&probing->skipped, "%s",
                      !self.measured.replayed ? "no tensor of a replayed pass reaches the loss"
                      : 2 * unseen > weights
                          ? "the optimizer did not get a whole, finite gradient in the replayed step"
                          : "the loss is too rough or too flat for finite differences");
    } else {
        probing->slopes.factor = self.factor;
        sc_add_clause(&probing->passed,
                      "it is the loss's gradient to within %.1f%%, in %d directions over %d of %d weights",
                      100 * widest, directions, tested, weights);
    }
}

static void test_recomputation(sc_probing *self) {
    SC_EACH_RANK (rank, self->run)
        SC_EACH_EVENT (again, rank, "digest") {
            if (!sc_equal(sc_text_in(again->json, "phase"), "recompute")) continue;
            sc_digest output = sc_digest_of(again->json);
            double id = sc_number_in(again->json, "module"), nearest = NAN;
            SC_EACH_EVENT (event, rank, "digest") {
                if (sc_number_in(event->json, "module") != id ||
                    !sc_equal(sc_text_in(event->json, "phase"), "forward") ||
                    !sc_equal(sc_text_in(event->json, "role"), "out"))
                    continue;
                sc_digest first = sc_digest_of(event->json);
                if (first.count == output.count) nearest = fmin(nearest, sc_digest_gap(&first, &output));
            }
            if (!(nearest > sc_copy_limit(self->run) && id >= 0 && id < (double)rank->layers.count)) continue;
            const char *name = rank->layers.items[(size_t)id].name;
            sc_finding *finding =
                sc_find(self->out, SC_PROVES_BUG, SC_KIND_RECOMPUTE_MISMATCH, name, 1, SC_PHASE_BACKWARD,
                        "computed again for backward, the output of `%s` is not what the forward gave", name);
            finding->error = nearest;
            sc_add_ranks(self->out, finding, rank, rank);
            return;
        }
}

/* The module whose output a stage sends: of those with these values, the outermost below the model. */
static const char *sending_layer(const sc_audit_rank *rank) {
    const sc_layer *root = rank->layers.items, *found = NULL;
    SC_EACH (const sc_layer, layer, &rank->layers)
        if (layer != root && !found && layer->out.hash && layer->out.hash == root->out.hash) found = layer;
    return found ? found->name : "output";
}

/* Each stage was tested alone, so the gradient must cross the border as it is. */
static void test_borders(sc_probing *self) {
    SC_SCRATCH(scratch);
    sc_table received = {0};
    for (int side = 0; side < 2; side++)
        SC_EACH_RANK (rank, self->run)
            SC_EACH_EVENT (event, rank, "border") {
                if (event->step != self->slopes.step ||
                    sc_equal(sc_text_in(event->json, "side"), "sent") != side)
                    continue;
                uint64_t value = sc_hash_string(sc_text_in(event->json, "value"));
                sc_digest own = sc_digest_of(event->json),
                          *first = SC_TABLE_ITEM(scratch, &received, value, sc_digest);
                double factor = NAN;
                if (!side) *first = own;
                if (!side || sc_digest_fit(own.sums, first->sums, &factor) > sc_copy_limit(self->run) ||
                    sc_near(factor, 1, 10 * sc_copy_limit(self->run)))
                    continue;
                sc_finding *finding = sc_find(
                    self->out, SC_PROVES_BUG, SC_KIND_STAGE_GRAD_RESCALED, sending_layer(rank), event->step,
                    SC_PHASE_BACKWARD,
                    "the gradient is multiplied by %.3g on its way from one stage to the one before", factor);
                finding->factor = factor;
                sc_add_ranks(self->out, finding, rank, rank);
                return;
            }
}

/* Where optimizers take turns, the slopes test the second. The first must have cleared what it has used. */
static void test_other_turn(sc_probing *self) {
    SC_EACH_RANK (rank, self->run)
        SC_EACH (const sc_held, weight, &rank->weights)
            if (weight->gradients[1].count && !weight->gradients[2].count && weight->gradients[3].count &&
                weight->leftover[2] && weight->leftover[3]) {
                sc_find(self->out, SC_PROVES_BUG, SC_KIND_ACCUMULATION_LOST, weight->name, 3, SC_PHASE_GRAD,
                        "the gradient of `%s` still holds that of its last step", weight->name);
                return;
            }
}

void sc_probe_gradient(sc_probing *self) {
    test_recomputation(self);
    if (self->out->count) return;
    test_slopes(self);
    test_other_turn(self);
    if (!isnan(self->slopes.factor)) test_borders(self);
}
