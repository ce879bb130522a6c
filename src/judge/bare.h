/* The verdict on two safetensors files of results that must agree. */
#ifndef SC_JUDGE_BARE_H
#define SC_JUDGE_BARE_H

#include "verdict/verdict.h"

/* Call it under sc_guard(). The files are mapped into `arena`; the verdict needs nothing from it. */
sc_status sc_judge_bare(sc_arena *arena, const char *ref_path, const char *test_path,
                        double wanted_resolution, sc_verdict **out, sc_error *err);

#endif
