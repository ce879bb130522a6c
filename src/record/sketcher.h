/* Sketches tensors and writes them to a record. For tensors on a GPU it only queues the work; their lines
 * wait, in order, until sc_sketcher_flush(), which is the only call that waits for the device. */
#ifndef SC_RECORD_SKETCHER_H
#define SC_RECORD_SKETCHER_H

#include "align/weights/map.h"
#include "record/recorder.h"
#include "tensor/cuda.h"
#include "trace/writer.h"

typedef struct {
    sc_writer *writer;
    sc_cuda *cuda;
    int device;
    bool tried_cuda;
    sc_arena arena; /* of what waits */
    SC_VEC(struct sc_waiting) waiting;
    size_t result_bytes;
} sc_sketcher;

/* What to write for a tensor. */
typedef struct {
    const char *fields, *label;
    sc_map keys; /* the place of each element; with none, the tensor is kept as it is */
    int buckets;
} sc_sketch_order;

/* Whether this GPU's kernels can be used. The first call leaves a note if they cannot be had. */
sc_status sc_sketcher_reaches(sc_sketcher *sketcher, const sc_location *location, bool *reaches,
                              sc_error *err);
/* `location` is NULL for a tensor in main memory. One on a GPU that is kept as it is must be contiguous. */
sc_status sc_sketcher_write(sc_sketcher *sketcher, const sc_sketch_order *order, const sc_tensor *tensor,
                            const sc_location *location, sc_error *err);
sc_status sc_sketcher_flush(sc_sketcher *sketcher, sc_error *err);
void sc_sketcher_free(sc_sketcher *sketcher);

/* Where a block's elements lie in memory. A block that cuts across the rows of a strided tensor takes
 * several. */
typedef SC_VEC(sc_patch) sc_patches;
sc_patches sc_block_patches(sc_arena *arena, const sc_block *block, const sc_tensor *tensor,
                            const sc_location *location);
bool sc_location_is_contiguous(const sc_tensor *tensor, const sc_location *location);

#endif
