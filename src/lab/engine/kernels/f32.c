/* The reference for the other fp32 tables. On ARM the compiler makes NEON code of it. */
#include "tensor/cpu.h"

typedef float real;
#define EXP exp_f32
#define SQRT sqrtf
#define TARGET
#define TABLE sc_kernels_f32
#include "lab/engine/kernels/body.h"

const sc_engine_kernels *sc_engine_kernels_for(sc_dtype storage) {
    if (storage == SC_F64) return &sc_kernels_f64;
#ifdef __x86_64__
    if (sc_simd_active() == SC_SIMD_AVX512) return &sc_kernels_f32_avx512;
    if (sc_simd_active() == SC_SIMD_AVX2) return &sc_kernels_f32_avx2;
#endif
    return &sc_kernels_f32;
}
