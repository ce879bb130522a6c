#include <string.h>

#include "check/audit.h"
#include "cli/cli.h"
#include "launch/launch.h"

typedef struct {
    sc_audit_options audit;
    sc_strings allow_write;
} options;

static const options defaults = {.audit = SC_AUDIT_DEFAULTS};

static const sc_flag flags[] = {{"-o", "DIR", SC_FLAG_STRING, offsetof(options, audit.output),
                                 "where the records go; all nodes may share it (default shardcheck-audit)"},
                                {"--directions", "N", SC_FLAG_INTEGER, offsetof(options, audit.directions),
                                 "in which to test the gradient, at four forward passes each (default 6)"},
                                {"--own-types", NULL, SC_FLAG_SWITCH, offsetof(options, audit.own_types),
                                 "do not lift 16-bit arithmetic to fp32; only gross faults then show"},
                                {"--timeout", "SECONDS", SC_FLAG_NUMBER, offsetof(options, audit.timeout),
                                 "stop a launch that takes longer (default: no limit)"},
                                {"--allow-write", "DIR", SC_FLAG_REPEATED, offsetof(options, allow_write),
                                 "a folder that the program may really change; may be repeated"},
                                {"--no-guard", NULL, SC_FLAG_SWITCH, offsetof(options, audit.no_guard),
                                 "let it change any file, upload, and report to trackers"},
                                {0}};

static sc_status run(sc_call *call, sc_error *err) {
    const options *given = call->options;
    if (call->operands.count || !call->rest.count)
        return sc_refuse(err, "`shardcheck audit -- python train.py`",
                         "`audit` needs its command after `--`");
    const char *first = call->rest.items[0];
    bool is_quoted = call->rest.count == 1 && strchr(first, ' ') && !sc_path_exists(first);
    sc_strings words = is_quoted ? sc_shell_words(call->arena, first) : call->rest;
    sc_audit_options audit = given->audit;
    audit.allow_write = given->allow_write.items;
    audit.allow_write_count = given->allow_write.count;
    audit.progress = call->progress;
    audit.interrupt = sc_cli_catch_signals();
    sc_verdict *verdict = NULL;
    sc_status status = sc_audit_words(call->arena, &words, &audit, &verdict, err);
    if (status == SC_OK) return sc_cli_report(call, verdict, err);
    sc_verdict_free(verdict);
    return status;
}

const sc_command sc_audit_command = {
    .name = "audit",
    .usage = "[FLAGS] -- COMMAND...",
    .summary = "test one training command against itself, with no reference",
    .examples = "shardcheck audit -- torchrun --nproc-per-node 8 train.py\n"
                "srun shardcheck audit -o audited -- torchrun --nnodes 2 ... train.py --tp 16",
    .details = "It answers `bug`, `consistent` or `inconclusive` after four optimizer steps. Your files are "
               "guarded as\n"
               "`shardcheck check --help` describes.",
    .flags = flags,
    .options_size = sizeof(options),
    .defaults = &defaults,
    .gives_verdict = true,
    .run = run};
