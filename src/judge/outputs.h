/* Every tensor that the reference's models return, in a program that only infers, against the test's. */
#ifndef SC_JUDGE_OUTPUTS_H
#define SC_JUDGE_OUTPUTS_H

#include "judge/activations.h"

typedef enum {
    SC_OUTPUT_WRONG,
    SC_OUTPUT_UNSURE,  /* it differs, as it also could in a right run */
    SC_OUTPUT_ALONE,   /* the test returns nothing like it */
    SC_OUTPUT_BOUNDED, /* a mean over the batch, which lies between the means of the test's parts */
    SC_OUTPUT_RIGHT
} sc_output_state;

typedef struct {
    const char *name;
    sc_output_state state;
    const char *why; /* it is unsure */
    double error, noise, limit, factor;
    bool integers, terms; /* the latter: the ranks' tensors add up to it */
    bool is_final;        /* it is the tensor of sc_final_output() */
    bool last;            /* of the model that was called last */
    bool is_scalar;
} sc_output;

typedef struct sc_outputs {
    sc_output *items;
    size_t count, capacity;
} sc_outputs;

/* `activations` has learnt from the inner modules where the test holds each row and feature. */
const sc_outputs *sc_compare_outputs(const sc_facts *facts, const sc_activations *activations);

#endif
