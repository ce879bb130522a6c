#include "verdict/kinds.h"

static const struct {
    const char *name, *advice;
} kinds[] = {
#define SC_KIND(constant, name, advice) {name, advice},
#include "verdict/kind_table.h"
#undef SC_KIND
};

const char *sc_kind_name(sc_kind kind) { return kinds[kind].name; }

const char *sc_kind_advice(sc_kind kind) { return kinds[kind].advice; }
