/* The experiments as a page. */
#include <math.h>
#include <string.h>

#include "lab/experiments/analysis.h"
#include "report/markup.h"

enum { BAR_WIDTH = 100, DECADES = 10 };

static void add_losses(sc_text *out, const sc_experiment_results *results) {
    sc_arena *arena = out->arena;
    sc_text_add(out,
                "<h2>One GPU against tensor parallelism</h2>\n<table><tr><th>Experiment<th "
                "class=\"number\">One-GPU loss"
                "<th class=\"number\">TP loss<th class=\"number\">Largest relative gap<th>Verdict</tr>\n");
    SC_EACH (const sc_experiment_result, result, results) {
        sc_text_printf(out, "<tr><td><code>%s</code>", sc_markup(arena, result->name));
        if (result->status != SC_RUNS_OK)
            sc_text_add(out, "<td class=\"number\">-<td class=\"number\">-<td class=\"number\">-");
        else
            sc_text_printf(out, "<td class=\"number\">%.5f<td class=\"number\">%.5f<td class=\"number\">%.2e",
                           result->finals[SC_SIDE_SINGLE], result->finals[SC_SIDE_TP], result->max_rel_diff);
        sc_text_printf(out, "<td>%s</tr>\n", sc_html_badge(arena, result->verdict));
    }
    sc_text_add(out, "</table>\n");
}

static void add_share(sc_text *out, double share, const char *remark) {
    double part = fabs(share) > 0 ? fmin(fmax(1 + log10(fabs(share)) / DECADES, 0.01), 1) : 0;
    sc_text_printf(out,
                   "<td class=\"number\">%s%s<svg viewBox=\"0 0 %d 6\"><rect class=\"dot\" x=\"%d\" "
                   "width=\"%d\" height=\"6\"/></svg>",
                   remark, share == 0 ? "0" : sc_format(out->arena, "%+.2e", share), BAR_WIDTH,
                   BAR_WIDTH - (int)(part * BAR_WIDTH), (int)(part * BAR_WIDTH));
}

static void add_shares(sc_text *out, const sc_experiment_results *results) {
    size_t rows = 0;
    SC_EACH (const sc_experiment_result, result, results) {
        if (!result->attributed) continue;
        if (!rows++)
            sc_text_add(
                out,
                "<h2>The gap, by cause</h2>\n<p class=\"soft\">Parts of the final loss, TP less one GPU. The "
                "bars run from "
                "1e-10 to 1, in powers of ten.</p>\n<table><tr><th>Experiment<th class=\"number\">Padding"
                "<th class=\"number\">Weights<th class=\"number\">Dropout<th class=\"number\">Order of "
                "sums</tr>\n");
        sc_text_printf(out, "<tr><td><code>%s</code>", sc_markup(out->arena, result->name));
        for (int cause = 0; cause < SC_SETUP_CAUSES; cause++) add_share(out, result->shares[cause], "");
        add_share(out, result->rest, result->rest_is_rounding ? "" : "unexplained: ");
        sc_text_add(out, "</tr>\n");
    }
    if (rows) sc_text_add(out, "</table>\n");
}

static void add_remarks(sc_text *out, const sc_experiment_results *results) {
    sc_arena *arena = out->arena;
    sc_text_add(out, "<h2>Each pair</h2>\n<ul>");
    SC_EACH (const sc_experiment_result, result, results) {
        sc_text_printf(out, "<li><code>%s</code>: %s", sc_markup(arena, result->name),
                       sc_html_prose(arena, result->summary));
        SC_EACH (const char *, problem, &result->problems)
            sc_text_printf(out, "<p>%s</p>", sc_html_prose(arena, *problem));
    }
    sc_text_add(out, "</ul>\n");
}

void sc_experiments_report_html(sc_text *out, const sc_experiment_results *results) {
    sc_strings conclusions = sc_experiments_conclude(out->arena, results);
    sc_html_begin(out, "experiments");
    sc_text_add(out, "<header><h1>Why does tensor parallelism change the loss?</h1>\n");
    SC_EACH (const char *, conclusion, &conclusions) {
        size_t topic = strcspn(*conclusion, ":");
        sc_text_printf(out, "<p><b>%s</b>%s</p>\n",
                       sc_markup(out->arena, sc_strndup(out->arena, *conclusion, topic)),
                       sc_html_prose(out->arena, *conclusion + topic));
    }
    sc_text_add(out, "</header>\n");
    add_losses(out, results);
    add_shares(out, results);
    add_remarks(out, results);
    sc_html_end(out);
}
