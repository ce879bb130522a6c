/* The noise model: how far two right runs can differ. Pure arithmetic on what was measured; its constants are
 * the two tables at the top of limits.c. docs/design.md explains it. */
#ifndef SC_JUDGE_LIMITS_H
#define SC_JUDGE_LIMITS_H

#include "trace/arithmetic.h"

/* One type's row. Amounts marked `u` count its roundoffs. */
typedef struct {
    double roundoff;
    bool narrow;
    double multiple, loss_multiple; /* of the noise: a tensor's limit, and the loss's */
    double factor, clipped_factor;  /* u: on all gradients, where the clip is idle and where it acts */
    double assumed_noise;           /* u: where there is no twin */
    double assumed_share;           /* and then the least share of its neighbours' size that it is taken of */
    double assumed_doubt;           /* and then an error up to this many limits proves nothing */
    double twin_growth;             /* a twin that moves this many times its noise drew other numbers */
    double free_drift;              /* how far the gradients of runs that train freely part in a few steps */
    double of_weight, of_update;    /* u: each step's rounding in an optimizer */
    double copies_drift;            /* u: between copies of a weight */
    double stalled_sum;             /* the allowance for a vector that was summed in this type */
    double operand_roundoff;        /* of the fp8 format that its products read; else 0 */
} sc_precision;

const sc_precision *sc_type_precision(sc_dtype type);
const sc_precision *sc_arithmetic_precision(sc_arithmetic arithmetic);
/* For a run in this precision against one in another. */
sc_precision sc_across_precisions(const sc_precision *coarser);
/* No tensor's noise is taken as less. */
double sc_least_noise(const sc_precision *precision);
/* A tensor is as precise as the arithmetic that made it, or as the type that holds it if that is coarser. */
const sc_precision *sc_tensor_precision(const sc_precision *arithmetic, sc_dtype stored);

/* What is known of one gradient at one step. */
typedef struct {
    double size, neighbours_size, twin_error; /* L2 norms */
    int64_t values;
    bool is_vector, has_twin;
    double over_steps;               /* sc_noise_over_steps() */
    double model_noise, model_error; /* relative: the twin's and the test's, as medians over all gradients */
    /* The share of the twin's errors that lies along the gradients. Noise in n independent values has 1 /
     * sqrt(n) of itself there, so this tells where a few tokens or features carry it, as in trained models.
     */
    double along_share;
    int further_terms; /* of sums over ranks and micro-batches, in the test */
} sc_gradient_evidence;

/* L2 norms. */
typedef struct {
    double noise, limit;
    double copies_limit; /* between copies within one run */
    bool testable;       /* it is not zero, and not mostly noise */
    bool vanishes;       /* it is zero, or only the rounding of its neighbours' terms */
} sc_gradient_limits;

sc_gradient_limits sc_gradient_limits_for(const sc_precision *precision, const sc_gradient_evidence *seen);
/* A gradient's relative noise from its twin's at every step. Reorders the samples. */
double sc_noise_over_steps(const sc_precision *precision, int64_t values, double *samples, size_t count,
                           bool ends_at_last_step);
bool sc_is_mostly_noise(double noise, double size);
/* Whether agreement within this relative limit means too little. */
bool sc_is_too_wide(double limit);

bool sc_has_few_values(int64_t values); /* too few for one twin to show their noise */

/* One gradient in the bypassed step, in relative terms. Its siblings are the same weight in each block. */
typedef struct {
    int64_t values;
    bool is_vector;
    double noise, limit, twin_factor, along_share;
    int siblings;
    double siblings_noise, siblings_factor; /* medians, of the twin */
    double siblings_ratio;                  /* the median of the test's error over the noise */
} sc_block_evidence;
typedef struct {
    double error, factor;
} sc_block_limits;
sc_block_limits sc_block_limits_for(const sc_precision *precision, const sc_block_evidence *seen);
/* On the length of what a block hands over. The twin's factors, less 1, are on this block's and a typical
 * one's. */
double sc_hand_over_limit(double gradients_limit, double twin_factor, double siblings_factor);

/* The rest are relative, but for the limits of an update and of copies, which are L2 norms. */
typedef struct {
    bool has_twin, batch_recut, clip_may_act;
    double twin_factor; /* the twin's own, less 1 */
    double model_noise, along_share;
} sc_factor_evidence;
double sc_factor_limit(const sc_precision *precision, const sc_factor_evidence *seen);

typedef struct {
    bool has_twin;
    double own_roundoff; /* of the type that holds the loss */
    int64_t tokens;
    double twin_error, weight_noise;
} sc_loss_evidence;
double sc_step_loss_limit(const sc_precision *precision, const sc_loss_evidence *seen);

typedef enum { SC_RULE_UNSEEN, SC_RULE_ELEMENT_WISE, SC_RULE_MATRIX, SC_RULE_MUON } sc_update_rule;
typedef struct {
    const sc_precision *weights, *arithmetic;
    int steps; /* so far */
    double size, update;
    int64_t values;
    sc_update_rule rule;
    bool is_vector, same_kernel, draws;
    int state_bits; /* 0 unless the optimizer's state is quantised */
} sc_update_evidence;
double sc_update_limit(const sc_update_evidence *seen);

/* A weight's change by hand, beside what it has in common with a gradient. */
typedef struct {
    const sc_precision *weights;
    int steps; /* so far */
    double weight;
    double stride; /* each value's move, where the change follows signs; else 0 */
    double twin_flips;
    bool sketched;
} sc_change_evidence;
typedef struct {
    double noise, limit;
    double flips;       /* how many values may go another way */
    double roundoff;    /* the part of `limit` that the weight's own type takes */
    double narrow_rule; /* what an update that computes in bf16, as Muon does, may add unseen by a twin */
    bool testable;
} sc_change_limits;
sc_change_limits sc_change_limits_for(const sc_precision *precision, const sc_gradient_evidence *seen,
                                      const sc_change_evidence *change);
/* After more than one free step. */
double sc_drifted_change_limit(double limit, double size, bool signs_flipped);
double sc_copies_limit(const sc_precision *precision, double size, double update);

/* `twin_error` is NaN where there is no twin. */
double sc_activation_limit(const sc_precision *precision, double twin_error);
/* Of any tensor that a model returns, given the noise of the final one. With no twin, its error is NaN. */
double sc_output_limit(const sc_precision *precision, double twin_error, double final_noise, double values);
/* A twin's relative errors in one layer, over the tokens that it shares with its run. */
typedef struct {
    double tokens, width;
    double typical, largest; /* the former is a root mean square, and NaN with no twin */
} sc_token_noise;
/* For one token, given the twin's error there or NaN; and for the root mean square over all. */
double sc_token_limit(const sc_precision *precision, const sc_token_noise *twin, double own);
double sc_all_tokens_limit(const sc_precision *precision, const sc_token_noise *twin);
bool sc_wrong_tokens_prove(double wrong, double tokens); /* in an inner layer */
/* The share of such a tensor's integers that near ties may flip, and whether so many flips prove a fault. */
double sc_flips_limit(const sc_precision *precision, double twin_share, double final_noise, double values);
bool sc_flips_prove(double limit, double flips, double values);
double sc_faint_part_limit(const sc_precision *precision, double noise);
/* Beyond this a twin was not only rounded another way. */
double sc_twin_limit(const sc_precision *precision, double noise);
/* Whether an error could come of one sum in a 16-bit type, or of a kernel that keeps its sums in one. */
bool sc_fits_narrow_sum(double error);
bool sc_fits_noisy_kernel(double error);
/* The type whose operands give a product an error of this size, or NULL. */
const char *sc_type_of_product_error(double error);
/* Whether rounding of this size in each product could grow to that error in a gradient. */
bool sc_fits_growth(double of_product, double of_gradient);

double sc_median(double *values, size_t count); /* sorts them */

#endif
