#include "report/markup.h"
#include "report/report.h"

static void begin(sc_text *out, size_t tests, size_t failures, size_t errors) {
    sc_text_printf(
        out,
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
        "<testsuite name=\"shardcheck\" tests=\"%zu\" failures=\"%zu\" errors=\"%zu\" skipped=\"0\">\n",
        tests, failures, errors);
}

/* `element` is "failure" or "error", or NULL for a case that passed. */
static void add_case(sc_text *out, const char *name, const char *element, const char *type,
                     const char *message, const sc_text *details) {
    sc_arena *arena = out->arena;
    const char *text = sc_markup(arena, sc_text_string(details));
    sc_text_printf(out, "<testcase classname=\"shardcheck\" name=\"%s\">\n", sc_markup(arena, name));
    if (element)
        sc_text_printf(out, "<%s type=\"%s\" message=\"%s\">%s</%s>\n", element, type,
                       sc_markup(arena, message), text, element);
    else
        sc_text_printf(out, "<system-out>%s</system-out>\n", text);
    sc_text_add(out, "</testcase>\n");
}

static void end(sc_text *out) { sc_text_add(out, "</testsuite>\n</testsuites>\n"); }

void sc_report_junit(sc_text *out, sc_verdicts verdicts) {
    size_t failures = 0;
    for (size_t i = 0; i < verdicts.count; i++) failures += !sc_is_clean(verdicts.items[i]->answer);
    begin(out, verdicts.count, failures, 0);
    for (size_t i = 0; i < verdicts.count; i++) {
        const sc_verdict *verdict = verdicts.items[i];
        sc_text details = {.arena = out->arena};
        sc_report_text(&details, (sc_verdicts){&verdict, 1}, false);
        add_case(out, verdict->test ? verdict->test : "test", sc_is_clean(verdict->answer) ? NULL : "failure",
                 sc_answer_name(verdict->answer), verdict->summary, &details);
    }
    end(out);
}

void sc_report_error_junit(sc_text *out, const sc_error *err) {
    sc_text details = {.arena = out->arena};
    sc_report_error_text(&details, err, false);
    begin(out, 1, 0, 1);
    add_case(out, "no verdict", "error", "error", err->message, &details);
    end(out);
}
