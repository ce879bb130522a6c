/* The kinds of finding. kind_table.h lists them. */
#ifndef SC_VERDICT_KINDS_H
#define SC_VERDICT_KINDS_H

typedef enum {
#define SC_KIND(constant, name, advice) SC_KIND_##constant,
#include "verdict/kind_table.h"
#undef SC_KIND
} sc_kind;

const char *sc_kind_name(sc_kind kind);
const char *sc_kind_advice(sc_kind kind);

#endif
