#include "audit/judge.h"

#include "audit/probes.h"

static const struct {
    const char *name;
    void (*take)(sc_probing *);
    bool needed; /* without it `consistent` would say too little */
} probes[] = {{"copies", sc_probe_copies},       {"gradient", sc_probe_gradient, true},
              {"update", sc_probe_update, true}, {"dealing", sc_probe_dealing},
              {"leaks", sc_probe_leaks},         {"repeat", sc_probe_repeat}};

void sc_add_clause(sc_text *text, const char *clause, ...) {
    va_list arguments;
    va_start(arguments, clause);
    sc_text_printf(text, "%s%s", text->size ? "; " : "", sc_vformat(text->arena, clause, arguments));
    va_end(arguments);
}

void sc_add_ranks(sc_findings *out, sc_finding *finding, const sc_audit_rank *a, const sc_audit_rank *b) {
    sc_add_rank(out, finding, SC_MIN(a->index, b->index));
    if (a != b) sc_add_rank(out, finding, SC_MAX(a->index, b->index));
}

bool sc_is_expert(const char *name) { return sc_mentions(name, (const char *[]){"expert", "moe", NULL}); }

/* Returns whether it ran. */
static bool take_probe(sc_probing *self, sc_verdict *verdict, size_t index) {
    sc_arena *arena = &verdict->arena;
    sc_findings found = {arena};
    self->out = &found;
    self->passed = self->skipped = (sc_text){.arena = arena};
    probes[index].take(self);
    const sc_finding *failure = sc_earliest(&found, SC_PROVES_BUG);
    if (!failure) failure = sc_earliest(&found, SC_NOT_COMPARED);
    sc_probe probe = {probes[index].name, failure             ? SC_FAILED
                                          : self->passed.size ? SC_PASSED
                                                              : SC_NOT_TESTED};
    if (probe.outcome == SC_PASSED && self->skipped.size)
        sc_add_clause(&self->passed, "but %s", self->skipped.data);
    probe.text = failure ? failure->what : sc_text_string(self->passed.size ? &self->passed : &self->skipped);
    SC_PUSH(arena, &verdict->probes, probe);
    if (failure) SC_PUSH(arena, &verdict->findings, *failure);
    SC_EACH (const sc_finding, finding, &found)
        if (finding != failure) SC_PUSH(arena, &verdict->findings, *finding);
    return probe.outcome != SC_NOT_TESTED;
}

static void sum_up(sc_verdict *verdict, const sc_audited *run, const sc_probe *missing) {
    sc_arena *arena = &verdict->arena;
    const sc_finding *first = verdict->findings.count ? verdict->findings.items : NULL;
    int passed = 0;
    SC_EACH (const sc_probe, probe, &verdict->probes) passed += probe->outcome == SC_PASSED;
    if (first)
        verdict->summary =
            sc_format(arena, "%s%s", verdict->answer == SC_BUG ? "" : "this may be meant: ", first->what);
    else if (missing)
        verdict->summary = sc_format(arena, "the %s could not be tested: %s", missing->name, missing->text);
    else
        verdict->summary =
            sc_format(arena, "the program agrees with itself in all %d probes that apply", passed);
    if (!first && missing)
        verdict->next = "remove that cause, or compare the job with a reference: `shardcheck check`";
    sc_verdict_fact(verdict, "ran", "%d step%s on %zu rank%s, %s", run->steps, run->steps == 1 ? "" : "s",
                    run->ranks.count, run->ranks.count == 1 ? "" : "s",
                    run->narrow   ? "in 16 bits or TF32, where only gross faults show"
                    : run->lifted ? "with any 16-bit arithmetic lifted to fp32"
                                  : "in its own types");
    sc_verdict_fact(verdict, "cannot see",
                    "a wrong forward whose backward matches it, such as a wrong position, scale or label; "
                    "`shardcheck check` finds those");
    SC_EACH_EVENT (event, &run->ranks.items[0], "note")
        sc_verdict_note(verdict, "%s", sc_text_in(event->json, "text"));
}

sc_status sc_judge_audit(const char *folder, sc_verdict **out, int *closer_look, sc_error *err) {
    SC_SCRATCH(scratch);
    sc_audited run;
    SC_TRY(sc_audited_read(scratch, folder, &run, err));
    sc_verdict *verdict = *out = sc_verdict_new("probes");
    sc_probing probing = {&run, sc_audited_code(&run, folder), .slopes.factor = NAN};
    size_t missing = SC_COUNT(probes);
    for (size_t i = 0; i < SC_COUNT(probes); i++)
        if (!take_probe(&probing, verdict, i) && probes[i].needed) missing = SC_MIN(missing, i);
    sc_verdict_decide(verdict, missing == SC_COUNT(probes));
    sc_audit_sources(&probing, &verdict->findings);
    sum_up(verdict, &run, missing < SC_COUNT(probes) ? &verdict->probes.items[missing] : NULL);
    verdict->test = sc_strdup(&verdict->arena, folder);
    bool copies_say_where = verdict->answer == SC_BUG && verdict->probes.items[0].outcome == SC_FAILED;
    if (closer_look) *closer_look = copies_say_where ? 0 : probing.slopes.closer_look;
    return SC_OK;
}
