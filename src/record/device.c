/* The recorder's calls on tensors that stay on their GPU, one by one or together. */
#include <math.h>

#include "record/recorder_state.h"

/* Sets the call's `changed` if its tensor can be worked on where it lies. */
static sc_status find_kernels(sc_recorder_call *call, sc_dtype dtype, sc_error *err) {
    if (!call->recorder->sketching || !sc_can_sketch(dtype)) return SC_OK;
    return sc_sketcher_reaches(&call->recorder->sketcher, call->location, &call->changed, err);
}

/* Launches what the call has queued, since the program may change its tensors next. */
static sc_status run_and_launch(sc_status (*work)(void *, sc_error *), sc_recorder_call *call, bool *done,
                                sc_error *err) {
    SC_TRY(sc_recorder_run_changing(work, call, done, err));
    sc_cuda *cuda = call->recorder->sketcher.cuda;
    return cuda ? sc_cuda_launch(cuda, err) : SC_OK;
}

static sc_status write_from_device(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    SC_TRY(find_kernels(call, call->tensor->dtype, err));
    return call->changed ? sc_sketching_write(call, err) : SC_OK;
}

sc_status sc_recorder_device_tensor(sc_recorder *recorder, const char *fields, const sc_tensor *tensor,
                                    const sc_location *location, bool *done, sc_error *err) {
    return run_and_launch(write_from_device,
                          &(sc_recorder_call){recorder, fields, tensor, .location = location}, done, err);
}

static sc_status prepare(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    if (recorder->sketcher.tried_cuda || !sc_can_sketch(call->compute) ||
        !(recorder->sketching || sc_sketching_is_due(recorder)))
        return SC_OK;
    SC_TRY(sc_sketcher_reaches(&recorder->sketcher, call->location, &call->changed, err));
    if (call->changed) sc_cuda_prepare(recorder->sketcher.cuda, call->compute);
    return SC_OK;
}

sc_status sc_recorder_device_prepare(sc_recorder *recorder, sc_dtype dtype, const sc_location *location,
                                     sc_error *err) {
    return sc_recorder_run(prepare, &(sc_recorder_call){recorder, .location = location, .compute = dtype},
                           err);
}

static sc_status send_results(void *context, sc_error *err) {
    const sc_sketcher *sketcher = &((sc_recorder_call *)context)->recorder->sketcher;
    return sketcher->result_bytes ? sc_cuda_send(sketcher->cuda, sketcher->result_bytes, err) : SC_OK;
}

sc_status sc_recorder_device_send(sc_recorder *recorder, sc_error *err) {
    return sc_recorder_run(send_results, &(sc_recorder_call){recorder}, err);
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
                                fill->seed, fill->size, &fill->corner, err));
        if (fills.count > 1 &&
            fill->block.columns == sc_tensor_count(call->values)) /* the others write over it */
            SC_TRY(sc_cuda_launch(recorder->sketcher.cuda, err));
    }
    return SC_OK;
}

sc_status sc_recorder_device_stand_in(sc_recorder *recorder, int parameter, int64_t first,
                                      sc_tensor *gradient, const sc_location *location, bool *done,
                                      sc_error *err) {
    return run_and_launch(fill_on_device,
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
    return sc_recorder_run_changing(
        nudge_on_device,
        &(sc_recorder_call){recorder, .values = contiguous, .location = location, .compute = compute}, done,
        err);
}

typedef struct {
    sc_recorder_call call; /* first, so that it stands for the whole */
    int count;
    const int *parameters;
    void *const *addresses;
    const double *norms;
    bool *done;
} many;

static sc_status work_on_one(const many *all, int index, sc_error *err) {
    sc_recorder *recorder = all->call.recorder;
    int id = all->parameters[index];
    if ((size_t)id >= recorder->record.parameters.count) return SC_OK;
    sc_tensor tensor = *recorder->record.parameters.items[id].start.tensor;
    tensor.data = all->addresses[index];
    sc_location location = all->call.location ? *all->call.location : (sc_location){0};
    location.row_stride = sc_shape_last(&tensor.shape);
    location.column_stride = 1;
    sc_recorder_call call = {recorder, .tensor = &tensor, .values = &tensor,
                             .location = all->call.location ? &location : NULL, .parameter = id};
    if (sc_equal(all->call.text, "stand_in")) {
        SC_TRY((call.location ? fill_on_device : sc_recorder_fill)(&call, err));
    } else {
        sc_text fields = {.arena = &recorder->scratch};
        sc_json_open(&fields, NULL, '{');
        sc_json_put_string(&fields, "phase", all->call.text);
        sc_json_put_integer(&fields, "parameter", id);
        if (all->norms && isfinite(all->norms[index]))
            sc_json_put_number(&fields, "backward_norm", all->norms[index]);
        sc_json_close(&fields, '}');
        call.text = fields.data;
        SC_TRY((call.location ? write_from_device : sc_recorder_keep)(&call, err));
    }
    all->done[index] = call.changed || !call.location;
    return SC_OK;
}

static sc_status work_on_all(void *context, sc_error *err) {
    const many *all = context;
    for (int index = 0; index < all->count; index++) SC_TRY(work_on_one(all, index, err));
    return SC_OK;
}

sc_status sc_recorder_together(sc_recorder *recorder, const char *what, int count, const int *parameters,
                               void *const *addresses, const double *norms, const sc_location *location,
                               bool *done, sc_error *err) { // NOLINT(readability-non-const-parameter)
    many all = {{recorder, what, .location = location}, count, parameters, addresses, norms, done};
    return run_and_launch(work_on_all, &all.call, NULL, err);
}
