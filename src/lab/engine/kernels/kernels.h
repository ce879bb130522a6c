/* The engine's arithmetic on runs of values. body.h is compiled once for each storage type and instruction
 * set. It fixes the order of every sum, so each fp32 table gives the bits of the plain one. */
#ifndef SC_LAB_ENGINE_KERNELS_KERNELS_H
#define SC_LAB_ENGINE_KERNELS_KERNELS_H

#include "tensor/dtype.h"

/* One row of a norm layer. `bias` may be NULL. `moments` holds the row's mean and inverse deviation. */
typedef struct {
    const void *input, *weight, *bias;
    void *moments;
    int64_t count;
    double epsilon;
    bool centred; /* LayerNorm, not RMSNorm */
} sc_norm_row;

typedef struct {
    void *weight, *first_moment, *second_moment;
    const void *grad;
    int64_t count;
    double grad_factor, lr, weight_decay, beta1, beta2, epsilon; /* SGD's momentum is beta1 */
    int64_t step;
} sc_update;

typedef struct {
    /* 16-bit types are stored as fp32 values that they can hold. Other types change nothing. */
    void (*round)(void *values, int64_t count, sc_dtype dtype);
    void (*add)(void *sum, const void *term, int64_t count);
    void (*keep_larger)(void *largest, const void *other, int64_t count);
    void (*affine)(void *values, int64_t count, double factor, double offset);
    void (*add_ramp)(void *values, int64_t count, double slope); /* the last value gets zero */

    double (*largest)(const void *values, int64_t count);
    double (*sum)(const void *values, int64_t count);
    double (*dot)(const void *left, const void *right, int64_t count);
    /* Replaces x with exp(x - shift), and returns the sum. */
    double (*exponentiate)(void *values, int64_t count, double shift);
    void (*softmax_backward)(void *grad, const void *probabilities, int64_t count);

    void (*gelu)(void *output, const void *input, int64_t count);
    void (*gelu_backward)(void *grad, const void *input, int64_t count);
    void (*norm)(const sc_norm_row *row, void *output);
    void (*norm_backward)(const sc_norm_row *row, const void *output_grad, void *input_grad,
                          void *weight_grad);

    /* Random values depend on the stream and the place in it alone, so any piece can be drawn by itself. */
    void (*draw_normal)(void *values, int64_t count, uint64_t stream, uint64_t first, double deviation);
    void (*dropout)(void *values, int64_t count, uint64_t stream, double rate);

    void (*adam)(const sc_update *update);
    void (*sgd)(const sc_update *update);
} sc_engine_kernels;

extern const sc_engine_kernels sc_kernels_f64, sc_kernels_f32, sc_kernels_f32_avx2, sc_kernels_f32_avx512;

/* The fastest table for values stored as SC_F64 or SC_F32. */
const sc_engine_kernels *sc_engine_kernels_for(sc_dtype storage);

#endif
