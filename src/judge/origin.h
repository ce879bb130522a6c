/* Where a mismatch came in: the first thing that is wrong while all before it is right. Checks may ask where
 * that is; naming the fault is for src/diagnose. */
#ifndef SC_JUDGE_ORIGIN_H
#define SC_JUDGE_ORIGIN_H

#include "judge/activations.h"

typedef enum {
    SC_FROM_FORWARD,
    SC_FROM_OUTPUT, /* the model's outputs are wrong, and nothing before them was seen to be */
    SC_FROM_LOSS,
    SC_FROM_BACKWARD,
    SC_FROM_GRADIENT,  /* a weight's, with the activations' gradients right */
    SC_FROM_HAND_OVER, /* of a bypassed block whose own gradients are right */
    SC_FROM_FACTOR,
    SC_FROM_CLIP
} sc_source;

/* How gradients that all point the right way got their wrong lengths. */
typedef struct {
    enum {
        SC_NOT_THE_CLIP,
        SC_CLIPS_UNEVENLY,
        SC_CLIPS_BY_OWN_PART,
        SC_CLIPS_COUNTING_COPIES,
        SC_CLIPS_BY_OTHER_NORM,
        SC_CLIPS_NOT_AT_ALL,
        SC_CLIPS_AT_OTHER_THRESHOLD
    } pattern;
    const sc_whole *odd_one; /* its factor is not that of its rank's other parts */
    double odd_factor;
    double threshold; /* the reference's */
} sc_clipping;

typedef struct sc_origin {
    const sc_facts *facts;
    int step;
    const sc_step_facts *at;
    sc_sites sites;
    sc_activation *seen; /* by site */
    bool by_sketches;    /* and so only roughly */

    sc_source source;
    sc_phase phase;
    bool forward_right;     /* so other weights, inputs or random masks did not cause it */
    int site, whole;        /* the first wrong activation, and the first wrong gradient; or -1 */
    sc_relation relation;   /* at that site */
    bool weighted_by_batch; /* the loss's gradient has one factor for each micro-batch or rank */
    double base_factor;     /* that all activations' gradients have, as ranks average their losses */
    double multiple;        /* by which that gradient is the reference's, or 0 */
    sc_clipping clipping;
} sc_origin;

/* For a step at which the runs differ. */
const sc_origin *sc_find_origin(const sc_facts *facts, int step);
/* In a deep model a small fault passes its limits only some blocks later, if at all. Where the bypassed step
 * shows it in a few other blocks, this gives that step's origin; else the one that it was given. */
const sc_origin *sc_sharpest_origin(const sc_origin *origin);
/* Where the fault may have come in, for sc_decide(). Its texts go into `arena`. */
sc_scope sc_origin_scope(sc_arena *arena, const sc_origin *origin);
/* Whether the mismatch is small enough to be the noise of kernels that only the test uses, and a twin of the
 * test could show that. */
bool sc_may_be_kernel_noise(const sc_origin *origin);

/* The parts of sc_find_origin(). A site is -1 where the fault is not in that pass. */
sc_clipping sc_clipping_of(const sc_facts *facts, int step);
int sc_first_wrong_forward(const sc_origin *origin);
int sc_first_wrong_backward(sc_origin *origin);
int sc_first_wrong_gradient(const sc_origin *origin);
/* The gradient that the loss gives the model; the number of sites if none was compared. */
size_t sc_first_backward_site(const sc_origin *origin);

static inline bool sc_is_bypassed(const sc_origin *origin) {
    return origin->step == origin->facts->blocks.step;
}
static inline bool sc_is_forward(const sc_origin *origin, size_t site) {
    return site < origin->sites.count && !origin->sites.items[site].backward;
}
/* The module whose own code made a site's tensor. */
const char *sc_site_maker(const sc_site *site);
/* Whether the module of another site is that one, or lies inside it. */
bool sc_lies_in_maker(const sc_site *other, const sc_site *site);
/* For the gradient that a layer with weights passes on, the one that it got; else NULL. */
const sc_site *sc_gradient_given_to(const sc_sites *sites, const sc_site *passed_on);
bool sc_is_scaled(const sc_origin *origin, size_t site); /* right, but for a factor of its own */
bool sc_vocabulary_is_split(const sc_origin *origin);
/* Whether the copies of a whole's gradient add up to a multiple of the reference's; that multiple, or 0. */
double sc_copies_add_up(const sc_origin *origin, int whole);

#endif
