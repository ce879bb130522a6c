/* What the ranks of an audited run wrote, as python/shardcheck/pytorch/audit measures it. docs/traces.md
 * lists the events. */
#ifndef SC_AUDIT_RUN_H
#define SC_AUDIT_RUN_H

#include <math.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"

enum { SC_AUDIT_STEPS = 4, SC_MOST_DIRECTIONS = 512, SC_DIGEST_SUMS = 13, SC_UNKNOWN_STAGE = -1 };

/* Stands for a tensor. Two tensors' sums lie about as far apart as they do. */
typedef struct {
    uint64_t hash; /* 0 if the tensor was not seen */
    int64_t count;
    double norm, sums[SC_DIGEST_SUMS];
} sc_digest;

typedef struct {
    const sc_json *json;
    int step;
    bool dropped; /* the gradients were cleared after it, in the same step */
} sc_event;
typedef SC_VEC(sc_event) sc_events;

/* A run of a weight's gradient, as an optimizer got it. */
typedef struct sc_gradient_run {
    const sc_json *json;
    sc_digest digest;
    int64_t first;
    const struct sc_held *weight;
    const struct sc_gradient_run *original; /* the equal one on a lower rank, or itself */
} sc_gradient_run;

typedef struct {
    const char *name, *class_name;
    int parent;
    sc_digest in, out; /* at its first call */
    const sc_json *in_json, *out_json;
} sc_layer;

typedef SC_VEC(struct sc_held *) sc_family;

/* One rank's part of a weight. */
typedef struct sc_held {
    const struct sc_audit_rank *rank;
    const sc_json *json;
    const char *name;
    const sc_layer *layer;                   /* the first that holds it, or NULL */
    sc_digest start, at[SC_AUDIT_STEPS + 2]; /* as each step read it, and after the last */
    SC_VEC(sc_gradient_run) gradients[SC_AUDIT_STEPS + 1];
    bool leftover[SC_AUDIT_STEPS + 2]; /* it had a gradient before that step's first backward */
    const sc_family *family;           /* those that start with these values, itself too, one for each rank */
    bool random;                       /* its values look drawn, so no other has them by chance */
    int direction;                     /* in which finite differences moved it, or -1 */
    int order;                         /* of its first use in a pass */
    double moved_by;
} sc_held;

typedef struct sc_audit_rank {
    int index, stage;
    const char *host;
    SC_VEC(sc_held) weights;
    SC_VEC(sc_layer) layers;
    uint64_t batch[SC_AUDIT_STEPS + 1]; /* 0 where it got no data */
    sc_table events;
} sc_audit_rank;

typedef struct {
    sc_arena *arena;
    SC_VEC(sc_audit_rank) ranks;
    SC_VEC(sc_family *) families;
    int steps, directions;
    bool lifted, narrow; /* `narrow`: it computed in 16 bits all the same */
} sc_audited;

sc_status sc_audited_read(sc_arena *arena, const char *folder, sc_audited *out, sc_error *err);
bool sc_holds_audit(sc_arena *arena, const char *folder);

const sc_events *sc_events_of(const sc_audit_rank *rank, const char *name);
#define SC_EACH_EVENT(event, rank, name) SC_EACH (const sc_event, event, sc_events_of(rank, name))
#define SC_EACH_RANK(rank, run) SC_EACH (const sc_audit_rank, rank, &(run)->ranks)
const sc_held *sc_weight_of(const sc_audit_rank *rank, const sc_json *id); /* or NULL */

static inline double sc_number_in(const sc_json *json, const char *key) {
    return sc_json_number(sc_json_get(json, key), NAN);
}
static inline const char *sc_text_in(const sc_json *json, const char *key) {
    return sc_json_string(sc_json_get(json, key), "");
}
static inline bool sc_true_in(const sc_json *json, const char *key) {
    return sc_json_true(sc_json_get(json, key));
}
/* Fills up with zeros, and returns how many there were. */
int sc_numbers_in(const sc_json *json, const char *key, double *out, int most);
static inline bool sc_near(double value, double target, double share) {
    return fabs(value - target) <= share * fabs(target);
}
/* Whether the text holds one of some words, which are in lower case and end with NULL. */
bool sc_mentions(const char *text, const char *const *words);

sc_digest sc_digest_of(const sc_json *json);
double sc_digest_gap(const sc_digest *a, const sc_digest *b); /* for the larger one's size */
/* How far `a` is from a multiple of `b`, for its own size. */
double sc_digest_fit(const double *a, const double *b, double *factor);
/* Two ranks' copies of a gradient may lie this far apart, as kernels with atomic additions leave them. */
double sc_copy_limit(const sc_audited *run);
/* The family's distinct runs cover so many of the weight's values. -1 if they overlap in part. */
int64_t sc_gradient_cover(const sc_family *family, int step);
/* As in local SGD: ranks hold the same weights, and never share a gradient. */
bool sc_ranks_step_alone(const sc_audited *run, int step);

#endif
