/* The checks of src/judge/checks, on tiny runs that the real recorder writes. A test says how the reference
 * and the test depart from a plain run, and what the check then finds. docs/traces.md lists the events. */
#include "recorded.h"

#include "check/compare.h"

enum { STEPS = 2, WIDTH = 16 };

/* One rank trains one module, `layer`, with one weight. A member that is left out is as in a plain run. The
 * texts are keys that are added to an event, such as "'settings': {'eps': 1e-5}". */
typedef struct {
    const char *module, *pass, *optimizer;
    const char *event;                               /* one more in each step, after backward */
    double loss_error, gradient_error, update_error; /* relative */
    void (*after_backward)(sc_recorder *, int step); /* for anything else */
} run;

static sc_arena memory;
static sc_arena *const arena = &memory;

/* Of two equal keys the first counts. Single quotes spare the tests their backslashes. */
static const char *fields(const char *added, const char *plain) {
    char *text = sc_format(arena, "{%s%s%s}", added ? added : "", added ? ", " : "", plain);
    for (char *quote = text; (quote = strchr(quote, '\''));) *quote = '"';
    return text;
}

static void put_event(sc_recorder *recorder, const char *added, const char *plain) {
    assert_int_equal(sc_recorder_event(recorder, fields(added, plain), NULL), SC_OK);
}

static void put_tensor(sc_recorder *recorder, const char *keys, sc_tensor tensor) {
    assert_int_equal(sc_recorder_tensor(recorder, fields(NULL, keys), &tensor, NULL), SC_OK);
}

/* The same seed gives the same values, between `size` and twice that. */
static sc_tensor values(sc_shape shape, int seed, double size) {
    sc_tensor tensor = sc_tensor_new(arena, SC_F32, &shape);
    for (int64_t i = 0; i < sc_tensor_count(&tensor); i++)
        sc_store(tensor.data, SC_F32, i, size * (1 + (double)(sc_hash_pair(seed, i) >> 11) * 0x1p-53));
    return tensor;
}

static void train_step(sc_recorder *recorder, const run *how, sc_tensor *weight, int step) {
    put_event(recorder, how->pass,
              sc_format(arena, "'event': 'pass', 'pass': %d, 'training': true, 'compute': 'fp32'", step - 1));
    put_tensor(recorder, sc_format(arena, "'phase': 'input', 'pass': %d, 'slot': '0'", step - 1),
               values(weight->shape, 10 + step, 1));
    put_tensor(recorder, "'phase': 'loss'", values((sc_shape){0}, step, 1 + how->loss_error));
    double factor = sc_recorder_loss_factor(recorder, SC_F32, false) * (1 + how->gradient_error);
    sc_tensor gradient = values(weight->shape, 20 + step, factor);
    if (how->event) put_event(recorder, NULL, how->event);
    if (how->after_backward) how->after_backward(recorder, step);
    put_tensor(recorder, "'phase': 'grad', 'parameter': 0", gradient);
    assert_int_equal(sc_recorder_stand_in(recorder, 0, 0, &gradient, NULL), SC_OK);
    for (int64_t i = 0; i < sc_tensor_count(weight); i++)
        sc_store(weight->data, SC_F32, i,
                 sc_tensor_at(weight, i) - (1 + how->update_error) * sc_tensor_at(&gradient, i));
    put_event(
        recorder, how->optimizer,
        "'event': 'optimizer', 'class': 'SGD', 'parameters': [0], 'dtype': 'fp32', 'settings': {'lr': 1}");
    assert_int_equal(sc_recorder_end_step(recorder, NULL), SC_OK);
}

static const sc_trace *record(const run *how, const sc_trace *ref, int twin) {
    sc_plan plan = {.steps = STEPS, .steer = true, .twin = twin, .reference = ref ? ref->folder : NULL};
    sc_recorder *recorder = open_recorder(arena, &plan);
    sc_tensor weight = values((sc_shape){2, {WIDTH, WIDTH}}, 0, 1);
    declare(arena, recorder, 0, "layer.weight", &weight);
    put_event(
        recorder, how->module,
        "'event': 'module', 'id': 0, 'name': 'layer', 'class': 'Linear', 'parent': -1, 'parameters': [0]");
    assert_int_equal(sc_recorder_place(recorder, true, NULL), SC_OK);
    for (int step = 1; step <= STEPS + 1; step++) {
        put_tensor(recorder, "'phase': 'weight', 'parameter': 0", weight);
        if (step <= STEPS) train_step(recorder, how, &weight, step);
    }
    return close_recorder(arena, recorder, &plan);
}

static void free_verdict(void *verdict) { sc_verdict_free(verdict); }

/* As `shardcheck check` does: the reference, its twin and the test, through every check and the decision. */
static const sc_verdict *judge(run ref, run test) {
    const sc_trace *reference = record(&ref, NULL, 0), *twin = record(&ref, reference, 1);
    sc_runs runs = {reference, record(&test, reference, 0), &twin, 1};
    sc_verdict *verdict = NULL;
    assert_int_equal(sc_judge_traces(&runs, &verdict, NULL, NULL), SC_OK);
    sc_arena_defer(arena, free_verdict, verdict);
    return verdict;
}

static int outcome_of(const sc_verdict *verdict, const char *check) {
    SC_EACH (const sc_check_outcome, listed, &verdict->checks)
        if (sc_equal(listed->name, check)) return listed->outcome;
    return -1;
}

static bool has_note(const sc_verdict *verdict, const char *words) {
    SC_EACH (const char *, note, &verdict->notes)
        if (strstr(*note, words)) return true;
    return false;
}

#define TEST(name) static void name(void **state __attribute__((unused)))
#define assert_check(verdict, check, outcome, whole_answer)                                                  \
    do {                                                                                                     \
        const sc_verdict *judged = (verdict);                                                                \
        assert_int_equal(outcome_of(judged, check), outcome);                                                \
        assert_string_equal(sc_answer_name(judged->answer), whole_answer);                                   \
    } while (0)

static const run PLAIN = {0};

TEST(plain_runs_agree) {
    const sc_verdict *verdict = judge(PLAIN, PLAIN);
    assert_check(verdict, "gradients", SC_PASSED, "rounding");
    assert_check(verdict, "outputs", SC_NOT_TESTED, "rounding");
    assert_int_equal(verdict->notes.count, 0);
}

TEST(loss_gradients_and_updates) {
    assert_check(judge(PLAIN, (run){.gradient_error = 1e-6}), "gradients", SC_PASSED, "rounding");
    assert_check(judge(PLAIN, (run){.gradient_error = 1e-3}), "gradients", SC_FAILED, "bug");
    assert_check(judge(PLAIN, (run){.loss_error = 1e-3}), "loss", SC_FAILED, "bug");
    assert_check(judge(PLAIN, (run){.update_error = 0.1}), "updates", SC_FAILED, "bug");
}

TEST(blocks) {
    run narrow = {.pass = "'compute': 'bf16'"};
    const sc_verdict *verdict = judge(narrow, narrow);
    assert_true(has_note(verdict, "it calls no repeated modules"));
    assert_check(verdict, "blocks", SC_NOT_TESTED, "rounding");
}

TEST(clip_settings) {
    run low = {.event = "'event': 'clip', 'max_norm': 1000"},
        high = {.event = "'event': 'clip', 'max_norm': 2000"};
    assert_check(judge(low, low), "clip_settings", SC_PASSED, "rounding");
    const sc_verdict *verdict = judge(low, high);
    assert_check(verdict, "clip_settings", SC_FAILED, "setup");
    assert_int_equal(verdict->findings.items[0].kind, SC_KIND_HIDDEN_DEFAULT);
}

TEST(other_settings) {
    assert_check(judge(PLAIN, (run){.pass = "'tf32': true"}), "precision", SC_FAILED, "setup");
    assert_check(judge(PLAIN, (run){.optimizer = "'settings': {'lr': 2}"}), "optimizers", SC_FAILED, "setup");
    assert_check(
        judge((run){.module = "'settings': {'eps': 1e-5}"}, (run){.module = "'settings': {'eps': 1e-6}"}),
        "module_settings", SC_FAILED, "setup");
}

static void overflow_once(sc_recorder *recorder, int step) {
    if (step == 2) put_event(recorder, NULL, "'event': 'cleared', 'overflow': true, 'before': 1");
}

TEST(skips) {
    assert_check(judge(PLAIN, (run){.after_backward = overflow_once}), "skips", SC_FAILED, "inconclusive");
}

static int free_memory(void **state) {
    (void)state;
    sc_arena_free(arena);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_runs_agree), cmocka_unit_test(loss_gradients_and_updates),
        cmocka_unit_test(blocks),           cmocka_unit_test(clip_settings),
        cmocka_unit_test(other_settings),   cmocka_unit_test(skips),
    };
    return cmocka_run_group_tests(tests, NULL, free_memory);
}
