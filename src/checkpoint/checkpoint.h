/* A checkpoint as named tensors whose values stay in their files. */
#ifndef SC_CHECKPOINT_CHECKPOINT_H
#define SC_CHECKPOINT_CHECKPOINT_H

#include "base/file.h"
#include "base/json.h"
#include "tensor/tensor.h"

#define SC_CHECKPOINT_DAMAGED "save, copy or download the checkpoint again"

/* A box of a tensor, in a mapped file. Strides count elements. */
typedef struct {
    const char *data;
    int64_t at[SC_MAX_AXES], size[SC_MAX_AXES], stride[SC_MAX_AXES];
} sc_chunk;

typedef struct {
    const char *name;
    const char *type, *label; /* "BF16" and "bf16" */
    bool known;               /* else only its bytes can be compared */
    sc_dtype dtype;           /* in which it is read: fp32 for fp8 */
    size_t size;              /* of a stored element */
    sc_shape shape;
    double roundoff, smallest; /* the latter is the gap between an unscaled fp8 type's values at zero */
    SC_VEC(sc_chunk) chunks;
    const float *fp8; /* the value of each byte, or NULL */
    struct {
        const float *values;                               /* NULL if it has none */
        int64_t matrix_rows, rows, columns, height, width; /* the last two are a block's */
    } scales;                                              /* one for each block of a matrix */
} sc_stored;

typedef struct {
    const char *name;
    const sc_json *value;
} sc_plain_value;

typedef struct {
    const char *path;
    sc_strings pickled; /* files and folders that are still to be listed by Python */
    SC_VEC(sc_stored) tensors;
    SC_VEC(sc_plain_value) values; /* numbers and text, such as a step or a learning rate */
    sc_strings unread;             /* entries that are neither */
    sc_strings left_out;           /* a folder's other files of tensors */
    sc_strings promised;           /* the names in its index */
} sc_checkpoint;

/* Finds the files of a checkpoint, and reads those in the safetensors format. */
sc_status sc_checkpoint_open(sc_arena *arena, const char *path, sc_checkpoint *out, sc_error *err);
/* Adds the tensors and values in a listing of python/shardcheck/checkpoints.py. */
sc_status sc_checkpoint_add_listed(sc_arena *arena, sc_checkpoint *checkpoint, const char *listing,
                                   sc_error *err);
/* Once all are there: refuses what is missing or doubled, and gives fp8 tensors their scales. */
sc_status sc_checkpoint_finish(sc_arena *arena, sc_checkpoint *checkpoint, sc_error *err);
bool sc_looks_like_checkpoint(sc_arena *arena, const char *folder);

/* With no chunks yet. `size` counts only for an unknown type. */
sc_stored sc_stored_new(sc_arena *arena, const char *name, const char *type, size_t size, sc_shape shape);
sc_chunk sc_whole_chunk(const void *data, const sc_shape *shape);
/* False unless `scales` has one value for each block of an fp8 tensor. */
bool sc_stored_scale(sc_arena *arena, sc_stored *tensor, const sc_stored *scales);
static inline size_t sc_stored_size(const sc_stored *tensor) {
    return tensor->fp8 ? sizeof(float) : tensor->size;
}
/* A run of values in row-major order: in the file if they lie so there, and else copied to `room`. */
const void *sc_stored_read(const sc_stored *tensor, int64_t first, int64_t count, void *room);
/* All values in one mapping, through a temporary file if need be. */
sc_status sc_stored_map(sc_arena *arena, const sc_stored *tensor, sc_tensor *out, sc_error *err);
/* In TMPDIR, until the arena is freed. */
sc_status sc_temporary_folder_make(sc_arena *arena, const char **out, sc_error *err);

#endif
