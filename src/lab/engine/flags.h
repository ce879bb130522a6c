/* The engine's flags, which are Megatron-LM's wherever it has one. */
#ifndef SC_LAB_ENGINE_FLAGS_H
#define SC_LAB_ENGINE_FLAGS_H

#include "lab/engine/engine.h"

/* Sets the fields that `words` name, and leaves the others. */
sc_status sc_engine_read_flags(sc_arena *arena, const char *const *words, size_t count,
                               sc_engine_config *config, sc_error *err);
/* The settings as Megatron-LM lists them between `arguments` and `end of arguments`. */
void sc_engine_list_settings(sc_text *out, const sc_engine_config *config);

#endif
