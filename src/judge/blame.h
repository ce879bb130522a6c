/* Once an invariant has failed: walks back to the first tensor that is wrong, and names its signature. */
#ifndef SC_JUDGE_BLAME_H
#define SC_JUDGE_BLAME_H

#include "align/activations/relate.h"
#include "judge/loss.h"

/* A site, as the walk found it. */
typedef struct {
    sc_relation_type type;
    double error, tolerance, factor, factor_spread, size, coverage;
    bool copies_disagree, reordered, offset;
} sc_sighting;

typedef struct {
    sc_trial *trial;
    int step;
    sc_loss_reading loss;
    int gradients; /* that fail */
    double factor, factor_limit;
    bool only_factor;
    sc_sites sites;
    sc_sighting *sightings;
    sc_relater relater;
} sc_failure;

/* What an error looks like. */
typedef struct {
    sc_kind kind;
    const char *what;
    double factor; /* 0 where there is none */
} sc_signature;

void sc_blame(sc_failure *failure);

/* Relates every site of the step; the caller frees `scratch`. */
void sc_sight_all(sc_failure *failure, sc_arena *scratch);
/* Each adds the finding and returns true, if the fault is in its phase. */
bool sc_blame_forward(sc_failure *failure);
bool sc_blame_backward(sc_failure *failure, int whole);
bool sc_blame_clip(sc_failure *failure);
void sc_blame_gradient(sc_failure *failure, int whole);

/* A finding at a site, with its numbers, ranks and heat map. The place may be a neighbouring site's. */
sc_finding *sc_blame_site(sc_failure *failure, size_t site, const char *tensor, sc_kind kind,
                          const char *what);
/* The module whose own code made a site's tensor. */
const char *sc_site_maker(const sc_site *site);
/* Where a whole's gradient is complete in the order of backward, as a site; -1 if none was recorded. */
int sc_gradient_site(const sc_failure *failure, int whole);
bool sc_vocabulary_is_split(const sc_failure *failure);
/* Whether the copies of a whole's gradient add up to a multiple of the reference's; that multiple, or 0. */
double sc_copies_add_up(const sc_failure *failure, int whole);

void sc_heat_map_of_relation(sc_verdict *verdict, const char *tensor, const sc_relation *relation);
void sc_heat_map_of_gradient(const sc_failure *failure, int whole);

#endif
