#include "audit/slopes.h"

#include <string.h>

static const double SAME_TERM = 1e-3;
static const double SAME_FACTOR = 2e-3;

static int root_of(const sc_measured *self, int direction) {
    while (self->merged[direction] != direction) direction = self->merged[direction];
    return direction;
}

static void merge_copies(sc_measured *self, const sc_audited *run) {
    SC_EACH (sc_family *const, family, &run->families) {
        const sc_held *first = (*family)->items[0];
        SC_EACH (sc_held *const, member, *family)
            if (first->direction >= 0 && (*member)->direction >= 0 &&
                (first->random || first->rank->stage == (*member)->rank->stage))
                self->merged[root_of(self, (*member)->direction)] = root_of(self, first->direction);
    }
    for (int i = 0; i < run->directions; i++) self->merged[i] = root_of(self, i);
}

static void add_gradients(sc_measured *self, const sc_family *family, int step) {
    int64_t cover = sc_gradient_cover(family, step);
    bool all_moved = true;
    SC_EACH (sc_held *const, member, family) all_moved &= (*member)->direction >= 0;
    SC_EACH (sc_held *const, member, family) {
        const sc_held *weight = *member;
        if (weight->direction < 0) continue;
        sc_direction *direction = &self->directions.items[self->merged[weight->direction]];
        direction->partial |= !all_moved || (cover != 0 && cover != weight->start.count);
        direction->idle_weight |= cover == 0;
        direction->weights += weight == family->items[0];
        if (!direction->last || weight->rank->stage > direction->last->rank->stage ||
            (weight->rank->stage == direction->last->rank->stage && weight->order > direction->last->order))
            direction->last = weight;
        SC_EACH (const sc_gradient_run, piece, &weight->gradients[step]) {
            if (piece->original != piece) continue;
            direction->predicted += sc_number_in(piece->json, "slope");
            direction->size = hypot(direction->size, weight->moved_by * piece->digest.norm);
        }
        direction->partial |= !isfinite(direction->predicted);
    }
}

typedef struct {
    double *slopes, *errors;
} term;
typedef SC_VEC(term) terms;

/* Ranks that split a model hand out the same tensor, and it counts once. */
static bool is_copy(const terms *known, term own, int count, sc_slopes *slopes) {
    SC_EACH (const term, other, known) {
        double gap = 0, size = 0, error = 0;
        for (int i = 0; i < count; i++) {
            gap += pow(own.slopes[i] - other->slopes[i], 2);
            size += pow(own.slopes[i], 2);
            error += pow(own.errors[i], 2);
        }
        if (!(sqrt(gap) <= SAME_TERM * sqrt(size) + fmin(sqrt(error), 0.1 * sqrt(size)))) continue;
        slopes->inexact |= gap > 0;
        return true;
    }
    return false;
}

static sc_own_backward *function_named(sc_measured *self, const sc_audited *run, const char *name) {
    SC_EACH (sc_own_backward, function, &self->functions)
        if (sc_equal(function->name, name)) return function;
    sc_own_backward function = {name, true, SC_NEW(run->arena, double, run->directions),
                                SC_NEW(run->arena, double, run->directions)};
    SC_PUSH(run->arena, &self->functions, function);
    return &self->functions.items[self->functions.count - 1];
}

static void add_term(sc_measured *self, const sc_audited *run, const sc_json *json, term own) {
    const char *name = sc_text_in(json, "function");
    sc_own_backward *function = *name ? function_named(self, run, name) : NULL;
    self->replayed |= !function && !sc_true_in(json, "direct");
    if (function) function->passes_on &= sc_true_in(json, "passes_on");
    for (int i = 0; i < run->directions; i++) {
        int at = self->merged[i];
        sc_direction *direction = &self->directions.items[at];
        direction->measured += function ? -own.slopes[i] : own.slopes[i];
        direction->error = hypot(direction->error, own.errors[i]);
        if (!function) continue;
        function->slopes[at] += own.slopes[i];
        function->errors[at] = hypot(function->errors[at], own.errors[i]);
    }
}

sc_measured sc_measure_slopes(const sc_audited *run, sc_slopes *slopes) {
    sc_arena *arena = run->arena;
    int count = run->directions;
    sc_measured self = {.merged = SC_NEW(arena, int, count)};
    for (int i = 0; i < count; i++) {
        self.merged[i] = i;
        SC_PUSH(arena, &self.directions, (sc_direction){0});
    }
    merge_copies(&self, run);
    SC_EACH (sc_family *const, family, &run->families) add_gradients(&self, *family, slopes->step);
    sc_table by_place = {0};
    slopes->repeats = SC_NEW(arena, bool, run->ranks.count);
    SC_EACH_RANK (rank, run) {
        uint64_t place = 0;
        bool all_copies = true;
        SC_EACH_EVENT (event, rank, "term") {
            term own = {SC_NEW(arena, double, count), SC_NEW(arena, double, count)};
            sc_numbers_in(event->json, "slopes", own.slopes, count);
            sc_numbers_in(event->json, "errors", own.errors, count);
            terms *known = SC_TABLE_ITEM(arena, &by_place, sc_mix(++place), terms);
            if (is_copy(known, own, count, slopes)) continue;
            all_copies &= sc_json_get(event->json, "function") != NULL;
            SC_PUSH(arena, known, own);
            add_term(&self, run, event->json, own);
        }
        slopes->repeats[rank->index] = all_copies;
    }
    return self;
}

/* The factor from what backward left, on this rank or summed over the copies, to what the optimizer got. */
static double factor_since_backward(const sc_audited *run, const sc_gradient_run *piece, int step) {
    SC_SCRATCH(scratch);
    double before[SC_DIGEST_SUMS], total[SC_DIGEST_SUMS] = {0}, factor = NAN;
    if (!sc_numbers_in(piece->json, "before", before, SC_DIGEST_SUMS)) return NAN;
    if (sc_digest_fit(piece->digest.sums, before, &factor) <= sc_copy_limit(run)) return factor;
    sc_table seen = {0};
    SC_EACH (sc_held *const, member, piece->weight->family)
        SC_EACH (const sc_gradient_run, other, &(*member)->gradients[step]) {
            sc_numbers_in(other->json, "before", before, SC_DIGEST_SUMS);
            if (other->original != piece ||
                !sc_table_add(scratch, &seen, sc_hash_bytes(before, sizeof before)))
                continue;
            for (int i = 0; i < SC_DIGEST_SUMS; i++) total[i] += before[i];
        }
    return sc_digest_fit(piece->digest.sums, total, &factor) <= sc_copy_limit(run) ? factor : NAN;
}

const sc_held *sc_edited_gradient(const sc_audited *run, int step) {
    double common = NAN, largest = 0;
    SC_EACH_RANK (rank, run)
        SC_EACH (const sc_held, weight, &rank->weights)
            SC_EACH (const sc_gradient_run, piece, &weight->gradients[step])
                largest = fmax(largest, piece->digest.norm);
    SC_EACH_RANK (rank, run)
        SC_EACH (const sc_held, weight, &rank->weights)
            SC_EACH (const sc_gradient_run, piece, &weight->gradients[step]) {
                double before[SC_DIGEST_SUMS], zeros[SC_DIGEST_SUMS] = {0};
                sc_numbers_in(piece->json, "before", before, SC_DIGEST_SUMS);
                if (piece->original != piece || sc_true_in(piece->json, "flat")) continue;
                if (piece->digest.norm == 0 &&
                    sc_hash_bytes(before, sizeof before) != sc_hash_bytes(zeros, sizeof zeros))
                    return weight;
                if (piece->digest.norm <= 1e-4 * largest) continue;
                double factor = factor_since_backward(run, piece, step);
                if (isnan(factor)) return weight;
                if (sc_is_expert(weight->name) && run->ranks.count > 1)
                    continue; /* they have a divisor of their own */
                if (isnan(common)) common = factor;
                if (!sc_near(factor, common, run->narrow ? sc_copy_limit(run) : SAME_FACTOR)) return weight;
            }
    return NULL;
}
