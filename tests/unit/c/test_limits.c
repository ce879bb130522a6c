/* The noise model on cases that are worked by hand from docs/design.md. Each constant decides at least one.
 */
#include "kernel_test.h"

#include "judge/limits.h"

#define FP32 sc_type_precision(SC_F32)
#define BF16 sc_type_precision(SC_BF16)
#define U32 0x1p-24
#define U16 0x1p-8

typedef struct {
    const char *name;
    double got, want;
} worked;

static void expect(const worked *cases, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!(fabs(cases[i].got - cases[i].want) <= 1e-9 * cases[i].want))
            fail_msg("%s: %.9g, not %.9g", cases[i].name, cases[i].got, cases[i].want);
}

/* A large matrix of size 1 with a twin, but for what is given. */
static sc_gradient_limits gradient(const sc_precision *precision, sc_gradient_evidence seen) {
    seen.size = 1;
    seen.has_twin = true;
    if (!seen.values) seen.values = 10000;
    return sc_gradient_limits_for(precision, &seen);
}
#define GRADIENT(precision, ...) gradient(precision, (sc_gradient_evidence){__VA_ARGS__})
#define NO_TWIN(precision, ...)                                                                              \
    sc_gradient_limits_for(precision, &(sc_gradient_evidence){.values = 10000, __VA_ARGS__})

static void gradients(void **state) {
    (void)state;
    const worked cases[] = {
        {"fp64", GRADIENT(sc_type_precision(SC_F64), 0).limit, 32 * 0x1p-53},
        {"fp32", GRADIENT(FP32, .twin_error = 1e-6).limit, 32e-6},
        {"bf16", GRADIENT(BF16, .twin_error = 0.01).limit, 0.04},
        {"fp16", GRADIENT(sc_type_precision(SC_F16), 0).limit, 4 * 0x1p-11},
        {"tf32", GRADIENT(sc_arithmetic_precision((sc_arithmetic){SC_F32, true}), 0).limit, 8 * 0x1p-11},
        {"kept in bf16", GRADIENT(sc_tensor_precision(FP32, SC_BF16), 0).limit, 4 * U16},
        {"kept in fp32", GRADIENT(sc_tensor_precision(BF16, SC_F32), 0).limit, 4 * U16},
        {"a lucky twin", GRADIENT(BF16, .model_noise = 0.02).limit, 0.04},
        {"other steps", GRADIENT(BF16, .over_steps = 0.02).limit, 0.08},
        {"8 further terms", GRADIENT(BF16, .further_terms = 8).noise, sqrt(2) * U16},
        {"1,024 terms that did not round", GRADIENT(BF16, .further_terms = 1024, .model_error = U16).noise,
         sqrt(3) * U16},
        {"1,024 terms that did", GRADIENT(BF16, .further_terms = 1024, .model_error = 20 * U16).noise,
         sqrt(129) * U16},
        {"1,024 terms and a fault", GRADIENT(BF16, .further_terms = 1024, .model_error = 0.1).noise,
         sqrt(3) * U16},
        {"16 values", GRADIENT(BF16, .values = 16).limit, 1.75 * 4 * U16},
        {"noise as lumpy as 16 values'", GRADIENT(BF16, .along_share = 0.25).limit, 1.75 * 4 * U16},
        {"63 values", GRADIENT(BF16, .values = 63).limit, (1 + 6 / pow(63, 0.75)) * 4 * U16},
        {"64 values", GRADIENT(BF16, .values = 64).limit, 4 * U16},
        {"copies of 4 values", GRADIENT(BF16, .values = 4).copies_limit, 4 * U16},
        {"copies of 3 values", GRADIENT(BF16, .values = 3).copies_limit, (1 + 6 / pow(3, 0.75)) * 4 * U16},
        {"a noisy vector", GRADIENT(BF16, .is_vector = true, .twin_error = 0.039, .model_noise = 0.01).limit,
         0.156},
        {"a stalled vector", GRADIENT(BF16, .is_vector = true, .twin_error = 0.05, .model_noise = 0.01).limit,
         0.6},
        {"no stall in fp32", GRADIENT(FP32, .is_vector = true, .twin_error = 1e-4).limit, 32e-4},
        {"just testable", GRADIENT(BF16, .twin_error = 0.24).limit, 0.96},
        {"mostly noise", GRADIENT(BF16, .twin_error = 0.25).limit, 4},
        {"too noisy for fp32", GRADIENT(FP32, .twin_error = 0.04).testable, false},
        {"beside a large one", GRADIENT(BF16, .twin_error = 1, .neighbours_size = 4096).limit, 64},
        {"no twin in fp32", NO_TWIN(FP32, .size = 1).limit, 1024 * U32},
        {"no twin in bf16", NO_TWIN(BF16, .size = 1).limit, 16 * U16},
        {"small, with no twin in fp32", NO_TWIN(FP32, .size = 1, .neighbours_size = 8).noise, 64 * U32},
        {"small, with no twin in bf16", NO_TWIN(BF16, .size = 1, .neighbours_size = 100).noise, 8 * U16},
        {"sure with no twin in fp32", FP32->assumed_doubt * NO_TWIN(FP32, .size = 1).limit, 0x1p-9},
        {"sure with no twin in bf16", BF16->assumed_doubt * NO_TWIN(BF16, .size = 1).limit, 0.1875},
        {"a believable twin of the test", sc_is_mostly_noise(0.3, 1), true},
        {"the median of the steps", sc_noise_over_steps(BF16, 64, (double[]){3, 1, 2}, 3, true), 2},
        {"the largest, for few values", sc_noise_over_steps(BF16, 8, (double[]){1, 1, 30}, 3, true), 30},
        {"a clamped last step", sc_noise_over_steps(BF16, 8, (double[]){1, 1, 33}, 3, true), 1},
        {"faint rows", sc_faint_part_limit(BF16, 0.01), 0.08}};
    expect(cases, SC_COUNT(cases));
}

#define FACTOR(precision, ...) sc_factor_limit(precision, &(sc_factor_evidence){__VA_ARGS__})
#define LOSS(precision, ...) sc_step_loss_limit(precision, &(sc_loss_evidence){__VA_ARGS__})

static void factors_and_losses(void **state) {
    (void)state;
    const worked cases[] = {
        {"fp32", FACTOR(FP32, .has_twin = true), 160 * U32},
        {"fp32, clipped", FACTOR(FP32, .has_twin = true, .clip_may_act = true), 160 * U32},
        {"a clipped norm in fp32", FP32->clipped_factor * FP32->roundoff, 160 * U32},
        {"bf16", FACTOR(BF16, .has_twin = true), 1.15 * U16},
        {"another cut", FACTOR(BF16, .has_twin = true, .batch_recut = true), 2.3 * U16},
        {"clipped", FACTOR(BF16, .has_twin = true, .clip_may_act = true), 5 * U16},
        {"no twin", FACTOR(BF16, .has_twin = false), 4 * U16},
        {"the twin's own", FACTOR(BF16, .has_twin = true, .twin_factor = 0.01), 0.03},
        {"a noisy model", FACTOR(BF16, .has_twin = true, .model_noise = 0.04), 0.01},
        {"a loss in fp32", LOSS(FP32, .has_twin = true, .own_roundoff = U32, .tokens = 64), 32 * U32},
        {"a loss in bf16", LOSS(BF16, .has_twin = true, .own_roundoff = U16, .tokens = 64), 4 * U16},
        {"a mean of 64 tokens", LOSS(BF16, .has_twin = true, .tokens = 64), U16 / 2},
        {"the twin's loss", LOSS(BF16, .has_twin = true, .twin_error = 0.01, .weight_noise = 1), 0.16},
        {"a loss with no twin", LOSS(BF16, .tokens = 64), 2 * U16}};
    expect(cases, SC_COUNT(cases));
}

/* Weights of size 1, in a run that computes in their type. */
#define UPDATE(precision, ...)                                                                               \
    sc_update_limit(&(sc_update_evidence){precision, precision, .size = 1, .values = 1 << 20, __VA_ARGS__})

static void updates(void **state) {
    (void)state;
    const worked cases[] = {
        {"fp32", UPDATE(FP32, .steps = 2, .update = 0.5), 2 * 132 * U32},
        {"bf16", UPDATE(BF16, .steps = 1, .update = 0.5), 3 * U16},
        {"one kernel", UPDATE(BF16, .steps = 1, .update = 0.004, .same_kernel = true), 0.001},
        {"stochastic", UPDATE(BF16, .steps = 1, .update = 0.5, .same_kernel = true, .draws = true), 6 * U16},
        {"8-bit state", UPDATE(FP32, .steps = 2, .update = 1, .state_bits = 8), 520 * U32 + 0.0625},
        {"4-bit state", UPDATE(FP32, .steps = 2, .update = 1, .state_bits = 4), 520 * U32 + 0.25},
        {"Muon", UPDATE(FP32, .steps = 1, .update = 1, .rule = SC_RULE_MUON), 260 * U32 + 0.05},
        {"LAMB", UPDATE(FP32, .steps = 1, .update = 1, .rule = SC_RULE_MATRIX), 276 * U32},
        {"one kernel for LAMB",
         UPDATE(BF16, .steps = 1, .update = 0x1p-9, .rule = SC_RULE_MATRIX, .same_kernel = true),
         0x1p-13 + sqrt(0x1p-20 + 0x1p-28)},
        {"copies in fp32", sc_copies_limit(FP32, 1, 1), 2 * U32},
        {"copies that hardly moved", sc_copies_limit(FP32, 1, 1e-6), 1e-8},
        {"copies in bf16", sc_copies_limit(BF16, 1, 1), 0}};
    expect(cases, SC_COUNT(cases));
}

static void activations_and_twins(void **state) {
    (void)state;
    const worked cases[] = {
        {"an activation", sc_activation_limit(BF16, 0.01), 0.04},
        {"an exact twin", sc_activation_limit(FP32, 0), 32 * U32},
        {"no twin", sc_activation_limit(BF16, NAN), 16 * U16},
        {"a far twin in fp32", sc_twin_limit(FP32, 0), 1024 * U32},
        {"a far twin in bf16", sc_twin_limit(BF16, 0.01), 0.16},
        {"free runs in fp32", FP32->free_drift, 0.02},
        {"free runs in bf16", BF16->free_drift, 0.25},
        {"a sum in 16 bits", sc_fits_narrow_sum(0.015) && !sc_fits_narrow_sum(0.016), true},
        {"a noisy kernel", sc_fits_noisy_kernel(0.5) && !sc_fits_noisy_kernel(0.51), true}};
    expect(cases, SC_COUNT(cases));
}

/* A large matrix with noise of 1% and a limit of 4%, but for what is given. */
static sc_block_limits alone(sc_block_evidence seen) {
    seen.noise = 0.01;
    seen.limit = 0.04;
    if (!seen.values) seen.values = 1000000;
    return sc_block_limits_for(BF16, &seen);
}
#define ALONE(...) alone((sc_block_evidence){__VA_ARGS__})

static void blocks(void **state) {
    (void)state;
    const worked cases[] = {
        {"three siblings say nothing", ALONE(.siblings = 3).error, 0.04},
        {"four quiet ones", ALONE(.siblings = 4, .siblings_ratio = 0.5).error, 0.025},
        {"four that differ", ALONE(.siblings = 4, .siblings_ratio = 1).error, 0.03},
        {"wrong ones excuse nothing", ALONE(.siblings = 4, .siblings_ratio = 9).error, 0.04},
        {"a vector", ALONE(.siblings = 4, .is_vector = true).error, 0.04},
        {"a lucky twin", ALONE(.siblings = 4, .siblings_noise = 0.02).error, 0.05},
        {"a matrix's factor", ALONE(0).factor, hypot(2.3 * U16, 0.005)},
        {"a vector's", ALONE(.is_vector = true).factor, hypot(2.3 * U16, 0.01)},
        {"noise along the gradient", ALONE(.along_share = 0.3).factor, hypot(2.3 * U16, 0.012)},
        {"4 values", ALONE(.values = 4).factor, hypot(2.3 * U16, 0.02)},
        {"its twin's factor", ALONE(.twin_factor = 0.01).factor, hypot(2.3 * U16, 0.03)},
        {"its siblings'", ALONE(.siblings_factor = 0.01).factor, hypot(2.3 * U16, 0.06)},
        {"what a block hands over", sc_hand_over_limit(0.025, 0.001, 0.001), 0.025},
        {"where its twin moves it", sc_hand_over_limit(0.025, 0.01, 0.001), 0.03},
        {"or its siblings'", sc_hand_over_limit(0.025, 0.001, 0.01), 0.06}};
    expect(cases, SC_COUNT(cases));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(gradients), cmocka_unit_test(blocks),
                                       cmocka_unit_test(factors_and_losses), cmocka_unit_test(updates),
                                       cmocka_unit_test(activations_and_twins)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
