/* Where in the first wrong tensor the error lies. */
#include <inttypes.h>
#include <math.h>

#include "report/markup.h"

enum {
    WIDTH = 680,
    TALLEST = 300,
    ROW_HEIGHT = 40,
    SHADES = 6,
    MOST_BORDERS = 64,
    KEY_LEFT = SC_CHART_LEFT + WIDTH + 28
};

/* From 0, blank, to SHADES. Each shade is half a power of ten. */
static int shade_of(double error, double largest) {
    if (!(error > 0)) return 0;
    return error >= largest ? SHADES : (int)fmax(ceil(SHADES + 2 * log10(error / largest)), 0);
}

static const char *opacity(sc_arena *arena, int shade) {
    return sc_format(arena, "%d%%", 100 * shade * shade / (SHADES * SHADES));
}

static int along(int64_t index, int64_t count, int length) {
    return (int)((double)index / (double)SC_MAX(count, 1) * length);
}

static void add_cells(sc_text *out, const sc_heat_map *map, int height, double largest) {
    sc_text shapes[SHADES + 1], gaps = {.arena = out->arena};
    for (int shade = 0; shade <= SHADES; shade++) shapes[shade] = (sc_text){.arena = out->arena};
    for (int row = 0; row < map->rows; row++)
        for (int column = 0; column < map->columns; column++) {
            double error = map->cells[(size_t)row * (size_t)map->columns + (size_t)column];
            int left = SC_CHART_LEFT + along(column, map->columns, WIDTH),
                right = SC_CHART_LEFT + along(column + 1, map->columns, WIDTH);
            int top = SC_CHART_TOP + along(row, map->rows, height),
                bottom = SC_CHART_TOP + along(row + 1, map->rows, height);
            if (isnan(error))
                sc_text_printf(&gaps, "M%d %dL%d %d", left, bottom, right, top);
            else
                sc_text_printf(&shapes[shade_of(error, largest)], "M%d %dH%dV%dH%dz", left, top, right,
                               bottom, left);
        }
    for (int shade = 1; shade <= SHADES; shade++)
        sc_text_printf(out, "<path class=\"cells\" fill-opacity=\"%s\" d=\"%s\"/>\n",
                       opacity(out->arena, shade), sc_text_string(&shapes[shade]));
    sc_text_printf(out, "<path class=\"frame\" d=\"%sM%d %dh%dv%dh%dz\"/>\n", sc_text_string(&gaps),
                   SC_CHART_LEFT, SC_CHART_TOP, WIDTH, height, -WIDTH);
}

static void add_borders(sc_text *out, const sc_heat_map *map, int height) {
    sc_arena *arena = out->arena;
    int bottom = SC_CHART_TOP + height, labelled = SC_CHART_TOP + 10;
    for (size_t i = 0; i < SC_MIN(map->row_borders.count, MOST_BORDERS); i++) {
        int y = SC_CHART_TOP + along(map->row_borders.items[i], map->tensor_rows, height);
        sc_text_printf(out, "<path class=\"line dashed border\" d=\"M%d %dh%d\"/>", SC_CHART_LEFT - 4, y,
                       WIDTH + 8);
        if (y < labelled + 10 || y > bottom - 16) continue;
        sc_chart_label(out, SC_CHART_LEFT - 8, labelled = y + 4, "end",
                       sc_format(arena, "%" PRId64, map->row_borders.items[i]));
    }
    labelled = SC_CHART_LEFT + 30;
    for (size_t i = 0; i < SC_MIN(map->column_borders.count, MOST_BORDERS); i++) {
        int x = SC_CHART_LEFT + along(map->column_borders.items[i], map->tensor_columns, WIDTH);
        sc_text_printf(out, "<path class=\"line dashed border\" d=\"M%d %dv%d\"/>", x, SC_CHART_TOP - 4,
                       height + 8);
        if (x < labelled + 48 || x > SC_CHART_LEFT + WIDTH - 60) continue;
        sc_chart_label(out, labelled = x, bottom + 18, "middle",
                       sc_format(arena, "%" PRId64, map->column_borders.items[i]));
    }
    sc_chart_label(out, SC_CHART_LEFT - 8, SC_CHART_TOP + 10, "end", "row 0");
    if (map->tensor_rows > 1)
        sc_chart_label(out, SC_CHART_LEFT - 8, bottom, "end",
                       sc_format(arena, "%" PRId64, map->tensor_rows - 1));
    sc_chart_label(out, SC_CHART_LEFT, bottom + 18, "start", "column 0");
    sc_chart_label(out, SC_CHART_LEFT + WIDTH, bottom + 18, "end",
                   sc_format(arena, "%" PRId64, map->tensor_columns - 1));
}

static void add_key(sc_text *out, double largest) {
    for (int shade = SHADES; shade >= 0; shade--) {
        int top = SC_CHART_TOP + (SHADES - shade) * 17;
        sc_text_printf(
            out,
            "<rect class=\"cells grid\" fill-opacity=\"%s\" x=\"%d\" y=\"%d\" width=\"16\" height=\"16\"/>",
            opacity(out->arena, shade), KEY_LEFT, top);
        sc_chart_label(out, KEY_LEFT + 24, top + 12, "start",
                       sc_format(out->arena, "up to %.1e", largest * pow(10, (shade - SHADES) / 2.0)));
    }
}

void sc_html_heat_map(sc_text *out, const sc_heat_map *map) {
    if (!map || map->rows < 1 || map->columns < 1) return;
    double largest = 0;
    for (size_t i = 0; i < (size_t)map->rows * (size_t)map->columns; i++)
        if (isfinite(map->cells[i])) largest = fmax(largest, map->cells[i]);
    int height = SC_MIN(TALLEST, ROW_HEIGHT * SC_MIN(map->rows, TALLEST));
    sc_text_add(out, "<h2>The first wrong tensor</h2>\n<p class=\"soft\">Error against the tensor's typical "
                     "value. Dashed lines are "
                     "the borders of shards; a slash marks what was not compared.</p>\n");
    sc_chart_begin(out,
                   sc_format(out->arena,
                             "<code>%s</code> <span class=\"soft\">(%" PRId64 " &times; %" PRId64 ")</span>",
                             sc_markup(out->arena, map->tensor), map->tensor_rows, map->tensor_columns),
                   SC_CHART_TOP + SC_MAX(height, 17 * SHADES));
    add_cells(out, map, height, largest);
    add_borders(out, map, height);
    add_key(out, largest);
    sc_chart_end(out);
}
