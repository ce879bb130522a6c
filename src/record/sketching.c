/* What a recorder keeps of each tensor, in a run that is too large to record in full. */
#include <inttypes.h>

#include "align/weights/bands.h"
#include "align/weights/sketch.h"
#include "record/recorder_state.h"

/* The head of a tensor is its first values. */
static void choose_heads(sc_recorder *recorder) {
    if (!recorder->reference || !recorder->placer.reference) return;
    const sc_record *record = &recorder->reference->ranks[0];
    SC_EACH (const sc_pass, pass, &record->passes)
        SC_EACH (const int, id, &pass->random_modules)
            if (recorder->heads.count < SC_MOST_HEADS)
                *SC_TABLE_ITEM(&recorder->arena, &recorder->heads,
                               sc_hash_string(record->modules.items[*id].name), bool) = true;
}

static sc_status begin(sc_recorder *recorder, sc_error *err) {
    recorder->sketching = true;
    choose_heads(recorder);
    for (const char *name = recorder->plan.focus; name && *name; name += strcspn(name, "\n") + 1) {
        sc_table_put(&recorder->arena, &recorder->focus, sc_hash_bytes(name, strcspn(name, "\n")), recorder);
        if (!strchr(name, '\n')) break;
    }
    sc_text *line = sc_writer_begin(recorder->writer, "sketching", NULL);
    sc_json_put_integer(line, "focus_step", recorder->plan.focus_step);
    if (recorder->placer.reference)
        sc_json_put_hash(line, "against", sc_reference_key(recorder->placer.reference));
    return sc_writer_end(recorder->writer, err);
}

sc_status sc_sketching_follow(sc_recorder *recorder, sc_error *err) {
    const sc_trace *reference = recorder->reference;
    if (!reference || !reference->sketched) return SC_OK;
    bool twin_of_full = !recorder->placer.reference && recorder->rank < reference->world &&
                        !reference->ranks[recorder->rank].sketched;
    return twin_of_full ? SC_OK : begin(recorder, err);
}

bool sc_sketching_is_due(const sc_recorder *recorder) {
    const char *trace = recorder->plan.trace ? recorder->plan.trace : "";
    return recorder->plan.steer && !recorder->reference && !recorder->chose_trace &&
           (sc_starts_with(trace, "sketch") ||
            (sc_equal(trace, "auto") && sc_weights_exceed_budget(recorder)));
}

sc_status sc_sketching_choose(sc_recorder *recorder, sc_error *err) {
    bool due = sc_sketching_is_due(recorder);
    recorder->chose_trace |= !recorder->reference;
    return due ? begin(recorder, err) : SC_OK;
}

static void *entry_for_module(const sc_recorder *recorder, const sc_table *by_name, int64_t module) {
    if (!by_name->count || module < 0 || (size_t)module >= recorder->record.modules.count) return NULL;
    return sc_table_get(by_name, sc_hash_string(recorder->record.modules.items[module].name));
}

bool sc_sketching_in_focus(const sc_recorder *recorder, int64_t module) {
    return entry_for_module(recorder, &recorder->focus, module) != NULL;
}

static bool wants_head(const sc_recorder *recorder, int64_t module) {
    const bool *wanted = entry_for_module(recorder, &recorder->heads, module);
    return wanted && *wanted && sc_writer_step(recorder->writer) == 1;
}

static bool is_detailed(const sc_recorder *recorder, int64_t module) {
    return sc_writer_step(recorder->writer) == recorder->plan.focus_step &&
           sc_sketching_in_focus(recorder, module);
}

bool sc_recorder_sketches(const sc_recorder *recorder, int module) {
    return recorder->sketching && !is_detailed(recorder, module) && !wants_head(recorder, module);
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

/* The same fields, for another phase. */
static const char *with_phase(sc_recorder *recorder, const sc_json *fields, sc_moment moment) {
    sc_text text = {.arena = &recorder->scratch};
    sc_json_open(&text, NULL, '{');
    sc_json_put_string(&text, "phase", sc_moment_names[moment]);
    SC_JSON_EACH (field, fields)
        if (!sc_equal(field->key, "phase")) sc_json_put_value(&text, field->key, field);
    sc_json_close(&text, '}');
    return text.data;
}

static sc_status write_bands(sc_recorder_call *call, const sc_json *fields, const sc_sketch_order *of_all,
                             sc_error *err) {
    sc_recorder *recorder = call->recorder;
    size_t id = (size_t)sc_json_integer(sc_json_get(fields, "parameter"), -1);
    sc_sketch_order order = {
        with_phase(recorder, fields, SC_AT_BANDS), sc_format(&recorder->scratch, "bands:%s", of_all->label),
        sc_map_bands(&recorder->scratch, &of_all->keys, recorder->parameters.items[id].keyed_to,
                     &recorder->record.parameters.items[id].whole),
        SC_BAND_BUCKETS};
    if (!order.keys.count || order.keys.count > SC_CUDA_RESULT_BYTES / sizeof(sc_cuda_sketch)) return SC_OK;
    return sc_sketcher_write(&recorder->sketcher, &order, call->tensor, call->location, err);
}

static sc_status write_head(sc_recorder_call *call, const sc_json *fields, int64_t module, sc_error *err) {
    sc_recorder *recorder = call->recorder;
    sc_tensor head = {call->tensor->data,
                      call->tensor->dtype,
                      {1, {SC_MIN(sc_tensor_count(call->tensor), SC_HEAD_VALUES)}}};
    sc_sketch_order order = {with_phase(recorder, fields, SC_AT_HEAD), "head"};
    if (sc_equal(sc_json_string(sc_json_get(fields, "role"), ""), "out"))
        *(bool *)entry_for_module(recorder, &recorder->heads, module) = false;
    if (!sc_location_is_contiguous(call->tensor, call->location)) return SC_OK;
    if (call->location) return sc_sketcher_write(&recorder->sketcher, &order, &head, call->location, err);
    SC_TRY(sc_sketcher_flush(&recorder->sketcher, err));
    return sc_recorder_write(recorder, order.fields, NULL, &head, err);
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
    if (sc_equal(phase, "forward") && wants_head(recorder, module))
        SC_TRY(write_head(call, fields, module, err));
    if (module < 0)
        order.keys = keys_of_parameter(recorder, fields, tensor);
    else if (!is_detailed(recorder, module) &&
             !order_activation(recorder, fields, sc_equal(phase, "backward"), tensor, &order))
        return SC_OK;
    if (order.keys.count && sc_equal(phase, "grad") && sc_writer_step(recorder->writer) == SC_BANDED_STEP)
        SC_TRY(write_bands(call, fields, &order, err));
    bool small = call->location && sc_tensor_bytes(tensor) <= SC_LARGEST_QUEUED &&
                 sc_location_is_contiguous(tensor, call->location);
    if (order.keys.count || small)
        return sc_sketcher_write(&recorder->sketcher, &order, tensor, call->location, err);
    call->changed = false;
    return sc_sketcher_flush(&recorder->sketcher, err);
}
