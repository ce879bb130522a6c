/* Where a step lies in the course of its job, and which statistics of the batch its loss read. */
#ifndef SC_TRACE_COURSE_H
#define SC_TRACE_COURSE_H

#include "base/json.h"
#include "tensor/dtype.h"

typedef SC_VEC(int64_t) sc_order;

/* The members are those of the events `epoch`, `graph` and `load` in docs/traces.md. */
typedef struct {
    int64_t number; /* 0 if none was seen */
    int64_t samples;
    bool shuffles, ran_out;
    sc_order order, before;
} sc_epoch;

typedef enum { SC_NO_GRAPH, SC_GRAPH_HINTED, SC_GRAPH_DUE, SC_GRAPH_REPLAYED, SC_GRAPH_HIDDEN } sc_graph_use;

typedef struct {
    int module;
    sc_dtype dtype;
    SC_VEC(double) shares;
} sc_load_shares;

typedef struct {
    sc_epoch epoch;
    sc_graph_use graph;
    const char *graph_owner; /* the framework, or NULL */
    SC_VEC(sc_load_shares) loads;
} sc_course;

/* Takes in one of those events, and skips any other. Returns what is wrong with it, or NULL. */
const char *sc_course_add(sc_arena *arena, sc_course *course, const char *event, const sc_json *line,
                          size_t modules);

#endif
