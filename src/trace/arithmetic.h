/* How a run computes. */
#ifndef SC_TRACE_ARITHMETIC_H
#define SC_TRACE_ARITHMETIC_H

#include "base/json.h"
#include "tensor/dtype.h"

/* The coarsest format among the operands of its products, and what shares one scale. */
typedef enum { SC_NO_FP8, SC_E4M3, SC_E5M2 } sc_fp8_format;
typedef enum { SC_SCALES_UNKNOWN, SC_SCALES_BY_TENSOR, SC_SCALES_BY_ROW, SC_SCALES_BY_BLOCK } sc_fp8_scales;

typedef struct {
    sc_dtype type;
    bool tf32; /* only in fp32 */
    sc_fp8_format fp8;
    sc_fp8_scales scales;
} sc_arithmetic;

/* Of a `pass` event. False if it names an unknown type. */
bool sc_arithmetic_read(const sc_json *pass, sc_arithmetic *out);
/* The coarsest of both in each respect. */
sc_arithmetic sc_arithmetic_join(sc_arithmetic a, sc_arithmetic b);
bool sc_arithmetic_differs(sc_arithmetic a, sc_arithmetic b);
/* "bf16", "TF32", "bf16 and fp8 (e4m3, scaled by row)". */
const char *sc_arithmetic_label(sc_arena *arena, sc_arithmetic arithmetic);

#endif
