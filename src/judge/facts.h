/* What was measured of two traces. sc_facts_gather() fills it in; after that everything only reads it. */
#ifndef SC_JUDGE_FACTS_H
#define SC_JUDGE_FACTS_H

#include <math.h>

#include "align/activations/batch.h"
#include "align/weights/blocks.h"
#include "align/weights/draws.h"
#include "judge/limits.h"
#include "judge/loss.h"
#include "judge/settings.h"
#include "verdict/finding.h"

/* Opened and verified traces. Twins are optional. */
typedef struct {
    const sc_trace *ref, *test;
    const sc_trace *const *twins;
    size_t twin_count;
    const sc_trace *test_twin; /* or NULL */
    /* For a rerun with pinned batches, the test's first run. The program may have counted its own labels
     * before they were replaced. */
    const sc_trace *unpinned;
    double wanted_resolution; /* the widest limit that the user accepts, or 0 */
    bool across_precisions;   /* take another precision as given, and ask whether it explains the gap */
    double seam_drift;        /* for a later segment: see sc_seam_drift() */
} sc_runs;

/* How the test starts one whole weight of the reference. */
typedef struct {
    int64_t covered;   /* elements that some rank holds */
    double error;      /* 0 if they are the reference's, or a cast of them */
    bool sketches_fit; /* its pieces' sketches add up to the whole's; true of full traces */
} sc_start;

typedef struct {
    sc_batch ref, test;
    const sc_slot *input;      /* the reference's main one, or NULL */
    const sc_slot *test_input; /* the same data if `same`, else the nearest argument, or NULL */
    bool same, sequence_split;
    uint64_t *keys; /* by test rank; equal for ranks with the same batch, 0 for one without */
    int groups;     /* different keys */
    /* The factor on the loss of a pinned test that still divides by the count of its own labels; else 1. */
    double stale_count;
} sc_step_batch;

/* One whole weight's gradient at one step. Sizes are L2 norms. */
typedef struct {
    sc_dtype stored; /* the finer of the two runs' types */
    double size;
    sc_diff diff, twin_diff; /* against the reference, as they are */
    double error;            /* less the step's common factor, if that explains all */
    double copies_gap;       /* between copies within the test */
    double noise, limit, copies_limit;
    double ref_noise, unwidened_limit; /* without the test's twin */
    bool testable, vanishes;           /* see sc_gradient_limits */
    double factor, factor_limit; /* in the bypassed step: its own, less 1, beyond the step's common one */
} sc_gradient;

typedef struct {
    bool compared, recorded;
    int wrong, first_wrong; /* how many wholes, and which first */
} sc_step_update;

typedef struct {
    sc_step_batch batch;
    const sc_layout *twin; /* the first that shares this step's weights and batch, or NULL */
    double weight_noise;   /* how far rounding in the optimizers has moved the weights apart, in roundoffs */
    sc_loss_gap loss;
    sc_gradient *gradients; /* by whole */
    double ref_norm;
    bool clip_acts;
    /* In compared steps: */
    int wrong_gradients;
    double factor, factor_limit; /* on all gradients; the limit is on its distance from 1 */
    bool wrong_factor;           /* and nothing else is wrong with them */
    bool unsure_factor;          /* past its limit, but rounding could have caused it */
    sc_step_update update;
    const struct sc_change *changes; /* by whole, where updates by hand were compared: see changes.h */
} sc_step_facts;

/* The length of a bypassed block's output, or of its input's gradient, over the reference's. */
typedef struct {
    int block; /* its first whole */
    bool backward;
    double factor, limit; /* the limit is on its distance from 1 */
} sc_hand_over;

typedef struct sc_facts {
    sc_arena *arena; /* also for anyone's temporary texts and lists */
    const sc_trace *ref, *test, *unpinned;
    const sc_reference *reference;
    int wholes;
    sc_layout layout; /* the test's */
    SC_VEC(sc_layout) twins;
    const sc_layout *test_twin;
    bool has_twin;      /* one that repeats the reference's weights and batch */
    double along_share; /* in a narrow type: see sc_gradient_evidence */
    bool sketched, steered;
    bool by_hand;           /* a run updates its weights with no optimizer that could be steered, */
    bool steered_alone;     /* while the other's was */
    bool no_gradients;      /* a run's were not seen as its update uses them, so the changes stand for them */
    bool reduces_late;      /* gradients may still be summed after they were read */
    sc_arithmetic coarsest; /* of the two runs */
    const sc_precision *arithmetic;
    bool across_precisions; /* they differ, and the noise of the coarser is known */
    double twin_scale;      /* how many times coarser the test's is than the reference's, or 1 */
    double wanted_resolution;
    sc_module_differences module_differences;

    sc_draws_match draws;

    sc_start *starts; /* by whole */
    bool same_start;
    double seam_drift;     /* the error that weights may start with, after a seam */
    double coverage;       /* the share of the reference's elements that the test holds */
    bool steering_failed;  /* the test could not tell where some weight lies while it ran */
    const char *misplaced; /* the first such weight, if that is known */

    int steps;            /* that both runs have; 0 for a program that only infers */
    int same_batch_steps; /* before a run or a rank skipped a batch alone */
    int lock_steps;       /* that start from the same weights, if the runs are right */
    int copy_steps;       /* in which steering has kept the test's copies equal */
    int compared_steps;   /* the comparison ends where the runs part: all that follows is knock-on */
    bool parted;
    sc_step_facts *at; /* by step, from 1 */
    struct {
        int step;              /* the bypassed one; 0 unless it was compared */
        const char *why_not;   /* NULL also where the type is too fine to need it */
        const sc_in_block *of; /* by whole */
        int count;
        SC_VEC(sc_hand_over) hand_overs; /* those that all runs measured */
    } blocks;

    const struct sc_activations *inference; /* of a program that only infers: see activations.h */
    const struct sc_outputs *outputs;       /* of the same: see outputs.h */
    const struct sc_token_facts *tokens;    /* of the same, and before those two: see tokens.h */
    bool opaque;                            /* a run is an engine's that declares no weights */
    bool stirred_apart;                     /* they only infer, and only one was stirred */
    const struct sc_origin *origin;         /* costly, so NULL until a mismatch needs it: see origin.h */
} sc_facts;

/* Fails where the traces do not belong together. Call it under sc_guard(). */
sc_status sc_facts_gather(sc_arena *arena, const sc_runs *runs, sc_facts *facts, sc_error *err);

static inline const sc_whole *sc_whole_at(const sc_facts *facts, int index) {
    return &facts->reference->wholes.items[index];
}
/* A limit, widened for weights that rounding has moved apart. */
static inline double sc_with_drift(const sc_facts *facts, int step, double limit) {
    return limit * hypot(1, facts->at[step].weight_noise);
}
static inline bool sc_gradient_is_wrong(const sc_facts *facts, int step, int whole) {
    const sc_gradient *gradient = &facts->at[step].gradients[whole];
    return !(gradient->error <= sc_with_drift(facts, step, gradient->limit)) ||
           fabs(gradient->factor) > sc_with_drift(facts, step, gradient->factor_limit);
}

/* Whether `factor` is n or 1/n for an n that the number of ranks or micro-batches explains. */
bool sc_layout_explains(const sc_facts *facts, double factor, double tolerance);
bool sc_batch_is_recut(const sc_facts *facts, int step); /* over other ranks or micro-batches */
bool sc_is_tied_across_stages(const sc_facts *facts, int whole);
/* Whether a slot of the reference's batch is data, and no constant such as positions. */
bool sc_slot_varies(const sc_facts *facts, int step, const sc_slot *slot);
/* Whether a twin's tensor is the reference's but for rounding: a model's output went into it, so it is no
 * data. */
bool sc_rounds_apart(const sc_facts *facts, const sc_entry *ref, const sc_entry *twin);
bool sc_slot_is_computed(const sc_facts *facts, int step, const sc_slot *slot); /* the same, of a slot */
/* The slot with the same data, which the test may hand to another argument or keep in a variable; or NULL. */
const sc_slot *sc_same_data(const sc_batch *batch, const sc_slot *wanted);
/* The first pass that draws random numbers, and its rank; or NULL. */
const sc_pass *sc_first_random_pass(const sc_trace *trace, const sc_record **record);
/* The input or output of a module's first call that counts, in step 1; or NULL. */
const sc_entry *sc_module_tensor(const sc_record *record, sc_moment moment, const char *name, bool output);
/* The nearest number such as a person picks for a threshold, or 0 if none is within the tolerance. */
double sc_round_near(double value, double tolerance);
/* Gives a finding the test's ranks that hold some of a whole. */
void sc_add_holders(const sc_facts *facts, const sc_findings *list, sc_finding *finding, int whole);
/* Gives a finding its step's factor on all gradients, and all ranks. */
void sc_add_factor(const sc_facts *facts, const sc_findings *list, sc_finding *finding);

#endif
