/* Users' text in HTML and XML, and the frame and pictures of a page. A page has no script and loads nothing.
 */
#ifndef SC_REPORT_MARKUP_H
#define SC_REPORT_MARKUP_H

#include "base/text.h"
#include "verdict/verdict.h"

/* Safe as an element's text and in a quoted attribute. NULL gives "". */
const char *sc_markup(sc_arena *arena, const char *text);
/* The same for an HTML element's text, with words in backticks as code. */
const char *sc_html_prose(sc_arena *arena, const char *text);

void sc_html_begin(sc_text *out, const char *title);
void sc_html_end(sc_text *out);
/* The answer as a badge that needs no colour. */
const char *sc_html_badge(sc_arena *arena, sc_answer answer);

/* Each adds a heading and SVG figures, or nothing if the verdict lacks the data. Their size is bounded. */
void sc_html_readings(sc_text *out, const sc_verdict *verdict);
void sc_html_heat_map(sc_text *out, const sc_heat_map *map);
void sc_html_curves(sc_text *out, const sc_curve_point *points, size_t count);

/* What the page's charts share. Coordinates are whole numbers, so no locale can change them. */
enum {
    SC_CHART_LEFT = 76,
    SC_CHART_RIGHT = 900,
    SC_CHART_TOP = 12,
    SC_CHART_WIDTH = SC_CHART_RIGHT - SC_CHART_LEFT
};

/* `caption` is HTML. The plot ends at `bottom`, with room below it for one line of labels, and `top`
 * pixels above. */
void sc_chart_begin(sc_text *out, const char *caption, int top, int bottom);
void sc_chart_end(sc_text *out);
void sc_chart_level(sc_text *out, int y, const char *label);
/* `anchor` is "start", "middle" or "end". The text is the user's. */
void sc_chart_label(sc_text *out, int x, int y, const char *anchor, const char *text);
/* `style` is its classes; "wide" and "narrow" show it only on such a screen. */
void sc_chart_text(sc_text *out, int x, int y, const char *anchor, const char *style, const char *text);
const char *sc_chart_x(sc_arena *arena, int x); /* for anything but a path */

#endif
