#include "judge/limits.h"

#include <math.h>

sc_limits sc_limits_for(sc_dtype compute, bool tf32) {
    double unit = sc_dtypes[compute].roundoff;
    if (compute == SC_F32 && tf32) unit = sc_dtypes[SC_F16].roundoff; /* TF32 has fp16's mantissa */
    /* In a wide type the order of a long sum matters more than a twin shows. In a narrow one sums are kept
     * wider. */
    if (sc_is_wide(unit)) return (sc_limits){unit, 32, 32, 160 * unit, 160 * unit, 32 * unit, 32};
    return (sc_limits){unit, tf32 && compute == SC_F32 ? 8 : 4, 8, 1.15 * unit, 5 * unit, 4 * unit, 3};
}

double sc_few_values_allowance(int64_t count) {
    return count < 64 ? 1 + 6 / pow((double)SC_MAX(count, 1), 0.75) : 1;
}
