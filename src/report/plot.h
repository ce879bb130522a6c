/* Curves for a terminal and for a spreadsheet. */
#ifndef SC_REPORT_PLOT_H
#define SC_REPORT_PLOT_H

#include "base/text.h"
#include "verdict/verdict.h"

/* Both losses, and under them the size of their gap on a logarithmic scale. With `single`, the reference
 * alone. Plain ASCII, so that it survives a job's log file. Adds nothing for fewer than two losses. */
void sc_plot_curve(sc_text *out, const sc_curve_point *points, size_t count, bool single);

/* A header, then a row for each step. A value that is absent or not finite is an empty cell. */
void sc_curve_csv(sc_text *out, const sc_curve_point *points, size_t count);

#endif
