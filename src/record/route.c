#include "record/route.h"

#include <math.h>

/* How far rounding may have moved a token's scores, in units of roundoff. The same token is far nearer
 * than this to itself, and any other token far further. */
static double reach_of(sc_dtype compute) { return fmin(4096 * sc_dtypes[compute].roundoff, 0.125); }

typedef struct {
    const sc_tensor *scores, *features, *choices;
    int64_t row;
} token;

static double distance2(const sc_tensor *a, int64_t a_row, const sc_tensor *b, int64_t b_row, double enough) {
    int64_t width = sc_shape_last(&a->shape);
    double difference = 0, size = 0;
    for (int64_t j = 0; j < width; j++) size += pow(sc_tensor_at(a, a_row * width + j), 2);
    for (int64_t j = 0; j < width && difference <= enough * size; j++)
        difference += pow(sc_tensor_at(a, a_row * width + j) - sc_tensor_at(b, b_row * width + j), 2);
    return size > 0 ? difference / size : difference;
}

static int64_t row_count(const sc_tensor *tensor) {
    return sc_tensor_count(tensor) / SC_MAX(sc_shape_last(&tensor->shape), 1);
}

/* The recorder writes a route's three tensors in a row. */
static bool route_at(const sc_step *step, size_t index, const token *own, token *out) {
    const sc_entry *entries = step->entries.items + index;
    if (index + 2 >= step->entries.count || entries[0].moment != SC_AT_ROUTE ||
        !sc_equal(entries[0].slot, "scores"))
        return false;
    *out = (token){&entries[0].tensor, &entries[1].tensor, &entries[2].tensor, 0};
    return sc_shape_last(&out->scores->shape) == sc_shape_last(&own->scores->shape) &&
           sc_shape_last(&out->choices->shape) == sc_shape_last(&own->choices->shape) &&
           row_count(out->choices) == row_count(out->scores);
}

static bool find_token(const sc_trace *reference, int step_number, const token *own, double reach,
                       token *found) {
    double nearest = reach * reach;
    bool any = false;
    for (int rank = 0; rank < reference->world; rank++) {
        const sc_step *step = sc_trace_step(reference, rank, step_number);
        for (size_t index = 0; step && index < step->entries.count; index++) {
            token other;
            if (!route_at(step, index, own, &other)) continue;
            bool features = sc_shape_last(&other.features->shape) == sc_shape_last(&own->features->shape) &&
                            row_count(other.features) == row_count(other.scores) &&
                            row_count(own->features) == row_count(own->scores);
            for (; other.row < row_count(other.scores); other.row++) {
                double distance = distance2(own->scores, own->row, other.scores, other.row, nearest);
                if (distance < nearest && features)
                    distance += distance2(own->features, own->row, other.features, other.row, nearest);
                if (!(distance < nearest)) continue;
                nearest = distance;
                *found = other;
                any = true;
            }
        }
    }
    return any;
}

static double score_of(const token *t, int64_t expert) {
    int64_t width = sc_shape_last(&t->scores->shape);
    return expert >= 0 && expert < width ? sc_tensor_at(t->scores, t->row * width + expert) : NAN;
}

static int64_t choice_of(const token *t, int64_t k) {
    double choice = sc_tensor_at(t->choices, t->row * sc_shape_last(&t->choices->shape) + k);
    return fabs(choice) < 0x1p31 ? (int64_t)choice : -1;
}

/* What the tie could be worth: the reach times the size of the row's scores. */
static double margin_of(const token *t, double reach) {
    double size = 0;
    for (int64_t expert = 0; expert < sc_shape_last(&t->scores->shape); expert++)
        if (isfinite(score_of(t, expert))) size += pow(score_of(t, expert), 2);
    return reach * sqrt(size);
}

static bool has_near_tie(const token *t, double margin) {
    for (int64_t k = 0; k < sc_shape_last(&t->choices->shape); k++)
        for (int64_t expert = 0; expert < sc_shape_last(&t->scores->shape); expert++)
            if (expert != choice_of(t, k) &&
                fabs(score_of(t, expert) - score_of(t, choice_of(t, k))) <= margin)
                return true;
    return false;
}

int64_t sc_replay_routes(const sc_trace *reference, int step, const sc_tensor *scores,
                         const sc_tensor *features, sc_tensor *choices, sc_dtype compute) {
    int64_t width = sc_shape_last(&choices->shape), changed = 0;
    double reach = reach_of(compute);
    for (token own = {scores, features, choices, 0}, theirs; own.row < row_count(scores); own.row++) {
        double margin = margin_of(&own, reach);
        if (!has_near_tie(&own, margin) || !find_token(reference, step, &own, reach, &theirs)) continue;
        bool differs = false, tied = true;
        for (int64_t k = 0; k < width; k++) {
            differs |= choice_of(&own, k) != choice_of(&theirs, k);
            tied &=
                fabs(score_of(&own, choice_of(&own, k)) - score_of(&own, choice_of(&theirs, k))) <= margin;
        }
        if (!differs || !tied) continue;
        for (int64_t k = 0; k < width; k++)
            ((int64_t *)choices->data)[own.row * width + k] = choice_of(&theirs, k);
        changed++;
    }
    return changed;
}
