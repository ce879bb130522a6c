#include "align/weights/pins.h"

struct sc_pins {
    sc_arena *arena;
    const sc_json *all, *own;
    const sc_reference *source;
};

static const sc_json *item_at(const sc_json *list, int64_t index) {
    SC_JSON_EACH (item, list)
        if (index-- == 0) return item;
    return NULL;
}

static int64_t integer_at(const sc_json *list, int64_t index) {
    return sc_json_integer(item_at(list, index), -1);
}

static const sc_json *item_with_id(const sc_pins *pins, const char *list, int id) {
    SC_JSON_EACH (item, sc_json_get(pins->own, list))
        if (sc_json_integer(sc_json_get(item, "id"), -1) == id) return item;
    return NULL;
}

sc_status sc_pins_open(sc_arena *arena, const char *path, int rank, sc_pins **out, sc_error *err) {
    sc_bytes file;
    sc_json *all = NULL;
    sc_trace *source = NULL;
    SC_TRY(sc_file_map(arena, path, &file, err));
    SC_TRY(sc_json_parse(arena, file.data, file.size, &all, NULL, err));
    SC_TRY(sc_trace_open(arena, sc_json_string(sc_json_get(all, "source"), ""), &source, err));
    *out = SC_NEW(arena, sc_pins, 1);
    **out =
        (sc_pins){arena, all, item_at(sc_json_get(all, "ranks"), rank), sc_reference_build(arena, source)};
    return SC_OK;
}

sc_map sc_pins_map(sc_pins *pins, const sc_parameter *parameter) {
    sc_map map = {0};
    const sc_json *pin = pins ? item_with_id(pins, "parameters", parameter->id) : NULL;
    if (!pin || !sc_equal(sc_json_string(sc_json_get(pin, "name"), NULL), parameter->name)) return map;
    SC_JSON_EACH (n, sc_json_get(pin, "map")) {
        sc_block block = {(int)integer_at(n, 0), integer_at(n, 1), integer_at(n, 2), integer_at(n, 3),
                          integer_at(n, 4),      integer_at(n, 5), integer_at(n, 6), integer_at(n, 7)};
        if (!sc_block_is_inside(pins->source, &block, sc_tensor_count(parameter->start.tensor)))
            return (sc_map){0};
        SC_PUSH(pins->arena, &map, block);
    }
    return map;
}

bool sc_pins_weights(const sc_pins *pins, const sc_map *map, int64_t first, sc_tensor *values) {
    SC_SCRATCH(scratch);
    sc_map run = sc_map_clip(scratch, map, first, sc_tensor_count(values));
    if (map->count)
        memset(values->data, 0, sc_tensor_bytes(values)); /* padding must not pass for another weight */
    SC_EACH (sc_block, block, &run)
        sc_map_gather(&(sc_map){block, 1, 1}, block->whole,
                      &pins->source->wholes.items[block->whole].start.tensor, values);
    return map->count > 0;
}

static const sc_tensor *tensor_of(const sc_pins *pins, const sc_json *run, int step) {
    const sc_trace *source = pins->source->layout.trace;
    int64_t rank = integer_at(run, 0), index = integer_at(run, 1);
    const sc_step *recorded =
        rank >= 0 && rank < source->world ? sc_trace_step(source, (int)rank, step) : NULL;
    return recorded && index >= 0 && (size_t)index < recorded->entries.count
               ? recorded->entries.items[index].tensor
               : NULL;
}

/* Checks the rows first and copies them second, so that a batch of another shape stays whole. */
static bool copy_rows(const sc_pins *pins, const sc_json *rows, int step, sc_tensor *batch, bool write) {
    size_t filled = 0;
    SC_JSON_EACH (run, rows) {
        int64_t first = integer_at(run, 2), count = integer_at(run, 3);
        const sc_tensor *from = tensor_of(pins, run, step);
        if (!from || from->dtype != batch->dtype || !from->shape.axes || first < 0 || count < 1 ||
            first + count > from->shape.size[0])
            return false;
        size_t row_bytes = sc_tensor_bytes(from) / (size_t)from->shape.size[0],
               bytes = row_bytes * (size_t)count;
        if (write)
            memcpy((char *)batch->data + filled, (const char *)from->data + row_bytes * (size_t)first, bytes);
        filled += bytes;
    }
    return filled && filled == sc_tensor_bytes(batch);
}

static const sc_json *batch_pin(const sc_pins *pins, int step, int number) {
    SC_JSON_EACH (pin, pins ? sc_json_get(pins->own, "batches") : NULL)
        if (sc_json_integer(sc_json_get(pin, "step"), 0) == step &&
            sc_json_integer(sc_json_get(pin, "number"), -1) == number)
            return pin;
    return NULL;
}

int64_t sc_pins_width(const sc_pins *pins, int step, int number) {
    const sc_json *pin = batch_pin(pins, step, number);
    int64_t width = 0;
    SC_JSON_EACH (run, sc_json_true(sc_json_get(pin, "any_width")) ? sc_json_get(pin, "rows") : NULL) {
        const sc_tensor *from = tensor_of(pins, run, step);
        if (!from || (width && width != sc_shape_last(&from->shape))) return 0;
        width = sc_shape_last(&from->shape);
    }
    return width;
}

bool sc_pins_batch(const sc_pins *pins, int step, int number, sc_tensor *batch) {
    const sc_json *rows = sc_json_get(batch_pin(pins, step, number), "rows");
    return rows && copy_rows(pins, rows, step, batch, false) && copy_rows(pins, rows, step, batch, true);
}

int64_t sc_pins_data_rank(const sc_pins *pins) {
    return pins ? sc_json_integer(sc_json_get(pins->own, "data_rank"), 0) : 0;
}

const sc_json *sc_pins_settings(const sc_pins *pins, const char *what, int id, int step) {
    if (!pins) return NULL;
    const sc_json *value = sc_json_get(pins->all, what);
    if (sc_equal(what, "module")) value = sc_json_get(item_with_id(pins, "modules", id), "settings");
    if (sc_equal(what, "padding")) value = sc_json_get(item_with_id(pins, "parameters", id), "padding");
    if (sc_equal(what, "parameter"))
        value = item_at(sc_json_get(item_with_id(pins, "parameters", id), "settings"), step - 1);
    return value && value->type == SC_JSON_OBJECT ? value : NULL;
}
