/* A job: its ranks, their threads, and the loop that each of them runs. */
#include <math.h>
#include <pthread.h>
#include <sys/mman.h>

#include "base/threads.h"
#include "lab/engine/seams.h"
#include "lab/engine/step.h"
#include "lab/engine/watch.h"

enum { HUGE_PAGE = 2 << 20, RANK_STACK = 8 << 20 };

typedef struct {
    sc_arena arena;
    const sc_engine_config *config;
    const sc_sink *log;
    sc_engine_result *result;
    sc_plan plan;
    const sc_seams *seams;
    void *memory;
    size_t memory_size;
    pthread_mutex_t gate; /* held while the threads are started */
    bool abandoned;
} job;

typedef struct {
    job *job;
    sc_rank rank;
    pthread_t thread;
    int64_t evaluated[SC_SET_COUNT];
    sc_log_interval interval;
} worker;

static bool reports(const worker *self) { return self->rank.world.index == 0; }

/* The series have their room already: a rank's thread may not allocate. */
static void append(sc_engine_series *series, double value) { series->items[series->count++] = value; }

static void evaluate(worker *self, sc_data_set set, const char *where) {
    const sc_engine_config *config = self->rank.config;
    if (!config->eval_iterations || !config->corpus->usable[set]) return;
    double loss = 0;
    for (int64_t i = 0; i < config->eval_iterations; i++)
        loss += sc_run_batch(&self->rank, set, self->evaluated[set]++);
    loss /= (double)config->eval_iterations;
    if (!reports(self)) return;
    append(&self->job->result->validation, loss);
    sc_log_validation(self->job->log, &self->rank, where, loss);
}

static void train_step(worker *self) {
    sc_rank *rank = &self->rank;
    if (rank->iteration + 1 == rank->config->fault_step) rank->seams = self->job->seams;
    double start = sc_seconds(), loss = sc_run_batch(rank, SC_TRAIN_SET, rank->iteration++);
    double norm = sc_optimizer_step(rank), seconds = sc_seconds() - start;
    if (!reports(self)) return;
    append(&self->job->result->losses, loss);
    append(&self->job->result->grad_norms, norm);
    append(&self->job->result->step_seconds, seconds);
    sc_log_interval *interval = &self->interval;
    interval->steps++;
    interval->skipped += rank->skipped;
    interval->not_finite += !isfinite(loss);
    interval->loss_sum += rank->skipped ? 0 : loss;
    interval->seconds += seconds;
    interval->grad_norm = norm;
    if (rank->iteration % rank->config->log_interval) return;
    sc_log_iteration(self->job->log, rank, interval);
    *interval = (sc_log_interval){0};
}

/* The ranks stop together: when any one's recording has failed, or when all have recorded enough. */
static bool goes_on(const sc_rank *rank) {
    if (rank->config->exit_interval && rank->iteration == rank->config->exit_interval) return false;
    if (!rank->watch) return true;
    double votes[] = {sc_watch_error(rank) != NULL, !sc_watch_satisfied(rank)};
    sc_all_reduce_largest(&rank->world, sc_doubles(votes, SC_COUNT(votes)));
    return votes[0] == 0 && votes[1] > 0;
}

static void train(void *context) {
    worker *self = context;
    sc_rank *rank = &self->rank;
    sc_init_weights(rank);
    sc_watch_begin(rank);
    sc_optimizer_start(rank);
    while (goes_on(rank)) {
        if (rank->iteration && rank->iteration % rank->config->eval_interval == 0)
            evaluate(self, SC_VALIDATION_SET, "");
        if (rank->iteration == rank->config->iterations) {
            evaluate(self, SC_VALIDATION_SET, " on validation set");
            evaluate(self, SC_TEST_SET, " on test set");
            break;
        }
        train_step(self);
    }
    sc_watch_end(rank);
}

static void *run_worker(void *context) {
    worker *self = context;
    pthread_mutex_lock(&self->job->gate);
    bool abandoned = self->job->abandoned;
    pthread_mutex_unlock(&self->job->gate);
    if (!abandoned) sc_keeping_threads(train, self);
    return NULL;
}

static sc_status run_workers(job *self, worker *workers, int count, sc_error *err) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, RANK_STACK); /* macOS gives a thread only 512 KB */
    pthread_mutex_init(&self->gate, NULL);
    pthread_mutex_lock(&self->gate);
    int started = 1;
    while (started < count &&
           pthread_create(&workers[started].thread, &attributes, run_worker, &workers[started]) == 0)
        started++;
    self->abandoned = started < count;
    pthread_mutex_unlock(&self->gate);
    run_worker(&workers[0]);
    for (int i = 1; i < started; i++) pthread_join(workers[i].thread, NULL);
    pthread_mutex_destroy(&self->gate);
    pthread_attr_destroy(&attributes);
    if (self->abandoned)
        return sc_fail_with(err, SC_ERR_MEMORY, "use fewer ranks, or raise `ulimit -u`",
                            "cannot start a thread for each of the %d ranks", count);
    for (int i = 0; i < count; i++) {
        const sc_error *failure = sc_watch_error(&workers[i].rank);
        if (failure && err) *err = *failure;
        if (failure) return failure->status;
    }
    return SC_OK;
}

/* Tensor-parallel ranks are neighbours, as in Megatron-LM. */
static worker *create_workers(job *self) {
    const sc_engine_config *config = self->config;
    int tp = (int)config->tp, dp = (int)config->dp, count = tp * dp;
    int cores = config->threads ? (int)config->threads : sc_core_count();
    bool spin = count <= cores;
    sc_route route = config->order == SC_ORDER_TREE ? SC_ROUTE_TREE : SC_ROUTE_RING;
    self->seams = sc_fault_seams(&self->arena, config);
    const sc_seams *seams = config->fault_step > 1 ? &sc_sound_seams : self->seams;
    sc_group *world = sc_group_create(&self->arena, count, spin);
    worker *workers = SC_NEW(&self->arena, worker, count);
    for (int index = 0; index < count; index++) {
        int shard = index % tp, replica = index / tp;
        sc_group *shards =
            shard ? workers[index - shard].rank.tp.group : sc_group_create(&self->arena, tp, spin);
        sc_group *replicas = replica ? workers[shard].rank.dp.group : sc_group_create(&self->arena, dp, spin);
        workers[index].job = self;
        workers[index].rank = (sc_rank){.config = config,
                                        .seams = seams,
                                        .world = {world, index, count, SC_ROUTE_TREE},
                                        .tp = {shards, shard, tp, config->exact ? SC_ROUTE_TREE : route},
                                        .dp = {replicas, replica, dp, config->exact ? SC_ROUTE_CHAIN : route},
                                        .threads = SC_MAX(1, cores / count)};
        sc_rank_declare(&self->arena, &workers[index].rank);
    }
    return workers;
}

/* One mapping for all ranks. In a short run, faulting it in by small pages costs as much as the training. */
static sc_status give_memory(job *self, worker *workers, int count, sc_error *err) {
    size_t each = (size_t)sc_rank_place(&workers[0].rank, NULL), size = each * (size_t)count + HUGE_PAGE;
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return sc_fail_with(err, SC_ERR_MEMORY, "lower `--hidden-size`, `--num-layers` or `--seq-length`",
                            "cannot get the %s of memory that the model needs",
                            sc_format_bytes(&self->arena, (double)size));
    self->memory = memory;
    self->memory_size = size;
#ifdef MADV_HUGEPAGE
    (void)madvise(memory, size, MADV_HUGEPAGE);
#endif
    memory += -(uintptr_t)memory % HUGE_PAGE;
    for (int i = 0; i < count; i++) (void)sc_rank_place(&workers[i].rank, memory + each * (size_t)i);
    return SC_OK;
}

static sc_status run_job(void *context, sc_error *err) {
    job *self = context;
    int count = (int)(self->config->tp * self->config->dp);
    if (self->config->plan) SC_TRY(sc_plan_read(&self->arena, self->config->plan, &self->plan, err));
    if (self->plan.in_fp32 && !self->config->fp64) {
        sc_engine_config *lifted = SC_COPY(&self->arena, self->config, 1);
        lifted->bf16 = lifted->fp16 = false;
        lifted->dtype = lifted->grad_dtype = SC_F32;
        self->config = lifted;
    }
    worker *workers = create_workers(self);
    SC_TRY(give_memory(self, workers, count, err));
    for (int i = 0; i < count && self->config->plan; i++)
        sc_watch_attach(&self->arena, &workers[i].rank, &self->plan);
    sc_log_opening(&self->arena, self->log, &workers[0].rank);
    return run_workers(self, workers, count, err);
}

static sc_engine_series reserve(sc_arena *arena, int64_t count) {
    return (sc_engine_series){SC_NEW(arena, double, count), 0, (size_t)count};
}

sc_status sc_engine_run(sc_arena *arena, const sc_engine_config *config, const sc_sink *log,
                        sc_engine_result *out, sc_error *err) {
    *out = (sc_engine_result){.losses = reserve(arena, config->iterations),
                              .grad_norms = reserve(arena, config->iterations),
                              .validation = reserve(arena, config->iterations / config->eval_interval + 2),
                              .step_seconds = reserve(arena, config->iterations)};
    job self = {.config = config, .log = log, .result = out};
    sc_status status = sc_guard(run_job, &self, err);
    sc_arena_free(&self.arena);
    if (self.memory) (void)munmap(self.memory, self.memory_size);
    return status;
}
