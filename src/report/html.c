#include <math.h>

#include "report/markup.h"
#include "report/report.h"

enum { MOST_ITEMS = 100, MOST_CODE_LINES = 17, LINES_AROUND = 2 };

static void add_term(sc_text *out, const char *term, const char *html) {
    if (*html) sc_text_printf(out, "<dt>%s</dt><dd>%s</dd>\n", sc_markup(out->arena, term), html);
}

static const char *code(sc_arena *arena, const char *text) {
    return text ? sc_format(arena, "<code>%s</code>", sc_markup(arena, text)) : "";
}

static const char *listing(sc_arena *arena, const sc_code *shown) {
    sc_text out = {.arena = arena};
    sc_code_lines lines = sc_lines_of_code(arena, shown, MOST_CODE_LINES, LINES_AROUND);
    SC_EACH (const sc_code_line, line, &lines)
        sc_text_printf(&out, "<%s><i>%4d %s</i> %s</%s>", line->suspect ? "mark" : "span", line->number,
                       line->suspect ? "&gt;" : "|", sc_markup(arena, line->text),
                       line->suspect ? "mark" : "span");
    return lines.count ? sc_format(arena, "<pre class=\"code\">%s</pre>", out.data) : "";
}

static void add_header(sc_text *out, const sc_verdict *verdict, const char *context) {
    sc_arena *arena = out->arena;
    sc_text_printf(out,
                   "<header class=\"%s\"><div>%s <span class=\"soft\">%s</span></div>\n<h1>%s</h1>\n<dl>",
                   sc_answer_name(verdict->answer), sc_html_badge(arena, verdict->answer), context,
                   sc_html_prose(arena, verdict->summary));
    sc_report_rows rows = sc_evidence_rows(arena, verdict);
    SC_EACH (const sc_report_row, row, &rows)
        add_term(out, row->label,
                 sc_format(arena, "%s%s", sc_html_prose(arena, row->text),
                           row->code ? listing(arena, row->code) : ""));
    if (sc_next_step(verdict))
        add_term(out, "next", sc_format(arena, "<b>%s</b>", sc_html_prose(arena, sc_next_step(verdict))));
    add_term(out, "reference", code(arena, verdict->ref));
    add_term(out, "test", code(arena, verdict->test));
    sc_text_add(out, "</dl></header>\n");
}

static void add_findings(sc_text *out, const sc_verdict *verdict, bool set_up, const char *heading) {
    sc_arena *arena = out->arena;
    size_t count = 0;
    SC_EACH (const sc_finding, finding, &verdict->findings) {
        bool in_header = finding == verdict->findings.items && !set_up;
        if ((finding->answer == SC_SETUP) != set_up || in_header || count++ >= MOST_ITEMS) continue;
        if (count == 1)
            sc_text_printf(out, "<h2>%s</h2>\n<table><tr><th>Class<th>What was seen<th>Next</tr>\n", heading);
        sc_text_printf(out, "<tr><td>%s<td>%s<div class=\"soft\">%s; %s%s. %s</div><td>%s</tr>\n",
                       sc_html_badge(arena, finding->answer), sc_html_prose(arena, finding->what),
                       code(arena, sc_kind_name(finding->kind)),
                       sc_html_prose(arena, sc_finding_place(arena, finding)),
                       sc_html_prose(arena, sc_finding_source(arena, finding)),
                       sc_finding_numbers(arena, finding), sc_html_prose(arena, finding->next));
    }
    if (count) sc_text_add(out, "</table>\n");
    if (count > MOST_ITEMS)
        sc_text_printf(out, "<p>And %zu more; <code>--json</code> lists them.</p>\n", count - MOST_ITEMS);
}

/* The checks that a reader would ask for. The others look for harmless reasons. */
static const struct {
    const char *check, *what;
} subjects[] = {{"start", "the starting weights"},
                {"precision", "the precision"},
                {"module_settings", "the modules' settings"},
                {"optimizers", "the optimizers' settings"},
                {"batch", "the batches"},
                {"labels", "the labels and masks"},
                {"loss", "the loss"},
                {"gradients", "the gradients"},
                {"blocks", "each block alone"},
                {"updates", "the updates"},
                {"copies", "the ranks' copies of each weight"},
                {"state", "buffers and untrained weights"},
                {"outputs", "the outputs of inference"}};

static void add_checks(sc_text *out, const sc_verdict *verdict, sc_outcome outcome, const char *label) {
    sc_strings names = {0};
    for (size_t i = 0; i < SC_COUNT(subjects); i++)
        SC_EACH (const sc_check_outcome, check, &verdict->checks)
            if (check->outcome == outcome && sc_equal(check->name, subjects[i].check))
                SC_PUSH(out->arena, &names, subjects[i].what);
    if (names.count)
        sc_text_printf(out, "<li>%s: %s.\n", label, sc_name_list(out->arena, &names, MOST_ITEMS));
}

static void add_compared(sc_text *out, const sc_verdict *verdict) {
    sc_text items = {.arena = out->arena};
    add_checks(&items, verdict, SC_FAILED, "<b class=\"bug\">&#10007; Failed</b>");
    add_checks(&items, verdict, SC_PASSED, "<b class=\"rounding\">&#10003; Passed</b>");
    if (verdict->curve.count)
        sc_text_printf(&items, "<li>Steps: %lld to %lld were recorded.\n",
                       (long long)verdict->curve.items[0].step,
                       (long long)verdict->curve.items[verdict->curve.count - 1].step);
    if (verdict->parameter_coverage > 0)
        sc_text_printf(&items, "<li>Weights: %g%% of the reference's values were found in the test.\n",
                       floor(verdict->parameter_coverage * 1000) / 10);
    if (items.size) sc_text_printf(out, "<h2>What was compared</h2>\n<ul>%s</ul>\n", items.data);
}

static void add_limits(sc_text *out, const sc_verdict *verdict) {
    sc_arena *arena = out->arena;
    sc_text_add(out, "<h2>What was not compared</h2>\n<ul>");
    if (sc_equal(verdict->evidence, "logs"))
        sc_text_add(out, "<li>Anything but the logged values.\n");
    else if (sc_equal(verdict->evidence, "sketches"))
        sc_text_add(out, "<li>Single elements: the tensors were compared as sketches.\n");
    if (verdict->parameter_coverage < 1)
        sc_text_printf(out, "<li>%g%% of the parameters.\n",
                       ceil((1 - verdict->parameter_coverage) * 1000) / 10);
    if (verdict->curve.count && !sc_equal(verdict->evidence, "logs"))
        sc_text_add(out, "<li>Later steps, and code that these did not reach.\n");
    if (verdict->unmatched.count)
        sc_text_printf(out, "<li>Unmatched: %s\n",
                       code(arena, sc_name_list(arena, &verdict->unmatched, MOST_ITEMS)));
    if (verdict->switched_off.count)
        sc_text_printf(out, "<li>Pinned, and so not tested: %s\n",
                       sc_html_prose(arena, sc_name_list(arena, &verdict->switched_off, MOST_ITEMS)));
    if (verdict->uncompared.count)
        sc_text_printf(out, "<li>Not shown to agree: %s\n",
                       code(arena, sc_name_list(arena, &verdict->uncompared, MOST_ITEMS)));
    add_checks(out, verdict, SC_NOT_TESTED, "Did not apply, or came after the first difference");
    for (size_t i = 0; i < SC_MIN(verdict->notes.count, MOST_ITEMS); i++)
        sc_text_printf(out, "<li>%s\n", sc_html_prose(arena, verdict->notes.items[i]));
    if (verdict->notes.count > MOST_ITEMS)
        sc_text_printf(out, "<li>And %zu more notes.\n", verdict->notes.count - MOST_ITEMS);
    sc_text_add(out, "</ul>\n");
}

static void add_verdict(sc_text *out, const sc_verdict *verdict, const char *id, const char *context) {
    sc_text_printf(out, "<section id=\"%s\">", id);
    add_header(out, verdict, context);
    const char *aligned_id = sc_format(out->arena, "%s-aligned", id);
    if (verdict->after_alignment)
        sc_text_printf(out, "<p><a href=\"#%s\">After alignment</a>: %s %s</p>\n", aligned_id,
                       sc_html_badge(out->arena, verdict->after_alignment->answer),
                       sc_html_prose(out->arena, verdict->after_alignment->summary));
    sc_html_readings(out, verdict);
    sc_html_heat_map(out, verdict->heat_map);
    sc_html_curves(out, verdict->curve.items, verdict->curve.count);
    add_findings(out, verdict, true, "Set-up differences");
    add_findings(out, verdict, false, "Other findings");
    add_compared(out, verdict);
    add_limits(out, verdict);
    sc_text_add(out, "</section>\n");
    if (verdict->after_alignment)
        add_verdict(out, verdict->after_alignment, aligned_id,
                    "after alignment, with the set-up pinned to the reference's");
}

static void add_index(sc_text *out, sc_verdicts verdicts) {
    sc_arena *arena = out->arena;
    sc_text_printf(out, "<section><h1>%zu tests against one reference</h1><table>\n", verdicts.count);
    for (size_t i = 0; i < verdicts.count; i++) {
        const sc_verdict *verdict = verdicts.items[i];
        sc_text_printf(out, "<tr><td>%s<td><a href=\"#test%zu\">%s</a><div>%s</div></tr>\n",
                       sc_html_badge(arena, verdict->answer), i + 1, code(arena, verdict->test),
                       sc_html_prose(arena, verdict->summary));
    }
    sc_text_add(out, "</table></section>\n");
}

void sc_report_html(sc_text *out, sc_verdicts verdicts) {
    sc_html_begin(out, sc_answer_name(sc_gravest(verdicts)->answer));
    if (verdicts.count > 1) add_index(out, verdicts);
    for (size_t i = 0; i < verdicts.count; i++)
        add_verdict(out, verdicts.items[i], sc_format(out->arena, "test%zu", i + 1),
                    verdicts.count > 1 ? sc_format(out->arena, "test %zu", i + 1) : "");
    sc_html_end(out);
}

void sc_report_error_html(sc_text *out, const sc_error *err) {
    sc_text text = {.arena = out->arena};
    sc_report_error_text(&text, err, false);
    sc_html_begin(out, "no verdict");
    sc_text_printf(out, "<header><h1>There is no verdict</h1><pre>%s</pre></header>\n",
                   sc_markup(out->arena, text.data));
    sc_html_end(out);
}
