/* Each rule of the decision, as findings and the answer that they must get. */
#include "kernel_test.h"

#include "verdict/decide.h"

typedef struct {
    sc_effect effect;
    int step; /* 0 ends a list */
    sc_phase phase;
    unsigned phases;
    int first_step, last_step;
    const char *tensor;
} given;

#define PLAIN(effect) {effect, 1, SC_PHASE_GRAD}
#define MISMATCH PLAIN(SC_MISMATCH)
#define COPIES {SC_COPIES_DIFFER, 1, SC_PHASE_UPDATE}

static const struct {
    const char *name;
    given findings[4];
    sc_answer answer;
    int cause; /* which of them leads the report */
    size_t listed;
    bool wants_pinning;
} cases[] = {
    {"nothing", {{0}}, SC_ROUNDING},
    {"a note", {PLAIN(SC_NOTE)}, SC_ROUNDING},
    {"excuses with nothing to excuse",
     {PLAIN(SC_DOUBT), PLAIN(SC_JOBS_MAY_DIFFER), PLAIN(SC_LIKELY_CAUSE)},
     SC_ROUNDING},
    {"something not compared", {PLAIN(SC_NOT_COMPARED)}, SC_INCONCLUSIVE, 0, 1},
    {"an unmatched weight", {PLAIN(SC_UNMATCHED)}, SC_INCONCLUSIVE, 0, 1},
    {"a mismatch", {MISMATCH}, SC_BUG, 0, 1},
    {"a mismatch beside a gap", {PLAIN(SC_NOT_COMPARED), MISMATCH}, SC_BUG, 1, 2},
    {"the earliest mismatch",
     {{SC_MISMATCH, 2, SC_PHASE_LOSS}, {SC_MISMATCH, 1, SC_PHASE_UPDATE}, MISMATCH},
     SC_BUG,
     2,
     1},
    {"a likely cause names it", {MISMATCH, PLAIN(SC_LIKELY_CAUSE)}, SC_BUG, 1, 1},
    {"a mismatch places copies that differ", {COPIES, MISMATCH}, SC_BUG, 1, 1},
    {"other jobs", {PLAIN(SC_JOBS_DIFFER)}, SC_SETUP, 0, 1, true},
    {"other jobs explain a mismatch", {MISMATCH, PLAIN(SC_JOBS_DIFFER)}, SC_SETUP, 1, 1, true},
    {"but not copies", {MISMATCH, PLAIN(SC_JOBS_DIFFER), COPIES}, SC_BUG, 2, 2, true},
    {"nor a proof", {PLAIN(SC_JOBS_DIFFER), PLAIN(SC_DOUBT), PLAIN(SC_PROVES_BUG)}, SC_BUG, 2, 2},
    {"other jobs and an unmatched weight",
     {PLAIN(SC_JOBS_DIFFER), PLAIN(SC_UNMATCHED)},
     SC_INCONCLUSIVE,
     1,
     2},
    {"jobs that may differ there", {MISMATCH, PLAIN(SC_JOBS_MAY_DIFFER)}, SC_SETUP, 1, 1, true},
    {"jobs that may differ elsewhere",
     {MISMATCH, {SC_JOBS_MAY_DIFFER, 1, .phases = SC_IN(FORWARD)}},
     SC_BUG,
     0,
     1},
    {"a doubt of everything", {MISMATCH, PLAIN(SC_DOUBT)}, SC_INCONCLUSIVE, 1, 2},
    {"a doubt of copies", {COPIES, PLAIN(SC_DOUBT)}, SC_INCONCLUSIVE, 1, 1},
    {"a doubt of another phase", {MISMATCH, COPIES, {SC_DOUBT, 1, .phases = SC_IN(GRAD)}}, SC_BUG, 1, 1},
    {"a doubt of later steps", {MISMATCH, {SC_DOUBT, 2, .first_step = 2}}, SC_BUG, 0, 1},
    {"a doubt of earlier steps", {{SC_MISMATCH, 3}, {SC_DOUBT, 1, .last_step = 2}}, SC_BUG, 0, 1},
    {"a doubt of the first of two",
     {MISMATCH, {SC_MISMATCH, 2}, {SC_DOUBT, 1, .last_step = 1}},
     SC_INCONCLUSIVE,
     2,
     2},
    {"a doubt of another tensor",
     {{SC_MISMATCH, 1, .tensor = "a"}, {SC_DOUBT, 1, .tensor = "b"}},
     SC_BUG,
     0,
     1},
    {"a doubt of that tensor",
     {{SC_MISMATCH, 1, .tensor = "a"}, {SC_DOUBT, 1, .tensor = "a"}},
     SC_INCONCLUSIVE,
     1,
     2},
    {"an unmatched weight before it",
     {MISMATCH, {SC_UNMATCHED, 1, .phases = SC_IN(INIT)}},
     SC_INCONCLUSIVE,
     1,
     2},
    {"an unmatched weight and a right forward",
     {{SC_MISMATCH, 1, .phases = SC_IN(GRAD)}, {SC_UNMATCHED, 1, .phases = SC_IN(INIT)}},
     SC_BUG,
     0,
     1},
    {"an unsound comparison", {PLAIN(SC_PROVES_BUG), PLAIN(SC_VOIDS)}, SC_INCONCLUSIVE, 1, 1},
};

static void add(sc_findings *list, const given *g, int number) {
    sc_finding *finding =
        sc_find(list, g->effect, SC_KIND_UNEXPLAINED, NULL, g->step, g->phase, "%d", number);
    if (g->phases) finding->scope.phases = g->phases;
    if (g->first_step) finding->scope.first_step = g->first_step;
    if (g->last_step) finding->scope.last_step = g->last_step;
    if (g->tensor) SC_PUSH(list->arena, &finding->scope.tensors, g->tensor);
}

static void each_rule_holds_in_either_order(void **state) {
    (void)state;
    for (size_t i = 0; i < 2 * SC_COUNT(cases); i++) {
        sc_arena arena = {0};
        sc_findings all = {&arena};
        size_t row = i / 2;
        for (int turn = 0; turn < 4; turn++) {
            int number = i % 2 ? 3 - turn : turn;
            if (cases[row].findings[number].step) add(&all, &cases[row].findings[number], number);
        }
        sc_decision got = sc_decide(&all, true);
        if (got.answer != cases[row].answer || got.findings.count != cases[row].listed ||
            got.wants_pinning != cases[row].wants_pinning ||
            (got.findings.count && got.findings.items[0].what[0] - '0' != cases[row].cause))
            fail_msg("%s: answer %d, with %zu findings", cases[row].name, got.answer, got.findings.count);
        sc_arena_free(&arena);
    }
}

static void what_was_not_compared_is_never_rounding(void **state) {
    (void)state;
    sc_arena arena = {0};
    assert_int_equal(sc_decide(&(sc_findings){&arena}, false).answer, SC_INCONCLUSIVE);
    sc_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_rule_holds_in_either_order),
                                       cmocka_unit_test(what_was_not_compared_is_never_rounding)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
