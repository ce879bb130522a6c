/* Replays the reference's top-k choices where rounding could have tipped them, and only there:
 * a choice that differs by a clear margin stays, and shows as the bug that it is. */
#ifndef SC_RECORD_ROUTE_H
#define SC_RECORD_ROUTE_H

#include "base/hash.h"
#include "trace/trace.h"

/* The reference's tokens at one step, indexed as they are needed. Begin with `{0}`, and free the arena. */
typedef struct {
    sc_arena arena;
    int step;
    sc_table by_widths;
    int64_t compared; /* pairs of tokens */
} sc_routes;

/* See sc_recorder_route(). Returns how many rows were changed. */
int64_t sc_replay_routes(sc_routes *routes, const sc_trace *reference, int step, const sc_tensor *scores,
                         const sc_tensor *features, sc_tensor *choices, sc_dtype compute);

#endif
