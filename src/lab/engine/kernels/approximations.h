/* fp32 functions without branches or library calls: loops over them vectorise, and give the same bits on
 * every machine. The polynomials are Taylor series, taken to below fp32's rounding. */
#ifndef SC_LAB_ENGINE_KERNELS_APPROXIMATIONS_H
#define SC_LAB_ENGINE_KERNELS_APPROXIMATIONS_H

#include <math.h>

#include "base/hash.h"
#include "tensor/dtype.h"

#define SC_INLINE static inline __attribute__((always_inline, unused))

SC_INLINE uint32_t bits_of(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SC_INLINE float float_of(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SC_INLINE float nearest_bf16(float value) {
    uint32_t bits = bits_of(value);
    float rounded = float_of((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U);
    return value != value ? value : rounded;
}

/* Adding a power of two that is 2^13 times larger pushes out the bits that fp16 lacks. */
SC_INLINE float nearest_f16(float value) {
    float size = fabsf(value);
    uint32_t exponent = bits_of(value) & 0x7f800000U, least = bits_of(0x1p-14F);
    float lever = float_of(SC_MAX(exponent, least) + (13U << 23));
    float rounded = (size + lever) - lever;
    return copysignf(size >= 65520.0F ? INFINITY : rounded, value);
}

/* Zero below e^-80, which keeps later products clear of slow subnormal numbers. Saturates at e^88. */
SC_INLINE float exp_f32(float x) {
    const float to_integer = 0x1.8p23F;
    float bounded = x > 88.0F ? 88.0F : x;
    float shifted = bounded * (float)M_LOG2E + to_integer, twos = shifted - to_integer;
    float r = bounded - twos * 0x1.62ep-1F - twos * (float)(M_LN2 - 0x1.62ep-1);
    float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    float value = 1.0F + r * (1.0F + r * (0.5F + r * (1.0F / 6 + r * tail)));
    value *= float_of((bits_of(shifted) + 127) << 23);
    return x < -80.0F ? 0.0F : value;
}

/* For positive, normal x. */
SC_INLINE float log_f32(float x) {
    uint32_t moved = bits_of(x) + bits_of(1.0F) - bits_of((float)M_SQRT1_2);
    float twos = (float)((int32_t)(moved >> 23) - 127);
    float near_one = float_of((moved & 0x7fffff) + bits_of((float)M_SQRT1_2));
    float s = (near_one - 1) / (near_one + 1), q = s * s;
    return twos * (float)M_LN2 + 2 * s * (1 + q * (1.0F / 3 + q * (1.0F / 5 + q * (1.0F / 7))));
}

/* For |x| up to pi / 2. */
SC_INLINE float sin_f32(float x) {
    float q = x * x, tail = 1.0F / 5040 - q * (1.0F / 362880 - q * (1.0F / 39916800.0F));
    return x * (1 - q * (1.0F / 6 - q * (1.0F / 120 - q * tail)));
}

SC_INLINE uint64_t random_bits(uint64_t stream, uint64_t place) {
    return sc_mix(stream + place * 0x9e3779b97f4a7c15U);
}

/* Box and Muller's transform of two 24-bit numbers. */
SC_INLINE float standard_normal(uint64_t bits) {
    float uniform = (float)(int32_t)((uint32_t)(bits >> 40) + 1) * 0x1p-24F;
    float angle = ((float)(int32_t)((uint32_t)bits >> 8) - 8388607.5F) * (float)(M_PI * 0x1p-24);
    return sqrtf(-2 * log_f32(uniform)) * sin_f32(angle);
}

#endif
