/* The rerun loop, with a launcher that only reads its results from a script. */
#include "recorded.h"

#include "base/text.h"
#include "check/rounds.h"
#include "trace/sketches.h"

typedef struct {
    sc_answer answer;
    sc_follow_up asks;
    sc_status status;
    sc_phase phase;
    double error, factor;
    bool mixes_rows;
} outcome;

typedef struct {
    sc_arena arena;
    sc_trace *ref, *test;
    bool stored, in_fp32;
    double free_bytes;
    const outcome *script, *end;
    sc_text launched;
    sc_verdict *verdict;
} fake;

static sc_verdict *verdict_of(const outcome *o) {
    static const sc_effect effects[] = {
        [SC_BUG] = SC_MISMATCH, [SC_SETUP] = SC_JOBS_DIFFER, [SC_INCONCLUSIVE] = SC_NOT_COMPARED};
    sc_verdict *verdict = sc_verdict_new("tensors");
    if (o->answer != SC_ROUNDING) {
        sc_finding *finding = sc_find(&verdict->findings, effects[o->answer], SC_KIND_UNEXPLAINED, "w", 1,
                                      o->phase, "it differs");
        finding->error = o->error;
        finding->factor = o->factor ? o->factor : NAN;
    }
    sc_verdict_decide(verdict, true);
    return verdict;
}

static sc_status run_fake(void *context, const char *command, sc_round *round, sc_error *err) {
    fake *f = context;
    const sc_request *request = &round->request;
    assert_string_equal(command, "test");
    if (request->ref_suffix) sc_text_printf(&f->launched, "ref%s ", request->ref_suffix);
    if (!request->test || request->twin)
        sc_text_printf(&f->launched, "%s%s ", request->name, request->twin ? "-twin" : "");
    if (f->script == f->end) fail_msg("one round too many: %s", f->launched.data);
    const outcome *o = f->script++;
    if (o->status) return sc_fail(err, o->status, NULL, "it broke");
    sc_verdict *verdict = request->purpose == SC_ROUND_SHAKEN ? NULL : verdict_of(o);
    *round = (sc_round){*request, request->baseline, f->test, verdict, o->asks, f->free_bytes, o->mixes_rows};
    return SC_OK;
}

/* The two traces start from other weights, so there is something to pin. */
static void set_up(fake *f, bool sketched) {
    *f = (fake){.free_bytes = INFINITY, .launched.arena = &f->arena};
    sc_tensor ref = random_matrix(&f->arena, SC_F32, 8, 8), test = random_matrix(&f->arena, SC_F32, 8, 8);
    f->ref = trace_of_weight(&f->arena, "w", &ref);
    f->test = trace_of_weight(&f->arena, "w", &test);
    f->ref->sketched = sketched;
}

static void tear_down(fake *f) {
    sc_verdict_free(f->verdict);
    sc_arena_free(&f->arena);
}

static sc_request first_request(const fake *f) {
    return (sc_request){SC_ROUND_FIRST,
                        .baseline = {f->stored ? NULL : "ref", {.stir = true, .in_fp32 = f->in_fp32}, f->ref},
                        .name = "test", .role = "the test"};
}

static sc_status play(fake *f, const outcome *script, size_t count) {
    sc_error err;
    f->script = script;
    f->end = script + count;
    return sc_run_rounds(&(sc_rounds){&f->arena, "test", true, first_request(f)}, run_fake, f, &f->verdict,
                         &err);
}

enum { MOST_ROUNDS = 6, NONE = -1 };
static const outcome rounding = {SC_ROUNDING}, bug = {SC_BUG, .phase = SC_PHASE_UPDATE},
                     setup = {SC_SETUP, {.pinned = true}}, broken = {.status = SC_ERR_COMMAND},
                     vague = {SC_BUG, {.test_twin = true}}, stirred = {SC_INCONCLUSIVE, {.unstirred = true}},
                     outlined = {SC_INCONCLUSIVE, {.start_values = true}},
                     dropout = {SC_SETUP, {.pinned = true, .noise = true}},
                     masks = {SC_SETUP, {.pinned = true, .noise = true, .replayable = true}},
                     disk_full = {.status = SC_ERR_IO}, wide = {SC_INCONCLUSIVE, {.too_wide = true}},
                     small = {SC_BUG, .phase = SC_PHASE_FORWARD, .error = 2e-3},
                     cut = {SC_BUG, {.parts = 2}, .phase = SC_PHASE_LOSS}, mixed = {.mixes_rows = true},
                     pooled = {SC_BUG, {.parts = 2, .graph_pools = true}, .phase = SC_PHASE_LOSS};

static const char CLOSER_BEHIND[] = "test ref-for-test-closer test-closer test-closer-pinned "
                                    "ref-for-test-closer-pinned-closer test-closer-pinned-closer ";

static const struct {
    const outcome *script[MOST_ROUNDS];
    const char *launched;
    sc_answer answer;
    int after_alignment;
    bool sketched, stored, in_fp32;
} cases[] = {
    {{&rounding}, "test ", SC_ROUNDING, NONE, true},
    {{&bug}, "test ", SC_BUG, NONE},
    {{&vague, &rounding}, "test test-twin ", SC_ROUNDING, NONE},
    {{&vague, &vague}, "test test-twin ", SC_BUG, NONE},
    {{&stirred, &stirred}, "test ref-unstirred test-unstirred ", SC_INCONCLUSIVE, NONE},
    {{&stirred}, "test ", SC_INCONCLUSIVE, NONE, .stored = true},
    {{&outlined, &bug}, "test ref-weights ", SC_BUG, NONE},
    {{&outlined, &outlined, &rounding}, "test ref-weights test-weights ", SC_ROUNDING, NONE},
    {{&bug, &bug}, "test ref-for-test-closer test-closer ", SC_BUG, NONE, true},
    {{&bug, &rounding}, "test ref-for-test-closer test-closer ", SC_INCONCLUSIVE, NONE, true},
    {{&bug}, "test ", SC_BUG, NONE, true, true},
    {{&setup, &rounding}, "test test-pinned ", SC_SETUP, SC_ROUNDING},
    {{&setup, &bug}, "test test-pinned ", SC_BUG, SC_BUG},
    {{&setup, &setup}, "test test-pinned ", SC_SETUP, SC_INCONCLUSIVE},
    {{&setup, &vague, &rounding}, "test test-pinned test-pinned-twin ", SC_SETUP, SC_ROUNDING},
    {{&dropout, &rounding}, "test ref-for-test test-pinned ", SC_SETUP, SC_ROUNDING},
    {{&masks, &bug}, "test test-pinned ", SC_BUG, SC_BUG, .stored = true},
    {{&masks, &dropout, &rounding}, "test test-pinned ref-for-test-quiet test-quiet ", SC_SETUP, SC_ROUNDING},
    {{&masks, &dropout, &dropout},
     "test test-pinned ref-for-test-quiet test-quiet ",
     SC_SETUP,
     SC_INCONCLUSIVE},
    {{&dropout}, "test ", SC_SETUP, SC_INCONCLUSIVE, .stored = true},
    {{&stirred, &setup, &setup, &rounding},
     "test ref-unstirred test-unstirred ref-for-test-unstirred-closer test-unstirred-closer "
     "test-unstirred-closer-pinned ",
     SC_SETUP,
     SC_ROUNDING,
     true},
    {{&setup, &setup, &bug, &bug}, CLOSER_BEHIND, SC_BUG, SC_BUG, true},
    {{&setup, &setup, &bug, &rounding}, CLOSER_BEHIND, SC_SETUP, SC_INCONCLUSIVE, true},
    {{&setup, &setup, &bug, &broken}, CLOSER_BEHIND, SC_BUG, SC_BUG, true},
    {{&wide, &rounding}, "test ref-fp32 test-fp32 ", SC_ROUNDING, NONE, true},
    {{&wide, &bug}, "test ref-fp32 test-fp32 ", SC_BUG, NONE},
    {{&wide, &small}, "test ref-fp32 test-fp32 ", SC_INCONCLUSIVE, NONE},
    {{&wide, &wide}, "test ref-fp32 test-fp32 ", SC_INCONCLUSIVE, NONE},
    {{&wide}, "test ", SC_INCONCLUSIVE, NONE, .stored = true},
    {{&wide}, "test ", SC_INCONCLUSIVE, NONE, .in_fp32 = true},
    {{&wide, &stirred, &rounding},
     "test ref-fp32 test-fp32 ref-fp32-unstirred test-fp32-unstirred ",
     SC_ROUNDING,
     NONE},
    {{&setup, &wide, &setup, &bug}, "test test-pinned ref-fp32 test-fp32 test-fp32-pinned ", SC_BUG, SC_BUG},
    {{&setup, &wide, &rounding}, "test test-pinned ref-fp32 test-fp32 ", SC_SETUP, SC_ROUNDING},
    {{&broken, &wide}, "test ref-narrow test-narrow ", SC_INCONCLUSIVE, NONE, .in_fp32 = true},
    {{&cut, &rounding}, "test test-shaken ", SC_BUG, NONE},
    {{&cut}, "test ", SC_BUG, NONE, .stored = true},
    {{&pooled}, "test ", SC_SETUP, SC_INCONCLUSIVE, .stored = true},
    {{&pooled, &rounding}, "test test-shaken ", SC_BUG, NONE},
    {{&cut, &mixed, &bug}, "test test-shaken ref-for-test-part test-part ", SC_BUG, SC_BUG},
    {{&setup, &cut, &mixed, &rounding},
     "test test-pinned test-shaken ref-for-test-part test-part ",
     SC_SETUP,
     SC_ROUNDING},
    /* A launch that fails takes nothing away. */
    {{&cut, &broken}, "test test-shaken ", SC_BUG, NONE},
    {{&cut, &mixed, &broken}, "test test-shaken ref-for-test-part test-part ", SC_SETUP, SC_INCONCLUSIVE},
    {{&wide, &broken}, "test ref-fp32 test-fp32 ", SC_INCONCLUSIVE, NONE},
    {{&vague, &broken}, "test test-twin ", SC_BUG, NONE},
    {{&stirred, &broken}, "test ref-unstirred test-unstirred ", SC_INCONCLUSIVE, NONE},
    {{&outlined, &broken}, "test ref-weights ", SC_INCONCLUSIVE, NONE},
    {{&bug, &disk_full}, "test ref-for-test-closer test-closer ", SC_BUG, NONE, true},
    {{&setup, &broken}, "test test-pinned ", SC_SETUP, SC_INCONCLUSIVE}};

static void each_script_gets_its_launches_and_its_answer(void **state) {
    (void)state;
    for (size_t i = 0; i < SC_COUNT(cases); i++) {
        fake f;
        outcome script[MOST_ROUNDS] = {0};
        size_t count = 0;
        for (; cases[i].script[count]; count++) script[count] = *cases[i].script[count];
        set_up(&f, cases[i].sketched);
        f.stored = cases[i].stored;
        f.in_fp32 = cases[i].in_fp32;
        assert_int_equal(play(&f, script, count), SC_OK);
        assert_string_equal(f.launched.data, cases[i].launched);
        const sc_verdict *after = f.verdict->after_alignment;
        if (f.verdict->answer != cases[i].answer ||
            (after ? (int)after->answer : NONE) != cases[i].after_alignment)
            fail_msg("case %zu: %s", i, sc_answer_name(f.verdict->answer));
        const sc_verdict *last = after && after->answer == SC_BUG ? after : f.verdict;
        if (f.script[-1].status) assert_non_null(strstr(last->notes.items[0], " it broke"));
        tear_down(&f);
    }
}

static void tell(void *context, sc_verdict *so_far) {
    sc_text_printf(&((fake *)context)->launched, "%s! ", sc_answer_name(so_far->answer));
}

static void an_interrupt_keeps_only_an_answer_that_was_told(void **state) {
    (void)state;
    const outcome stop = {.status = SC_ERR_INTERRUPTED};
    const struct {
        outcome script[3];
        bool sketched;
        const char *launched;
        int answer;
    } stories[] = {{{bug, stop}, true, "test bug! ref-for-test-closer test-closer ", SC_BUG},
                   {{vague, stop}, true, "test test-twin ", NONE},
                   {{wide, stop}, false, "test ref-fp32 test-fp32 ", NONE},
                   {{setup, vague, stop}, false, "test setup! test-pinned test-pinned-twin ", SC_SETUP},
                   {{setup, wide, stop}, false, "test setup! test-pinned ref-fp32 test-fp32 ", SC_SETUP}};
    for (size_t i = 0; i < SC_COUNT(stories); i++) {
        fake f;
        sc_error err;
        set_up(&f, stories[i].sketched);
        f.script = stories[i].script;
        f.end = f.script + SC_COUNT(stories[i].script);
        sc_rounds rounds = {&f.arena, "test", true, first_request(&f), .tell = tell};
        sc_status status = sc_run_rounds(&rounds, run_fake, &f, &f.verdict, &err);
        assert_string_equal(f.launched.data, stories[i].launched);
        assert_int_equal(status == SC_OK ? (int)f.verdict->answer : NONE, stories[i].answer);
        tear_down(&f);
    }
}

static void an_interrupt_or_a_failed_first_launch_gives_no_verdict(void **state) {
    (void)state;
    fake f;
    set_up(&f, true);
    assert_int_equal(play(&f, &broken, 1), SC_ERR_COMMAND);
    assert_int_equal(play(&f, (outcome[]){bug, {.status = SC_ERR_INTERRUPTED}}, 2), SC_ERR_INTERRUPTED);
    assert_null(f.verdict);
    tear_down(&f);
}

/* Sizes are in full traces of one run. */
static bool looks_at_everything(double usual_limit, double free_space) {
    fake f;
    set_up(&f, true);
    f.ref->bytes = f.test->bytes = (uint64_t)(sc_full_trace_limit() / usual_limit);
    double bytes = sc_trace_full_bytes(f.ref);
    f.free_bytes = free_space * bytes;
    assert_int_equal(play(&f, (outcome[]){bug, bug}, 2), SC_OK);
    tear_down(&f);
    return f.script == f.end;
}

static void a_closer_look_must_fit_the_limit_and_the_disk(void **state) {
    (void)state;
    assert_true(looks_at_everything(0.26, 4.1));
    assert_false(looks_at_everything(0.24, 4.1));
    assert_false(looks_at_everything(0.26, 3.9));
}

/* The answer from pinned rounds, one for each fused layout. */
static sc_answer concluded(sc_pinning pins, const outcome *layouts, size_t count) {
    fake f;
    set_up(&f, false);
    sc_rounds rounds = {&f.arena, "test", true};
    SC_PUSH(&f.arena, &rounds,
            (sc_round){first_request(&f), first_request(&f).baseline, f.test, verdict_of(&setup)});
    for (size_t i = 0; i < count; i++)
        SC_PUSH(&f.arena, &rounds,
                (sc_round){{SC_ROUND_PINNED, .pins = pins}, .verdict = verdict_of(&layouts[i])});
    f.verdict = sc_conclude(&rounds);
    sc_answer answer = f.verdict->answer;
    SC_EACH (sc_round, round, &rounds) sc_verdict_free(round->verdict);
    tear_down(&f);
    return answer;
}

static sc_answer with_layouts(double first, double second) {
    const outcome layouts[] = {{SC_BUG, .phase = SC_PHASE_FORWARD, .error = first},
                               {SC_BUG, .phase = SC_PHASE_FORWARD, .error = second}};
    return concluded((sc_pinning){.ambiguous = SC_AMBIGUOUS_FUSION}, layouts, 2);
}

static sc_answer with_factor(sc_pinning pins, double factor) {
    return concluded(pins, &(outcome){SC_BUG, .phase = SC_PHASE_GRAD, .factor = factor}, 1);
}

static void a_bug_that_pinning_could_have_made_does_not_count(void **state) {
    (void)state;
    assert_int_equal(with_layouts(1, 0.29), SC_BUG);
    assert_int_equal(with_layouts(1, 0.31), SC_SETUP);
    assert_int_equal(with_layouts(0.1, 0.21), SC_BUG);
    assert_int_equal(with_layouts(0.1, 0.19), SC_SETUP);
    assert_int_equal(with_factor((sc_pinning){.pinned = SC_PIN_BATCHES}, 1.6), SC_BUG);
    assert_int_equal(with_factor((sc_pinning){.pinned = SC_PIN_BATCHES}, 1.4), SC_SETUP);
    assert_int_equal(with_factor((sc_pinning){.repeats = 2}, 2.05), SC_BUG);
    assert_int_equal(with_factor((sc_pinning){.repeats = 2}, 2.03), SC_SETUP);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_script_gets_its_launches_and_its_answer),
        cmocka_unit_test(an_interrupt_or_a_failed_first_launch_gives_no_verdict),
        cmocka_unit_test(an_interrupt_keeps_only_an_answer_that_was_told),
        cmocka_unit_test(a_closer_look_must_fit_the_limit_and_the_disk),
        cmocka_unit_test(a_bug_that_pinning_could_have_made_does_not_count)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
