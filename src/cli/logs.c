#include <unistd.h>

#include "cli/cli.h"
#include "logs/judge/limits.h"
#include "logs/judge/verdict.h"
#include "report/log_listing.h"

typedef struct {
    const char *precision, *csv_file;
    sc_strings loss_keys, step_keys, baselines;
    bool no_plot;
} options;

static const sc_flag flags[] = {
    {"--precision", "TYPE", SC_FLAG_STRING, offsetof(options, precision),
     "fp32, tf32, fp16, bf16 or fp8, where the logs do not say"},
    {"--baseline", "LOG...", SC_FLAG_LIST, offsetof(options, baselines),
     "runs known to be healthy, whose gaps set the limits"},
    {"--loss-key", "NAME", SC_FLAG_REPEATED, offsetof(options, loss_keys),
     "the column, tag or word of the loss; given twice, REF's and TEST's"},
    {"--step-key", "NAME", SC_FLAG_REPEATED, offsetof(options, step_keys), "likewise for the step"},
    {"--csv", "FILE", SC_FLAG_STRING, offsetof(options, csv_file),
     "write the aligned series; `-` is standard output"},
    {"--no-plot", NULL, SC_FLAG_SWITCH, offsetof(options, no_plot), "leave out the plot"},
    {0},
};

static const char *key_at(const sc_strings *keys, size_t index) {
    return index < keys->count ? keys->items[index] : NULL;
}

static sc_status check_call(const sc_call *call, const options *given, sc_error *err) {
    size_t logs = call->operands.count;
    if (logs < 1 || logs > 2)
        return sc_refuse(err,
                         "give `REF TEST` for a verdict, or one log to see its steps; "
                         "`--baseline` comes after them",
                         "`logs` takes one or two logs, not %zu", logs);
    if (given->loss_keys.count > 2 || given->step_keys.count > 2)
        return sc_refuse(err, "give one for both logs, or one for each", "there are more than two keys");
    if (logs == 1 && given->baselines.count)
        return sc_refuse(err, "give both logs: `shardcheck logs REF TEST`; a file with two runs is both",
                         "one log takes no baseline");
    const sc_log_precision *precision = NULL;
    SC_TRY(sc_precision_option(given->precision, &precision, err));
    if (sc_equal(given->csv_file, "-") && call->json)
        return sc_refuse(err, "name a file: `--csv series.csv`",
                         "`--csv -` and `--json` both want standard output");
    for (size_t i = 0; given->csv_file && i < logs + given->baselines.count; i++)
        if (sc_same_file(given->csv_file,
                         i < logs ? call->operands.items[i] : given->baselines.items[i - logs]))
            return sc_fail_at(err, SC_ERR_USAGE, given->csv_file, "give `--csv` another name",
                              "`--csv` would overwrite one of the logs");
    return SC_OK;
}

static sc_status write_csv(sc_call *call, const char *path, const sc_text *csv, sc_error *err) {
    if (!sc_equal(path, "-")) return sc_file_write(path, csv->data, csv->size, 0666, err);
    sc_emit(&call->out, sc_text_string(csv));
    call->out = call->progress;
    return SC_OK;
}

static sc_status compare(const options *given, const char *ref, const char *test, sc_verdict **out,
                         sc_error *err) {
    sc_log_options how = {.size = sizeof how,
                          .precision = given->precision,
                          .loss_key = key_at(&given->loss_keys, 0),
                          .step_key = key_at(&given->step_keys, 0),
                          .test_loss_key = key_at(&given->loss_keys, 1),
                          .test_step_key = key_at(&given->step_keys, 1),
                          .baselines = given->baselines.items,
                          .baseline_count = given->baselines.count};
    return sc_compare_logs(ref, test, &how, out, err);
}

/* The runs are those that two keys name, or else those that the reader found. If those cannot be compared,
 * the file is still listed. */
static sc_status judge_runs(sc_call *call, const options *given, sc_log *log, const sc_verdict **out,
                            sc_error *err) {
    sc_verdict *verdict = NULL;
    bool named = given->loss_keys.count > 1 || given->step_keys.count > 1;
    if (!named && !log->runs.count) return SC_OK;
    if (named) SC_TRY(compare(given, log->path, log->path, &verdict, err));
    if (!named) verdict = sc_verdict_new("logs");
    sc_verdict_free_with(call->arena, verdict);
    sc_error problem = {0};
    if (named || sc_judge_runs(log, &(sc_log_judging){given->precision}, verdict, &problem) == SC_OK)
        *out = verdict;
    else
        SC_PUSH(call->arena, &log->notes, sc_format(call->arena, "there is no verdict: %s", problem.message));
    return SC_OK;
}

/* The exit code is 0 whatever the verdict, as with `show`. */
static sc_status show_log(sc_call *call, const options *given, sc_error *err) {
    sc_log *log = NULL;
    SC_TRY(sc_log_read(call->arena, call->operands.items[0],
                       &(sc_log_keys){key_at(&given->loss_keys, 0), key_at(&given->step_keys, 0)}, &log,
                       err));
    SC_TRY(sc_log_require_steps(log, err));
    const sc_verdict *verdict = NULL;
    SC_TRY(judge_runs(call, given, log, &verdict, err));
    sc_verdicts verdicts = {&verdict, 1};
    if (!verdict && (call->html_file || call->junit_file || call->markdown))
        return sc_refuse(err, "give both logs: `shardcheck logs REF TEST`",
                         "one log gives no verdict, so it takes no report");
    SC_TRY(sc_cli_write_reports(call, verdicts, err));
    sc_text csv = {.arena = call->arena}, text = {.arena = call->arena};
    if (given->csv_file) {
        sc_list_log_csv(&csv, log);
        SC_TRY(write_csv(call, given->csv_file, &csv, err));
    }
    if (call->json) {
        sc_list_log_json(call->arena, &call->out, log, verdict);
    } else if (call->markdown) {
        sc_report_markdown(&text, verdicts);
    } else if (verdict) {
        sc_report_text(&text, verdicts, sc_cli_colour(STDOUT_FILENO));
        if (!given->no_plot && verdict->curve.count > 1)
            sc_plot_curve(&text, verdict->curve.items, verdict->curve.count, false);
        if (!log->runs.count || !log->runs.items[0]->experiment) {
            sc_text_add(&text, "\n");
            sc_list_log_text(&text, log, false);
        }
    } else {
        sc_list_log_text(&text, log, !given->no_plot);
    }
    sc_emit(&call->out, sc_text_string(&text));
    return SC_OK;
}

static sc_status run(sc_call *call, sc_error *err) {
    const options *given = call->options;
    SC_TRY(check_call(call, given, err));
    if (call->operands.count == 1) return show_log(call, given, err);
    sc_verdict *verdict = NULL;
    SC_TRY(compare(given, call->operands.items[0], call->operands.items[1], &verdict, err));
    sc_text csv = {.arena = call->arena}, plot = {.arena = call->arena};
    if (given->csv_file) sc_curve_csv(&csv, verdict->curve.items, verdict->curve.count);
    if (!given->no_plot && !call->json && !call->markdown)
        sc_plot_curve(&plot, verdict->curve.items, verdict->curve.count, false);
    sc_status status = given->csv_file ? write_csv(call, given->csv_file, &csv, err) : SC_OK;
    if (status != SC_OK) {
        sc_verdict_free(verdict);
        return status;
    }
    SC_TRY(sc_cli_report(call, verdict, err));
    sc_emit(&call->out, sc_text_string(&plot));
    return SC_OK;
}

const sc_command sc_logs_command = {
    .name = "logs",
    .usage = "REF TEST | FILE",
    .summary =
        "give a verdict from two training logs, or from one table of two runs; or show the steps of one log",
    .examples = "shardcheck logs one-gpu.log tp2.log\n"
                "shardcheck logs runs/ref/tensorboard runs/fsdp/tensorboard --precision bf16\n"
                "shardcheck logs ref.log test.log --baseline dp2.log --csv series.csv\n"
                "shardcheck logs results.md\n"
                "shardcheck logs train.out --loss-key ce --step-key it",
    .flags = flags,
    .options_size = sizeof(options),
    .gives_verdict = true,
    .run = run,
};
