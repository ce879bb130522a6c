#include "kernel_test.h"

#include "align/weights/map.h"
#include "record/route.h"
#include "tensor/nearest.h"

static sc_point *random_points(sc_arena *arena, int64_t count, int levels) {
    sc_point *points = SC_NEW(arena, sc_point, count);
    for (int64_t i = 0; i < count; i++)
        for (int j = 0; j < (levels ? 4 : SC_POINT_VALUES); j++)
            points[i].at[j] = levels ? (float)random_below(levels) : (float)random_signed();
    return points;
}

static void the_tree_finds_what_a_scan_finds_also_among_equals(void **state) {
    (void)state;
    enum { COUNT = 300 };
    for (int levels = 0; levels < 8; levels++) {
        sc_arena arena = {0};
        const sc_point *points = random_points(&arena, COUNT, levels),
                       *own = random_points(&arena, COUNT, levels);
        sc_kd_tree *tree = sc_kd_tree_of(&arena, points, COUNT);
        for (int i = 0; i < COUNT; i++) {
            sc_nearest found = {.distance2 = (float)(i % 16)}, scanned = found;
            for (const sc_point *point = points; point < points + COUNT; point++)
                if (sc_distance2(&own[i], point, INFINITY) < scanned.distance2)
                    scanned = (sc_nearest){point, sc_distance2(&own[i], point, INFINITY)};
            sc_kd_tree_search(tree, &own[i], &found);
            assert_ptr_equal(found.point, scanned.point);
        }
        sc_arena_free(&arena);
    }
}

/* One layer's route in each of two runs. The test's scores are the reference's, but for rounding. */
typedef struct {
    sc_arena arena;
    sc_entry ref[3];
    sc_tensor scores, features, choices;
    sc_routes routes;
} routing;

static float *scores_of(const sc_tensor *scores, int64_t token) {
    return (float *)scores->data + token * scores->shape.size[1];
}

static sc_tensor best_experts(sc_arena *arena, const sc_tensor *scores) {
    sc_tensor choices = sc_tensor_new(arena, SC_I64, &(sc_shape){2, {scores->shape.size[0], 1}});
    int64_t *best = choices.data;
    for (int64_t t = 0; t < scores->shape.size[0]; t++)
        for (int64_t j = 0; j < scores->shape.size[1]; j++)
            if (scores_of(scores, t)[j] > scores_of(scores, t)[best[t]]) best[t] = j;
    return choices;
}

/* Expert 0 scores 4 and expert 1 just under it. The rest score 1 or -1. */
static void make_routing(routing *r, int64_t tokens, int64_t experts) {
    *r = (routing){0};
    sc_tensor ref = sc_tensor_new(&r->arena, SC_F32, &(sc_shape){2, {tokens, experts}});
    r->scores = sc_tensor_new(&r->arena, SC_F32, &ref.shape);
    r->features = sc_tensor_new(&r->arena, SC_F32, &(sc_shape){2, {tokens, 16}});
    for (int64_t i = 0; i < 16 * tokens; i++) sc_store(r->features.data, SC_F32, i, random_signed());
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t j = 0; j < experts; j++)
            scores_of(&ref, t)[j] = scores_of(&r->scores, t)[j] = j == 0              ? 4
                                                                  : j == 1            ? 4 - 0x1p-20F
                                                                  : random_bits() & 1 ? 1
                                                                                      : -1;
    const sc_tensor tensors[] = {ref, r->features, best_experts(&r->arena, &ref)};
    for (int i = 0; i < 3; i++)
        r->ref[i] = (sc_entry){SC_COPY(&r->arena, &tensors[i], 1), .moment = SC_AT_ROUTE,
                               .slot = i ? "other" : "scores"};
}

static int64_t replay(routing *r, sc_dtype compute) {
    sc_step step = {.entries = {r->ref, 3}};
    const sc_trace reference = {.world = 1, .steps = 1, .ranks = &(sc_record){.steps = {&step, 1}}};
    r->choices = best_experts(&r->arena, &r->scores);
    int64_t replayed =
        sc_replay_routes(&r->routes, &reference, 1, &r->scores, &r->features, &r->choices, compute);
    sc_arena_free(&r->routes.arena);
    sc_arena_free(&r->arena);
    return replayed;
}

static void the_search_for_a_token_hardly_grows_with_their_number(void **state) {
    (void)state;
    double each[2];
    for (int i = 0; i < 2; i++) {
        routing r;
        int64_t tokens = i ? 8000 : 1000;
        make_routing(&r, tokens, 16);
        for (int64_t t = 0; t < tokens; t++) scores_of(&r.scores, t)[1] += t % 2 ? 0.02F : -0.02F;
        assert_int_equal(replay(&r, SC_BF16), tokens / 2);
        each[i] = (double)r.routes.compared / (double)tokens;
    }
    assert_true(each[0] >= 1 && each[1] < 2 * each[0] && each[1] < 100);
}

/* The first `moved` tokens prefer expert 1, by `gap`. */
static int64_t replayed_with_gap(int64_t tokens, int64_t moved, int64_t experts, sc_dtype compute,
                                 double gap) {
    routing r;
    make_routing(&r, tokens, experts);
    for (int64_t t = 0; t < moved; t++) scores_of(&r.scores, t)[1] += (float)gap;
    return replay(&r, compute);
}

static void a_tie_follows_the_score_and_not_the_number_of_experts(void **state) {
    (void)state;
    for (int64_t experts = 256; experts <= 512; experts *= 2) {
        assert_int_equal(replayed_with_gap(40, 1, experts, SC_BF16, 1.2), 1);
        assert_int_equal(replayed_with_gap(40, 1, experts, SC_BF16, 1.5), 0);
        assert_int_equal(replayed_with_gap(40, 1, experts, SC_F32, 1.8e-3), 1);
        assert_int_equal(replayed_with_gap(40, 1, experts, SC_F32, 2.1e-3), 0);
    }
}

static void an_offset_in_every_token_is_no_tie(void **state) {
    (void)state;
    assert_int_equal(replayed_with_gap(32, 32, 8, SC_BF16, 0.04), 0);
    assert_int_equal(replayed_with_gap(32, 31, 8, SC_BF16, 0.04), 31);  /* not in every token */
    assert_int_equal(replayed_with_gap(31, 31, 8, SC_BF16, 0.04), 31);  /* too few to tell */
    assert_int_equal(replayed_with_gap(32, 32, 8, SC_BF16, 0.025), 32); /* a constant may round that far */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tree_finds_what_a_scan_finds_also_among_equals),
        cmocka_unit_test(the_search_for_a_token_hardly_grows_with_their_number),
        cmocka_unit_test(a_tie_follows_the_score_and_not_the_number_of_experts),
        cmocka_unit_test(an_offset_in_every_token_is_no_tie)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
