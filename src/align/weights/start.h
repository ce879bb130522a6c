/* Whether two runs start from the same values, also where one of them did not keep those. */
#ifndef SC_ALIGN_WEIGHTS_START_H
#define SC_ALIGN_WEIGHTS_START_H

#include "align/weights/layout.h"

/* The parts of a whole that a run starts from and uses. */
sc_parts sc_start_parts(sc_arena *scratch, const sc_layout *layout, int whole);
/* Makes those parts comparable with `ref`. For values that were not kept, the weights that step 1 read stand
 * in, since no matrix is stirred. False if nothing is left to compare. */
bool sc_starts_to_compare(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                          const sc_whole *whole, sc_parts *parts, sc_values *ref);

#endif
