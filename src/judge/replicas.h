/* The verdict from one run's replica watch: `bug` or `inconclusive`, since one run cannot show `rounding`. */
#ifndef SC_JUDGE_REPLICAS_H
#define SC_JUDGE_REPLICAS_H

#include "verdict/verdict.h"

/* Call it under sc_guard(). The caller frees *out. */
sc_status sc_judge_replicas(sc_arena *arena, const char *folder, sc_verdict **out, sc_error *err);

#endif
