#include "tensor/dtype.h"

#include <math.h>

#include "base/text.h"

const sc_dtype_info sc_dtypes[SC_DTYPE_COUNT] = {
    [SC_F64] = {"F64", "fp64", 8, 0x1p-53},  [SC_F32] = {"F32", "fp32", 4, 0x1p-24},
    [SC_BF16] = {"BF16", "bf16", 2, 0x1p-8}, [SC_F16] = {"F16", "fp16", 2, 0x1p-11},
    [SC_I64] = {"I64", "int64", 8, 0},       [SC_I32] = {"I32", "int32", 4, 0},
    [SC_I16] = {"I16", "int16", 2, 0},       [SC_I8] = {"I8", "int8", 1, 0},
    [SC_U8] = {"U8", "uint8", 1, 0},         [SC_BOOL] = {"BOOL", "bool", 1, 0}};

bool sc_dtype_parse(const char *name_or_label, sc_dtype *out) {
    for (int dtype = 0; dtype < SC_DTYPE_COUNT; dtype++) {
        if (!sc_equal(name_or_label, sc_dtypes[dtype].name) &&
            !sc_equal(name_or_label, sc_dtypes[dtype].label))
            continue;
        *out = (sc_dtype)dtype;
        return true;
    }
    return false;
}

sc_dtype sc_coarser(sc_dtype a, sc_dtype b) { return sc_dtypes[b].roundoff > sc_dtypes[a].roundoff ? b : a; }

float sc_f16_to_f32(uint16_t bits) {
    uint32_t shifted = (uint32_t)(bits & 0x7fff) << 13;
    float value = 0;
    memcpy(&value, &shifted, sizeof value);
    value *= 0x1p112F; /* moves the exponent's bias from 127 to 15 */
    if ((bits & 0x7c00) == 0x7c00) value = bits & 0x3ff ? NAN : INFINITY;
    if ((bits & 0x7c00) == 0)
        value = (float)(bits & 0x3ff) * 0x1p-24F; /* right even where subnormals are flushed */
    return bits & 0x8000 ? -value : value;
}

uint16_t sc_f32_to_f16(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (fabsf(value) >= 65520) return (uint16_t)(sign | 0x7c00);
    if (fabsf(value) < 0x1p-14F) return (uint16_t)(sign | (uint32_t)nearbyintf(fabsf(value) * 0x1p24F));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

double sc_load(const void *data, sc_dtype dtype, int64_t index) {
    const char *at = (const char *)data + index * (int64_t)sc_dtypes[dtype].size;
    union {
        double f64;
        float f32;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        uint16_t bits;
    } value;
    switch (dtype) {
    case SC_F64: memcpy(&value, at, 8); return value.f64;
    case SC_F32: memcpy(&value, at, 4); return value.f32;
    case SC_BF16: memcpy(&value, at, 2); return sc_bf16_to_f32(value.bits);
    case SC_F16: memcpy(&value, at, 2); return sc_f16_to_f32(value.bits);
    case SC_I64: memcpy(&value, at, 8); return (double)value.i64;
    case SC_I32: memcpy(&value, at, 4); return value.i32;
    case SC_I16: memcpy(&value, at, 2); return value.i16;
    case SC_I8: return *(const signed char *)at;
    default: return *(const unsigned char *)at;
    }
}

void sc_store(void *data, sc_dtype dtype, int64_t index, double value) {
    char *at = (char *)data + index * (int64_t)sc_dtypes[dtype].size;
    float single = (float)value;
    if (dtype == SC_F64) {
        memcpy(at, &value, sizeof value);
    } else if (dtype == SC_F32) {
        memcpy(at, &single, sizeof single);
    } else {
        uint16_t half = dtype == SC_BF16 ? sc_f32_to_bf16(single) : sc_f32_to_f16(single);
        memcpy(at, &half, sizeof half);
    }
}
