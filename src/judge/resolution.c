#include "judge/resolution.h"

#include "judge/activations.h"
#include "judge/changes.h"
#include "judge/tokens.h"

/* Relative; infinite where the gradient is zero, if only in exact arithmetic. */
static double error_limit(const sc_facts *facts, int step, int whole) {
    const sc_gradient *g = &facts->at[step].gradients[whole];
    return g->vanishes ? INFINITY : sc_with_drift(facts, step, g->limit) / g->size;
}

/* How far from 1 a factor on this gradient alone must be to be found. */
static double factor_limit(const sc_facts *facts, int step, int whole) {
    double own = facts->at[step].gradients[whole].factor_limit;
    return fmin(error_limit(facts, step, whole), own > 0 ? sc_with_drift(facts, step, own) : INFINITY);
}

typedef double limit_at(const sc_facts *facts, int step, int whole);

static double tightest_ordinary(const sc_facts *facts, int whole, limit_at *limit) {
    double least = INFINITY;
    for (int step = 1; step <= facts->compared_steps; step++) least = fmin(least, limit(facts, step, whole));
    return least;
}

static double tightest(const sc_facts *facts, int whole, limit_at *limit) {
    double least = tightest_ordinary(facts, whole, limit);
    int bypassed = facts->blocks.step;
    return bypassed && facts->at[bypassed].gradients[whole].testable
               ? fmin(least, limit(facts, bypassed, whole))
               : least;
}

sc_resolution sc_resolution_among(sc_arena *scratch, const sc_reading *readings, size_t count) {
    sc_resolution found = {.factor = NAN};
    double *limits = SC_NEW(scratch, double, count);
    for (size_t i = 0; i < count; i++) {
        limits[i] = readings[i].limit;
        if (found.tensor && limits[i] <= found.worst) continue;
        found.worst = limits[i];
        found.tensor = readings[i].tensor;
    }
    found.median = sc_median(limits, count);
    return found;
}

static sc_resolution of_outputs(const sc_facts *facts) {
    int output = sc_final_output(facts->inference);
    if (output < 0) return (sc_resolution){0};
    double limit = facts->inference->seen[output].limit;
    return (sc_resolution){sc_module_name(facts->inference->sites.items[output].module), limit, limit, NAN};
}

static sc_resolution of_tokens(const sc_facts *facts) {
    const sc_layer *scores = &facts->tokens->scores;
    if (scores->compared) return (sc_resolution){scores->name, scores->limit, scores->limit, NAN};
    SC_VEC(sc_reading) limits = {0};
    SC_EACH (const sc_layer, layer, &facts->tokens->layers)
        if (layer->decides && layer->compared)
            SC_PUSH(facts->arena, &limits, (sc_reading){.tensor = layer->name, .limit = layer->limit});
    return sc_resolution_among(facts->arena, limits.items, limits.count);
}

static sc_resolution of_changes(const sc_facts *facts) {
    SC_VEC(sc_reading) limits = {0};
    for (int whole = 0; whole < facts->wholes && facts->at[1].changes; whole++) {
        const sc_change *change = &facts->at[1].changes[whole];
        if (change->testable)
            SC_PUSH(facts->arena, &limits,
                    (sc_reading){.tensor = sc_whole_at(facts, whole)->name,
                                 .limit = change->limit / change->size});
    }
    return sc_resolution_among(facts->arena, limits.items, limits.count);
}

sc_resolution sc_resolution_of(const sc_facts *facts) {
    if (sc_judged_by_tokens(facts)) return of_tokens(facts);
    if (facts->inference) return of_outputs(facts);
    if (facts->no_gradients) return of_changes(facts);
    SC_VEC(sc_reading) limits = {0};
    SC_VEC(double) ordinary = {0};
    double factor = 0;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        double limit = whole->used ? tightest(facts, whole->index, error_limit) : INFINITY;
        if (!isfinite(limit)) continue;
        SC_PUSH(facts->arena, &limits, (sc_reading){.tensor = whole->name, .limit = limit});
        factor = fmax(factor, tightest(facts, whole->index, factor_limit));
        SC_PUSH(facts->arena, &ordinary, fmin(tightest_ordinary(facts, whole->index, error_limit), 1));
    }
    sc_resolution found = sc_resolution_among(facts->arena, limits.items, limits.count);
    found.factor = 1 + factor;
    if (facts->blocks.step) found.between_blocks = sc_median(ordinary.items, ordinary.count);
    return found;
}

const char *sc_percent(sc_arena *arena, double share) {
    return sc_format(arena, "%.*f%%", (int)fmax(1 - floor(log10(fmax(100 * share, 1e-15))), 0), 100 * share);
}

sc_finding *sc_require_resolution(sc_resolution resolution, double wanted, sc_findings *out) {
    if (!resolution.tensor || wanted == 0 || resolution.worst <= wanted) return NULL;
    sc_finding *finding = sc_find(out, SC_NOT_COMPARED, SC_KIND_WIDE_LIMITS, resolution.tensor, 1,
                                  isnan(resolution.factor) ? SC_PHASE_FORWARD : SC_PHASE_GRAD,
                                  "its limit is %s, and `--resolution` asks for %s",
                                  sc_percent(out->arena, resolution.worst), sc_percent(out->arena, wanted));
    finding->limit = resolution.worst;
    finding->next = "compute in a wider type, or ask for less";
    return finding;
}

/* With two digits of its distance from 1, rounded up: a factor of just this size is found. */
static const char *factor_text(sc_arena *arena, double factor) {
    int digits = (int)fmax(1 - floor(log10(factor - 1)), 0);
    return sc_format(arena, "%.*f", digits, ceil(factor * pow(10, digits)) / pow(10, digits));
}

void sc_verdict_resolve(sc_verdict *verdict, sc_resolution resolution) {
    sc_arena *arena = &verdict->arena;
    if (!resolution.tensor) return;
    resolution.tensor = sc_strdup(arena, resolution.tensor);
    verdict->resolution = resolution;
    sc_text words = {.arena = arena};
    sc_text_printf(&words, "an error of up to %s could hide in ", sc_percent(arena, resolution.median));
    if (resolution.worst > resolution.median)
        sc_text_printf(&words, "a typical %s, and of %s in ",
                       isnan(resolution.factor) ? "tensor" : "gradient", sc_percent(arena, resolution.worst));
    sc_text_printf(&words, "`%s`", resolution.tensor);
    if (resolution.between_blocks > resolution.median)
        sc_text_printf(&words, ", or of %s between two blocks", sc_percent(arena, resolution.between_blocks));
    if (resolution.factor > 1)
        sc_text_printf(&words, "; a factor of %s on any one gradient would be found",
                       factor_text(arena, resolution.factor));
    sc_verdict_fact(verdict, "resolution", "%s", words.data);
}
