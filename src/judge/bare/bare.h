/* The verdict on two checkpoints, or two files of results that must agree. */
#ifndef SC_JUDGE_BARE_BARE_H
#define SC_JUDGE_BARE_BARE_H

#include "checkpoint/checkpoint.h"
#include "verdict/verdict.h"

/* Call it under sc_guard(). The verdict needs nothing from `arena`. */
sc_status sc_judge_bare(sc_arena *arena, const sc_checkpoint *ref, const sc_checkpoint *test,
                        double wanted_resolution, sc_verdict **out, sc_error *err);

#endif
