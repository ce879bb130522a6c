/* Joins the verdict of a pinned rerun to the first one. */
#ifndef SC_CHECK_ALIGNED_VERDICT_H
#define SC_CHECK_ALIGNED_VERDICT_H

#include "check/pinning.h"
#include "verdict/verdict.h"

/* Whether a rerun's fault is of the sort that a wrongly guessed layout would cause too. */
bool sc_layout_may_be_wrong(const sc_verdict *rerun);
/* Whether `rerun` came nearer to the reference than `other`, where both may have the wrong layout. */
bool sc_came_nearer(const sc_verdict *rerun, const sc_verdict *other);
/* An `inconclusive` for a rerun that could not be made. */
sc_verdict *sc_verdict_unaligned(const char *evidence, const char *why, const char *next);
/* Takes over `rerun`. `runner_up` is the first error under the next best fused layout, or NaN. */
void sc_verdict_attach(sc_verdict *first, sc_verdict *rerun, const sc_pinning *pins, bool dropout_off,
                       double runner_up);

#endif
