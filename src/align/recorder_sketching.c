/* What a recorder keeps of each tensor, in a run that is too large to record in full. */
#include <inttypes.h>
#include <sys/mman.h>

#include "align/recorder_state.h"
#include "align/sketch.h"

/* A piece that is no larger than its sketch is kept as it is. So is a small whole: alignment may need its
 * gradient's values. */
enum { SKETCH_BYTES = SC_BUCKETS * sizeof(float), SMALLEST_WHOLE = 4096, LARGEST_QUEUED = 1 << 20 };

static sc_status begin(sc_recorder *recorder, sc_error *err) {
    recorder->sketching = true;
    recorder->sketcher.writer = recorder->writer;
    for (const char *name = recorder->plan.focus; name && *name; name += strcspn(name, "\n") + 1) {
        sc_table_put(&recorder->arena, &recorder->focus, sc_hash_bytes(name, strcspn(name, "\n")), recorder);
        if (!strchr(name, '\n')) break;
    }
    sc_text *line = sc_writer_begin(recorder->writer, "sketching", NULL);
    sc_json_put_integer(line, "focus_step", recorder->plan.focus_step);
    if (recorder->placer.reference)
        sc_json_put_string(
            line, "against",
            sc_format(&recorder->scratch, "%016" PRIx64, sc_reference_key(recorder->placer.reference)));
    return sc_writer_end(recorder->writer, err);
}

sc_status sc_sketching_follow(sc_recorder *recorder, sc_error *err) {
    const sc_trace *reference = recorder->reference;
    if (!reference || !reference->sketched) return SC_OK;
    bool twin_of_full = !recorder->placer.reference && recorder->rank < reference->world &&
                        !reference->ranks[recorder->rank].sketched;
    return twin_of_full ? SC_OK : begin(recorder, err);
}

static bool could_be_sketched(const sc_tensor *start, const sc_shape *whole) {
    return sc_can_sketch(start->dtype) && sc_tensor_bytes(start) > SKETCH_BYTES && !sc_is_vector(whole) &&
           sc_shape_count(whole) >= SMALLEST_WHOLE;
}

sc_status sc_sketching_choose(sc_recorder *recorder, sc_error *err) {
    const sc_plan *plan = &recorder->plan;
    if (recorder->sketching || recorder->reference || recorder->chose_trace) return SC_OK;
    recorder->chose_trace = true;
    double bytes = 0;
    SC_EACH (const sc_parameter, parameter, &recorder->record.parameters)
        if (could_be_sketched(&parameter->start.tensor, &parameter->whole))
            bytes += (double)sc_tensor_bytes(&parameter->start.tensor);
    bool large = bytes * recorder->world * (double)(2 * plan->steps + 1) > sc_full_trace_limit();
    return sc_equal(plan->trace, "sketch") || (large && sc_equal(plan->trace, "auto")) ? begin(recorder, err)
                                                                                       : SC_OK;
}

static bool is_in_focus(const sc_recorder *recorder, int64_t module) {
    if (module < 0 || (size_t)module >= recorder->record.modules.count) return false;
    return sc_table_get(&recorder->focus, sc_hash_string(recorder->record.modules.items[module].name)) !=
           NULL;
}

static bool is_detailed(const sc_recorder *recorder, int64_t module) {
    return sc_writer_step(recorder->writer) == recorder->plan.focus_step && is_in_focus(recorder, module);
}

bool sc_recorder_sketches(const sc_recorder *recorder, int module) {
    return recorder->sketching && !is_detailed(recorder, module);
}

void sc_sketching_let_go(sc_steered_parameter *steered) {
    if (steered->held.data) munmap((void *)steered->held.data, steered->held.size);
    steered->held = (sc_bytes){0};
}

bool sc_sketching_hold(sc_recorder *recorder, sc_text *line, const sc_tensor *start,
                       sc_steered_parameter *steered) {
    size_t bytes = sc_tensor_bytes(start);
    if (!recorder->sketching || !recorder->reference || !sc_can_sketch(start->dtype) ||
        bytes <= SKETCH_BYTES || sc_is_constant(start))
        return false;
    /* Shared, because alignment releases the pages that it has read, and private ones would be lost. */
    void *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return false;
    steered->held = (sc_bytes){memcpy(copy, start->data, bytes), bytes};
    sc_writer_put_type_and_shape(line, start);
    sc_json_put_string(line, "hash",
                       sc_format(&recorder->scratch, "%016" PRIx64, sc_trace_hash(start, false)));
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
            if (*id == piece->parameter->id && is_in_focus(recorder, (int64_t)i)) return true;
    return false;
}

sc_status sc_sketching_place(sc_recorder *recorder, const sc_piece *piece, sc_text *line, sc_error *err) {
    const sc_parameter *parameter = piece->parameter;
    const sc_reference *reference = recorder->placer.reference;
    sc_steered_parameter *steered = &recorder->parameters.items[parameter->id];
    const sc_tensor *start = sc_piece_start(piece);
    if (!recorder->sketching) return SC_OK;
    bool found = reference && steered->held.data && piece->placement == SC_BY_VALUE &&
                 sc_map_count(&piece->map, -1) == sc_tensor_count(start) &&
                 sc_map_fits(reference, piece, &piece->map);
    if (found) {
        put_map(line, &piece->map);
        steered->keys = piece->map;
        SC_EACH (const sc_block, block, &piece->map) {
            const sc_whole *whole = &reference->wholes.items[block->whole];
            if (!whole->sketched) steered->keys = (sc_map){0};
        }
    } else if (!(reference && piece->map.count) && !piece->constant &&
               could_be_sketched(start, &parameter->whole) && !is_held_in_focus(recorder, piece)) {
        /* A reference or twin is its own measure. A test's weight that is nowhere in it only has to stay
         * small. */
        steered->keys = sc_map_declared(&recorder->arena, 0, &parameter->whole, &parameter->start);
    }
    sc_json_put_bool(line, "sketched", steered->keys.count > 0);
    if (steered->held.data && reference && !found)
        SC_TRY(sc_writer_put_tensor(recorder->writer,
                                    sc_format(&recorder->scratch, "start:%s", parameter->name), start, err));
    return SC_OK;
}

static bool wants_backward(sc_recorder *recorder, int64_t pass, const sc_tensor *tensor) {
    enum { NONE, SCALAR, TENSOR };
    int *seen = SC_TABLE_ITEM(&recorder->arena, &recorder->backward_seen, (uint64_t)pass, int),
        before = *seen;
    *seen = SC_MAX(before, sc_tensor_count(tensor) > 1 ? TENSOR : SCALAR);
    return *seen > before;
}

/* Of each output, the sums down its columns: those add up however rows are dealt to ranks and passes. Of the
 * gradients only a pass's first, whose size the loss's noise needs. False if nothing is kept. */
static bool order_activation(sc_recorder *recorder, const sc_json *fields, bool backward,
                             const sc_tensor *tensor, sc_sketch_order *order) {
    int64_t count = sc_tensor_count(tensor), width = backward ? count : sc_shape_last(&tensor->shape);
    if (!count || !sc_equal(sc_json_string(sc_json_get(fields, "role"), ""), "out")) return false;
    if (backward && !wants_backward(recorder, sc_json_integer(sc_json_get(fields, "pass"), -1), tensor))
        return false;
    SC_PUSH(&recorder->scratch, &order->keys, (sc_block){0, count / width, width, 0, width, 0, 0, 1});
    order->buckets = SC_ACTIVATION_BUCKETS;
    return true;
}

static sc_map keys_of_parameter(sc_recorder *recorder, const sc_json *fields, const sc_tensor *tensor) {
    size_t id = (size_t)sc_json_integer(sc_json_get(fields, "parameter"), -1);
    if (id >= recorder->parameters.count || sc_json_get(fields, "ranges") || sc_json_get(fields, "partial"))
        return (sc_map){0};
    return sc_map_clip(&recorder->scratch, &recorder->parameters.items[id].keys,
                       sc_json_integer(sc_json_get(fields, "first"), 0), sc_tensor_count(tensor));
}

sc_status sc_sketching_write(sc_recorder_call *call, sc_error *err) {
    sc_recorder *recorder = call->recorder;
    const sc_tensor *tensor = call->tensor;
    sc_json *fields = NULL;
    SC_TRY(sc_json_parse(&recorder->scratch, call->text, strlen(call->text), &fields, NULL, err));
    const char *phase = sc_json_string(sc_json_get(fields, "phase"), "");
    int64_t module = sc_json_integer(sc_json_get(fields, "module"), -1);
    sc_sketch_order order = {call->text, sc_recorder_label(recorder, fields), .buckets = SC_BUCKETS};
    call->changed = true; /* the tensor is dealt with */
    if (module < 0)
        order.keys = keys_of_parameter(recorder, fields, tensor);
    else if (!is_detailed(recorder, module) &&
             !order_activation(recorder, fields, sc_equal(phase, "backward"), tensor, &order))
        return SC_OK;
    bool small = call->location && sc_tensor_bytes(tensor) <= LARGEST_QUEUED &&
                 sc_location_is_contiguous(tensor, call->location);
    if (order.keys.count || small)
        return sc_sketcher_write(&recorder->sketcher, &order, tensor, call->location, err);
    call->changed = false;
    return sc_sketcher_flush(&recorder->sketcher, err);
}

/* Sets the call's `changed` if its tensor can be worked on where it lies. */
static sc_status find_kernels(sc_recorder_call *call, sc_dtype dtype, sc_error *err) {
    if (!call->recorder->sketching || !sc_can_sketch(dtype)) return SC_OK;
    return sc_sketcher_reaches(&call->recorder->sketcher, call->location, &call->changed, err);
}

static sc_status write_from_device(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    SC_TRY(find_kernels(call, call->tensor->dtype, err));
    return call->changed ? sc_sketching_write(call, err) : SC_OK;
}

sc_status sc_recorder_device_tensor(sc_recorder *recorder, const char *fields, const sc_tensor *tensor,
                                    const sc_location *location, bool *done, sc_error *err) {
    return sc_recorder_run_and_tell(
        write_from_device, &(sc_recorder_call){recorder, fields, tensor, .location = location}, done, err);
}

static sc_status fill_on_device(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    const sc_steered_parameter *steered = NULL;
    SC_TRY(find_kernels(call, call->values->dtype, err));
    if (!call->changed) return SC_OK;
    SC_TRY(sc_recorder_steered(call, &steered, err));
    sc_fills fills =
        sc_stand_in_fills(&recorder->scratch, &steered->steering, sc_writer_step(recorder->writer),
                          call->first, sc_tensor_count(call->values));
    SC_EACH (const sc_fill, fill, &fills) {
        sc_patches patches = sc_block_patches(&recorder->scratch, &fill->block, call->values, call->location);
        SC_EACH (const sc_patch, patch, &patches)
            SC_TRY(sc_cuda_fill(recorder->sketcher.cuda, call->location->stream, patch, call->values->dtype,
                                fill->seed, fill->size, err));
    }
    return SC_OK;
}

sc_status sc_recorder_device_stand_in(sc_recorder *recorder, int parameter, int64_t first,
                                      sc_tensor *gradient, const sc_location *location, bool *done,
                                      sc_error *err) {
    return sc_recorder_run_and_tell(fill_on_device,
                                    &(sc_recorder_call){recorder, .values = gradient, .location = location,
                                                        .parameter = parameter, .first = first},
                                    done, err);
}

static sc_status nudge_on_device(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    const sc_tensor *values = call->values;
    SC_TRY(find_kernels(call, values->dtype, err));
    if (!call->changed) return SC_OK;
    return sc_cuda_nudge(recorder->sketcher.cuda, call->location->stream,
                         &(sc_patch){values->data, 1, sc_tensor_count(values)}, values->dtype,
                         (uint32_t)sc_hash_pair((uint64_t)recorder->plan.twin, recorder->nudges++),
                         (float)(2 * sc_dtypes[sc_coarser(values->dtype, call->compute)].roundoff), err);
}

sc_status sc_recorder_device_nudge(sc_recorder *recorder, sc_dtype compute, sc_tensor *contiguous,
                                   const sc_location *location, bool *done, sc_error *err) {
    return sc_recorder_run_and_tell(
        nudge_on_device,
        &(sc_recorder_call){recorder, .values = contiguous, .location = location, .compute = compute}, done,
        err);
}

bool sc_recorder_keeps_start(const sc_recorder *recorder, int parameter) {
    if ((size_t)parameter >= recorder->parameters.count) return false;
    const sc_steered_parameter *steered = &recorder->parameters.items[parameter];
    bool keeps = steered->placed && !steered->pinned.count;
    SC_EACH (const sc_block, block, &steered->steering.map)
        keeps &= !steered->steering.treatments[block->whole].stirred;
    return keeps;
}
