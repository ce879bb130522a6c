/* Runs that were recorded from a later step on. Inside a trace, steps always count from 1. */
#ifndef SC_JUDGE_LATE_H
#define SC_JUDGE_LATE_H

#include "judge/trial.h"

/* Refuses traces that begin at different steps. */
sc_status sc_check_lead_ins(const sc_runs *runs, sc_error *err);
/* Gives a finished verdict the program's own step numbers, and withdraws what the lead-in leaves unproved. */
void sc_allow_for_lead_in(sc_trial *trial);

#endif
