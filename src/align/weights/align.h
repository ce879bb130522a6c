/* Works out how a test run's pieces make up the reference's parameters. */
#ifndef SC_ALIGN_WEIGHTS_ALIGN_H
#define SC_ALIGN_WEIGHTS_ALIGN_H

#include "align/weights/layout.h"

/* Where values differ, shapes cannot tell how a fused weight was split. Each bit takes the less usual way. */
enum { SC_OTHER_QKV_SPLIT = 1, SC_OTHER_GATE_SPLIT = 2, SC_FUSION_CHOICES = 4 };

/* A further bit: pair by names and shapes even where values match. */
enum { SC_IGNORE_VALUES = 4 };

sc_layout sc_align(sc_arena *arena, const sc_reference *reference, const sc_trace *test, unsigned fusions);

/* A hash of a name without its numbers: `layers.3.up` and `layers.0.up` have the same role. */
uint64_t sc_name_role(const char *name);
/* Of a name's part up to the next dot: 0 for a number. Grouped experts are `weight0`, `weight1` and so on. */
size_t sc_unnumbered_length(const char *part);
static inline bool sc_names_an_expert(const char *name) { return strstr(name, "expert"); }

#endif
