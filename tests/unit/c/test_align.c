#include "recorded.h"

#include "align/weights/align.h"
#include "align/weights/steer.h"

enum { ROWS = 48, COLUMNS = 24, COUNT = ROWS * COLUMNS };

/* A layout, as the place in the whole of each of a piece's elements. */
typedef struct {
    const char *name;
    int64_t rows, columns;
    int64_t (*place)(int64_t row, int64_t column);
} cut;

static int64_t later_rows(int64_t i, int64_t j) { return (17 + i) * COLUMNS + j; }
static int64_t later_columns(int64_t i, int64_t j) { return i * COLUMNS + 15 + j; }
static int64_t middle(int64_t i, int64_t j) { return (24 + i) * COLUMNS + 12 + j; }
static int64_t transposed(int64_t i, int64_t j) { return (24 + j) * COLUMNS + i; }
static int64_t half_of_each_third(int64_t i, int64_t j) { return (i / 8 * 16 + 8 + i % 8) * COLUMNS + j; }
static int64_t half_of_each_third_across(int64_t i, int64_t j) { return i * COLUMNS + j / 4 * 8 + 4 + j % 4; }
static int64_t interleaved(int64_t i, int64_t j) { return (i % 2 * 24 + i / 2) * COLUMNS + j; }
static int64_t flat(int64_t i, int64_t j) { return 301 + i + j; }

static const cut cuts[] = {{"uneven rows", 31, COLUMNS, later_rows},
                           {"uneven columns", ROWS, 9, later_columns},
                           {"both axes", 24, 12, middle},
                           {"transposed", COLUMNS, 24, transposed},
                           {"fused rows", 24, COLUMNS, half_of_each_third},
                           {"fused columns", ROWS, 12, half_of_each_third_across},
                           {"interleaved", ROWS, COLUMNS, interleaved},
                           {"flat", 1, 600, flat}};

static void check_cut(const cut *c, sc_dtype dtype) {
    sc_arena arena = {0};
    sc_tensor whole = sc_tensor_new(&arena, dtype, &(sc_shape){2, {ROWS, COLUMNS}}),
              piece = sc_tensor_new(&arena, dtype, &(sc_shape){2, {c->rows, c->columns}});
    for (int64_t i = 0; i < COUNT; i++)
        sc_store(whole.data, dtype, i, (double)(random_below(1 << 20) - (1 << 19)) * 0x1p-23);
    for (int64_t i = 0; i < c->rows * c->columns; i++)
        sc_store(piece.data, dtype, i, sc_tensor_at(&whole, c->place(i / c->columns, i % c->columns)));
    const sc_reference *reference = sc_reference_build(&arena, trace_of_weight(&arena, "whole", &whole));
    sc_layout layout = sc_align(&arena, reference, trace_of_weight(&arena, "piece", &piece), 0);
    const sc_map *map = &layout.ranks[0].items[0]->map;

    sc_treatment keyed = sc_treatment_of("w", &whole.shape, false, false, SC_TRACE_FORMAT);
    sc_block all = sc_block_run(0, 0, 0, COUNT);
    sc_stand_in(&(sc_steering){{&all, 1, 1}, &keyed}, 2, 0, &whole);
    int64_t first = random_below(c->rows * c->columns),
            count = random_below(c->rows * c->columns - first) + 1;
    sc_tensor run = sc_tensor_new(&arena, SC_F32, &(sc_shape){1, {count}});
    sc_stand_in(&(sc_steering){*map, &keyed}, 2, first, &run);
    for (int64_t i = 0; i < c->rows * c->columns; i++) {
        int64_t at = c->place(i / c->columns, i % c->columns);
        if (sc_map_find(map, i).whole != 0 || sc_map_find(map, i).at != at)
            fail_msg("%s, %s: element %lld is misplaced", c->name, sc_dtypes[dtype].label, (long long)i);
        if (i >= first && i < first + count && sc_tensor_at(&run, i - first) != sc_tensor_at(&whole, at))
            fail_msg("%s: element %lld gets another stand-in", c->name, (long long)i);
    }
    sc_arena_free(&arena);
}

static void pieces_are_found_by_value_and_any_run_of_them_is_steered_like_the_whole(void **state) {
    (void)state;
    for (int round = 0; round < 10; round++)
        for (size_t i = 0; i < SC_COUNT(cuts); i++) check_cut(&cuts[i], round % 2 ? SC_BF16 : SC_F32);
}

static void a_role_is_a_name_without_its_numbers(void **state) {
    (void)state;
    assert_true(sc_name_role("layers.0.experts.12.up") == sc_name_role("layers.31.experts.0.up"));
    assert_true(sc_name_role("layers.0.fc1") != sc_name_role("layers.0.fc2"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_are_found_by_value_and_any_run_of_them_is_steered_like_the_whole),
        cmocka_unit_test(a_role_is_a_name_without_its_numbers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
