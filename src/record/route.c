#include "record/route.h"

#include <math.h>
#include <stdlib.h>

#include "align/limits.h"
#include "tensor/nearest.h"

typedef struct {
    const sc_tensor *scores, *features, *choices;
    int64_t row;
} token;

/* The reference's tokens of one step that have as many experts and choices. */
typedef struct {
    SC_VEC(token) tokens;
    sc_point *points;
    sc_kd_tree *tree;
    bool by_scores_alone; /* some have features that cannot be compared with the test's */
} token_index;

static double size2_of(const sc_tensor *rows, int64_t row) {
    double size2 = 0;
    for (int64_t j = 0, width = sc_shape_last(&rows->shape); j < width; j++)
        size2 += pow(sc_tensor_at(rows, row * width + j), 2);
    return size2;
}

static double distance2(const sc_tensor *a, int64_t a_row, const sc_tensor *b, int64_t b_row) {
    double difference = 0, size2 = size2_of(a, a_row);
    for (int64_t j = 0, width = sc_shape_last(&a->shape); j < width; j++)
        difference += pow(sc_tensor_at(a, a_row * width + j) - sc_tensor_at(b, b_row * width + j), 2);
    return size2 > 0 ? difference / size2 : difference;
}

/* Adds a row's direction to a point, folded into its values. */
static void fold(const sc_tensor *rows, int64_t row, int first, sc_point *point) {
    double size = sqrt(size2_of(rows, row));
    for (int64_t j = 0, width = sc_shape_last(&rows->shape); j < width && size > 0 && isfinite(size); j++)
        point->at[(first + j) % SC_POINT_VALUES] += (float)(sc_tensor_at(rows, row * width + j) / size);
}

static sc_point point_of(const token *t, bool by_scores_alone) {
    sc_point point = {0};
    if (!by_scores_alone) fold(t->features, t->row, 0, &point);
    fold(t->scores, t->row, (int)sc_shape_last(&t->features->shape) * !by_scores_alone, &point);
    return point;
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
    *out = (token){entries[0].tensor, entries[1].tensor, entries[2].tensor, 0};
    return sc_shape_last(&out->scores->shape) == sc_shape_last(&own->scores->shape) &&
           sc_shape_last(&out->choices->shape) == sc_shape_last(&own->choices->shape) &&
           row_count(out->choices) == row_count(out->scores);
}

static const token_index *index_for(sc_routes *routes, const sc_trace *reference, int step_number,
                                    const token *own) {
    if (routes->step != step_number) {
        sc_arena_free(&routes->arena);
        *routes = (sc_routes){.step = step_number};
    }
    int64_t features = sc_shape_last(&own->features->shape);
    const int64_t widths[] = {sc_shape_last(&own->scores->shape), sc_shape_last(&own->choices->shape),
                              features};
    token_index *all =
        SC_TABLE_ITEM(&routes->arena, &routes->by_widths, sc_hash_bytes(widths, sizeof widths), token_index);
    if (all->points) return all;
    for (int rank = 0; rank < reference->world; rank++) {
        const sc_step *step = sc_trace_step(reference, rank, step_number);
        token other;
        for (size_t index = 0; step && index < step->entries.count; index++) {
            if (!route_at(step, index, own, &other)) continue;
            all->by_scores_alone |= sc_shape_last(&other.features->shape) != features ||
                                    row_count(other.features) != row_count(other.scores);
            for (; other.row < row_count(other.scores); other.row++)
                SC_PUSH(&routes->arena, &all->tokens, other);
        }
    }
    all->points = SC_NEW(&routes->arena, sc_point, all->tokens.count);
    for (size_t i = 0; i < all->tokens.count; i++)
        all->points[i] = point_of(&all->tokens.items[i], all->by_scores_alone);
    all->tree = sc_kd_tree_of(&routes->arena, all->points, (int64_t)all->tokens.count);
    return all;
}

/* The nearest by direction, if its scores and features themselves are within reach. */
static const token *find_token(sc_routes *routes, const token_index *all, const token *own, double reach) {
    sc_point point = point_of(own, all->by_scores_alone);
    sc_nearest nearest = {.distance2 = (float)(2 * reach * reach)};
    sc_kd_tree_search(all->tree, &point, &nearest);
    routes->compared += nearest.compared;
    if (!nearest.point) return NULL;
    const token *found = &all->tokens.items[nearest.point - all->points];
    double apart2 = distance2(own->scores, own->row, found->scores, found->row);
    if (!all->by_scores_alone) apart2 += distance2(own->features, own->row, found->features, found->row);
    return apart2 < reach * reach ? found : NULL;
}

static double score_of(const token *t, int64_t expert) {
    int64_t width = sc_shape_last(&t->scores->shape);
    return expert >= 0 && expert < width ? sc_tensor_at(t->scores, t->row * width + expert) : NAN;
}

static int64_t choice_of(const token *t, int64_t k) {
    double choice = sc_tensor_at(t->choices, t->row * sc_shape_last(&t->choices->shape) + k);
    return fabs(choice) < 0x1p31 ? (int64_t)choice : -1;
}

/* How far below `expert`'s score another may lie and still tie. Rounding moves each score by itself, so
 * this must not grow with the number of experts, as the row's norm does. */
static double margin_of(const token *t, int64_t expert, double reach) {
    double size2 = size2_of(t->scores, t->row), experts = (double)sc_shape_last(&t->scores->shape);
    return reach * fmin(sqrt(size2), SC_TIE_WIDTH * fmax(fabs(score_of(t, expert)), sqrt(size2 / experts)));
}

static bool has_chosen(const token *t, int64_t expert) {
    for (int64_t k = 0; k < sc_shape_last(&t->choices->shape); k++)
        if (choice_of(t, k) == expert) return true;
    return false;
}

/* Whether each expert that `theirs` would displace ties with each that would come in. Where both chose the
 * same ones, only their order is in question. */
static bool differs_by_a_tie(const token *own, const token *theirs, double reach) {
    int64_t width = sc_shape_last(&own->choices->shape);
    bool same_experts = true, differs = false;
    for (int64_t k = 0; k < width; k++) same_experts &= has_chosen(own, choice_of(theirs, k));
    for (int64_t k = 0; k < width; k++)
        for (int64_t j = 0; j < width; j++) {
            int64_t out = choice_of(own, k), in = choice_of(theirs, j);
            if (same_experts ? j != k || in == out : has_chosen(theirs, out) || has_chosen(own, in)) continue;
            if (!(fabs(score_of(own, out) - score_of(own, in)) <= margin_of(own, out, reach))) return false;
            differs = true;
        }
    return differs;
}

/* Whether some expert scores higher than in the reference for every token, or lower. Rounding goes both
 * ways, so that is a fault, such as a missing selection bias, however small the gaps that it tips. */
static bool has_offset(sc_arena *scratch, const token *own, const token *const *theirs, double reach) {
    int64_t experts = sc_shape_last(&own->scores->shape), *lead = SC_NEW(scratch, int64_t, experts);
    sc_table seen = {0}; /* equal tokens round alike, and count once */
    for (token t = *own; t.row < row_count(t.scores); t.row++) {
        const token *other = theirs[t.row];
        if (!other || !sc_table_add(scratch, &seen, sc_mix((uintptr_t)other))) continue;
        for (int64_t j = 0; j < experts; j++) {
            double moved = score_of(&t, j) - score_of(other, j);
            if (fabs(moved) > SC_LEAST_OFFSET * reach * fabs(score_of(&t, j))) lead[j] += moved > 0 ? 1 : -1;
        }
    }
    for (int64_t j = 0; j < experts && seen.count >= SC_OFFSET_TOKENS; j++)
        if ((size_t)llabs(lead[j]) == seen.count) return true;
    return false;
}

int64_t sc_replay_routes(sc_routes *routes, const sc_trace *reference, int step, const sc_tensor *scores,
                         const sc_tensor *features, sc_tensor *choices, sc_dtype compute) {
    int64_t width = sc_shape_last(&choices->shape), changed = 0;
    if (!reference) return 0;
    double reach = fmin(SC_TOKEN_REACH * sc_dtypes[compute].roundoff, SC_MOST_TOKEN_REACH);
    token own = {scores, row_count(features) == row_count(scores) ? features : scores, choices, 0};
    const token_index *all = index_for(routes, reference, step, &own);
    SC_SCRATCH(scratch);
    const token **theirs = SC_NEW(scratch, const token *, row_count(scores));
    for (token t = own; t.row < row_count(scores); t.row++)
        theirs[t.row] = find_token(routes, all, &t, reach);
    for (bool offset = has_offset(scratch, &own, theirs, reach); !offset && own.row < row_count(scores);
         own.row++) {
        if (!theirs[own.row] || !differs_by_a_tie(&own, theirs[own.row], reach)) continue;
        for (int64_t k = 0; k < width; k++)
            ((int64_t *)choices->data)[own.row * width + k] = choice_of(theirs[own.row], k);
        changed++;
    }
    return changed;
}
