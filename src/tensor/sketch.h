/* A linear sketch: each value is added, with a random sign, to one of a few buckets. Sign and bucket follow
 * its place in the whole tensor, so the sketches of shards add up to the whole's. Norms and inner products,
 * and so errors and factors, are kept to within a few percent. */
#ifndef SC_TENSOR_SKETCH_H
#define SC_TENSOR_SKETCH_H

#include "tensor/dtype.h"
#include "tensor/keys.h"

typedef struct {
    double buckets[SC_BUCKETS];
    /* The wrapping sum of each value's fp32 bits times a hash of its place. It adds up too, and exactly:
     * equal digests mean equal values, but for one chance in 2^31. */
    uint64_t digest;
} sc_sketch;

static inline bool sc_can_sketch(sc_dtype dtype) {
    return dtype == SC_F32 || dtype == SC_BF16 || dtype == SC_F16;
}

/* Adds a patch to a sketch. Values of other types than those above are rounded to fp32 first. */
SC_API void sc_sketch_add(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype);
/* One value at a time: the reference for the fast kernels. */
void sc_sketch_add_scalar(sc_sketch *sketch, const sc_patch *patch, sc_dtype dtype);
/* The same elements, with the axis along which places are closest as its columns. */
sc_patch sc_patch_upright(const sc_patch *patch);

#endif
