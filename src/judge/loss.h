/* The loss of a step, up to a factor that the layout or loss scaling explains. */
#ifndef SC_JUDGE_LOSS_H
#define SC_JUDGE_LOSS_H

#include "trace/trace.h"

typedef struct {
    double mean; /* over the ranks that have one, of the sum over micro-batches; NaN if none has */
    double smallest_term, largest_term;
    double roundoff;     /* of its type; 0 if no loss was seen */
    bool is_number;      /* on some rank */
    bool ranks_disagree; /* although they saw the same batch */
} sc_loss;

typedef struct {
    sc_loss ref, test;
    bool known;
    bool equal; /* within the limit */
    bool wrong; /* not equal, and no other weighting of its terms would give the reference's */
    double error, limit, factor; /* relative; the factor is the one that was allowed for */
} sc_loss_gap;

#define SC_OTHER_WEIGHTING "the losses are weighted differently before `backward`; the gradients agree"

struct sc_facts;
sc_loss sc_loss_of(const sc_trace *trace, int step, const uint64_t *batch_keys);
sc_loss_gap sc_compare_losses(const struct sc_facts *facts, int step);
int sc_micro_batches(const sc_trace *trace, int step);

#endif
