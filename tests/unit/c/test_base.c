#include "kernel_test.h"

#include <stdatomic.h>

#include "align/weights/map.h"
#include "base/text.h"
#include "base/threads.h"
#include "trace/trace.h"

static void arena_memory_is_zeroed_aligned_and_disjoint(void **state) {
    (void)state;
    sc_arena arena = {0};
    for (int i = 0; i < 2000; i++) {
        size_t size = (size_t)random_below(i % 50 ? 600 : 100000);
        char *memory = sc_alloc(&arena, size, 1);
        assert_int_equal((uintptr_t)memory % (size >= 256 ? 64 : 16), 0);
        assert_null(memchr(memory, 1, size));
        assert_true(size == 0 || (memory[0] == 0 && memory[size - 1] == 0));
        memset(memory, 1, size);
    }
    SC_VEC(int) numbers = {0};
    for (int i = 0; i < 10000; i++) SC_PUSH(&arena, &numbers, i);
    for (int i = 0; i < 10000; i++) assert_int_equal(numbers.items[i], i);
    sc_arena_free(&arena);
}

static void double_it(void *number) { *(int *)number *= 2; }
static void add_one(void *number) { *(int *)number += 1; }

static sc_status allocate_too_much(void *arena, sc_error *err) {
    (void)err;
    sc_alloc(arena, SIZE_MAX / 2, 8);
    return SC_OK;
}

static void out_of_memory_is_an_error_and_cleanups_run_latest_first(void **state) {
    (void)state;
    sc_arena arena = {0};
    sc_error err;
    int number = 1;
    sc_arena_defer(&arena, double_it, &number);
    sc_arena_defer(&arena, add_one, &number);
    assert_int_equal(sc_guard(allocate_too_much, &arena, &err), SC_ERR_MEMORY);
    sc_arena_free(&arena);
    assert_int_equal(number, 4);
}

static void hashes_are_fixed_and_see_every_bit(void **state) {
    (void)state;
    assert_true(sc_mix(0x9e3779b97f4a7c15U) ==
                0xe220a8397b1dcdafU); /* SplitMix64's first output from seed 0 */
    assert_int_equal(sc_hash_string("shardcheck"), 0x5035e065e5ad7641U); /* traces store it */
    unsigned char bytes[150] = {0};
    uint64_t plain = sc_hash_bytes(bytes, sizeof bytes);
    assert_true(plain != sc_hash_bytes(bytes, sizeof bytes - 1) &&
                sc_hash_string(NULL) == sc_hash_string(""));
    for (size_t bit = 0; bit < 8 * sizeof bytes; bit++) {
        bytes[bit / 8] = (unsigned char)(1 << bit % 8);
        assert_true(sc_hash_bytes(bytes, sizeof bytes) != plain);
        bytes[bit / 8] = 0;
    }
}

static void a_tensor_is_copied_whole_while_it_is_hashed_by_chunks(void **state) {
    (void)state;
    enum { MEGABYTE = 1 << 20, CHUNK = 4 * MEGABYTE };
    const size_t sizes[] = {1,     2UL * MEGABYTE,      2UL * MEGABYTE + 1,
                            CHUNK, 11UL * MEGABYTE + 5, 65UL * CHUNK + 3};
    for (size_t i = 0; i < SC_COUNT(sizes); i++) {
        SC_SCRATCH(scratch);
        sc_tensor tensor = sc_tensor_new(scratch, SC_U8, &(sc_shape){1, {(int64_t)sizes[i]}});
        unsigned char *bytes = tensor.data, *copy = sc_alloc(scratch, sizes[i] + 1, 1);
        for (size_t at = 0; at < sizes[i]; at++) bytes[at] = (unsigned char)(1 + at % 251);
        uint64_t expected = sc_hash_string("U8");
        for (size_t at = 0; at < sizes[i]; at += CHUNK)
            expected =
                sc_hash_pair(expected, sc_hash_bytes(bytes + at, SC_MIN(sizes[i] - at, (size_t)CHUNK)));
        assert_int_equal(sc_trace_hash(&tensor, false), expected);
        assert_int_equal(sc_trace_hash_and_copy(&tensor, copy), expected);
        assert_true(!memcmp(copy, bytes, sizes[i]) && !copy[sizes[i]]);
    }
}

static void table_keeps_the_last_value_of_each_key(void **state) {
    (void)state;
    static char values[3000];
    sc_arena arena = {0};
    sc_table table = {0};
    assert_null(sc_table_get(&table, 0));
    for (uint64_t i = 0; i < 3000; i++) sc_table_put(&arena, &table, i % 1000 << 32, &values[i]);
    for (uint64_t i = 0; i < 1000; i++) assert_ptr_equal(sc_table_get(&table, i << 32), &values[2000 + i]);
    assert_true(table.count == 1000 && !sc_table_get(&table, 1));
    sc_arena_free(&arena);
}

static void text_is_made_safe_for_terminals_and_shells(void **state) {
    (void)state;
    sc_arena arena = {0};
    assert_string_equal(sc_printable(&arena, "a\033[2J\tb\n\xc2\x9b\xc3\xa9\xff", false),
                        "a?[2J b??\xc3\xa9?");
    assert_string_equal(sc_printable(&arena, "a\nb\r", true), "a\nb?");
    static const char *const invalid[] = {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"};
    for (size_t i = 0; i < SC_COUNT(invalid); i++)
        assert_int_equal(sc_utf8_length(invalid[i], strlen(invalid[i])), 0);
    assert_string_equal(sc_shell_quote(&arena, "--lr=1e-3"), "--lr=1e-3");
    assert_string_equal(sc_shell_quote(&arena, ""), "''");
    assert_string_equal(sc_shell_quote(&arena, "it's $HOME"), "'it'\\''s $HOME'");
    assert_string_equal(sc_format_bytes(&arena, 1.5e9), "1.5 GB");
    sc_text text = {.arena = &arena};
    for (int i = 0; i < 1000; i++) sc_text_printf(&text, "%03d", i);
    assert_true(text.size == 3000 && sc_starts_with(text.data, "000001") &&
                sc_ends_with(text.data, "998999"));
    sc_arena_free(&arena);
}

static void numbers_are_scanned_within_their_bounds(void **state) {
    (void)state;
    static const struct {
        const char *text;
        size_t length;
        double value;
    } cases[] = {{"1.5E+01 |", 7, 15}, {"-.5", 3, -0.5},        {"2e", 1, 2}, {"2e+x", 1, 2},
                 {"0x10", 1, 0},       {"-INF,", 4, -INFINITY}, {".", 0, 0},  {"-", 0, 0}};
    double value = 0;
    for (size_t i = 0; i < SC_COUNT(cases); i++) {
        value = 0;
        if (sc_scan_double(cases[i].text, strlen(cases[i].text), &value) != cases[i].length ||
            value != cases[i].value)
            fail_msg("%s", cases[i].text);
    }
    assert_true(sc_scan_double("1234", 2, &value) == 2 && value == 12 && !sc_parse_double("1.5x", &value));
    int64_t whole = 0;
    assert_false(sc_parse_integer("", &whole) || sc_parse_integer("1.0", &whole) ||
                 sc_parse_integer("99999999999999999999", &whole));
}

static void typos_get_a_suggestion_and_strangers_none(void **state) {
    (void)state;
    static const char *const flags[] = {"--steps", "--timeout", "--json"};
    assert_string_equal(sc_suggest("--timout", flags, SC_COUNT(flags)), "--timeout");
    assert_null(sc_suggest("--hidden-size", flags, SC_COUNT(flags)));
}

static sc_status visit(void *visits, size_t index, sc_error *err) {
    if (index == 500) return sc_fail(err, SC_ERR_USAGE, NULL, "task %zu", index);
    ((atomic_int *)visits)[index]++;
    return SC_OK;
}

static void tasks_run_once_each_and_a_failure_comes_back(void **state) {
    (void)state;
    static atomic_int visits[600];
    sc_error err;
    assert_int_equal(sc_parallel_for(500, 4, visit, visits, &err), SC_OK);
    for (size_t i = 0; i < SC_COUNT(visits); i++) assert_int_equal(visits[i], i < 500);
    assert_int_equal(sc_parallel_for(600, 4, visit, visits, &err), SC_ERR_USAGE);
    assert_string_equal(err.message, "task 500");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arena_memory_is_zeroed_aligned_and_disjoint),
        cmocka_unit_test(out_of_memory_is_an_error_and_cleanups_run_latest_first),
        cmocka_unit_test(hashes_are_fixed_and_see_every_bit),
        cmocka_unit_test(a_tensor_is_copied_whole_while_it_is_hashed_by_chunks),
        cmocka_unit_test(table_keeps_the_last_value_of_each_key),
        cmocka_unit_test(text_is_made_safe_for_terminals_and_shells),
        cmocka_unit_test(numbers_are_scanned_within_their_bounds),
        cmocka_unit_test(typos_get_a_suggestion_and_strangers_none),
        cmocka_unit_test(tasks_run_once_each_and_a_failure_comes_back)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
