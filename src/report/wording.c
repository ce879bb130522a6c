#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "report/report.h"

enum { MOST_RANK_RANGES = 6, MOST_NAMES = 4 };

const char *sc_answer_label(sc_answer answer) {
    static const char *const labels[] = {[SC_ROUNDING] = "ROUNDING",
                                         [SC_BUG] = "BUG",
                                         [SC_SETUP] = "SETUP",
                                         [SC_INCONCLUSIVE] = "INCONCLUSIVE",
                                         [SC_CONSISTENT] = "CONSISTENT"};
    return labels[answer];
}

const sc_verdict *sc_gravest(sc_verdicts verdicts) {
    static const int gravity[] = {
        [SC_ROUNDING] = 0, [SC_INCONCLUSIVE] = 1, [SC_SETUP] = 2, [SC_BUG] = 3, [SC_CONSISTENT] = 0};
    const sc_verdict *gravest = verdicts.items[0];
    for (size_t i = 1; i < verdicts.count; i++)
        if (gravity[verdicts.items[i]->answer] > gravity[gravest->answer]) gravest = verdicts.items[i];
    return gravest;
}

static void separate(sc_text *out) { sc_text_add(out, out->size ? ", " : ""); }

static void add_ranks(sc_text *out, const sc_ranks *ranks) {
    sc_text_add(out, ranks->count == 1 ? "rank" : "ranks");
    size_t first = 0;
    for (int shown = 0; first < ranks->count && shown < MOST_RANK_RANGES; shown++) {
        size_t last = first;
        while (last + 1 < ranks->count && ranks->items[last + 1] == ranks->items[last] + 1) last++;
        sc_text_printf(out, "%s%d", shown ? ", " : " ", ranks->items[first]);
        if (last > first) sc_text_printf(out, "-%d", ranks->items[last]);
        first = last + 1;
    }
    if (first < ranks->count) sc_text_printf(out, " and %zu more", ranks->count - first);
}

const char *sc_finding_place(sc_arena *arena, const sc_finding *finding) {
    sc_text out = {.arena = arena};
    if (finding->tensor) sc_text_printf(&out, "`%s`, ", finding->tensor);
    if (finding->token.known)
        sc_text_printf(&out, "sequence %d, position %d", finding->token.sequence, finding->token.position);
    else
        sc_text_printf(&out, "step %" PRId64 ", %s", finding->step, sc_phase_name(finding->phase));
    if (finding->ranks.count) {
        separate(&out);
        add_ranks(&out, &finding->ranks);
    }
    return sc_text_string(&out);
}

const char *sc_finding_source(sc_arena *arena, const sc_finding *finding) {
    return finding->code.count ? sc_format(arena, "; `%s`", finding->code.items[0].source) : "";
}

const char *sc_finding_numbers(sc_arena *arena, const sc_finding *finding) {
    sc_text out = {.arena = arena};
    if (isfinite(finding->error)) sc_text_printf(&out, "error %.1e", finding->error);
    if (!isnan(finding->limit) && !isinf(finding->error)) {
        separate(&out);
        sc_text_printf(&out, finding->limit == 0 ? "limit %.0f" : "limit %.1e", finding->limit);
    }
    if (!isnan(finding->factor)) {
        separate(&out);
        sc_text_printf(&out, "factor %.4g", finding->factor);
    }
    return sc_text_string(&out);
}

const char *sc_name_list(sc_arena *arena, const sc_strings *names, size_t most) {
    sc_text out = {.arena = arena};
    for (size_t i = 0; i < SC_MIN(names->count, most); i++) {
        separate(&out);
        sc_text_add(&out, names->items[i]);
    }
    if (names->count > most) sc_text_printf(&out, " and %zu more", names->count - most);
    return sc_text_string(&out);
}

sc_code_lines sc_lines_of_code(sc_arena *arena, const sc_code *code, int most, int around) {
    sc_code_lines lines = {0};
    int number = code->first, from = SC_MAX(code->from, code->line - most + 1);
    size_t indent = SIZE_MAX;
    for (char *rest = sc_printable(arena, code->text, true); rest && *code->text; number++) {
        const char *text = strsep(&rest, "\n");
        bool suspect = number >= code->from && number <= code->line;
        if (number < from - around || number > code->line + around || !*text) continue;
        indent = SC_MIN(indent, strspn(text, " "));
        SC_PUSH(arena, &lines, (sc_code_line){number, suspect, text});
    }
    SC_EACH (sc_code_line, line, &lines) line->text += indent;
    return lines;
}

const char *sc_next_step(const sc_verdict *verdict) {
    if (verdict->findings.count && verdict->findings.items[0].next) return verdict->findings.items[0].next;
    return verdict->next;
}

static void add_row(sc_arena *arena, sc_report_rows *rows, const char *label, const char *text) {
    SC_PUSH(arena, rows, (sc_report_row){label, text});
}

sc_report_rows sc_evidence_rows(sc_arena *arena, const sc_verdict *verdict) {
    sc_report_rows rows = {0};
    if (verdict->findings.count) {
        const sc_finding *first = verdict->findings.items;
        const char *numbers = sc_finding_numbers(arena, first);
        if (!strstr(verdict->summary, first->what)) add_row(arena, &rows, "seen", first->what);
        add_row(arena, &rows, "where", sc_finding_place(arena, first));
        SC_EACH (const sc_code, code, &first->code)
            SC_PUSH(arena, &rows,
                    (sc_report_row){code == first->code.items ? "source" : "inside",
                                    sc_format(arena, "`%s`, %s%s", code->source, code->role,
                                              code->from < code->line
                                                  ? sc_format(arena, " (from line %d on)", code->from)
                                                  : ""),
                                    code});
        if (first->collectives) add_row(arena, &rows, "collectives", first->collectives);
        add_row(arena, &rows, "kind",
                *numbers ? sc_format(arena, "%s (%s)", sc_kind_name(first->kind), numbers)
                         : sc_kind_name(first->kind));
        if (first->consequences)
            add_row(arena, &rows, "knock-on",
                    sc_format(arena, "%d later difference%s from it", first->consequences,
                              first->consequences == 1 ? " follows" : "s follow"));
    }
    SC_EACH (const sc_probe, probe, &verdict->probes)
        add_row(arena, &rows, probe->name,
                strstr(verdict->summary, probe->text)
                    ? sc_probe_outcome_name(probe->outcome)
                    : sc_format(arena, "%s: %s", sc_probe_outcome_name(probe->outcome), probe->text));
    SC_EACH (const sc_fact, fact, &verdict->facts) add_row(arena, &rows, fact->label, fact->text);
    SC_EACH (const sc_share, share, &verdict->shares)
        add_row(arena, &rows, share == verdict->shares.items ? "loss gap" : "",
                sc_format(arena, "%+.2e from %s", share->loss_gap, share->cause));
    if (verdict->unmatched.count)
        add_row(arena, &rows, "unmatched", sc_name_list(arena, &verdict->unmatched, MOST_NAMES));
    if (verdict->uncompared.count)
        add_row(arena, &rows, "uncompared", sc_name_list(arena, &verdict->uncompared, MOST_NAMES));
    if (verdict->switched_off.count)
        add_row(arena, &rows, "not tested", sc_name_list(arena, &verdict->switched_off, SIZE_MAX));
    return rows;
}
