/* `check --tp N -- pretrain_gpt.py FLAGS...`: the reference's and the test's command, from one list of flags.
 */
#ifndef SC_CHECK_MEGATRON_LAYOUT_H
#define SC_CHECK_MEGATRON_LAYOUT_H

#include "check/megatron.h"

enum { SC_NOT_GIVEN = -1 };

/* A size that is not given comes from the program's own flags, or else is 1. */
typedef struct {
    int64_t tp, pp, dp;
    bool sp;
} sc_megatron_layout;

typedef struct {
    const char *ref, *test;
    const char *warning; /* or NULL */
} sc_megatron_commands;

/* `words` is a Python program that takes Megatron-LM's flags, and then those flags. */
sc_status sc_megatron_commands_of(sc_arena *arena, sc_megatron_layout layout, const sc_strings *words,
                                  sc_megatron_commands *out, sc_error *err);

/* Gives a failed launch's error the cause and remedy, if its output shows a known one. Returns its status. */
sc_status sc_megatron_explain(sc_arena *arena, sc_error *err);

#endif
