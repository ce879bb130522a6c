#include "cli/cli.h"
#include "report/overview.h"
#include "trace/replica_log.h"

static const sc_flag flags[] = {{"--tensors", NULL, SC_FLAG_SWITCH, 0, "list every recorded tensor"}, {0}};

static sc_status run(sc_call *call, sc_error *err) {
    sc_strings_add(call->arena, &call->operands, &call->rest);
    if (call->operands.count != 1)
        return sc_refuse(err, "`shardcheck show shardcheck-out/ref`", "`show` needs one trace");
    if (sc_holds_replica_logs(call->arena, call->operands.items[0]))
        return sc_cli_report_replicas(call, call->operands.items[0], err);
    const bool *tensors = call->options;
    sc_trace *trace = NULL;
    SC_TRY(sc_trace_open(call->arena, call->operands.items[0], &trace, err));
    SC_TRY(sc_trace_verify(trace, err));
    sc_text out = {.arena = call->arena};
    if (call->json)
        sc_overview_json(&out, trace, *tensors);
    else
        sc_overview_text(&out, trace, *tensors);
    sc_emit(&call->out, sc_text_string(&out));
    return SC_OK;
}

const sc_command sc_show_command = {
    .name = "show",
    .usage = "TRACE [FLAGS]",
    .summary = "check that a trace is whole, and say what it holds",
    .examples = "shardcheck show shardcheck-out/test\nshardcheck show shardcheck-out/ref --tensors",
    .flags = flags,
    .options_size = sizeof(bool),
    .run = run};
