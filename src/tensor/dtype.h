/* Element types, and conversions between them. Data need not be aligned. */
#ifndef SC_TENSOR_DTYPE_H
#define SC_TENSOR_DTYPE_H

#include <string.h>

#include "base/error.h"

typedef enum {
    SC_F64,
    SC_F32,
    SC_BF16,
    SC_F16,
    SC_I64,
    SC_I32,
    SC_I16,
    SC_I8,
    SC_U8,
    SC_BOOL,
    SC_DTYPE_COUNT
} sc_dtype;

typedef struct {
    const char *name;  /* as safetensors spells it: "BF16" */
    const char *label; /* as people do: "bf16" */
    size_t size;
    double roundoff; /* half the gap between 1 and the next value; 0 for integers */
} sc_dtype_info;

extern const sc_dtype_info sc_dtypes[SC_DTYPE_COUNT];

static inline bool sc_is_float(sc_dtype dtype) { return dtype <= SC_F16; }
bool sc_dtype_parse(const char *name_or_label, sc_dtype *out);
sc_dtype sc_coarser(sc_dtype a, sc_dtype b);
/* The most that the same values differ by, relatively, when they are held in these two types. */
static inline double sc_cast_error(sc_dtype a, sc_dtype b) {
    return a == b ? 0 : sc_dtypes[sc_coarser(a, b)].roundoff;
}
/* Whether a roundoff is that of fp32 or fp64, and not of a 16-bit type or TF32. */
static inline bool sc_is_wide(double roundoff) { return roundoff < 1e-6; }

static inline float sc_bf16_to_f32(uint16_t bits) {
    uint32_t wide = (uint32_t)bits << 16;
    float value = 0;
    memcpy(&value, &wide, sizeof value);
    return value;
}

/* Narrowing rounds to nearest, ties to even. */
static inline uint16_t sc_f32_to_bf16(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    if (value != value) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float sc_f16_to_f32(uint16_t bits);
uint16_t sc_f32_to_f16(float value);

double sc_load(const void *data, sc_dtype dtype, int64_t index);
void sc_store(void *data, sc_dtype dtype, int64_t index, double value); /* floating types only */

#endif
