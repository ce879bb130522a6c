/* How large a fault could have hidden within the limits. */
#ifndef SC_JUDGE_RESOLUTION_H
#define SC_JUDGE_RESOLUTION_H

#include "judge/facts.h"
#include "verdict/verdict.h"

/* Of each gradient's tightest limit over the compared steps, or of the outputs of a program that only infers.
 * The facts own its text. */
sc_resolution sc_resolution_of(const sc_facts *facts);
/* Of one limit for each tensor. */
sc_resolution sc_resolution_among(sc_arena *scratch, const sc_reading *readings, size_t count);
/* Adds a finding if a limit is wider than the user asked for, and returns it. 0 asks for nothing. */
sc_finding *sc_require_resolution(sc_resolution resolution, double wanted, sc_findings *out);
/* Gives a verdict its resolution, in numbers and in words. */
void sc_verdict_resolve(sc_verdict *verdict, sc_resolution resolution);
/* As people say it: "34%", "4.5%", "0.021%". */
const char *sc_percent(sc_arena *arena, double share);

#endif
