/* A replica watch's record: one file of hashes for each rank, which may be read while the job runs.
 * docs/traces.md describes it. The calls are exported for the capture code, and are no public API.
 *
 *   open
 *   whenever a reading is due    weight, for the same weights in the same order each time; then end_reading
 */
#ifndef SC_TRACE_REPLICA_LOG_H
#define SC_TRACE_REPLICA_LOG_H

#include "base/arena.h"
#include "tensor/tensor.h"

enum { SC_REPLICA_FORMAT = 1 };

typedef struct sc_replica_log sc_replica_log;

SC_API sc_status sc_replica_log_open(const char *plan_path, int rank, int world, sc_replica_log **out,
                                     sc_error *err);
/* Whether the weights are to be read once this many optimizer steps are over. */
SC_API bool sc_replica_log_due(const sc_replica_log *log, int64_t steps);
/* `first_copy` is the lowest of the ranks that are declared to hold this same part under this name, or -1.
 * `values` is NULL where they cannot be read this time. */
SC_API sc_status sc_replica_log_weight(sc_replica_log *log, const char *name, int first_copy,
                                       const sc_tensor *values, sc_error *err);
SC_API sc_status sc_replica_log_end_reading(sc_replica_log *log, int64_t steps, sc_error *err);
SC_API void sc_replica_log_free(sc_replica_log *log);

char *sc_replica_log_path(sc_arena *arena, const char *folder, int rank);
/* Where the ranks record once torchrun has started them again `number` times; `folder` itself for 0. */
const char *sc_restart_folder(sc_arena *arena, const char *folder, int number);
int sc_restart_count(sc_arena *arena, const char *folder);
/* Whether any rank has left such a record in the folder. */
bool sc_holds_replica_logs(sc_arena *arena, const char *folder);

#endif
