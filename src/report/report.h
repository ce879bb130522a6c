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

#endif
