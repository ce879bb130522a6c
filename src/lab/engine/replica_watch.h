/* The engine under `record --watch-replicas`. */
#ifndef SC_LAB_ENGINE_REPLICA_WATCH_H
#define SC_LAB_ENGINE_REPLICA_WATCH_H

#include "lab/engine/rank.h"
#include "trace/replica_log.h"

/* Hashes the weights, if a reading is due after the updates so far. */
sc_status sc_hash_replicas(sc_replica_log *log, const sc_rank *rank, sc_error *err);

#endif
