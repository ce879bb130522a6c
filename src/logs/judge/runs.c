/* One file with several runs: each is judged against its experiment's reference. */
#include <string.h>

#include "logs/judge/verdict.h"

typedef struct {
    const sc_log *ref, *test;
    sc_verdict *verdict;
} judged_pair;

typedef SC_VEC(judged_pair) judged_pairs;

static sc_status judge_each(const sc_log *log, const sc_log_judging *how, sc_arena *arena, judged_pairs *out,
                            sc_error *err) {
    SC_EACH (sc_log *, run, &log->runs) {
        sc_log *const *ref = log->runs.items;
        while (!sc_equal((*ref)->experiment, (*run)->experiment)) ref++;
        if (ref == run) continue;
        judged_pair pair = {*ref, *run, sc_verdict_new("logs")};
        sc_verdict_free_with(arena, pair.verdict);
        SC_TRY(sc_judge_logs(*ref, *run, how, pair.verdict, err));
        SC_PUSH(arena, out, pair);
    }
    if (out->count) return SC_OK;
    return sc_fail_at(err, SC_ERR_FORMAT, log->path, "fill in both columns of a row",
                      "no experiment has a value for two runs");
}

static const char *name_of(sc_arena *arena, const judged_pair *pair) {
    const char *runs = sc_format(arena, "`%s` against `%s`", pair->test->run, pair->ref->run);
    return pair->ref->experiment ? sc_format(arena, "`%s` (%s)", pair->ref->experiment, runs) : runs;
}

static void add_line(sc_verdict *verdict, const judged_pair *pair) {
    const sc_curve_point *first = pair->verdict->curve.items;
    bool row_agrees = pair->verdict->findings.count &&
                      pair->verdict->findings.items[0].kind == SC_KIND_TOO_LITTLE_COMPARED &&
                      pair->verdict->curve.count == 1 && first->ref_loss != 0;
    sc_verdict_fact(verdict, pair->ref->experiment ? "experiment" : "run",
                    "`%s`: %.7g against %.7g, gap %+.2g: %s",
                    pair->ref->experiment ? pair->ref->experiment : pair->test->run, first->test_loss,
                    first->ref_loss, first->test_loss - first->ref_loss,
                    row_agrees ? "within rounding" : sc_answer_name(pair->verdict->answer));
}

/* Where one pair parts and another has too little to say, the first is the news. */
static void gather_findings(sc_verdict *verdict, const judged_pairs *pairs, bool weak) {
    SC_EACH (const judged_pair, pair, pairs)
        SC_EACH (const sc_finding, each, &pair->verdict->findings) {
            sc_finding finding = *each;
            if ((finding.kind == SC_KIND_TOO_LITTLE_COMPARED) != weak) continue;
            if (pairs->count > 1)
                finding.what =
                    sc_format(&verdict->arena, "in %s, %s", name_of(&verdict->arena, pair), finding.what);
            SC_PUSH(&verdict->arena, &verdict->findings, finding);
        }
}

sc_status sc_judge_runs(const sc_log *log, const sc_log_judging *how, sc_verdict *verdict, sc_error *err) {
    sc_arena *arena = &verdict->arena;
    judged_pairs pairs = {0};
    sc_log_judging each = *how;
    each.one_file = true;
    SC_TRY(judge_each(log, &each, arena, &pairs, err));
    gather_findings(verdict, &pairs, false);
    if (!verdict->findings.count) gather_findings(verdict, &pairs, true);
    sc_verdict_decide(verdict, true);

    const judged_pair *lead = pairs.items;
    while (lead->verdict->answer != verdict->answer && lead + 1 < pairs.items + pairs.count) lead++;
    verdict->summary = verdict->findings.count ? verdict->findings.items[0].what : lead->verdict->summary;
    verdict->next = lead->verdict->next;
    verdict->ref = sc_format(arena, "%s (%s)", log->path, lead->ref->run);
    verdict->test = sc_format(arena, "%s (%s)", log->path, lead->test->run);
    verdict->curve = lead->verdict->curve;
    sc_verdict_fact(verdict, "runs", "the test is `%s`, and the reference `%s`", lead->test->run,
                    lead->ref->run);
    for (size_t i = 0; pairs.count > 1 && i < pairs.count; i++) add_line(verdict, &pairs.items[i]);
    SC_EACH (const sc_fact, fact, &lead->verdict->facts)
        if (!lead->ref->experiment || pairs.count == 1 || sc_equal(fact->label, "padding"))
            SC_PUSH(arena, &verdict->facts, *fact);
    SC_EACH (const char *, note, &log->notes) sc_verdict_note(verdict, "%s", *note);
    SC_EACH (const char *, note, &lead->verdict->notes) sc_verdict_note(verdict, "%s", *note);
    return SC_OK;
}
