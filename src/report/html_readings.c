/* Each tensor's error against its noise, along the model. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "report/markup.h"

enum { BOTTOM = 180, ZERO_GAP = 16, MOST_COLUMNS = 206, MOST_LEVELS = 6, MOST_ROWS = 40, LONGEST_LABEL = 48 };

typedef SC_VEC(const sc_reading *) readings;

/* Powers of ten. */
typedef struct {
    int low, high;
} decades;

static const char *const titles[] = {[SC_PHASE_INIT] = "Starting weights",
                                     [SC_PHASE_INPUT] = "Inputs",
                                     [SC_PHASE_FORWARD] = "Forward values",
                                     [SC_PHASE_LOSS] = "Loss",
                                     [SC_PHASE_BACKWARD] = "Gradients of activations",
                                     [SC_PHASE_GRAD] = "Gradients of parameters",
                                     [SC_PHASE_NORM] = "Gradient norm",
                                     [SC_PHASE_UPDATE] = "Updated weights"};

static bool is_over(const sc_reading *reading) { return reading->error > reading->limit; }

/* How near its limit it is; a reading with no limit goes by its noise, and ranks below any that is over. */
static double urgency(const sc_reading *reading) {
    if (!(reading->error > 0)) return 0;
    if (!isnan(reading->limit)) return reading->limit > 0 ? reading->error / reading->limit : INFINITY;
    return 1 - 1 / (1 + (reading->noise > 0 ? reading->error / reading->noise : reading->error));
}

/* One reading for each tensor of a phase: that of `step`, or with step 0 its worst. */
static readings select_phase(sc_arena *arena, const sc_verdict *verdict, sc_phase phase, int64_t step) {
    const sc_reading **chosen = SC_NEW(arena, const sc_reading *, verdict->readings.count);
    readings picked = {.items = chosen};
    sc_table slots = {0};
    SC_EACH (const sc_reading, reading, &verdict->readings) {
        if (reading->phase != phase || (step && reading->step != step) || isnan(reading->error)) continue;
        uint64_t key = sc_hash_string(reading->tensor);
        const sc_reading **slot = sc_table_get(&slots, key);
        if (!slot) sc_table_put(arena, &slots, key, slot = &chosen[picked.count++]);
        if (!*slot || urgency(reading) > urgency(*slot)) *slot = reading;
    }
    return picked;
}

static decades span(const readings *shown) {
    double low = INFINITY, high = 0;
    SC_EACH (const sc_reading *, item, shown) {
        const double values[] = {(*item)->error, (*item)->noise, (*item)->limit};
        for (size_t i = 0; i < SC_COUNT(values); i++) {
            if (!(values[i] > 0) || isinf(values[i])) continue;
            low = fmin(low, values[i]);
            high = fmax(high, values[i]);
        }
    }
    if (high == 0) return (decades){-8, 0};
    int first = (int)floor(log10(low));
    return (decades){first, SC_MAX((int)ceil(log10(high)), first + 1)};
}

static int height_of(double value, decades range) {
    if (!(value > 0)) return BOTTOM;
    double part = fmin((log10(value) - range.low) / (range.high - range.low), 1);
    return BOTTOM - ZERO_GAP - (int)lround(part * (BOTTOM - ZERO_GAP - SC_CHART_TOP));
}

static const char *number(sc_arena *arena, double value) {
    return isnan(value) ? "-" : sc_format(arena, "%.1e", value);
}

static const char *short_name(sc_arena *arena, const char *name) {
    size_t length = name ? strlen(name) : 0;
    return length > LONGEST_LABEL ? sc_format(arena, "...%s", name + length - LONGEST_LABEL) : name;
}

static void add_mark(sc_text *marks, const sc_reading *reading, int x, int y, int size) {
    sc_arena *arena = marks->arena;
    const char *tip =
        sc_format(arena, "<title>%s, step %" PRId64 ": error %s, noise %s, limit %s</title>",
                  sc_markup(arena, reading->tensor), reading->step, number(arena, reading->error),
                  number(arena, reading->noise), number(arena, reading->limit));
    if (is_over(reading))
        sc_text_printf(marks, "<path class=\"over\" d=\"M%d %dl%d %dh%dz\">%s</path>\n", x, y - size - 2,
                       size + 2, 2 * size + 3, -2 * size - 4, tip);
    else
        sc_text_printf(marks, "<circle class=\"dot\" cx=\"%d\" cy=\"%d\" r=\"%d\">%s</circle>\n", x, y, size,
                       tip);
}

static void add_columns(sc_text *out, const readings *shown, decades range, const sc_finding *cause) {
    sc_text band = {.arena = out->arena}, limit = {.arena = out->arena}, marks = {.arena = out->arena};
    size_t columns = SC_MIN(shown->count, MOST_COLUMNS);
    bool joined = false;
    for (size_t column = 0; column < columns; column++) {
        int left = SC_CHART_LEFT + (int)(column * SC_CHART_WIDTH / columns),
            right = SC_CHART_LEFT + (int)((column + 1) * SC_CHART_WIDTH / columns);
        const sc_reading *worst = shown->items[column * shown->count / columns];
        for (size_t i = column * shown->count / columns; i < (column + 1) * shown->count / columns; i++) {
            const sc_reading *reading = shown->items[i];
            if (urgency(reading) > urgency(worst)) worst = reading;
            if (!cause || cause->phase != reading->phase || !sc_equal(cause->tensor, reading->tensor))
                continue;
            bool on_right = left > SC_CHART_LEFT + SC_CHART_WIDTH / 2;
            sc_text_printf(&marks, "<path class=\"line\" d=\"M%d %dV%d\"/>", (left + right) / 2, SC_CHART_TOP,
                           BOTTOM);
            sc_chart_label(&marks, (left + right) / 2 + (on_right ? -6 : 6), BOTTOM - 4,
                           on_right ? "end" : "start", "first cause");
        }
        sc_text_printf(&band, "V%dH%d", height_of(worst->noise, range), right);
        if (!isnan(worst->limit))
            sc_text_printf(&limit, "%c%d %dH%d", joined ? 'L' : 'M', left, height_of(worst->limit, range),
                           right);
        joined = !isnan(worst->limit);
        add_mark(&marks, worst, (left + right) / 2, height_of(worst->error, range),
                 columns > MOST_COLUMNS / 2 ? 2 : 3);
    }
    sc_text_printf(out, "<path class=\"band\" d=\"M%d %d%sV%dz\"/>\n", SC_CHART_LEFT, BOTTOM,
                   sc_text_string(&band), BOTTOM);
    int stride = (range.high - range.low) / MOST_LEVELS + 1;
    for (int power = range.high; power >= range.low; power -= stride)
        sc_chart_level(out, height_of(pow(10, power), range),
                       power ? sc_format(out->arena, "1e%d", power) : "1");
    sc_chart_level(out, BOTTOM, "0");
    sc_text_printf(out, "<path class=\"line dashed\" d=\"%s\"/>\n%s", sc_text_string(&limit),
                   sc_text_string(&marks));
}

static void add_phase(sc_text *out, const sc_verdict *verdict, sc_phase phase) {
    sc_arena *arena = out->arena;
    const sc_finding *cause = verdict->findings.count ? verdict->findings.items : NULL;
    int64_t step = cause ? cause->step : 0;
    readings shown = select_phase(arena, verdict, phase, step);
    if (!shown.count) shown = select_phase(arena, verdict, phase, step = 0);
    if (shown.count < 2) return; /* the table has it */
    sc_chart_begin(out,
                   sc_format(arena, "%s <span class=\"soft\">(%zu tensors, %s%s)</span>", titles[phase],
                             shown.count,
                             step ? sc_format(arena, "step %" PRId64, step) : "each at its worst step",
                             shown.count > MOST_COLUMNS ? "; a mark is the worst of its neighbours" : ""),
                   BOTTOM);
    add_columns(out, &shown, span(&shown), cause);
    sc_chart_label(out, SC_CHART_LEFT, BOTTOM + 20, "start", short_name(arena, shown.items[0]->tensor));
    sc_chart_label(out, SC_CHART_RIGHT, BOTTOM + 20, "end",
                   short_name(arena, shown.items[shown.count - 1]->tensor));
    sc_chart_end(out);
}

static int by_urgency(const void *first, const void *second) {
    const sc_reading *a = *(const sc_reading *const *)first, *b = *(const sc_reading *const *)second;
    if (urgency(a) != urgency(b)) return urgency(a) > urgency(b) ? -1 : 1;
    return a < b ? -1 : a > b;
}

static void add_table(sc_text *out, const sc_verdict *verdict) {
    sc_arena *arena = out->arena;
    size_t count = verdict->readings.count;
    const sc_reading **sorted = SC_NEW(arena, const sc_reading *, count);
    for (size_t i = 0; i < count; i++) sorted[i] = &verdict->readings.items[i];
    qsort((void *)sorted, count, sizeof *sorted, by_urgency);
    sc_text_printf(
        out,
        "<details%s><summary>The worst %zu of %zu readings</summary><table>\n<tr><th>Tensor<th>Phase<th "
        "class=\"number\">Step"
        "<th class=\"number\">Error<th class=\"number\">Noise<th class=\"number\">Limit<th></tr>\n",
        count < MOST_ROWS / 4 ? " open" : "", SC_MIN(count, MOST_ROWS), count);
    for (size_t i = 0; i < SC_MIN(count, MOST_ROWS); i++) {
        const sc_reading *reading = sorted[i];
        sc_text_printf(out,
                       "<tr><td><code>%s</code><td>%s<td class=\"number\">%" PRId64
                       "<td class=\"number\">%s<td class=\"number\">%s"
                       "<td class=\"number\">%s<td class=\"number bug\">%s</tr>\n",
                       sc_markup(arena, reading->tensor), sc_phase_name(reading->phase), reading->step,
                       number(arena, reading->error), number(arena, reading->noise),
                       number(arena, reading->limit), is_over(reading) ? "&#9650; over" : "");
    }
    sc_text_add(out, "</table></details>\n");
}

void sc_html_readings(sc_text *out, const sc_verdict *verdict) {
    if (!verdict->readings.count) return;
    sc_text_add(out, "<h2>Error along the model</h2>\n<p class=\"soft\">Relative error of each tensor: "
                     "&#9679; within its limit, &#9650; past it. "
                     "The shaded band is what rounding alone does, and the dashed line is the limit.</p>\n");
    for (size_t phase = 0; phase < SC_COUNT(titles); phase++) add_phase(out, verdict, (sc_phase)phase);
    add_table(out, verdict);
}
