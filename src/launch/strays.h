/* A process that has loaded PyTorch without our code, as under `python -I`, would train to its
 * end. */
#ifndef SC_LAUNCH_STRAYS_H
#define SC_LAUNCH_STRAYS_H

#include "launch/launch.h"
#include "launch/process.h"

/* Whether a steered job that has not begun its record has such a process on this machine. */
bool sc_job_has_stray(sc_arena *arena, const sc_job *job, const sc_process *process);

#endif
