/* The recorder's calls that change what a program computes. */
#include <inttypes.h>
#include <math.h>

#include "record/recorder_state.h"
#include "trace/index.h"
#include "trace/sketches.h"

/* A reference or a twin is its own measure: its pieces lie where they say. */
static sc_steering steer_alone(sc_recorder *recorder, const sc_piece *piece, bool frozen) {
    const sc_parameter *parameter = piece->parameter;
    sc_treatment *treatment = SC_NEW(&recorder->arena, sc_treatment, 1);
    *treatment = sc_treatment_of(parameter->name, &parameter->whole, piece->constant, recorder->plan.stir,
                                 recorder->reference ? recorder->reference->format : SC_TRACE_FORMAT);
    /* A frozen constant keeps its value, so a fault that the value hides does no harm. */
    frozen |= !parameter->trainable && sc_recorder_follows_format_3(recorder);
    treatment->stirred &= sc_is_float(parameter->start.tensor->dtype) && !frozen;
    return (sc_steering){sc_map_declared(&recorder->arena, 0, &parameter->whole, &parameter->start),
                         treatment};
}

static sc_status write_placed(sc_recorder *recorder, const sc_piece *piece, const sc_steering *steering,
                              sc_error *err) {
    bool stirred = false;
    SC_EACH (const sc_block, block, &steering->map) stirred |= steering->treatments[block->whole].stirred;
    sc_text *line = sc_writer_begin(recorder->writer, "placed", NULL);
    sc_json_put_integer(line, "parameter", piece->parameter->id);
    sc_json_put_bool(line, "stirred", stirred);
    sc_json_put_hash(line, "key", sc_steering_key(steering, sc_tensor_count(sc_piece_start(piece))));
    return sc_sketching_place(recorder, piece, line, err);
}

static sc_status place(void *context, sc_error *err) {
    const sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    sc_step_files files;
    if (!recorder->plan.steer) return SC_OK;
    SC_TRY(sc_writer_map(recorder->writer, &recorder->scratch, &files, err));
    SC_EACH (sc_parameter, parameter, &recorder->record.parameters)
        if (!sc_index_resolve(&parameter->start, &files))
            return sc_fail(err, SC_ERR_IO, NULL, "the record of `%s` is gone", parameter->name);
    SC_TRY(sc_sketching_choose(recorder, err));
    sc_record_blank(&recorder->scratch, &recorder->record, &(sc_bytes){0});
    SC_EACH (sc_parameter, parameter, &recorder->record.parameters) {
        const char *held = recorder->parameters.items[parameter->id].held.data;
        if (held) sc_entry_point_at(&parameter->start, held);
    }
    sc_pieces pieces = sc_pieces_of(&recorder->scratch, &recorder->own, &recorder->record);
    SC_EACH (sc_piece *, piece, &pieces) {
        const sc_steered_parameter *steered = &recorder->parameters.items[(*piece)->parameter->id];
        if (!steered->placed || (*piece)->constant || !steered->steering.map.count) continue;
        (*piece)->map = steered->steering.map; /* no second search for it */
        (*piece)->placement = SC_BY_VALUE;
    }
    if (recorder->treatments) sc_place_rank(&recorder->placer, &pieces);
    SC_EACH (sc_piece *, piece, &pieces) {
        sc_steered_parameter *steered = &recorder->parameters.items[(*piece)->parameter->id];
        if (steered->placed) continue;
        steered->placed = true;
        steered->steering = recorder->treatments ? (sc_steering){(*piece)->map, recorder->treatments}
                                                 : steer_alone(recorder, *piece, call->frozen);
        SC_TRY(write_placed(recorder, *piece, &steered->steering, err));
        if (steered->steering.map.count) sc_sketching_release(steered);
    }
    return SC_OK;
}

sc_status sc_recorder_place(sc_recorder *recorder, bool trained, sc_error *err) {
    return sc_recorder_run(place, &(sc_recorder_call){recorder, .frozen = !trained}, err);
}

sc_status sc_recorder_steered(sc_recorder_call *call, const sc_steered_parameter **out, sc_error *err) {
    const sc_recorder *recorder = call->recorder;
    size_t id = (size_t)call->parameter;
    if (id >= recorder->parameters.count || call->first < 0 ||
        call->first + sc_tensor_count(call->values) >
            sc_tensor_count(recorder->record.parameters.items[id].start.tensor))
        return sc_fail(err, SC_ERR_USAGE, NULL,
                       "the capture steered elements that parameter %d does not have", call->parameter);
    *out = &recorder->parameters.items[id];
    return (*out)->placed ? SC_OK : place(call, err);
}

static sc_status start(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    const sc_steered_parameter *steered = NULL;
    SC_TRY(sc_recorder_steered(call, &steered, err));
    call->changed = sc_pins_weights(call->recorder->pins, &steered->pinned, call->first, call->values);
    if (sc_is_float(call->values->dtype) && !call->frozen)
        call->changed |= sc_stir(&steered->steering, call->first, call->values);
    return SC_OK;
}

sc_status sc_recorder_run_changing(sc_status (*work)(void *, sc_error *), sc_recorder_call *call,
                                   bool *changed, sc_error *err) {
    sc_status status = sc_recorder_run(work, call, err);
    if (changed) *changed = call->changed;
    return status;
}

sc_status sc_recorder_start(sc_recorder *recorder, int parameter, int64_t first, sc_tensor *values,
                            bool *changed, sc_error *err) {
    return sc_recorder_run_changing(
        start, &(sc_recorder_call){recorder, .values = values, .parameter = parameter, .first = first},
        changed, err);
}

sc_status sc_recorder_pin(sc_recorder *recorder, int parameter, int64_t first, sc_tensor *values,
                          bool *changed, sc_error *err) {
    sc_recorder_call call = {recorder, .values = values, .parameter = parameter, .first = first,
                             .frozen = true};
    return sc_recorder_run_changing(start, &call, changed, err);
}

sc_status sc_recorder_fill(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    const sc_steered_parameter *steered = NULL;
    SC_TRY(sc_recorder_steered(call, &steered, err));
    int step = (int)call->recorder->plan.resumed_after + sc_writer_step(call->recorder->writer);
    if (call->recorder->plan.steer) sc_stand_in(&steered->steering, step, call->first, call->values);
    return SC_OK;
}

sc_status sc_recorder_stand_in(sc_recorder *recorder, int parameter, int64_t first, sc_tensor *gradient,
                               sc_error *err) {
    return sc_recorder_run(
        sc_recorder_fill,
        &(sc_recorder_call){recorder, .values = gradient, .parameter = parameter, .first = first}, err);
}

bool sc_recorder_joins(const sc_recorder *recorder) {
    return recorder->reference ? recorder->treatments && sc_can_be_resumed(recorder->reference)
                               : recorder->plan.seams > 0;
}

bool sc_recorder_follows_format_3(const sc_recorder *recorder) {
    return !recorder->reference || recorder->reference->format > 2;
}

bool sc_recorder_follows_frozen(const sc_recorder *recorder) {
    return !recorder->reference || recorder->reference->is_fed;
}

/* A norm that is a little under the threshold will pass it sooner or later, so the clip is made to act now.
 * The ranks of a parallel reference each know a part of the norm, and could not agree on a factor. */
static double last_factor(sc_recorder *recorder) {
    double needed = SC_CLIP_EXCESS * recorder->clip_margin;
    bool enlarges = recorder->world == 1 && !recorder->reference && needed > 1 && needed <= SC_LARGEST_LOSS;
    if (!recorder->last_factor) recorder->last_factor = enlarges ? exp2(ceil(log2(needed))) : 1;
    return recorder->last_factor;
}

double sc_recorder_loss_factor(sc_recorder *recorder, sc_dtype compute, bool loss_scaled) {
    /* Exact in bf16. Below 1, so that a twin does not overflow where the reference did not. */
    static const double odd_factors[] = {0.6875, 0.8125, 0.59375, 0.90625};
    const sc_plan *plan = &recorder->plan;
    int step = sc_writer_step(recorder->writer);
    if (!plan->steer) return 1;
    double idle = compute != SC_F16 ? SC_IDLE_LOSS : loss_scaled ? SC_IDLE_LOSS_SCALED : SC_IDLE_LOSS_FP16;
    recorder->loss_factor = step != plan->steps ? idle : compute == SC_F16 ? 1 : last_factor(recorder);
    const sc_trace *reference = recorder->reference;
    /* Any type can take fp16's factor, and a clip that it leaves acting then acts in both runs. */
    if (reference && step <= sc_steps_taken(reference) &&
        (sc_trace_compute(reference) == compute || sc_trace_compute(reference) == SC_F16 ||
         sc_trace_step(reference, 0, step)->loss_factor > 1))
        recorder->loss_factor = sc_trace_step(reference, 0, step)->loss_factor;
    if (plan->twin) recorder->loss_factor *= odd_factors[(size_t)(plan->twin - 1) % SC_COUNT(odd_factors)];
    return recorder->loss_factor;
}

void sc_recorder_nudge(sc_recorder *recorder, sc_tensor *activation, sc_dtype compute) {
    if (!recorder->plan.twin || !sc_is_float(activation->dtype)) return;
    /* The same on every rank, so that copies stay copies. */
    uint64_t seed = sc_hash_pair((uint64_t)recorder->plan.twin, recorder->nudges++);
    double roundoff = sc_dtypes[sc_coarser(activation->dtype, compute)].roundoff;
    for (int64_t i = 0, count = sc_tensor_count(activation); i < count; i++) {
        double value = sc_tensor_at(activation, i);
        if (value == 0 || !isfinite(value)) continue;
        double unit = ldexp(2 * roundoff, ilogb(value));
        sc_store(activation->data, activation->dtype, i,
                 sc_mix(seed + (uint64_t)i) & 1 ? value + unit : value - unit);
    }
}

int64_t sc_recorder_batch_width(const sc_recorder *recorder) {
    return sc_pins_width(recorder->pins, sc_writer_step(recorder->writer), recorder->batches);
}

static sc_status batch(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    call->changed =
        sc_pins_batch(recorder->pins, sc_writer_step(recorder->writer), recorder->batches++, call->values);
    return sc_recorder_write(recorder, call->text, NULL, call->values, err);
}

sc_status sc_recorder_batch(sc_recorder *recorder, const char *fields, sc_tensor *values, bool *changed,
                            sc_error *err) {
    return sc_recorder_run_changing(batch, &(sc_recorder_call){recorder, fields, .values = values}, changed,
                                    err);
}

static sc_status route(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    int64_t replayed =
        sc_replay_routes(&recorder->routes, recorder->reference, sc_writer_step(recorder->writer),
                         call->tensor, call->features, call->values, call->compute);
    call->changed = replayed > 0;
    if (replayed) {
        sc_json_put_integer(sc_writer_begin(recorder->writer, "replayed", NULL), "choices", replayed);
        SC_TRY(sc_writer_end(recorder->writer, err));
    }
    SC_TRY(sc_recorder_write(recorder, call->text, "scores", call->tensor, err));
    SC_TRY(sc_recorder_write(recorder, call->text, "features", call->features, err));
    return sc_recorder_write(recorder, call->text, "choices", call->values, err);
}

sc_status sc_recorder_route(sc_recorder *recorder, const char *fields, const sc_tensor *scores,
                            const sc_tensor *features, sc_tensor *choices, sc_dtype compute, bool *changed,
                            sc_error *err) {
    return sc_recorder_run_changing(
        route, &(sc_recorder_call){recorder, fields, scores, features, choices, .compute = compute}, changed,
        err);
}

static sc_status draw(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    const sc_trace *reference = recorder->reference;
    sc_json *fields = NULL;
    SC_TRY(sc_json_parse(&recorder->scratch, call->text, strlen(call->text), &fields, NULL, err));
    /* Rounding can tip a sampler's choice, and a twin with other samples would measure nothing. */
    bool follows = recorder->plan.replay_draws || (recorder->plan.twin && !sc_json_get(fields, "pass"));
    if (follows && reference && reference->steps) {
        if (!recorder->draws)
            recorder->draws = sc_draws_of(&recorder->arena, reference, sc_writer_step(recorder->writer));
        const sc_draw own = {sc_json_string(sc_json_get(fields, "slot"), ""), call->tensor, call->values};
        call->changed = sc_draws_replay(recorder->draws, &own, sc_pins_data_rank(recorder->pins));
    }
    SC_TRY(sc_recorder_write(recorder, call->text, "in", call->tensor, err));
    return sc_recorder_write(recorder, call->text, "out", call->values, err);
}

sc_status sc_recorder_draw(sc_recorder *recorder, const char *fields, const sc_tensor *samples,
                           sc_tensor *values, bool *changed, sc_error *err) {
    return sc_recorder_run_changing(draw, &(sc_recorder_call){recorder, fields, samples, .values = values},
                                    changed, err);
}

static sc_status write_settings(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    (void)err;
    const sc_json *settings =
        sc_pins_settings(recorder->pins, call->text, call->parameter, sc_writer_step(recorder->writer));
    sc_text json = {.arena = &recorder->arena};
    if (settings) sc_json_put_value(&json, NULL, settings);
    call->text = json.data;
    return SC_OK;
}

const char *sc_recorder_pinned(sc_recorder *recorder, const char *what, int id) {
    sc_recorder_call call = {recorder, what, .parameter = id};
    return sc_recorder_run(write_settings, &call, NULL) == SC_OK ? call.text : NULL;
}
