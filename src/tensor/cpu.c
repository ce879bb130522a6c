#include "tensor/cpu.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/text.h"
#include "tensor/kernels.h"

enum { UNDECIDED = -1 };
static atomic_int active = UNDECIDED;

static bool cpu_has(sc_simd simd) {
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (simd == SC_SIMD_AVX2) return avx2;
    if (simd == SC_SIMD_AVX512)
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#elif defined(__aarch64__)
    if (simd == SC_SIMD_NEON) return true;
#endif
    return simd == SC_SIMD_SCALAR;
}

static sc_simd choose(void) {
    const char *wanted = getenv("SHARDCHECK_SIMD");
    sc_simd widest = SC_SIMD_SCALAR;
    for (sc_simd simd = SC_SIMD_SCALAR; simd < SC_SIMD_COUNT; simd++) {
        if (!cpu_has(simd)) continue;
        if (sc_equal(wanted, sc_simd_name(simd))) return simd;
        widest = simd;
    }
    return widest;
}

sc_simd sc_simd_active(void) {
    int simd = atomic_load_explicit(&active, memory_order_relaxed);
    if (simd == UNDECIDED) {
        simd = (int)choose();
        atomic_store_explicit(&active, simd, memory_order_relaxed);
    }
    return (sc_simd)simd;
}

bool sc_simd_use(sc_simd simd) {
    if (!cpu_has(simd)) return false;
    atomic_store_explicit(&active, (int)simd, memory_order_relaxed);
    return true;
}

const char *sc_simd_name(sc_simd simd) {
    static const char *const names[SC_SIMD_COUNT] = {"scalar", "neon", "avx2", "avx512"};
    return names[simd];
}

const sc_kernels *sc_active_kernels(void) {
    switch (sc_simd_active()) {
#if defined(__x86_64__)
    case SC_SIMD_AVX512: return &sc_avx512_kernels;
    case SC_SIMD_AVX2: return &sc_avx2_kernels;
#elif defined(__aarch64__)
    case SC_SIMD_NEON: return &sc_neon_kernels;
#endif
    default: return NULL;
    }
}
