/* The numbers that tune alignment, recording and reruns. tests/unit/c/test_align_limits.c holds each one. */
#ifndef SC_ALIGN_LIMITS_H
#define SC_ALIGN_LIMITS_H
/* clang-format off */

/* Reruns */
#define SC_CLOSER_LOOK_ALLOWANCE 4 /* times `--trace auto`'s limit: this recording is known to be needed */
#define SC_USABLE_DISK 0.5         /* of the free space, so that the user's own job can still write */
#define SC_RIGHT_LAYOUT_ERROR 0.3  /* a wrong fused layout mixes unrelated rows: it is off by its whole size */
#define SC_RIGHT_LAYOUT_LEAD 2     /* and wrong layouts are all about equally wrong */
#define SC_COUNT_FACTOR 1.5        /* two batches' token counts differ by less; a wrong divisor is 2 or more */
#define SC_SAME_FACTOR 0.02        /* how well a factor is measured in 16 bits */

/* clang-format on */
#endif
