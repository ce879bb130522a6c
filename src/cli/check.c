#include "check/check.h"
#include "check/megatron_layout.h"
#include "cli/cli.h"

typedef struct {
    const char *ref;
    sc_strings tests, stored_twins, allow_write;
    sc_check_options check;
    sc_megatron_layout layout;
    bool no_thorough, no_pin;
} options;

static const options defaults = {.check = SC_CHECK_DEFAULTS,
                                 .layout = {SC_NOT_GIVEN, SC_NOT_GIVEN, SC_NOT_GIVEN, false}};

static const sc_flag flags[] = {
    {"--ref", "COMMAND", SC_FLAG_STRING, offsetof(options, ref),
     "the run that you trust, or the folder of a stored one"},
    {"--test", "COMMAND", SC_FLAG_REPEATED, offsetof(options, tests), "the run to check; may be repeated"},
    {"--tp", "N", SC_FLAG_INTEGER, offsetof(options, layout.tp),
     "test the Megatron-LM program after `--` at this tensor-parallel size"},
    {"--pp", "N", SC_FLAG_INTEGER, offsetof(options, layout.pp), "and this pipeline-parallel size"},
    {"--dp", "N", SC_FLAG_INTEGER, offsetof(options, layout.dp), "and this data-parallel size"},
    {"--sp", NULL, SC_FLAG_SWITCH, offsetof(options, layout.sp), "and with sequence parallelism"},
    {"--steps", "N", SC_FLAG_INTEGER, offsetof(options, check.steps),
     "optimizer steps to compare (default 3, and up to 24 if the job needs them)"},
    {"--from-step", "N", SC_FLAG_STEP, offsetof(options, check.from_step),
     "the first of them, or epoch-end; until then the weights are held still (default 1)"},
    {"--seams", "N", SC_FLAG_INTEGER, offsetof(options, check.seams),
     "how often the test stops and resumes (default: as its command suggests)"},
    {"-o", "DIR", SC_FLAG_STRING, offsetof(options, check.output),
     "where traces and output go (default shardcheck-out)"},
    {"--timeout", "SECONDS", SC_FLAG_NUMBER, offsetof(options, check.timeout),
     "stop a launch that takes longer (default: no limit)"},
    {"--trace", "KIND", SC_FLAG_STRING, offsetof(options, check.trace),
     "full, sketch, sketch+weights, or auto: full while small (default)"},
    {"--twins", "N", SC_FLAG_INTEGER, offsetof(options, check.twins),
     "reruns of the reference that measure its noise (default 1)"},
    {"--twin", "DIR", SC_FLAG_REPEATED, offsetof(options, stored_twins),
     "a stored reference's twin; may be repeated"},
    {"--thorough", NULL, SC_FLAG_SWITCH, offsetof(options, check.thorough),
     "move constant weights apart, so that zeros hide nothing (default)"},
    {"--no-thorough", NULL, SC_FLAG_SWITCH, offsetof(options, no_thorough),
     "leave the starting weights as they are"},
    {"--resolution", "SHARE", SC_FLAG_NUMBER, offsetof(options, check.resolution),
     "`inconclusive` unless every gradient's limit is this tight, such as 0.02"},
    {"--no-bypass", NULL, SC_FLAG_SWITCH, offsetof(options, check.no_bypass),
     "in 16-bit types, leave out the extra step that runs each block alone"},
    {"--in-fp32", NULL, SC_FLAG_SWITCH, offsetof(options, check.in_fp32),
     "lift both programs to fp32 at once, not only where the limits are too wide"},
    {"--map", "FILE", SC_FLAG_STRING, offsetof(options, check.map),
     "which of the test's weights is what in the reference, where that is not found"},
    {"--no-pin", NULL, SC_FLAG_SWITCH, offsetof(options, no_pin),
     "do not rerun the test to look behind a set-up difference"},
    {"--allow-write", "DIR", SC_FLAG_REPEATED, offsetof(options, allow_write),
     "a folder that the program may really change; may be repeated"},
    {"--no-guard", NULL, SC_FLAG_SWITCH, offsetof(options, check.no_guard),
     "let it change any file, upload, and report to trackers"},
    {0}};

/* Fills in `--test`, and `--ref` unless that is given, from the words after `--`. */
static sc_status build_commands(sc_call *call, options *given, sc_error *err) {
    const sc_megatron_layout *layout = &given->layout;
    bool has_layout = layout->sp || SC_MAX(layout->tp, SC_MAX(layout->pp, layout->dp)) != SC_NOT_GIVEN;
    if (!has_layout && (!call->rest.count || given->tests.count)) return SC_OK;
    if (given->tests.count || !call->rest.count || call->operands.count)
        return sc_refuse(
            err, "write `shardcheck check --tp 2 -- pretrain_gpt.py FLAGS...`",
            "`--tp`, `--pp`, `--dp` and `--sp` go with a Megatron-LM program after `--`, and no `--test`");
    sc_megatron_commands commands;
    SC_TRY(sc_megatron_commands_of(call->arena, *layout, &call->rest, &commands, err));
    if (commands.warning) sc_emitf(&call->progress, "warning: %s\n", commands.warning);
    if (!given->ref) given->ref = commands.ref;
    SC_PUSH(call->arena, &given->tests, commands.test);
    call->rest.count = 0;
    return SC_OK;
}

/* Stdout is kept for the one report at the end. */
static void hear(void *context, const sc_verdict *const *verdicts, size_t count, bool final) {
    sc_call *call = context;
    const sc_verdict *latest = verdicts[count - 1];
    (void)sc_cli_write_reports(call, (sc_verdicts){verdicts, count}, NULL);
    sc_emitf(&call->progress, "%s%s: %s\n", final ? "" : "so far, ", sc_answer_label(latest->answer),
             sc_printable(call->arena, latest->summary, false));
    if (!final)
        sc_emit(&call->progress, "      that is saved, and Ctrl-C keeps it; further launches look closer\n");
}

static sc_status run(sc_call *call, sc_error *err) {
    options *given = call->options;
    bool is_megatron = call->rest.count > 0;
    SC_TRY(build_commands(call, given, err));
    const sc_diag usage = {.hint = "quote each command: `shardcheck check --ref \"python train.py\" --test "
                                   "\"torchrun ... train.py\"`"};
    const sc_strings *stray = call->operands.count ? &call->operands : &call->rest;
    if (stray->count) return sc_fail(err, SC_ERR_USAGE, &usage, "`%s` belongs to no flag", stray->items[0]);
    if (!given->ref || !given->tests.count)
        return sc_fail(err, SC_ERR_USAGE, &usage, "`check` needs `%s`", given->ref ? "--test" : "--ref");
    sc_check_options check = given->check;
    check.thorough = !given->no_thorough;
    check.pin = !given->no_pin;
    check.stored_twins = given->stored_twins.items;
    check.stored_twin_count = given->stored_twins.count;
    check.allow_write = given->allow_write.items;
    check.allow_write_count = given->allow_write.count;
    check.progress = call->progress;
    check.interrupt = sc_cli_catch_signals();
    sc_verdict **verdicts = SC_NEW(call->arena, sc_verdict *, given->tests.count);
    sc_status status = sc_check_all(call->arena, given->ref, &given->tests, &check, (sc_listener){hear, call},
                                    verdicts, err);
    if (status == SC_OK) return sc_cli_report_all(call, verdicts, given->tests.count, err);
    for (size_t i = 0; i < given->tests.count; i++) sc_verdict_free(verdicts[i]);
    return is_megatron ? sc_megatron_explain(call->arena, err) : status;
}

const sc_command sc_check_command = {
    .name = "check",
    .usage = "--ref COMMAND --test COMMAND [FLAGS]",
    .summary = "run two unchanged training commands for a few steps, and judge them",
    .examples =
        "shardcheck check --ref \"python train.py\" --test \"torchrun --nproc-per-node 2 train.py --tp 2\"\n"
        "shardcheck check --tp 2 -- Megatron-LM/pretrain_gpt.py --num-layers 8 --hidden-size 512 --bf16 ...\n"
        "shardcheck check --ref shardcheck-out --test \"torchrun --nproc-per-node 4 train.py --tp 4\" --html "
        "report.html",
    .details =
        "Your files: the commands run with false gradients, so what they save must not last. Their writes,\n"
        "renames and removals go to a scratch folder that is thrown away, or are refused where the system\n"
        "cannot redirect them. Compile and download caches stay real. Uploads and trackers are switched "
        "off.\n"
        "Once the steps are recorded the whole command is ended, and nothing after it in a script runs.",
    .flags = flags,
    .options_size = sizeof(options),
    .defaults = &defaults,
    .gives_verdict = true,
    .run = run};
