/* The bugs that `--fault` plants. */
#ifndef SC_LAB_ENGINE_FAULTS_H
#define SC_LAB_ENGINE_FAULTS_H

#include "lab/engine/seams.h"

/* Fails if the fault is unknown, or could change nothing in this job. */
sc_status sc_fault_check(sc_arena *arena, const sc_engine_config *config, sc_error *err);
/* The sound seams, but for the one that the job's fault replaces. */
const sc_seams *sc_fault_seams(sc_arena *arena, const sc_engine_config *config);
void sc_fault_help(sc_text *out);

#endif
