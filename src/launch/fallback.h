/* A command that fails while it is recorded: whose fault is that, and does it run with less capture? */
#ifndef SC_LAUNCH_FALLBACK_H
#define SC_LAUNCH_FALLBACK_H

#include "launch/launch.h"

typedef sc_status (*sc_job_runner)(sc_launcher *launcher, const char *name, sc_job *job, sc_error *err);

/* Runs the job. If it fails only under capture, runs it again with less, and leaves a note in the launcher.
 */
sc_status sc_run_or_fall_back(sc_job_runner run, sc_launcher *launcher, const char *name, sc_job *job,
                              sc_error *err);

#endif
