/* A server cannot be made to decode given tokens, so it goes first, and the reference reads what it sampled.
 */
#include "check/server.h"

#include <inttypes.h>

#include "launch/ahead.h"

enum { LAUNCHES = 3, MOST_SAMPLED = 4096 };

static sc_status refuse_misuse(const sc_server_check *given, sc_error *err) {
    static const char *const types[] = {"fp32", "fp16", "bf16"};
    if (strchr(given->address, '@'))
        return sc_refuse(err, "put the server's key in SHARDCHECK_API_KEY, which no report shows",
                         "the address holds a name or a password");
    if (given->dtype && !sc_strings_hold(SC_STRINGS_OF(types), given->dtype))
        return sc_refuse(err, "use `fp32`, `fp16` or `bf16`", "`--dtype` cannot be `%s`", given->dtype);
    if (!(given->top_p > 0 && given->top_p <= 1))
        return sc_refuse(err, "1 cuts off nothing", "`--top-p` must be above 0 and at most 1, not %g",
                         given->top_p);
    if (given->tokens < 2 || given->tokens > MOST_SAMPLED)
        return sc_refuse(err, "decoding begins with the second", "`--tokens` must be from 2 to %d",
                         MOST_SAMPLED);
    return SC_OK;
}

static sc_text program(const sc_launcher *launcher, const sc_server_check *given, const char *name) {
    sc_arena *arena = launcher->arena;
    sc_text command = {.arena = arena};
    sc_text_printf(&command, "%s %s", sc_shell_quote(arena, given->python),
                   sc_shell_quote(arena, sc_format(arena, "%s/shardcheck/servers/%s",
                                                   launcher->runtime.python_path, name)));
    return command;
}

static const char *asking(const sc_launcher *launcher, const sc_server_check *given) {
    const char *const flags[][2] = {{"address", given->address},
                                    {"model", given->model},
                                    {"text", given->text},
                                    {"served-as", given->served_as},
                                    {"dtype", given->dtype}};
    sc_text command = program(launcher, given, "ask.py");
    for (size_t i = 0; i < SC_COUNT(flags); i++)
        if (flags[i][1])
            sc_text_printf(&command, " --%s=%s", flags[i][0], sc_shell_quote(launcher->arena, flags[i][1]));
    sc_text_printf(&command, " --tokens=%" PRId64 " --top-p=%g", given->tokens, given->top_p);
    return command.data;
}

sc_status sc_check_server(sc_arena *arena, const sc_server_check *given, sc_verdict **out, sc_error *err) {
    SC_TRY(refuse_misuse(given, err));
    sc_launcher launcher __attribute__((cleanup(sc_ahead_drop))) = {.arena = arena,
                                                                    .progress = given->progress,
                                                                    .interrupt = given->interrupt,
                                                                    .timeout = given->timeout,
                                                                    .planned = LAUNCHES};
    SC_TRY(sc_workspace_open(arena, given->output, false, &launcher.workspace, err));
    SC_TRY(sc_workspace_clear(launcher.workspace, &(sc_strings){0}, err));
    SC_TRY(sc_runtime_install(launcher.workspace, &launcher.runtime, err));
    sc_plan plan = {.steps = 1, .steer = true, .trace = "full"};
    sc_trace *test = NULL;
    SC_TRY(sc_launch(&launcher, "test", "the server", asking(&launcher, given), plan, &test, err));
    sc_text scoring = program(&launcher, given, "score.py");
    const char *const arguments[] = {given->model, given->device, test->folder};
    for (size_t i = 0; i < SC_COUNT(arguments); i++)
        sc_text_printf(&scoring, " %s", sc_shell_quote(arena, arguments[i]));
    sc_baseline baseline;
    sc_follow_up asks;
    SC_TRY(sc_baseline_record(&launcher, "", scoring.data, plan, 1, (sc_next_test){0}, &baseline, err));
    SC_TRY(sc_baseline_judge(&baseline, test, out, &asks, err));
    sc_verdict *verdict = *out;
    verdict->ref = sc_strdup(&verdict->arena, given->model);
    verdict->test = sc_strdup(&verdict->arena, given->address);
    SC_EACH (sc_finding, finding, &verdict->findings)
        if (finding->kind == SC_KIND_WIDE_LIMITS)
            finding->next = "start the server in a wider type, and name that with `--dtype`";
        else if (finding->kind == SC_KIND_UNEXPLAINED && finding->effect == SC_MISMATCH)
            finding->next = "see that the server has loaded these very weights, with the same settings, and "
                            "quantises neither them nor its cache";
    return asks.other_rotary ? sc_try_other_rotary(&launcher, &baseline, test, verdict, err) : SC_OK;
}
