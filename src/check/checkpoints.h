/* `compare` on two checkpoints, or two files of results. */
#ifndef SC_CHECK_CHECKPOINTS_H
#define SC_CHECK_CHECKPOINTS_H

#include "verdict/verdict.h"

/* Call it under sc_guard(). The files are mapped into `arena`; the verdict needs nothing from it. */
sc_status sc_compare_checkpoints(sc_arena *arena, const char *ref, const char *test, double wanted_resolution,
                                 sc_verdict **out, sc_error *err);

#endif
