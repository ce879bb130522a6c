#include "trace/arithmetic.h"

static const char *const formats[] = {[SC_E4M3] = "e4m3", [SC_E5M2] = "e5m2"};
static const char *const scales[] = {
    [SC_SCALES_BY_TENSOR] = "tensor", [SC_SCALES_BY_ROW] = "row", [SC_SCALES_BY_BLOCK] = "block"};

/* The first name stands for an absent key. -1 for an unknown one. */
static int choice(const sc_json *pass, const char *key, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (sc_equal(names[i], sc_json_string(sc_json_get(pass, key), NULL))) return i;
    return -1;
}

bool sc_arithmetic_read(const sc_json *pass, sc_arithmetic *out) {
    int format = choice(pass, "fp8", formats, SC_COUNT(formats)),
        scale = choice(pass, "scales", scales, SC_COUNT(scales));
    if (format < 0 || scale < 0 ||
        !sc_dtype_parse(sc_json_string(sc_json_get(pass, "compute"), NULL), &out->type))
        return false;
    out->tf32 = out->type == SC_F32 && sc_json_true(sc_json_get(pass, "tf32"));
    out->fp8 = (sc_fp8_format)format;
    out->scales = (sc_fp8_scales)scale;
    return true;
}

sc_arithmetic sc_arithmetic_join(sc_arithmetic a, sc_arithmetic b) {
    sc_dtype type = sc_coarser(a.type, b.type);
    return (sc_arithmetic){type, type == SC_F32 && (a.tf32 || b.tf32), SC_MAX(a.fp8, b.fp8),
                           a.scales && b.scales ? SC_MIN(a.scales, b.scales) : SC_MAX(a.scales, b.scales)};
}

/* Where the scales are unknown, so was part of the recipe. */
bool sc_arithmetic_differs(sc_arithmetic a, sc_arithmetic b) {
    return a.type != b.type || a.tf32 != b.tf32 || !a.fp8 != !b.fp8 ||
           (a.scales && b.scales && (a.fp8 != b.fp8 || a.scales != b.scales));
}

const char *sc_arithmetic_label(sc_arena *arena, sc_arithmetic a) {
    const char *type = a.tf32 ? "TF32" : sc_dtypes[a.type].label;
    if (!a.fp8) return type;
    return sc_format(arena, "%s and fp8 (%s%s%s)", type, formats[a.fp8], a.scales ? ", scaled by " : "",
                     a.scales ? scales[a.scales] : "");
}
