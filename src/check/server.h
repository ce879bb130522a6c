/* `server`: an inference server's log-probabilities against those of transformers and a twin. */
#ifndef SC_CHECK_SERVER_H
#define SC_CHECK_SERVER_H

#include "check/check.h"

typedef struct {
    const char *address, *model, *python, *device, *output;
    const char *text, *served_as, *dtype; /* or NULL */
    int64_t tokens;
    double top_p, timeout;
    sc_sink progress;
    const volatile int *interrupt;
} sc_server_check;

/* Under sc_guard(). The caller frees the verdict, also after a failure. */
sc_status sc_check_server(sc_arena *arena, const sc_server_check *given, sc_verdict **out, sc_error *err);

#endif
