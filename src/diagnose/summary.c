/* Shortens the findings to what a reader needs, and sums them up in a sentence. */
#include "diagnose/diagnose.h"

/* Further findings of one kind are counted, not listed. What is missing matters only if nothing is sure. */
static void condense(sc_verdict *verdict) {
    sc_findings kept = {&verdict->arena};
    SC_EACH (const sc_finding, finding, &verdict->findings) {
        if (finding->answer == SC_INCONCLUSIVE && verdict->answer != SC_INCONCLUSIVE) continue;
        sc_finding *same = NULL;
        SC_EACH (sc_finding, earlier, &kept)
            if (earlier->kind == finding->kind && earlier->phase == finding->phase &&
                earlier->answer == finding->answer)
                same = earlier;
        if (same)
            same->consequences++;
        else
            SC_PUSH(kept.arena, &kept, *finding);
    }
    verdict->findings = kept;
}

/* In the order in which they take effect. Padding goes first: it can be why the other weights differ. */
static void sort_differences(sc_findings *list) {
    SC_EACH (sc_finding, next, list)
        for (sc_finding *f = next; f > list->items && f->answer == SC_SETUP && f[-1].answer == SC_SETUP &&
                                   (f->kind == SC_KIND_VOCAB_PADDING || f->phase < f[-1].phase);
             f--) {
            sc_finding moved = f[0];
            f[0] = f[-1];
            f[-1] = moved;
        }
}

static void advise(sc_findings *list, const sc_facts *facts) {
    SC_EACH (sc_finding, finding, list) {
        if (finding->effect != SC_JOBS_DIFFER) continue;
        if (facts->twins.count && !facts->has_twin && finding->phase <= SC_PHASE_INPUT)
            finding->next =
                "seed the weights and the data (`torch.manual_seed`): even two runs of the reference differ";
        break;
    }
    sort_differences(list);
    sc_finding *first = list->items;
    if (facts->sketched && !facts->steps && first->answer == SC_INCONCLUSIVE && first->effect != SC_VOIDS)
        first->next = "sketches cannot judge a program that only infers: record all runs with `--trace full`";
    if (first->answer == SC_BUG && first->kind == SC_KIND_UNEXPLAINED && facts->origin &&
        facts->origin->by_sketches && facts->origin->source != SC_FROM_CLIP)
        first->next =
            "sketches locate a fault only roughly: `shardcheck check` with both commands records this place "
            "again in full, and names it";
}

static const char *place_of(sc_arena *arena, const sc_finding *finding) {
    static const char *const phrases[] = {"the starting value of", "",
                                          "the forward of",        "",
                                          "the backward of",       "the gradient of",
                                          "the clipping of",       "the update of"};
    if (finding->phase == SC_PHASE_INPUT) return "the batch";
    if (finding->phase == SC_PHASE_LOSS) return "the loss";
    if (finding->phase == SC_PHASE_NORM && (!finding->tensor || sc_equal(finding->tensor, "grad_norm")))
        return "the clipping of the gradients";
    if (finding->phase == SC_PHASE_BACKWARD && sc_equal(finding->tensor, "loss"))
        return "the backward of the loss";
    if (!finding->tensor || sc_equal(finding->tensor, "loss"))
        return finding->phase == SC_PHASE_FORWARD ? "the forward" : "the optimizer step";
    return sc_format(arena, "%s `%s`", phrases[finding->phase], finding->tensor);
}

static const char *summary_of(sc_arena *arena, const sc_finding *finding) {
    if (finding->answer == SC_BUG && finding->token.known)
        return sc_format(arena, "the runs first part at position %d of sequence %d, in %s",
                         finding->token.position, finding->token.sequence, place_of(arena, finding));
    if (finding->answer == SC_BUG)
        return sc_format(arena, "the runs first part at step %lld, in %s", (long long)finding->step,
                         place_of(arena, finding));
    const char *opening =
        finding->answer == SC_SETUP ? "the runs are not the same job" : "the evidence is not enough";
    if (finding->tensor && finding->phase != SC_PHASE_INPUT && finding->phase != SC_PHASE_NORM &&
        !sc_equal(finding->tensor, "loss"))
        return sc_format(arena, "%s, at `%s`: %s", opening, finding->tensor, finding->what);
    return sc_format(arena, "%s: %s", opening, finding->what);
}

void sc_summarise(sc_verdict *verdict, const sc_facts *facts) {
    condense(verdict);
    if (!verdict->findings.items) {
        verdict->summary =
            verdict->answer != SC_ROUNDING ? "the evidence is not enough: no step could be compared"
            : facts->steps ? "the runs are the same job, and differ by no more than rounding explains"
                           : "the runs give the same outputs, to within rounding";
        return;
    }
    advise(&verdict->findings, facts);
    sc_advise(&verdict->findings, facts);
    sc_find_sources(&verdict->findings, facts);
    SC_EACH (sc_finding, finding, &verdict->findings) finding->step += facts->ref->lead_in;
    const sc_finding *first = verdict->findings.items;
    bool alone = first->answer == SC_BUG && facts->blocks.step &&
                 first->step == facts->ref->lead_in + facts->blocks.step;
    verdict->summary = alone ? sc_format(&verdict->arena, "with each block run alone, the runs part in %s",
                                         place_of(&verdict->arena, first))
                             : summary_of(&verdict->arena, first);
}
