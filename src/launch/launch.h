/* Launching a user's command under a plan. Everything here lives as long as the workspace's arena. */
#ifndef SC_LAUNCH_LAUNCH_H
#define SC_LAUNCH_LAUNCH_H

#include "launch/guard/guard.h"
#include "launch/process.h"
#include "launch/runtime.h"
#include "trace/plan.h"
#include "trace/trace.h"
#include "verdict/verdict.h"

enum { SC_SIGNAL_COUNT = 32 };

typedef struct {
    sc_arena *arena;
    sc_workspace *workspace; /* its `own` folder is the place for files such as pins */
    sc_runtime runtime;
    sc_sink progress;
    const volatile int *interrupt; /* NULL, or where a signal's number appears */
    const volatile int *signals;   /* NULL, or how often each signal has come, to pass on to a watched job */
    sc_file_guard guard;           /* the caller sets `off` and `allowed` */
    double timeout;                /* seconds for each launch; 0 for no limit */
    int launched, planned;         /* add to `planned` before launches that were not announced */
    bool warned_of_disk;
    SC_VEC(struct sc_job *) waiting; /* see ahead.h */
    bool one_at_a_time;              /* starting ahead has got in the way */
    bool has_light_reference;        /* its twin leaves room for the test beside it */
    bool shares_start;               /* the tests need what the reference wrote before it trained */
    sc_strings lessened, notes;      /* the commands that need less capture, and what to tell of them */
} sc_launcher;

/* Runs a shell command until the plan's steps are recorded, and gives its verified trace.
 * The trace goes to the folder `name` and the output to `name.log`. Messages call the launch `role` ("the
 * twin"). Fills in the plan's folder, run, stop and scratch. */
sc_status sc_launch(sc_launcher *launcher, const char *name, const char *role, const char *command,
                    sc_plan plan, sc_trace **out, sc_error *err);

/* How a watched job ended after a signal that we passed on. Schedulers act on it, as by queueing it again. */
typedef struct {
    bool signalled;
    int code; /* as a shell gives it */
} sc_own_exit;

/* SC_PROGRAM_BROKE: it raised or died after the capture had begun to act on it. */
typedef enum { SC_NOTHING_BROKE, SC_PROGRAM_BROKE, SC_CAPTURE_BROKE } sc_breakage;

/* The parts of sc_launch() that `record` shares. */
typedef struct sc_job {
    const char *name; /* of its folder, for `check` */
    const char *role;
    sc_strings words;
    sc_plan plan;
    const char *log;     /* NULL: the command keeps our standard files */
    bool keep_stdout;    /* ours stays clear, and its output goes to stderr */
    bool has_peers;      /* other writers may record the rest of its ranks */
    const char *scratch; /* the name of a steered job's scratch folder, which may hold files already */

    const char *signs; /* filled in: the plan's folder, where python/shardcheck/inject says how far it got */
    const char *site;  /* filled in: its entry in PYTHONPATH */
    sc_own_exit own_exit;      /* filled in */
    sc_breakage breakage;      /* filled in */
    sc_guarded_launch guarded; /* filled in if the plan has a scratch folder */
    bool ahead;                /* it is to wait for its turn */
    bool held;                 /* and, before its imports, for a core */
    bool early;                /* it has gone on beside the twin */
    bool started;              /* and not yet ended */
    bool ended_by_itself;
    sc_process process;
} sc_job;

sc_strings sc_shell_words(sc_arena *arena, const char *command);
/* Fails unless the command succeeded and recorded something. */
sc_status sc_job_run(sc_launcher *launcher, sc_job *job, sc_error *err);
/* After a failure: whether that was a reference past the budget of `--trace auto`, whose plan is now changed.
 */
bool sc_job_turns_to_sketches(sc_launcher *launcher, sc_job *job);
void sc_warn_of_disk(sc_launcher *launcher, sc_arena *arena, double trace_bytes, bool running);

/* Adds what the launches tried to write to a verdict's facts. `verdict` may be NULL. */
void sc_launcher_report(const sc_launcher *launcher, sc_verdict *verdict);
/* For a recorded program in C whose steps are over: has its launcher end it, if the plan says so. */
void sc_launch_await_end(sc_arena *arena, const char *plan_path);

#endif
