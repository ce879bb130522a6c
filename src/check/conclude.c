/* What the rounds of one test come to. */
#include <ctype.h>
#include <math.h>

#include "check/rounds.h"
#include "judge/resolution.h"

#define REMOVE_THE_DIFFERENCE "remove the set-up difference in the programs themselves, and check again"

enum { MOST_QUOTED = 200 };

bool sc_layout_may_be_wrong(const sc_verdict *rerun) {
    /* Each of these needs some of the module's result to be right, which a wrong layout would not leave. */
    static const sc_kind structural[] = {SC_KIND_OUTPUT_NOT_REDUCED, SC_KIND_OUTPUT_REDUCED_TWICE,
                                         SC_KIND_BIAS_ADDED_N_TIMES, SC_KIND_EMBEDDING_MASK_EDGE,
                                         SC_KIND_LOCAL_HEAD_INDEX};
    if (rerun->answer != SC_BUG || rerun->findings.items[0].phase > SC_PHASE_LOSS) return false;
    for (size_t i = 0; i < SC_COUNT(structural); i++)
        if (rerun->findings.items[0].kind == structural[i]) return false;
    return rerun->findings.items[0].phase != SC_PHASE_LOSS ||
           rerun->findings.items[0].kind == SC_KIND_UNEXPLAINED;
}

static bool came_nearer(const sc_verdict *rerun, const sc_verdict *other) {
    if (rerun->answer != SC_BUG) return rerun->answer == SC_ROUNDING;
    return !sc_layout_may_be_wrong(rerun) || rerun->findings.items[0].error < other->findings.items[0].error;
}

static void rank_layout(sc_results *r, const sc_round *round) {
    const sc_verdict *worse = round->verdict;
    if (!r->first_pinned || round->request.replaces_replay) {
        r->first_pinned = r->best_pinned = round;
        return;
    }
    if (came_nearer(worse, r->best_pinned->verdict)) {
        worse = r->best_pinned->verdict;
        r->best_pinned = round;
    }
    /* A layout that differs only further on fails in the same way, and is no rival. */
    const sc_verdict *best = r->best_pinned->verdict;
    if (worse->answer == SC_BUG && sc_layout_may_be_wrong(best) &&
        worse->findings.items[0].error != best->findings.items[0].error)
        r->runner_up = fmin(r->runner_up, worse->findings.items[0].error);
}

static double first_gap(const sc_verdict *verdict) {
    const sc_curve_point *first = verdict->curve.items;
    return verdict->curve.count ? first->test_loss / first->loss_factor - first->ref_loss : NAN;
}

/* A test whose ranks exchange something may mean to see the whole batch, unless one part shows otherwise. */
static void weigh_parts(sc_results *r, const sc_round *one_part) {
    if (!sc_parts_stay_apart(r->unpinned->test) && !(one_part && one_part->verdict->answer == SC_ROUNDING))
        return;
    r->mixed = sc_deciding_round(r);
    r->first_pinned = r->best_pinned = one_part;
}

sc_results sc_results_of(const sc_rounds *rounds) {
    sc_results r = {rounds->items, .runner_up = NAN};
    const sc_round *one_part = NULL;
    bool mixes_rows = false;
    SC_EACH (const sc_round, round, rounds) {
        mixes_rows |= round->mixes_rows;
        if (!round->verdict) continue;
        if (round->request.purpose == SC_ROUND_ONE_PART)
            one_part = round;
        else if (round->request.purpose == SC_ROUND_PINNED)
            rank_layout(&r, round);
        else if (round->request.purpose == SC_ROUND_PINNED_CLOSER && round->verdict->answer == SC_ROUNDING)
            r.pinned_came_and_went = true;
        else if (round->request.purpose == SC_ROUND_PINNED_CLOSER)
            r.best_pinned = round;
        else if (round->request.purpose == SC_ROUND_CLOSER && r.unpinned->verdict &&
                 r.unpinned->verdict->answer == SC_BUG && round->verdict->answer == SC_ROUNDING)
            r.came_and_went = true;
        else
            r.unpinned = round;
    }
    /* Where the reference is not launched again, its graph must do for the experiment. */
    const sc_round *latest = sc_deciding_round(&r);
    bool by_graph = latest->asks.graph_pools && !(latest->baseline.command && rounds->may_pin);
    if (by_graph || (mixes_rows && (one_part || rounds->failure))) weigh_parts(&r, one_part);
    if (r.mixed || !r.first_pinned || !r.unpinned->verdict) return r;
    if (!isfinite(first_gap(r.unpinned->verdict) + first_gap(r.best_pinned->verdict))) return r;
    const sc_pinning *pins = &r.first_pinned->request.pins;
    const sc_plan *plan = &r.first_pinned->request.baseline.plan;
    r.causes = (pins->pinned & ~(pins->loss_settings ? 0U : SC_PIN_SETTINGS)) |
               (pins->source_padding ? SC_PIN_PADDING : 0) |
               (plan->replay_draws || plan->norms_frozen ? SC_PIN_DROPOUT : 0);
    return r;
}

/* The rounds of the shares are the last ones, in the order of their causes. */
static void share_out(const sc_rounds *rounds, const sc_results *r, sc_verdict *rerun) {
    const char *const causes[] = {"init_by_layout", "data_order", "hidden_default", "vocab_padding",
                                  r->first_pinned->request.baseline.plan.replay_draws ? "dropout_streams"
                                                                                      : "batch_statistics"};
    const sc_curve_point *before = r->unpinned->verdict->curve.items;
    const sc_round *end = rounds->items + rounds->count, *share = end;
    while (share[-1].request.purpose == SC_ROUND_SHARE) share--;
    double gap = first_gap(r->unpinned->verdict);
    if (rounds->failure || !isfinite(gap + first_gap(rerun))) return;
    for (size_t bit = 0; bit < SC_COUNT(causes); bit++) {
        if (!(r->causes >> bit & 1)) continue;
        double after = first_gap(rerun);
        if (share < end)
            after = sc_loss_of(share++->test, 1, NULL).mean / before->loss_factor - before->ref_loss;
        SC_PUSH(&rerun->arena, &rerun->shares, (sc_share){causes[bit], gap - after});
        gap = after;
    }
    const char *rest = r->unpinned->asks.other_precision ? "precision_flags" : "reduction_order";
    if (sc_strings_hold(&rerun->notes, SC_OTHER_WEIGHTING)) rest = "loss_weighting";
    SC_PUSH(&rerun->arena, &rerun->shares,
            (sc_share){rerun->answer == SC_ROUNDING ? rest : "unexplained", gap});
}

/* Carries findings of one class on to a decision over several rounds, where they count for that class. */
static void carry(sc_findings *to, const sc_finding *from, size_t count, sc_answer answer) {
    for (size_t i = 0; i < count; i++) {
        if (from[i].answer != answer) continue;
        SC_PUSH(to->arena, to, from[i]);
        to->items[to->count - 1].effect = answer == SC_BUG     ? SC_PROVES_BUG
                                          : answer == SC_SETUP ? SC_JOBS_DIFFER
                                                               : SC_NOT_COMPARED;
    }
}

static void add_doubt(sc_verdict *verdict, const char *why, const char *next) {
    sc_findings own = verdict->findings, *all = &verdict->findings;
    *all = (sc_findings){&verdict->arena};
    for (sc_answer answer = SC_BUG; answer <= SC_INCONCLUSIVE; answer++)
        carry(all, own.items, own.count, answer);
    sc_find(all, SC_UNCONFIRMED, SC_KIND_UNEXPLAINED, NULL, 0, SC_PHASE_INIT, "%s", why)->next = next;
    sc_verdict_decide(verdict, true);
    verdict->summary = why;
}

static bool rests_on_counts(const sc_finding *cause) {
    double large = fmax(cause->factor, 1 / cause->factor);
    if ((cause->phase == SC_PHASE_GRAD || cause->phase == SC_PHASE_LOSS) && isfinite(large))
        return large < SC_COUNT_FACTOR;
    return cause->phase == SC_PHASE_LOSS && cause->kind != SC_KIND_VOCAB_LOSS_LOCAL;
}

/* Why pinning itself could be behind a rerun's answer, or NULL. */
static const char *doubt_about(const sc_results *r) {
    const sc_verdict *rerun = r->best_pinned->verdict;
    const sc_pinning *pins = &r->first_pinned->request.pins;
    if (rerun->answer != SC_BUG) return rerun->answer == SC_SETUP ? "a difference could not be pinned" : NULL;
    if (r->pinned_came_and_went)
        return "the pinned runs agreed when they were recorded again, after parting once";
    const sc_finding *cause = rerun->findings.items;
    bool stands_out =
        cause->error < SC_RIGHT_LAYOUT_ERROR && r->runner_up > SC_RIGHT_LAYOUT_LEAD * cause->error;
    if (sc_layout_may_be_wrong(rerun) &&
        (pins->ambiguous & SC_AMBIGUOUS_ORDER || (pins->ambiguous && !stands_out)))
        return "the layout of the pinned weights had to be guessed, and may be wrong";
    if (pins->read_early) return "a pass without gradients read the batch before that was pinned";
    if (pins->labels_unseen && (cause->phase == SC_PHASE_LOSS ||
                                (cause->phase == SC_PHASE_BACKWARD && cause->kind == SC_KIND_UNEXPLAINED)))
        return "the inputs were pinned, but no labels were seen to pin with them";
    const sc_curve_point *whole = r->mixed ? r->mixed->verdict->curve.items : NULL;
    bool also_on_all_rows = whole && pow(whole->test_loss / whole->ref_loss, 2) > cause->factor;
    if (pins->repeats > 1 && fabs(cause->factor / (double)pins->repeats - 1) < SC_FACTOR_ERROR &&
        !also_on_all_rows)
        return "the test's larger batch explains this if the loss is a sum over the batch";
    if (pins->pinned & SC_PIN_BATCHES && !r->best_pinned->asks.same_counts && rests_on_counts(cause))
        return "the program may have derived a count or a mask from its batch before that was pinned";
    return NULL;
}

static void put_behind(sc_verdict *first, sc_verdict *rerun) {
    first->after_alignment = rerun;
    if (rerun->answer != SC_BUG) return;
    sc_findings own = first->findings;
    first->findings = (sc_findings){&first->arena};
    carry(&first->findings, rerun->findings.items, 1, SC_BUG);
    carry(&first->findings, own.items, own.count, SC_SETUP);
    sc_verdict_decide(first, true);
    first->summary = sc_format(&first->arena, "behind a set-up difference, %s", rerun->summary);
    first->heat_map = rerun->heat_map;
}

static void attach(sc_verdict *first, sc_verdict *rerun, const sc_results *r) {
    static const char *const by_bit[] = {"initialisation and loading of the weights",
                                         "sampling of the batches", "the test's own settings",
                                         "the padded logits", "dropout and its seeds"};
    const sc_pinning *pins = &r->first_pinned->request.pins;
    const sc_plan *plan = &r->first_pinned->request.baseline.plan;
    unsigned off = pins->pinned | (plan->dropout_off ? SC_PIN_DROPOUT : 0);
    for (size_t bit = 0; bit < SC_COUNT(by_bit); bit++)
        if (off >> bit & 1) SC_PUSH(&rerun->arena, &rerun->switched_off, by_bit[bit]);
    if (plan->replay_draws && !plan->dropout_off)
        SC_PUSH(&rerun->arena, &rerun->switched_off, "the test's own random draws");
    if (r->mixed) SC_PUSH(&rerun->arena, &rerun->switched_off, "all but one part of each batch");
    if (plan->norms_frozen)
        SC_PUSH(&rerun->arena, &rerun->switched_off,
                "statistics of the batch, in batch norms and balance losses");
    const char *doubt = doubt_about(r);
    if (doubt) {
        add_doubt(rerun, sc_format(&rerun->arena, "%s: %s", doubt, rerun->findings.items[0].what),
                  REMOVE_THE_DIFFERENCE);
        rerun->next = REMOVE_THE_DIFFERENCE;
        rerun->heat_map = NULL;
    }
    put_behind(first, rerun);
}

void sc_name_statistics(sc_verdict *verdict, const sc_verdict *mixed) {
    sc_finding found = mixed->findings.items[0];
    sc_findings others = verdict->findings;
    verdict->findings = (sc_findings){&verdict->arena};
    carry(&verdict->findings, others.items, others.count, SC_SETUP);
    sc_finding *finding =
        sc_find(&verdict->findings, SC_JOBS_DIFFER, SC_KIND_BATCH_STATISTICS,
                sc_strdup(&verdict->arena, found.tensor), found.step, found.phase,
                "the %s reads the rows of a batch together, and each rank or micro-batch has only its own",
                found.phase == SC_PHASE_LOSS ? "loss" : "model");
    verdict->heat_map = NULL;
    if (verdict == mixed) {
        finding->code = found.code;
        verdict->summary = sc_format(&verdict->arena, "the runs are not the same job: %s", finding->what);
    }
    sc_verdict_decide(verdict, true);
}

/* Stands in for a pinned rerun that was wanted, and could not be had. */
static sc_verdict *not_pinned(const sc_rounds *rounds, const sc_round *round, bool mixed) {
    sc_verdict *verdict = sc_verdict_new(round->verdict->evidence);
    verdict->summary = "this difference cannot be pinned, so a bug could hide behind it";
    verdict->next = "remove it in the programs themselves, and check again";
    if (round->asks.other_start) {
        verdict->summary =
            "pinning needs the reference's starting weights, and its trace has only their outlines";
        verdict->next = "give `--ref` the reference's command, or record it with `--trace sketch+weights`";
    } else if (rounds->failure) {
        verdict->summary = sc_strdup(&verdict->arena, rounds->failure);
        verdict->next = REMOVE_THE_DIFFERENCE;
    } else if (!round->baseline.command) {
        sc_pinning pins = sc_pin_test(rounds->arena, round->baseline.trace, round->test, SC_PIN_ALL, 0);
        if (!mixed && !sc_pins_need_the_reference(&round->asks, &pins)) return verdict;
        verdict->summary = "pinning must run the reference again, and it is a stored trace";
        verdict->next = "give `--ref` the reference's command";
    }
    return verdict;
}

sc_verdict *sc_conclude(sc_rounds *rounds) {
    sc_results r = sc_results_of(rounds);
    const sc_round *round = r.unpinned;
    sc_verdict *verdict = round->verdict;
    if (!round->baseline.command && round->asks.unstirred && round->baseline.plan.stir)
        sc_verdict_note(verdict, "this pair needs a reference that was stored with `--no-thorough`");
    if (!round->baseline.command)
        sc_verdict_note(verdict,
                        "the reference is a stored trace: record it again when its code or data change");
    if (round->request.purpose == SC_ROUND_CLOSER)
        sc_verdict_note(verdict, "sketches showed a difference first, so %s recorded again in full",
                        round->test->sketched ? "its neighbourhood was" : "the runs were");
    if (rounds->failure)
        sc_verdict_note(r.best_pinned ? r.best_pinned->verdict : verdict, "%s", rounds->failure);
    rounds->too_wide = sc_deciding_round(&r)->asks.too_wide && !r.came_and_went && !rounds->failure;
    if (rounds->too_wide && !round->baseline.command && !rounds->stored_lifted &&
        !round->baseline.plan.in_fp32)
        sc_verdict_note(verdict, "given the reference's command, `check` would go on in fp32");
    if (r.mixed) sc_name_statistics(verdict, r.mixed->verdict);
    if (r.came_and_went) {
        add_doubt(
            verdict,
            "the evidence is not enough: the runs parted once, and agreed when they were recorded again",
            "check again, with more `--steps`: a fault that comes and goes is often a race");
    } else if (r.best_pinned) {
        if (!r.mixed) share_out(rounds, &r, r.best_pinned->verdict);
        attach(verdict, r.best_pinned->verdict, &r);
    } else if ((r.mixed || round->asks.pinned) && rounds->may_pin) {
        verdict->after_alignment = not_pinned(rounds, round, r.mixed);
    }
    SC_EACH (sc_round, each, rounds)
        if (each->verdict == verdict || each->verdict == verdict->after_alignment) each->verdict = NULL;
    return verdict;
}

static void advise_without_lift(sc_verdict *verdict) {
    SC_EACH (sc_finding, finding, &verdict->findings)
        if (finding->kind == SC_KIND_WIDE_LIMITS)
            finding->next = "give both programs a wider type themselves, or check with fewer layers";
}

/* The line that ends Python's last traceback, or NULL. Each line may begin with a rank's name. */
static const char *last_exception(sc_arena *arena, const char *output) {
    const char *found = NULL;
    bool after_frame = false;
    for (const char *line = output; *line; line += strcspn(line, "\n"), line += *line == '\n') {
        const char *text = sc_starts_with(line, "[rank") ? line + strcspn(line, " \n") : line;
        text += text != line && *text == ' ';
        if (sc_starts_with(text, "...")) break; /* what follows is the launcher's */
        if (after_frame && isalpha((unsigned char)*text)) found = text;
        after_frame = sc_starts_with(text, "    ") || sc_starts_with(text, "  File ");
    }
    return found ? sc_format(arena, "%.*s", (int)SC_MIN(strcspn(found, "\n"), MOST_QUOTED), found) : NULL;
}

void sc_note_failed_lift(sc_verdict *verdict, const sc_error *failure) {
    const char *exception = last_exception(&verdict->arena, failure->excerpt);
    sc_verdict_note(verdict, "the programs were checked in their own types: lifted to fp32, %s%s%s",
                    failure->message, exception ? ", after " : "", exception ? exception : "");
    advise_without_lift(verdict->after_alignment ? verdict->after_alignment : verdict);
}

/* The set-up was judged in the programs' own types, so only what lies behind it counts. */
static sc_verdict *behind_the_setup(sc_verdict *lifted, bool told) {
    sc_verdict *inner = lifted->after_alignment;
    if (!inner || (lifted->answer == SC_BUG && inner->answer != SC_BUG)) return lifted;
    /* Wide limits can hide these, and lifting does not cause them. */
    SC_EACH (const sc_finding, finding, &lifted->findings)
        if (!told && lifted->answer == SC_SETUP &&
            (finding->kind == SC_KIND_DROPOUT_STREAMS || finding->kind == SC_KIND_BATCH_STATISTICS))
            return lifted;
    lifted->after_alignment = NULL;
    if (!told)
        sc_verdict_note(inner, "before alignment, in fp32: %s",
                        lifted->findings.items[lifted->findings.count - 1].what);
    sc_verdict_free(lifted);
    return inner;
}

sc_verdict *sc_conclude_lifted(sc_verdict *narrow, sc_verdict *lifted) {
    sc_verdict *wide = narrow->after_alignment ? narrow->after_alignment : narrow;
    sc_verdict *sharp = behind_the_setup(lifted, wide != narrow);
    const sc_finding *cause = sharp->findings.items;
    bool may_be_narrow = sharp->answer == SC_BUG && cause->kind == SC_KIND_UNEXPLAINED &&
                         isnan(cause->factor) && cause->phase <= SC_PHASE_BACKWARD &&
                         sc_type_of_product_error(cause->error);
    if (may_be_narrow || sharp->answer == SC_SETUP ||
        (!sharp->findings.count && sharp->answer != SC_ROUNDING)) {
        sc_verdict_note(wide, "a second check, lifted to fp32, settled nothing: %s%s", sharp->summary,
                        may_be_narrow ? ", by as little as a kernel that stayed narrow would" : "");
        advise_without_lift(wide);
        sc_verdict_free(sharp);
        return narrow;
    }
    sc_verdict_fact(
        sharp, "in fp32",
        "`check` lifted both programs: in their own types they agreed, but within a median limit of %s",
        sc_percent(&sharp->arena, wide->resolution.median));
    sharp->ref = sc_strdup(&sharp->arena, narrow->ref);
    sharp->test = sc_strdup(&sharp->arena, narrow->test);
    if (wide != narrow) put_behind(narrow, sharp);
    sc_verdict *result = wide == narrow ? sharp : narrow;
    sc_verdict_free(wide);
    return result;
}
