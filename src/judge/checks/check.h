/* A check is one file here and one row in table.h. It reads the facts, and adds what it sees to a list of its
 * own, so no check depends on another. CONTRIBUTING.md shows how to add one. */
#ifndef SC_JUDGE_CHECKS_CHECK_H
#define SC_JUDGE_CHECKS_CHECK_H

#include "judge/origin.h"
#include "judge/parts.h"
#include "judge/updates.h"
#include "verdict/verdict.h"

/* The facts that a check needs. Without them it is not tested. */
typedef enum {
    SC_ALWAYS,
    SC_WITH_WEIGHTS, /* neither run is `opaque` */
    SC_BY_BATCHES,   /* the runs are not compared token by token */
    SC_IN_TRAINING,  /* `steps` is not 0 */
    SC_IN_INFERENCE, /* `inference` is set */
    SC_ON_AGREEMENT, /* some steps were compared, and the runs have not `parted` */
    SC_ON_MISMATCH   /* `origin` is set */
} sc_needs;

#define SC_CHECK(name, needs) sc_outcome sc_check_##name(const sc_facts *facts, sc_findings *out);
#include "judge/checks/table.h"
#undef SC_CHECK

/* The scope of a doubt about noise. Steering keeps that out of the updates. */
#define SC_WHERE_NOISE_ACTS (~(SC_IN(INIT) | SC_IN(UPDATE)))

#define SC_USE_AN_OPTIMIZER                                                                                  \
    "put the update into a `torch.optim.Optimizer`, so that the runs can be kept in lock step"

sc_outcome sc_outcome_of(const sc_findings *found); /* failed if there is any but a note */

/* Gives the verdict every check's outcome and findings, and says whether what must agree was compared.
 * A mismatch that names no tensor is traced to its origin, which is left in the facts. */
bool sc_run_checks(sc_facts *facts, sc_verdict *verdict);

#endif
