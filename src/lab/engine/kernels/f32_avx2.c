#include "tensor/cpu.h"

#ifdef __x86_64__
typedef float real;
#define EXP exp_f32
#define SQRT sqrtf
#define TARGET SC_TARGET_AVX2
#define TABLE sc_kernels_f32_avx2
#include "lab/engine/kernels/body.h"
#endif
