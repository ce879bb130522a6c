/* The weights that each optimizer step leaves behind. */
#ifndef SC_JUDGE_UPDATES_H
#define SC_JUDGE_UPDATES_H

#include "judge/facts.h"

typedef struct {
    sc_parts parts; /* none if a run did not record them */
    sc_diff diff;
    double size, limit; /* L2 norms: of the reference's update, and for the weights' difference */
} sc_update;

sc_update sc_compare_update(sc_arena *scratch, const sc_facts *facts, const sc_whole *whole, int step);
double sc_update_size(sc_arena *scratch, const sc_facts *facts, const sc_whole *whole, int step);
/* The test's parts as this step reads them, less copies that their rank never uses. */
sc_parts sc_live_weights(sc_arena *scratch, const sc_facts *facts, int whole, int step);
/* Whether some of a rank's part is the same after this step as before it. */
bool sc_kept_old_values(sc_arena *scratch, const sc_facts *facts, int whole, int step, int rank);
/* Of a segment that another follows: the relative error that a weight may have when that one starts, from how
 * far rounding had moved the runs apart by then. */
double sc_seam_drift(const sc_facts *facts);

#endif
