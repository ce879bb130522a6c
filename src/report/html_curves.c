/* Loss and gradient norm by step. */
#include <math.h>

#include "report/markup.h"

enum { BOTTOM = 160, LEVELS = 5, MOST_DOTS = 40 };

typedef double (*series)(const sc_curve_point *point);

static double ref_loss(const sc_curve_point *point) { return point->ref_loss; }
static double test_loss(const sc_curve_point *point) { return point->test_loss; }
static double loss_gap(const sc_curve_point *point) { return point->test_loss - point->ref_loss; }
static double ref_norm(const sc_curve_point *point) { return point->ref_norm; }
static double test_norm(const sc_curve_point *point) { return point->test_norm; }

typedef struct {
    const sc_curve_point *points;
    size_t count;
    double first, last, low, high;
} frame;

static int x_of(const frame *view, int64_t step) {
    return SC_CHART_LEFT + (view->last > view->first ? (int)(((double)step - view->first) /
                                                             (view->last - view->first) * SC_CHART_WIDTH)
                                                     : SC_CHART_WIDTH / 2);
}

/* In halves, so that the widest range cannot overflow. */
static int y_of(const frame *view, double value) {
    double part =
        view->high / 2 > view->low / 2 ? (value / 2 - view->low / 2) / (view->high / 2 - view->low / 2) : 0.5;
    return BOTTOM - (int)lround(part * (BOTTOM - SC_CHART_TOP));
}

static void widen(frame *view, series value_at) {
    for (size_t i = 0; value_at && i < view->count; i++) {
        double value = value_at(&view->points[i]);
        view->first = fmin(view->first, (double)view->points[i].step);
        view->last = fmax(view->last, (double)view->points[i].step);
        if (!isfinite(value)) continue;
        view->low = fmin(view->low, value);
        view->high = fmax(view->high, value);
    }
}

/* Steps that share a pixel keep their extremes, so that no spike is lost. */
static void add_line(sc_text *out, const frame *view, series value_at, const char *style) {
    sc_text dots = {.arena = out->arena};
    sc_text_printf(out, "<path class=\"line %s\" d=\"", style);
    char verb = 'M';
    for (size_t i = 0; i < view->count;) {
        int x = x_of(view, view->points[i].step), top = BOTTOM + 1, bottom = 0;
        for (; i < view->count && x_of(view, view->points[i].step) == x; i++) {
            double value = value_at(&view->points[i]);
            if (!isfinite(value)) continue;
            top = SC_MIN(top, y_of(view, value));
            bottom = SC_MAX(bottom, y_of(view, value));
        }
        if (top > bottom) continue;
        sc_text_printf(out, "%c%d %d", verb, x, top);
        if (bottom > top) sc_text_printf(out, "V%d", bottom);
        if (view->count <= MOST_DOTS && *style)
            sc_text_printf(&dots, "<circle class=\"dot\" cx=\"%s\" cy=\"%d\" r=\"3\"/>",
                           sc_chart_x(out->arena, x), top);
        verb = 'L';
    }
    sc_text_printf(out, "\"/>%s\n", sc_text_string(&dots));
}

/* Widens the view to round numbers, and rules them. */
static void add_levels(sc_text *out, frame *view) {
    double rough = view->high / LEVELS - view->low / LEVELS, power = pow(10, floor(log10(rough)));
    if (!(rough > 1e-300 && rough < 1e300) || rough < fabs(view->low) * 1e-9) {
        sc_chart_level(out, y_of(view, view->low), sc_format(out->arena, "%g", view->low));
        return;
    }
    double gap = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2), first = floor(view->low / gap);
    int count = (int)(ceil(view->high / gap) - first);
    view->low = first * gap;
    view->high = (first + count) * gap;
    for (int level = 0; level <= count; level++)
        sc_chart_level(out, y_of(view, (first + level) * gap),
                       sc_format(out->arena, "%.9g", (first + level) * gap));
}

static void add_chart(sc_text *out, const sc_curve_point *points, size_t count, const char *caption,
                      series ref, series test) {
    frame view = {points, count, INFINITY, -INFINITY, INFINITY, -INFINITY};
    widen(&view, ref);
    widen(&view, test);
    if (view.low > view.high) return;
    sc_chart_begin(out, caption, 0, BOTTOM);
    add_levels(out, &view);
    if (ref) add_line(out, &view, ref, "");
    add_line(out, &view, test, ref ? "test dashed" : "test");
    sc_chart_label(out, SC_CHART_LEFT, BOTTOM + 20, "start", sc_format(out->arena, "step %.0f", view.first));
    sc_chart_label(out, SC_CHART_RIGHT, BOTTOM + 20, "end", sc_format(out->arena, "step %.0f", view.last));
    sc_chart_end(out);
}

void sc_html_curves(sc_text *out, const sc_curve_point *points, size_t count) {
    if (!count) return;
    sc_text_add(out, "<h2>Loss and gradient norm</h2>\n<p class=\"soft\">The solid line is the reference, "
                     "and the dashed one the test. "
                     "Values that are not finite are left out.</p>\n");
    add_chart(out, points, count, "Loss", ref_loss, test_loss);
    add_chart(out, points, count, "Loss, test less reference", NULL, loss_gap);
    add_chart(out, points, count, "Gradient norm", ref_norm, test_norm);
}
