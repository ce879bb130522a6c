/* Phrases that all forms of a report share. They hold users' text, which each form must escape. */
#ifndef SC_REPORT_WORDING_H
#define SC_REPORT_WORDING_H

#include "verdict/verdict.h"

const char *sc_answer_label(sc_answer answer); /* "BUG" */
/* "`layers.1.up`, step 1, backward, ranks 0-3" */
const char *sc_finding_place(sc_arena *arena, const sc_finding *finding);
/* "error 7.1e-01, limit 2.0e-02, factor 2", or "" where no number applies. */
const char *sc_finding_numbers(sc_arena *arena, const sc_finding *finding);
/* The first `most` names and a count of the rest. */
const char *sc_name_list(sc_arena *arena, const sc_strings *names, size_t most);
typedef SC_VEC(sc_fact) sc_report_rows;
/* What stands between the summary and the next step. An empty label continues the row above. */
sc_report_rows sc_evidence_rows(sc_arena *arena, const sc_verdict *verdict);
const char *sc_next_step(const sc_verdict *verdict); /* NULL if there is none */

#endif
