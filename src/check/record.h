/* `record`: one launch, perhaps as one of many writers of the same trace. */
#ifndef SC_CHECK_RECORD_H
#define SC_CHECK_RECORD_H

#include "launch/launch.h"

typedef struct {
    const char *output;
    sc_strings words;
    sc_plan plan;     /* steps, steer, stir, twin and reference count; a reference sets the first three */
    bool keep_stdout; /* the command's output goes to stderr */
    double timeout;
    sc_sink progress;
    const volatile int *interrupt, *signals; /* as in sc_launcher */
    bool no_guard;
    sc_strings allow_write;
} sc_recording;

typedef struct {
    sc_trace *trace; /* NULL where other writers hold the rest of the ranks, and after a replica watch */
    sc_ids ranks;    /* then: those that this one recorded */
    int world;
    const char *guard;    /* what it held back, or NULL */
    sc_own_exit own_exit; /* also after a failure */
} sc_recorded;

sc_status sc_recording_run(sc_arena *arena, const sc_recording *recording, sc_recorded *out, sc_error *err);

#endif
