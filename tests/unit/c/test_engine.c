/* The engine's kernels and collectives, and short jobs in every layout, which the sanitizers watch. */
#include "kernel_test.h"

#include <pthread.h>

#include "lab/engine/collectives.h"
#include "lab/engine/engine.h"

enum { LONGEST = 1100, BUFFERS = 6, MOST_MEMBERS = 7 };

typedef struct {
    float values[BUFFERS][LONGEST], moments[2];
    double sums[4];
} kernel_outputs;

static void use_every_kernel(const sc_engine_kernels *k, int64_t count, kernel_outputs *out) {
    float (*v)[LONGEST] = out->values;
    for (int i = 0; i < BUFFERS; i++) k->draw_normal(v[i], count, (uint64_t)i, 5, 2);
    sc_norm_row row = {v[0], v[1], v[2], out->moments, count, 1e-5, true};
    k->norm(&row, v[3]);
    k->norm_backward(&row, v[3], v[4], v[5]);
    k->gelu(v[0], v[4], count);
    k->gelu_backward(v[1], v[5], count);
    k->add_ramp(v[2], count, 0.01);
    out->sums[0] = k->largest(v[2], count);
    out->sums[1] = k->exponentiate(v[2], count, out->sums[0]);
    k->softmax_backward(v[3], v[2], count);
    k->dropout(v[3], count, 9, 0.3);
    k->keep_larger(v[4], v[3], count);
    k->affine(v[5], count, 0.3, 0.1);
    k->round(v[4], count, SC_BF16);
    k->round(v[5], count, SC_F16);
    k->add(v[4], v[5], count);
    sc_update update = {v[0], v[1], v[2], v[4], count, 0.5, 0.1, 0.01, 0.9, 0.95, 1e-8, 3};
    k->adam(&update);
    k->sgd(&update);
    out->sums[2] = k->sum(v[0], count);
    out->sums[3] = k->dot(v[0], v[1], count);
}

static void every_instruction_set_gives_the_bits_of_the_plain_kernels(void **state) {
    (void)state;
    static kernel_outputs plain, fast;
    for (int simd = -1; next_simd(&simd);) {
        for (int64_t count = 1; count < LONGEST; count += 1 + count / 20) {
            use_every_kernel(&sc_kernels_f32, count, &plain);
            use_every_kernel(sc_engine_kernels_for(SC_F32), count, &fast);
            assert_true(isfinite(plain.sums[3]));
            assert_memory_equal(&plain, &fast, sizeof plain);
        }
    }
}

static void rounding_agrees_with_the_conversions(void **state) {
    (void)state;
    for (uint32_t high = 0; high < 1U << 20; high++) {
        uint32_t bits =
            high << 12 | (high % 3 ? 0 : (uint32_t)random_below(4096)); /* most are ties or exact */
        float value = 0;
        memcpy(&value, &bits, sizeof value);
        float ours[] = {value, value};
        const float want[] = {sc_bf16_to_f32(sc_f32_to_bf16(value)), sc_f16_to_f32(sc_f32_to_f16(value))};
        sc_kernels_f32.round(&ours[0], 1, SC_BF16);
        sc_kernels_f32.round(&ours[1], 1, SC_F16);
        if (isnan(value))
            assert_true(isnan(ours[0]) && isnan(ours[1]));
        else
            assert_memory_equal(ours, want, sizeof want);
    }
}

static void the_exponential_is_good_to_the_last_bits(void **state) {
    (void)state;
    for (int i = 0; i < 100000; i++) {
        float x = (float)(79 * random_signed()), y = x;
        sc_kernels_f32.exponentiate(&y, 1, 0);
        assert_true(fabs(y / exp((double)x) - 1) < 2e-7);
    }
    float edges[] = {-INFINITY, -200, 0, NAN};
    sc_kernels_f32.exponentiate(edges, 4, 0);
    assert_true(edges[0] == 0 && edges[1] == 0 && edges[2] == 1 && isnan(edges[3]));
}

static void draws_are_normal_and_independent(void **state) {
    (void)state;
    enum { DRAWS = 1 << 19 };
    static float x[DRAWS];
    sc_engine_kernels_for(SC_F32)->draw_normal(x, DRAWS, 7, 0, 1);
    for (int edge = -6; edge <= 6; edge++) {
        double below = 0, want = erfc(-edge / 2.0 * M_SQRT1_2) / 2;
        for (int i = 0; i < DRAWS; i++) below += x[i] < edge / 2.0;
        assert_true(fabs(below / DRAWS - want) < 5 * sqrt(want * (1 - want) / DRAWS));
    }
    assert_true(fabs(sc_kernels_f32.dot(x, x + 1, DRAWS - 1)) < 5 * sqrt(DRAWS));
}

typedef struct {
    sc_member member;
    double summed[23], exchanged[23];
} collective_call;

static void *call_collectives(void *context) {
    collective_call *call = context;
    sc_mat exchanged = sc_doubles(call->exchanged, SC_COUNT(call->exchanged));
    sc_all_reduce(&call->member, sc_doubles(call->summed, SC_COUNT(call->summed)), SC_F64);
    sc_reduce_scatter(&call->member, exchanged, SC_F64);
    sc_all_gather(&call->member, exchanged);
    return NULL;
}

/* Member m gives (i + 1) * 2^m, so a sum shows who was added, and how often. */
static void each_route_adds_every_member_once(void **state) {
    (void)state;
    sc_arena arena = {0};
    for (int attempt = 0; attempt < 3 * MOST_MEMBERS; attempt++) {
        int size = attempt / 3 + 1;
        sc_group *group = sc_group_create(&arena, size, size < 3);
        collective_call calls[MOST_MEMBERS];
        pthread_t threads[MOST_MEMBERS];
        for (int m = 0; m < size; m++) {
            calls[m].member = (sc_member){group, m, size, (sc_route)(attempt % 3)};
            for (size_t i = 0; i < SC_COUNT(calls[m].summed); i++)
                calls[m].summed[i] = calls[m].exchanged[i] = (double)((i + 1) << m);
            assert_int_equal(pthread_create(&threads[m], NULL, call_collectives, &calls[m]), 0);
        }
        for (int m = 0; m < size; m++) {
            pthread_join(threads[m], NULL);
            for (size_t i = 0; i < SC_COUNT(calls[m].summed); i++)
                assert_true(calls[m].summed[i] == (double)((i + 1) * ((1U << size) - 1)));
            assert_memory_equal(calls[m].summed, calls[m].exchanged, sizeof calls[m].summed);
        }
    }
    sc_arena_free(&arena);
}

static double last_loss(const char *layout) {
    sc_arena arena = {0};
    sc_strings words = {0};
    char *flags =
        sc_format(&arena,
                  "--num-layers 1 --seq-length 72 --vocab-size 2000 --global-batch-size 4 --train-iters 2 "
                  "--without vocab_padding --without init_by_layout --without dropout_streams %s",
                  layout);
    for (char *rest = NULL, *word = strtok_r(flags, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        SC_PUSH(&arena, &words, word);
    sc_engine_config config;
    sc_engine_result result = {0};
    sc_error err;
    if (sc_engine_parse(&arena, words.items, words.count, &config, &err) != SC_OK ||
        sc_engine_run(&arena, &config, NULL, &result, &err) != SC_OK)
        fail_msg("%s: %s", layout, err.message);
    double loss = result.losses.count == 2 ? result.losses.items[1] : NAN;
    sc_arena_free(&arena);
    return loss;
}

static void layouts_and_threads_train_alike(void **state) {
    (void)state;
    static const char *const layouts[] = {
        "--threads 4 --micro-batch-size 4",
        "--tensor-model-parallel-size 2 --threads 4 --micro-batch-size 4 --fp16",
        "--tensor-model-parallel-size 8 --collective tree --fp64",
        "--tensor-model-parallel-size 4 --sequence-parallel",
        "--tensor-model-parallel-size 4 --sequence-parallel --data-parallel-size 2 --exact --bf16",
        "--tensor-model-parallel-size 2 --data-parallel-size 4 --use-distributed-optimizer"};
    double reference = last_loss("--threads 1");
    for (size_t i = 0; i < SC_COUNT(layouts); i++)
        if (!(fabs(last_loss(layouts[i]) - reference) < (strstr(layouts[i], "16") ? 1e-3 : 1e-5)))
            fail_msg("%s", layouts[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_instruction_set_gives_the_bits_of_the_plain_kernels),
        cmocka_unit_test(rounding_agrees_with_the_conversions),
        cmocka_unit_test(the_exponential_is_good_to_the_last_bits),
        cmocka_unit_test(draws_are_normal_and_independent),
        cmocka_unit_test(each_route_adds_every_member_once),
        cmocka_unit_test(layouts_and_threads_train_alike)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
