#include "launch/fallback.h"

#include <stdio.h>
#include <string.h>

#include "base/threads.h"
#include "launch/job.h"
#include "launch/outcome.h"

/* Without capture a program may not count its steps. It has passed its failure once it has run so much
 * longer. */
enum { PATIENCE_FACTOR = 3, PATIENCE_SECONDS = 30 };

typedef struct {
    sc_job_runner run;
    sc_launcher *launcher;
    const char *name;
    sc_job *job;
} attempt;

static const char *command_of(const sc_job *job) { return job->words.items[job->words.count - 1]; }

static void lessen(sc_plan *plan) {
    plan->less_capture = true;
    plan->no_bypass = "the program failed under the full capture";
}

/* Pins and a lift change the job on purpose, and each has a fall-back of its own. So has the bypassed step.
 */
static bool may_be_the_capture(const attempt *a) {
    const sc_job *job = a->job;
    const sc_plan *plan = &job->plan;
    if (!plan->no_bypass && sc_trace_reached(a->launcher->arena, plan->folder, "bypass_follows"))
        return false;
    bool changed = plan->pins || plan->in_fp32 || plan->dropout_off || plan->norms_frozen;
    return job->breakage == SC_CAPTURE_BROKE || (job->breakage == SC_PROGRAM_BROKE && !changed);
}

static sc_status run_uncaptured(const attempt *a, double seconds, sc_error *err) {
    sc_launcher *launcher = a->launcher;
    const char *name = sc_format(launcher->arena, "%s-uncaptured", a->name);
    sc_job job = sc_job_for(launcher, name, command_of(a->job), a->job->plan);
    job.role = a->job->role;
    job.plan.uncaptured = (int64_t)(PATIENCE_FACTOR * seconds) + PATIENCE_SECONDS;
    sc_emit(&launcher->progress, "      it failed: again without capture, to see whose fault that is\n");
    launcher->planned++;
    return a->run(launcher, name, &job, err);
}

/* The next launch of this name replaces the log, so it moves to a name that the workspace knows as ours. */
static void keep_log(const attempt *a, sc_error *failure) {
    const sc_workspace *workspace = a->launcher->workspace;
    const char *name = sc_format(workspace->arena, "%s-failed", a->name), *folder = NULL,
               *kept = sc_format(workspace->arena, "%s.log",
                                 sc_path_join(workspace->arena, workspace->shown, name));
    if (sc_workspace_add_launch(workspace, name, &folder, NULL) == SC_OK && rename(a->job->log, kept) == 0)
        (void)snprintf(failure->file, sizeof failure->file, "%s", kept);
}

static void add_words(sc_error *failure, const char *words, const char *hint) {
    size_t length = SC_MIN(strlen(failure->message), sizeof failure->message - strlen(words) - 1);
    memcpy(failure->message + length, words, strlen(words) + 1);
    if (hint) (void)snprintf(failure->hint, sizeof failure->hint, "%s", hint);
}

static sc_status fall_back(const attempt *a, double seconds, sc_error *failure) {
    sc_launcher *launcher = a->launcher;
    sc_error later;
    bool surely_ours = a->job->breakage == SC_CAPTURE_BROKE;
    sc_status status = surely_ours ? SC_OK : run_uncaptured(a, seconds, &later);
    if (status == SC_ERR_COMMAND) {
        bool blames_steering = strstr(failure->hint, "steering");
        add_words(failure, "; it also fails without the capture", blames_steering ? later.hint : NULL);
        return failure->status;
    }
    if (status == SC_OK && !a->job->plan.less_capture) {
        keep_log(a, failure);
        lessen(&a->job->plan);
        sc_emit(&launcher->progress, "      the fault is in shardcheck: again, with less capture\n");
        launcher->planned++;
        status = a->run(launcher, a->name, a->job, &later);
        if (status == SC_OK) return SC_OK;
    }
    if (status != SC_OK && status != SC_ERR_COMMAND) return (*failure = later).status;
    if (!surely_ours)
        add_words(failure, "; it runs without the capture, so the fault is in shardcheck",
                  "please report it, with this output. Steering changes losses and weights: if the program "
                  "tests those, try `--no-thorough`, or `record` both runs and `compare` them");
    return failure->status;
}

sc_status sc_run_or_fall_back(sc_job_runner run, sc_launcher *launcher, const char *name, sc_job *job,
                              sc_error *err) {
    const attempt a = {run, launcher, name, job};
    const char *command = command_of(job);
    if (sc_strings_hold(&launcher->lessened, command)) lessen(&job->plan);
    double started = sc_seconds();
    sc_status status = run(launcher, name, job, err);
    if (status != SC_ERR_COMMAND || !may_be_the_capture(&a)) return status;
    SC_TRY(fall_back(&a, sc_seconds() - started, err));
    SC_PUSH(launcher->arena, &launcher->lessened, command);
    SC_PUSH(
        launcher->arena, &launcher->notes,
        sc_format(launcher->arena,
                  "%s failed under the full capture, which is a fault in shardcheck: please report it, with "
                  "%s. It ran again with no activations recorded inside the model, so a fault is placed less "
                  "closely",
                  job->role, err->file));
    return SC_OK;
}
