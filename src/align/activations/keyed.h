/* A run's activations as rows that are keyed by the reference's token prefixes, or by its samples. */
#ifndef SC_ALIGN_ACTIVATIONS_KEYED_H
#define SC_ALIGN_ACTIVATIONS_KEYED_H

#include "trace/tokens.h"

/* One tensor of a module, over all passes. */
typedef struct {
    uint64_t key; /* equal in all runs of one program */
    const sc_record *record;
    const sc_module *module;
    const char *name;
    int call;      /* which of the module's calls in a pass, from 1 */
    bool output;   /* and not its input */
    bool returned; /* to the program */
    int64_t width;
    sc_dtype dtype;
    const sc_entry **by_pass;
} sc_series;

typedef SC_VEC(const sc_token *) sc_places;

typedef struct {
    const sc_trace *trace;
    sc_tokens tokens;
    bool by_sample;
    int *prefixes;              /* by place: the reference's that ends there, or -1 */
    sc_places *at;              /* by prefix */
    SC_VEC(sc_series *) series; /* in the order in which they were computed */
    sc_table by_key;
} sc_keyed;

sc_keyed *sc_keyed_run(sc_arena *arena, const sc_trace *trace, sc_tokens tokens, bool by_sample,
                       const sc_prefixes *tree);

const sc_series *sc_series_of(const sc_keyed *run, const sc_module *module, int call, bool output);
static inline const sc_series *sc_same_series(const sc_keyed *run, const sc_series *like) {
    return run && like ? sc_table_get(&run->by_key, like->key) : NULL;
}
/* Whether a tensor has a row for each token of its pass. */
bool sc_has_token_rows(const sc_keyed *run, const sc_entry *entry);

/* A series's values for one place. */
typedef struct {
    sc_tensor values; /* with no `data` if there are none */
    sc_tensor ids;    /* for scores of only some tokens */
    bool sure;        /* its shape leaves no doubt about which row it is */
} sc_row;
/* The scores, if `series` is NULL. */
sc_row sc_row_at(const sc_keyed *run, const sc_series *series, const sc_token *place);
/* At the first of a prefix's places that has one. `run` may be NULL. */
sc_row sc_first_row(const sc_keyed *run, const sc_series *series, int prefix);

/* For each series of the reference, the test's that is nearest by value, or has its name; or NULL. */
const sc_series **sc_pair_series(sc_arena *arena, const sc_keyed *ref, const sc_keyed *test,
                                 const sc_prefixes *tree);

#endif
