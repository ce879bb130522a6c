/* What a program's models hand back to it: each tensor in a tuple, a dict or an object, over all passes. */
#ifndef SC_ALIGN_ACTIVATIONS_RETURNED_H
#define SC_ALIGN_ACTIVATIONS_RETURNED_H

#include "align/activations/sites.h"

typedef struct {
    uint64_t model;     /* equal in all runs for modules that hold the same weights */
    const char *slot;   /* its path in the result; empty if it is the result, NULL for a whole list */
    int whole;          /* see sc_site */
    bool last;          /* of the model that was called last */
    sc_entries entries; /* by rank, then in order; ranks' equal copies are listed once */
} sc_returned;
typedef SC_VEC(sc_returned) sc_returns;

sc_returns sc_returns_of(sc_arena *arena, const sc_layout *layout);
/* The one from the same model and slot, or NULL. */
const sc_returned *sc_same_slot(const sc_returns *among, const sc_returned *own);
/* The same, unless the slot is a position in a sequence that the two runs fill differently. */
const sc_returned *sc_namesake(const sc_returns *among, const sc_returns *siblings, const sc_returned *own);
/* Whether two differ only in a position, as the items of a list with a result for each sample do. */
bool sc_in_one_list(const sc_returned *a, const sc_returned *b);

#endif
