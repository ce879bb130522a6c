#include <string.h>

#include "report/report.h"

enum { WIDTH = 110, LABEL_WIDTH = 12, MOST_FINDINGS = 5, MOST_NOTES = 6, MOST_CODE_LINES = 12 };

static const char *const RED = "1;31", *const BLUE = "1;34", *const DIM = "2";

typedef struct {
    sc_text *out;
    bool colour;
} screen;

static void paint(const screen *to, const char *style, const char *text) {
    if (to->colour)
        sc_text_printf(to->out, "\x1b[%sm%s\x1b[0m", style, text);
    else
        sc_text_add(to->out, text);
}

/* Ends the line that stands at column `indent`. Words in backticks stay together, so that they can be copied.
 */
static void wrap(const screen *to, size_t indent, const char *users_text) {
    const char *text = sc_printable(to->out->arena, users_text ? users_text : "", false);
    for (size_t column = indent; *text;) {
        size_t length = 0;
        for (bool quoted = false; text[length] && (quoted || text[length] != ' '); length++)
            if (text[length] == '`') quoted = !quoted && strchr(text + length + 1, '`');
        if (column > indent && column + 1 + length > WIDTH) {
            sc_text_printf(to->out, "\n%*s", (int)indent, "");
            column = indent;
        } else if (column > indent) {
            sc_text_add(to->out, " ");
            column++;
        }
        sc_text_append(to->out, text, length);
        column += length;
        text += length + (text[length] == ' ');
    }
    sc_text_add(to->out, "\n");
}

static void row(const screen *to, const char *label, const char *text) {
    sc_arena *arena = to->out->arena;
    const char *padded = sc_format(arena, "  %-*s ", LABEL_WIDTH - 1, sc_printable(arena, label, false));
    paint(to, DIM, padded);
    wrap(to, strlen(padded), text);
}

static void show_code(const screen *to, const sc_code *code) {
    sc_arena *arena = to->out->arena;
    sc_code_lines lines = sc_lines_of_code(arena, code, MOST_CODE_LINES, 0);
    SC_EACH (const sc_code_line, line, &lines) {
        paint(to, BLUE, sc_format(arena, "%*d |", LABEL_WIDTH + 6, line->number));
        sc_text_printf(to->out, " %s\n", line->text);
    }
}

static void headline(const screen *to, const sc_verdict *verdict) {
    static const char *const styles[] = {[SC_ROUNDING] = "1;32",
                                         [SC_BUG] = "1;31",
                                         [SC_SETUP] = "1;33",
                                         [SC_INCONCLUSIVE] = "1;36",
                                         [SC_CONSISTENT] = "1;32"};
    paint(to, styles[verdict->answer], sc_answer_label(verdict->answer));
    sc_text_printf(to->out, ": %s\n", sc_printable(to->out->arena, verdict->summary, false));
}

static void other_findings(const screen *to, const sc_verdict *verdict) {
    sc_arena *arena = to->out->arena;
    size_t shown = SC_MIN(verdict->findings.count, MOST_FINDINGS);
    for (size_t i = 1; i < shown; i++) {
        const sc_finding *finding = &verdict->findings.items[i];
        row(to,
            sc_format(arena, "also %s",
                      finding->answer == SC_INCONCLUSIVE ? "" : sc_answer_name(finding->answer)),
            sc_format(arena, "%s (%s; %s%s)", finding->what, sc_kind_name(finding->kind),
                      sc_finding_place(arena, finding), sc_finding_source(arena, finding)));
        if (finding->next && !sc_equal(finding->next, finding[-1].next))
            row(to, "", sc_format(arena, "next: %s", finding->next));
    }
    if (verdict->findings.count > shown)
        row(to, "also", sc_format(arena, "%zu more; `--json` lists them", verdict->findings.count - shown));
}

static void notes(const screen *to, const sc_verdict *verdict, const sc_verdict *told) {
    size_t count = 0;
    SC_EACH (const char *, note, &verdict->notes)
        if (!(told && sc_strings_hold(&told->notes, *note)) && count++ < MOST_NOTES) row(to, "note", *note);
    if (count > MOST_NOTES)
        row(to, "note", sc_format(to->out->arena, "%zu more; `--json` lists them", count - MOST_NOTES));
}

/* `outer` is the verdict that this one is the pinned rerun of; what it said is not said again. */
static void body(const screen *to, const sc_verdict *verdict, const sc_verdict *outer) {
    headline(to, verdict);
    sc_report_rows rows = sc_evidence_rows(to->out->arena, verdict);
    bool same_bug = outer && outer->answer == SC_BUG && verdict->answer == SC_BUG;
    sc_report_rows told = same_bug ? sc_evidence_rows(to->out->arena, outer) : rows;
    SC_EACH (const sc_report_row, each, &rows) {
        if (same_bug && each < rows.items + told.count &&
            sc_equal(each->text, told.items[each - rows.items].text))
            continue;
        row(to, each->label, each->text);
        if (each->code) show_code(to, each->code);
    }
    const char *next = sc_next_step(verdict);
    if (next && !(outer && sc_equal(next, sc_next_step(outer)))) row(to, "next", next);
    other_findings(to, verdict);
    notes(to, verdict, outer);
    if (!verdict->after_alignment) return;
    sc_text_add(to->out, "\nAfter alignment, with the set-up pinned to the reference's:\n");
    body(to, verdict->after_alignment, verdict);
}

void sc_report_text(sc_text *out, sc_verdicts verdicts, bool colour) {
    const screen to = {out, colour};
    for (size_t i = 0; i < verdicts.count; i++) {
        const sc_verdict *verdict = verdicts.items[i];
        if (verdicts.count > 1)
            sc_text_printf(out, "%sTest %zu of %zu: %s\n", i ? "\n" : "", i + 1, verdicts.count,
                           sc_printable(out->arena, verdict->test ? verdict->test : "", false));
        body(&to, verdict, NULL);
    }
}

static void excerpt(const screen *to, const sc_error *err) {
    sc_arena *arena = to->out->arena;
    const char *number = err->line ? sc_format(arena, "%2ld", err->line) : "  ";
    for (const char *line = sc_printable(arena, err->excerpt, true); *line;) {
        size_t length = strcspn(line, "\n");
        paint(to, BLUE, sc_format(arena, "%s |", number));
        sc_text_printf(to->out, "%s%.*s\n", length ? " " : "", (int)length, line);
        number = sc_format(arena, "%*s", (int)strlen(number), "");
        line += length + (line[length] == '\n');
    }
    if (!err->line || err->column < 1 || (size_t)err->column > strlen(err->excerpt) + 1) return;
    paint(to, BLUE, sc_format(arena, "%s |", number));
    paint(to, RED, sc_format(arena, " %*s", (int)err->column, "^"));
    sc_text_add(to->out, "\n");
}

void sc_report_error_text(sc_text *out, const sc_error *err, bool colour) {
    const screen to = {out, colour};
    paint(&to, RED, "error");
    sc_text_printf(out, ": %s\n", sc_printable(out->arena, err->message, false));
    if (*err->file) {
        paint(&to, BLUE, "  --> ");
        sc_text_add(out, sc_printable(out->arena, err->file, false));
        if (err->line) sc_text_printf(out, ":%ld", err->line);
        if (err->line && err->column) sc_text_printf(out, ":%ld", err->column);
        sc_text_add(out, "\n");
    }
    if (*err->excerpt) excerpt(&to, err);
    if (!*err->hint) return;
    paint(&to, BLUE, "   = ");
    sc_text_printf(out, "help: %s\n", sc_printable(out->arena, err->hint, false));
}
