/* Where the tensors of a trace go when it has more files than a process may map: into one temporary file.
 * Equal tensors, as on replicas, are kept once. Threads may share a pool. */
#ifndef SC_TRACE_POOL_H
#define SC_TRACE_POOL_H

#include "trace/trace.h"

typedef struct sc_pool sc_pool;

/* It lasts as long as the arena. */
sc_status sc_pool_open(sc_arena *arena, sc_pool **out, sc_error *err);
/* Points a verified record's tensors into the pool, after which its own files are not needed. */
sc_status sc_pool_take(sc_pool *pool, sc_record *record, sc_error *err);

#endif
