/* What judging needs besides, where traces hold sketches. They decide as tensors do, but locate only roughly:
 * so the judge also names the modules that a second recording should keep in full. */
#ifndef SC_JUDGE_SKETCHES_H
#define SC_JUDGE_SKETCHES_H

#include "judge/blame.h"

static inline bool sc_trial_sketched(const sc_trial *trial) {
    return trial->ref->sketched || trial->test->sketched;
}
static inline bool sc_site_sketched(const sc_site *site) {
    bool sketched = site->ref.items[0]->absent;
    SC_EACH (const sc_counterpart, counterpart, &site->test)
        sketched |= counterpart->entries.items[0]->absent;
    return sketched;
}

/* Fails if the test's sketches were made against another reference. */
sc_status sc_refuse_foreign_sketches(const sc_trial *trial, sc_error *err);
bool sc_sketches_add_up(const sc_trial *trial, const sc_whole *whole); /* true of full traces */
/* Compares no step if the sketches of some weight do not add up to the reference's whole. */
void sc_check_sketches(sc_trial *trial);
/* Adds the finding and returns true, unless the step has activations in full or only a factor is wrong. */
bool sc_blame_by_sketches(sc_failure *failure);
/* Once the answer is known: says how it was reached, and fills in the follow-up's focus. */
void sc_finish_sketches(sc_trial *trial);

#endif
