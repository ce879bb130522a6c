/* Each tensor's error against its noise, along the model. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "report/markup.h"

enum { BOTTOM = 180, ZERO_GAP = 16, MOST_COLUMNS = 206, MOST_LEVELS = 6, MOST_ROWS = 40, LONGEST_LABEL = 48 };
enum { SHORT_LABEL = 34, MOST_CALLOUTS = 4, CALLOUT_HEIGHT = 17, NAMED_BLOCKS = 6 };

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

/* One reading for each tensor of a phase, or for each block: that of `step`, or with step 0 its worst. */
static readings select_phase(sc_arena *arena, const sc_verdict *verdict, sc_phase phase, int64_t step,
                             bool blocks) {
    const sc_reading **chosen = SC_NEW(arena, const sc_reading *, verdict->readings.count);
    readings picked = {.items = chosen};
    sc_table slots = {0};
    SC_EACH (const sc_reading, reading, &verdict->readings) {
        const char *name = blocks ? reading->block : reading->tensor;
        if (reading->phase != phase || (step && reading->step != step) || isnan(reading->error) || !name)
            continue;
        const sc_reading **slot = sc_table_get(&slots, sc_hash_string(name));
        if (!slot) sc_table_put(arena, &slots, sc_hash_string(name), slot = &chosen[picked.count++]);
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

static const char *short_name(sc_arena *arena, const char *name, size_t most) {
    size_t length = strlen(name);
    return length > most ? sc_format(arena, "...%s", name + length - most) : name;
}

typedef struct {
    readings shown;
    bool blocks; /* each reading stands for its block */
    decades range;
    size_t columns;
} chart;

static const char *name_in(const chart *c, size_t index) {
    return c->blocks ? c->shown.items[index]->block : c->shown.items[index]->tensor;
}

static size_t first_in(const chart *c, size_t column) { return column * c->shown.count / c->columns; }
static int edge_of(const chart *c, size_t column) {
    return SC_CHART_LEFT + (int)(column * SC_CHART_WIDTH / c->columns);
}

static int x_of(const chart *c, size_t index) {
    size_t column = ((index + 1) * c->columns - 1) / c->shown.count;
    return (edge_of(c, column) + edge_of(c, column + 1)) / 2;
}

static void add_mark(sc_text *marks, const sc_reading *reading, int x, int y, int size) {
    sc_arena *arena = marks->arena;
    const char *tip =
        sc_format(arena, "<title>%s, step %" PRId64 ": error %s, noise %s, limit %s</title>",
                  sc_markup(arena, reading->tensor), reading->step, number(arena, reading->error),
                  number(arena, reading->noise), number(arena, reading->limit));
    if (is_over(reading))
        sc_text_printf(marks,
                       "<text class=\"over\" x=\"%s\" y=\"%d\" text-anchor=\"middle\">%s&#9650;</text>\n",
                       sc_chart_x(arena, x), y + 4, tip);
    else
        sc_text_printf(marks, "<circle class=\"dot\" cx=\"%s\" cy=\"%d\" r=\"%d\">%s</circle>\n",
                       sc_chart_x(arena, x), y, size, tip);
}

static void add_columns(sc_text *out, const chart *c) {
    sc_text band = {.arena = out->arena}, limit = {.arena = out->arena}, marks = {.arena = out->arena};
    decades range = c->range;
    bool joined = false;
    for (size_t column = 0; column < c->columns; column++) {
        int left = edge_of(c, column), right = edge_of(c, column + 1);
        const sc_reading *worst = c->shown.items[first_in(c, column)];
        for (size_t i = first_in(c, column); i < first_in(c, column + 1); i++)
            if (urgency(c->shown.items[i]) > urgency(worst)) worst = c->shown.items[i];
        sc_text_printf(&band, "V%dH%d", height_of(worst->noise, range), right);
        if (!isnan(worst->limit))
            sc_text_printf(&limit, "%c%d %dH%d", joined ? 'L' : 'M', left, height_of(worst->limit, range),
                           right);
        joined = !isnan(worst->limit);
        add_mark(&marks, worst, (left + right) / 2, height_of(worst->error, range),
                 c->columns > MOST_COLUMNS / 2 ? 2 : 3);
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

static int by_index(const void *a, const void *b) {
    return *(const size_t *)a < *(const size_t *)b ? -1 : *(const size_t *)a > *(const size_t *)b;
}

/* The failing ones that get a name: the finding's own, the last, which backward reaches first, and the worst.
 * Where none fails, the one nearest its limit. */
static size_t choose_callouts(const chart *c, const char *cause, size_t chosen[MOST_CALLOUTS]) {
    size_t count = 0, last = SIZE_MAX;
    for (size_t i = 0; i < c->shown.count; i++) last = is_over(c->shown.items[i]) ? i : last;
    for (; count < (last == SIZE_MAX ? 1 : MOST_CALLOUTS); count++) {
        double best = 0;
        for (size_t i = 0; i < c->shown.count; i++) {
            const sc_reading *reading = c->shown.items[i];
            bool taken = last != SIZE_MAX && !is_over(reading);
            for (size_t j = 0; j < count; j++) taken |= chosen[j] == i;
            double rank =
                i == last || sc_equal(reading->tensor, cause) ? INFINITY : fmin(urgency(reading), DBL_MAX);
            if (taken || !(rank > best)) continue;
            best = rank;
            chosen[count] = i;
        }
        if (best == 0) break;
    }
    qsort(chosen, count, sizeof *chosen, by_index);
    return count;
}

/* Each has a line of its own above the plot. The outermost are on top, so that leaders cross few names. */
static void add_callouts(sc_text *out, const chart *c, const size_t *chosen, size_t count) {
    sc_text names = {.arena = out->arena};
    for (size_t row = 0, low = 0, high = count; row < count; row++) {
        bool right = x_of(c, chosen[high - 1]) > SC_CHART_LEFT + SC_CHART_WIDTH * (high < count ? 4 : 5) / 10;
        high -= right;
        size_t index = chosen[right ? high : low];
        low += !right;
        int x = x_of(c, index), y = (int)(row + 1 - count) * CALLOUT_HEIGHT,
            edge = right ? SC_CHART_RIGHT : SC_CHART_LEFT;
        sc_text_printf(
            out, "<path class=\"frame\" d=\"M%d %dV%d\"/><path class=\"frame narrow\" d=\"M%d %dH%d\"/>", x,
            y - 4, height_of(c->shown.items[index]->error, c->range) - 4, x, y + 3, edge);
        const char *anchor = right ? "end" : "start";
        sc_chart_text(&names, x + (right ? -5 : 5), y, anchor, "name wide",
                      sc_format(out->arena, "%s %s", short_name(out->arena, name_in(c, index), LONGEST_LABEL),
                                number(out->arena, c->shown.items[index]->error)));
        sc_chart_text(&names, edge, y, anchor, "name narrow",
                      short_name(out->arena, name_in(c, index), SHORT_LABEL));
    }
    sc_text_add(out, sc_text_string(&names));
}

static void add_resolution(sc_text *out, const chart *c, double median) {
    int y = height_of(median, c->range);
    sc_text_printf(out, "<path class=\"resolution\" d=\"M%d %dH%d\"/>", SC_CHART_LEFT, y, SC_CHART_RIGHT);
    sc_chart_text(out, SC_CHART_LEFT + 8, BOTTOM - 4, "start", "green",
                  sc_format(out->arena, "green: resolution %.1e", median));
}

static void add_axis(sc_text *out, const chart *c) {
    size_t last = c->shown.count - 1;
    bool each = c->blocks && last < NAMED_BLOCKS;
    for (size_t i = 0; each && i <= last; i++)
        sc_chart_text(out, x_of(c, i), BOTTOM + 20, "middle", "wide",
                      short_name(out->arena, name_in(c, i), SHORT_LABEL / 2));
    for (int narrow = each; narrow < 2; narrow++) {
        size_t most = narrow ? SHORT_LABEL / 2 - 2 : LONGEST_LABEL;
        const char *style = narrow ? "narrow" : "wide";
        sc_chart_text(out, SC_CHART_LEFT, BOTTOM + 20, "start", style,
                      short_name(out->arena, name_in(c, 0), most));
        sc_chart_text(out, SC_CHART_RIGHT, BOTTOM + 20, "end", style,
                      short_name(out->arena, name_in(c, last), most));
    }
}

static void add_chart(sc_text *out, const sc_verdict *verdict, sc_phase phase, bool blocks) {
    sc_arena *arena = out->arena;
    const sc_finding *cause = verdict->findings.count ? verdict->findings.items : NULL;
    int64_t step = cause ? cause->step : 0;
    SC_EACH (const sc_reading, reading, &verdict->readings)
        step = blocks && reading->alone ? reading->step : step;
    chart c = {select_phase(arena, verdict, phase, step, blocks), blocks};
    if (!c.shown.count) c.shown = select_phase(arena, verdict, phase, step = 0, blocks);
    if (c.shown.count < 2) return; /* the table has it */
    c.range = span(&c.shown);
    c.columns = SC_MIN(c.shown.count, MOST_COLUMNS);
    size_t over = 0, chosen[MOST_CALLOUTS],
           callouts = choose_callouts(&c, cause ? cause->tensor : NULL, chosen);
    SC_EACH (const sc_reading *, reading, &c.shown) over += is_over(*reading);
    sc_chart_begin(out,
                   sc_format(arena, "%s <span class=\"soft\">(%zu of %zu past the limit, %s%s)</span>",
                             blocks ? "The worst in each block" : titles[phase], over, c.shown.count,
                             !step                     ? "each at its worst step"
                             : c.shown.items[0]->alone ? "with each block run alone"
                                                       : sc_format(arena, "step %" PRId64, step),
                             c.shown.count > MOST_COLUMNS ? "; a mark is the worst of its neighbours" : ""),
                   (int)callouts * CALLOUT_HEIGHT, BOTTOM);
    add_columns(out, &c);
    if (!blocks && verdict->resolution.tensor && verdict->resolution.median > 0)
        add_resolution(out, &c, verdict->resolution.median);
    add_callouts(out, &c, chosen, callouts);
    add_axis(out, &c);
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
    sc_text_printf(
        out,
        "<h2>Error along the model</h2>\n<p class=\"soft\">Relative error of each tensor: "
        "&#9679; within its limit, &#9650; past it. "
        "The shaded band is what rounding alone does, and the dashed line is the limit.%s</p>\n",
        verdict->resolution.tensor ? " An error under the green line could hide in a typical tensor." : "");
    for (size_t phase = 0; phase < SC_COUNT(titles); phase++) {
        add_chart(out, verdict, (sc_phase)phase, false);
        add_chart(out, verdict, (sc_phase)phase, true);
    }
    add_table(out, verdict);
}
