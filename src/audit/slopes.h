/* Finite differences, put together over the ranks: for each direction, the slope that the gradient predicts
 * and the slope that was measured. */
#ifndef SC_AUDIT_SLOPES_H
#define SC_AUDIT_SLOPES_H

#include "audit/probes.h"

typedef struct {
    double predicted, size; /* `size` is what a random direction of this length predicts on average */
    double measured, error;
    bool idle_weight; /* one of them gets no gradient at all */
    bool partial;     /* some of its gradient was not seen */
    int weights;
    const sc_held *last; /* the one that a pass uses last, and backward reaches first; NULL if it has none */
} sc_direction;

/* What a function's own backward adds to the gradient, beyond its forward's derivative. */
typedef struct {
    const char *name;
    bool passes_on;
    double *slopes, *errors;
} sc_own_backward;

typedef struct {
    SC_VEC(sc_direction) directions;
    int *merged; /* copies that moved in different directions join them: the one that stands for each */
    SC_VEC(sc_own_backward) functions;
    bool replayed; /* some term comes from a replay */
} sc_measured;

sc_measured sc_measure_slopes(const sc_audited *run, sc_slopes *slopes);

#endif
