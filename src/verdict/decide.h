/* The one place where findings become an answer: for traces, logs, bare files and replica watches alike. */
#ifndef SC_VERDICT_DECIDE_H
#define SC_VERDICT_DECIDE_H

#include "verdict/finding.h"

typedef struct {
    sc_answer answer;
    sc_findings findings; /* those that count, each with its class; the cause of the answer comes first */
    bool wants_pinning;   /* a rerun as the same job could show a bug, or say where one is */
} sc_decision;

/* A pure function; the new list goes into the arena of `all`. `complete` says that what must agree was really
 * compared: without it, no findings mean `inconclusive`, not `rounding`. */
sc_decision sc_decide(const sc_findings *all, bool complete);

#endif
