/* Keeps one copy of what the lines of a trace repeat, over steps and ranks: names, settings and shapes. */
#ifndef SC_TRACE_KEEPER_H
#define SC_TRACE_KEEPER_H

#include "base/hash.h"
#include "base/json.h"
#include "tensor/tensor.h"

typedef struct {
    sc_arena *arena, *scratch; /* for the copies, and for the table of them */
    sc_table known;
} sc_keeper;

const char *sc_keep_text(sc_keeper *keeper, const char *text);
const sc_json *sc_keep_json(sc_keeper *keeper, const sc_json *value); /* NULL stays NULL */
/* Its address, type and shape, not its values. */
const sc_tensor *sc_keep_tensor(sc_keeper *keeper, const sc_tensor *tensor);

#endif
