/* Running a plan: the engine in this process, Megatron-LM through the scripts. */
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/threads.h"
#include "lab/engine/engine.h"
#include "lab/experiments/experiments.h"
#include "launch/outcome.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

enum { LONGEST_QUOTE = 300 };

typedef struct {
    const sc_experiment_plan *plan;
    const char *folder;
    const sc_sink *progress;
    SC_VEC(const sc_experiment_run *) runs;
    atomic_size_t finished;
} batch;

static void announce(batch *self, const sc_experiment_run *run, double started, bool succeeded) {
    sc_emitf(self->progress, "[%zu/%zu] %s%s (%.1f s)\n", ++self->finished, self->runs.count, run->label,
             succeeded ? "" : " failed", sc_seconds() - started);
}

typedef struct {
    batch *batch;
    const sc_experiment_run *run;
    sc_arena arena;
    sc_text log; /* in an arena of its own, as ranks write to it from their threads */
} engine_job;

static void append_to_log(void *log, const char *text, size_t size) { sc_text_append(log, text, size); }

static sc_status train(void *context, sc_error *err) {
    engine_job *job = context;
    sc_engine_config config;
    sc_engine_result result;
    SC_TRY(sc_engine_parse(&job->arena, job->run->flags.items, job->run->flags.count, &config, err));
    config.threads = SC_MAX(sc_core_count() / (int64_t)job->batch->runs.count, 1);
    SC_TRY(sc_engine_run(&job->arena, &config, &(sc_sink){append_to_log, &job->log}, &result, err));
    const sc_engine_series *figures = result.validation.count ? &result.validation : &result.losses;
    if (figures->count)
        sc_text_printf(&job->log, SC_ALL_DIGITS_MARK "%.17g\n", figures->items[figures->count - 1]);
    return SC_OK;
}

static sc_status train_and_log(void *context, sc_error *err) {
    engine_job *job = context;
    double started = sc_seconds();
    sc_error failure;
    bool succeeded = sc_guard(train, job, &failure) == SC_OK;
    if (!succeeded) sc_text_printf(&job->log, "error: %s\n", failure.message);
    announce(job->batch, job->run, started, succeeded);
    const char *path = sc_path_join(&job->arena, job->batch->folder, job->run->log);
    return sc_file_write(path, sc_text_string(&job->log), job->log.size, 0666, err);
}

static sc_status run_on_engine(void *context, size_t index, sc_error *err) {
    batch *self = context;
    sc_arena log_arena = {0};
    engine_job job = {self, self->runs.items[index], .log = {.arena = &log_arena}};
    sc_status status = sc_guard(train_and_log, &job, err);
    sc_arena_free(&job.arena);
    sc_arena_free(&log_arena);
    return status;
}

/* One experiment's runs, which go in order. */
typedef struct {
    const sc_experiment *experiment;
    size_t next;
    bool running;
    sc_process process;
    double started;
} lane;

static void stop_lane(void *context) {
    lane *self = context;
    if (self->running) sc_process_stop(&self->process, 0, 3);
    self->running = false;
}

static sc_status start_script(sc_arena *arena, const batch *self, lane *next, sc_error *err) {
    int nowhere = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (nowhere < 0) return sc_fail_errno(err, "open the file", "/dev/null");
    char *words[] = {
        "bash", sc_path_join(arena, self->folder, next->experiment->runs.items[next->next].script), NULL};
    sc_status status =
        sc_process_start(&(sc_process_spec){words, environ, nowhere, nowhere, nowhere}, &next->process, err);
    close(nowhere);
    next->running = status == SC_OK;
    next->started = sc_seconds();
    return status;
}

static sc_status mark_failed(const char *log, const char *reason, sc_error *err) {
    int file = open(log, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) return sc_fail_errno(err, "write the file", log);
    sc_status status =
        sc_file_write_at(file, log, reason, strlen(reason), (uint64_t)lseek(file, 0, SEEK_END), err);
    close(file);
    return status;
}

static sc_status tend(sc_arena *arena, batch *self, lane *busy, sc_error *err) {
    double limit = self->plan->options->timeout;
    bool ended = sc_process_wait(&busy->process, 0.05);
    if (!ended && (limit <= 0 || sc_seconds() - busy->started < limit)) return SC_OK;
    stop_lane(busy);
    const sc_experiment_run *run = &busy->experiment->runs.items[busy->next++];
    bool succeeded = ended && !busy->process.start_error && busy->process.wait_status == 0;
    announce(self, run, busy->started, succeeded);
    if (succeeded) return SC_OK;
    if (busy->next <= SC_SIDES) { /* with no gap there is nothing to attribute */
        size_t skipped = busy->next == SC_SIDES ? busy->experiment->runs.count - SC_SIDES : 0;
        self->finished += skipped;
        busy->next += skipped;
    }
    const char *log = sc_path_join(arena, self->folder, run->log);
    const char *reason =
        ended ? sc_format(arena, "it ended with: %s", sc_file_tail(arena, log, 1, LONGEST_QUOTE))
              : sc_format(arena, "it was stopped after %g s; raise `--timeout`", limit);
    if (busy->process.start_error) reason = "`bash` could not be started";
    return mark_failed(log, sc_format(arena, "\n" SC_FAILED_MARK "%s\n", reason), err);
}

static sc_status run_on_megatron(sc_arena *arena, batch *self, sc_error *err) {
    const sc_experiments *experiments = &self->plan->experiments;
    lane *lanes = SC_NEW(arena, lane, experiments->count), *end = lanes + experiments->count;
    for (lane *each = lanes; each < end; each++) {
        each->experiment = &experiments->items[each - lanes];
        sc_arena_defer(arena, stop_lane, each);
    }
    for (int64_t running = 0; self->finished < self->runs.count;) {
        /* The first run goes alone: Megatron-LM compiles its data helpers then. */
        int64_t most = self->finished ? SC_MAX(self->plan->options->jobs, 1) : 1;
        for (lane *each = lanes; each < end; each++) {
            if (each->running) {
                SC_TRY(tend(arena, self, each, err));
                running -= !each->running;
            }
            if (each->running || running >= most || each->next == each->experiment->runs.count) continue;
            SC_TRY(start_script(arena, self, each, err));
            running++;
        }
    }
    return SC_OK;
}

sc_status sc_experiments_run(sc_arena *arena, const sc_experiment_plan *plan, const char *folder,
                             const sc_sink *progress, sc_error *err) {
    batch self = {plan, folder, progress};
    SC_TRY(sc_folder_make(sc_path_join(arena, folder, "logs"), err));
    SC_EACH (const sc_experiment, experiment, &plan->experiments) {
        sc_tree_remove(sc_format(arena, "%s/attribution/%s_state", folder, experiment->name));
        sc_experiment_remove(arena, folder, experiment->name, "logs/", "log");
        SC_EACH (const sc_experiment_run, run, &experiment->runs) SC_PUSH(arena, &self.runs, run);
    }
    sc_emitf(progress, "%zu runs on %s%s\n", self.runs.count,
             plan->megatron ? "Megatron-LM " : "the built-in engine",
             plan->megatron ? plan->megatron->version : "");
    if (plan->megatron) return run_on_megatron(arena, &self, err);
    return sc_parallel_for(self.runs.count, (int)SC_MIN(plan->options->jobs, INT16_MAX), run_on_engine, &self,
                           err);
}
