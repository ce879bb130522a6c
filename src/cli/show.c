#include "audit/judge.h"
#include "check/alignment.h"
#include "cli/cli.h"
#include "report/overview.h"
#include "trace/replica_log.h"

typedef struct {
    bool tensors, alignment;
    const char *map;
} options;

static const sc_flag flags[] = {
    {"--tensors", NULL, SC_FLAG_SWITCH, offsetof(options, tensors), "list every recorded tensor"},
    {"--alignment", NULL, SC_FLAG_SWITCH, offsetof(options, alignment),
     "for the folder of a `check`, or two traces: which weight was matched with what"},
    {"--map", "FILE", SC_FLAG_STRING, offsetof(options, map),
     "with `--alignment`: try this map, without running anything"},
    {0}};

static sc_status show_alignment(sc_call *call, const options *given, sc_error *err) {
    if (!given->alignment || given->tensors || call->operands.count < 1 || call->operands.count > 2)
        return sc_refuse(err, "`shardcheck show --alignment shardcheck-out [--map FILE]`", "%s",
                         !given->alignment ? "`--map` goes with `--alignment`"
                         : given->tensors
                             ? "`--alignment` does not go with `--tensors`"
                             : "`show --alignment` needs the folder of a `check`, or two traces");
    sc_text out = {.arena = call->arena};
    SC_TRY(sc_show_alignment(&call->operands, given->map, call->json, &out, err));
    sc_emit(&call->out, sc_text_string(&out));
    return SC_OK;
}

static sc_status run(sc_call *call, sc_error *err) {
    const options *given = call->options;
    sc_strings_add(call->arena, &call->operands, &call->rest);
    if (given->alignment || given->map) return show_alignment(call, given, err);
    if (call->operands.count != 1)
        return sc_refuse(err, "`shardcheck show shardcheck-out/ref`", "`show` needs one trace");
    if (sc_holds_audit(call->arena, call->operands.items[0])) {
        sc_verdict *verdict = NULL;
        SC_TRY(sc_judge_audit(call->operands.items[0], &verdict, NULL, err));
        return sc_cli_report(call, verdict, err);
    }
    if (sc_holds_replica_logs(call->arena, call->operands.items[0]))
        return sc_cli_report_replicas(call, call->operands.items[0], err);
    sc_trace *trace = NULL;
    SC_TRY(sc_trace_open(call->arena, call->operands.items[0], &trace, err));
    SC_TRY(sc_trace_verify(trace, err));
    sc_text out = {.arena = call->arena};
    if (call->json)
        sc_overview_json(&out, trace, given->tensors);
    else
        sc_overview_text(&out, trace, given->tensors);
    sc_emit(&call->out, sc_text_string(&out));
    return SC_OK;
}

const sc_command sc_show_command = {
    .name = "show",
    .usage = "TRACE [FLAGS]",
    .summary = "check that a trace is whole, and say what it holds",
    .examples = "shardcheck show shardcheck-out/test\nshardcheck show shardcheck-out/ref --tensors\n"
                "shardcheck show --alignment shardcheck-out",
    .flags = flags,
    .options_size = sizeof(options),
    .run = run};
