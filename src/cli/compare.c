#include "check/check.h"
#include "cli/cli.h"

typedef struct {
    sc_strings twins;
    double resolution;
    const char *map;
} options;

static const sc_flag flags[] = {
    {"--twin", "DIR", SC_FLAG_REPEATED, offsetof(options, twins),
     "a twin of the reference, which measures its noise; may be repeated"},
    {"--resolution", "SHARE", SC_FLAG_NUMBER, offsetof(options, resolution),
     "`inconclusive` unless every limit is this tight, such as 0.02"},
    {"--map", "FILE", SC_FLAG_STRING, offsetof(options, map),
     "which of the test's weights is what in the reference, where that is not found"},
    {0}};

static sc_status run(sc_call *call, sc_error *err) {
    const options *given = call->options;
    sc_strings_add(call->arena, &call->operands, &call->rest);
    if (call->operands.count != 2)
        return sc_refuse(err, "`shardcheck compare REF TEST`",
                         "`compare` needs two traces, or two checkpoints");
    sc_verdict *verdict = NULL;
    SC_TRY(sc_compare_paths(call->arena, call->operands.items[0], call->operands.items[1], &given->twins,
                            given->map, given->resolution, &verdict, err));
    return sc_cli_report(call, verdict, err);
}

const sc_command sc_compare_command = {
    .name = "compare",
    .usage = "REF TEST [FLAGS]",
    .summary = "judge two traces, or two checkpoints or files of results that must agree",
    .examples = "shardcheck compare ref test --twin twin\n"
                "shardcheck compare one-gpu.safetensors tp2.safetensors\n"
                "shardcheck compare checkpoints/step-1000 exported-model",
    .flags = flags,
    .options_size = sizeof(options),
    .gives_verdict = true,
    .run = run};
