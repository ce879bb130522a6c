#include "report/svg.h"

#include "report/markup.h"

void sc_chart_begin(sc_text *out, const char *caption, int bottom) {
    sc_text_printf(out, "<figure><figcaption>%s</figcaption>\n<svg viewBox=\"0 0 %d %d\">\n", caption,
                   SC_CHART_RIGHT + 12, bottom + 26);
}

void sc_chart_end(sc_text *out) { sc_text_add(out, "</svg></figure>\n"); }

void sc_chart_label(sc_text *out, int x, int y, const char *anchor, const char *text) {
    sc_text_printf(out, "<text x=\"%d\" y=\"%d\" text-anchor=\"%s\">%s</text>\n", x, y, anchor,
                   sc_markup(out->arena, text));
}

void sc_chart_level(sc_text *out, int y, const char *label) {
    sc_text_printf(out, "<path class=\"grid\" d=\"M%d %dH%d\"/>", SC_CHART_LEFT, y, SC_CHART_RIGHT);
    sc_chart_label(out, SC_CHART_LEFT - 8, y + 4, "end", label);
}
