/* The loss of a step, up to a factor that the layout or loss scaling explains. */
#ifndef SC_JUDGE_LOSS_H
#define SC_JUDGE_LOSS_H

#include "judge/trial.h"

typedef struct {
    double mean, lowest,
        highest; /* over the ranks that have one, of the sum over micro-batches; NaN if none has */
    double smallest_term, largest_term, unit;
    bool ranks_disagree; /* although they saw the same batch */
} sc_loss;

sc_loss sc_loss_of(const sc_trace *trace, int step, const uint64_t *data_keys);

typedef struct {
    bool known, right;
    bool by_weighting; /* wrong as a mean, but some weighting of its terms would give the reference's */
    double error, limit, factor; /* relative; the factor is the one that was allowed for */
    sc_loss ref, test;
} sc_loss_reading;

sc_loss_reading sc_read_loss(const sc_trial *trial, int step);

#endif
