/* Reading any safetensors file, not only a trace's. */
#ifndef SC_TRACE_SAFETENSORS_READ_H
#define SC_TRACE_SAFETENSORS_READ_H

#include "base/file.h"
#include "tensor/tensor.h"

enum { SC_MAX_SAFETENSORS_HEADER = 100 * 1000 * 1000 }; /* bytes, as in the format's own reader */

typedef struct {
    const char *name;
    const char *type; /* as the file spells it */
    bool known;       /* else `tensor.dtype` means nothing, and only the bytes can be compared */
    sc_tensor tensor;
    size_t bytes;
} sc_named_tensor;
typedef SC_VEC(sc_named_tensor) sc_named_tensors;

/* The tensors, in the order of their data. They point into `file`. `path` is for errors. */
sc_status sc_safetensors_parse(sc_arena *arena, sc_bytes file, const char *path, sc_named_tensors *out,
                               sc_error *err);

#endif
