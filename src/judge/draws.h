/* What rightly differs from layout to layout, and a pinned rerun takes out. */
#ifndef SC_JUDGE_DRAWS_H
#define SC_JUDGE_DRAWS_H

#include "judge/facts.h"

/* The first model that draws other numbers from NumPy or Python in one run than in the other; or NULL. */
const sc_module *sc_other_host_draws(const sc_facts *facts);
/* Whether even a twin does: the program does not seed those generators. */
bool sc_twin_draws_apart(const sc_facts *facts);
/* Whether a balance loss, or a batch norm that is not synchronised, sees the batch cut another way. */
bool sc_statistics_see_other_rows(const sc_facts *facts);
/* The first load of the test's in this step that the reference does not have, and its rank; or NULL. */
const sc_load_shares *sc_other_load(const sc_facts *facts, int step, const sc_record **record);

#endif
