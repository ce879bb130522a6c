#include "record/sketcher.h"

#include "align/weights/sketch.h"

typedef struct sc_waiting {
    const char *fields, *label;
    sc_tensor tensor;  /* its data is a finished sketch's rows, or NULL until the device is read */
    int rows, buckets; /* no rows: the tensor itself is kept */
    size_t result;
} waiting;

sc_status sc_sketcher_reaches(sc_sketcher *sketcher, const sc_location *location, bool *reaches,
                              sc_error *err) {
    sc_error why;
    bool first = !sketcher->tried_cuda;
    if (first) sketcher->device = location->device;
    sketcher->tried_cuda = true;
    bool failed =
        first && sc_cuda_open(location->device, location->nvrtc, NULL, &sketcher->cuda, &why) != SC_OK;
    *reaches = sketcher->cuda && location->device == sketcher->device;
    if (!failed) return SC_OK;
    sc_json_put_string(
        sc_writer_begin(sketcher->writer, "note", NULL), "text",
        sc_format(&sketcher->arena, "the sketches were made on the CPU, which is slow: %s", why.message));
    return sc_writer_end(sketcher->writer, err);
}

bool sc_location_is_contiguous(const sc_tensor *tensor, const sc_location *location) {
    return !location ||
           (location->column_stride == 1 && location->row_stride == sc_shape_last(&tensor->shape));
}

sc_patches sc_block_patches(sc_arena *arena, const sc_block *b, const sc_tensor *tensor,
                            const sc_location *location) {
    sc_patches patches = {0};
    int64_t size = (int64_t)sc_dtypes[tensor->dtype].size, width = sc_shape_last(&tensor->shape);
    if (sc_location_is_contiguous(tensor, location)) {
        SC_PUSH(arena, &patches,
                (sc_patch){(char *)tensor->data + b->first * size, b->rows, b->columns, b->row_stride, 1,
                           b->at, b->at_row_stride, b->at_column_stride});
        return patches;
    }
    bool within_rows = b->row_stride % width == 0 && b->first % width + b->columns <= width;
    for (int64_t row = 0; row < (within_rows ? 1 : b->rows); row++)
        for (int64_t done = 0; done < b->columns;) {
            int64_t index = b->first + row * b->row_stride + done,
                    columns = SC_MIN(b->columns - done, width - index % width),
                    rows = columns == width ? (b->columns - done) / width : 1,
                    offset = index / width * location->row_stride + index % width * location->column_stride;
            sc_patch patch = {(char *)tensor->data + offset * size,
                              rows,
                              columns,
                              location->row_stride,
                              location->column_stride,
                              b->at + row * b->at_row_stride + done * b->at_column_stride,
                              width * b->at_column_stride,
                              b->at_column_stride};
            if (within_rows) {
                patch.rows = b->rows;
                patch.row_stride *= b->row_stride / width;
                patch.at_row_stride = b->at_row_stride;
            }
            SC_PUSH(arena, &patches, patch);
            done += rows * columns;
        }
    return patches;
}

static float *new_rows(sc_sketcher *sketcher, const waiting *item) {
    return SC_NEW(&sketcher->arena, float, item->rows *(item->buckets + SC_DIGEST_FLOATS));
}

static float *row_of(const waiting *item, int row) {
    return (float *)item->tensor.data + (size_t)row * (size_t)(item->buckets + SC_DIGEST_FLOATS);
}

static sc_status sketch_row(sc_sketcher *sketcher, const sc_map *keys, int whole, const sc_tensor *tensor,
                            const sc_location *location, const waiting *item, int row, sc_error *err) {
    sc_sketch sum = {0};
    bool begun = false;
    SC_EACH (const sc_block, block, keys) {
        if (block->whole != whole) continue;
        sc_patches patches = sc_block_patches(&sketcher->arena, block, tensor, location);
        SC_EACH (const sc_patch, patch, &patches) {
            if (location)
                SC_TRY(sc_cuda_sketch_patch(sketcher->cuda, location->stream, patch, tensor->dtype,
                                            item->result + (size_t)row * sizeof(sc_cuda_sketch), begun, err));
            else
                sc_sketch_add(&sum, patch, tensor->dtype);
            begun = true;
        }
    }
    if (!location) sc_sketch_store(&sum, item->buckets, row_of(item, row));
    return SC_OK;
}

sc_status sc_sketcher_write(sc_sketcher *sketcher, const sc_sketch_order *order, const sc_tensor *tensor,
                            const sc_location *location, sc_error *err) {
    sc_arena *arena = &sketcher->arena;
    size_t rows = sc_map_wholes(arena, &order->keys).count,
           bytes = !location ? 0
                   : rows    ? rows * sizeof(sc_cuda_sketch)
                             : (sc_tensor_bytes(tensor) + 15) / 16 * 16;
    if (bytes > SC_CUDA_RESULT_BYTES)
        return sc_refuse(err, "use `--trace full`",
                         "`%s` holds too many of the reference's weights to be sketched", order->label);
    if (sketcher->result_bytes + bytes > SC_CUDA_RESULT_BYTES) SC_TRY(sc_sketcher_flush(sketcher, err));
    sc_ids wholes = sc_map_wholes(arena, &order->keys);
    waiting item = {
        sc_strdup(arena, order->fields), sc_strdup(arena, order->label), *tensor, (int)rows, order->buckets,
        sketcher->result_bytes};
    item.tensor.data = location ? NULL : new_rows(sketcher, &item);
    for (int row = 0; row < item.rows; row++)
        SC_TRY(sketch_row(sketcher, &order->keys, wholes.items[row], tensor, location, &item, row, err));
    if (!rows && location)
        SC_TRY(sc_cuda_keep(sketcher->cuda, location->stream, tensor->data, sc_tensor_bytes(tensor),
                            item.result, err));
    sketcher->result_bytes += bytes;
    SC_PUSH(arena, &sketcher->waiting, item);
    return sketcher->result_bytes ? SC_OK : sc_sketcher_flush(sketcher, err);
}

static void read_result(sc_sketcher *sketcher, waiting *item, char *results) {
    item->tensor.data = item->rows ? (void *)new_rows(sketcher, item) : results + item->result;
    for (int row = 0; row < item->rows; row++) {
        sc_cuda_sketch *found = (sc_cuda_sketch *)(results + item->result) + row;
        for (size_t i = 0; i < SC_COUNT(found->more_digests); i++)
            found->sketch.digest += found->more_digests[i];
        sc_sketch_store(&found->sketch, item->buckets, row_of(item, row));
    }
}

static sc_status write_line(sc_sketcher *sketcher, const waiting *item, sc_error *err) {
    sc_json *fields = NULL;
    SC_TRY(sc_json_parse(&sketcher->arena, item->fields, strlen(item->fields), &fields, NULL, err));
    sc_text *line = sc_writer_begin(sketcher->writer, "tensor", fields);
    sc_tensor stored = item->tensor;
    if (item->rows) {
        sc_json_open(line, "sketch_of", '{');
        sc_writer_put_type_and_shape(line, &item->tensor);
        sc_json_close(line, '}');
        stored = (sc_tensor){item->tensor.data, SC_F32, {2, {item->rows, item->buckets + SC_DIGEST_FLOATS}}};
    }
    SC_TRY(sc_writer_put_tensor(sketcher->writer, item->label, &stored, err));
    return sc_writer_end(sketcher->writer, err);
}

sc_status sc_sketcher_flush(sc_sketcher *sketcher, sc_error *err) {
    char *results = NULL;
    if (sketcher->result_bytes)
        SC_TRY(sc_cuda_collect(sketcher->cuda, sketcher->result_bytes, &results, err));
    SC_EACH (waiting, item, &sketcher->waiting) {
        if (results && !item->tensor.data) read_result(sketcher, item, results);
        SC_TRY(write_line(sketcher, item, err));
    }
    sc_arena_free(&sketcher->arena);
    memset(&sketcher->waiting, 0, sizeof sketcher->waiting);
    sketcher->result_bytes = 0;
    return SC_OK;
}

void sc_sketcher_free(sc_sketcher *sketcher) {
    sc_cuda_free(sketcher->cuda);
    sc_arena_free(&sketcher->arena);
}
