#include "judge/blame.h"

#include <math.h>

#include "judge/sketches.h"

static double site_noise(const sc_failure *failure, const sc_site *site, double *size) {
    const sc_trial *trial = failure->trial;
    const sc_step_evidence *evidence = &trial->evidence[failure->step];
    sc_diff total = {0};
    for (size_t i = 0; i < site->ref.count; i++) {
        const sc_entry *entry = site->ref.items[i];
        bool paired = site->twin.count == site->ref.count &&
                      sc_shape_equal(&site->twin.items[i]->tensor.shape, &entry->tensor.shape);
        sc_values ref = {entry->tensor, sc_activation_scale(trial->ref, entry), true}, twin = ref;
        if (paired)
            twin = (sc_values){site->twin.items[i]->tensor,
                               sc_activation_scale(evidence->twin->trace, site->twin.items[i]), true};
        sc_diff diff = sc_values_measure(&ref, &twin);
        sc_diff_add(&total, &diff);
    }
    *size = sqrt(total.ref2);
    if (!site->twin.count) return trial->limits.assumed_noise;
    double unit = fmax(trial->limits.unit, sc_dtypes[site->ref.items[0]->tensor.dtype].roundoff);
    return fmax(sc_diff_error(&total), unit) * hypot(1, evidence->weight_noise);
}

/* Ranks of a parallel reference that did the same work but hold different values have terms or slices, not
 * the tensor. */
static bool reference_has_it_whole(const sc_failure *failure, const sc_site *site) {
    const sc_entry *first = site->ref.items[0];
    const sc_trace *ref = failure->trial->ref;
    if (first->rank == site->ref.items[site->ref.count - 1]->rank) return true;
    uint64_t inputs[2] = {0, 0};
    for (int i = 0; i < 2; i++)
        SC_EACH (
            const sc_entry, entry,
            &sc_trace_step(ref, site->ref.items[i ? site->ref.count - 1 : 0]->rank, failure->step)->entries)
            if (entry->moment == SC_AT_INPUT) inputs[i] += entry->hash;
    return inputs[0] != inputs[1];
}

void sc_sight_all(sc_failure *failure, sc_arena *scratch) {
    sc_trial *trial = failure->trial;
    const sc_step_evidence *evidence = &trial->evidence[failure->step];
    failure->sites =
        sc_sites_of(trial->arena, trial->reference, evidence->twin, &trial->layout, failure->step);
    failure->sightings = SC_NEW(trial->arena, sc_sighting, failure->sites.count);
    failure->relater = (sc_relater){trial->arena,   scratch,       trial->reference,
                                    &trial->layout, failure->step, evidence->data_keys};
    for (size_t i = 0; i < failure->sites.count; i++) {
        const sc_site *site = &failure->sites.items[i];
        if (sc_site_sketched(site)) continue;
        double size = 0, tolerance = site->test.count ? trial->limits.ratio * site_noise(failure, site, &size)
                                                      : INFINITY;
        if (!(tolerance < 1) || !(size > 0)) continue;
        sc_relation r = sc_relate(&failure->relater, site, tolerance);
        if (r.type == SC_WRONG && !reference_has_it_whole(failure, site)) r.type = SC_UNRELATED;
        failure->sightings[i] =
            (sc_sighting){r.type, r.error,    tolerance,         r.factor,    r.factor_spread,
                          size,   r.coverage, r.copies_disagree, r.reordered, r.offset};
        sc_arena_free(scratch);
    }
}

static bool was_called(const sc_record *record, int module) {
    SC_EACH (const sc_entry, entry, &record->steps.items[0].entries)
        if (entry->module == module) return true;
    return false;
}

const char *sc_site_maker(const sc_site *site) {
    int up = site->output == site->backward ? site->module->parent : -1;
    while (up >= 0 && !was_called(site->record, up))
        up = site->record->modules.items[up].parent;                      /* a list of layers */
    bool is_root = up >= 0 && site->record->modules.items[up].parent < 0; /* which would say nothing */
    return sc_module_name(up >= 0 && !is_root ? &site->record->modules.items[up] : site->module);
}

sc_finding *sc_blame_site(sc_failure *failure, size_t site, const char *tensor, sc_kind kind,
                          const char *what) {
    sc_trial *trial = failure->trial;
    const sc_sighting *seen = &failure->sightings[site];
    sc_finding *finding =
        SC_FIND(trial, SC_FAILURE, kind, tensor, failure->step,
                failure->sites.items[site].backward ? SC_PHASE_BACKWARD : SC_PHASE_FORWARD, "%s", what);
    sc_relation relation = sc_relate(&failure->relater, &failure->sites.items[site], seen->tolerance);
    sc_diff total = {0};
    SC_EACH (const sc_overlay, overlay, &relation.overlays) {
        sc_diff_add(&total, &overlay->diff);
        if (!overlay->right && !relation.summed) sc_finding_add_rank(trial, finding, overlay->rank);
    }
    SC_EACH (const sc_entry *const, entry, &failure->sites.items[site].test.items[0].entries)
        if (relation.summed || relation.type != SC_WRONG) sc_finding_add_rank(trial, finding, (*entry)->rank);
    finding->error = seen->type == SC_WRONG ? seen->error : sc_diff_error(&total);
    finding->limit = seen->tolerance;
    finding->consequences = failure->gradients;
    sc_heat_map_of_relation(trial->verdict, tensor, &relation);
    return finding;
}

int sc_gradient_site(const sc_failure *failure, int whole) {
    int found = -1;
    for (size_t i = 0; i < failure->sites.count; i++) {
        const sc_site *site = &failure->sites.items[i];
        SC_EACH (const int, id, &site->module->parameters) {
            const sc_map *map = &failure->trial->reference->layout.ranks[site->record->rank].items[*id]->map;
            if (site->backward && !sc_site_sketched(site) && site->output == (site->whole >= 0) &&
                sc_map_count(map, whole))
                found = (int)i;
        }
    }
    return found;
}

/* The failing gradient that backward reaches first. A tied weight is complete only at its last use. */
static int first_failing(const sc_failure *failure) {
    int first = -1;
    size_t earliest = 0;
    for (int whole = sc_trial_wholes(failure->trial); whole-- > 0;) {
        if (!sc_trial_whole(failure->trial, whole)->used ||
            !sc_gradient_fails(failure->trial, failure->step, whole))
            continue;
        size_t site = (size_t)sc_gradient_site(failure, whole);
        if (first >= 0 && site >= earliest) continue;
        first = whole;
        earliest = site;
    }
    return first;
}

static bool has_routes(const sc_trace *trace) {
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, 0, 1)->entries)
        if (entry->moment == SC_AT_ROUTE) return true;
    return false;
}

/* The gradient of the last activation has one factor for each micro-batch or rank. */
static bool weighted_by_batch(const sc_failure *failure) {
    for (size_t i = 0; i < failure->sites.count; i++) {
        const sc_sighting *seen = &failure->sightings[i];
        if (failure->sites.items[i].backward && seen->type != SC_UNRELATED &&
            !failure->sites.items[i].is_loss)
            return seen->type > SC_WRONG && seen->factor_spread > seen->tolerance;
    }
    return false;
}

bool sc_vocabulary_is_split(const sc_failure *failure) {
    for (size_t i = failure->sites.count; i-- > 0;)
        if (!failure->sites.items[i].backward && failure->sites.items[i].output &&
            failure->sites.items[i].whole >= 0 && failure->sightings[i].type == SC_SLICES)
            return true;
        else if (!failure->sites.items[i].backward && failure->sightings[i].type == SC_COPIES &&
                 !failure->sites.items[i].is_loss)
            break;
    const sc_pieces *table = &failure->trial->layout.by_whole[0];
    return table->count > 1 && !table->items[0]->parameter->gathered &&
           sc_map_count(&table->items[0]->map, 0) < sc_whole_count(sc_trial_whole(failure->trial, 0));
}

static sc_signature loss_signature(const sc_failure *failure, bool weighted) {
    bool disagree = failure->loss.test.ranks_disagree;
    const char *what = disagree
                           ? "the model's outputs agree, but ranks with the same batch get different losses"
                           : "the model's outputs agree, but the loss does not";
    if (weighted)
        return (sc_signature){SC_KIND_MEAN_OF_MEANS,
                              "each micro-batch or rank weighs its tokens by its own count"};
    if (has_routes(failure->trial->ref) && failure->gradients)
        return (sc_signature){SC_KIND_AUX_LOSS_SCALE, what};
    bool local = sc_trial_wholes(failure->trial) && (disagree || sc_vocabulary_is_split(failure));
    return (sc_signature){local ? SC_KIND_VOCAB_LOSS_LOCAL : SC_KIND_UNEXPLAINED, what};
}

static void blame_loss(sc_failure *failure, bool weighted) {
    sc_trial *trial = failure->trial;
    sc_signature found = loss_signature(failure, weighted);
    sc_finding *finding =
        SC_FIND(trial, SC_FAILURE, found.kind, "loss", failure->step, SC_PHASE_LOSS, "%s", found.what);
    if (!failure->loss.right) {
        finding->error = failure->loss.error;
        finding->limit = failure->loss.limit;
    }
    finding->consequences = failure->gradients;
    if ((found.kind == SC_KIND_UNEXPLAINED))
        finding->next =
            "compare the code that turns the outputs into the loss, and the labels and masks that it reads";
    for (int rank = 0; rank < trial->test->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trial->test, rank, failure->step)->entries)
            if (entry->moment == SC_AT_LOSS) sc_finding_add_rank(trial, finding, rank);
}

static void blame_factor(sc_failure *failure) {
    sc_trial *trial = failure->trial;
    double factor = failure->factor, ratio = failure->loss.test.mean / failure->loss.ref.mean;
    int micro_batches = sc_micro_batches(trial->test, failure->step);
    bool undivided =
        micro_batches > 1 && fabs(factor / micro_batches - 1) < 0.02 && fabs(ratio / factor - 1) < 0.1;
    int largest = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
        if (trial->evidence[failure->step].gradients[whole].size >
            trial->evidence[failure->step].gradients[largest].size)
            largest = whole;
    sc_finding *finding =
        SC_FIND(trial, SC_FAILURE, undivided ? SC_KIND_LOSS_NOT_DIVIDED : SC_KIND_GRAD_WRONG_DIVISOR,
                sc_trial_whole(trial, largest)->name, failure->step, SC_PHASE_GRAD,
                "this gradient and all others are %.5g times the reference's", factor);
    finding->error = fabs(factor - 1);
    finding->limit = failure->factor_limit;
    finding->factor = factor;
    for (int rank = 0; rank < trial->test->world; rank++) sc_finding_add_rank(trial, finding, rank);
}

/* Numbers that are drawn outside all inner modules may go into the loss alone. */
static bool loss_may_be_random(const sc_trace *trace) {
    for (const sc_record *record = trace->ranks; record < trace->ranks + trace->world; record++)
        SC_EACH (const sc_pass, pass, &record->passes)
            SC_EACH (const int, id, &pass->random_modules)
                if (*id == pass->root || record->modules.items[*id].parent < 0) return true;
    return false;
}

static void walk_back(sc_failure *failure) {
    sc_trial *trial = failure->trial;
    if (sc_blame_forward(failure)) return;
    bool loss_wrong = !failure->loss.right && !failure->loss.by_weighting,
         weighted = weighted_by_batch(failure);
    trial->forward_right = failure->loss.known && !loss_wrong && sc_is_wide(trial->limits.unit);
    for (size_t i = 0; i < failure->sites.count; i++) /* the last output that could be compared */
        if (!failure->sites.items[i].backward && failure->sites.items[i].output &&
            failure->sightings[i].type != SC_UNRELATED && !failure->sites.items[i].is_loss)
            trial->forward_right = failure->sightings[i].type > SC_WRONG;
    int whole = first_failing(failure);
    /* Losses from local statistics can average to the right one. */
    loss_wrong |= whole >= 0 && failure->loss.test.ranks_disagree && failure->loss.factor == 1 &&
                  sc_vocabulary_is_split(failure);
    if (loss_wrong || weighted)
        blame_loss(failure, weighted);
    else if (whole < 0)
        blame_factor(failure);
    else if (!sc_blame_backward(failure, whole))
        sc_blame_gradient(failure, whole);
}

void sc_blame(sc_failure *failure) {
    sc_trial *trial = failure->trial;
    if (sc_trial_first(trial, SC_PROOF) ||
        sc_trial_first(trial, SC_DIFFERENCE)) { /* the cause is known, so spare the walk */
        SC_FIND(trial, SC_FAILURE, SC_KIND_UNEXPLAINED, NULL, failure->step, SC_PHASE_GRAD,
                "the gradients differ")
            ->consequences = failure->gradients;
        return;
    }
    if (failure->loss.right && sc_blame_clip(failure)) {
        trial->forward_right = true;
        return;
    }
    if (sc_blame_by_sketches(failure)) return;
    sc_arena scratch = {0};
    sc_sight_all(failure, &scratch);
    walk_back(failure);
    const sc_finding *cause = sc_trial_first(trial, SC_FAILURE);
    if (cause && cause->phase == SC_PHASE_LOSS &&
        (loss_may_be_random(trial->test) || loss_may_be_random(trial->ref)))
        trial->forward_right = false;
    sc_arena_free(&scratch);
}
