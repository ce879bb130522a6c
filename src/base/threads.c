#include "base/threads.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"

/* A kept thread looks SPINS times for more work, some tens of microseconds, before it sleeps. */
enum { MOST_THREADS = 256, SPINS = 200000 };

/* A container may see every core of its host, and have the time of only a few. */
static int core_quota(void) {
    static atomic_int known;
    if (known) return known;
    char text[64] = "";
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "r");
    size_t size = file ? fread(text, 1, sizeof text - 1, file) : 0;
    if (file) (void)fclose(file);
    double allowed = 0, period = 0;
    size_t used = sc_scan_double(text, size, &allowed);
    bool limited =
        used && used < size && sc_scan_double(text + used + 1, size - used - 1, &period) && period > 0;
    known = limited ? (int)fmin(ceil(allowed / period), MOST_THREADS) : MOST_THREADS;
    return known;
}

int sc_core_count(void) {
    const char *wanted = getenv("SHARDCHECK_THREADS");
    int64_t count = 0;
    if (wanted && sc_parse_integer(wanted, &count) && count > 0) return (int)SC_MIN(count, MOST_THREADS);
    count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = CPU_COUNT(&allowed);
#endif
    return (int)SC_MAX(1, SC_MIN(count, core_quota()));
}

typedef struct {
    sc_task task;
    void *context;
    size_t count, helpers;
    atomic_size_t next;
    atomic_bool failed;
    sc_error error;
} task_queue;

static _Thread_local bool inside_task;

static sc_status take_tasks(void *context, sc_error *err) {
    task_queue *queue = context;
    for (size_t index = queue->next++; index < queue->count && !queue->failed; index = queue->next++)
        SC_TRY(queue->task(queue->context, index, err));
    return SC_OK;
}

static void work(task_queue *queue) {
    sc_error error;
    bool was_inside = inside_task;
    inside_task = was_inside || queue->count > 1;
    error.status = sc_guard(take_tasks, queue, &error);
    if (error.status != SC_OK && !atomic_exchange(&queue->failed, true)) queue->error = error;
    inside_task = was_inside;
}

/* The threads that help one caller. No other caller uses them, and none outlives sc_keeping_threads(). */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t called, finished;
    task_queue *queue;
    atomic_size_t seats, busy; /* how many more may join the queue, and how many are on it */
    atomic_bool dismissed;
    size_t count;
    pthread_t threads[MOST_THREADS];
} crew;

static _Thread_local crew *own_crew;

static void *serve(void *context) {
    crew *self = context;
    for (;;) {
        for (int spin = 0; spin < SPINS && !self->seats && !self->dismissed; spin++) continue;
        pthread_mutex_lock(&self->lock);
        while (!self->seats && !self->dismissed) pthread_cond_wait(&self->called, &self->lock);
        task_queue *queue = self->seats ? self->queue : NULL;
        self->seats -= queue != NULL;
        self->busy += queue != NULL;
        pthread_mutex_unlock(&self->lock);
        if (!queue) return NULL;
        work(queue);
        pthread_mutex_lock(&self->lock);
        self->busy--;
        pthread_cond_signal(&self->finished);
        pthread_mutex_unlock(&self->lock);
    }
}

void sc_keeping_threads(void (*run)(void *context), void *context) {
    crew self = {.lock = PTHREAD_MUTEX_INITIALIZER,
                 .called = PTHREAD_COND_INITIALIZER,
                 .finished = PTHREAD_COND_INITIALIZER};
    crew *outer = own_crew;
    own_crew = &self;
    run(context);
    own_crew = outer;
    pthread_mutex_lock(&self.lock);
    self.dismissed = true;
    pthread_cond_broadcast(&self.called);
    pthread_mutex_unlock(&self.lock);
    for (size_t i = 0; i < self.count; i++) pthread_join(self.threads[i], NULL);
    pthread_cond_destroy(&self.finished);
    pthread_cond_destroy(&self.called);
    pthread_mutex_destroy(&self.lock);
}

static void share_work(void *context) {
    task_queue *queue = context;
    crew *self = own_crew;
    pthread_mutex_lock(&self->lock);
    self->queue = queue;
    self->seats = queue->helpers;
    pthread_cond_broadcast(&self->called);
    pthread_mutex_unlock(&self->lock);
    while (self->count < queue->helpers &&
           pthread_create(&self->threads[self->count], NULL, serve, self) == 0)
        self->count++;
    work(queue);
    for (int spin = 0; spin < SPINS && self->busy; spin++) continue;
    pthread_mutex_lock(&self->lock);
    self->seats = 0;
    while (self->busy) pthread_cond_wait(&self->finished, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

sc_status sc_parallel_for(size_t count, int threads, sc_task task, void *context, sc_error *err) {
    task_queue queue = {.task = task, .context = context, .count = count};
    if (!inside_task && count > 1) {
        size_t wanted = (size_t)(threads > 0 ? SC_MIN(threads, MOST_THREADS) : sc_core_count());
        queue.helpers = SC_MIN(wanted, count) - 1;
    }
    if (!queue.helpers)
        work(&queue);
    else if (own_crew)
        share_work(&queue);
    else
        sc_keeping_threads(share_work, &queue);
    if (queue.failed && err) *err = queue.error;
    return queue.error.status;
}

typedef struct {
    size_t count, each;
    void (*run)(void *context, size_t first, size_t count);
    void *context;
} parts;

static sc_status run_part(void *context, size_t index, sc_error *err) {
    const parts *all = context;
    (void)err;
    all->run(all->context, index * all->each, SC_MIN(all->each, all->count - index * all->each));
    return SC_OK;
}

void sc_parallel_parts(size_t count, size_t each, void (*run)(void *context, size_t first, size_t count),
                       void *context) {
    enum { ENOUGH_FOR_MEMORY = 8 };
    if (count <= each)
        run(context, 0, count);
    else
        (void)sc_parallel_for((count + each - 1) / each, SC_MIN(sc_core_count(), ENOUGH_FOR_MEMORY), run_part,
                              &(parts){count, each, run, context}, NULL);
}

double sc_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
