/* Where tokens come from: a text file, Megatron-LM's indexed format, or a made-up language. */
#ifndef SC_LAB_ENGINE_DATA_H
#define SC_LAB_ENGINE_DATA_H

#include "lab/engine/engine.h"

typedef enum { SC_TRAIN_SET, SC_VALIDATION_SET, SC_TEST_SET, SC_SET_COUNT } sc_data_set;

typedef struct sc_corpus {
    const char *description;
    sc_bytes tokens; /* empty for the made-up language */
    sc_dtype token_type;
    int64_t vocab, end_of_document;
    int64_t bounds[SC_SET_COUNT + 1]; /* of the sets, in tokens */
    bool usable[SC_SET_COUNT];        /* holds at least one sample */
} sc_corpus;

/* config->vocab is 0 if the data should decide it. */
sc_status sc_corpus_open(sc_arena *arena, const sc_engine_config *config, sc_corpus *out, sc_error *err);
/* Writes config->sequence + 1 tokens. A sample depends on the seed and its number, never on the layout. */
void sc_corpus_sample(const sc_engine_config *config, sc_data_set set, int64_t number, int64_t *tokens);

#endif
