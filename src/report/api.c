/* The public calls that read a verdict. */
#include "report/report.h"

sc_answer sc_verdict_answer(const sc_verdict *verdict) { return verdict->answer; }

const char *sc_verdict_summary(const sc_verdict *verdict) { return verdict->summary; }

typedef struct {
    const sc_verdict *verdict;
    sc_report_format format;
    sc_text out;
} rendering;

static sc_status render(void *context, sc_error *err) {
    rendering *self = context;
    const sc_verdicts one = {&self->verdict, 1};
    switch (self->format) {
    case SC_REPORT_TEXT: sc_report_text(&self->out, one, false); return SC_OK;
    case SC_REPORT_JSON: sc_report_json(&self->out, one); return SC_OK;
    case SC_REPORT_HTML: sc_report_html(&self->out, one); return SC_OK;
    case SC_REPORT_JUNIT: sc_report_junit(&self->out, one); return SC_OK;
    case SC_REPORT_MARKDOWN: sc_report_markdown(&self->out, one); return SC_OK;
    }
    return sc_fail(err, SC_ERR_USAGE, NULL, "there is no report format %d", (int)self->format);
}

sc_status sc_verdict_report(const sc_verdict *verdict, sc_report_format format, sc_sink out, sc_error *err) {
    if (!verdict) return sc_fail(err, SC_ERR_USAGE, NULL, "sc_verdict_report() needs a verdict");
    sc_arena arena = {0};
    rendering self = {verdict, format, {.arena = &arena}};
    sc_status status = sc_guard(render, &self, err);
    if (status == SC_OK) sc_emit(&out, sc_text_string(&self.out));
    sc_arena_free(&arena);
    return status;
}
