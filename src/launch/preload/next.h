/* For standing in for a function of the C library. */
#ifndef SC_LAUNCH_PRELOAD_NEXT_H
#define SC_LAUNCH_PRELOAD_NEXT_H

#include <dlfcn.h>

#include "launch/preload/writes.h"

#ifdef SC_FIRST_GLIBC /* a container with an older C library must be able to load this */
__asm__(".symver dlsym, dlsym@" SC_FIRST_GLIBC); /* NOLINT(portability-no-assembler) */
#endif

#define EXPORTED __attribute__((visibility("default")))
#define NEXT(name)                                                                                           \
    __extension__({                                                                                          \
        static __typeof__(&name) next;                                                                       \
        next ? next : (next = (__typeof__(&name))dlsym(RTLD_NEXT, #name));                                   \
    })

#endif
