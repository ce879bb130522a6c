/* A language model that only infers, compared token by token. An engine that shows no weights is compared in
 * the same way whatever its model, with a sample for a token. */
#ifndef SC_JUDGE_TOKENS_H
#define SC_JUDGE_TOKENS_H

#include "judge/facts.h"
#include "judge/token_gaps.h"

/* One token in one layer, at the worst of the test's places for it. */
typedef struct {
    double error; /* NaN if it was not compared */
    double noise, limit;
    const sc_token *place;
    bool sure; /* see sc_row */
} sc_token_gap;

typedef struct {
    const sc_series *ref, *test; /* both NULL for the log-probabilities; the latter if nothing matches */
    const char *name;
    const sc_precision *precision;
    sc_token_noise twin;
    int compared, wrong;
    int first_wrong;     /* the prefix at the lowest position, or 0 */
    sc_token_gap worst;  /* for its limit */
    double error, limit; /* over all tokens */
    bool decides;        /* a wrong token here proves a fault */
    bool places;         /* a fault that is proved later began here, even if too few tokens show it here */
} sc_layer;

/* How the test's tokens fall short of the reference's. */
typedef enum {
    SC_SAME_TOKENS,
    SC_TEXT_PARTS,    /* where each run chose the next token */
    SC_OTHER_CHOICES, /* the same, and the test's choice was no near tie of a greedy reference's */
    SC_OTHER_TEXT,
    SC_FEWER_TOKENS
} sc_token_cover;

typedef struct sc_token_facts {
    bool judged; /* else the models' outputs are compared as tensors, and only `cover` is known */
    sc_prefixes tree;
    const sc_keyed *ref, *test, *twin, *test_twin;
    double twin_scale;
    sc_token_cover cover;
    int missing;           /* the first prefix that the test lacks, */
    const sc_token *other; /* and what it read instead, or NULL */
    int tokens, left_out;  /* that both have; last ones that only the reference has */
    sc_layer scores;
    sc_token_gap *score_gaps; /* by prefix */
    double nats, twin_nats;   /* the mean gap in log-probability */
    SC_VEC(sc_layer) layers;  /* as the reference's series */
    bool other_outputs;       /* the reference returns tensors with no row for each token */
    const sc_layer *proof;    /* shows the first wrong token; NULL if there is none */
    int wrong;                /* that token's prefix */
    const sc_layer *origin;   /* where it first goes wrong; may have no counterpart */
} sc_token_facts;

/* NULL unless both runs have tokens, or one is opaque. */
const sc_token_facts *sc_compare_tokens(sc_facts *facts);
static inline bool sc_judged_by_tokens(const sc_facts *facts) {
    return facts->tokens && facts->tokens->judged;
}

/* Of the log-probabilities alone, over the tokens that both have. */
double sc_scores_error(const sc_trace *ref, const sc_trace *test);

sc_token_gap sc_gap_at(const sc_token_facts *all, const sc_layer *layer, int prefix);
static inline bool sc_gap_is_wrong(sc_token_gap gap) { return gap.error > gap.limit; }
static inline bool sc_gap_is_right(sc_token_gap gap) { return gap.error <= gap.limit; }
/* The layer of a module's input or output, or NULL. */
const sc_layer *sc_layer_of(const sc_token_facts *all, const sc_module *module, int call, bool output);
/* Whether its module multiplies its input by one matrix, and does nothing else that is seen. */
bool sc_is_product(const sc_token_facts *all, const sc_layer *layer);
/* Whether the test holds the reference's values for this token, in another order. */
bool sc_is_permuted(const sc_token_facts *all, const sc_layer *layer, int prefix);
const sc_token *sc_first_wrong_place(const sc_token_facts *all); /* the test's, for `wrong` */
/* `place` is the test's for that prefix, or NULL. */
void sc_add_token(const sc_token_facts *all, sc_finding *finding, int prefix, const sc_token *place);

/* The parts of sc_compare_tokens(). */
void sc_find_cover(sc_arena *arena, sc_token_facts *all);
const sc_layer *sc_first_wrong_layer(const sc_token_facts *all);
/* The module whose own code made the origin's values. */
const char *sc_origin_maker(const sc_token_facts *all);

#endif
