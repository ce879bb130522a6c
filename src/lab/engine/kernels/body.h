/* The kernels of kernels.h, as plain loops that the compiler vectorises. The including file defines `real`,
 * EXP, SQRT, TARGET (the instruction set) and TABLE (the name of the result). */
#include "lab/engine/kernels/approximations.h"
#include "lab/engine/kernels/kernels.h"

/* Reductions keep LANES running values, which is what lets them vectorise without reordering. Every BLOCK
 * values the lanes move into a double, so that a long sum keeps its digits. */
enum { LANES = 16, BLOCK = 512 };

SC_INLINE double add_lanes(real *lanes) {
    for (int i = 0; i < 8; i++) lanes[i] += lanes[i + 8];
    for (int i = 0; i < 4; i++) lanes[i] += lanes[i + 4];
    return ((double)lanes[0] + lanes[2]) + ((double)lanes[1] + lanes[3]);
}

/* The sum of x, or with y that of x * y. */
SC_INLINE double sum_terms(const real *x, const real *y, bool products, int64_t count) {
    double total = 0;
    int64_t i = 0;
    while (i + LANES <= count) {
        real lanes[LANES] = {0};
        for (int64_t end = SC_MIN(i + BLOCK, count); i + LANES <= end; i += LANES) {
#pragma GCC unroll 1
            for (int lane = 0; lane < LANES; lane++)
                lanes[lane] += products ? x[i + lane] * y[i + lane] : x[i + lane];
        }
        total += add_lanes(lanes);
    }
    for (; i < count; i++) total += products ? x[i] * y[i] : x[i];
    return total;
}

TARGET static double sum(const void *values, int64_t count) {
    return sum_terms(values, values, false, count);
}

TARGET static double dot(const void *left, const void *right, int64_t count) {
    return sum_terms(left, right, true, count);
}

TARGET static double largest(const void *values, int64_t count) {
    const real *x = values;
    real lanes[LANES], result = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = result;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = SC_MAX(x[i + lane], lanes[lane]);
    }
    for (int lane = 0; lane < LANES; lane++) result = SC_MAX(lanes[lane], result);
    for (; i < count; i++) result = SC_MAX(x[i], result);
    return result;
}

TARGET static void round_to(void *values, int64_t count, sc_dtype dtype) {
    real *x = values;
    if (dtype == SC_BF16)
        for (int64_t i = 0; i < count; i++) x[i] = nearest_bf16((float)x[i]);
    if (dtype == SC_F16)
        for (int64_t i = 0; i < count; i++) x[i] = nearest_f16((float)x[i]);
}

TARGET static void add(void *restrict total, const void *restrict term, int64_t count) {
    real *x = total;
    const real *y = term;
    for (int64_t i = 0; i < count; i++) x[i] += y[i];
}

TARGET static void keep_larger(void *restrict best, const void *restrict other, int64_t count) {
    real *x = best;
    const real *y = other;
    for (int64_t i = 0; i < count; i++) x[i] = SC_MAX(y[i], x[i]);
}

TARGET static void affine(void *values, int64_t count, double factor, double offset) {
    real *x = values, times = (real)factor, plus = (real)offset;
    for (int64_t i = 0; i < count; i++) x[i] = x[i] * times + plus;
}

TARGET static void add_ramp(void *values, int64_t count, double slope) {
    real *x = values;
    for (int32_t i = 0; i < (int32_t)count; i++) x[i] += (real)slope * (real)(i + 1 - (int32_t)count);
}

TARGET static double exponentiate(void *values, int64_t count, double shift) {
    double total = 0;
    for (int64_t first = 0; first < count; first += BLOCK) {
        real *x = (real *)values + first;
        int64_t length = SC_MIN(BLOCK, count - first);
        for (int64_t i = 0; i < length; i++) x[i] = EXP(x[i] - (real)shift);
        total += sum(x, length);
    }
    return total;
}

TARGET static void softmax_backward(void *restrict grad, const void *restrict probabilities, int64_t count) {
    real *g = grad, expected = (real)dot(grad, probabilities, count);
    const real *p = probabilities;
    for (int64_t i = 0; i < count; i++) g[i] = p[i] * (g[i] - expected);
}

/* GELU in its tanh form is x times the sigmoid of this cubic. */
static const real gelu_linear = (real)(2 * M_2_SQRTPI * M_SQRT1_2);
static const real gelu_cubic = (real)(2 * M_2_SQRTPI * M_SQRT1_2 * 0.044715);

SC_INLINE real gelu_gate(real x) { return 1 / (1 + EXP(-x * (gelu_linear + gelu_cubic * x * x))); }

TARGET static void gelu(void *restrict output, const void *restrict input, int64_t count) {
    real *y = output;
    const real *x = input;
    for (int64_t i = 0; i < count; i++) y[i] = x[i] * gelu_gate(x[i]);
}

TARGET static void gelu_backward(void *restrict grad, const void *restrict input, int64_t count) {
    real *g = grad;
    const real *x = input;
    for (int64_t i = 0; i < count; i++) {
        real gate = gelu_gate(x[i]);
        g[i] *= gate + x[i] * gate * (1 - gate) * (gelu_linear + 3 * gelu_cubic * x[i] * x[i]);
    }
}

TARGET static void norm(const sc_norm_row *row, void *restrict output) {
    const real *x = row->input, *weight = row->weight;
    real *y = output, *moments = row->moments;
    int64_t count = row->count;
    real mean = row->centred ? (real)(sum(x, count) / (double)count) : 0;
    for (int64_t i = 0; i < count; i++) y[i] = x[i] - mean;
    real inverse = (real)(1 / sqrt(dot(y, y, count) / (double)count + row->epsilon));
    for (int64_t i = 0; i < count; i++) y[i] = y[i] * inverse * weight[i];
    if (row->bias) add(y, row->bias, count);
    moments[0] = mean;
    moments[1] = inverse;
}

TARGET static void norm_backward(const sc_norm_row *row, const void *restrict output_grad,
                                 void *restrict input_grad, void *restrict weight_grad) {
    const real *x = row->input, *weight = row->weight, *dy = output_grad, *moments = row->moments;
    real *dx = input_grad, *dw = weight_grad, mean = moments[0], inverse = moments[1];
    int64_t count = row->count;
    for (int64_t i = 0; i < count; i++) dw[i] = dy[i] * ((x[i] - mean) * inverse);
    real along_mean = row->centred ? (real)(dot(dy, weight, count) / (double)count) : 0;
    real along_input = (real)(dot(dw, weight, count) / (double)count) * inverse;
    for (int64_t i = 0; i < count; i++)
        dx[i] = (dy[i] * weight[i] - along_mean - (x[i] - mean) * along_input) * inverse;
}

/* Drawn in fp32 whatever the storage, so that every precision starts from the same model. */
TARGET static void draw_normal(void *values, int64_t count, uint64_t stream, uint64_t first,
                               double deviation) {
    real *x = values;
    for (int64_t i = 0; i < count; i++)
        x[i] = standard_normal(random_bits(stream, first + (uint64_t)i)) * (float)deviation + 0.0F;
}

TARGET static void dropout(void *values, int64_t count, uint64_t stream, double rate) {
    real *x = values, gain = (real)(1 / (1 - rate));
    uint32_t threshold = (uint32_t)(rate * 0x1p32);
    for (int64_t i = 0; i < count; i++)
        x[i] *= (uint32_t)random_bits(stream, (uint64_t)i) < threshold ? 0 : gain;
}

/* With decoupled weight decay, as in Megatron-LM. */
TARGET static void adam(const sc_update *update) {
    real *restrict w = update->weight, *restrict m = update->first_moment,
                   *restrict v = update->second_moment;
    const real *restrict grad = update->grad;
    real factor = (real)update->grad_factor, kept = (real)(1 - update->lr * update->weight_decay);
    real beta1 = (real)update->beta1, rest1 = (real)(1 - update->beta1);
    real beta2 = (real)update->beta2, rest2 = (real)(1 - update->beta2);
    real rate = (real)(update->lr / (1 - pow(update->beta1, (double)update->step)));
    real unbias = (real)(1 / sqrt(1 - pow(update->beta2, (double)update->step)));
    real epsilon = (real)update->epsilon;
    for (int64_t i = 0, count = update->count; i < count; i++) {
        real g = grad[i] * factor;
        m[i] = beta1 * m[i] + rest1 * g;
        v[i] = beta2 * v[i] + rest2 * g * g;
        w[i] = w[i] * kept - rate * m[i] / (SQRT(v[i]) * unbias + epsilon);
    }
}

TARGET static void sgd(const sc_update *update) {
    real *restrict w = update->weight, *restrict velocity = update->first_moment;
    const real *restrict grad = update->grad;
    real factor = (real)update->grad_factor, decay = (real)update->weight_decay;
    real momentum = (real)update->beta1, rate = (real)update->lr;
    for (int64_t i = 0, count = update->count; i < count; i++) {
        velocity[i] = momentum * velocity[i] + (grad[i] * factor + decay * w[i]);
        w[i] -= rate * velocity[i];
    }
}

const sc_engine_kernels TABLE = {
    .round = round_to,
    .add = add,
    .keep_larger = keep_larger,
    .affine = affine,
    .add_ramp = add_ramp,
    .largest = largest,
    .sum = sum,
    .dot = dot,
    .exponentiate = exponentiate,
    .softmax_backward = softmax_backward,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .norm = norm,
    .norm_backward = norm_backward,
    .draw_normal = draw_normal,
    .dropout = dropout,
    .adam = adam,
    .sgd = sgd,
};
