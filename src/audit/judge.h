/* The verdict on one audited run: `bug`, `consistent` or `inconclusive`. */
#ifndef SC_AUDIT_JUDGE_H
#define SC_AUDIT_JUDGE_H

#include "audit/run.h"
#include "verdict/verdict.h"

/* Call it under sc_guard(); the caller frees *out. `closer_look` may be NULL, and gets the number of
 * directions with which another launch would place or settle a wrong gradient, or 0. */
sc_status sc_judge_audit(const char *folder, sc_verdict **out, int *closer_look, sc_error *err);

#endif
