/* A frozen model's passes have no gradient, and can still be part of the step: a teacher's, or a VAE's. */
#ifndef SC_TRACE_FROZEN_H
#define SC_TRACE_FROZEN_H

#include "trace/trace.h"

/* Makes training passes of those of a model that every step calls on its own batch. Any other is being
 * evaluated. True if some frozen model feeds the steps. */
bool sc_adopt_frozen_passes(sc_arena *scratch, sc_record *record);

#endif
