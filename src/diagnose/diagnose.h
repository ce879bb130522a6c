/* Explains an answer that is already decided. Nothing here can change it. */
#ifndef SC_DIAGNOSE_DIAGNOSE_H
#define SC_DIAGNOSE_DIAGNOSE_H

#include "judge/origin.h"
#include "verdict/verdict.h"

/* Names and places a mismatch, by the first signature that fits. */
sc_finding sc_diagnose(sc_arena *arena, const sc_origin *origin);
sc_heat_map *sc_heat_map_of(sc_arena *arena, const sc_origin *origin); /* may be NULL */
void sc_advise(sc_findings *findings, const sc_facts *facts);
void sc_advise_by_framework(sc_findings *findings, const sc_trace *test);
/* Gives the findings their lines in the test's code. */
void sc_find_sources(sc_findings *findings, const sc_facts *facts);
/* The same for a mismatch in `facts->tokens`, in place. One that has an origin only gets its token.
 * True if the fault is somewhere in how attention weighs tokens. */
bool sc_name_token(sc_findings *list, const sc_facts *facts, sc_finding *mismatch);
void sc_describe_tokens(sc_verdict *verdict, const struct sc_token_facts *all);
/* Gives the findings their last form, with steps as the program counts them, and the verdict its summary. */
void sc_summarise(sc_verdict *verdict, const sc_facts *facts);
void sc_describe_evidence(sc_verdict *verdict, const sc_facts *facts);

/* What a recording with sketches should keep in full, as in sc_plan. The texts are NULL if nothing. */
typedef struct {
    const char *ref, *test;
    int step;
} sc_focus;
sc_focus sc_focus_for(sc_arena *arena, const sc_facts *facts, const sc_finding *cause);
void sc_describe_environment(sc_verdict *verdict, const sc_facts *facts);

#endif
