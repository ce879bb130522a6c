#include "check/record.h"
#include "cli/cli.h"
#include "report/overview.h"

typedef struct {
    sc_recording recording;
    bool no_thorough, no_bypass;
} options;

static const options defaults = {.recording.plan = {.steps = 3, .trace = "auto"}};

static const sc_flag flags[] = {
    {"-o", "DIR", SC_FLAG_STRING, offsetof(options, recording.output),
     "the trace's folder; all nodes of a job may share it"},
    {"--steps", "N", SC_FLAG_INTEGER, offsetof(options, recording.plan.steps),
     "optimizer steps to record (default 3; with --ref, as many as it has)"},
    {"--from-step", "N", SC_FLAG_STEP, offsetof(options, recording.plan.from_step),
     "the first of them, or epoch-end (default 1; with --ref, the same as it)"},
    {"--seams", "N", SC_FLAG_INTEGER, offsetof(options, recording.plan.seams),
     "with --steer: how often the test stops and resumes; give it to the reference too"},
    {"--watch-replicas", "N", SC_FLAG_INTEGER, offsetof(options, recording.plan.watch_replicas),
     "only hash the weights, every Nth step, and report copies that differ"},
    {"--steer", NULL, SC_FLAG_SWITCH, offsetof(options, recording.plan.steer),
     "steer the run as `check` does, and stop it after those steps"},
    {"--ref", "TRACE", SC_FLAG_STRING, offsetof(options, recording.plan.reference),
     "with --steer: the reference that this test or twin follows"},
    {"--twin", "N", SC_FLAG_INTEGER, offsetof(options, recording.plan.twin),
     "with --steer: this is twin N of the reference, from 1"},
    {"--trace", "KIND", SC_FLAG_STRING, offsetof(options, recording.plan.trace),
     "for a steered reference: full, sketch, sketch+weights, or auto (default)"},
    {"--no-thorough", NULL, SC_FLAG_SWITCH, offsetof(options, no_thorough),
     "with --steer: leave the starting weights as they are"},
    {"--no-bypass", NULL, SC_FLAG_SWITCH, offsetof(options, no_bypass),
     "with --steer: leave out the extra step that runs each block alone"},
    {"--in-fp32", NULL, SC_FLAG_SWITCH, offsetof(options, recording.plan.in_fp32),
     "with --steer: lift 16-bit and fp8 arithmetic to fp32 (with --ref, as it does)"},
    {"--timeout", "SECONDS", SC_FLAG_NUMBER, offsetof(options, recording.timeout),
     "stop the command if it takes longer (default: no limit)"},
    {"--allow-write", "DIR", SC_FLAG_REPEATED, offsetof(options, recording.allow_write),
     "with --steer: a folder that the program may really change; may be repeated"},
    {"--no-guard", NULL, SC_FLAG_SWITCH, offsetof(options, recording.no_guard),
     "with --steer: let it change any file, upload, and report to trackers"},
    {0}};

static void report(sc_call *call, const char *folder, const sc_recorded *recorded) {
    sc_arena *arena = call->arena;
    const char *shown = sc_printable(arena, folder, false);
    sc_text json = {.arena = arena};
    if (recorded->trace) {
        sc_emitf(&call->progress, "recorded %s in %s\n", sc_trace_extent(arena, recorded->trace), shown);
        if (call->json) sc_overview_json(&json, recorded->trace, false);
    } else {
        sc_emitf(
            &call->progress,
            "recorded %zu of %d ranks in %s; the trace is whole once the other ranks' files are there too\n",
            recorded->ranks.count, recorded->world, shown);
        sc_json_open_document(&json);
        sc_json_put_string(&json, "folder", folder);
        sc_json_put_integer(&json, "world", recorded->world);
        sc_json_open(&json, "recorded_ranks", '[');
        SC_EACH (const int, rank, &recorded->ranks) sc_json_put_integer(&json, NULL, *rank);
        sc_text_add(&json, "]}\n");
    }
    if (call->json) sc_emit(&call->out, json.data);
}

static sc_status run(sc_call *call, sc_error *err) {
    const options *given = call->options;
    sc_recording recording = given->recording;
    const sc_diag usage = {.hint = "`shardcheck record -o DIR -- python train.py`"};
    if (call->operands.count || !call->rest.count)
        return sc_fail(err, SC_ERR_USAGE, &usage, "`record` needs its command after `--`");
    if (!recording.output) return sc_fail(err, SC_ERR_USAGE, &usage, "`record` needs `-o DIR`");
    if (!recording.plan.steer && (recording.plan.reference || recording.plan.twin || recording.plan.in_fp32))
        return sc_refuse(err, "add `--steer`", "`--ref`, `--twin` and `--in-fp32` are for steered runs");
    if (!recording.plan.steer && sc_starts_with(recording.plan.trace, "sketch"))
        return sc_refuse(err, "add `--steer`",
                         "`--trace sketch` is for steered runs: only they know where each shard lies");
    if (recording.plan.watch_replicas && (recording.plan.steer || recording.plan.from_step))
        return sc_refuse(err, "leave out `--steer` and `--from-step`",
                         "`--watch-replicas` watches a whole run, and changes nothing in it");
    const char *first = call->rest.items[0];
    bool is_quoted = call->rest.count == 1 && strchr(first, ' ') && !sc_path_exists(first);
    recording.words = is_quoted ? sc_shell_words(call->arena, first) : call->rest;
    recording.plan.stir = recording.plan.steer && !given->no_thorough;
    if (given->no_bypass) recording.plan.no_bypass = SC_NO_BYPASS_GIVEN;
    recording.keep_stdout = call->json;
    recording.progress = call->progress;
    recording.interrupt = sc_cli_catch_signals();
    if (!recording.plan.steer) recording.signals = sc_cli_count_signals();
    sc_recorded recorded = {0};
    sc_status status = sc_recording_run(call->arena, &recording, &recorded, err);
    call->has_jobs_code = recorded.own_exit.signalled;
    if (call->has_jobs_code) call->exit_code = recorded.own_exit.code;
    SC_TRY(status);
    if (recording.plan.watch_replicas) return sc_cli_report_replicas(call, recording.output, err);
    report(call, recording.output, &recorded);
    return SC_OK;
}

const sc_command sc_record_command = {
    .name = "record",
    .usage = "-o DIR [FLAGS] -- COMMAND...",
    .summary = "record one run, for jobs that a scheduler starts",
    .examples =
        "shardcheck record -o watched -- python train.py\n"
        "shardcheck record -o ref --steer -- python train.py\n"
        "shardcheck record -o twin --steer --ref ref --twin 1 -- python train.py\n"
        "srun shardcheck record -o test --steer --ref ref -- torchrun --nnodes 2 ... train.py --tp 16",
    .details =
        "Without --steer the job runs, saves and gets signals as usual. With it, your files are guarded as\n"
        "`shardcheck check --help` describes.",
    .flags = flags,
    .options_size = sizeof(options),
    .defaults = &defaults,
    .run = run};
