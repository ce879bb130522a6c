/* How a test's activations relate to the reference's: as copies, as slices that follow a weight's own map,
 * or as terms of a sum over ranks. Take the sites in order: what one teaches is tried on the next. */
#ifndef SC_ALIGN_ACTIVATIONS_RELATE_H
#define SC_ALIGN_ACTIVATIONS_RELATE_H

#include "align/activations/rows.h"
#include "align/activations/sites.h"

typedef enum { SC_UNRELATED, SC_WRONG, SC_TERMS, SC_SLICES, SC_COPIES } sc_relation_type;

/* One tensor of the test, or one sum of them, laid over the reference. */
typedef struct {
    int rank;
    sc_rows rows;
    const int64_t *row_map; /* NULL if nothing says which rows they are */
    sc_map columns;
    sc_diff diff;
    double error, factor;  /* a gradient's error is what is left once its factor is taken out */
    double wrong_rows;     /* the fraction that is wrong by itself */
    bool right, reordered; /* the latter: right, but in another order than earlier tensors of its size */
} sc_overlay;

typedef struct {
    sc_relation_type type;
    sc_rows ref;
    SC_VEC(sc_overlay) overlays; /* the sums, if they come nearer than the tensors themselves */
    bool summed, offset;         /* offset: the sums are right but for one vector added to every row */
    bool copies_disagree, reordered;
    double error, factor, factor_spread, coverage; /* the last is 0 unless it is right */
} sc_relation;

typedef struct {
    sc_arena *arena;
    sc_arena *scratch; /* holds the rows and sums of a relation: free it between sites */
    const sc_reference *reference;
    const sc_layout *test;
    int step;
    const uint64_t *data_keys; /* equal for ranks that got the same batch */
    sc_table row_maps, column_maps, searches;
} sc_relater;

/* `tolerance` is the relative error up to which a tensor is right. */
sc_relation sc_relate(sc_relater *relater, const sc_site *site, double tolerance);
/* The part of an overlay's sums that comes from one vector, added to every row. */
sc_diff sc_overlay_offset(const sc_rows *ref, const sc_overlay *overlay);
/* What to multiply a recorded activation or gradient by. */
double sc_activation_scale(const sc_trace *trace, const sc_entry *entry);

#endif
