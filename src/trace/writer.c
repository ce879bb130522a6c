#include "trace/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/hash.h"

/* A safetensors header comes first but is known last. Data starts after a gap, and moves only where
 * that is cheap or the header outgrew the gap. */
enum { HEADER_GAP = 1 << 20, CHEAP_TO_MOVE = 32 << 20, CHUNK = 1 << 20 };

typedef struct {
    const char *key;
    int file;
    uint64_t offset;
} stored;

typedef struct {
    uint64_t bytes, data_start, header_hash;
} finished_file;

struct sc_writer {
    sc_arena *arena;
    const char *folder, *index_path, *data_path;
    int rank, step, index, data;
    uint64_t index_bytes, index_hash, data_bytes;
    sc_text line, header;
    sc_table stored;
    SC_VEC(finished_file) files;
    char *chunk;
};

static void close_files(void *context) {
    const sc_writer *writer = context;
    if (writer->index >= 0) close(writer->index);
    if (writer->data >= 0) close(writer->data);
}

static void put_hash(sc_text *line, const char *key, uint64_t hash) {
    sc_text_printf(line, ", \"%s\": \"%016" PRIx64 "\"", key, hash);
}

static sc_status start_file(sc_writer *writer, sc_error *err) {
    writer->data_path = sc_trace_step_path(writer->arena, writer->folder, writer->rank, ++writer->step);
    writer->data = open(writer->data_path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    writer->data_bytes = 0;
    writer->header.size = 0;
    sc_json_open(&writer->header, NULL, '{');
    return writer->data < 0 ? sc_fail_errno(err, "create the file", writer->data_path) : SC_OK;
}

sc_status sc_writer_open(sc_arena *arena, const char *folder, int rank, sc_writer **out, sc_error *err) {
    SC_TRY(sc_folder_make(folder, err));
    sc_writer *writer = *out = SC_NEW(arena, sc_writer, 1);
    *writer = (sc_writer){.arena = arena,
                          .folder = folder,
                          .index_path = sc_trace_index_path(arena, folder, rank),
                          .rank = rank,
                          .index = -1,
                          .data = -1,
                          .line = {.arena = arena},
                          .header = {.arena = arena},
                          .chunk = sc_alloc(arena, CHUNK, 1)};
    sc_arena_defer(arena, close_files, writer);
    writer->index = open(writer->index_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (writer->index < 0 && errno == EEXIST)
        return sc_fail(
            err, SC_ERR_USAGE,
            (&(sc_diag){
                .file = writer->index_path,
                .hint =
                    "let the command start one training job, and give each of its processes its own rank"}),
            "a second process is recording as rank %d", rank);
    if (writer->index < 0) return sc_fail_errno(err, "create the file", writer->index_path);
    return start_file(writer, err);
}

int sc_writer_step(const sc_writer *writer) { return writer->step; }

sc_text *sc_writer_begin(sc_writer *writer, const char *event, const sc_json *fields) {
    sc_text *line = &writer->line;
    line->size = 0;
    sc_json_open(line, NULL, '{');
    sc_json_put_string(line, "event", event);
    sc_json_put_integer(line, "step", writer->step);
    SC_JSON_EACH (field, fields)
        if (!sc_equal(field->key, "event") && !sc_equal(field->key, "step"))
            sc_json_put_value(line, field->key, field);
    return line;
}

sc_status sc_writer_end(sc_writer *writer, sc_error *err) {
    sc_text *line = &writer->line;
    sc_text_add(line, "}\n");
    SC_TRY(sc_file_write_at(writer->index, writer->index_path, line->data, line->size, writer->index_bytes,
                            err));
    writer->index_bytes += line->size;
    writer->index_hash = sc_hash_pair(writer->index_hash, sc_hash_bytes(line->data, line->size));
    return SC_OK;
}

void sc_writer_put_type_and_shape(sc_text *out, const sc_tensor *tensor) {
    sc_json_put_string(out, "dtype", sc_dtypes[tensor->dtype].name);
    sc_json_open(out, "shape", '[');
    for (int axis = 0; axis < tensor->shape.axes; axis++)
        sc_json_put_integer(out, NULL, tensor->shape.size[axis]);
    sc_json_close(out, ']');
}

sc_status sc_writer_put_tensor(sc_writer *writer, const char *label, const sc_tensor *tensor, sc_error *err) {
    uint64_t hash = sc_trace_hash(tensor, false);
    stored *place = sc_table_get(&writer->stored, hash);
    if (!place) {
        size_t bytes = sc_tensor_bytes(tensor);
        SC_TRY(sc_file_write_at(writer->data, writer->data_path, tensor->data, bytes,
                                HEADER_GAP + writer->data_bytes, err));
        place = SC_NEW(writer->arena, stored, 1);
        *place = (stored){sc_format(writer->arena, "%zu:%s", writer->stored.count, label), writer->step,
                          writer->data_bytes};
        sc_table_put(writer->arena, &writer->stored, hash, place);
        writer->data_bytes += bytes;
        sc_json_open(&writer->header, place->key, '{');
        sc_writer_put_type_and_shape(&writer->header, tensor);
        sc_text_printf(&writer->header, ", \"data_offsets\": [%" PRIu64 ", %" PRIu64 "]}", place->offset,
                       writer->data_bytes);
    }
    sc_writer_put_type_and_shape(&writer->line, tensor);
    put_hash(&writer->line, "hash", hash);
    sc_json_put_integer(&writer->line, "file", place->file);
    sc_json_put_string(&writer->line, "key", place->key);
    sc_json_put_integer(&writer->line, "offset", (int64_t)place->offset);
    return SC_OK;
}

static sc_status move_data(sc_writer *writer, uint64_t to, sc_error *err) {
    for (uint64_t done = 0; to != HEADER_GAP && done < writer->data_bytes; done += CHUNK) {
        size_t size = SC_MIN(writer->data_bytes - done, CHUNK);
        uint64_t at = to < HEADER_GAP ? done : writer->data_bytes - done - size;
        if (pread(writer->data, writer->chunk, size, (off_t)(HEADER_GAP + at)) != (ssize_t)size)
            return sc_fail_errno(err, "read the file", writer->data_path);
        SC_TRY(sc_file_write_at(writer->data, writer->data_path, writer->chunk, size, to + at, err));
    }
    return SC_OK;
}

static sc_status finish_file(sc_writer *writer, sc_error *err) {
    sc_text *header = &writer->header;
    sc_json_close(header, '}');
    uint64_t start = (sizeof(uint64_t) + header->size + 63) / 64 * 64;
    if (writer->data_bytes > CHEAP_TO_MOVE) start = SC_MAX(start, HEADER_GAP);
    uint64_t length = start - sizeof length;
    sc_text_printf(header, "%*s", (int)(length - header->size), "");
    SC_TRY(move_data(writer, start, err));
    SC_TRY(sc_file_write_at(writer->data, writer->data_path, &length, sizeof length, 0, err));
    SC_TRY(sc_file_write_at(writer->data, writer->data_path, header->data, length, sizeof length, err));
    if (ftruncate(writer->data, (off_t)(start + writer->data_bytes)) != 0)
        return sc_fail_errno(err, "write the file", writer->data_path);
    int closed = close(writer->data); /* a network file system reports a full disk here */
    writer->data = -1;
    SC_PUSH(writer->arena, &writer->files,
            (finished_file){start + writer->data_bytes, start, sc_hash_bytes(header->data, length)});
    return closed == 0 ? SC_OK : sc_fail_errno(err, "write the file", writer->data_path);
}

sc_status sc_writer_next_step(sc_writer *writer, sc_error *err) {
    SC_TRY(finish_file(writer, err));
    return start_file(writer, err);
}

sc_status sc_writer_close(sc_writer *writer, const char *run, int world, sc_error *err) {
    SC_TRY(finish_file(writer, err));
    sc_text *line = sc_writer_begin(writer, "close", NULL);
    sc_json_put_string(line, "run", run);
    sc_json_put_integer(line, "world", world);
    sc_json_put_integer(line, "steps", writer->step - 1);
    sc_json_open(line, "files", '[');
    SC_EACH (finished_file, file, &writer->files) {
        sc_json_open(line, NULL, '{');
        sc_json_put_integer(line, "bytes", (int64_t)file->bytes);
        put_hash(line, "header", file->header_hash);
        sc_json_close(line, '}');
    }
    sc_json_close(line, ']');
    put_hash(line, "hash", writer->index_hash);
    SC_TRY(sc_writer_end(writer, err));
    int closed = close(writer->index);
    writer->index = -1;
    return closed == 0 ? SC_OK : sc_fail_errno(err, "write the file", writer->index_path);
}

sc_status sc_writer_map(const sc_writer *writer, sc_arena *arena, sc_step_files *out, sc_error *err) {
    *out = (sc_step_files){0};
    for (int step = 1; step <= writer->step; step++) {
        sc_bytes file;
        SC_TRY(sc_file_map(arena, sc_trace_step_path(arena, writer->folder, writer->rank, step), &file, err));
        size_t start =
            SC_MIN(step < writer->step ? writer->files.items[step - 1].data_start : HEADER_GAP, file.size);
        SC_PUSH(arena, out, (sc_bytes){file.data + start, file.size - start});
    }
    return SC_OK;
}
