/* What a recorder that sketches keeps of the starting weights, and which places its sketches follow. */
#include <inttypes.h>
#include <sys/mman.h>

#include "align/weights/outline.h"
#include "record/recorder_state.h"

enum { SKETCH_BYTES = SC_BUCKETS * sizeof(float) }; /* a piece that is no larger is kept as it is */

bool sc_could_be_sketched(const sc_tensor *start, const sc_shape *whole) {
    return sc_can_sketch(start->dtype) && sc_tensor_bytes(start) > SKETCH_BYTES && !sc_is_vector(whole) &&
           sc_shape_count(whole) >= SC_SMALLEST_SKETCHED;
}

void sc_sketching_release(sc_steered_parameter *steered) {
    if (steered->held.data) munmap((void *)steered->held.data, steered->held.size);
    steered->held = (sc_bytes){0};
}

static bool may_outline(const sc_recorder *recorder) {
    const sc_plan *plan = &recorder->plan;
    return plan->steer && !recorder->reference && (recorder->sketching || !recorder->chose_trace) &&
           (sc_equal(plan->trace, "sketch") || sc_equal(plan->trace, "auto"));
}

bool sc_sketching_hold(sc_recorder *recorder, sc_text *line, const sc_tensor *start,
                       sc_steered_parameter *steered) {
    size_t bytes = sc_tensor_bytes(start);
    bool follows = recorder->sketching && recorder->reference;
    if (!(follows || may_outline(recorder)) || !sc_can_sketch(start->dtype) || bytes <= SKETCH_BYTES ||
        sc_is_constant(start))
        return false;
    void *copy = NULL;
    if (!recorder->reference || recorder->placer.reference) { /* a twin neither places nor keeps them */
        /* Releasing these pages would lose them, so alignment releases no start that is `absent`. */
        copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
        (void)madvise(copy, bytes, MADV_HUGEPAGE); /* small fresh pages cost more than the copy */
#endif
        steered->held = (sc_bytes){copy, bytes};
    }
    sc_writer_put_type_and_shape(line, start);
    sc_json_put_hash(line, "hash", sc_trace_hash_and_copy(start, copy));
    sc_json_put_bool(line, "absent", true);
    return true;
}

static void put_map(sc_text *line, const sc_map *map) {
    sc_json_open(line, "map", '[');
    SC_EACH (const sc_block, b, map) {
        const int64_t numbers[] = {b->whole,      b->rows, b->columns,       b->first,
                                   b->row_stride, b->at,   b->at_row_stride, b->at_column_stride};
        for (size_t i = 0; i < SC_COUNT(numbers); i++) sc_json_put_integer(line, NULL, numbers[i]);
    }
    sc_json_close(line, ']');
}

static bool is_held_in_focus(const sc_recorder *recorder, const sc_piece *piece) {
    for (size_t i = 0; recorder->focus.count && i < recorder->record.modules.count; i++)
        SC_EACH (const int, id, &recorder->record.modules.items[i].parameters)
            if (*id == piece->parameter->id && sc_sketching_in_focus(recorder, (int64_t)i)) return true;
    return false;
}

/* Writes what is held of a parameter's starting values: their outline if that will do, else themselves. */
static sc_status write_start(sc_recorder *recorder, int id, sc_error *err) {
    sc_steered_parameter *steered = &recorder->parameters.items[id];
    sc_parameter parameter = recorder->record.parameters.items[id];
    if (!steered->held.data) return SC_OK;
    sc_tensor values = {(void *)steered->held.data, parameter.start.tensor->dtype,
                        parameter.start.tensor->shape};
    parameter.start.tensor = &values;
    SC_SCRATCH(scratch);
    sc_tensor outline;
    bool outlined =
        may_outline(recorder) && steered->keys.count && sc_outline_make(scratch, &parameter, &outline);
    sc_text *line = sc_writer_begin(recorder->writer, "start", NULL);
    sc_json_put_integer(line, "parameter", id);
    if (outlined) sc_json_put_bool(line, "outline", true);
    SC_TRY(sc_writer_put_tensor(recorder->writer,
                                sc_format(scratch, "%s:%s", outlined ? "outline" : "start", parameter.name),
                                outlined ? &outline : &values, err));
    return sc_writer_end(recorder->writer, err);
}

sc_status sc_sketching_close(sc_recorder *recorder, sc_error *err) {
    for (size_t id = 0; !recorder->reference && id < recorder->parameters.count; id++)
        SC_TRY(write_start(recorder, (int)id, err));
    return SC_OK;
}

/* Says on the open line how the piece is kept. True if the reference has its starting values. */
static bool choose_keys(sc_recorder *recorder, const sc_piece *piece, sc_text *line) {
    const sc_parameter *parameter = piece->parameter;
    const sc_reference *reference = recorder->placer.reference;
    sc_steered_parameter *steered = &recorder->parameters.items[parameter->id];
    const sc_tensor *start = sc_piece_start(piece);
    bool found = reference && steered->held.data && piece->placement == SC_BY_VALUE &&
                 sc_map_count(&piece->map, -1) == sc_tensor_count(start) &&
                 sc_map_fits(reference, piece, &piece->map);
    if (found) {
        put_map(line, &piece->map);
        steered->keys = piece->map;
        steered->keyed_to = reference->wholes.items;
        SC_EACH (const sc_block, block, &piece->map) {
            const sc_whole *whole = &reference->wholes.items[block->whole];
            if (!whole->sketched) steered->keys = (sc_map){0};
        }
    } else if (!(reference && piece->map.count) && !piece->constant &&
               sc_could_be_sketched(start, &parameter->whole) && !is_held_in_focus(recorder, piece)) {
        /* A reference or twin is its own measure. A test's weight that is nowhere in it only has to stay
         * small. */
        steered->keys = sc_map_declared(&recorder->arena, 0, &parameter->whole, &parameter->start);
    }
    sc_json_put_bool(line, "sketched", steered->keys.count > 0);
    return found;
}

sc_status sc_sketching_place(sc_recorder *recorder, const sc_piece *piece, sc_text *line, sc_error *err) {
    bool found = recorder->sketching && choose_keys(recorder, piece, line),
         is_twin = recorder->reference && !recorder->placer.reference;
    SC_TRY(sc_writer_end(recorder->writer, err));
    return found || is_twin ? SC_OK : write_start(recorder, piece->parameter->id, err);
}

bool sc_recorder_keeps_start(const sc_recorder *recorder, int parameter) {
    if ((size_t)parameter >= recorder->parameters.count) return false;
    const sc_steered_parameter *steered = &recorder->parameters.items[parameter];
    bool keeps = steered->placed && !steered->pinned.count;
    SC_EACH (const sc_block, block, &steered->steering.map)
        keeps &= !steered->steering.treatments[block->whole].stirred;
    return keeps;
}
