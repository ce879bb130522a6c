#include "lab/experiments/analysis.h"

#include <math.h>
#include <string.h>

#include "logs/judge/verdict.h"

/* Megatron-LM prints seven digits. */
#define PRINTED_DIGITS 7

typedef struct {
    sc_arena *arena;
    const char *folder, *logs;
    sc_experiment_result *result;
} reader;

typedef struct {
    sc_log *log;       /* NULL unless the run ended well */
    double all_digits; /* of its last figure; NaN where the log does not have them */
    bool on_engine;
} run;

static const char *rest_of_line(sc_arena *arena, sc_bytes text, const char *mark) {
    const char *at = memmem(text.data, text.size, mark, strlen(mark)), *end = text.data + text.size;
    if (!at) return NULL;
    at += strlen(mark);
    const char *newline = memchr(at, '\n', (size_t)(end - at));
    return sc_strndup(arena, at, (size_t)((newline ? newline : end) - at));
}

static void complain(const reader *self, const char *path, const char *problem, const char *remedy) {
    const char *line = sc_format(self->arena, "%s %s%s%s", strrchr(path, '/') + 1, problem,
                                 remedy ? "; " : "", remedy ? remedy : "");
    SC_PUSH(self->arena, &self->result->problems, sc_printable(self->arena, line, false));
}

static sc_runs_status read_run(const reader *self, const char *path, run *out) {
    sc_arena *arena = self->arena;
    *out = (run){.all_digits = NAN};
    if (!sc_path_exists(path)) {
        complain(self, path, "is missing", NULL);
        return SC_RUNS_MISSING;
    }
    sc_bytes text = {"", 0};
    sc_log *log = NULL;
    sc_error err = {0};
    bool readable =
        sc_file_map(arena, path, &text, &err) == SC_OK && sc_log_read(arena, path, NULL, &log, &err) == SC_OK;
    const char *marked = rest_of_line(arena, text, SC_FAILED_MARK), *remedy = NULL;
    const char *cause = readable && log->crash && !(marked && log->stopped) ? log->crash : marked;
    if (!cause && readable && (log->steps.count || log->validation.count)) {
        const char *digits = rest_of_line(arena, text, SC_ALL_DIGITS_MARK);
        if (digits) sc_parse_double(digits, &out->all_digits);
        out->log = log;
        out->on_engine = rest_of_line(arena, text, "shardcheck train") != NULL;
        return SC_RUNS_OK;
    }
    sc_megatron_diagnose(arena, text, &cause, &remedy);
    if (cause)
        complain(self, path, sc_format(arena, "crashed: %s", cause), remedy);
    else
        complain(self, path, "holds no loss", readable ? NULL : err.message);
    return cause ? SC_RUNS_CRASHED : SC_RUNS_INCOMPLETE;
}

/* Both runs' validation losses in order, or else their training losses. */
typedef struct {
    double finals[SC_SIDES], largest, mean;
} figures;

static int64_t last_step(const sc_log *log) {
    return log->steps.count ? log->steps.items[log->steps.count - 1].step : 0;
}

static bool read_figures(const run runs[SC_SIDES], figures *out) {
    const sc_log *single = runs[SC_SIDE_SINGLE].log, *tp = runs[SC_SIDE_TP].log;
    bool validated = single->validation.count && tp->validation.count;
    size_t count = validated ? single->validation.count : single->steps.count, used = 0;
    if (count != (validated ? tp->validation.count : tp->steps.count) || last_step(single) != last_step(tp))
        return false;
    *out = (figures){0};
    for (size_t i = 0; i < count; i++) {
        if (!validated && !(single->steps.items[i].flags & tp->steps.items[i].flags & SC_STEP_HAS_LOSS))
            continue;
        double a = validated ? single->validation.items[i] : single->steps.items[i].loss;
        double b = validated ? tp->validation.items[i] : tp->steps.items[i].loss;
        double relative = a == b ? 0 : fabs(b - a) / fabs(a);
        if (relative > out->largest || isnan(relative)) out->largest = relative;
        out->mean += relative;
        out->finals[SC_SIDE_SINGLE] = a;
        out->finals[SC_SIDE_TP] = b;
        used++;
    }
    out->mean /= (double)SC_MAX(used, 1);
    return used > 0;
}

static double printed_gap(const figures *pair) {
    return pair->finals[SC_SIDE_TP] - pair->finals[SC_SIDE_SINGLE];
}

static double finest_gap(const run runs[SC_SIDES], const figures *pair) {
    double gap = runs[SC_SIDE_TP].all_digits - runs[SC_SIDE_SINGLE].all_digits;
    return isnan(gap) ? printed_gap(pair) : gap;
}

static sc_answer judge(sc_arena *arena, const run runs[SC_SIDES], const char **summary) {
    sc_verdict *verdict = sc_verdict_new("logs");
    sc_verdict_free_with(arena, verdict);
    sc_error err;
    bool judged = sc_judge_logs(runs[SC_SIDE_SINGLE].log, runs[SC_SIDE_TP].log, NULL, verdict, &err) == SC_OK;
    *summary = sc_printable(arena, judged ? verdict->summary : err.message, false);
    return judged ? verdict->answer : SC_INCONCLUSIVE;
}

/* Where the log of a rerun should be, or NULL if there was to be none. */
static const char *rerun_log(const reader *self, const char *suffix) {
    const char *name = self->result->name;
    if (sc_path_exists(sc_format(self->arena, "%s/attribution/%s_%s.sh", self->folder, name, suffix)))
        return sc_format(self->arena, "%s/attribution/%s_%s.log", self->folder, name, suffix);
    const char *beside = sc_format(self->arena, "%s/%s_%s.log", self->logs, name, suffix);
    return sc_path_exists(beside) ? beside : NULL;
}

/* Walks down the reruns, leaving the last pair in `runs`. A cause's share is how much of the gap went with
 * it. Returns how many causes were removed, or -1 if a rerun failed. */
static int remove_causes(const reader *self, run runs[SC_SIDES], const figures *first) {
    sc_experiment_result *result = self->result;
    int removed = 0;
    result->rest = finest_gap(runs, first);
    for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++) {
        const char *last = NULL;
        for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
            const char *path = rerun_log(self, sc_causes[cause].reruns[side]);
            if (path && read_run(self, path, &runs[side]) != SC_RUNS_OK) return -1;
            if (path) last = path;
        }
        figures pair;
        if (!last) continue;
        if (!read_figures(runs, &pair)) {
            complain(self, last, "ends at another point than the run that it is compared with", NULL);
            return -1;
        }
        result->shares[cause] = result->rest - finest_gap(runs, &pair);
        result->rest = finest_gap(runs, &pair);
        removed++;
    }
    return removed;
}

/* The figures are as printed, so the largest share takes up the rounding of their last digit. */
static void fit_to_printed_gap(sc_experiment_result *result, double gap) {
    double *largest = &result->rest, sum = result->rest;
    for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++) {
        if (fabs(result->shares[cause]) > fabs(*largest)) largest = &result->shares[cause];
        sum += result->shares[cause];
    }
    *largest += gap - sum;
}

static void attribute(const reader *self, run runs[SC_SIDES], const figures *first) {
    sc_experiment_result *result = self->result;
    int removed = remove_causes(self, runs, first);
    if (removed < 0 || (removed == 0 && result->verdict != SC_ROUNDING)) return;
    const char *summary = NULL;
    sc_answer aligned = judge(self->arena, runs, &summary);
    result->rest_is_rounding = aligned == SC_ROUNDING;
    if (!result->rest_is_rounding)
        result->summary = sc_format(self->arena, "with the set-up made equal, %s", summary);
    if (aligned == SC_BUG) result->verdict = SC_BUG;
    /* Shared weights or masks can erase a real bug, so a clean rerun does not clear one. */
    if (aligned == SC_ROUNDING && result->verdict == SC_INCONCLUSIVE) result->verdict = SC_SETUP;
    if (isnan(runs[SC_SIDE_SINGLE].all_digits + runs[SC_SIDE_TP].all_digits))
        result->resolution = pow(10, floor(log10(fabs(first->finals[SC_SIDE_SINGLE]))) + 1 - PRINTED_DIGITS);
    fit_to_printed_gap(result, printed_gap(first));
    result->attributed = isfinite(result->rest + printed_gap(first));
}

static void analyze(const reader *self) {
    sc_experiment_result *result = self->result;
    sc_bytes note;
    if (sc_file_map(self->arena,
                    sc_format(self->arena, "%s/scripts/test_%s.unsupported", self->folder, result->name),
                    &note, NULL) == SC_OK) {
        result->status = SC_RUNS_UNSUPPORTED;
        SC_PUSH(self->arena, &result->problems,
                sc_printable(self->arena, sc_strndup(self->arena, note.data, note.size), false));
        return;
    }
    run runs[SC_SIDES];
    const char *path = NULL;
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
        path = sc_format(self->arena, "%s/%s_%s.log", self->logs, result->name, sc_side_names[side]);
        sc_runs_status status = read_run(self, path, &runs[side]);
        if (result->status == SC_RUNS_OK || status == SC_RUNS_CRASHED) result->status = status;
    }
    figures first;
    if (result->status != SC_RUNS_OK) return;
    if (!read_figures(runs, &first)) {
        result->status = SC_RUNS_INCOMPLETE;
        complain(self, path, "ends at another point than the one-GPU log", "run both to their end");
        return;
    }
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
        result->finals[side] = first.finals[side];
        result->padded_vocab[side] = sc_log_setting_number(runs[side].log, "padded_vocab_size", 0);
    }
    result->max_rel_diff = first.largest;
    result->mean_rel_diff = first.mean;
    result->on_engine = runs[SC_SIDE_SINGLE].on_engine;
    result->verdict = judge(self->arena, runs, &result->summary);
    attribute(self, runs, &first);
}

/* Adds NAME for each file PREFIX NAME _single ENDING or _tp ENDING. Returns how many such files there are. */
static size_t discover(sc_arena *arena, const char *folder, const char *prefix, const char *ending,
                       sc_strings *names) {
    sc_strings files = {0};
    size_t found = 0, skipped = strlen(prefix);
    sc_folder_list(arena, folder, &files, NULL);
    SC_EACH (const char *, file, &files) {
        for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
            const char *suffix = sc_format(arena, "_%s%s", sc_side_names[side], ending);
            if (!sc_starts_with(*file, prefix) || !sc_ends_with(*file, suffix) ||
                strlen(*file) <= skipped + strlen(suffix))
                continue;
            const char *name = sc_strndup(arena, *file + skipped, strlen(*file) - skipped - strlen(suffix));
            if (!sc_strings_hold(names, name)) SC_PUSH(arena, names, name);
            found++;
        }
    }
    return found;
}

sc_status sc_experiments_analyze(sc_arena *arena, const char *folder, const sc_strings *names,
                                 sc_experiment_results *out, sc_error *err) {
    reader self = {arena, folder, sc_path_join(arena, folder, "logs")};
    if (!sc_is_folder(self.logs)) self.logs = folder;
    sc_strings found = sc_six_experiments(arena);
    if (!discover(arena, self.logs, "", ".log", &found) && !(names->count && self.logs != folder))
        return sc_fail_at(err, SC_ERR_USAGE, folder,
                          "run the experiments first, or name the folder that holds `logs`",
                          "there is no `logs/NAME_single.log` or `logs/NAME_tp.log` here");
    discover(arena, sc_path_join(arena, folder, "scripts"), "test_", ".sh", &found);
    if (!names->count) names = &found;
    *out = (sc_experiment_results){0};
    SC_EACH (const char *, name, names) {
        sc_experiment_result result = {*name, .finals = {NAN, NAN}, .max_rel_diff = NAN, .mean_rel_diff = NAN,
                                       .verdict = SC_INCONCLUSIVE};
        self.result = &result;
        analyze(&self);
        SC_PUSH(arena, out, result);
    }
    return SC_OK;
}
