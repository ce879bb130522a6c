/* How a trace holds sketches in place of tensors. docs/scale.md explains them.
 *
 * An entry whose values were not kept still has its type and shape, and reads as zeros. */
#ifndef SC_TRACE_SKETCHES_H
#define SC_TRACE_SKETCHES_H

#include "tensor/sketch.h"
#include "trace/trace.h"

/* A stored sketch is a row of fp32: its buckets, then the digest in the room of two more. */
enum { SC_DIGEST_FLOATS = 2, SC_ACTIVATION_BUCKETS = 128, SC_BAND_BUCKETS = 16 };

/* Stores a sketch as one row, folded down to `buckets`. */
void sc_sketch_store(const sc_sketch *sketch, int buckets, float *row);
/* Adds a row of an entry's sketch, times `scale`. The digest is added as it is. */
void sc_sketch_add_stored(sc_sketch *sum, const sc_entry *entry, int row, double scale);

/* What the file holds for an entry: its tensor, its sketch, or an empty tensor. */
sc_tensor sc_entry_stored(const sc_entry *entry);
/* These two change an entry's tensor, so they are for a record that is not yet shared. The second says where
 * the bytes of sc_entry_stored() are. */
static inline void sc_entry_point_at(sc_entry *entry, const void *values) {
    ((sc_tensor *)entry->tensor)->data = (void *)values;
}
void sc_entry_store_at(sc_entry *entry, const char *bytes);
/* Points the entries whose values were not kept at `zeros`, which it maps or enlarges as needed. */
void sc_record_blank(sc_arena *arena, sc_record *record, sc_bytes *zeros);

/* About how large a full trace of the same run would be. */
double sc_trace_full_bytes(const sc_trace *trace);
/* The size up to which `--trace auto` keeps whole tensors. SHARDCHECK_FULL_MB overrides it. */
double sc_full_trace_limit(void);
/* How a reference's record fails where it would pass that size, and whether a rank in a folder has. */
#define SC_OVER_BUDGET "whole tensors would pass the budget of `--trace auto`"
bool sc_trace_went_over_budget(sc_arena *arena, const char *folder);

#endif
