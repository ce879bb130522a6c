/* Reads what python/shardcheck/checkpoints.py found. Its numbers come from the file, so none is trusted. */
#include "base/hash.h"
#include "checkpoint/checkpoint.h"
#include "trace/index.h"

typedef struct {
    sc_arena *arena;
    sc_checkpoint *checkpoint;
    sc_table files; /* mapped, by path */
} reader;

static bool read_axes(const sc_json *list, int axes, int64_t *out) {
    if (!list || list->count != (uint32_t)axes) return false;
    SC_JSON_EACH (number, list) {
        *out = sc_json_integer(number, -1);
        if (*out++ < 0) return false;
    }
    return true;
}

static sc_status add_chunk(reader *r, sc_stored *tensor, const sc_json *listed, double *held, sc_error *err) {
    const char *path = sc_json_string(sc_json_get(listed, "file"), "");
    sc_bytes *file = SC_TABLE_ITEM(r->arena, &r->files, sc_hash_string(path), sc_bytes);
    if (!file->data) SC_TRY(sc_file_map(r->arena, path, file, err));
    sc_chunk chunk = {0};
    int axes = tensor->shape.axes;
    int64_t offset = sc_json_integer(sc_json_get(listed, "offset"), -1);
    bool fits = offset >= 0 && read_axes(sc_json_get(listed, "at"), axes, chunk.at) &&
                read_axes(sc_json_get(listed, "shape"), axes, chunk.size) &&
                read_axes(sc_json_get(listed, "strides"), axes, chunk.stride);
    double count = 1, span = 1;
    for (int axis = 0; fits && axis < axes; axis++) {
        fits = chunk.size[axis] > 0 && chunk.size[axis] <= tensor->shape.size[axis] - chunk.at[axis];
        count *= (double)chunk.size[axis];
        span += (double)(chunk.size[axis] - 1) * (double)chunk.stride[axis];
    }
    if (!fits)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                          "a shard of `%s` lies outside its shape", tensor->name);
    if ((double)offset + span * (double)tensor->size > (double)file->size)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                          "the file is cut: it ends before `%s` does", tensor->name);
    chunk.data = file->data + offset;
    SC_PUSH(r->arena, &tensor->chunks, chunk);
    *held += count;
    return SC_OK;
}

static sc_status add_tensor(reader *r, const char *name, const sc_json *line, sc_error *err) {
    enum { LARGEST_ELEMENT = 1 << 10 };
    const char *path = r->checkpoint->path;
    sc_shape shape;
    int64_t size = sc_json_integer(sc_json_get(line, "size"), 0);
    if (!sc_index_shape(sc_json_get(line, "shape"), &shape) || size < 1 || size > LARGEST_ELEMENT)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                          "the shape of `%s` is wrong, too large, or has more than %d axes", name,
                          SC_MAX_AXES);
    const char *type = sc_strdup(r->arena, sc_json_string(sc_json_get(line, "type"), ""));
    sc_stored tensor = sc_stored_new(r->arena, name, type, (size_t)size, shape);
    double held = 0, count = (double)sc_shape_count(&shape);
    SC_JSON_EACH (chunk, sc_json_get(line, "chunks")) SC_TRY(add_chunk(r, &tensor, chunk, &held, err));
    if (held != count)
        return sc_fail_at(err, SC_ERR_FORMAT, path, SC_CHECKPOINT_DAMAGED,
                          "%s: those of `%s` hold %.0f of its %.0f values",
                          held < count ? "a shard is missing" : "shards overlap", name, held, count);
    SC_PUSH(r->arena, &r->checkpoint->tensors, tensor);
    return SC_OK;
}

static sc_status add_line(reader *r, const char *text, size_t size, sc_error *err) {
    SC_SCRATCH(scratch);
    sc_json *line = NULL;
    SC_TRY(sc_json_parse(scratch, text, size, &line, NULL, err));
    const char *name = sc_strdup(r->arena, sc_json_string(sc_json_get(line, "name"), ""));
    if (sc_json_get(line, "error"))
        return sc_fail_at(err, SC_ERR_FORMAT, name, sc_json_string(sc_json_get(line, "hint"), ""), "%s",
                          sc_json_string(sc_json_get(line, "error"), ""));
    if (sc_json_get(line, "chunks")) return add_tensor(r, name, line, err);
    if (!sc_json_get(line, "value")) {
        SC_PUSH(r->arena, &r->checkpoint->unread, name);
        return SC_OK;
    }
    SC_TRY(sc_json_parse(r->arena, text, size, &line, NULL, err));
    SC_PUSH(r->arena, &r->checkpoint->values, (sc_plain_value){name, sc_json_get(line, "value")});
    return SC_OK;
}

sc_status sc_checkpoint_add_listed(sc_arena *arena, sc_checkpoint *checkpoint, const char *listing,
                                   sc_error *err) {
    SC_SCRATCH(scratch);
    reader r = {arena, checkpoint};
    sc_bytes file;
    SC_TRY(sc_file_map(scratch, listing, &file, err));
    const char *at = file.data, *end = at + file.size;
    for (const char *newline = NULL; (newline = memchr(at, '\n', (size_t)(end - at))); at = newline + 1)
        SC_TRY(add_line(&r, at, (size_t)(newline - at), err));
    return SC_OK;
}
