/* Lists and no tables, since a `|` in users' text would end a cell even inside code. */
#include <string.h>

#include "report/report.h"

enum { MOST_ITEMS = 20, MOST_CODE_LINES = 12 };
static const char WORD_JOINER[] = "&#8288;"; /* invisible, and no mention or link spans it */

static void add_code(sc_text *out, const char *text, size_t size) {
    size_t longest = 0;
    for (size_t i = 0, run = 0; i < size; i++) {
        run = text[i] == '`' ? run + 1 : 0;
        longest = SC_MAX(longest, run);
    }
    char *fence = memset(sc_alloc(out->arena, longest + 2, 1), '`', longest + 1);
    const char *gap = longest || !size ? " " : "";
    if (out->size && out->data[out->size - 1] == '`')
        sc_text_add(out, " "); /* or two spans would run into one */
    sc_text_printf(out, "%s%s%.*s%s%s", fence, gap, (int)size, text, gap, fence);
}

/* Words in backticks stay code. Everything else loses its meaning as markup, a link or a mention. */
static void add_prose(sc_text *out, const char *users_text) {
    for (const char *at = sc_printable(out->arena, users_text ? users_text : "", false); *at; at++) {
        const char *close = *at == '`' ? strchr(at + 1, '`') : NULL;
        if (close) {
            add_code(out, at + 1, (size_t)(close - at - 1));
            at = close;
            continue;
        }
        if (strchr("\\`*_[]<>#|~&$!@", *at)) sc_text_add(out, "\\");
        sc_text_append(out, at, 1);
        if (*at == '@' || sc_starts_with(at, "://") || sc_starts_with(at, "www."))
            sc_text_add(out, WORD_JOINER);
    }
}

static void add_label(sc_text *out, const char *label) {
    sc_text_add(out, "- **");
    add_prose(out, *label ? label : "and");
    sc_text_add(out, ":** ");
}

static void add_item(sc_text *out, const char *label, const char *text) {
    if (!text) return;
    add_label(out, label);
    add_prose(out, text);
    sc_text_add(out, "\n");
}

static void add_command(sc_text *out, const char *label, const char *command) {
    if (!command) return;
    command = sc_printable(out->arena, command, false);
    add_label(out, label);
    add_code(out, command, strlen(command));
    sc_text_add(out, "\n");
}

/* Indented, so that no text can end the block. */
static void add_lines(sc_text *out, const sc_code *code) {
    sc_code_lines lines = sc_lines_of_code(out->arena, code, MOST_CODE_LINES, 0);
    SC_EACH (const sc_code_line, line, &lines)
        sc_text_printf(out, "%s      %4d | %s\n", line == lines.items ? "\n" : "", line->number, line->text);
}

static void add_verdict(sc_text *out, const sc_verdict *verdict, bool aligned) {
    sc_arena *arena = out->arena;
    sc_text_printf(out, "%s%s: ", aligned ? "#### After alignment, " : "### ",
                   sc_answer_label(verdict->answer));
    add_prose(out, verdict->summary);
    sc_text_add(out, "\n\n");
    if (!aligned) add_command(out, "reference", verdict->ref);
    if (!aligned) add_command(out, "test", verdict->test);
    sc_report_rows rows = sc_evidence_rows(arena, verdict);
    SC_EACH (const sc_report_row, row, &rows) {
        add_item(out, row->label, row->text);
        if (row->code) add_lines(out, row->code);
    }
    add_item(out, "next", sc_next_step(verdict));
    for (size_t i = 1; i < SC_MIN(verdict->findings.count, MOST_ITEMS); i++) {
        const sc_finding *finding = &verdict->findings.items[i];
        add_item(out, sc_format(arena, "also %s", sc_answer_name(finding->answer)),
                 sc_format(arena, "%s (%s%s); next: %s", finding->what, sc_finding_place(arena, finding),
                           sc_finding_source(arena, finding), finding->next ? finding->next : "-"));
    }
    for (size_t i = 0; i < SC_MIN(verdict->notes.count, MOST_ITEMS); i++)
        add_item(out, "note", verdict->notes.items[i]);
    if (verdict->findings.count > MOST_ITEMS || verdict->notes.count > MOST_ITEMS)
        add_item(out, "more", "`--json` lists the rest");
    sc_text_add(out, "\n");
    if (verdict->after_alignment) add_verdict(out, verdict->after_alignment, true);
}

void sc_report_markdown(sc_text *out, sc_verdicts verdicts) {
    for (size_t i = 0; i < verdicts.count; i++) add_verdict(out, verdicts.items[i], false);
}

void sc_report_error_markdown(sc_text *out, const sc_error *err) {
    sc_text text = {.arena = out->arena};
    sc_report_error_text(&text, err, false);
    sc_text_add(out, "### No verdict\n\n");
    for (const char *line = text.data; *line; line = strchr(line, '\n') + 1)
        sc_text_printf(out, "    %.*s\n", (int)strcspn(line, "\n"), line);
}
