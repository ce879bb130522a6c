#include "kernel_test.h"

#include "base/json.h"

/* Parses from a copy with nothing after it, so that a sanitizer sees any read past the end. */
static const sc_json *parse(sc_arena *arena, const char *text, size_t size, sc_error *err) {
    char *copy = memcpy(malloc(SC_MAX(size, 1)), text, size);
    sc_json *value = NULL;
    sc_status status = sc_json_parse(arena, copy, size, &value, NULL, err);
    free(copy);
    return status == SC_OK ? value : NULL;
}

static const char *rewritten(sc_arena *arena, const char *text, size_t size) {
    const sc_json *value = parse(arena, text, size, NULL);
    sc_text out = {.arena = arena};
    if (value) sc_json_put_value(&out, NULL, value);
    return value ? out.data : NULL;
}

static const char *const samples[][2] = {
    {" {\"a\" : [1, -2.5e3, true, null], \"b\": {}}\n", "{\"a\": [1, -2500, true, null], \"b\": {}}"},
    {"{'loss': nan, 'ok': False, 'lr': None}", "{\"loss\": \"nan\", \"ok\": false, \"lr\": null}"},
    {"[NaN, -Infinity, 1e999, [[]], 0.1]", "[\"nan\", \"-inf\", \"inf\", [[]], 0.1]"},
    {"\"\\u00e9\\ud83d\\ude00\\t\\\"\\\\\\/\"", "\"\xc3\xa9\xf0\x9f\x98\x80\\u0009\\\"\\\\/\""},
    {"[\"\\ud800\", \"\\u0000\", \"\xff\"]", "[\"\xef\xbf\xbd\", \"\xef\xbf\xbd\", \"\\ufffd\"]"}};

static void samples_are_read_and_written(void **state) {
    (void)state;
    sc_arena arena = {0};
    for (size_t i = 0; i < SC_COUNT(samples); i++)
        assert_string_equal(rewritten(&arena, samples[i][0], strlen(samples[i][0])), samples[i][1]);
    sc_arena_free(&arena);
}

static void errors_have_their_place(void **state) {
    (void)state;
    static const struct {
        const char *text;
        long line, column;
    } cases[] = {{"", 1, 1},     {"[1,\n 2,]", 2, 4}, {"{\"a\" 1}", 1, 6}, {"[1 2]", 1, 4},
                 {"{} x", 1, 4}, {"\"abc", 1, 2},     {"\"\\u12\"", 1, 4}, {"{1: 2}", 1, 2}};
    sc_arena arena = {0};
    sc_error err;
    for (size_t i = 0; i < SC_COUNT(cases); i++)
        if (parse(&arena, cases[i].text, strlen(cases[i].text), &err) || err.line != cases[i].line ||
            err.column != cases[i].column)
            fail_msg("%s", cases[i].text);
    assert_null(parse(&arena, memset(sc_alloc(&arena, 100000, 1), '[', 100000), 100000, &err));
    assert_non_null(strstr(err.message, "nested deeper"));
    sc_arena_free(&arena);
}

static void accessors_fall_back(void **state) {
    (void)state;
    sc_arena arena = {0};
    const char text[] = "{\"n\": 3, \"x\": 1.5, \"big\": 1e30, \"s\": \"t\", \"yes\": true} tail";
    sc_json *value = NULL;
    size_t used = 0;
    assert_int_equal(sc_json_parse(&arena, text, strlen(text), &value, &used, NULL), SC_OK);
    assert_string_equal(text + used, " tail");
    assert_true(sc_json_integer(sc_json_get(value, "n"), -1) == 3 &&
                sc_json_integer(sc_json_get(value, "x"), -1) == -1);
    assert_true(sc_json_integer(sc_json_get(value, "big"), -1) == -1 &&
                sc_json_number(sc_json_get(value, "s"), 7) == 7);
    assert_true(sc_json_true(sc_json_get(value, "yes")) && !sc_json_true(sc_json_get(value, "n")));
    assert_string_equal(sc_json_string(sc_json_get(sc_json_get(value, "absent"), "deeper"), "fallback"),
                        "fallback");
    sc_arena_free(&arena);
}

static void numbers_read_back_exactly(void **state) {
    (void)state;
    sc_arena arena = {0};
    for (int i = 0; i < 5000; i++) {
        double number = ldexp(random_signed(), (int)random_below(2090) - 1070);
        sc_text out = {.arena = &arena};
        sc_json_put_number(&out, NULL, number);
        if (sc_json_number(parse(&arena, out.data, out.size, NULL), NAN) != number) fail_msg("%a", number);
    }
    sc_arena_free(&arena);
}

static void mutated_text_is_refused_or_written_back_stably(void **state) {
    (void)state;
    static const char syntax[] = "{}[]\",:\\u'0d8e-.n \0\xf0";
    int accepted = 0;
    for (int round = 0; round < 40000; round++) {
        sc_arena arena = {0};
        char *text = sc_strdup(&arena, samples[random_below(SC_COUNT(samples))][round & 1]);
        int64_t size = (int64_t)strlen(text);
        for (int64_t edits = 1 + random_below(3); edits > 0; edits--)
            text[random_below(size)] =
                (char)(round % 3 ? syntax[random_below(sizeof syntax)] : random_below(256));
        const char *once = rewritten(&arena, text, (size_t)(round % 5 ? size : random_below(size)));
        if (once) {
            const char *twice = rewritten(&arena, once, strlen(once));
            assert_non_null(twice);
            assert_string_equal(rewritten(&arena, twice, strlen(twice)), twice);
            accepted++;
        }
        sc_arena_free(&arena);
    }
    assert_in_range(accepted, 1000, 39000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_are_read_and_written), cmocka_unit_test(errors_have_their_place),
        cmocka_unit_test(accessors_fall_back), cmocka_unit_test(numbers_read_back_exactly),
        cmocka_unit_test(mutated_text_is_refused_or_written_back_stably)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
