/* How our code gets into a command's Python processes. */
#ifndef SC_LAUNCH_ENVIRONMENT_H
#define SC_LAUNCH_ENVIRONMENT_H

#include "launch/launch.h"

/* Makes the job's entry in PYTHONPATH. It says where the plan is, since some launchers pass on nothing else.
 */
sc_status sc_job_make_site(const sc_launcher *launcher, sc_job *job, sc_error *err);
char **sc_job_environment(const sc_launcher *launcher, const sc_job *job, const char *plan_path);
/* Takes our variables out of the files in which a watched job has stored its environment. A steered job's
 * site stays, so that a rank that starts late stops instead of training unguarded. */
void sc_job_clean_up(const sc_launcher *launcher, const sc_job *job);

#endif
