/* Reads a replica watch's records, one reading of all ranks at a time. */
#ifndef SC_TRACE_REPLICA_READ_H
#define SC_TRACE_REPLICA_READ_H

#include "base/file.h"

typedef struct {
    const char *name;
    int rank, first_copy;
    uint64_t hash; /* at the current reading; 0 if it could not be read */
    bool trained;
} sc_watched_weight;

typedef struct {
    const char *path;
    sc_bytes unread;
    long line;
    SC_VEC(sc_watched_weight) weights; /* complete, and fixed in memory, from the first reading on */
} sc_watched_rank;

typedef struct {
    sc_arena *arena;
    int world;
    sc_watched_rank *ranks;
    int64_t readings, after; /* how many were read, and the steps that were over at the current one */
    const char *failure;     /* why a rank stopped hashing, or NULL */
} sc_replica_reader;

sc_status sc_replicas_open(sc_arena *arena, const char *folder, sc_replica_reader *out, sc_error *err);
/* `found` is false once any rank has no further whole reading: the job may still run, or have been killed. */
sc_status sc_replicas_next(sc_replica_reader *reader, bool *found, sc_error *err);

#endif
