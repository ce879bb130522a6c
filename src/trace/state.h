/* The ledger: sums that stand for the buffers and untrained parameters of a rank's live modules. */
#ifndef SC_TRACE_STATE_H
#define SC_TRACE_STATE_H

#include "base/json.h"
#include "tensor/dtype.h"

typedef struct {
    double count, sum, square, pattern;
} sc_state_sums;

typedef struct {
    const char *name, *class_name; /* its name in its model; the class of the module that holds it */
    const char *model;             /* that model's class; NULL for one that is trained */
    const char *unreadable;        /* why, or NULL */
    bool buffer, unsaved, in_passes;
    /* Of an optimizer's state, whose class it has, and its key as the name: */
    int parameter;
    bool per_value; /* it has one number for each of the weight's */
    sc_dtype dtype;
    uint64_t shape;           /* a hash */
    sc_state_sums start, end; /* a count of 0 if it was not there */
} sc_state;

typedef struct {
    int after; /* so many steps; 0 if the record has no ledger */
    SC_VEC(sc_state) states, of_optimizers;
} sc_ledger;

/* Adds a `state` event. Returns what is wrong with it, or NULL. */
const char *sc_ledger_add(sc_arena *arena, sc_ledger *ledger, const sc_json *line);

#endif
