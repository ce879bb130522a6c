/* What job.c asks of the files beside it. */
#ifndef SC_LAUNCH_JOB_H
#define SC_LAUNCH_JOB_H

#include "launch/launch.h"
#include "launch/process.h"

#define SC_SIGN_WAIT "wait" /* there until a job that was started ahead has its turn */
#define SC_SIGN_HOLD "hold" /* there until there is a core for its imports */

sc_job sc_job_for(const sc_launcher *launcher, const char *name, const char *command, sc_plan plan);
/* sc_job_run() does this itself, unless it has been done. */
sc_status sc_job_start(sc_launcher *launcher, sc_job *job, sc_error *err);

/* Makes the job's entry in PYTHONPATH. It says where the plan is, since some launchers pass on nothing else.
 */
sc_status sc_job_make_site(const sc_launcher *launcher, sc_job *job, sc_error *err);
char **sc_job_environment(const sc_launcher *launcher, const sc_job *job, const char *plan_path);
/* Takes our variables out of the files in which a watched job has stored its environment. A steered job's
 * site stays, so that a rank that starts late stops instead of training unguarded. */
void sc_job_clean_up(const sc_launcher *launcher, const sc_job *job);

/* Puts this writer's ranks from the folder of the last restart in place of the trace that was cut short. */
void sc_job_take_last_start(const sc_launcher *launcher, const sc_job *job);

/* Makes a record of ONNX Runtime the job's trace, unless it only served a PyTorch program. */
sc_status sc_job_take_engine_record(sc_arena *arena, const sc_job *job, sc_error *err);

/* Whether a steered job that has not begun its record has a stray process on this machine. */
bool sc_job_has_stray(sc_arena *arena, const sc_job *job, const sc_process *process);

#endif
