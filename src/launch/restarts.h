/* torchrun may start a watched job's ranks again. python/shardcheck/inject/restarts.py then records them in a
 * folder of their own. */
#ifndef SC_LAUNCH_RESTARTS_H
#define SC_LAUNCH_RESTARTS_H

#include "launch/launch.h"

/* Puts this writer's ranks from the last such folder in place of the trace that was cut short. */
void sc_job_take_last_start(const sc_launcher *launcher, const sc_job *job);

#endif
