/* Measures the parts that a run's ranks hold of one whole weight or gradient. */
#ifndef SC_JUDGE_PARTS_H
#define SC_JUDGE_PARTS_H

#include "align/weights/layout.h"

/* Compares parts, divided by `factor`, with a whole. Where there are copies, the worst counts. */
sc_diff sc_parts_measure(const sc_parts *parts, int whole, const sc_values *ref, double factor);
/* How far apart the copies among some parts are, as an L2 norm. `rank` gets one that disagrees. */
double sc_copies_gap(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole, int *rank);
/* How far a whole's starting parts are from the reference's; 0 if a cast explains it. It leaves in `parts`
 * what it compared. */
double sc_start_error(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                      const sc_whole *whole, sc_parts *parts);
/* An L2 norm; infinite if only one side has an infinity or a NaN. */
double sc_distance(const sc_diff *diff);

#endif
