/* A verdict, or a failure, in each form that people and programs read. Every function appends to `out`. */
#ifndef SC_REPORT_REPORT_H
#define SC_REPORT_REPORT_H

#include "base/text.h"
#include "verdict/verdict.h"

/* The verdicts of one call: several where several tests met one reference. Never empty. */
typedef struct {
    const sc_verdict *const *items;
    size_t count;
} sc_verdicts;

void sc_report_text(sc_text *out, sc_verdicts verdicts, bool colour);
/* The gravest verdict's document. With several, `tests` lists them all. */
void sc_report_json(sc_text *out, sc_verdicts verdicts);
/* One verdict's keys, inside an object that the caller has opened. */
void sc_report_json_keys(sc_text *out, const sc_verdict *verdict);

void sc_report_html(sc_text *out, sc_verdicts verdicts);
void sc_report_junit(sc_text *out, sc_verdicts verdicts); /* only `rounding` passes */
void sc_report_markdown(sc_text *out, sc_verdicts verdicts);

void sc_report_error_text(sc_text *out, const sc_error *err, bool colour);
void sc_report_error_json(sc_text *out, const sc_error *err);
void sc_report_error_html(sc_text *out, const sc_error *err);
void sc_report_error_junit(sc_text *out, const sc_error *err);
void sc_report_error_markdown(sc_text *out, const sc_error *err);

/* `bug` comes before `setup`, then `inconclusive`, then `rounding`. */
const sc_verdict *sc_gravest(sc_verdicts verdicts);

/* Phrases that all forms of a report share. They hold users' text, which each form must escape. */
const char *sc_answer_label(sc_answer answer); /* "BUG" */
/* "`layers.1.up`, step 1, backward, ranks 0-3" */
const char *sc_finding_place(sc_arena *arena, const sc_finding *finding);
/* "; `file.py:123`", or "". */
const char *sc_finding_source(sc_arena *arena, const sc_finding *finding);
/* "error 7.1e-01, limit 2.0e-02, factor 2", or "" where no number applies. */
const char *sc_finding_numbers(sc_arena *arena, const sc_finding *finding);
/* The first `most` names and a count of the rest. */
const char *sc_name_list(sc_arena *arena, const sc_strings *names, size_t most);
/* The suspect lines, at most the last `most`, with `around` others on each side and no common indent. */
typedef struct {
    int number;
    bool suspect;
    const char *text;
} sc_code_line;
typedef SC_VEC(sc_code_line) sc_code_lines;
sc_code_lines sc_lines_of_code(sc_arena *arena, const sc_code *code, int most, int around);

typedef struct {
    const char *label, *text;
    const sc_code *code; /* lines that belong under it, or NULL */
} sc_report_row;
typedef SC_VEC(sc_report_row) sc_report_rows;
/* What stands between the summary and the next step. An empty label continues the row above. */
sc_report_rows sc_evidence_rows(sc_arena *arena, const sc_verdict *verdict);
const char *sc_next_step(const sc_verdict *verdict); /* NULL if there is none */

/* Both losses, and under them the size of their gap on a logarithmic scale. With `single`, the reference
 * alone. Plain ASCII, so that it survives a job's log file. Adds nothing for fewer than two losses. */
void sc_plot_curve(sc_text *out, const sc_curve_point *points, size_t count, bool single);

/* A header, then a row for each step. A value that is absent or not finite is an empty cell. */
void sc_curve_csv(sc_text *out, const sc_curve_point *points, size_t count);

#endif
