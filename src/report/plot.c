#include "report/report.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/json.h"

enum { COLUMNS = 72, LOSS_ROWS = 9, GAP_ROWS = 5, LABEL = 11 };

/* What falls into one column of the plot. */
typedef struct {
    double ref, test, gap; /* two means, and the gap that is widest */
    double refs, tests;
    bool has_gap;
} column;

typedef struct {
    column columns[COLUMNS];
    int width;
} chart;

static void gather(chart *plot, const sc_curve_point *points, size_t count) {
    plot->width = (int)SC_MIN(COLUMNS, 4 * count - 3);
    double range = (double)(points[count - 1].step - points[0].step);
    for (const sc_curve_point *point = points; point < points + count; point++) {
        column *to =
            &plot->columns[range > 0
                               ? lround((double)(point->step - points[0].step) / range * (plot->width - 1))
                               : 0];
        bool ref = fabs(point->ref_loss) < 1e300, test = fabs(point->test_loss) < 1e300;
        if (ref) to->ref += (point->ref_loss - to->ref) / ++to->refs;
        if (test) to->test += (point->test_loss - to->test) / ++to->tests;
        if (ref && test && fabs(point->test_loss - point->ref_loss) > fabs(to->gap))
            to->gap = point->test_loss - point->ref_loss;
        to->has_gap |= ref && test;
    }
}

static int row_of(double value, double low, double high, int rows) {
    return high > low ? (int)lround((high - value) / (high - low) * (rows - 1)) : rows - 1;
}

static void add_row(sc_text *out, const char *label, const char *cells, int width) {
    while (width && cells[width - 1] == ' ') width--;
    sc_text_printf(out, "%*s |%.*s\n", LABEL, label, width, cells);
}

static void add_losses(sc_text *out, const chart *plot, double low, double high) {
    for (int row = high > low ? 0 : LOSS_ROWS - 1; row < LOSS_ROWS; row++) {
        char cells[COLUMNS];
        for (int x = 0; x < plot->width; x++) {
            const column *at = &plot->columns[x];
            bool ref = at->refs > 0 && row_of(at->ref, low, high, LOSS_ROWS) == row;
            bool test = at->tests > 0 && row_of(at->test, low, high, LOSS_ROWS) == row;
            cells[x] = " ox*"[ref + 2 * test];
        }
        bool labelled = row % (LOSS_ROWS / 2) == 0;
        add_row(out,
                labelled ? sc_format(out->arena, "%.5g", high - (high - low) * row / (LOSS_ROWS - 1)) : "",
                cells, plot->width);
    }
}

static void add_gaps(sc_text *out, const chart *plot) {
    double low = INFINITY, high = -INFINITY;
    for (const column *at = plot->columns; at < plot->columns + plot->width; at++) {
        if (at->gap == 0) continue;
        low = fmin(low, floor(log10(fabs(at->gap))));
        high = fmax(high, ceil(log10(fabs(at->gap))));
    }
    if (low > high) return;
    high = fmax(high, low + 1);
    sc_text_printf(out, "%*s   + test higher   - test lower   = equal\n", LABEL, "gap");
    for (int row = 0; row < GAP_ROWS; row++) {
        char cells[COLUMNS];
        memset(cells, ' ', sizeof cells);
        for (int x = 0; x < plot->width; x++) {
            const column *at = &plot->columns[x];
            if (at->has_gap &&
                row == (at->gap == 0 ? GAP_ROWS - 1 : row_of(log10(fabs(at->gap)), low, high, GAP_ROWS)))
                cells[x] = "-=+"[1 + (at->gap > 0) - (at->gap < 0)];
        }
        add_row(out, row % (GAP_ROWS - 1) ? "" : sc_format(out->arena, "1e%+03.0f", row ? low : high), cells,
                plot->width);
    }
}

void sc_plot_curve(sc_text *out, const sc_curve_point *points, size_t count, bool single) {
    if (count < 2) return;
    chart plot = {0};
    gather(&plot, points, count);
    double low = INFINITY, high = -INFINITY;
    for (const column *at = plot.columns; at < plot.columns + plot.width; at++) {
        low = fmin(low, fmin(at->refs > 0 ? at->ref : NAN, at->tests > 0 ? at->test : NAN));
        high = fmax(high, fmax(at->refs > 0 ? at->ref : NAN, at->tests > 0 ? at->test : NAN));
    }
    if (low > high) return;
    sc_text_printf(out, "\n%*s%s\n", LABEL, "loss", single ? "" : "   o reference   x test   * both");
    add_losses(out, &plot, low, high);
    add_gaps(out, &plot);
    const char *first = sc_format(out->arena, "%" PRId64, points[0].step);
    sc_text_printf(out, "%*s  %s %*" PRId64 "\n", LABEL, "step", first,
                   SC_MAX(plot.width - (int)strlen(first) - 1, 0), points[count - 1].step);
}

static void add_cell(sc_text *out, sc_text *number, double value) {
    number->size = 0;
    if (isfinite(value)) sc_json_put_number(number, NULL, value);
    sc_text_add(out, ",");
    sc_text_append(out, number->data, number->size);
}

void sc_curve_csv(sc_text *out, const sc_curve_point *points, size_t count) {
    sc_text number = {.arena = out->arena};
    sc_text_add(out, "step,ref_loss,test_loss,loss_gap,ref_grad_norm,test_grad_norm\n");
    for (const sc_curve_point *point = points; point < points + count; point++) {
        double gap = point->test_loss - point->ref_loss;
        sc_text_printf(out, "%" PRId64, point->step);
        add_cell(out, &number, point->ref_loss);
        add_cell(out, &number, point->test_loss);
        sc_text_add(out, ",");
        if (isfinite(gap)) sc_text_printf(out, "%.6g", gap);
        add_cell(out, &number, point->ref_norm);
        add_cell(out, &number, point->test_norm);
        sc_text_add(out, "\n");
    }
}
