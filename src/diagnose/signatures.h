/* Signatures: what the error of each known fault looks like. docs/findings.md describes them. */
#ifndef SC_DIAGNOSE_SIGNATURES_H
#define SC_DIAGNOSE_SIGNATURES_H

#include "judge/origin.h"

#define SC_FAR_OFF 0.3     /* values that were mixed up are off by about their own size */
#define SC_NEAR_COUNT 0.05 /* between a measured factor and a count of ranks or micro-batches */
#define SC_FIND_THE_FACTOR "find what multiplies or divides the loss, or the gradients before the step"

typedef struct {
    sc_kind kind;
    const char *what; /* NULL if the signature does not fit */
    double factor;    /* 0 where there is none */
} sc_signature;

/* Each adds the one finding for its sc_source. */
void sc_name_forward(const sc_origin *origin, sc_findings *out);
void sc_name_backward(const sc_origin *origin, sc_findings *out);
void sc_name_gradient(const sc_origin *origin, sc_findings *out);
void sc_name_factor(const sc_origin *origin, sc_findings *out);
void sc_name_clipping(const sc_origin *origin, sc_findings *out);
void sc_name_by_sketches(const sc_origin *origin, sc_findings *out);

/* These go first, and may not fit. */
bool sc_name_in_loop(const sc_origin *origin, sc_findings *out);
sc_signature sc_of_positions(const sc_origin *origin); /* for a wrong forward value */
/* Such as "; it also takes `mask`, which was not compared there", or "". */
const char *sc_uncompared_arguments(const sc_origin *origin);

/* A finding at the origin's step and phase: bare, or with the numbers and ranks of its site or its gradient.
 */
sc_finding *sc_name(const sc_origin *origin, sc_findings *out, const char *tensor, sc_kind kind,
                    const char *what);
sc_finding *sc_name_site(const sc_origin *origin, sc_findings *out, const char *tensor, sc_kind kind,
                         const char *what);
sc_finding *sc_name_whole(const sc_origin *origin, sc_findings *out, sc_signature found);
sc_signature sc_scaled_gradient(const sc_origin *origin); /* for one that has a `multiple` */

#endif
