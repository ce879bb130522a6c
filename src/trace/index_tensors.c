/* The lines of an index that describe a tensor or a parameter. */
#include <math.h>

#include "trace/index_line.h"
#include "trace/sketches.h"

bool sc_index_shape(const sc_json *sizes, sc_shape *out) {
    *out = (sc_shape){0};
    if (!sizes || sizes->type != SC_JSON_ARRAY || sizes->count > SC_MAX_AXES) return false;
    double count = 1;
    SC_JSON_EACH (size, sizes) {
        out->size[out->axes++] = sc_json_integer(size, -1);
        if (sc_json_integer(size, -1) < 0) return false;
        count *= fmax(size->number, 1);
    }
    return count < 0x1p44;
}

static bool ranges_fit(const sc_json *ranges, const sc_shape *part, const sc_shape *whole) {
    if (ranges->type != SC_JSON_ARRAY || ranges->count != (uint32_t)whole->axes) return false;
    int axis = 0;
    int64_t count = 1;
    SC_JSON_EACH (list, ranges) {
        int64_t size = 0;
        SC_JSON_EACH (range, list) {
            if (range->count != 2) return false;
            int64_t first = sc_json_integer(range->first, -1),
                    length = sc_json_integer(range->first->next, -1);
            if (first < 0 || length < 0 || (length && first + length > whole->size[axis])) return false;
            size += length;
            if (size > whole->size[axis]) return false;
        }
        count *= size;
        axis++;
    }
    return count == sc_shape_count(part);
}

static bool read_form(const sc_json *object, sc_tensor *out) {
    return sc_dtype_parse(sc_json_string(sc_json_get(object, "dtype"), NULL), &out->dtype) &&
           sc_index_shape(sc_json_get(object, "shape"), &out->shape);
}

static bool read_sketch(const sc_tensor *stored, sc_entry *entry) {
    int64_t rows = stored->shape.size[0], buckets = sc_shape_last(&stored->shape) - SC_DIGEST_FLOATS;
    entry->sketch_rows = (int32_t)rows;
    entry->buckets = (int32_t)buckets;
    return stored->dtype == SC_F32 && stored->shape.axes == 2 && rows >= 1 && rows <= INT32_MAX &&
           (buckets == SC_BUCKETS || buckets == SC_ACTIVATION_BUCKETS || buckets == SC_BAND_BUCKETS);
}

static const char *read_entry(const reader *r, sc_entry *entry) {
    const sc_record *record = r->record;
    const sc_json *slot = field(r, "slot"), *role = field(r, "role"), *of = sc_json_get(r->line, "sketch_of");
    sc_tensor *tensor = SC_NEW(growing(r), sc_tensor, 1);
    int classes = id_below(field(r, "classes"), INT32_MAX);
    if (!slot) slot = role;
    *entry = (sc_entry){.tensor = tensor,
                        .hash = sc_index_hash(field(r, "hash")),
                        .offset = sc_json_integer(field(r, "offset"), -1),
                        .file = id_below(field(r, "file"), INT32_MAX),
                        .rank = record->rank,
                        .step = r->step_number,
                        .parameter = id_below(field(r, "parameter"), record->parameters.count),
                        .module = id_below(field(r, "module"), record->modules.count),
                        .pass = id_below(field(r, "pass"), record->passes.count),
                        .call = id_below(field(r, "call"), INT32_MAX),
                        .output = sc_equal(sc_json_string(role, ""), "out"),
                        .early = flag(r, "early"),
                        .derived = flag(r, "derived"),
                        .absent = of || flag(r, "absent"),
                        .classes = SC_MAX(classes, 0),
                        .slot = slot && slot->text ? sc_keep_text(r->keeper, slot->text) : "",
                        .first = sc_json_integer(field(r, "first"), -1),
                        .scale = sc_json_number(field(r, "scale"), 1),
                        .backward_norm = sc_json_number(field(r, "backward_norm"), NAN),
                        .partial = kept(r, "partial"),
                        .ranges = kept(r, "ranges"),
                        .settings = kept(r, "settings")};
    if (!sc_dtype_parse(sc_json_string(field(r, "dtype"), NULL), &tensor->dtype)) return "unknown `dtype`";
    if (!sc_index_shape(field(r, "shape"), &tensor->shape)) return "invalid `shape`";
    if (!(entry->scale > 0) || !isfinite(entry->scale)) return "`scale` is not positive";
    if (of && !read_sketch(tensor, entry)) return "a sketch has an unknown form";
    return !of || read_form(of, tensor) ? NULL : "invalid `sketch_of`";
}

static const char *check_parameter_tensor(const reader *r, const sc_entry *entry) {
    if (entry->parameter < 0) return "unknown `parameter`";
    const sc_parameter *parameter = &r->record->parameters.items[entry->parameter];
    int64_t count = sc_tensor_count(entry->tensor), own = sc_tensor_count(parameter->start.tensor);
    if (entry->ranges)
        return ranges_fit(entry->ranges, &entry->tensor->shape, &parameter->whole)
                   ? NULL
                   : "`ranges` do not fit the parameter";
    bool fits = entry->first >= 0 ? entry->first + count <= own : count == own;
    return fits ? NULL : "the tensor's size does not fit its parameter";
}

const char *sc_on_tensor(const reader *r) {
    sc_entry entry;
    const char *problem = read_entry(r, &entry);
    if (problem) return problem;
    entry.moment = SC_AT_WEIGHT;
    const char *phase = sc_json_string(field(r, "phase"), "");
    while (entry.moment < SC_AT_COUNT && !sc_equal(sc_moment_names[entry.moment], phase)) entry.moment++;
    switch (entry.moment) {
    case SC_AT_WEIGHT:
    case SC_AT_BANDS:
    case SC_AT_GRAD: problem = check_parameter_tensor(r, &entry); break;
    case SC_AT_FORWARD:
    case SC_AT_RECOMPUTE:
    case SC_AT_HEAD:
    case SC_AT_OUTPUT:
    case SC_AT_BACKWARD:
        problem = entry.module < 0 || entry.pass < 0 ? "unknown `module` or `pass`" : NULL;
        break;
    case SC_AT_INPUT: problem = entry.pass < 0 ? "unknown `pass`" : NULL; break;
    case SC_AT_LOSS: problem = sc_tensor_count(entry.tensor) == 1 ? NULL : "a loss is one number"; break;
    default: break; /* a later version's tensor is kept, so that its bytes are still checked */
    }
    if (problem) return problem;
    if (entry.moment == SC_AT_BACKWARD) r->record->passes.items[entry.pass].has_gradient = true;
    if (entry.moment == SC_AT_FORWARD) r->record->passes.items[entry.pass].root = entry.module;
    SC_PUSH(growing(r), &r->step->entries, entry);
    return NULL;
}

/* A parameter that is declared again in another shape leaves earlier tensors that no longer fit it. */
static void forget_tensors_of(sc_record *record, int parameter) {
    SC_EACH (sc_step, step, &record->steps)
        SC_EACH (sc_entry, entry, &step->entries)
            if (entry->parameter == parameter) entry->moment = SC_AT_COUNT;
}

const char *sc_on_parameter(const reader *r) {
    sc_record *record = r->record;
    sc_parameter parameter = {.id = id_below(field(r, "id"), record->parameters.count + 1),
                              .name = text(r, "name"),
                              .trainable = flag(r, "trainable"),
                              .gathered = flag(r, "gathered"),
                              .split = kept(r, "split")};
    if (parameter.id < 0) return "parameter ids must count up from 0";
    sc_entry *start = &parameter.start;
    const char *problem = read_entry(r, start);
    if (problem) return problem;
    start->parameter = parameter.id;
    parameter.whole = start->tensor->shape;
    if ((start->ranges || start->first >= 0) && !sc_index_shape(field(r, "whole"), &parameter.whole))
        return "invalid `whole`";
    if (start->ranges && !ranges_fit(start->ranges, &start->tensor->shape, &parameter.whole))
        return "`ranges` do not fit `whole`";
    if (start->first >= 0 && start->first + sc_tensor_count(start->tensor) > sc_shape_count(&parameter.whole))
        return "`first` does not fit `whole`";
    if ((size_t)parameter.id == record->parameters.count)
        SC_PUSH(growing(r), &record->parameters, parameter);
    else
        forget_tensors_of(record, parameter.id);
    record->parameters.items[parameter.id] = parameter;
    return NULL;
}

/* What follows a `parameter` whose values were `absent`. */
const char *sc_on_start(const reader *r) {
    int id = id_below(field(r, "parameter"), r->record->parameters.count);
    if (id < 0) return "unknown `parameter`";
    sc_parameter *parameter = &r->record->parameters.items[id];
    if (flag(r, "outline")) {
        parameter->outline = SC_NEW(r->arena, sc_entry, 1);
        const char *problem = read_entry(r, parameter->outline);
        return problem || !parameter->outline->absent ? problem : "an outline has no bytes";
    }
    parameter->start.absent = false;
    parameter->start.file = id_below(field(r, "file"), INT32_MAX);
    parameter->start.offset = sc_json_integer(field(r, "offset"), -1);
    return NULL;
}

const char *sc_on_placed(const reader *r) {
    int id = id_below(field(r, "parameter"), r->record->parameters.count);
    if (id < 0) return "unknown `parameter`";
    sc_parameter *parameter = &r->record->parameters.items[id];
    parameter->stirred = flag(r, "stirred");
    parameter->key = sc_index_hash(field(r, "key"));
    parameter->sketched = flag(r, "sketched");
    if (field(r, "map") && !parameter->map.count) {
        parameter->map.capacity = field(r, "map")->count;
        parameter->map.items = SC_NEW(r->arena, int64_t, parameter->map.capacity);
    }
    SC_JSON_EACH (number, field(r, "map")) SC_PUSH(r->arena, &parameter->map, sc_json_integer(number, -1));
    return field(r, "file") ? sc_on_start(r) : NULL; /* format 1 has no `start` event */
}

bool sc_index_resolve(sc_entry *entry, const sc_step_files *files) {
    sc_tensor stored = sc_entry_stored(entry);
    if (entry->absent && !entry->sketch_rows) return entry->moment == SC_AT_START;
    if (entry->file < 1 || (uint64_t)entry->file > files->count || entry->offset < 0) return false;
    const sc_bytes *file = &files->items[entry->file - 1];
    if ((uint64_t)entry->offset + sc_tensor_bytes(&stored) > file->size) return false;
    sc_entry_store_at(entry, file->data + entry->offset);
    return true;
}
