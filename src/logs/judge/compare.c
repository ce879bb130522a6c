/* sc_compare_logs(): from paths to a verdict. */
#include <string.h>
#include <sys/stat.h>

#include "logs/judge/limits.h"
#include "logs/judge/verdict.h"

enum { MOST_NAMED = 6 };

typedef struct {
    const char *ref, *test;
    sc_log_options options;
    sc_arena logs;
    sc_verdict *verdict;
} comparison;

static bool can_read_again(const char *path) {
    struct stat file;
    return !sc_equal(path, "-") && stat(path, &file) == 0 && (S_ISREG(file.st_mode) || S_ISDIR(file.st_mode));
}

/* Keys name a user's own columns. Where the other log has them, this one may be in a format that needs none.
 */
static sc_status read_without_keys(sc_arena *arena, sc_log **log, sc_error *err) {
    if ((*log)->steps.count || !can_read_again((*log)->path)) return SC_OK;
    sc_log *plain = NULL;
    SC_TRY(sc_log_read(arena, (*log)->path, NULL, &plain, err));
    if (!plain->steps.count) return SC_OK;
    SC_PUSH(arena, &plain->notes,
            sc_format(arena, "%s, so `%s` was read", (*log)->missing, plain->loss_name));
    *log = plain;
    return SC_OK;
}

static bool is_same_source(const char *a, const char *b) {
    return sc_equal(a, "-") || sc_equal(b, "-") ? sc_equal(a, b) : sc_same_file(a, b);
}

static sc_status check_one_stdin(const comparison *job, bool read_once, sc_error *err) {
    size_t count = (size_t)sc_equal(job->ref, "-") + (size_t)(sc_equal(job->test, "-") && !read_once);
    for (size_t i = 0; i < job->options.baseline_count; i++)
        count += sc_equal(job->options.baselines[i], "-");
    if (count <= 1) return SC_OK;
    return sc_refuse(err,
                     "give the others as files, or as `<(COMMAND)`; to pick two columns, "
                     "save the table as a file",
                     "only one log can come from standard input");
}

/* Against another file, a file with several runs is ambiguous, unless both have the same columns. */
static sc_status require_one_run(sc_arena *arena, const sc_log *log, const sc_log *other, sc_error *err) {
    if (!log->runs.count || (log->runs_are_others && sc_equal(log->loss_name, other->loss_name)))
        return SC_OK;
    sc_text names = {.arena = arena};
    for (size_t i = 0; i < SC_MIN(log->runs.count, MOST_NAMED); i++)
        sc_text_printf(&names, "%s`%s`", i ? ", " : "", log->runs.items[i]->run);
    return sc_fail_at(
        err, SC_ERR_USAGE, log->path,
        "pick each log's run with `--loss-key NAME`, or give this file alone to compare its runs",
        "the file holds several runs: %s", names.data);
}

static sc_status compare(void *context, sc_error *err) {
    comparison *job = context;
    const sc_log_options *options = &job->options;
    const sc_log_precision *precision = NULL;
    SC_TRY(sc_precision_option(options->precision, &precision, err)); /* before a long read */
    sc_log_keys keys = {options->loss_key, options->step_key};
    sc_log_keys test_keys = {options->test_loss_key ? options->test_loss_key : keys.loss_key,
                             options->test_step_key ? options->test_step_key : keys.step_key};
    bool shared_keys = (keys.loss_key || keys.step_key) && !options->test_loss_key && !options->test_step_key;
    bool one_file = is_same_source(job->ref, job->test);
    bool read_once = one_file && sc_equal(keys.loss_key, test_keys.loss_key) &&
                     sc_equal(keys.step_key, test_keys.step_key);
    SC_TRY(check_one_stdin(job, read_once, err));
    sc_log *ref = NULL, *test = NULL;
    SC_TRY(sc_log_read(&job->logs, job->ref, &keys, &ref, err));
    if (read_once)
        test = ref;
    else
        SC_TRY(sc_log_read(&job->logs, job->test, &test_keys, &test, err));
    if (shared_keys && (ref->steps.count || test->steps.count))
        SC_TRY(read_without_keys(&job->logs, ref->steps.count ? &test : &ref, err));

    const sc_log **baselines = (const sc_log **)sc_alloc(&job->logs, options->baseline_count, sizeof(void *));
    for (size_t i = 0; i < options->baseline_count; i++) {
        sc_log *baseline = NULL;
        SC_TRY(sc_log_read(&job->logs, options->baselines[i], &keys, &baseline, err));
        if (shared_keys) SC_TRY(read_without_keys(&job->logs, &baseline, err));
        baselines[i] = baseline;
    }
    job->verdict = sc_verdict_new("logs");
    sc_log_judging how = {options->precision, baselines, options->baseline_count, one_file};
    if (read_once && ref->runs.count) return sc_judge_runs(ref, &how, job->verdict, err);
    SC_TRY(require_one_run(&job->logs, ref, test, err));
    SC_TRY(require_one_run(&job->logs, test, ref, err));
    return sc_judge_logs(ref, test, &how, job->verdict, err);
}

sc_status sc_compare_logs(const char *ref, const char *test, const sc_log_options *options, sc_verdict **out,
                          sc_error *err) {
    if (out) *out = NULL;
    if (!ref || !test || !out)
        return sc_fail(err, SC_ERR_USAGE, NULL,
                       "sc_compare_logs() needs two paths, and a place for the verdict");
    comparison job = {.ref = ref, .test = test};
    if (options && (options->size < sizeof options->size || options->size > sizeof *options))
        return sc_refuse(err, "set `size` to sizeof(sc_log_options), with this library's header",
                         "the options have an unknown size");
    if (options) memcpy(&job.options, options, options->size);
    if (job.options.baseline_count && !job.options.baselines)
        return sc_fail(err, SC_ERR_USAGE, NULL, "`baseline_count` is set, but `baselines` is NULL");
    sc_status status = sc_guard(compare, &job, err);
    sc_arena_free(&job.logs);
    if (status == SC_OK)
        *out = job.verdict;
    else
        sc_verdict_free(job.verdict);
    return status;
}
