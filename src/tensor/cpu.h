/* Which instruction set the kernels use. */
#ifndef SC_TENSOR_CPU_H
#define SC_TENSOR_CPU_H

#include "base/error.h"

typedef enum { SC_SIMD_SCALAR, SC_SIMD_NEON, SC_SIMD_AVX2, SC_SIMD_AVX512, SC_SIMD_COUNT } sc_simd;

#if defined(__x86_64__)
#define SC_TARGET_AVX2 __attribute__((target("avx2,fma,f16c")))
#define SC_TARGET_AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#endif

/* The widest that this CPU has. SHARDCHECK_SIMD=scalar, neon, avx2 or avx512 picks another that it has. */
sc_simd sc_simd_active(void);
/* For tests and benchmarks. False, and no change, if this CPU lacks it. */
bool sc_simd_use(sc_simd simd);
const char *sc_simd_name(sc_simd simd);

#endif
