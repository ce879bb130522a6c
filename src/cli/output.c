#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"
#include "report/report.h"

bool sc_cli_colour(int file) {
    const char *refusal = getenv("NO_COLOR");
    return isatty(file) && !(refusal && *refusal) && !sc_equal(getenv("TERM"), "dumb");
}

static void free_verdict(void *verdict) { sc_verdict_free(verdict); }

sc_status sc_cli_report_all(sc_call *call, sc_verdict *const *verdicts, size_t count, sc_error *err) {
    (void)err;
    for (size_t i = 0; i < count; i++) sc_arena_defer(call->arena, free_verdict, verdicts[i]);
    const sc_verdicts all = {(const sc_verdict *const *)verdicts, count};
    sc_text out = {.arena = call->arena};
    if (call->json) sc_report_json(&out, all);
    else sc_report_text(&out, all, sc_cli_colour(STDOUT_FILENO));
    sc_emit(&call->out, sc_text_string(&out));
    call->exit_code = (int)sc_gravest(all)->answer;
    return SC_OK;
}

sc_status sc_cli_report(sc_call *call, sc_verdict *verdict, sc_error *err) {
    return sc_cli_report_all(call, &verdict, 1, err);
}
