/* How far rounding can move a logged loss or gradient norm. docs/logs.md gives the reasoning. */
#ifndef SC_LOGS_JUDGE_LIMITS_H
#define SC_LOGS_JUDGE_LIMITS_H

#include "logs/judge/series.h"

/* Every number that the log judge uses. tests/unit/logs/test_limits.py holds each one. */
/* clang-format off */

/* Reading */
#define HALF_DIGIT 0.5001        /* what printing loses; the hair is for the decimal conversion */
#define CLEARLY 10.0             /* a fit, a value or a gap stands out at this many times another */
#define FLOAT_NOISE 1e-5         /* of a value that went through some fp32 operations */
#define NEAR_ZERO 1e-6           /* what fp32 leaves of a sum that cancels */
#define SHIFT_AGREES 2e-3        /* of the loss: steps counted from 0 and from 1 are the same steps */
#define GRID_SAMPLE 64           /* values that tell whether a log is rounded to bf16 */
#define GRID_CHANCE 1e-4         /* that so many lie on the bf16 grid by luck */

/* Each precision. A gradient is off by a few roundoffs in each element, mostly across its own direction, so
 * its norm moves by less. */
#define FP64_ROUNDOFF 0x1p-40    /* not 2^-53: no log shows that many digits */
#define FP32_ROUNDOFF 0x1p-24    /* 24 significant bits */
#define FP16_ROUNDOFF 0x1p-11    /* 11, as in TF32 */
#define BF16_ROUNDOFF 0x1p-8     /* 8 */
#define FP8_ROUNDOFF 0x1p-5      /* 4 in the products, and half of that error, since the rest is bf16 */
#define FP64_NORM 1e-9           /* of the first norm: far above fp64's error, and far below fp32's */
#define FP32_NORM 1.5e-3         /* on a CPU, PyTorch's norm of an embedding moves by 1e-3 when cut in two */
#define FP16_NORM (6 * 0x1p-11)  /* twice bf16's roundoffs, since the sum of squares is no better */
#define BF16_NORM (3 * 0x1p-8)   /* a few roundoffs */
#define FP8_NORM (2 * 0x1p-5)    /* fewer, since only the products are rounded so */

/* The first loss and norm */
#define ROUNDOFFS 32.0           /* that the layers add up to, in one token's loss */
#define UNTRAINED_BELOW 1.0      /* a loss further under ln(vocabulary) comes from trained weights */
#define UNTRAINED_ABOVE 4.0      /* and one further over it from no usual initialisation */
#define LEAST_SPREAD 0.5         /* of the logits, where the loss is too near ln(vocabulary) to tell */
#define SHARED_ERROR 0.25        /* of a roundoff: the weights' rounding does not average out */
#define TRAINED_LOSS 4.0         /* under it the model is trained, and its logits are large */
#define TRAINED_ROUNDOFFS 2.0    /* in the loss of such a model */
#define HIGHEST_ENTROPY 13.0     /* over ln of the largest vocabularies: the loss is something else */
#define UNTRAINED_LOSS 10.0      /* ln 22,000: only the first steps have so high a loss */
#define EXPERT_LOSS 4.0          /* a near tie can send a token to another expert */
#define EXPERT_NORM 2.0          /* which moves the norm less than the loss */
#define SAME_START (1.0 / 6)     /* of the limit: two draws of the weights seldom come this near */
#define SAME_START_DIGITS 5e-4   /* of the loss: coarser digits cannot show an equal start */
#define SAME_NORM 0.25           /* of the limit: other weights move the first norm by more */
#define IDENTICAL 2e-6           /* of the loss: only equal weights, batches and masks give this */
#define IDENTICAL_DIGITS 1e-4    /* coarser digits cannot show that */
#define NORMS_OF_FP32 3e-6       /* first norms never agree this well in 16 bits */
#define TF32_EXCESS 100.0        /* times the fp32 limit: what TF32 alone may explain */
#define LATE_START_NARROW 2      /* a late first loss is judged as of this step, or other seeds pass */
#define LATE_START_WIDE 100      /* the same in fp32, whose limit starts far lower */
#define PADDING_UNIT 64          /* vocabularies are padded to a multiple of it */
#define MOST_PADDING 0.1         /* of the vocabulary: more is another vocabulary */

/* Later steps */
#define FIRST_FEW 5              /* steps before chaos sets in */
#define EARLY 10                 /* later, healthy runs drift as far as most bugs move them */
#define EARLY_NORMS 3            /* in 16 bits the norm turns chaotic sooner than the loss */
#define RECENT 10                /* steps that show how rough a curve is; twice this shows a drift */
#define LASTING 4                /* steps that tell a jump from one odd batch */
#define FAR_AT_FIRST 2.0         /* times the limit proves a bug, at the first step in 16 bits */
#define FAR 4.0                  /* elsewhere, where the limit is less sure */
#define HEADROOM 2.0             /* times a gap or a limit: what the next step may add to it */
#define CHAOS_STEP 10.0          /* chaos has been seen to multiply a gap by this in one step */
#define CHAOS_OF_LOSS 0.1        /* the widest gap of healthy runs: this share of the loss, */
#define CHAOS_OF_FIRST 0.02      /* this of the first loss, for a loss that ends near 0, */
#define CHAOS_OF_CHANGE 2.0      /* and this many times the change per step */
#define DRIFT_OF_LOSS 0.03       /* the widest mean gap to one side: this share of the loss, */
#define DRIFT_OF_FIRST 0.01      /* and this of the first loss */
#define DRIFT_OF_NORM 0.3        /* the same for the norm, which is far rougher */
#define LEAST_TERM 0.1 /* a KL near 0 is a difference of log-probabilities, and keeps their rounding */
#define UNREAD_GAP 0.01 /* of a column that is not judged: a report names it from this gap on */
#define DRIFT_SHARE 0.25         /* of the steps, at the end, where a drift has added up */
#define ONE_WAY 0.9              /* of the gaps on one side: chaos wanders to both */
#define FEW_RECORDS 0.5          /* of that drift, where a handful of records is all there is */
#define SPIKE_NORM 3.0           /* times the least norm so far: a spike multiplies any gap */
#define SPIKE_LOSS 0.25          /* or this share over the least loss, */
#define SPIKE_CHANGES 4.0        /* and this many usual changes per step */
#define JUMP_STAYS 0.5           /* of a jump must last, or it was one odd batch */
#define BIAS 0.6                 /* of the first limit, at every step: rounding is not so steady */
#define BIAS_SPREAD 0.25         /* of that bias: how far its steps may differ */
#define MOST_OVERFLOWS 64        /* a loss scale of 2^32 has halved to 1 well within this */
#define MORE_SKIPS 2.0           /* times the other run's late skips is more than luck, */
#define EXTRA_SKIPS 3            /* plus these: healthy fp16 runs overflow at different late steps */

/* With baselines */
#define BASELINE_MARGIN 6.0      /* a baseline is one draw, maybe from a quieter layout */
#define BASELINE_FLOOR 0.125     /* of the usual limit in 16 bits, however quiet the baselines */
#define FLOOR_GROWTH 16.0        /* after which the baselines' own gaps have grown past the floor */
#define DRIFT_OF_BASELINE 3.0    /* times the baselines' widest gap, which no mean exceeds by much */

/* Constant factors */
#define FEWEST_ALIKE 3           /* fewer values can agree by chance */
#define MOST_RATIOS 32           /* enough for a median that chaos does not move */
#define MOST_AGREE 0.75          /* of the ratios make a factor; the rest may be spikes */
#define EXACT_FACTOR 2e-4        /* one ratio this near a whole number is no chance */
#define NEAR_FACTOR 0.01         /* what rounding does to a factor */
#define NEAR_WHOLE 0.1           /* further from a whole number, a large factor is near it by chance */
#define STEADY 0.03              /* what the first updates do to a factor */
#define BLURRED_FACTOR 0.04      /* what other weights do to the median ratio of the norms */
#define BLURRED_SPREAD 0.12      /* and to each ratio */
#define VAST 16.0                /* a larger factor on the norm needs no name */
#define VAST_SPREAD 0.75         /* and need only keep its order of size */
#define OFFSET_AT_LEAST 5e-3     /* a rank's share of the softmax is not exactly 1/N */
#define OFFSET_AT_MOST 0.05      /* at more, most gaps would be near some ln N */
#define NORM_MOVES 0.05          /* a norm that moves less may have been logged after clipping */
#define RANKS_SHARE 0.75         /* of the loss, or less: one rank's part of it */
#define REDRAWN_NORM 1.5         /* other random weights change the norm by less */

/* clang-format on */

typedef struct {
    const char *name;
    double roundoff;   /* half the spacing of its values at 1 */
    double norm_limit; /* relative, at the first step */
    bool narrow;       /* products are rounded far more coarsely than sums */
} sc_log_precision;

enum { SC_AGE_GROUPS = 64 };

typedef struct {
    const sc_log_precision *precision;
    bool given, assumed;  /* by the user; by nobody */
    double loss, norm;    /* at the first step: absolute, and relative */
    double first_loss;    /* its size */
    size_t baselines;     /* those that differ from the reference at all */
    int64_t baseline_age; /* how far they reach; 0 with none */
    double healthy_loss[SC_AGE_GROUPS],
        healthy_norm[SC_AGE_GROUPS]; /* their largest gaps, by the power of two of the age */
} sc_log_limits;

const sc_log_precision *sc_precision_named(const char *name); /* NULL if there is none */
const sc_log_precision *sc_precision_of(const sc_log *log);   /* NULL if the log does not say */
/* `name` may be NULL, and then so is *out. */
sc_status sc_precision_option(const char *name, const sc_log_precision **out, sc_error *err);

sc_log_limits sc_log_limits_for(const sc_log_series *series, const sc_log_precision *given); /* or NULL */
/* `healthy` is the reference against a run that is known to be right. */
void sc_log_limits_add_baseline(sc_log_limits *limits, const sc_log_series *healthy);

/* Before chaos sets in. */
double sc_loss_limit(const sc_log_limits *limits, int64_t age);
double sc_norm_limit(const sc_log_limits *limits, int64_t age);
/* Once it has: the widest that healthy runs get at one step, and for long in one direction. */
double sc_chaos_limit(const sc_log_limits *limits, double loss, double roughness);
double sc_drift_limit(const sc_log_limits *limits, double loss, int64_t age);
double sc_healthy_gap(const sc_log_limits *limits, int64_t age); /* the baselines' widest, around that age */

#endif
