#include "check/server.h"
#include "cli/cli.h"

static const sc_server_check defaults = {
    .python = "python3", .device = "cpu", .output = "shardcheck-out", .tokens = 24, .top_p = 0.9};

static const sc_flag flags[] = {
    {"--model", "DIR", SC_FLAG_STRING, offsetof(sc_server_check, model),
     "the reference: a Hugging Face folder, or a name in the hub's cache"},
    {"--text", "FILE", SC_FLAG_STRING, offsetof(sc_server_check, text),
     "prompts, one a line (default: three short ones)"},
    {"--tokens", "N", SC_FLAG_INTEGER, offsetof(sc_server_check, tokens),
     "how many the server samples after each (default 24)"},
    {"--top-p", "SHARE", SC_FLAG_NUMBER, offsetof(sc_server_check, top_p), "and from how much (default 0.9)"},
    {"--dtype", "TYPE", SC_FLAG_STRING, offsetof(sc_server_check, dtype),
     "the server's narrowest type, its cache included: fp32, fp16 or bf16"},
    {"--served-as", "NAME", SC_FLAG_STRING, offsetof(sc_server_check, served_as),
     "the server's name for the model, if it has several"},
    {"--device", "NAME", SC_FLAG_STRING, offsetof(sc_server_check, device),
     "where the reference runs (default cpu)"},
    {"--python", "PROGRAM", SC_FLAG_STRING, offsetof(sc_server_check, python),
     "one that has PyTorch and transformers (default python3)"},
    {"-o", "DIR", SC_FLAG_STRING, offsetof(sc_server_check, output),
     "where traces and output go (default shardcheck-out)"},
    {"--timeout", "SECONDS", SC_FLAG_NUMBER, offsetof(sc_server_check, timeout),
     "stop a launch that takes longer (default: no limit)"},
    {0}};

static sc_status run(sc_call *call, sc_error *err) {
    sc_server_check *given = call->options;
    if (call->operands.count != 1 || call->rest.count || !given->model)
        return sc_refuse(err, "write `shardcheck server --model DIR http://localhost:8080`",
                         "`server` needs `--model` and one address");
    given->address = call->operands.items[0];
    given->progress = call->progress;
    given->interrupt = sc_cli_catch_signals();
    sc_verdict *verdict = NULL;
    sc_status status = sc_check_server(call->arena, given, &verdict, err);
    if (status == SC_OK) return sc_cli_report(call, verdict, err);
    sc_verdict_free(verdict);
    return status;
}

const sc_command sc_server_command = {
    .name = "server",
    .usage = "--model DIR ADDRESS [FLAGS]",
    .summary = "judge a running vLLM, SGLang or llama.cpp server against transformers",
    .examples = "shardcheck server --model HuggingFaceTB/SmolLM2-135M-Instruct http://localhost:8080",
    .details =
        "Only that address is contacted: no proxy, no redirect, no download. A key for it is read from\n"
        "SHARDCHECK_API_KEY.",
    .flags = flags,
    .options_size = sizeof(sc_server_check),
    .defaults = &defaults,
    .gives_verdict = true,
    .run = run};
