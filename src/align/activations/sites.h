/* A site is one activation of the reference, or its gradient: a module's input or output, over all its
 * passes. Modules are matched by the weights that they hold, never by their names alone. */
#ifndef SC_ALIGN_ACTIVATIONS_SITES_H
#define SC_ALIGN_ACTIVATIONS_SITES_H

#include "align/weights/layout.h"

/* The tensors that may stand for a site in the test: one module's, over ranks and passes. */
typedef struct {
    sc_entries entries;
    sc_ids turns; /* each entry's number among its rank's, in the order of calls */
} sc_counterpart;

typedef struct {
    const sc_record *record;
    const sc_module *module;
    bool backward, output;
    bool lookup;     /* its module takes no floating input, as an embedding */
    bool is_loss;    /* a scalar, or a value for each token that is made of the last weights' output */
    int whole;       /* the module's own first matrix or vector, or -1 */
    int last_inside; /* a container's last whole, or -1 */
    int enclosing;   /* the site of the nearest enclosing module's output, or -1 */
    sc_entries ref, twin;
    SC_VEC(sc_counterpart) test; /* a wrapper and the module inside it are both candidates */
} sc_site;
typedef SC_VEC(sc_site) sc_sites;

/* In the order in which the reference computed them, forward first. `twin` may be NULL. */
sc_sites sc_sites_of(sc_arena *arena, const sc_reference *reference, const sc_layout *twin,
                     const sc_layout *test, int step);
/* A module's name; a root has its class's. */
const char *sc_module_name(const sc_module *module);

/* For each module of a record, the keys under which it is matched. */
typedef SC_VEC(uint64_t) sc_keys;
typedef struct {
    sc_keys keys;
    bool lookup, fused;
    int whole, depth;
    int last_inside; /* a container's last whole, or -1 */
} sc_identity;
sc_identity *sc_identities(sc_arena *arena, const sc_layout *layout, int rank);
/* Whether another rank was the first to have this entry's values at `place`. `holders` remembers. */
bool sc_is_ranks_copy(sc_arena *arena, sc_table *holders, uint64_t place, const sc_entry *entry);

#endif
