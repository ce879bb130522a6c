/* Which passes without a gradient are still part of their step: a teacher's, a VAE's, or a generator's while
 * its critic learns. */
#ifndef SC_TRACE_FROZEN_H
#define SC_TRACE_FROZEN_H

#include "trace/trace.h"

/* Makes training passes of those of a frozen model that the steps keep calling on their own batches. Any
 * other is being evaluated. True if some frozen model feeds the steps. */
bool sc_adopt_frozen_passes(sc_arena *scratch, sc_record *record);
/* Takes back those of a trained model that had no backward, where another of its passes in that step had. */
void sc_mark_rehearsals(sc_arena *scratch, sc_record *record);

#endif
