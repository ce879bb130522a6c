#include "trace/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/hash.h"

/* A safetensors header comes first but is known last. Data starts after a gap, and moves only where
 * that is cheap or the header outgrew the gap. */
enum { HEADER_GAP = 1 << 20, CHEAP_TO_MOVE = 32 << 20, CHUNK = 4 << 20 };

typedef struct {
    const char *key;
    int file;
    uint64_t offset;
} stored;

typedef struct {
    uint64_t bytes, data_start, header_hash;
} finished_file;

/* A step has thousands of small writes, and on a shared file system each is a round trip. */
typedef struct {
    int file;
    const char *path;
    uint64_t size; /* with what waits */
    size_t waiting;
    char *buffer;
} output;

struct sc_writer {
    sc_arena *arena;
    const char *folder;
    int rank, step;
    output index, data;
    uint64_t index_hash;
    sc_text line, header;
    sc_table stored;
    SC_VEC(finished_file) files;
};

static sc_status drain(output *out, sc_error *err) {
    size_t size = out->waiting;
    out->waiting = 0;
    return sc_file_write_at(out->file, out->path, out->buffer, size, out->size - size, err);
}

static sc_status append(output *out, const void *data, size_t size, sc_error *err) {
    if (out->waiting + size > CHUNK) SC_TRY(drain(out, err));
    out->size += size;
    if (size > CHUNK) return sc_file_write_at(out->file, out->path, data, size, out->size - size, err);
    if (size) memcpy(out->buffer + out->waiting, data, size);
    out->waiting += size;
    return SC_OK;
}

static uint64_t data_bytes(const sc_writer *writer) { return writer->data.size - HEADER_GAP; }

static void close_files(void *context) {
    const sc_writer *writer = context;
    if (writer->index.file >= 0) close(writer->index.file);
    if (writer->data.file >= 0) close(writer->data.file);
}

static sc_status start_file(sc_writer *writer, sc_error *err) {
    writer->data.path = sc_trace_step_path(writer->arena, writer->folder, writer->rank, ++writer->step);
    writer->data.file = open(writer->data.path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    writer->data.size = HEADER_GAP;
    writer->header.size = 0;
    sc_json_open(&writer->header, NULL, '{');
    return writer->data.file < 0 ? sc_fail_errno(err, "create the file", writer->data.path) : SC_OK;
}

sc_status sc_writer_open(sc_arena *arena, const char *folder, int rank, sc_writer **out, sc_error *err) {
    SC_TRY(sc_folder_make(folder, err));
    sc_writer *writer = *out = SC_NEW(arena, sc_writer, 1);
    *writer = (sc_writer){
        .arena = arena,
        .folder = folder,
        .rank = rank,
        .index = {-1, sc_trace_index_path(arena, folder, rank), .buffer = sc_alloc(arena, CHUNK, 1)},
        .data = {-1, .buffer = sc_alloc(arena, CHUNK, 1)},
        .line = {.arena = arena},
        .header = {.arena = arena}};
    sc_arena_defer(arena, close_files, writer);
    writer->index.file = open(writer->index.path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (writer->index.file < 0 && errno == EEXIST)
        return sc_fail_at(err, SC_ERR_USAGE, writer->index.path,
                          "give each process of a job its own rank; only a test may run several jobs, each "
                          "of which must exit by itself",
                          "a second process is recording as rank %d", rank);
    if (writer->index.file < 0) return sc_fail_errno(err, "create the file", writer->index.path);
    return start_file(writer, err);
}

int sc_writer_step(const sc_writer *writer) { return writer->step; }

uint64_t sc_writer_bytes(const sc_writer *writer) {
    uint64_t bytes = writer->index.size + data_bytes(writer);
    SC_EACH (const finished_file, file, &writer->files) bytes += file->bytes;
    return bytes;
}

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
    bool first = !writer->index.size;
    SC_TRY(append(&writer->index, line->data, line->size, err));
    if (first) SC_TRY(drain(&writer->index, err));
    writer->index_hash = sc_hash_pair(writer->index_hash, sc_hash_bytes(line->data, line->size));
    return SC_OK;
}

void sc_writer_put_type_and_shape(sc_text *out, const sc_tensor *tensor) {
    sc_json_put_string(out, "dtype", sc_dtypes[tensor->dtype].name);
    sc_json_put_integers(out, "shape", tensor->shape.size, (size_t)tensor->shape.axes);
}

sc_status sc_writer_put_tensor(sc_writer *writer, const char *label, const sc_tensor *tensor, sc_error *err) {
    uint64_t hash = sc_trace_hash(tensor, false);
    stored *place = sc_table_get(&writer->stored, hash);
    if (!place) {
        place = SC_NEW(writer->arena, stored, 1);
        *place = (stored){sc_format(writer->arena, "%zu:%s", writer->stored.count, label), writer->step,
                          data_bytes(writer)};
        sc_table_put(writer->arena, &writer->stored, hash, place);
        SC_TRY(append(&writer->data, tensor->data, sc_tensor_bytes(tensor), err));
        sc_json_open(&writer->header, place->key, '{');
        sc_writer_put_type_and_shape(&writer->header, tensor);
        sc_text_printf(&writer->header, ", \"data_offsets\": [%" PRIu64 ", %" PRIu64 "]}", place->offset,
                       data_bytes(writer));
    }
    sc_writer_put_type_and_shape(&writer->line, tensor);
    sc_json_put_hash(&writer->line, "hash", hash);
    sc_json_put_integer(&writer->line, "file", place->file);
    sc_json_put_string(&writer->line, "key", place->key);
    sc_json_put_integer(&writer->line, "offset", (int64_t)place->offset);
    return SC_OK;
}

static sc_status move_data(sc_writer *writer, uint64_t to, sc_error *err) {
    output *data = &writer->data;
    if (data->waiting == data_bytes(writer)) { /* none of it has left the buffer */
        data->waiting = 0;
        return sc_file_write_at(data->file, data->path, data->buffer, data_bytes(writer), to, err);
    }
    SC_TRY(drain(data, err));
    for (uint64_t done = 0; to != HEADER_GAP && done < data_bytes(writer); done += CHUNK) {
        size_t size = SC_MIN(data_bytes(writer) - done, CHUNK);
        uint64_t at = to < HEADER_GAP ? done : data_bytes(writer) - done - size;
        if (pread(writer->data.file, writer->data.buffer, size, (off_t)(HEADER_GAP + at)) != (ssize_t)size)
            return sc_fail_errno(err, "read the file", writer->data.path);
        SC_TRY(
            sc_file_write_at(writer->data.file, writer->data.path, writer->data.buffer, size, to + at, err));
    }
    return SC_OK;
}

static sc_status finish_file(sc_writer *writer, sc_error *err) {
    sc_text *header = &writer->header;
    sc_json_close(header, '}');
    uint64_t start = (sizeof(uint64_t) + header->size + 63) / 64 * 64;
    if (data_bytes(writer) > CHEAP_TO_MOVE) start = SC_MAX(start, HEADER_GAP);
    uint64_t length = start - sizeof length;
    sc_text_printf(header, "%*s", (int)(length - header->size), "");
    SC_TRY(move_data(writer, start, err));
    SC_TRY(sc_file_write_at(writer->data.file, writer->data.path, &length, sizeof length, 0, err));
    SC_TRY(sc_file_write_at(writer->data.file, writer->data.path, header->data, length, sizeof length, err));
    if (ftruncate(writer->data.file, (off_t)(start + data_bytes(writer))) != 0)
        return sc_fail_errno(err, "write the file", writer->data.path);
    int closed = close(writer->data.file); /* a network file system reports a full disk here */
    writer->data.file = -1;
    SC_PUSH(writer->arena, &writer->files,
            (finished_file){start + data_bytes(writer), start, sc_hash_bytes(header->data, length)});
    return closed == 0 ? SC_OK : sc_fail_errno(err, "write the file", writer->data.path);
}

sc_status sc_writer_next_step(sc_writer *writer, sc_error *err) {
    SC_TRY(finish_file(writer, err));
    SC_TRY(drain(&writer->index, err));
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
        sc_json_put_hash(line, "header", file->header_hash);
        sc_json_close(line, '}');
    }
    sc_json_close(line, ']');
    sc_json_put_hash(line, "hash", writer->index_hash);
    SC_TRY(sc_writer_end(writer, err));
    SC_TRY(drain(&writer->index, err));
    int closed = close(writer->index.file);
    writer->index.file = -1;
    return closed == 0 ? SC_OK : sc_fail_errno(err, "write the file", writer->index.path);
}

sc_status sc_writer_map(sc_writer *writer, sc_arena *arena, sc_step_files *out, sc_error *err) {
    SC_TRY(drain(&writer->data, err));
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
