#include <limits.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include "base/json.h"
#include "cli/cli.h"
#include "lab/experiments/analysis.h"
#include "launch/workspace.h"

static const char DEFAULT_OUTPUT[] = "shardcheck-experiments", ANALYSIS_FILE[] = "softmax_tp_analysis.json";

typedef struct {
    sc_experiment_options plan;
    const char *output, *analyze, *html;
    bool dry_run;
} options;

static const sc_flag flags[] = {
    {"-o", "DIR", SC_FLAG_STRING, offsetof(options, output),
     "where scripts, logs and results go (default shardcheck-experiments)"},
    {"--tp", "N", SC_FLAG_INTEGER, offsetof(options, plan.tp),
     "the tensor-parallel size to set against one GPU (default 2)"},
    {"--bf16", NULL, SC_FLAG_SWITCH, offsetof(options, plan.bf16), "compute in bf16, not fp32"},
    {"--fp16", NULL, SC_FLAG_SWITCH, offsetof(options, plan.fp16), "compute in fp16, with loss scaling"},
    {"--add", "FILE", SC_FLAG_STRING, offsetof(options, plan.added),
     "more experiments, as `name: flags` lines"},
    {"--only", "NAME", SC_FLAG_REPEATED, offsetof(options, plan.only),
     "just this experiment; may be repeated"},
    {"--html", "FILE", SC_FLAG_STRING, offsetof(options, html), "also write a self-contained page"},
    {"--dry-run", NULL, SC_FLAG_SWITCH, offsetof(options, dry_run), "only write the scripts"},
    {"--analyze", "DIR", SC_FLAG_STRING, offsetof(options, analyze),
     "only read DIR/logs, whatever wrote them"},
    {"--megatron", "DIR", SC_FLAG_STRING, offsetof(options, plan.megatron),
     "run on this Megatron-LM checkout, with $PYTHON or python3"},
    {"--data-path", "PATH", SC_FLAG_STRING, offsetof(options, plan.data_path),
     "the training data (default: made-up tokens)"},
    {"--vocab-file", "FILE", SC_FLAG_STRING, offsetof(options, plan.vocab_file),
     "GPT-2's vocabulary, for Megatron-LM"},
    {"--merge-file", "FILE", SC_FLAG_STRING, offsetof(options, plan.merge_file),
     "GPT-2's merges, for Megatron-LM"},
    {"--jobs", "N", SC_FLAG_INTEGER, offsetof(options, plan.jobs),
     "runs at once (default: one a core; 1 on Megatron-LM)"},
    {"--timeout", "SECONDS", SC_FLAG_NUMBER, offsetof(options, plan.timeout),
     "for each run of Megatron-LM (default 1800; 0 for none)"},
    {0}};

static const char *this_program(sc_arena *arena) {
    char path[PATH_MAX] = "";
#ifdef __APPLE__
    bool found = _NSGetExecutablePath(path, &(uint32_t){sizeof path}) == 0;
#else
    bool found = readlink("/proc/self/exe", path, sizeof path - 1) > 0;
#endif
    return found ? sc_path_absolute(arena, path) : "shardcheck";
}

static sc_status save(sc_call *call, const sc_experiment_results *results, const char *folder,
                      sc_error *err) {
    sc_text json = {.arena = call->arena};
    sc_experiments_report_json(&json, NULL, results);
    sc_text_add(&json, "\n");
    const char *path = sc_path_join(call->arena, folder, ANALYSIS_FILE);
    SC_TRY(sc_folder_make(folder, err));
    SC_TRY(sc_file_write(path, json.data, json.size, 0666, err));
    sc_emitf(&call->progress, "wrote %s\n", sc_printable(call->arena, path, false));
    return SC_OK;
}

static sc_status print_results(sc_call *call, const sc_experiment_results *results, sc_error *err) {
    const options *given = call->options;
    sc_text out = {.arena = call->arena}, page = {.arena = call->arena};
    if (given->html) {
        sc_experiments_report_html(&page, results);
        SC_TRY(sc_cli_write_file(given->html, &page, err));
    }
    if (call->json) {
        sc_strings conclusions = sc_experiments_conclude(call->arena, results);
        sc_json_open_document(&out);
        sc_experiments_report_json(&out, "experiments", results);
        sc_json_put_strings(&out, "conclusions", &conclusions);
        sc_text_add(&out, "}\n");
    } else {
        sc_experiments_report_text(&out, results);
    }
    sc_emit(&call->out, out.data);
    return SC_OK;
}

static sc_status analyze_only(sc_call *call, const options *given, sc_error *err) {
    const sc_experiment_options *plan = &given->plan;
    if (given->dry_run || plan->megatron || plan->added || plan->data_path || plan->bf16 || plan->fp16 ||
        call->rest.count)
        return sc_refuse(err, "it takes `-o`, `--only`, `--html` and `--json`",
                         "`--analyze` runs nothing, so it takes no flags for runs");
    sc_experiment_results results;
    SC_TRY(sc_experiments_analyze(call->arena, given->analyze, &plan->only, &results, err));
    bool bare_logs = !sc_is_folder(sc_path_join(call->arena, given->analyze, "logs"));
    if (given->output)
        SC_TRY(save(call, &results, given->output, err));
    else if (!bare_logs && save(call, &results, given->analyze, err) != SC_OK)
        sc_emitf(&call->progress, "warning: %s was not written (%s); name a folder for it with `-o`\n",
                 ANALYSIS_FILE, err->message);
    return print_results(call, &results, err);
}

static void print_scripts(sc_call *call, const sc_experiment_plan *plan, const char *folder) {
    sc_strings scripts = {0};
    SC_PUSH(call->arena, &scripts, sc_path_join(call->arena, folder, "run_all_softmax_tests.sh"));
    SC_EACH (const sc_experiment, experiment, &plan->experiments) {
        SC_EACH (const sc_experiment_run, run, &experiment->runs)
            SC_PUSH(call->arena, &scripts, sc_path_join(call->arena, folder, run->script));
    }
    sc_text out = {.arena = call->arena};
    if (call->json) {
        sc_json_open_document(&out);
        sc_json_put_strings(&out, "scripts", &scripts);
        sc_text_add(&out, "}\n");
    } else {
        const char *batch = sc_printable(call->arena, sc_shell_quote(call->arena, scripts.items[0]), false);
        sc_text_printf(&out, "wrote %zu scripts; to run them all: bash %s\n", scripts.count, batch);
    }
    sc_emit(&call->out, out.data);
}

static sc_status require_a_result(sc_arena *arena, const sc_experiment_results *results, const char *folder,
                                  sc_error *err) {
    const char *problem = NULL;
    SC_EACH (const sc_experiment_result, result, results) {
        if (result->status == SC_RUNS_OK) return SC_OK;
        if (!problem && result->problems.count) problem = result->problems.items[0];
    }
    return sc_fail_with(err, SC_ERR_COMMAND,
                        sc_format(arena, "each run's output is in %s", sc_path_join(arena, folder, "logs")),
                        "no experiment ran to its end: %s", problem ? problem : "");
}

static sc_status run(sc_call *call, sc_error *err) {
    options *given = call->options;
    sc_arena *arena = call->arena;
    if (call->operands.count)
        return sc_refuse(err, "a file of experiments goes after `--add`, a folder after `-o` or `--analyze`",
                         "`experiments` does not know what to do with `%s`", call->operands.items[0]);
    SC_TRY(sc_cli_check_file(call, given->html, err));
    if (given->analyze) return analyze_only(call, given, err);
    given->plan.flags = call->rest;
    given->plan.program = this_program(arena);
    sc_experiment_plan plan;
    sc_workspace *workspace = NULL;
    SC_TRY(sc_experiments_plan(arena, &given->plan, &plan, err));
    SC_TRY(sc_workspace_open(arena, given->output ? given->output : DEFAULT_OUTPUT, false, &workspace, err));
    SC_TRY(sc_experiments_write(arena, &plan, workspace->folder, err));
    SC_EACH (const char *, note, &plan.notes) sc_emitf(&call->progress, "note: %s\n", *note);
    if (given->dry_run) {
        print_scripts(call, &plan, workspace->shown);
        return SC_OK;
    }
    unlink(sc_path_join(arena, workspace->folder, ANALYSIS_FILE));
    SC_TRY(sc_experiments_run(arena, &plan, workspace->folder, &call->progress, err));
    sc_strings names = {0};
    sc_experiment_results results;
    SC_EACH (const sc_experiment, experiment, &plan.experiments) SC_PUSH(arena, &names, experiment->name);
    SC_TRY(sc_experiments_analyze(arena, workspace->folder, &names, &results, err));
    SC_TRY(save(call, &results, workspace->shown, err));
    SC_TRY(require_a_result(arena, &results, workspace->shown, err));
    return print_results(call, &results, err);
}

const sc_command sc_experiments_command = {
    .name = "experiments",
    .usage = "[-o DIR] [--tp N] [-- FLAGS FOR EVERY RUN...]",
    .summary = "run six experiments on one GPU against tensor parallelism, and explain the differences",
    .examples = "shardcheck experiments\n"
                "shardcheck experiments --tp 4 --bf16 -- --lr 1e-3 --attention-dropout 0.1\n"
                "shardcheck experiments --megatron Megatron-LM\n"
                "shardcheck experiments --analyze DIR",
    .flags = flags,
    .options_size = sizeof(options),
    .defaults = &(const options){.plan = {.tp = 2, .timeout = 1800}},
    .run = run};
