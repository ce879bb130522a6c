/* What the page's charts share. Coordinates are whole numbers, so no locale can change them. */
#ifndef SC_REPORT_SVG_H
#define SC_REPORT_SVG_H

#include "base/text.h"

enum {
    SC_CHART_LEFT = 76,
    SC_CHART_RIGHT = 900,
    SC_CHART_TOP = 12,
    SC_CHART_WIDTH = SC_CHART_RIGHT - SC_CHART_LEFT
};

/* `caption` is HTML. The plot ends at `bottom`, with room below it for one line of labels. */
void sc_chart_begin(sc_text *out, const char *caption, int bottom);
void sc_chart_end(sc_text *out);
void sc_chart_level(sc_text *out, int y, const char *label);
/* `anchor` is "start", "middle" or "end". The text is the user's. */
void sc_chart_label(sc_text *out, int x, int y, const char *anchor, const char *text);

#endif
