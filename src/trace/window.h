/* Whether a trace's steps have reached every optimizer, as when a generator waits for five steps of its
 * critic. */
#ifndef SC_TRACE_WINDOW_H
#define SC_TRACE_WINDOW_H

#include "trace/trace.h"

typedef struct {
    int steps;                       /* in which any of its weights was updated */
    const char *class_name, *weight; /* NULL if each took every step */
} sc_rarest_optimizer;

sc_rarest_optimizer sc_trace_rarest_optimizer(const sc_trace *trace);

#endif
