/* What a trace holds. */
#ifndef SC_REPORT_OVERVIEW_H
#define SC_REPORT_OVERVIEW_H

#include "trace/trace.h"

const char *sc_trace_extent(sc_arena *arena, const sc_trace *trace); /* "2 ranks, 3 steps, 1.5 MB" */
/* With `tensors`, every recorded tensor is listed too. */
void sc_overview_text(sc_text *out, const sc_trace *trace, bool tensors);
void sc_overview_json(sc_text *out, const sc_trace *trace, bool tensors);

#endif
