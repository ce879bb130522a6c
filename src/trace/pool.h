/* Where the tensors of a trace go when it has more files than a process may map: into one temporary file.
 * Equal tensors, as on replicas, are kept once. Threads may share a pool. */
#ifndef SC_TRACE_POOL_H
#define SC_TRACE_POOL_H

#include "trace/trace.h"

typedef struct sc_pool sc_pool;

/* It lasts as long as the arena. */
sc_status sc_pool_open(sc_arena *arena, sc_pool **out, sc_error *err);
/* Points the tensors of a record that is being read into the pool, after which its own files are not needed.
 * Those that are new to the pool are verified. The others' bytes are never read. */
sc_status sc_pool_take(sc_pool *pool, const sc_trace *trace, sc_record *record, sc_error *err);

#endif
