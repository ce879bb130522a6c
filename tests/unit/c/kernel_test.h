/* Shared by the tests of src/base and src/tensor: cmocka, seeded numbers, and each instruction set in turn.
 */
#ifndef SC_TESTS_KERNEL_TEST_H
#define SC_TESTS_KERNEL_TEST_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/hash.h"
#include "tensor/cpu.h"

static inline uint64_t random_bits(void) {
    static uint64_t drawn;
    return sc_hash_pair(1, drawn++);
}

static inline int64_t random_below(int64_t limit) { return (int64_t)(random_bits() % (uint64_t)limit); }
static inline double random_signed(void) { return (double)(random_bits() >> 11) * 0x1p-52 - 1; }

/* Moves *simd, which starts at -1, to the next instruction set that this CPU has, and selects it. */
static inline bool next_simd(int *simd) {
    while (++*simd < SC_SIMD_COUNT)
        if (sc_simd_use((sc_simd)*simd)) return true;
    return false;
}

static inline void print_simds(void) {
    for (int simd = -1; next_simd(&simd);) print_message("testing %s\n", sc_simd_name((sc_simd)simd));
}

#endif
