/* The experiments' table, their JSON, and what they show in words. */
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "lab/experiments/analysis.h"
#include "verdict/verdict.h"

enum { PAGE_WIDTH = 100 };

static const char *const status_names[] = {"ok", "crashed", "missing", "incomplete", "unsupported"};

static double gap(const sc_experiment_result *result) {
    return result->finals[SC_SIDE_TP] - result->finals[SC_SIDE_SINGLE];
}

static const sc_experiment_result *finished(const sc_experiment_results *results, const char *name) {
    SC_EACH (const sc_experiment_result, result, results)
        if (sc_equal(result->name, name) && result->status == SC_RUNS_OK && isfinite(gap(result)))
            return result;
    return NULL;
}

static void conclude_on_causes(sc_text *out, const sc_experiment_results *results) {
    double rounding = 0, resolution = 0, setup = 0;
    size_t explained = 0, unexplained = 0;
    SC_EACH (const sc_experiment_result, result, results) {
        if (result->verdict == SC_BUG)
            sc_text_printf(out, "`%s` shows a bug. ", sc_printable(out->arena, result->name, false));
        if (!result->attributed || !result->rest_is_rounding) {
            unexplained += result->status == SC_RUNS_OK;
            continue;
        }
        explained++;
        rounding = fmax(rounding, fabs(result->rest));
        resolution = fmax(resolution, result->resolution);
        setup = fmax(setup, fabs(gap(result) - result->rest));
    }
    if (unexplained)
        sc_text_printf(out,
                       "In %zu of %zu pairs the gap is not explained; `shardcheck check` on the two commands "
                       "finds the place. %s",
                       unexplained, unexplained + explained, explained ? "The rest are explained. " : "");
    if (explained && setup > 10 * fmax(rounding, resolution))
        sc_text_printf(out,
                       "The all-reduce is not %s cause. The two runs are set up differently, which moves the "
                       "loss by up to %.1e. ",
                       unexplained ? "their" : "the", setup);
    if (explained && rounding == 0)
        sc_text_add(out, "With the set-up made equal, the final losses agree in every printed digit. ");
    else if (explained)
        sc_text_printf(out, "With the set-up made equal, the order of the sums moves it by at most %.1e. ",
                       rounding);
    if (!out->size) sc_text_add(out, "No experiment has two finished runs. ");
}

static void conclude_on_vocabulary(sc_text *out, const sc_experiment_results *results) {
    const sc_experiment_result *zero = finished(results, "fixed_weights"),
                               *alone = finished(results, "vocab_parallel_only");
    const sc_experiment_result *padded = NULL;
    SC_EACH (const sc_experiment_result, result, results)
        if (!padded && result->padded_vocab[SC_SIDE_SINGLE] > 0 &&
            result->padded_vocab[SC_SIDE_TP] > result->padded_vocab[SC_SIDE_SINGLE])
            padded = result;
    if (padded)
        sc_text_printf(out,
                       "It is padded to %.0f rows on one GPU and to %.0f under TP, and the extra rows enter "
                       "the softmax. ",
                       padded->padded_vocab[SC_SIDE_SINGLE], padded->padded_vocab[SC_SIDE_TP]);
    if (zero) {
        double single = round(exp(zero->finals[SC_SIDE_SINGLE]) / 8) * 8,
               tp = round(exp(zero->finals[SC_SIDE_TP]) / 8) * 8;
        if (fabs(log(single) - zero->finals[SC_SIDE_SINGLE]) + fabs(log(tp) - zero->finals[SC_SIDE_TP]) <
            2e-5)
            sc_text_printf(out, "With zero weights the losses are ln %.0f and ln %.0f. ", single, tp);
    }
    if (alone) sc_text_printf(out, "With no other layer the gap is %+.1e. ", gap(alone));
    if (!padded) {
        if (!out->size) sc_text_add(out, "No finished pair of logs shows a difference in its padding. ");
        return;
    }
    if (padded->attributed && (!padded->on_engine || padded->shares[SC_CAUSE_INIT] != 0))
        sc_text_printf(
            out,
            "A larger embedding also draws more random numbers, so later weights differ (counted under %s). ",
            padded->on_engine ? "`weights`" : "`padding`");
    sc_text_printf(out, "`--make-vocab-size-divisible-by %.0f` on one GPU pads both alike. ",
                   padded->padded_vocab[SC_SIDE_TP]);
}

static void conclude_on_part(sc_text *out, const sc_experiment_results *results, const char *name,
                             const char *caveat) {
    const sc_experiment_result *without = finished(results, name),
                               *with = finished(results, "minimal_single_layer");
    if (!without || !with) {
        sc_text_printf(out, "Not tested: that takes `%s` and `minimal_single_layer`. ", name);
        return;
    }
    sc_text_printf(out, "The runs differ by up to %.1e in `%s`, and %.1e in the baseline. ",
                   without->max_rel_diff, name, with->max_rel_diff);
    if (!without->on_engine) sc_text_add(out, caveat);
    if (with->attributed && with->rest_is_rounding)
        sc_text_add(out,
                    "It is not the cause: with it in place and the set-up equal, only rounding is left. ");
    else if (without->on_engine && without->max_rel_diff > with->max_rel_diff / 10)
        sc_text_add(out, "The gap stays without it. ");
    else
        sc_text_add(out, "These runs neither blame it nor clear it. ");
}

sc_strings sc_experiments_conclude(sc_arena *arena, const sc_experiment_results *results) {
    static const char *const topics[] = {"Answer", "Vocabulary layer", "Softmax", "LayerNorm"};
    sc_text texts[] = {{arena}, {arena}, {arena}, {arena}};
    conclude_on_causes(&texts[0], results);
    conclude_on_vocabulary(&texts[1], results);
    conclude_on_part(&texts[2], results, "linear_attention", "Megatron-LM has no flag that removes it. ");
    conclude_on_part(&texts[3], results, "no_layernorm", "Megatron-LM can only damp it. ");
    sc_strings conclusions = {0};
    for (size_t i = 0; i < SC_COUNT(topics); i++)
        SC_PUSH(arena, &conclusions,
                sc_format(arena, "%s: %.*s", topics[i], (int)texts[i].size - 1, texts[i].data));
    return conclusions;
}

static void add_paragraph(sc_text *out, const char *text) {
    for (size_t column = 0; *text; text += *text == ' ') {
        size_t length = strcspn(text, " ");
        if (column) sc_text_add(out, column + length < PAGE_WIDTH ? " " : "\n  ");
        column = (column + length < PAGE_WIDTH ? column + 1 : 2) + length;
        sc_text_append(out, text, length);
        text += length;
    }
    sc_text_add(out, "\n");
}

static const char *shown_name(sc_text *out, const sc_experiment_result *result) {
    return sc_printable(out->arena, result->name, false);
}

static void add_losses(sc_text *out, const sc_experiment_results *results, int width) {
    sc_text_printf(out, "%-*s  %12s  %12s  %12s  verdict\n", width, "experiment", "one-GPU loss", "TP loss",
                   "max rel diff");
    SC_EACH (const sc_experiment_result, result, results) {
        sc_text_printf(out, "%-*s  ", width, shown_name(out, result));
        if (result->status != SC_RUNS_OK)
            sc_text_printf(out, "%12s  %12s  %12s  %s\n", "-", "-", "-", status_names[result->status]);
        else
            sc_text_printf(out, "%12.5f  %12.5f  %12.2e  %s\n", result->finals[SC_SIDE_SINGLE],
                           result->finals[SC_SIDE_TP], result->max_rel_diff, sc_answer_name(result->verdict));
    }
}

static void add_share(sc_text *out, double share) {
    if (share == 0)
        sc_text_printf(out, "  %9s", "0");
    else
        sc_text_printf(out, "  %+9.2e", share);
}

static void add_shares(sc_text *out, const sc_experiment_results *results, int width) {
    bool headed = false;
    SC_EACH (const sc_experiment_result, result, results) {
        if (!result->attributed) continue;
        if (!headed)
            sc_text_printf(out, "\n%-*s  %9s  %9s  %9s  %9s  %9s\n", width, "gap, by cause", "TP - one",
                           "padding", "weights", "dropout", "sum order");
        headed = true;
        sc_text_printf(out, "%-*s", width, shown_name(out, result));
        add_share(out, gap(result));
        for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++)
            add_share(out, result->shares[cause]);
        if (result->rest_is_rounding)
            add_share(out, result->rest);
        else
            sc_text_printf(out, "  %9s  unexplained: %+.2e", "-", result->rest);
        sc_text_add(out, "\n");
    }
}

void sc_experiments_report_text(sc_text *out, const sc_experiment_results *results) {
    int width = (int)strlen("gap, by cause");
    SC_EACH (const sc_experiment_result, result, results) width = SC_MAX(width, (int)strlen(result->name));
    add_losses(out, results, width);
    add_shares(out, results, width);
    sc_text_add(out, "\n");
    size_t before = out->size;
    SC_EACH (const sc_experiment_result, result, results) {
        SC_EACH (const char *, problem, &result->problems)
            add_paragraph(out, sc_format(out->arena, "%s: %s", shown_name(out, result), *problem));
        if (result->summary && (!result->rest_is_rounding || result->verdict == SC_BUG))
            add_paragraph(out, sc_format(out->arena, "%s: %s", shown_name(out, result), result->summary));
    }
    if (out->size > before) sc_text_add(out, "\n");
    sc_strings conclusions = sc_experiments_conclude(out->arena, results);
    SC_EACH (const char *, conclusion, &conclusions) add_paragraph(out, *conclusion);
}

static void put_causes(sc_text *out, const sc_experiment_result *result) {
    if (!result->attributed) {
        sc_json_put_value(out, "causes", NULL);
        return;
    }
    sc_json_open(out, "causes", '{');
    for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++)
        sc_json_put_number(out, sc_causes[cause].kind, result->shares[cause]);
    sc_json_put_number(out, "reduction_order", result->rest_is_rounding ? result->rest : 0);
    if (!result->rest_is_rounding) sc_json_put_number(out, "unexplained", result->rest);
    sc_json_close(out, '}');
}

void sc_experiments_report_json(sc_text *out, const char *key, const sc_experiment_results *results) {
    sc_json_open(out, key, '{');
    SC_EACH (const sc_experiment_result, result, results) {
        sc_text_add(out, result == results->items ? "\n" : ",\n");
        sc_json_open(out, result->name, '{');
        bool ran = result->status == SC_RUNS_OK;
        sc_json_put_or_null(out, "single_final", ran, result->finals[SC_SIDE_SINGLE]);
        sc_json_put_or_null(out, "tp_final", ran, result->finals[SC_SIDE_TP]);
        sc_json_put_or_null(out, "max_rel_diff", ran, result->max_rel_diff);
        sc_json_put_or_null(out, "mean_rel_diff", ran, result->mean_rel_diff);
        sc_json_put_string(out, "verdict", sc_answer_name(result->verdict));
        put_causes(out, result);
        sc_json_put_string(out, "status", status_names[result->status]);
        sc_json_put_string(out, "summary", result->summary);
        sc_json_put_strings(out, "problems", &result->problems);
        sc_json_close(out, '}');
    }
    sc_text_add(out, "\n");
    sc_json_close(out, '}');
}
