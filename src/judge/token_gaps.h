/* How far apart two runs' values for one token are. */
#ifndef SC_JUDGE_TOKEN_GAPS_H
#define SC_JUDGE_TOKEN_GAPS_H

#include "align/activations/keyed.h"

/* Of log-probabilities, so a number that is added to a whole row of logits does not count. With a
 * token that only the test rules out, the error is at least 1. */
typedef struct {
    double error;  /* the root mean square, over the spread of the reference's logits; NaN if none compare */
    double offset; /* the mean of the test's less the reference's */
    double rest;   /* the error without that */
} sc_score_gap;

/* The reference must score every token. The test's `ids`, if it has any, choose among them. */
sc_score_gap sc_compare_scores(const sc_row *ref, const sc_row *test);
/* The same for another dense row, but over the tokens that `like` lists. */
sc_score_gap sc_compare_scores_like(const sc_row *ref, const sc_row *dense, const sc_row *like);
double sc_log_probability(const sc_row *dense, int64_t id);
/* Relative; NaN if either is missing. */
double sc_row_error(const sc_row *ref, const sc_row *test);

#endif
