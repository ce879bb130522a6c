/* Where in the first wrong tensor the error lies. */
#include <inttypes.h>
#include <math.h>

#include "report/markup.h"

enum { WIDTH = SC_CHART_WIDTH, TALLEST = 256, ROW_HEIGHT = 40, SHADES = 6, MOST_BORDERS = 64 };

/* From 0, blank, to SHADES. Each shade is half a power of ten. */
static int shade_of(double error, double largest) {
    if (!(error > 0)) return 0;
    return error >= largest ? SHADES : (int)fmax(ceil(SHADES + 2 * log10(error / largest)), 0);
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
        sc_text_printf(out, "<path class=\"cells heat%d\" d=\"%s\"/>\n", shade,
                       sc_text_string(&shapes[shade]));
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
        sc_chart_text(out, labelled = x, bottom + 18, "middle", map->column_borders.count > 1 ? "wide" : "",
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
    sc_text_add(out, "<div class=\"key\">");
    for (int shade = 0; shade <= SHADES; shade++)
        sc_text_printf(out, "<span><b class=\"heat%d\"></b> up to %.2g</span>", shade,
                       largest * pow(10, (shade - SHADES) / 2.0));
    sc_text_add(out, "</div>\n");
}

void sc_html_heat_map(sc_text *out, const sc_heat_map *map) {
    if (!map || map->rows < 1 || map->columns < 1) return;
    double largest = 0;
    for (size_t i = 0; i < (size_t)map->rows * (size_t)map->columns; i++)
        if (isfinite(map->cells[i])) largest = fmax(largest, map->cells[i]);
    int height = SC_MIN(TALLEST, ROW_HEIGHT * SC_MIN(map->rows, TALLEST));
    sc_text_printf(
        out,
        "<h2>The first wrong tensor</h2>\n<p class=\"soft\">The error in each part, relative to the tensor's "
        "typical value. %s"
        "Dashed lines are the borders of shards or micro-batches; a slash marks what was not compared.</p>\n",
        map->activation ? "Rows are the reference's tokens or samples, and columns are features. " : "");
    sc_chart_begin(out,
                   sc_format(out->arena,
                             "%s <code>%s</code> <span class=\"soft\">(%" PRId64 " &times; %" PRId64
                             ")</span>",
                             map->part ? map->part : "", sc_markup(out->arena, map->tensor), map->tensor_rows,
                             map->tensor_columns),
                   0, SC_CHART_TOP + height);
    add_cells(out, map, height, largest);
    add_borders(out, map, height);
    sc_chart_end(out);
    add_key(out, largest);
}
