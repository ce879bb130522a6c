/* What an `unsure` event means: the capture states a cause, and the table here gives its words and its reach.
 */
#ifndef SC_TRACE_DOUBTS_H
#define SC_TRACE_DOUBTS_H

#include "base/json.h"

/* The first thing that a cause can change within a step. */
typedef enum { SC_ACTS_ANYWHERE, SC_ACTS_FROM_LOSS, SC_ACTS_FROM_UPDATE } sc_onset;

/* It can excuse a failure from `onset` in `step` on, and any in a later step. */
typedef struct {
    const char *text;
    int step;
    sc_onset onset;
    bool cancels; /* where both runs have it */
} sc_doubt;
typedef SC_VEC(sc_doubt) sc_doubts;

/* An event with free text, or with a cause that this version does not know, excuses everything. */
sc_doubt sc_doubt_of(sc_arena *arena, const sc_json *event, int step);
/* Keeps a copy. A doubt that the list has, or has no room for, widens one that is there. */
void sc_doubts_add(sc_arena *arena, sc_doubts *list, sc_doubt doubt);

#endif
