/* What a launch has left in its folders, and why it failed. */
#ifndef SC_LAUNCH_OUTCOME_H
#define SC_LAUNCH_OUTCOME_H

#include "launch/launch.h"
#include "launch/process.h"

typedef enum {
    SC_ENDED,
    SC_TIMED_OUT,
    SC_INTERRUPTED,
    SC_STRAYED, /* stopped by us, since it ran PyTorch without our code */
    SC_STOPPED  /* by us, once its ranks had closed */
} sc_ending;

sc_status sc_job_outcome(const sc_launcher *launcher, const sc_job *job, const sc_process *process,
                         sc_ending ending, sc_error *err);
sc_breakage sc_job_breakage(sc_arena *arena, const sc_job *job, const sc_process *process, sc_ending ending);
/* Adds the end of the job's output to an error. Returns the error's status. */
sc_status sc_job_quote_output(sc_arena *arena, const sc_job *job, sc_error *err);

/* A rank's closing mark, or NULL. Only a hint: sc_trace_open() decides whether a record is whole. */
const sc_json *sc_closing_mark(sc_arena *arena, const char *folder, int64_t rank);
/* The step from which a launch with SC_EPOCH_END should have been recorded, if it learnt that too late; or 0.
 */
int64_t sc_missed_first_step(sc_arena *arena, const sc_job *job);

#endif
