/* A Megatron-LM checkout: its version, the flags that version needs, and how its programs are launched. */
#ifndef SC_CHECK_MEGATRON_H
#define SC_CHECK_MEGATRON_H

#include "base/file.h"

typedef struct {
    const char *folder, *pretrain_gpt; /* absolute */
    const char *version;               /* of Megatron Core: "0.14" at commit d338252b */
    bool tested;                       /* else it is taken for the nearest version that was */
    bool cpu_initialization_works;
    int null_tokenizer_adds; /* entries beyond `--vocab-size` */
} sc_megatron;

/* Fails for a folder that is no checkout, or a version that we cannot give flags to. */
sc_status sc_megatron_open(sc_arena *arena, const char *folder, sc_megatron *out, sc_error *err);

/* Flags with which it needs neither Transformer Engine nor Apex. */
#define SC_MEGATRON_PLAIN_FLAGS                                                                              \
    "--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion "                 \
    "--no-persist-layer-norm --no-rope-fusion"

/* The start of a shell command that runs a Python program on `ranks` ranks of this machine: append the
 * program and its flags, quoted. It uses torchrun from $PYTHON (default python3) on a free port. Ranks share
 * GPUs if they find too few when they start. */
const char *sc_megatron_launcher(sc_arena *arena, int64_t ranks, const sc_strings *flags);

/* The value of the last `--name VALUE` or `--name=VALUE` among `flags`, or NULL. */
const char *sc_flag_text(const sc_strings *flags, const char *name);
double sc_flag_number(const sc_strings *flags, const char *name, double fallback);

/* Finds a known cause of failure in a run's output: its line, safe to print, and what to do. */
bool sc_megatron_diagnose(sc_arena *arena, sc_bytes output, const char **cause, const char **remedy);

#endif
