#include "trace/safetensors_read.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/json.h"

static const char *const REMEDY = "write or copy the file again; it must be in the safetensors format";

#define REFUSE(path, ...) sc_fail_at(err, SC_ERR_FORMAT, (path), REMEDY, __VA_ARGS__)

/* False unless every size is whole and their product, zeros left out, stays far from overflow. */
static bool read_shape(const sc_json *sizes, sc_shape *out) {
    if (!sizes || sizes->type != SC_JSON_ARRAY || sizes->count > SC_MAX_AXES) return false;
    int64_t room = INT64_MAX / 16;
    SC_JSON_EACH (item, sizes) {
        int64_t size = sc_json_integer(item, -1);
        if (size < 0 || size > room) return false;
        room /= SC_MAX(size, 1);
        out->size[out->axes++] = size;
    }
    return true;
}

static sc_status read_entry(const sc_json *entry, sc_bytes data, const char *path, sc_named_tensor *out,
                            sc_error *err) {
    *out = (sc_named_tensor){.name = entry->key, .type = sc_json_string(sc_json_get(entry, "dtype"), NULL)};
    const sc_json *offsets = sc_json_get(entry, "data_offsets");
    if (!out->type || !offsets || offsets->type != SC_JSON_ARRAY || offsets->count != 2)
        return REFUSE(path, "`%s` lacks its `dtype` or `data_offsets`", out->name);
    if (!read_shape(sc_json_get(entry, "shape"), &out->tensor.shape))
        return REFUSE(path, "the shape of `%s` is wrong, too large, or has more than %d axes", out->name,
                      SC_MAX_AXES);
    int64_t begin = sc_json_integer(offsets->first, -1), end = sc_json_integer(offsets->first->next, -1);
    if (begin < 0 || end < begin) return REFUSE(path, "the offsets of `%s` are wrong", out->name);
    if ((uint64_t)end > data.size)
        return REFUSE(path, "the file is cut: it ends before `%s` does", out->name);
    out->tensor.data = (void *)(data.data + begin);
    out->bytes = (size_t)(end - begin);
    out->known = sc_dtype_parse(out->type, &out->tensor.dtype);
    if (out->known && sc_tensor_bytes(&out->tensor) != out->bytes)
        return REFUSE(path, "`%s` has %zu bytes, but its shape needs %zu", out->name, out->bytes,
                      sc_tensor_bytes(&out->tensor));
    return SC_OK;
}

static int by_place(const void *first, const void *second) {
    const sc_named_tensor *a = first, *b = second;
    if (a->tensor.data != b->tensor.data) return (char *)a->tensor.data < (char *)b->tensor.data ? -1 : 1;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

/* The format allows no gap and no overlap, which also bounds the work by the file's size. */
static sc_status check_tiling(sc_arena *arena, sc_named_tensors *tensors, sc_bytes data, const char *path,
                              sc_error *err) {
    if (tensors->count) qsort(tensors->items, tensors->count, sizeof *tensors->items, by_place);
    const char *end = data.data;
    sc_table names = {0};
    SC_EACH (sc_named_tensor, item, tensors) {
        if (item->tensor.data != end)
            return REFUSE(path, "`%s` overlaps another tensor, or follows a gap", item->name);
        if (!sc_table_add(arena, &names, sc_hash_string(item->name)))
            return REFUSE(path, "`%s` is listed twice", item->name);
        end += item->bytes;
    }
    return end == data.data + data.size ? SC_OK : REFUSE(path, "bytes follow the last tensor");
}

sc_status sc_safetensors_parse(sc_arena *arena, sc_bytes file, const char *path, sc_named_tensors *out,
                               sc_error *err) {
    uint64_t header_size = 0;
    const size_t prefix = sizeof header_size;
    if (file.size <= prefix || file.data[prefix] != '{')
        return REFUSE(path, "this is not a safetensors file");
    memcpy(&header_size, file.data, prefix);
    if (header_size > SC_MAX_SAFETENSORS_HEADER)
        return REFUSE(path, "the header is past the limit of %d bytes", SC_MAX_SAFETENSORS_HEADER);
    if (header_size > file.size - prefix) return REFUSE(path, "the file is cut: it ends inside its header");
    sc_json *header = NULL;
    sc_error cause = {0};
    if (sc_json_parse(arena, file.data + prefix, header_size, &header, NULL, &cause) != SC_OK)
        return REFUSE(path, "the header cannot be read: %s", cause.message);
    const sc_bytes data = {file.data + prefix + header_size, file.size - prefix - header_size};
    *out = (sc_named_tensors){0};
    SC_JSON_EACH (entry, header) {
        if (sc_equal(entry->key, "__metadata__")) continue;
        sc_named_tensor tensor;
        SC_TRY(read_entry(entry, data, path, &tensor, err));
        SC_PUSH(arena, out, tensor);
    }
    return check_tiling(arena, out, data, path, err);
}
