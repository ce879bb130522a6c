/* The tokens that a language model's passes read, and the tree of their prefixes. A token's values depend on
 * its prefix alone, however the program pads, packs, batches or caches. */
#ifndef SC_TRACE_TOKENS_H
#define SC_TRACE_TOKENS_H

#include "base/hash.h"
#include "trace/trace.h"

typedef struct {
    int rank, id;
    int64_t lines, columns;
    /* Of the next token, for the columns from its `first` on. With `ids` they are log-probabilities of only
     * those tokens. NULL for a pass of samples. */
    const sc_entry *scores, *ids;
} sc_token_pass;

/* One place of a pass's input. */
typedef struct {
    int pass; /* in `passes` */
    int64_t line, column;
    int64_t id;       /* negative for padding */
    int64_t previous; /* the place of the token before it, in any pass; or -1 */
    int64_t given;    /* the position that the model was told, or -1 */
    int64_t visible;  /* how many places its mask leaves open, or -1 */
} sc_token;

typedef struct {
    SC_VEC(sc_token_pass) passes;
    SC_VEC(sc_token) places;
} sc_tokens;

/* Of all ranks. Empty for a program that trains, or whose `tokens` tensors do not fit together. */
sc_tokens sc_tokens_of(sc_arena *arena, const sc_trace *trace);
/* For other models: each sample of a pass's first input is a sequence of one token, named by its values. */
sc_tokens sc_samples_of(sc_arena *arena, const sc_trace *trace);

/* Prefixes are numbered; 0 is the empty one, and stands for none as a child or a sibling. */
typedef struct {
    int parent, child, sibling;
    int sequence, position; /* the first sequence that has it */
    int leaves;             /* how many sequences have it */
    int64_t id;             /* of its last token */
    int64_t place;          /* where that was first read */
} sc_prefix;

typedef struct {
    sc_prefix *items;
    size_t count, capacity;
    sc_table by_parent;
} sc_prefixes;

sc_prefixes sc_prefixes_of(sc_arena *arena, const sc_tokens *tokens);
/* The prefix that is one token longer, or -1. `prefix` may be -1. */
int sc_prefix_after(const sc_prefixes *tree, int prefix, int64_t id);

#endif
