#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/text.h"

enum { MOST_THREADS = 256 };

int sc_core_count(void) {
    const char *wanted = getenv("SHARDCHECK_THREADS");
    int64_t count = 0;
    if (wanted && sc_parse_integer(wanted, &count) && count > 0) return (int)SC_MIN(count, MOST_THREADS);
    count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = CPU_COUNT(&allowed);
#endif
    return count < 1 ? 1 : (int)SC_MIN(count, MOST_THREADS);
}

typedef struct {
    sc_task task;
    void *context;
    size_t count;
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

static void *work(void *context) {
    task_queue *queue = context;
    sc_error error;
    bool was_inside = inside_task;
    inside_task = was_inside || queue->count > 1;
    error.status = sc_guard(take_tasks, queue, &error);
    if (error.status != SC_OK && !atomic_exchange(&queue->failed, true)) queue->error = error;
    inside_task = was_inside;
    return NULL;
}

sc_status sc_parallel_for(size_t count, int threads, sc_task task, void *context, sc_error *err) {
    task_queue queue = {.task = task, .context = context, .count = count};
    size_t wanted = 1, started = 0;
    if (!inside_task && count > 1) wanted = (size_t)(threads > 0 ? SC_MIN(threads, MOST_THREADS) : sc_core_count());
    pthread_t others[MOST_THREADS];
    while (started + 1 < SC_MIN(wanted, count) && pthread_create(&others[started], NULL, work, &queue) == 0) started++;
    work(&queue);
    for (size_t i = 0; i < started; i++) pthread_join(others[i], NULL);
    if (queue.failed && err) *err = queue.error;
    return queue.error.status;
}

double sc_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
