/* A test that stops and resumes is recorded in segments: one for each process, or each model that it builds.
 * Each is a whole record with ranks of its own, and counts its steps from 1. A seam lies between two. */
#ifndef SC_TRACE_SEGMENTS_H
#define SC_TRACE_SEGMENTS_H

#include "base/json.h"
#include "tensor/dtype.h"

typedef struct sc_trace sc_trace;

typedef struct {
    int after;              /* so many of the trace's steps lie before this step 1; 0 if there is no seam */
    int skipped;            /* the same, for a reference that was read from there on */
    bool awaited;           /* the program was known to resume later */
    const sc_trace *before; /* the segment before; for a reference, all of it */
    const sc_trace *next;
} sc_seam;

/* What a step inherits from the steps before it: see `carried` in docs/traces.md. */
typedef struct {
    const char *what, *name, *key;
    double value;
    double count, square, pattern, roundoff; /* of a tensor */
    bool rounded;
} sc_carried;

sc_carried sc_carried_of(sc_arena *arena, const sc_json *line);
/* Whether an event says something of all later steps too. */
bool sc_event_lasts(const char *event);

/* Opens the later segments of a trace, if it has any. */
sc_status sc_open_segments(sc_arena *arena, sc_trace *first, sc_error *err);
/* A reference as a run that resumes after so many steps must continue it: it starts from the weights of then.
 */
sc_status sc_reference_after(sc_arena *arena, const sc_trace *whole, int steps, sc_trace **out,
                             sc_error *err);
/* Whether a test may resume against this reference. */
bool sc_can_be_resumed(const sc_trace *reference);

#endif
