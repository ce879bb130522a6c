/* From the first wrong weight gradient back to the activation gradient where the fault came in. */
#include <math.h>

#include "judge/blame.h"

/* Ranks that average their losses have gradients of activations that are all some multiple of the
 * reference's. */
static double base_factor(const sc_failure *f, size_t *first) {
    for (*first = 0; *first < f->sites.count; ++*first)
        if (f->sites.items[*first].backward && f->sightings[*first].type != SC_UNRELATED &&
            !f->sites.items[*first].is_loss)
            return f->sightings[*first].type > SC_WRONG ? f->sightings[*first].factor : 1;
    return 1;
}

static bool is_scaled(const sc_sighting *seen, double base) {
    return seen->type > SC_WRONG && fabs(seen->factor / base - 1) > fmax(seen->tolerance, 1e-3);
}

static bool is_off(const sc_sighting *seen, double base) {
    return seen->type == SC_WRONG || seen->type == SC_TERMS || is_scaled(seen, base);
}

/* If the only wrong gradients are terms of the right ones, summing those would mend it: the activations are
 * innocent. */
static bool only_terms_fail(const sc_failure *f) {
    for (int whole = 0; whole < sc_trial_wholes(f->trial); whole++)
        if (sc_gradient_fails(f->trial, f->step, whole) && sc_copies_add_up(f, whole) == 0) return false;
    return true;
}

static bool crosses_ranks(const sc_failure *f, size_t site) {
    size_t before = site - 1;
    while (before > 0 && f->sites.items[before].backward && f->sightings[before].type == SC_UNRELATED)
        before--;
    const sc_site *a = &f->sites.items[before], *b = &f->sites.items[site];
    return a->backward && a->test.count && b->test.count &&
           a->test.items[0].entries.items[0]->rank != b->test.items[0].entries.items[0]->rank;
}

static void blame_scaled(sc_failure *f, size_t site, double base) {
    double factor = f->sightings[site].factor / base;
    sc_kind kind = SC_KIND_UNEXPLAINED;
    if (factor > 1 && sc_layout_explains(f->trial, factor, 0.05)) kind = SC_KIND_GRAD_REDUCED_TWICE;
    if (factor < 1 && sc_layout_explains(f->trial, factor, 0.05)) kind = SC_KIND_GRAD_WRONG_DIVISOR;
    if (site > 0 && crosses_ranks(f, site)) kind = SC_KIND_STAGE_GRAD_RESCALED;
    const sc_site *own = &f->sites.items[site];
    const char *what = sc_format(f->trial->arena, "the gradient of its %s is %.4g times the right one",
                                 own->output ? "output" : "input", factor);
    sc_finding *finding = sc_blame_site(f, site, sc_module_name(own->module), kind, what);
    finding->factor = factor;
    finding->error = fabs(factor - 1);
}

static bool draws_random_numbers(const sc_site *site) {
    SC_EACH (const sc_pass, pass, &site->record->passes)
        SC_EACH (const int, id, &pass->random_modules)
            if (*id == site->module->id) return true;
    return false;
}

static void blame_wrong(sc_failure *f, size_t site, size_t first) {
    const sc_site *own = &f->sites.items[site];
    bool split = f->trial->evidence[f->step].sequence_split || f->sightings[site].copies_disagree ||
                 f->sightings[site].error > 0.3;
    bool router = false;
    SC_EACH (const sc_entry, entry, &own->record->steps.items[f->step - 1].entries)
        router |= entry->moment == SC_AT_ROUTE && sc_equal(entry->slot, "scores") &&
                  sc_shape_last(&entry->tensor.shape) == sc_shape_last(&own->ref.items[0]->tensor.shape);
    const sc_sighting *seen = &f->sightings[site];
    /* Under sequence parallelism a rank that skips the sum keeps its own term of its own rows: a part of the
     * right value. */
    bool one_term = !own->output && site > 0 && own[-1].module == own->module && seen[-1].type == SC_SLICES &&
                    own->whole >= 0 && seen->factor > 0.5 / f->trial->test->world && seen->factor < 0.9;
    if (site == first) {
        sc_finding *finding = sc_blame_site(
            f, site, "loss", sc_vocabulary_is_split(f) ? SC_KIND_VOCAB_LOSS_LOCAL : SC_KIND_UNEXPLAINED,
            "the model's outputs agree, but the loss's gradient does not");
        finding->phase = SC_PHASE_LOSS;
    } else if (draws_random_numbers(own)) {
        sc_blame_site(f, site, sc_site_maker(own), SC_KIND_RECOMPUTE_MISMATCH,
                      "its backward uses another random mask than its forward did");
    } else if (one_term) {
        sc_blame_site(f, site, sc_site_maker(own), SC_KIND_INPUT_GRAD_NOT_REDUCED,
                      "each rank's gradient of its input is only a part of the right value");
    } else if (router) {
        sc_blame_site(f, site, sc_module_name(own->module), SC_KIND_AUX_LOSS_SCALE,
                      "the gradient of the router's scores is wrong");
    } else {
        sc_blame_site(f, site, sc_site_maker(own),
                      split && f->trial->test->world > 1 ? SC_KIND_BACKWARD_WRONG_SHARD : SC_KIND_UNEXPLAINED,
                      "the gradient that it gets is right, and the one that it passes on is not");
    }
}

/* A module's backward can spoil both of its results. Then the one that it passes on says more. */
static int spoiled_input_gradient(sc_failure *f, int output, double base) {
    for (size_t i = (size_t)output + 1; i < f->sites.count; i++)
        if (f->sites.items[i].module == f->sites.items[output].module) {
            /* Rows that are right but not where the forward had them are another rank's. */
            if (f->sightings[i].reordered && f->sightings[i].type != SC_TERMS) {
                f->sightings[i].type = SC_WRONG;
                f->sightings[i].error = 1;
            }
            return f->sightings[i].type != SC_TERMS && is_off(&f->sightings[i], base) ? (int)i : output;
        }
    return output;
}

bool sc_blame_backward(sc_failure *f, int whole) {
    size_t first = 0;
    double base = base_factor(f, &first);
    int end = sc_gradient_site(f, whole);
    while (end >= (int)first && f->sightings[end].type == SC_UNRELATED) end--;
    if (end >= (int)first && !is_off(&f->sightings[end], base)) end = spoiled_input_gradient(f, end, base);
    if (end < (int)first || !is_off(&f->sightings[end], base) || only_terms_fail(f)) return false;
    int terms = -1, scaled = -1, wrong = -1;
    for (int i = end; i >= (int)first; i--) {
        const sc_sighting *seen = &f->sightings[i];
        if (seen->type == SC_COPIES && f->sites.items[i].output && !is_scaled(seen, base)) break;
        if (seen->type == SC_WRONG)
            wrong = i;
        else if (is_scaled(seen, base))
            scaled = i;
        else if (seen->type == SC_TERMS)
            terms = i;
    }
    bool never_summed =
        terms >= 0 && scaled < 0 &&
        (wrong < 0 ||
         (wrong > terms && (f->sightings[wrong].copies_disagree || f->sightings[end].type == SC_TERMS)));
    if (never_summed) {
        const char *what = "each rank's gradient of its input is one term of the right value, and the terms "
                           "are never summed";
        sc_finding *finding = sc_blame_site(f, (size_t)terms, sc_module_name(f->sites.items[terms].module),
                                            SC_KIND_INPUT_GRAD_NOT_REDUCED, what);
        const sc_gradient *gradient = &f->trial->evidence[f->step].gradients[whole];
        finding->error =
            gradient->error / gradient->size; /* the terms' sum is right: the harm shows in the next weight */
        finding->limit = gradient->limit / gradient->size;
        sc_heat_map_of_gradient(f, whole);
    } else if (scaled >= 0 && (wrong < 0 || scaled < wrong)) {
        blame_scaled(f, (size_t)scaled, base);
    } else {
        blame_wrong(f, (size_t)wrong, first);
    }
    return true;
}
