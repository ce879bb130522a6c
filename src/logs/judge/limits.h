/* How far rounding can move a logged loss or gradient norm. docs/logs.md gives the reasoning. */
#ifndef SC_LOGS_JUDGE_LIMITS_H
#define SC_LOGS_JUDGE_LIMITS_H

#include "logs/judge/series.h"

/* Every number that the log judge uses, but for those of each precision in limits.c. */
enum {
    FIRST_FEW = 5,         /* steps before chaos sets in */
    FEWEST_ALIKE = 3,      /* fewer values can agree by chance */
    EARLY = 10,            /* later, healthy runs drift as far as most bugs move them */
    EARLY_NORMS = 3,       /* in 16 bits the norm turns chaotic sooner than the loss */
    RECENT = 10,           /* steps that show how rough a curve is; twice this shows a drift */
    LASTING = 4,           /* steps that tell a jump from one odd batch */
    MOST_OVERFLOWS = 64,   /* a loss scale of 2^32 has halved to 1 well within this */
    MOST_RATIOS = 32,      /* enough for a median that chaos does not move */
    GRID_SAMPLE = 64,      /* values that tell whether a log is rounded to bf16 */
    LATE_START_NARROW = 2, /* a late first loss is judged as of this step, or other seeds pass */
    LATE_START_WIDE = 100, /* the same in fp32, whose limit starts far lower */
    PADDING_UNIT = 64,     /* vocabularies are padded to a multiple of it */
    EXTRA_SKIPS = 3,       /* healthy fp16 runs overflow at different late steps */
};
/* Reading */
static const double HALF_DIGIT = 0.5001; /* what printing loses; the hair is for the decimal conversion */
static const double CLEARLY = 10;        /* a fit, a value or a gap stands out at this many times another */
static const double SHIFT_AGREES = 2e-3; /* of the loss: steps counted from 0 and from 1 are the same steps */
static const double GRID_CHANCE = 1e-4;  /* that values lie on the bf16 grid by luck */
static const double FLOAT_NOISE = 1e-5;  /* of a value that went through some fp32 operations */
static const double NEAR_ZERO = 1e-6;    /* what fp32 leaves of a sum that cancels */
/* The first loss and norm */
static const double ROUNDOFFS = 32;      /* that the layers add up to, in one token's loss */
static const double UNTRAINED_BELOW = 1; /* a loss further under ln(vocabulary) comes from trained weights */
static const double UNTRAINED_ABOVE = 4; /* and one further over it from no usual initialisation */
static const double LEAST_SPREAD = 0.5; /* of the logits, where the loss is too near ln(vocabulary) to tell */
static const double SHARED_ERROR = 0.25;   /* of a roundoff: the weights' rounding does not average out */
static const double TRAINED_LOSS = 4;      /* under it the model is trained, and its logits are large */
static const double TRAINED_ROUNDOFFS = 2; /* in the loss of such a model */
static const double HIGHEST_ENTROPY =
    13;                                  /* over ln of the largest vocabularies: the loss is something else */
static const double UNTRAINED_LOSS = 10; /* ln 22,000: only the first steps have so high a loss */
static const double EXPERT_LOSS = 4;     /* a near tie can send a token to another expert */
static const double EXPERT_NORM = 2;     /* which moves the norm less than the loss */
static const double SAME_START = 1.0 / 6; /* of the limit: two draws of the weights seldom come this near */
static const double SAME_START_DIGITS = 5e-4; /* of the loss: coarser digits cannot show an equal start */
static const double SAME_NORM = 0.25;         /* of the limit: other weights move the first norm by more */
static const double IDENTICAL = 2e-6; /* of the loss: only equal weights, batches and masks give this */
static const double IDENTICAL_DIGITS = 1e-4; /* coarser digits cannot show that */
static const double FP32_NORM = 3e-6;        /* first norms never agree this well in 16 bits */
static const double TF32_EXCESS = 100;       /* times the fp32 limit: what TF32 alone may explain */
/* Later steps */
static const double FAR_AT_FIRST = 2;      /* times the limit proves a bug, at the first step in 16 bits */
static const double FAR = 4;               /* elsewhere, where the limit is less sure */
static const double HEADROOM = 2;          /* times a gap or a limit: what the next step may add to it */
static const double CHAOS_STEP = 10;       /* chaos has been seen to multiply a gap by this in one step */
static const double CHAOS_OF_LOSS = 0.1;   /* the widest gap of healthy runs: this share of the loss, */
static const double CHAOS_OF_FIRST = 0.02; /* this of the first loss, for a loss that ends near 0, */
static const double CHAOS_OF_CHANGE = 2;   /* and this many times the change per step */
static const double DRIFT_OF_LOSS = 0.03;  /* the widest mean gap to one side: this share of the loss, */
static const double DRIFT_OF_FIRST = 0.01; /* and this of the first loss */
static const double DRIFT_OF_NORM = 0.3;   /* the same for the norm, which is far rougher */
static const double DRIFT_OF_BASELINE =
    3;                                   /* times the baselines' widest gap, which no mean exceeds by much */
static const double DRIFT_SHARE = 0.25;  /* of the steps, at the end, where a drift has added up */
static const double FEW_RECORDS = 0.5;   /* of that drift, where a handful of records is all there is */
static const double ONE_WAY = 0.9;       /* of the gaps on one side: chaos wanders to both */
static const double SPIKE_NORM = 3;      /* times the least norm so far: a spike multiplies any gap */
static const double SPIKE_LOSS = 0.25;   /* or this share over the least loss, */
static const double SPIKE_CHANGES = 4;   /* and this many usual changes per step */
static const double JUMP_STAYS = 0.5;    /* of a jump must last */
static const double BIAS = 0.6;          /* of the first limit, at every step: rounding is not so steady */
static const double BIAS_SPREAD = 0.25;  /* of that bias: how far its steps may differ */
static const double MORE_SKIPS = 2;      /* times the other run's late skips is more than luck */
static const double BASELINE_MARGIN = 6; /* a baseline is one draw, maybe from a quieter layout */
static const double BASELINE_FLOOR = 0.125; /* of the usual limit in 16 bits, however quiet the baselines */
static const double FLOOR_GROWTH = 16;  /* after which the baselines' own gaps have grown past the floor */
static const double MOST_PADDING = 0.1; /* of the vocabulary: more is another vocabulary */
/* Constant factors */
static const double MOST_AGREE = 0.75;      /* of the ratios make a factor; the rest may be spikes */
static const double EXACT_FACTOR = 2e-4;    /* one ratio this near a whole number is no chance */
static const double NEAR_FACTOR = 0.01;     /* what rounding does to a factor */
static const double STEADY = 0.03;          /* what the first updates do to it */
static const double BLURRED_FACTOR = 0.04;  /* what other weights do to the median ratio of the norms */
static const double BLURRED_SPREAD = 0.12;  /* and to each ratio */
static const double VAST = 16;              /* a larger factor on the norm needs no name */
static const double VAST_SPREAD = 0.75;     /* and need only keep its order of size */
static const double OFFSET_AT_LEAST = 5e-3; /* a rank's share of the softmax is not exactly 1/N */
static const double OFFSET_AT_MOST = 0.05;  /* at more, most gaps would be near some ln N */
static const double NORM_MOVES = 0.05;      /* a norm that moves less may have been logged after clipping */
static const double RANKS_SHARE = 0.75;     /* of the loss, or less: one rank's part of it */
static const double NEAR_WHOLE = 0.1;   /* further from a whole number, a large factor is near it by chance */
static const double REDRAWN_NORM = 1.5; /* other random weights change the norm by less */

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
