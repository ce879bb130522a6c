/* What a program called, and from which of its lines: the `line` and `call` events of docs/traces.md. */
#ifndef SC_TRACE_CALLS_H
#define SC_TRACE_CALLS_H

#include "base/file.h"
#include "base/json.h"

typedef struct sc_line {
    const char *file, *function;
    const char *path; /* of the file, if the trace has not moved */
    uint64_t hash;    /* of the file, when it was recorded */
    int number, begins;
    bool library;
    const struct sc_line *caller; /* on the way to a collective */
    bool shared;                  /* it has several of those */
} sc_line;
typedef SC_VEC(sc_line *) sc_stack; /* innermost first */

/* A tensor that a module takes beside its first floating one. */
typedef struct {
    const char *name;
    int64_t least, most, count; /* the count is 0 unless it holds integers */
} sc_argument;

typedef struct {
    const char *what; /* "module", "loss", "backward", "clip", "step", "zero_grad", or a collective's kind */
    int step, module, pass;
    sc_stack stack;
    /* Of a module: */
    sc_stack made, body;
    SC_VEC(sc_argument) arguments;
    enum { SC_WITH_GRADIENT, SC_UNDER_NO_GRAD, SC_INSIDE_FUNCTION } mode;
    /* Of a collective: */
    bool collective, backward, again, detaches;
    const char *op;
    int64_t values, size;
    SC_VEC(int64_t) group; /* its first few ranks */
} sc_call_site;

typedef struct {
    sc_stack lines;
    SC_VEC(sc_call_site) calls;
    sc_strings packages; /* through which the first backward was called, innermost first */
} sc_calls;

/* Each returns what is wrong with the event, or NULL. `modules` and `passes` are how many the record has. */
const char *sc_calls_add_line(sc_arena *arena, sc_calls *all, const sc_json *event, const char *folder);
const char *sc_calls_add(sc_arena *arena, sc_calls *all, const sc_json *event, size_t modules, size_t passes);
/* The line at which a module's latest call returned takes the place of its `forward`'s last. */
void sc_calls_add_return(sc_arena *arena, sc_calls *all, const sc_json *event);

/* A trace holds no text of the program, which might have secrets. These read its files where they lie. The
 * first gives 0 if it cannot; the second is empty unless the file is still the recorded one. */
uint64_t sc_source_hash(const char *folder, const char *path);
sc_bytes sc_source_text(sc_arena *arena, const sc_line *line);

#endif
