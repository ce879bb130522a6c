/* A contiguous tensor in memory that someone else owns. */
#ifndef SC_TENSOR_TENSOR_H
#define SC_TENSOR_TENSOR_H

#include "tensor/dtype.h"

enum { SC_MAX_AXES = 8 };

typedef struct {
    int32_t axes;
    int64_t size[SC_MAX_AXES];
} sc_shape;

typedef struct {
    void *data;
    sc_dtype dtype;
    sc_shape shape;
} sc_tensor;

static inline int64_t sc_shape_count(const sc_shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->axes; axis++) count *= shape->size[axis];
    return count;
}

static inline int64_t sc_shape_last(const sc_shape *shape) {
    return shape->axes > 0 && shape->axes <= SC_MAX_AXES ? shape->size[shape->axes - 1] : 1;
}

static inline bool sc_shape_equal(const sc_shape *a, const sc_shape *b) {
    return a->axes == b->axes && memcmp(a->size, b->size, (size_t)a->axes * sizeof *a->size) == 0;
}

static inline int64_t sc_tensor_count(const sc_tensor *tensor) { return sc_shape_count(&tensor->shape); }

static inline size_t sc_tensor_bytes(const sc_tensor *tensor) {
    return (size_t)sc_tensor_count(tensor) * sc_dtypes[tensor->dtype].size;
}

static inline double sc_tensor_at(const sc_tensor *tensor, int64_t index) {
    return sc_load(tensor->data, tensor->dtype, index);
}

#endif
