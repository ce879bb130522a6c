/* What the error of the first wrong activation gradient looks like. */
#include "diagnose/signatures.h"

static const double MOST_OF_IT = 0.9; /* one rank's term holds less of the right value */

static bool crosses_ranks(const sc_origin *o, size_t site) {
    size_t before = site - 1;
    while (before > 0 && o->sites.items[before].backward && o->seen[before].type == SC_UNRELATED) before--;
    const sc_site *a = &o->sites.items[before], *b = &o->sites.items[site];
    return a->backward && a->test.count && b->test.count &&
           a->test.items[0].entries.items[0]->rank != b->test.items[0].entries.items[0]->rank;
}

static void name_scaled(const sc_origin *o, sc_findings *out, size_t site) {
    double factor = o->seen[site].factor / o->base_factor;
    sc_kind kind = SC_KIND_UNEXPLAINED;
    if (factor > 1 && sc_layout_explains(o->facts, factor, SC_NEAR_COUNT)) kind = SC_KIND_GRAD_REDUCED_TWICE;
    if (factor < 1 && sc_layout_explains(o->facts, factor, SC_NEAR_COUNT)) kind = SC_KIND_GRAD_WRONG_DIVISOR;
    if (site > 0 && crosses_ranks(o, site)) kind = SC_KIND_STAGE_GRAD_RESCALED;
    const sc_site *own = &o->sites.items[site];
    const char *what = sc_format(o->facts->arena, "the gradient of its %s is %.4g times the right one",
                                 own->output ? "output" : "input", factor);
    sc_finding *finding = sc_name_site(o, out, sc_module_name(own->module), kind, what);
    finding->factor = factor;
    finding->error = fabs(factor - 1);
}

static bool draws_random_numbers(const sc_site *site) {
    SC_EACH (const sc_pass, pass, &site->record->passes)
        SC_EACH (const int, id, &pass->random_modules)
            if (*id == site->module->id) return true;
    return false;
}

static void name_wrong(const sc_origin *o, sc_findings *out, size_t site) {
    const sc_site *own = &o->sites.items[site];
    bool split =
        o->at->batch.sequence_split || o->seen[site].copies_disagree || o->seen[site].error > SC_FAR_OFF;
    bool router = false;
    SC_EACH (const sc_entry, entry, &own->record->steps.items[o->step - 1].entries)
        router |= entry->moment == SC_AT_ROUTE && sc_equal(entry->slot, "scores") &&
                  sc_shape_last(&entry->tensor->shape) == sc_shape_last(&own->ref.items[0]->tensor->shape);
    const sc_activation *seen = &o->seen[site];
    /* Under sequence parallelism a rank that skips the sum keeps its own term of its own rows: a part of the
     * right value. */
    bool one_term = !own->output && site > 0 && own[-1].module == own->module && seen[-1].type == SC_SLICES &&
                    own->whole >= 0 && seen->factor > 0.5 / o->facts->test->world &&
                    seen->factor < MOST_OF_IT;
    if (o->phase == SC_PHASE_LOSS) {
        sc_name_site(o, out, "loss",
                     sc_vocabulary_is_split(o) ? SC_KIND_VOCAB_LOSS_LOCAL : SC_KIND_UNEXPLAINED,
                     "the model's outputs agree, but the loss's gradient does not");

    } else if (draws_random_numbers(own)) {
        sc_name_site(o, out, sc_site_maker(own), SC_KIND_RECOMPUTE_MISMATCH,
                     "it draws random numbers; the gradient that it gets is right, and the one that it "
                     "passes on is not");
    } else if (one_term) {
        sc_name_site(o, out, sc_site_maker(own), SC_KIND_INPUT_GRAD_NOT_REDUCED,
                     "each rank's gradient of its input is only a part of the right value");
    } else if (router) {
        sc_name_site(o, out, sc_module_name(own->module), SC_KIND_AUX_LOSS_SCALE,
                     "the gradient of the router's scores is wrong");
    } else {
        sc_name_site(o, out, sc_site_maker(own),
                     split && o->facts->test->world > 1 ? SC_KIND_BACKWARD_WRONG_SHARD : SC_KIND_UNEXPLAINED,
                     "the gradient that it gets is right, and the one that it passes on is not");
    }
}

static void name_terms(const sc_origin *o, sc_findings *out) {
    sc_finding *finding = sc_name_site(
        o, out, sc_module_name(o->sites.items[o->site].module), SC_KIND_INPUT_GRAD_NOT_REDUCED,
        "each rank's gradient of its input is one term of the right value, and the terms are never summed");
    /* The terms' sum is right: the harm shows in the next weight. */
    const sc_gradient *gradient = &o->at->gradients[o->whole];
    finding->error = gradient->error / gradient->size;
    finding->limit = gradient->limit / gradient->size;
}

/* A framework may rightly scale gradients in backward and make up for it in their reduction. */
static bool weight_has_the_factor(const sc_origin *o, double factor) {
    const sc_diff *diff = &o->at->gradients[o->whole].diff;
    double own = sc_diff_scale(diff);
    return !(own > 0) || fabs(log(own)) > fabs(log(factor)) / 4;
}

/* A factor on one branch of several makes their sum wrong, so no weight's gradient has it. */
static bool scales_one_branch(const sc_origin *o, size_t site) {
    size_t next = site + 1;
    while (next < o->sites.count && o->seen[next].type != SC_WRONG && !sc_is_scaled(o, next)) next++;
    return sc_gradient_given_to(&o->sites, &o->sites.items[site]) && next < o->sites.count &&
           o->seen[next].type == SC_WRONG;
}

void sc_name_backward(const sc_origin *o, sc_findings *out) {
    size_t site = (size_t)o->site;
    if (o->seen[site].type == SC_WRONG)
        name_wrong(o, out, site);
    else if (!sc_is_scaled(o, site))
        name_terms(o, out);
    else if (scales_one_branch(o, site) || weight_has_the_factor(o, o->seen[site].factor / o->base_factor))
        name_scaled(o, out, site);
    else {
        sc_name_gradient(o, out);
        out->items[out->count - 1].phase = SC_PHASE_GRAD;
    }
}
