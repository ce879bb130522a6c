#include "judge/limits.h"

#include <math.h>
#include <stdlib.h>

/* A wide type is summed in itself, so the order of a long sum matters, and a twin keeps that order. Real
 * faults are thousands of times its noise, which leaves room for large multiples. */
#define WIDE(u)                                                                                              \
    {.roundoff = u,                                                                                          \
     .multiple = 32,                                                                                         \
     .loss_multiple = 32,                                                                                    \
     .factor = 160, /* a clipping norm or a token count is one long sum */                                   \
     .clipped_factor = 160,                                                                                  \
     .assumed_noise = 32,                                                                                    \
     .assumed_share = 0.25,                                                                                  \
     .assumed_doubt = 32,                                                                                    \
     .twin_growth = 1024,                                                                                    \
     .free_drift = 0.02,                                                                                     \
     .of_weight = 4, /* fused and plain kernels order their operations differently */                        \
     .of_update = 256,                                                                                       \
     .copies_drift = 2, /* copies in flat buffers may meet different paths of one kernel */                  \
     .stalled_sum = 1}

/* A narrow type is summed in fp32 and rounded a few times, so a twin shows nearly all of its noise. */
#define NARROW(u, times, operands)                                                                           \
    {.roundoff = u,                                                                                          \
     .narrow = true,                                                                                         \
     .operand_roundoff = operands,                                                                           \
     .multiple = times,                                                                                      \
     .loss_multiple = 8,  /* one number's noise is known only roughly */                                     \
     .factor = 1.15,      /* the loss's gradient, -1/count, is rounded once for all tokens alike */          \
     .clipped_factor = 5, /* and so are the norm and the clip's quotient */                                  \
     .assumed_noise = 4,                                                                                     \
     .assumed_share = 0.02,                                                                                  \
     .assumed_doubt = 3,                                                                                     \
     .twin_growth = 16,                                                                                      \
     .free_drift = 0.25,                                                                                     \
     .of_weight = 1, /* the update is computed in fp32, and rounded once */                                  \
     .of_update = 4,                                                                                         \
     .stalled_sum = 3} /* such a sum stalls as it grows, and a twin's stalls alike */

static const sc_precision precisions[] = {[SC_F64] = WIDE(0x1p-53),
                                          [SC_F32] = WIDE(0x1p-24),
                                          [SC_BF16] = NARROW(0x1p-8, 4, 0),
                                          [SC_F16] = NARROW(0x1p-11, 4, 0)};
/* Only the operands of products are rounded, so the twin's nudge tips fewer roundings. */
static const sc_precision tf32_precision = NARROW(0x1p-11, 8, 0);
/* A twin keeps its run's rounded weights, and another layout has other scales, which round them all anew. */
static const sc_precision fp8_precisions[] = {[SC_E4M3] = NARROW(0x1p-8, 4, 0x1p-4),
                                              [SC_E5M2] = NARROW(0x1p-8, 4, 0x1p-3)};

/* The same for every type. */
static const double
    /* Gradients */
    MODEL_SHARE = 0.5,       /* one twin can be small by luck, but hardly under this share of the median */
    CLAMPED_OUTLIER = 32,    /* a last step so much noisier was bent by a clip by value */
    TERM_VARIANCE = 1.0 / 8, /* u squared, for each further rounding of a running sum */
    ASSUMED_TERMS = 16,      /* more may be summed in fp32 or as a tree, so they count only as far as seen */
    BELIEVABLE_SUM = 2,      /* times the estimate: a larger error in most gradients is not the sum's */
    MOSTLY_NOISE = 0.25,     /* of its size: such a gradient tests nothing */
    WIDEST_LIMIT = 0.1,      /* real faults, such as a leaking mask, pass a wider one */
    UNTESTABLE_WIDENING = 4, /* so that it fails only if it is grossly wrong */
    STALLED_FROM = 4,        /* times the model's noise, in a vector: it was summed in the narrow type */
    FEW_VALUES = 64,         /* the noise of fewer is itself uncertain, */
    FEW_WIDENING = 6,        /* so the limit grows by this over */
    FEW_POWER = 0.75,        /* the count to this power */
    FEW_IN_COPIES = 4,       /* copies share their inputs, and see little of that uncertainty */
    FAINT_WIDENING = 2,      /* the noise of a few rows is lumpier than the matrix's */
    NARROW_SUM = 4,          /* roundoffs of bf16 that one reduction in 16 bits stays within */
    NOISY_KERNEL = 0.5,      /* the most that a kernel with narrow sums was seen to move a gradient */
    OPERAND_NOISE = 0.5,     /* of fp8's roundoff: what it adds to one product */
    /* A gradient in the bypassed step */
    OWN_FACTOR = 2.3,    /* u: a kernel may round a constant such as the softmax scale, and use it twice */
    ALONG_MULTIPLE = 4,  /* of the noise along the gradient, which is one number */
    SIBLING_FACTORS = 6, /* the same, in medians of the twin's factors on this weight in all blocks */
    LEAST_ALONG =
        0.5, /* of a matrix's noise, since a few tokens can carry its gradient; a vector's counts whole */
    FEWEST_SIBLINGS = 4,   /* for a median that one wrong block does not move */
    SIBLING_MULTIPLE = 3,  /* of the siblings' error, */
    LEAST_MULTIPLE = 2.5,  /* but at least this many times the noise */
    ACROSS_WIDENING = 1.5, /* the other run has not rounded its weights, and a twin has */
    PRODUCT_GROWTH = 32,   /* the most that the layers were seen to make of each product's rounding */
    /* The factor on all gradients */
    RECUT_WIDENING = 2,      /* where the batch is cut another way, 1/count is rounded another way */
    TWIN_FACTORS = 3,        /* the twin's own factor is one sample */
    SHARED_NOISE = 1.0 / 16, /* of a gradient's limit: noise that is alike from token to token */
    /* The loss */
    LOSS_ROUNDING = 0.5,           /* u: of the loss in its type, and of each token's in the arithmetic's */
    ASSUMED_LOSS_SHARE = 1.0 / 16, /* of the assumed noise: a mean over tokens is steadier than a tensor */
    /* Choices, such as a class or a sign */
    TWIN_FLIPS = 4,        /* times those of the twin, which are one sample */
    LUCKY_FLIPS = 2,       /* near ties that a twin misses, */
    LUCKY_SHARE = 1.0 / 8, /* but no more of the values than this */
    /* One token of a language model */
    TOKEN_WIDENING = 2, /* the twin is one sample of its noise, and there are many tokens to be unlucky in */
    POOLED_SHARE = 0.625, /* of a narrow type's multiple: over many tokens a twin's noise is known well */
    STRAY_TOKENS = 0.02,  /* of a layer's tokens; SmolLM2 in bf16 showed 1 in 64, in one layer of 395 */
    /* Updates by hand */
    NEAR_EPSILON =
        0.01, /* of the change: Adam makes much of the noise in the few gradients near its epsilon */
    TESTS_NOTHING = 0.5, /* of the change: a wider limit */
    DRIFT_WIDENING = 2,  /* a twin's drift is one sample, */
    LEAST_DRIFT = 0.02,  /* and a kink that it misses moves the change by less than this */
    /* Updates */
    STOCHASTIC_WIDENING = 2,  /* stochastic rounding errs by up to a whole spacing */
    SAME_KERNEL_SHARE = 0.25, /* of the update: one kernel on both sides rounds alike */
    STATE_8_BITS = 1.0 / 32,  /* of the update, each step: state is quantised in blocks, */
    STATE_4_BITS = 1.0 / 8,   /* and a shard has other blocks than the whole */
    MUON_SHARE = 0.05,        /* of the update: Muon iterates in bf16 */
    MATRIX_RULE = 16,         /* u of the update: a rule that looks at a whole matrix sums in its own order */
    CHANCE_FLIPS = 64,        /* values that may round the other way by chance */
    COPIES_SHARE = 0.01;      /* of the update: copies that part by more did not get the same one */

const sc_precision *sc_type_precision(sc_dtype type) {
    return &precisions[sc_is_float(type) ? type : SC_F64];
}

const sc_precision *sc_arithmetic_precision(sc_arithmetic a) {
    return a.fp8 ? &fp8_precisions[a.fp8] : a.tf32 ? &tf32_precision : sc_type_precision(a.type);
}

sc_precision sc_across_precisions(const sc_precision *coarser) {
    sc_precision p = *coarser;
    p.multiple *= ACROSS_WIDENING;
    p.factor = p.clipped_factor; /* only one run rounds the constants that all tokens share */
    return p;
}

double sc_least_noise(const sc_precision *p) {
    return fmax(p->roundoff, OPERAND_NOISE * p->operand_roundoff);
}

const sc_precision *sc_tensor_precision(const sc_precision *arithmetic, sc_dtype stored) {
    const sc_precision *own = sc_type_precision(stored);
    return own->roundoff > arithmetic->roundoff ? own : arithmetic;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double sc_median(double *values, size_t count) {
    if (!count) return 0;
    qsort(values, count, sizeof *values, by_size);
    return values[(count - 1) / 2];
}

bool sc_has_few_values(int64_t values) { return (double)values < FEW_VALUES; }

double sc_noise_over_steps(const sc_precision *p, int64_t values, double *samples, size_t count,
                           bool ends_at_last_step) {
    double largest = 0;
    for (size_t i = 0; i + 1 < count; i++) largest = fmax(largest, samples[i]);
    if (ends_at_last_step && count > 2 && samples[count - 1] > CLAMPED_OUTLIER * fmax(largest, p->roundoff))
        count--;
    if (count) largest = fmax(largest, samples[count - 1]);
    return sc_has_few_values(values) ? largest : sc_median(samples, count);
}

/* Each further term of a sum over micro-batches or ranks may round once more, which no twin shows. It does so
 * in all gradients alike, so their median error tells whether a long sum really did. */
static double summation_noise(const sc_precision *p, const sc_gradient_evidence *seen) {
    double estimate = p->roundoff * sqrt(seen->further_terms * TERM_VARIANCE),
           assumed = p->roundoff * sqrt(ASSUMED_TERMS * TERM_VARIANCE);
    bool believable = seen->model_error <= BELIEVABLE_SUM * hypot(estimate, seen->model_noise);
    return fmin(estimate, believable ? fmax(assumed, seen->model_error) : assumed);
}

static double gradient_noise(const sc_precision *p, const sc_gradient_evidence *seen) {
    if (!seen->has_twin)
        return fmax(p->assumed_noise * p->roundoff, p->operand_roundoff) *
               fmax(seen->size, p->assumed_share * seen->neighbours_size);
    double twin =
               fmax(seen->twin_error, fmax(seen->over_steps, MODEL_SHARE * seen->model_noise) * seen->size),
           roundoff = sc_least_noise(p) * seen->size, summation = summation_noise(p, seen) * seen->size;
    return hypot(fmax(twin, roundoff), summation);
}

bool sc_is_mostly_noise(double noise, double size) { return !(noise < MOSTLY_NOISE * size); }

bool sc_is_too_wide(double limit) { return limit > WIDEST_LIMIT; }

static double few_values(double values, double along_share) {
    double independent = fmax(fmin(values, 1 / (along_share * along_share)), 1);
    return independent < FEW_VALUES ? 1 + FEW_WIDENING / pow(independent, FEW_POWER) : 1;
}

sc_gradient_limits sc_gradient_limits_for(const sc_precision *p, const sc_gradient_evidence *seen) {
    double noise = gradient_noise(p, seen), values = (double)SC_MAX(seen->values, 1),
           limit = p->multiple * few_values(values, seen->along_share) * noise;
    bool testable = !sc_is_mostly_noise(noise, seen->size) && p->multiple * noise < seen->size;
    /* One that is zero in exact arithmetic has noise of its neighbours' scale. */
    double residue = p->multiple * p->roundoff * seen->neighbours_size;
    if (!testable) limit = fmax(UNTESTABLE_WIDENING * limit, residue);
    double copies_limit = testable && values >= FEW_IN_COPIES ? p->multiple * noise : limit;
    bool stalled = seen->has_twin && seen->is_vector &&
                   noise > STALLED_FROM * fmax(seen->model_noise, p->roundoff) * seen->size;
    return (sc_gradient_limits){noise, stalled ? p->stalled_sum * limit : limit, copies_limit, testable,
                                !testable && !(seen->size > residue)};
}

sc_block_limits sc_block_limits_for(const sc_precision *p, const sc_block_evidence *seen) {
    bool compared = seen->siblings >= FEWEST_SIBLINGS;
    double noise = fmax(seen->noise, seen->siblings_noise), error = seen->limit * noise / seen->noise;
    if (compared && !seen->is_vector)
        error = fmin(error, fmax(SIBLING_MULTIPLE * seen->siblings_ratio, LEAST_MULTIPLE) * noise);
    double share = fmax(seen->along_share, 1 / sqrt((double)seen->values)),
           along = noise * fmax(ALONG_MULTIPLE * share, seen->is_vector ? 1 : LEAST_ALONG),
           twins = fmax(TWIN_FACTORS * seen->twin_factor, SIBLING_FACTORS * seen->siblings_factor),
           measured = fmax(along, twins);
    return (sc_block_limits){error, hypot(fmax(OWN_FACTOR * p->roundoff, p->operand_roundoff), measured)};
}

/* Rounding moves a length by no more than the tensor's error, which is that of the block's gradients. */
double sc_hand_over_limit(double gradients_limit, double twin_factor, double siblings_factor) {
    return fmax(gradients_limit, fmax(TWIN_FACTORS * twin_factor, SIBLING_FACTORS * siblings_factor));
}

double sc_factor_limit(const sc_precision *p, const sc_factor_evidence *seen) {
    double roundoffs = p->factor * (seen->batch_recut ? RECUT_WIDENING : 1);
    if (seen->clip_may_act) roundoffs = fmax(roundoffs, p->clipped_factor);
    if (!seen->has_twin) roundoffs = fmax(roundoffs, p->assumed_noise);
    double twin = TWIN_FACTORS * seen->twin_factor, shared = SHARED_NOISE * p->multiple * seen->model_noise;
    /* A head in fp8 rounds the loss's gradient once more, with each run's own scale. */
    return fmax(roundoffs * p->roundoff + 2 * p->operand_roundoff,
                few_values(INFINITY, seen->along_share) * fmax(twin, shared));
}

double sc_step_loss_limit(const sc_precision *p, const sc_loss_evidence *seen) {
    double of_tokens = sc_least_noise(p) / sqrt((double)SC_MAX(seen->tokens, 1)),
           of_sum = fmin(p->roundoff, precisions[SC_F32].roundoff),
           roundoff = fmax(LOSS_ROUNDING * fmax(seen->own_roundoff, of_tokens), of_sum);
    if (!seen->has_twin)
        return p->loss_multiple * fmax(roundoff, ASSUMED_LOSS_SHARE * p->assumed_noise * p->roundoff);
    return p->loss_multiple * fmax(roundoff, seen->twin_error) * (1 + seen->weight_noise);
}

/* Two runs that round alike part only where their drift carries a value over an edge, which happens with the
 * probability of drift over spacing. */
static double flips_from(double drift, const sc_update_evidence *seen) {
    double spacings = 2 * seen->weights->roundoff * seen->size;
    return sqrt(drift * spacings + CHANCE_FLIPS * spacings * spacings / (double)seen->values);
}

double sc_update_limit(const sc_update_evidence *seen) {
    const sc_precision *p = seen->weights;
    double roundoff = seen->steps * p->roundoff * (p->of_weight * seen->size + p->of_update * seen->update) *
                      (seen->draws ? STOCHASTIC_WIDENING : 1);
    double quantisation =
        !seen->state_bits ? 0 : seen->steps * (seen->state_bits > 4 ? STATE_8_BITS : STATE_4_BITS);
    double summation = seen->rule == SC_RULE_MUON     ? MUON_SHARE
                       : seen->rule == SC_RULE_MATRIX ? MATRIX_RULE * seen->arithmetic->roundoff
                                                      : 0;
    double drift = (quantisation + summation) * seen->update;
    if (!seen->same_kernel || !p->narrow || seen->draws) return roundoff + drift;
    if (quantisation + summation == 0) return fmin(roundoff, SAME_KERNEL_SHARE * seen->update);
    return drift + (seen->is_vector ? roundoff : fmin(roundoff, seen->steps * flips_from(drift, seen)));
}

sc_change_limits sc_change_limits_for(const sc_precision *p, const sc_gradient_evidence *seen,
                                      const sc_change_evidence *change) {
    sc_gradient_limits of_gradient = sc_gradient_limits_for(p, seen);
    double values = (double)SC_MAX(seen->values, 1),
           roundoff = sc_update_limit(
               &(sc_update_evidence){change->weights, p, change->steps, change->weight, seen->size}),
           signs = change->stride     ? NEAR_EPSILON * seen->size + change->stride / 2
                   : change->sketched ? 2 * seen->size * sqrt(LUCKY_FLIPS / values)
                                      : 0, /* a sketch hides the rule */
        limit = roundoff + of_gradient.limit + signs,
           flips = values * sc_flips_limit(p, change->twin_flips / values,
                                           seen->has_twin ? 0 : p->assumed_noise * p->roundoff, values);
    return (sc_change_limits){of_gradient.noise,
                              limit,
                              p->narrow ? fmax(flips, LUCKY_FLIPS) : flips,
                              roundoff,
                              limit + MUON_SHARE * seen->size,
                              limit < TESTS_NOTHING * seen->size && flips < TESTS_NOTHING * values};
}

double sc_drifted_change_limit(double limit, double size, bool signs_flipped) {
    return DRIFT_WIDENING * limit + (signs_flipped ? TESTS_NOTHING : LEAST_DRIFT) * size;
}

double sc_copies_limit(const sc_precision *p, double size, double update) {
    return fmin(p->copies_drift * p->roundoff * size, COPIES_SHARE * update);
}

double sc_activation_limit(const sc_precision *p, double twin_error) {
    return p->multiple *
           fmax(isnan(twin_error) ? p->assumed_noise * p->roundoff : twin_error, sc_least_noise(p));
}

double sc_output_limit(const sc_precision *p, double twin_error, double final_noise, double values) {
    return few_values(values, 0) * fmax(sc_activation_limit(p, twin_error), p->multiple * final_noise);
}

double sc_token_limit(const sc_precision *p, const sc_token_noise *twin, double own) {
    double noise = isnan(own) ? fmax(twin->largest, twin->typical) : fmax(own, twin->typical);
    return TOKEN_WIDENING * few_values(twin->width, 0) * sc_activation_limit(p, twin->tokens ? noise : NAN);
}

/* A few features carry most of a token's noise, so one token counts as few values. */
double sc_all_tokens_limit(const sc_precision *p, const sc_token_noise *twin) {
    double widening = 1 + (TOKEN_WIDENING - 1) / sqrt(fmax(twin->tokens, 1));
    if (p->narrow) widening *= POOLED_SHARE;
    return widening * few_values(fmax(twin->tokens, 1) * twin->width, 0) *
           sc_activation_limit(p, twin->typical);
}

/* In a trained model a token now and then lies where one layer makes much of a last bit, in the test and not
 * in the twin. A fault meets many. */
bool sc_wrong_tokens_prove(double wrong, double tokens) {
    return wrong > LUCKY_FLIPS + STRAY_TOKENS * tokens;
}

/* The share of near ties is about the relative noise of what is chosen from. */
double sc_flips_limit(const sc_precision *p, double twin_share, double final_noise, double values) {
    return (isnan(twin_share) ? 0 : TWIN_FLIPS * twin_share) + fmin(LUCKY_FLIPS / values, LUCKY_SHARE) +
           p->multiple * fmax(final_noise, sc_least_noise(p));
}

bool sc_flips_prove(double limit, double flips, double values) {
    return flips > 2 * limit * values + LUCKY_FLIPS && flips > 2 * LUCKY_SHARE * values;
}

double sc_faint_part_limit(const sc_precision *p, double noise) {
    return FAINT_WIDENING * p->multiple * noise;
}

double sc_twin_limit(const sc_precision *p, double noise) {
    return p->twin_growth * fmax(noise, p->roundoff);
}

bool sc_fits_narrow_sum(double error) { return error < NARROW_SUM * precisions[SC_BF16].roundoff; }

bool sc_fits_noisy_kernel(double error) { return error <= NOISY_KERNEL; }

/* Rounded operands give 0.6 of a roundoff, and truncated ones 1.6. */
const char *sc_type_of_product_error(double error) {
    if (error < tf32_precision.roundoff / 4 || !(error < precisions[SC_BF16].roundoff)) return NULL;
    return error < 3 * tf32_precision.roundoff ? "TF32" : "bf16";
}

bool sc_fits_growth(double of_product, double of_gradient) {
    return of_gradient < PRODUCT_GROWTH * of_product;
}
