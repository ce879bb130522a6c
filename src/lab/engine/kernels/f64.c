typedef double real;
#define EXP exp
#define SQRT sqrt
#define TARGET
#define TABLE sc_kernels_f64
#include "lab/engine/kernels/body.h"
