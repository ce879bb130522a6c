/* Spreading work over cores, and the clock. */
#ifndef SC_BASE_THREADS_H
#define SC_BASE_THREADS_H

#include "base/error.h"

/* The cores that this process may use; SHARDCHECK_THREADS overrides it. */
int sc_core_count(void);

typedef sc_status (*sc_task)(void *context, size_t index, sc_error *err);
/* Runs task(0) to task(count - 1) on up to `threads` threads (0: all cores), each under sc_guard().
 * Stops at the first failure. Called from inside a task, it stays on that thread. */
sc_status sc_parallel_for(size_t count, int threads, sc_task task, void *context, sc_error *err);
/* The same for parts of a long stretch of memory, with work that cannot fail or allocate. Each part but the
 * last has `each` of the `count` items. */
void sc_parallel_parts(size_t count, size_t each, void (*run)(void *context, size_t first, size_t count),
                       void *context);
/* Calls `run`. The threads that its sc_parallel_for() calls start wait for the next call, instead of ending
 * with each. `run` must not fork, nor allocate outside a guard of its own. */
void sc_keeping_threads(void (*run)(void *context), void *context);

double sc_seconds(void); /* monotonic */

#endif
