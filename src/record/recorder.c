#include <math.h>
#include <stdlib.h>

#include "align/weights/given.h"
#include "record/recorder_state.h"
#include "trace/index.h"

static const char *failure_path(sc_arena *arena, const sc_recorder *recorder, int rank) {
    return sc_format(arena, "%s/rank%d.failed", recorder->plan.folder, rank);
}

sc_status sc_recorder_run(sc_status (*work)(void *call, sc_error *err), sc_recorder_call *call,
                          sc_error *err) {
    sc_recorder *recorder = call->recorder;
    sc_error failure;
    sc_status status = sc_guard(work, call, &failure);
    if (status != SC_OK && err) *err = failure;
    if (status != SC_OK && status != SC_ERR_MEMORY && !recorder->failed && recorder->plan.folder) {
        const char *text = sc_format(&recorder->scratch, "%s%s%s\n%s\n", failure.file,
                                     *failure.file ? ": " : "", failure.message, failure.hint);
        (void)sc_file_write(failure_path(&recorder->scratch, recorder, recorder->rank), text, strlen(text),
                            0666, NULL);
    }
    recorder->failed |= status != SC_OK;
    sc_arena_free(&recorder->scratch);
    return status;
}

static sc_status open_sources(sc_recorder *recorder, sc_error *err) {
    sc_arena *arena = &recorder->arena;
    sc_plan *plan = &recorder->plan;
    if (plan->pins) SC_TRY(sc_pins_open(arena, plan->pins, recorder->rank, &recorder->pins, err));
    if (!plan->steer || !plan->reference) return SC_OK;
    SC_TRY(sc_trace_open(arena, plan->reference, &recorder->reference, err));
    if (!recorder->reference->steer)
        return sc_fail_at(err, SC_ERR_USAGE, plan->reference, "record the reference with `--steer` too",
                          "the reference was only watched");
    plan->stir = recorder->reference->stir;
    if (plan->resumed_after)
        SC_TRY(sc_reference_after(arena, recorder->reference, (int)plan->resumed_after, &recorder->reference,
                                  err));
    if (plan->twin && !plan->of_test) return SC_OK;
    const sc_reference *reference = sc_reference_build(arena, recorder->reference);
    recorder->placer = sc_placer_new(arena, reference);
    sc_placer_give(&recorder->placer, plan->map, recorder->world);
    recorder->treatments = sc_treatments_of(arena, reference);
    return SC_OK;
}

static sc_status open_record(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    const sc_plan *plan = &recorder->plan;
    SC_TRY(sc_plan_read(&recorder->arena, call->text, &recorder->plan, err));
    SC_TRY(sc_writer_open(&recorder->arena, plan->folder, recorder->rank, &recorder->writer, err));
    recorder->sketcher.writer = recorder->writer;
    SC_TRY(open_sources(recorder, err));
    sc_text *line = sc_writer_begin(recorder->writer, "open", NULL);
    sc_json_put_integer(line, "format", SC_TRACE_FORMAT);
    sc_json_put_string(line, "run", plan->run);
    sc_json_put_integer(line, "rank", recorder->rank);
    sc_json_put_integer(line, "world", recorder->world);
    sc_json_put_bool(line, "steer", plan->steer);
    sc_json_put_bool(line, "stir", plan->steer && plan->stir);
    sc_json_put_integer(line, "twin", plan->twin);
    if (plan->resumed_after) sc_json_put_integer(line, "resumed_after", plan->resumed_after);
    if (plan->in_fp32) sc_json_put_bool(line, "in_fp32", true);
    if (plan->map && !recorder->rank) sc_json_put_string(line, "map", plan->map);
    if (plan->of_test) sc_json_put_bool(line, "of_test", true);
    sc_json_put_bool(line, "pinned", plan->pins != NULL);
    sc_json_put_bool(line, "dropout_off", plan->dropout_off);
    if (plan->norms_frozen) sc_json_put_bool(line, "norms_frozen", true);
    if (plan->host_seeded) sc_json_put_bool(line, "host_seeded", true);
    SC_TRY(sc_writer_end(recorder->writer, err));
    return sc_sketching_follow(recorder, err);
}

sc_status sc_recorder_open(const char *plan_path, int rank, int world, sc_recorder **out, sc_error *err) {
    *out = NULL;
    sc_recorder *recorder = malloc(sizeof *recorder);
    if (!recorder) return sc_fail(err, SC_ERR_MEMORY, NULL, "out of memory");
    *recorder = (sc_recorder){.rank = rank, .world = world, .record.rank = rank, .loss_factor = 1};
    recorder->keeper = (sc_keeper){&recorder->arena, &recorder->arena};
    sc_status status = sc_recorder_run(open_record, &(sc_recorder_call){recorder, plan_path}, err);
    if (status == SC_OK)
        *out = recorder;
    else
        sc_recorder_free(recorder);
    return status;
}

void sc_recorder_free(sc_recorder *recorder) {
    if (!recorder) return;
    SC_EACH (sc_steered_parameter, steered, &recorder->parameters) sc_sketching_release(steered);
    sc_sketcher_free(&recorder->sketcher);
    sc_arena_free(&recorder->routes.arena);
    sc_arena_free(&recorder->arena);
    free(recorder);
}

static sc_status parse_fields(sc_recorder *recorder, const char *fields, sc_json **out, sc_error *err) {
    return sc_json_parse(&recorder->scratch, fields, strlen(fields), out, NULL, err);
}

/* Steering needs the modules and parameters, so the recorder reads those lines back. */
static sc_status end_and_keep(sc_recorder *recorder, const sc_text *line, sc_error *err) {
    SC_TRY(sc_writer_end(recorder->writer, err));
    sc_json *json = NULL;
    SC_TRY(sc_json_parse(&recorder->scratch, line->data, line->size, &json, NULL, err));
    const char *problem = sc_index_apply(&recorder->keeper, &recorder->own, &recorder->record, json);
    return problem ? sc_fail(err, SC_ERR_USAGE, &(sc_diag){.excerpt = line->data},
                             "the capture declared something invalid: %s", problem)
                   : SC_OK;
}

static sc_status write_event(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_json *fields = NULL;
    SC_TRY(parse_fields(call->recorder, call->text, &fields, err));
    const char *event = sc_json_string(sc_json_get(fields, "event"), "");
    /* After an optimizer's step the device is busy, and the host is not. */
    if (sc_equal(event, "cleared") || sc_equal(event, "optimizer"))
        SC_TRY(sc_sketcher_flush(&call->recorder->sketcher, err));
    sc_text *line = sc_writer_begin(call->recorder->writer, event, fields);
    if (sc_equal(event, "line"))
        sc_json_put_hash(
            line, "hash",
            sc_source_hash(call->recorder->plan.folder, sc_json_string(sc_json_get(fields, "path"), "")));
    if (sc_equal(event, "clip"))
        call->recorder->clip_margin = sc_json_number(sc_json_get(fields, "max_norm"), 0) *
                                      call->recorder->loss_factor /
                                      sc_json_number(sc_json_get(fields, "backward_norm"), NAN);
    sc_arithmetic pass;
    if (sc_arithmetic_read(fields, &pass))
        call->recorder->narrow |= pass.fp8 || sc_coarser(pass.type, SC_F32) != SC_F32;
    return sc_equal(event, "module") || sc_equal(event, "keeps_shape")
               ? end_and_keep(call->recorder, line, err)
               : sc_writer_end(call->recorder->writer, err);
}

sc_status sc_recorder_event(sc_recorder *recorder, const char *fields, sc_error *err) {
    return sc_recorder_run(write_event, &(sc_recorder_call){recorder, fields}, err);
}

const char *sc_recorder_label(sc_recorder *recorder, const sc_json *fields) {
    const sc_record *record = &recorder->record;
    uint64_t parameter = (uint64_t)sc_json_integer(sc_json_get(fields, "parameter"), -1),
             module = (uint64_t)sc_json_integer(sc_json_get(fields, "module"), -1);
    const char *name = sc_json_string(sc_json_get(fields, "slot"), "");
    if (parameter < record->parameters.count) name = record->parameters.items[parameter].name;
    if (module < record->modules.count) name = record->modules.items[module].name;
    return sc_format(&recorder->scratch, "%s:%s", sc_json_string(sc_json_get(fields, "phase"), "route"),
                     name);
}

sc_status sc_recorder_write(sc_recorder *recorder, const char *fields, const char *role,
                            const sc_tensor *tensor, sc_error *err) {
    sc_json *json = NULL;
    SC_TRY(parse_fields(recorder, fields, &json, err));
    sc_text *line = sc_writer_begin(recorder->writer, "tensor", json);
    if (role) sc_json_put_string(line, "role", role);
    if (role && !sc_json_get(json, "phase")) sc_json_put_string(line, "phase", "route");
    SC_TRY(sc_writer_put_tensor(recorder->writer, sc_recorder_label(recorder, json), tensor, err));
    SC_TRY(sc_writer_end(recorder->writer, err));
    const char *phase = sc_json_string(sc_json_get(json, "phase"), "");
    recorder->trains |= sc_equal(phase, "loss") || sc_equal(phase, "backward") || sc_equal(phase, "grad");
    return sc_keep_to_budget(recorder, err);
}

sc_status sc_recorder_keep(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    if (call->recorder->sketching) SC_TRY(sc_sketching_write(call, err));
    return call->changed ? SC_OK : sc_recorder_write(call->recorder, call->text, NULL, call->tensor, err);
}

sc_status sc_recorder_tensor(sc_recorder *recorder, const char *fields, const sc_tensor *tensor,
                             sc_error *err) {
    return sc_recorder_run(sc_recorder_keep, &(sc_recorder_call){recorder, fields, tensor}, err);
}

static sc_status write_parameter(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    sc_json *fields = NULL;
    SC_TRY(parse_fields(recorder, call->text, &fields, err));
    size_t id = (size_t)sc_json_integer(sc_json_get(fields, "id"), -1);
    sc_steered_parameter steered = {0};
    sc_tensor value = *call->tensor;
    const char *name = sc_json_string(sc_json_get(fields, "name"), "");
    steered.pinned =
        sc_pins_map(recorder->pins, &(sc_parameter){.id = (int)id, .name = name, .start.tensor = &value});
    if (steered.pinned.count) { /* the record holds the start that the run really has */
        value = sc_tensor_new(&recorder->scratch, value.dtype, &value.shape);
        memcpy(value.data, call->tensor->data, sc_tensor_bytes(&value));
        sc_pins_weights(recorder->pins, &steered.pinned, 0, &value);
    }
    SC_TRY(sc_sketcher_flush(&recorder->sketcher, err));
    sc_text *line = sc_writer_begin(recorder->writer, "parameter", fields);
    if (!sc_sketching_hold(recorder, line, &value, &steered))
        SC_TRY(sc_writer_put_tensor(recorder->writer, sc_format(&recorder->scratch, "start:%s", name), &value,
                                    err));
    SC_TRY(end_and_keep(recorder, line, err));
    if (id == recorder->parameters.count)
        SC_PUSH(&recorder->arena, &recorder->parameters, steered);
    else
        sc_sketching_release(&recorder->parameters.items[id]);
    recorder->parameters.items[id] = steered;
    return SC_OK;
}

sc_status sc_recorder_parameter(sc_recorder *recorder, const char *fields, const sc_tensor *value,
                                sc_error *err) {
    return sc_recorder_run(write_parameter, &(sc_recorder_call){recorder, fields, value}, err);
}

static sc_status write_step(void *context, sc_error *err) {
    sc_recorder *recorder = ((sc_recorder_call *)context)->recorder;
    SC_TRY(sc_sketcher_flush(&recorder->sketcher, err));
    sc_json_put_number(sc_writer_begin(recorder->writer, "step", NULL), "loss_factor", recorder->loss_factor);
    SC_TRY(sc_writer_end(recorder->writer, err));
    SC_TRY(sc_plan_bypassed_step(recorder, err));
    recorder->loss_factor = 1;
    recorder->batches = 0;
    recorder->draws = NULL;
    return sc_writer_next_step(recorder->writer, err);
}

sc_status sc_recorder_end_step(sc_recorder *recorder, sc_error *err) {
    return sc_recorder_run(write_step, &(sc_recorder_call){recorder}, err);
}

static sc_status write_close(void *context, sc_error *err) {
    sc_recorder *recorder = ((sc_recorder_call *)context)->recorder;
    if (recorder->failed)
        return sc_fail(err, SC_ERR_IO, NULL, "the record cannot be closed: part of it was not written");
    SC_TRY(sc_sketcher_flush(&recorder->sketcher, err));
    sc_cuda_settle(recorder->sketcher.cuda);
    SC_TRY(sc_sketching_close(recorder, err));
    return sc_writer_close(recorder->writer, recorder->plan.run, recorder->world, err);
}

sc_status sc_recorder_close(sc_recorder *recorder, sc_error *err) {
    return sc_recorder_run(write_close, &(sc_recorder_call){recorder}, err);
}

static sc_status find_open_rank(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    const sc_recorder *recorder = call->recorder;
    (void)err;
    for (int rank = 0; rank < recorder->world && !call->changed; rank++)
        call->changed = !sc_trace_rank_closed(recorder->plan.folder, rank) &&
                        !sc_path_exists(failure_path(&call->recorder->scratch, recorder, rank));
    return SC_OK;
}

bool sc_recorder_all_closed(const sc_recorder *recorder) {
    sc_recorder_call call = {(sc_recorder *)recorder};
    return sc_recorder_run(find_open_rank, &call, NULL) != SC_OK || !call.changed;
}
