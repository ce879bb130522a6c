#include "report/log_listing.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "logs/formats/settings.h"
#include "report/report.h"

enum { EDGE_STEPS = 10, PLOTTED = 2048, PIECE = 64 << 10 };

static const char *cell(sc_arena *arena, const sc_log_step *step, int flag, double value, int decimals) {
    if (!(step->flags & flag)) return "-";
    if (flag == SC_STEP_HAS_RATE) return sc_format(arena, "%.4g", value);
    bool fixed = decimals >= 0 && decimals <= 8 && fabs(value) < 1e6;
    return isnan(value) ? "nan"
           : fixed      ? sc_format(arena, "%.*f", decimals, value)
                        : sc_format(arena, "%.9g", value);
}

static void add_step(sc_text *out, const sc_log_step *step) {
    sc_arena *arena = out->arena;
    sc_text_printf(out, "%11" PRId64 " %14s %14s %14s", step->step,
                   cell(arena, step, SC_STEP_HAS_LOSS, step->loss, step->loss_decimals),
                   cell(arena, step, SC_STEP_HAS_NORM, step->grad_norm, step->norm_decimals),
                   cell(arena, step, SC_STEP_HAS_RATE, step->rate, 0));
    if (step->span > 1 && !(step->flags & SC_STEP_SPAN_UNSURE))
        sc_text_printf(out, "   mean of %d steps", step->span);
    if (step->skipped) sc_text_printf(out, "   %d skipped", step->skipped);
    if (step->flags & SC_STEP_HIDDEN_NAN) sc_text_add(out, "   no loss: a NaN is left out");
    sc_text_add(out, "\n");
}

static void add_settings(sc_text *out, const sc_log *log) {
    static const char *const names[] = {"params_dtype",
                                        "tensor_model_parallel_size",
                                        "pipeline_model_parallel_size",
                                        "data_parallel_size",
                                        "global_batch_size",
                                        "padded_vocab_size",
                                        "seed"};
    if (!log->settings.count) return;
    sc_text_printf(out, "  settings    %s\n",
                   log->all_settings ? "all arguments were printed" : "some were printed");
    for (size_t i = 0; i < SC_COUNT(names); i++) {
        const sc_log_setting *setting = sc_log_setting_named(log, names[i]);
        if (setting && sc_setting_shown(setting))
            sc_text_printf(out, "              %s = %s\n", names[i], setting->value);
    }
}

static void add_plot(sc_text *out, const sc_log *log) {
    size_t count = SC_MIN(log->steps.count, PLOTTED);
    sc_curve_point *points = SC_NEW(out->arena, sc_curve_point, count);
    for (size_t i = 0; i < count; i++) {
        const sc_log_step *step = &log->steps.items[count > 1 ? i * (log->steps.count - 1) / (count - 1) : 0];
        points[i] = (sc_curve_point){.step = step->step, .ref_loss = step->loss, .test_loss = NAN};
    }
    sc_plot_curve(out, points, count, true);
}

static sc_strings notes_of(sc_arena *arena, const sc_log *log) {
    sc_strings notes = {0};
    if (log->runs.count)
        SC_PUSH(
            arena, &notes,
            sc_format(
                arena,
                "the file holds several runs: the steps are those of `%s`, and `--loss-key` picks another",
                log->runs.items[0]->run));
    sc_strings_add(arena, &notes, &log->notes);
    return notes;
}

static void add_names(sc_text *out, const sc_log *log) {
    if (log->norm_name) sc_text_printf(out, "  norm        `%s`\n", log->norm_name);
    SC_EACH (sc_log *, other, &log->others)
        sc_text_printf(out, "%s`%s`", other == log->others.items ? "  also read   " : ", ",
                       sc_log_part_name(*other));
    if (log->others.count) sc_text_add(out, "\n");
}

void sc_list_log_text(sc_text *out, const sc_log *log, bool with_plot) {
    size_t count = log->steps.count;
    sc_text_printf(out, "%s: %s, %zu step%s of `%s`\n", sc_printable(out->arena, log->path, false),
                   log->format, count, count == 1 ? "" : "s", log->loss_name);
    add_names(out, log);
    add_settings(out, log);
    if (log->validation.count)
        sc_text_printf(out, "  validation  %zu losses, the last %.7g\n", log->validation.count,
                       log->validation.items[log->validation.count - 1]);
    if (log->crash) sc_text_printf(out, "  ends with   %s\n", log->crash);
    sc_strings notes = notes_of(out->arena, log);
    SC_EACH (const char *, note, &notes) sc_text_printf(out, "  note        %s\n", *note);
    sc_text_printf(out, "\n%11s %14s %14s %14s\n", "step", "loss", "grad norm", "learning rate");
    for (size_t i = 0; i < count; i++) {
        if (i == EDGE_STEPS && count > 2 * (size_t)EDGE_STEPS + 1) {
            i = count - EDGE_STEPS;
            sc_text_printf(out, "%11s   %zu more; `--json` or `--csv FILE` gives them all\n", "...",
                           i - EDGE_STEPS);
        }
        add_step(out, &log->steps.items[i]);
    }
    if (with_plot) add_plot(out, log);
}

/* Keeps the last byte, by which the JSON writer places its commas. */
static void flush(const sc_sink *sink, sc_text *out) {
    sink->write(sink->context, out->data, out->size - 1);
    out->data[0] = out->data[out->size - 1];
    out->size = 1;
}

/* The listing and the verdict share the key `notes`. */
static void put_notes_and_verdict(sc_text *out, const sc_log *log, const sc_verdict *verdict) {
    sc_strings notes = notes_of(out->arena, log);
    if (verdict) {
        sc_verdict with_notes = *verdict;
        with_notes.notes = (sc_strings){0};
        if (log->runs.count) SC_PUSH(out->arena, &with_notes.notes, notes.items[0]);
        sc_strings_add(out->arena, &with_notes.notes, &verdict->notes);
        sc_report_json_keys(out, &with_notes);
    } else {
        sc_json_put_strings(out, "notes", &notes);
    }
}

void sc_list_log_json(sc_arena *arena, const sc_sink *sink, const sc_log *log, const sc_verdict *verdict) {
    sc_text out = {.arena = arena};
    sc_json_open_document(&out);
    sc_json_put_string(&out, "format", log->format);
    sc_json_put_string(&out, "loss_key", log->loss_name);
    sc_json_put_string(&out, "crash", log->crash);
    sc_json_put_string(&out, "norm_key", log->norm_name);
    sc_json_open(&out, "other_keys", '[');
    SC_EACH (sc_log *, other, &log->others) sc_json_put_string(&out, NULL, sc_log_part_name(*other));
    sc_json_close(&out, ']');
    put_notes_and_verdict(&out, log, verdict);
    sc_json_open(&out, "steps", '[');
    SC_EACH (const sc_log_step, step, &log->steps) {
        sc_json_open(&out, NULL, '{');
        sc_json_put_integer(&out, "step", step->step);
        sc_json_put_or_null(&out, "loss", step->flags & SC_STEP_HAS_LOSS, step->loss);
        sc_json_put_or_null(&out, "grad_norm", step->flags & SC_STEP_HAS_NORM, step->grad_norm);
        sc_json_close(&out, '}');
        if (out.size > PIECE) flush(sink, &out);
    }
    sc_text_add(&out, "]}\n");
    sink->write(sink->context, out.data, out.size);
}

void sc_list_log_csv(sc_text *out, const sc_log *log) {
    sc_text_add(out, "step,loss,grad_norm\n");
    SC_EACH (const sc_log_step, step, &log->steps) {
        sc_text_printf(out, "%" PRId64 ",", step->step);
        if (step->flags & SC_STEP_HAS_LOSS) sc_text_printf(out, "%.15g", step->loss);
        sc_text_add(out, ",");
        if (step->flags & SC_STEP_HAS_NORM) sc_text_printf(out, "%.15g", step->grad_norm);
        sc_text_add(out, "\n");
    }
}
