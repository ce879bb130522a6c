/* Every limit of the verdict from tensors. docs/design.md says where each comes from. */
#ifndef SC_JUDGE_LIMITS_H
#define SC_JUDGE_LIMITS_H

#include "tensor/dtype.h"

typedef struct {
    double unit;  /* roundoff of the type that products are computed in */
    double ratio; /* of a gradient's or activation's error to the twin's noise */
    double loss_ratio;
    double factor;         /* on all gradients, less 1, where the clip is idle */
    double clipped_factor; /* and where it acts */
    double assumed_noise;  /* relative, where there is no twin */
    double assumed_doubt;  /* with no twin, an error up to this many limits proves nothing */
} sc_limits;

sc_limits sc_limits_for(sc_dtype compute, bool tf32);
/* The noise of a few values is itself uncertain, so their limit is wider by this factor. */
double sc_few_values_allowance(int64_t count);
/* A gradient whose noise is above this share of its size tests nothing. */
#define SC_MOSTLY_NOISE 0.25

#endif
