/* What a trace's steps have reached: every optimizer, as when a generator waits for five steps of its critic,
 * an epoch's end, and the replays of a CUDA graph. */
#ifndef SC_TRACE_WINDOW_H
#define SC_TRACE_WINDOW_H

#include "trace/trace.h"

typedef struct {
    int steps;                       /* in which any of its weights was updated */
    const char *class_name, *weight; /* NULL if each took every step */
} sc_rarest_optimizer;

sc_rarest_optimizer sc_trace_rarest_optimizer(const sc_trace *trace);
typedef struct {
    sc_graph_use most; /* in any step, on any rank */
    int replayed_steps;
    const char *owner; /* the framework, or NULL */
} sc_graphs;

sc_graphs sc_trace_graphs(const sc_trace *trace);
/* Whether more steps would reach a CUDA graph's replays: the second shows what the capture has frozen. */
bool sc_runs_are_warming_up(const sc_trace *ref, const sc_trace *test);
bool sc_trace_has_epochs(const sc_trace *trace);
bool sc_trace_reaches_epoch_end(const sc_trace *trace);

#endif
