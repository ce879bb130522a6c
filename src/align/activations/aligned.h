/* The tensors of one phase and step, with the test's pieces put together as the reference has them.
 * The calls are exported for python/shardcheck/arrays.py, and are no public API. */
#ifndef SC_ALIGN_ACTIVATIONS_ALIGNED_H
#define SC_ALIGN_ACTIVATIONS_ALIGNED_H

#include "base/error.h"

typedef struct sc_aligned sc_aligned;

/* `phase` is init, forward, backward, grad or update. Forward and backward are of modules' outputs. */
SC_API sc_status sc_aligned_open(const char *ref, const char *test, const char *phase, int step,
                                 sc_aligned **out, sc_error *err);
/* JSON: [{"name", "shape"}, ...], in the model's order. It lasts until the handle is freed. */
SC_API const char *sc_aligned_listing(const sc_aligned *aligned);
/* Fills two buffers of that item's shape. What no rank holds is NaN; of copies, the lowest rank's is given.
 */
SC_API sc_status sc_aligned_read(sc_aligned *aligned, size_t item, double *ref, double *test, sc_error *err);
SC_API void sc_aligned_free(sc_aligned *aligned);

#endif
