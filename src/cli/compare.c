#include "check/check.h"
#include "cli/cli.h"

static const sc_flag flags[] = {{"--twin", "DIR", SC_FLAG_REPEATED, 0,
                                 "a twin of the reference, which measures its noise; may be repeated"},
                                {0}};

static sc_status run(sc_call *call, sc_error *err) {
    SC_EACH (const char *, word, &call->rest) SC_PUSH(call->arena, &call->operands, *word);
    if (call->operands.count != 2)
        return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "`shardcheck compare REF TEST`"},
                       "`compare` needs two traces, or two safetensors files");
    sc_verdict *verdict = NULL;
    SC_TRY(sc_compare_paths(call->arena, call->operands.items[0], call->operands.items[1], call->options,
                            &verdict, err));
    return sc_cli_report(call, verdict, err);
}

const sc_command sc_compare_command = {
    .name = "compare",
    .usage = "REF TEST [FLAGS]",
    .summary = "judge two traces, or two safetensors files of results that must agree",
    .examples = "shardcheck compare ref test --twin twin\n"
                "shardcheck compare one-gpu.safetensors tp2.safetensors",
    .flags = flags,
    .options_size = sizeof(sc_strings),
    .gives_verdict = true,
    .run = run};
