/* What rightly differs from layout to layout, and a pinned rerun takes out. */
#ifndef SC_JUDGE_DRAWS_H
#define SC_JUDGE_DRAWS_H

#include "judge/facts.h"

/* The first model that draws other numbers from NumPy or Python in one run than in the other; or NULL. */
const sc_module *sc_other_host_draws(const sc_facts *facts);
/* Whether the test has batch norms that are not synchronised, and cuts its batch another way. */
bool sc_batch_norms_see_other_rows(const sc_facts *facts);

#endif
