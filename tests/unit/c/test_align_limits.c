/* What happens just within and just past each limit of align/limits.h. */
#include "recorded.h"

#include <sys/mman.h>

#include "align/activations/relate.h"
#include "align/weights/align.h"
#include "align/weights/outline.h"
#include "align/weights/place.h"
#include "align/weights/steer.h"
#include "record/recorder_state.h"

static sc_arena memory;
static sc_arena *const arena = &memory;

#define TEST(name) static void name(void **state __attribute__((unused)))
#define assert_limit(within, past) (assert_true_of(within, #within), assert_true_of(!(past), "not " #past))

static void assert_true_of(bool holds, const char *what) {
    if (!holds) fail_msg("%s", what);
}

static float *values_of(const sc_tensor *tensor) { return tensor->data; }

static sc_tensor matrix(int64_t rows, int64_t columns) { return random_matrix(arena, SC_F32, rows, columns); }

static sc_tensor zeros(int64_t count) { return sc_tensor_new(arena, SC_F32, &(sc_shape){1, {count}}); }

static sc_tensor run_of(const sc_tensor *whole, int64_t first, int64_t count) {
    return (sc_tensor){values_of(whole) + first, SC_F32, {1, {count}}};
}

static sc_tensor scaled(const sc_tensor *tensor, double factor) {
    sc_tensor result = sc_tensor_new(arena, SC_F32, &tensor->shape);
    for (int64_t i = 0; i < sc_tensor_count(tensor); i++)
        values_of(&result)[i] = (float)(factor * sc_tensor_at(tensor, i));
    return result;
}

/* A unit vector at this angle to the first axis. */
static sc_tensor direction(int64_t count, double angle) {
    sc_tensor vector = zeros(count);
    values_of(&vector)[0] = (float)cos(angle);
    values_of(&vector)[1] = (float)sin(angle);
    return vector;
}

/* The weights are named by the prefix and a number. */
static sc_trace *trace_of(const char *prefix, int count, const sc_tensor *weights,
                          const sc_tensor *gradients) {
    sc_plan plan = {0};
    sc_recorder *recorder = open_recorder(arena, &plan);
    for (int id = 0; id < count; id++) {
        declare(arena, recorder, id, sc_format(arena, "%s%d", prefix, id), &weights[id]);
        give_gradient(arena, recorder, id, gradients ? &gradients[id] : &weights[id]);
    }
    assert_int_equal(sc_recorder_end_step(recorder, NULL), SC_OK);
    return close_recorder(arena, recorder, &plan);
}

static sc_map map_by(bool (*place)(sc_placer *, sc_piece *), const sc_trace *ref, const char *name,
                     sc_tensor values) {
    sc_placer placer = sc_placer_new(arena, sc_reference_build(arena, ref));
    placer.by_id = placer.in_order = sc_layout_new(arena, trace_of_weight(arena, name, &values)).ranks[0];
    place(&placer, placer.by_id.items[0]);
    return placer.by_id.items[0]->map;
}

static sc_map by_value(const sc_tensor *whole, sc_tensor piece) {
    return map_by(sc_place_by_value, trace_of_weight(arena, "w", whole), "w", piece);
}

static bool found_after_a_cast(double size, double relative, double absolute) {
    sc_tensor whole = sc_tensor_new(arena, SC_F16, &(sc_shape){1, {8}}), piece = zeros(8);
    for (int i = 0; i < 8; i++) {
        sc_store(whole.data, SC_F16, i, size * (8 + i));
        values_of(&piece)[i] = (float)(size * (8 + i) + (i ? size * (8 + i) * relative + absolute : 0));
    }
    return by_value(&whole, piece).count;
}

/* A piece of 160 new rows, but for one that is the whole's from `at` on. */
static bool finds_only_row(int64_t row, int64_t at) {
    sc_tensor whole = matrix(4, 16), piece = matrix(160, 8);
    memcpy(values_of(&piece) + 8 * row, values_of(&whole) + at, 8 * sizeof(float));
    return by_value(&whole, piece).count;
}

static bool samples_row(int64_t row) {
    sc_tensor whole = matrix(29, 16), piece = scaled(&whole, 1);
    values_of(&piece)[16 * row + 10] = 2;
    return by_value(&whole, piece).items[0].columns == 10;
}

TEST(placing_by_value) {
    assert_limit(sc_row_length(&(sc_shape){2, {10, 4}}) == 4, sc_row_length(&(sc_shape){2, {10, 3}}) == 3);
    assert_limit(found_after_a_cast(1, 0.9 * 0x1p-11, 0), found_after_a_cast(1, 1.1 * 0x1p-11, 0));
    assert_limit(found_after_a_cast(0x1p-22, 0, 0.9 * 0x1p-24),
                 found_after_a_cast(0x1p-22, 0, 1.1 * 0x1p-24));
    assert_limit(finds_only_row(1, 20), finds_only_row(2, 20));   /* inside the whole */
    assert_limit(finds_only_row(2, 16), finds_only_row(3, 16));   /* at its edge */
    assert_limit(finds_only_row(13, 16), finds_only_row(14, 16)); /* a sixteenth further on */
    assert_limit(samples_row(4), samples_row(5));
}

static bool placed_without_a_name(int64_t count) {
    sc_tensor whole = matrix(1, count);
    return map_by(sc_place_by_neighbours, trace_of_weight(arena, "w", &whole), "other", whole).count;
}

static bool finds_shard(int64_t index) {
    sc_tensor values = matrix(4096, 2), whole = run_of(&values, 0, 8192);
    return map_by(sc_place_by_neighbours, trace_of_weight(arena, "w", &whole), "w",
                  run_of(&whole, 2 * index, 2))
        .count;
}

static bool finds_bias_behind(int matrices) {
    sc_tensor ref[] = {matrix(8, 8), matrix(8, 8), matrix(8, 8), matrix(8, 8), matrix(8, 8)},
              test[] = {ref[0], zeros(8)};
    ref[1 + matrices] = zeros(16);
    const sc_reference *reference = sc_reference_build(arena, trace_of("w", 2 + matrices, ref, NULL));
    return sc_align(arena, reference, trace_of("other", 2, test, NULL), 0).ranks[0].items[1]->map.count;
}

TEST(placing_by_neighbours) {
    assert_limit(placed_without_a_name(8), placed_without_a_name(9));
    assert_limit(finds_shard(1023), finds_shard(1024));
    assert_limit(finds_bias_behind(2), finds_bias_behind(3));
}

/* Among equal weights, the test's has the first one's name. The misfits are those of its gradient, as
 * 1 - cosine, with the first one's and with the others'. */
static bool moves(int equals, int64_t count, double own_misfit, double other_misfit) {
    sc_tensor *weights = SC_NEW(arena, sc_tensor, equals), *gradients = SC_NEW(arena, sc_tensor, equals),
              own = direction(count, 0);
    for (int i = 0; i < equals; i++) {
        weights[i] = zeros(count);
        gradients[i] = direction(count, acos(1 - (i ? other_misfit : own_misfit)));
    }
    const sc_reference *reference = sc_reference_build(arena, trace_of("w", equals, weights, gradients));
    return sc_align(arena, reference, trace_of("w", 1, weights, &own), 0)
        .ranks[0]
        .items[0]
        ->map.items[0]
        .whole;
}

static bool gradient_finds_shard(int64_t index) {
    sc_tensor values = matrix(600, 16), whole = zeros(9600), piece = zeros(16),
              gradient = run_of(&values, 0, 9600), own = run_of(&values, 16 * index, 16);
    const sc_reference *reference = sc_reference_build(arena, trace_of("w", 1, &whole, &gradient));
    return sc_align(arena, reference, trace_of("w", 1, &piece, &own), 0).ranks[0].items[0]->map.items[0].at ==
           16 * index;
}

static bool are_copies(double error) {
    sc_tensor weight = matrix(4, 4), other = scaled(&weight, 1 + error);
    sc_trace both = *trace_of("w", 1, &weight, &weight);
    sc_record ranks[] = {both.ranks[0], trace_of("w", 1, &weight, &other)->ranks[0]};
    ranks[1].rank = 1;
    both.ranks = ranks;
    both.world = 2;
    return sc_reference_build(arena, &both)->wholes.count == 1;
}

TEST(placing_by_gradient) {
    assert_limit(moves(2, 64, 1, 0.04), moves(2, 64, 1, 0.06));
    assert_limit(moves(2, 64, 0.1, 0.02), moves(2, 64, 0.1, 0.03));
    assert_limit(moves(2, 64, 0.0012, 0), moves(2, 64, 0.0008, 0));
    assert_limit(moves(2, 8, 1, 0.017), moves(2, 8, 1, 0.021)); /* so few values could agree by chance */
    assert_limit(moves(1024, 64, 1, 0), moves(1025, 64, 1, 0));
    assert_limit(gradient_finds_shard(255), gradient_finds_shard(256));
    assert_limit(are_copies(0.12), are_copies(0.13));
}

static const int64_t *match(sc_tensor ref, sc_tensor test, double tolerance) {
    sc_rows theirs = sc_rows_of(arena, &ref, 1, 1), ours = sc_rows_of(arena, &test, 1, 1);
    sc_block all = sc_block_run(0, 0, 0, ours.width);
    return sc_rows_match(arena, &(sc_row_index){&theirs, arena}, &ours, &(sc_map){&all, 1, 1}, tolerance,
                         false);
}

static bool row_found(double tolerance, double angle) {
    return match(direction(8, 0), direction(8, angle), tolerance);
}

static bool found_after_new_rows(int64_t count) {
    sc_tensor test = matrix(count + 600, 16);
    return match((sc_tensor){values_of(&test) + 16 * count, SC_F32, {2, {600, 16}}}, test, 0);
}

/* A few tokens, each many times over, in another order. */
static bool finds_all_tokens(int64_t count) {
    sc_tensor words = matrix(50, 8), ref = matrix(count, 8), test = matrix(count, 8);
    for (int64_t row = 0; row < count; row++) {
        memcpy(values_of(&ref) + 8 * row, values_of(&words) + 8 * (row % 50), 8 * sizeof(float));
        memcpy(values_of(&test) + 8 * row, values_of(&words) + 8 * (row * 7 % 50), 8 * sizeof(float));
    }
    const int64_t *map = match(ref, test, 0);
    return map && map[count - 1] % 50 == (count - 1) * 7 % 50;
}

/* The test's rows are a little off, and its last one is the reference's first, close to the expected one. */
static bool still_confirms(int64_t count) {
    sc_tensor ref = matrix(count, 8);
    float *first = values_of(&ref), *last = first + 8 * (count - 1);
    for (int j = 0; j < 8; j++) last[j] = first[j] * (j % 2 ? 1.01F : 1);
    sc_tensor test = scaled(&ref, 1);
    memcpy(values_of(&test) + 8 * (count - 1), first, 8 * sizeof(float));
    for (int64_t row = 0; row < count; row++) values_of(&test)[8 * row] += 1e-4F;
    return match(ref, test, 0.01)[count - 1] == 0;
}

/* Each row of the test is so far from its own in the reference, where they stand in another order. */
static bool finds_last_at(double distance) {
    enum { COUNT = 20000 };
    sc_tensor ref = zeros(8 * (int64_t)COUNT), test = zeros(8 * (int64_t)COUNT);
    ref.shape = test.shape = (sc_shape){2, {COUNT, 8}};
    for (int64_t row = 0; row < COUNT; row++) {
        values_of(&ref)[8 * row + row % 7] = values_of(&test)[8 * row + row * 3 % 7] = 1;
        values_of(&test)[8 * row + 7] = (float)distance;
    }
    const int64_t *map = match(ref, test, 0.01);
    return map && map[COUNT - 2] % 7 == (COUNT - 2) * 3 % 7 && map[COUNT - 1] % 7 == (COUNT - 1) * 3 % 7;
}

TEST(matching_rows) {
    assert_limit(row_found(0.01, 0.039), row_found(0.01, 0.041));
    assert_limit(row_found(0, 0.0009), row_found(0, 0.0011));
    assert_limit(row_found(1, 0.24), row_found(1, 0.26));
    assert_limit(found_after_new_rows(256), found_after_new_rows(257));
    assert_limit(still_confirms(5700), still_confirms(5900));
    assert_true(finds_all_tokens(20000));
    assert_limit(finds_last_at(0.009), finds_last_at(0.011));
}

#define TOLERANCE 1e-4

/* A relater releases the pages that it has read, and private ones would be lost. */
static const sc_tensor *shared(sc_tensor tensor) {
    void *copy =
        mmap(NULL, sc_tensor_bytes(&tensor), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(copy != MAP_FAILED);
    tensor.data = memcpy(copy, tensor.data, sc_tensor_bytes(&tensor));
    return SC_COPY(arena, &tensor, 1);
}

/* Of one tensor on each rank. */
static sc_relation relate(sc_moment moment, sc_tensor ref, int ranks, const sc_tensor *test) {
    const sc_record record = {.modules = {&(sc_module){0}, 1}, .steps = {&(sc_step){.loss_factor = 1}, 1}};
    const sc_layout layout = {
        &(sc_trace){.world = ranks, .steps = 1, .ranks = (sc_record[]){record, record}}};
    const sc_entry theirs = {shared(ref), .moment = moment, .step = 1};
    sc_entry ours[2];
    for (int rank = 0; rank < ranks; rank++)
        ours[rank] = (sc_entry){shared(test[rank]), rank, .moment = moment, .rank = rank, .step = 1};
    sc_counterpart counterpart = {{(const sc_entry *[]){ours, ours + 1}, ranks}, {(int[]){0, 0}, ranks}};
    const sc_site site = {.backward = moment == SC_AT_BACKWARD,
                          .whole = -1,
                          .ref = {(const sc_entry *[]){&theirs}, 1},
                          .test = {&counterpart, 1}};
    return sc_relate(
        &(sc_relater){arena, arena, &(sc_reference){.layout = layout}, &layout, 1, (uint64_t[]){0, 0}}, &site,
        TOLERANCE);
}

/* Rows of one size. */
static sc_tensor signs(int64_t rows, int64_t columns) {
    sc_tensor tensor = matrix(rows, columns);
    for (int64_t i = 0; i < rows * columns; i++) values_of(&tensor)[i] = copysignf(1, values_of(&tensor)[i]);
    return tensor;
}

static bool factor_taken_out(double tolerances) {
    sc_tensor ref = signs(8, 16), test = scaled(&ref, 1 + tolerances * TOLERANCE);
    return relate(SC_AT_BACKWARD, ref, 1, &test).error < 0.05 * TOLERANCE;
}

static sc_overlay with_one_row_off(double tolerances) {
    sc_tensor ref = signs(400, 16), test = scaled(&ref, 1);
    for (int j = 0; j < 16; j++) values_of(&test)[j] *= (float)(1 + tolerances * TOLERANCE);
    return relate(SC_AT_FORWARD, ref, 1, &test).overlays.items[0];
}

/* The chunk that a slice is taken for, if it is off by these errors from the first and from number `index`.
 */
static int64_t chunk_chosen(double first_error, int64_t index, double error) {
    sc_tensor ref = signs(16, 1024), test = signs(16, 8);
    for (int64_t i = 0; i < 128; i++) {
        values_of(&ref)[i / 8 * 1024 + i % 8] = (float)(values_of(&test)[i] / (1 + first_error));
        values_of(&ref)[i / 8 * 1024 + 8 * index + i % 8] = (float)(values_of(&test)[i] / (1 + error));
    }
    return relate(SC_AT_FORWARD, ref, 1, &test).overlays.items[0].columns.items[0].at / 8;
}

static bool is_summed(double second_term) {
    sc_tensor ref = signs(8, 16), terms[] = {scaled(&ref, 0.5), scaled(&ref, second_term)};
    return relate(SC_AT_FORWARD, ref, 2, terms).summed;
}

static bool is_only_offset(int64_t rows, double noise) {
    sc_tensor ref = signs(rows, 16), terms[] = {scaled(&ref, 0.5), scaled(&ref, 0.5)};
    for (int64_t i = 0; i < 16 * rows; i++)
        values_of(&terms[1])[i] += (float)(0.25 * (1 + (i / 16 % 2 ? noise : -noise)));
    return relate(SC_AT_FORWARD, ref, 2, terms).offset;
}

static void event(sc_recorder *recorder, const char *fields) {
    assert_int_equal(sc_recorder_event(recorder, fields, NULL), SC_OK);
}

/* A pass through so many modules, which all draw random numbers. The first holds a weight. */
static sc_recorder *begin_pass(sc_plan *plan, int modules, const sc_tensor *weight) {
    sc_recorder *recorder = open_recorder(arena, plan);
    declare(arena, recorder, 0, "w", weight);
    event(recorder, "{\"event\": \"pass\", \"pass\": 0, \"training\": true, \"compute\": \"fp32\"}");
    for (int id = 0; id < modules; id++) {
        event(recorder,
              sc_format(arena, "{\"event\": \"module\", \"id\": %d, \"name\": \"m%d\", \"parameters\": [%s]}",
                        id, id, id ? "" : "0"));
        event(recorder, sc_format(arena, "{\"event\": \"random\", \"pass\": 0, \"module\": %d}", id));
    }
    assert_int_equal(sc_recorder_place(recorder, true, NULL), SC_OK);
    return recorder;
}

static void put_output(sc_recorder *recorder, int module, sc_tensor output) {
    const char *fields = sc_format(
        arena, "{\"phase\": \"forward\", \"role\": \"out\", \"pass\": 0, \"module\": %d, \"call\": %d}",
        module, module);
    assert_int_equal(sc_recorder_tensor(recorder, fields, &output, NULL), SC_OK);
}

static const sc_trace *end_pass(sc_recorder *recorder, const sc_plan *plan) {
    assert_int_equal(sc_recorder_end_step(recorder, NULL), SC_OK);
    return close_recorder(arena, recorder, plan);
}

static bool losses_follow(int64_t classes) {
    sc_plan plan = {0};
    sc_tensor weight = matrix(classes, 4);
    sc_recorder *recorder = begin_pass(&plan, 2, &weight);
    put_output(recorder, 0, matrix(4, classes));
    put_output(recorder, 1, zeros(4));
    const sc_reference *reference = sc_reference_build(arena, end_pass(recorder, &plan));
    return sc_sites_of(arena, reference, NULL, &reference->layout, 1).items[1].is_loss;
}

TEST(relating_activations) {
    assert_limit(factor_taken_out(0.15), factor_taken_out(0.1));
    assert_limit(with_one_row_off(1.9).wrong_rows == 0, with_one_row_off(2.1).wrong_rows == 0);
    assert_limit(with_one_row_off(15).right, with_one_row_off(17).right);
    assert_limit(chunk_chosen(0.1, 63, 0) == 63, chunk_chosen(0.1, 64, 0) == 64);
    assert_limit(chunk_chosen(0.1, 1, 0.089) == 1, chunk_chosen(0.1, 1, 0.091) == 1);
    assert_limit(is_summed(0.84), is_summed(0.86));
    assert_limit(is_only_offset(4, 0), is_only_offset(3, 0));
    assert_limit(is_only_offset(8, 0.009), is_only_offset(8, 0.011));
    assert_limit(losses_follow(8), losses_follow(7));
}

static double largest_change(const sc_tensor *tensor, double from) {
    double largest = 0;
    for (int64_t i = 0; i < sc_tensor_count(tensor); i++)
        largest = fmax(largest, fabs(sc_tensor_at(tensor, i) - from));
    return largest;
}

TEST(steering_is_that_of_stored_references) {
    sc_tensor gradient = zeros(256), bias = zeros(256), norm = zeros(256);
    sc_block all = sc_block_run(0, 0, 0, 256);
    const sc_treatment treatment = sc_treatment_of("w", &bias.shape, true, true, 1);
    const sc_steering steering = {{&all, 1, 1}, &treatment};
    for (int i = 0; i < 256; i++) values_of(&norm)[i] = 1;
    sc_stand_in(&steering, 1, 0, &gradient);
    assert_true(sc_stir(&steering, 0, &bias) && sc_stir(&steering, 0, &norm));
    assert_true(largest_change(&gradient, 0) == 15.0 / 16 / 128);
    assert_true(largest_change(&bias, 0) == 15.0 / 16 / 16);
    assert_true(largest_change(&norm, 1) == 15.0 / 16 / 8);

    sc_trace *stored = NULL;
    assert_int_equal(sc_trace_open(arena, "tests/golden/format2/ref", &stored, NULL), SC_OK);
    const sc_reference *reference = sc_reference_build(arena, stored);
    const sc_piece *piece = reference->layout.ranks[0].items[0];
    assert_true(piece->parameter->key ==
                sc_steering_key(&(sc_steering){piece->map, sc_treatments_of(arena, reference)},
                                sc_tensor_count(sc_piece_start(piece))));

    sc_recorder *recorder = open_recorder(arena, &(sc_plan){.steer = true, .steps = 2});
    assert_true(sc_recorder_loss_factor(recorder, SC_BF16, false) == 1.0 / 65536);
    assert_true(sc_recorder_loss_factor(recorder, SC_F16, true) == 1.0 / 64);
    assert_true(sc_recorder_loss_factor(recorder, SC_F16, false) == 1.0 / 4);
    sc_recorder_free(recorder);
}

static bool is_sketched(int64_t columns) {
    sc_tensor weight = matrix(64, columns);
    return sc_could_be_sketched(&weight, &weight.shape);
}

static bool is_outlined(int64_t columns, int64_t values_to_a_sign) {
    sc_tensor weight = matrix(64, columns), outline;
    for (int64_t i = 0; i < 64 * columns; i++) values_of(&weight)[i] = i / values_to_a_sign % 2 ? 1 : -1;
    return sc_outline_make(arena, &(sc_parameter){.start = {&weight, .first = -1}, .whole = weight.shape},
                           &outline);
}

TEST(recording_sketches) {
    assert_limit(is_sketched(64), is_sketched(63));
    assert_limit(is_outlined(32, 2), is_outlined(31, 2));
    assert_limit(is_outlined(64, 2), is_outlined(64, 4));

    sc_tensor weight = matrix(64, 64);
    sc_plan first = {.steer = true, .trace = "sketch"};
    const sc_trace *ref = end_pass(begin_pass(&first, 8, &weight), &first);
    assert_true(ref->outlined);
    assert_limit(map_by(sc_place_by_value, ref, "w", run_of(&weight, 0, 64)).count,
                 map_by(sc_place_by_value, ref, "w", run_of(&weight, 0, 63)).count);

    sc_plan second = {.steer = true, .reference = ref->folder};
    sc_recorder *recorder = begin_pass(&second, 8, &weight);
    assert_limit(!sc_recorder_sketches(recorder, 5), !sc_recorder_sketches(recorder, 6));
    put_output(recorder, 0, matrix(200, 100));
    const sc_entry *head = sc_trace_step(end_pass(recorder, &second), 0, 1)->entries.items;
    assert_true(head->moment == SC_AT_HEAD && sc_tensor_count(head->tensor) == 8192);
}

/* No small input reaches these, so only their values are held. Run bench/verdicts after changing one. */
TEST(budgets_are_those_that_were_benchmarked) {
    const int64_t budgets[][2] = {
        {SC_LONG_LINE, 256},         {SC_MOST_CANDIDATES, 64},     {SC_MOST_SIGN_SEARCHES, 16},
        {SC_SEARCH_BUDGET, 1 << 27}, {SC_NEIGHBOURS_ASKED, 8},     {SC_LOOK_AHEAD, 4},
        {SC_REMEMBERED_MAPS, 4},     {SC_LARGEST_QUEUED, 1 << 20}, {SC_SMALLEST_RELEASED, 1 << 16}};
    for (size_t i = 0; i < SC_COUNT(budgets); i++) assert_int_equal(budgets[i][0], budgets[i][1]);
}

static int free_memory(void **state) {
    (void)state;
    sc_arena_free(arena);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(placing_by_value),     cmocka_unit_test(placing_by_neighbours),
        cmocka_unit_test(placing_by_gradient),  cmocka_unit_test(matching_rows),
        cmocka_unit_test(relating_activations), cmocka_unit_test(steering_is_that_of_stored_references),
        cmocka_unit_test(recording_sketches),   cmocka_unit_test(budgets_are_those_that_were_benchmarked)};
    return cmocka_run_group_tests(tests, NULL, free_memory);
}
