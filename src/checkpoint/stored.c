/* Reads a tensor that may lie in many chunks, with any strides, or in fp8. */
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"

enum { COPIED_AT_ONCE = 1 << 18, MOST_SCALES = 1 << 24 };

typedef struct {
    const char *type, *label;
    int fraction_bits, bias;
    enum { AS_IEEE, NO_INFINITY, NO_MINUS_ZERO, NO_SIGN } kind;
} fp8_format;

static const fp8_format fp8_formats[] = {{"F8_E4M3", "fp8 e4m3", 3, 7, NO_INFINITY},
                                         {"F8_E5M2", "fp8 e5m2", 2, 15, AS_IEEE},
                                         {"F8_E4M3FNUZ", "fp8 e4m3fnuz", 3, 8, NO_MINUS_ZERO},
                                         {"F8_E5M2FNUZ", "fp8 e5m2fnuz", 2, 16, NO_MINUS_ZERO},
                                         {"F8_E8M0", "fp8 e8m0", 0, 127, NO_SIGN}};

static float fp8_value(const fp8_format *format, int byte) {
    if (format->kind == NO_SIGN) return byte == 255 ? NAN : ldexpf(1, byte - format->bias);
    int one = 1 << format->fraction_bits, exponent = (byte & 127) / one, fraction = byte % one;
    float sign = byte & 128 ? -1 : 1;
    if ((format->kind == NO_INFINITY && (byte & 127) == 127) ||
        (format->kind == NO_MINUS_ZERO && byte == 128))
        return NAN;
    if (format->kind == AS_IEEE && exponent == 127 / one) return fraction ? NAN : sign * INFINITY;
    return sign * ldexpf((float)(exponent ? one + fraction : fraction),
                         SC_MAX(exponent, 1) - format->bias - format->fraction_bits);
}

sc_stored sc_stored_new(sc_arena *arena, const char *name, const char *type, size_t size, sc_shape shape) {
    sc_stored tensor = {
        .name = name, .type = type, .label = type, .dtype = SC_U8, .size = size, .shape = shape};
    if (sc_dtype_parse(type, &tensor.dtype)) {
        const sc_dtype_info *info = &sc_dtypes[tensor.dtype];
        tensor =
            (sc_stored){name, info->name, info->label, true, tensor.dtype, info->size, shape, info->roundoff};
    }
    for (const fp8_format *format = fp8_formats; format < fp8_formats + SC_COUNT(fp8_formats); format++) {
        if (!sc_equal(type, format->type)) continue;
        float *values = SC_NEW(arena, float, 256);
        for (int byte = 0; byte < 256; byte++) values[byte] = fp8_value(format, byte);
        tensor = (sc_stored){name,          type,
                             format->label, true,
                             SC_F32,        1,
                             shape,         ldexp(0.5, -format->fraction_bits),
                             values[1],     .fp8 = values};
    }
    return tensor;
}

sc_chunk sc_whole_chunk(const void *data, const sc_shape *shape) {
    sc_chunk chunk = {data};
    int64_t stride = 1;
    for (int axis = shape->axes; axis-- > 0; stride *= shape->size[axis]) {
        chunk.size[axis] = shape->size[axis];
        chunk.stride[axis] = stride;
    }
    return chunk;
}

/* A power of two, with the last block cut short, if that gives so many; else equal blocks; else 0. */
static int64_t block_length(int64_t length, int64_t blocks) {
    int64_t block = 1;
    while (block * blocks < length) block *= 2;
    return (length + block - 1) / block == blocks ? block : length % blocks ? 0 : length / blocks;
}

bool sc_stored_scale(sc_arena *arena, sc_stored *tensor, const sc_stored *scales) {
    const sc_shape *own = &tensor->shape, *theirs = &scales->shape;
    int64_t count = sc_shape_count(theirs), all = sc_shape_count(own), rows = 1, columns = 1;
    if (!tensor->fp8 || !scales->known || !sc_is_float(scales->dtype) || !count || count > MOST_SCALES ||
        !all || own->axes < 2)
        return false;
    int64_t height = own->size[own->axes - 2], width = sc_shape_last(own), matrices = all / height / width;
    if (theirs->axes == own->axes) {
        rows = theirs->size[own->axes - 2];
        columns = sc_shape_last(theirs);
    } else if (count == matrices * height) {
        rows = height;
    }
    if ((count > 1 && count != matrices * rows * columns) || !block_length(height, rows) ||
        !block_length(width, columns))
        return false;
    SC_SCRATCH(scratch);
    const void *stored = sc_stored_read(scales, 0, count, sc_alloc(scratch, (size_t)count, sizeof(double)));
    float *values = SC_NEW(arena, float, matrices * rows * columns);
    for (int64_t i = 0; i < matrices * rows * columns; i++)
        values[i] = (float)sc_load(stored, scales->dtype, i % count);
    tensor->scales = (__typeof__(tensor->scales)){
        values, height, rows, columns, block_length(height, rows), block_length(width, columns)};
    tensor->smallest = 0;
    return true;
}

/* Where a chunk begins in row-major order, if it is one run of the tensor; else -1. */
static int64_t run_start(const sc_shape *shape, const sc_chunk *chunk, int64_t *length) {
    int64_t start = 0, stride = 1;
    *length = 1;
    for (int axis = shape->axes; axis-- > 0; stride *= shape->size[axis]) {
        if (chunk->size[axis] > 1 && (chunk->stride[axis] != stride || *length != stride)) return -1;
        start += chunk->at[axis] * stride;
        *length *= chunk->size[axis];
    }
    return start;
}

static void copy_rows(const sc_stored *tensor, const sc_chunk *chunk, int64_t first, int64_t end, char *out) {
    const sc_shape *shape = &tensor->shape;
    int last = shape->axes - 1;
    int64_t width = shape->size[last], size = (int64_t)tensor->size, step = chunk->stride[last];
    int64_t lowest = INT64_MAX, highest = 0;
    for (int64_t row = first / width; row * width < end; row++) {
        int64_t from = SC_MAX(first - row * width, chunk->at[last]),
                to = SC_MIN(end - row * width, chunk->at[last] + chunk->size[last]),
                at = (from - chunk->at[last]) * step, rest = row;
        for (int axis = last; axis-- > 0 && from < to; rest /= shape->size[axis]) {
            int64_t index = rest % shape->size[axis] - chunk->at[axis];
            if (index < 0 || index >= chunk->size[axis]) to = from;
            at += index * chunk->stride[axis];
        }
        if (from >= to) continue;
        int64_t run = step == 1 ? to - from : 1;
        for (int64_t i = 0; i < to - from; i += run)
            memcpy(out + (row * width + from + i - first) * size, chunk->data + (at + i * step) * size,
                   (size_t)(run * size));
        lowest = SC_MIN(lowest, at);
        highest = SC_MAX(highest, at + (to - from - 1) * step + 1);
    }
    if (lowest < highest) sc_file_release(chunk->data + lowest * size, (size_t)((highest - lowest) * size));
}

static const char *stored_bytes(const sc_stored *tensor, int64_t first, int64_t count, char *room) {
    int64_t size = (int64_t)tensor->size, end = first + count,
            line = tensor->shape.axes ? sc_shape_count(&tensor->shape) / tensor->shape.size[0] : 1;
    SC_EACH (const sc_chunk, chunk, &tensor->chunks) {
        int64_t length = 0, start = run_start(&tensor->shape, chunk, &length);
        if (start >= 0 && start <= first && end <= start + length)
            return chunk->data + (first - start) * size;
        if (chunk->at[0] * line < end && (chunk->at[0] + chunk->size[0]) * line > first)
            copy_rows(tensor, chunk, first, end, room);
    }
    return room;
}

static void apply_scales(const sc_stored *tensor, int64_t first, int64_t count, float *values) {
    int64_t width = sc_shape_last(&tensor->shape), height = tensor->scales.matrix_rows;
    for (int64_t done = 0; done < count;) {
        int64_t row = (first + done) / width, column = (first + done) % width,
                block = column / tensor->scales.width,
                line = row / height * tensor->scales.rows + row % height / tensor->scales.height,
                end = SC_MIN(count, done + SC_MIN((block + 1) * tensor->scales.width, width) - column);
        for (float scale = tensor->scales.values[line * tensor->scales.columns + block]; done < end; done++)
            values[done] *= scale;
    }
}

const void *sc_stored_read(const sc_stored *tensor, int64_t first, int64_t count, void *room) {
    const unsigned char *bytes = (const unsigned char *)stored_bytes(tensor, first, count, room);
    if (!tensor->fp8) return bytes;
    float *values = room;
    for (int64_t i = count; i-- > 0;)
        values[i] = tensor->fp8[bytes[i]]; /* backwards, as it may be in place */
    if (bytes != room) sc_file_release(bytes, (size_t)count);
    if (tensor->scales.values) apply_scales(tensor, first, count, values);
    return room;
}

static void remove_folder(void *path) { sc_tree_remove(path); }

sc_status sc_temporary_folder_make(sc_arena *arena, const char **out, sc_error *err) {
    const char *chosen = getenv("TMPDIR");
    char *path = sc_path_join(arena, chosen && *chosen ? chosen : "/tmp", "shardcheck-XXXXXX");
    if (!mkdtemp(path)) return sc_fail_errno(err, "make the temporary folder", path);
    sc_arena_defer(arena, remove_folder, path);
    *out = path;
    return SC_OK;
}

sc_status sc_stored_map(sc_arena *arena, const sc_stored *tensor, sc_tensor *out, sc_error *err) {
    int64_t count = sc_shape_count(&tensor->shape), length = 0;
    *out = (sc_tensor){(void *)tensor->chunks.items[0].data, tensor->dtype, tensor->shape};
    if (!tensor->fp8 && !run_start(&tensor->shape, tensor->chunks.items, &length) && length == count)
        return SC_OK;
    SC_SCRATCH(scratch);
    const char *folder = NULL;
    SC_TRY(sc_temporary_folder_make(scratch, &folder, err));
    const char *path = sc_path_join(scratch, folder, "joined");
    size_t size = sc_stored_size(tensor);
    void *room = sc_alloc(scratch, (size_t)SC_MIN(count, COPIED_AT_ONCE), size);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return sc_fail_errno(err, "create the file", path);
    sc_status status = SC_OK;
    for (int64_t first = 0; first < count && status == SC_OK; first += COPIED_AT_ONCE) {
        size_t some = (size_t)SC_MIN(count - first, COPIED_AT_ONCE);
        const void *values = sc_stored_read(tensor, first, (int64_t)some, room);
        status = sc_file_write_at(file, path, values, some * size, (uint64_t)first * size, err);
        if (values != room) sc_file_release(values, some * size);
    }
    close(file);
    SC_TRY(status);
    sc_bytes mapped;
    SC_TRY(sc_file_map(arena, path, &mapped, err));
    out->data = (void *)mapped.data;
    return SC_OK;
}
