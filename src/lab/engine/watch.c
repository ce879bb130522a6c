#include "lab/engine/watch.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "record/recorder.h"
#include "trace/replica_log.h"

enum { FIELDS_BYTES = 1024, BYTES_PER_ID = 12 };

typedef struct sc_watch {
    const sc_plan *plan;
    sc_recorder *recorder;
    sc_replica_log *replicas;
    sc_arena pins;
    sc_error error;
    bool open, leading_in;
    int64_t steps;
    int passes, calls;
    char *fields; /* the JSON of the event being written */
    size_t size, capacity;
    uint16_t *narrowed; /* a tensor in its 16-bit type */
} sc_watch;

static void release(void *context) {
    sc_watch *watch = context;
    if (watch->recorder) sc_recorder_free(watch->recorder);
    sc_replica_log_free(watch->replicas);
    sc_arena_free(&watch->pins);
}

void sc_watch_attach(sc_arena *arena, sc_rank *rank, const sc_plan *plan) {
    const sc_engine_config *config = rank->config;
    sc_watch *watch = rank->watch = SC_NEW(arena, sc_watch, 1);
    watch->plan = plan;
    watch->capacity = FIELDS_BYTES + BYTES_PER_ID * rank->weights.count;
    watch->fields = SC_NEW(arena, char, watch->capacity);
    int64_t widest = SC_MAX(SC_MAX(3 * config->hidden, config->ffn_hidden), rank->model.logits.columns);
    int64_t largest = SC_MAX(rank->model.logits.rows * widest, rank->values.columns);
    if (config->dtype != rank->storage) watch->narrowed = SC_NEW(arena, uint16_t, largest);
    sc_arena_defer(arena, release, watch);
}

const sc_error *sc_watch_error(const sc_rank *rank) {
    return rank->watch && rank->watch->error.status != SC_OK ? &rank->watch->error : NULL;
}

bool sc_watch_satisfied(const sc_rank *rank) {
    return rank->watch && rank->watch->plan->stop && !rank->watch->open && !rank->watch->leading_in;
}

static bool recording(const sc_rank *rank) { return rank->watch && rank->watch->open && rank->training; }

static bool keep(sc_watch *watch, sc_status status) {
    if (status != SC_OK) {
        watch->error.status = status;
        watch->open = false;
    }
    return watch->open;
}

/* Runs a recorder call unless an earlier one failed. */
#define ATTEMPT(watch, call) ((watch)->open && keep(watch, call))

/* Appends to the fields. All text in them is the engine's own, and needs no escaping. */
SC_PRINTF(2, 3) static void say(sc_watch *watch, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(watch->fields + watch->size, watch->capacity - watch->size, format, arguments);
    va_end(arguments);
    watch->size = SC_MIN(watch->size + (size_t)SC_MAX(length, 0), watch->capacity - 1);
}

static const char *take_fields(sc_watch *watch) {
    watch->size = 0;
    return watch->fields;
}

static void send_event(sc_watch *watch) {
    const char *fields = take_fields(watch);
    (void)ATTEMPT(watch, sc_recorder_event(watch->recorder, fields, &watch->error));
}

static void send_tensor(sc_watch *watch, sc_tensor tensor) {
    const char *fields = take_fields(watch);
    (void)ATTEMPT(watch, sc_recorder_tensor(watch->recorder, fields, &tensor, &watch->error));
}

typedef struct {
    sc_arena *arena;
    const char *text;
    sc_json *value;
} pin_job;

static sc_status parse_pin(void *context, sc_error *err) {
    pin_job *job = context;
    return sc_json_parse(job->arena, job->text, strlen(job->text), &job->value, NULL, err);
}

static const sc_json *pinned(sc_watch *watch, const char *what, int id) {
    pin_job job = {&watch->pins, watch->open ? sc_recorder_pinned(watch->recorder, what, id) : NULL};
    return job.text && ATTEMPT(watch, sc_guard(parse_pin, &job, &watch->error)) ? job.value : NULL;
}

/* The values in the type that the run computes in, as a GPU would hold them. */
static sc_tensor as_computed(const sc_rank *rank, sc_mat values, sc_shape shape) {
    sc_dtype dtype = rank->config->dtype;
    if (dtype == values.storage) return (sc_tensor){values.data, dtype, shape};
    const float *wide = sc_mat_at(values, 0, 0);
    uint16_t *narrowed = rank->watch->narrowed;
    for (int64_t i = 0; i < sc_mat_count(values); i++)
        narrowed[i] = dtype == SC_BF16 ? sc_f32_to_bf16(wide[i]) : sc_f32_to_f16(wide[i]);
    return (sc_tensor){narrowed, dtype, shape};
}

static void copy_back(sc_mat values, const sc_tensor *tensor) {
    for (int64_t i = 0; tensor->data != values.data && i < sc_mat_count(values); i++)
        sc_mat_set(values, 0, i, sc_tensor_at(tensor, i));
}

static sc_shape weight_shape(const sc_weight *weight) {
    if (weight->vector) return (sc_shape){1, {weight->value.columns}};
    return (sc_shape){2, {weight->value.rows, weight->value.columns}};
}

static sc_tensor weight_tensor(const sc_rank *rank, const sc_weight *weight) {
    return as_computed(rank, weight->value, weight_shape(weight));
}

static sc_tensor activation_tensor(const sc_rank *rank, sc_mat values) {
    int64_t batch = rank->config->micro_batch;
    return as_computed(rank, values, (sc_shape){3, {values.rows / batch, batch, values.columns}});
}

static void declare_part(sc_watch *watch, sc_part *part) {
    if (part->setting_name) {
        const sc_json *pin = sc_json_get(pinned(watch, "module", part->id), part->setting_name);
        part->setting = sc_json_number(pin, part->setting);
        if (watch->plan->dropout_off && !part->weight) part->setting = 0;
    }
    say(watch,
        "{\"event\":\"module\",\"id\":%d,\"name\":\"%s\",\"class\":\"%s\",\"parent\":%d,\"parameters\":[",
        part->id, part->name, part->class_name, part->parent);
    if (part->weight) say(watch, "%d", part->weight->id);
    if (part->bias) say(watch, ",%d", part->bias->id);
    say(watch, "],\"settings\":{");
    if (part->setting_name) say(watch, "\"%s\":%.17g", part->setting_name, part->setting);
    say(watch, "}}");
    send_event(watch);
}

static void declare_weight(const sc_rank *rank, const sc_weight *weight) {
    sc_watch *watch = rank->watch;
    say(watch, "{\"id\":%d,\"name\":\"%s\",\"trainable\":true", weight->id, weight->name);
    if (weight->cut != SC_WHOLE)
        say(watch, ",\"split\":{\"axis\":%d,\"index\":%d,\"count\":%d,\"stride\":1}",
            weight->cut == SC_BY_COLUMNS && !weight->vector, rank->tp.index, rank->tp.size);
    say(watch, "}");
    const char *fields = take_fields(watch);
    sc_tensor value = weight_tensor(rank, weight);
    (void)ATTEMPT(watch, sc_recorder_parameter(watch->recorder, fields, &value, &watch->error));
}

static void start_weight(const sc_rank *rank, const sc_weight *weight) {
    sc_watch *watch = rank->watch;
    sc_tensor value = weight_tensor(rank, weight);
    bool changed = false;
    if (ATTEMPT(watch, sc_recorder_start(watch->recorder, weight->id, 0, &value, &changed, &watch->error)) &&
        changed)
        copy_back(weight->value, &value);
}

static void record_weights(const sc_rank *rank) {
    SC_EACH (sc_weight *, weight, &rank->weights) {
        say(rank->watch, "{\"phase\":\"weight\",\"parameter\":%d}", (*weight)->id);
        send_tensor(rank->watch, weight_tensor(rank, *weight));
    }
}

/* Padding is always the end of a shard, so the first masked row says it all. */
static void mask_padding(sc_rank *rank) {
    sc_model *model = &rank->model;
    SC_JSON_EACH (range, sc_json_get(pinned(rank->watch, "padding", model->output->weight->id), "masked")) {
        int64_t first = sc_json_integer(sc_json_first(range), model->live_logits);
        model->live_logits = SC_MAX(0, SC_MIN(model->live_logits, first));
    }
}

static void begin_record(sc_rank *rank) {
    sc_watch *watch = rank->watch;
    watch->leading_in = false;
    watch->open = true;
    if (!keep(watch, sc_recorder_open(rank->config->plan, rank->world.index, rank->world.size,
                                      &watch->recorder, &watch->error)))
        return;
    say(watch, "{\"event\":\"program\",\"framework\":\"shardcheck\",\"version\":\"%s\",\"device\":\"cpu\"}",
        sc_version());
    send_event(watch);
    if (rank->updates) {
        say(watch, "{\"event\":\"lead_in\",\"steps\":%lld,\"moved\":%s}", (long long)rank->updates,
            watch->plan->steer ? "false" : "true");
        send_event(watch);
    }
    SC_EACH (sc_part *, part, &rank->parts) declare_part(watch, *part);
    for (int64_t layer = 0; layer < rank->config->layers; layer++) {
        say(watch, "{\"event\":\"keeps_shape\",\"module\":%d}", rank->model.layers[layer].part->id);
        send_event(watch);
    }
    SC_EACH (sc_weight *, weight, &rank->weights) declare_weight(rank, *weight);
    if (watch->plan->steer) (void)ATTEMPT(watch, sc_recorder_place(watch->recorder, true, &watch->error));
    SC_EACH (sc_weight *, weight, &rank->weights) start_weight(rank, *weight);
    mask_padding(rank);
    record_weights(rank);
}

static void hash_replicas(sc_rank *rank) {
    sc_watch *watch = rank->watch;
    if (watch->error.status != SC_OK || !sc_replica_log_due(watch->replicas, rank->updates)) return;
    SC_EACH (sc_weight *, listed, &rank->weights) {
        const sc_weight *weight = *listed;
        const sc_tensor values = {
            weight->value.data, weight->value.storage, {1, {sc_mat_count(weight->value)}}};
        int first_copy = weight->cut == SC_WHOLE ? 0 : rank->tp.index;
        (void)keep(watch,
                   sc_replica_log_weight(watch->replicas, weight->name, first_copy, &values, &watch->error));
        if (watch->error.status != SC_OK) return;
    }
    (void)keep(watch, sc_replica_log_end_reading(watch->replicas, rank->updates, &watch->error));
}

void sc_watch_begin(sc_rank *rank) {
    sc_watch *watch = rank->watch;
    if (!watch) return;
    if (watch->plan->watch_replicas) {
        (void)keep(watch, sc_replica_log_open(rank->config->plan, rank->world.index, rank->world.size,
                                              &watch->replicas, &watch->error));
        hash_replicas(rank);
    } else if (watch->plan->from_step == SC_EPOCH_END) {
        (void)keep(watch,
                   sc_refuse(&watch->error, "give `--from-step` a number", "the built-in GPT has no epochs"));
    } else if (watch->plan->from_step > 1) {
        watch->leading_in = true;
    } else {
        begin_record(rank);
    }
}

static bool holds_weights(const sc_rank *rank) {
    return rank->watch && rank->watch->leading_in && rank->watch->plan->steer;
}

static void end_unrecorded_step(sc_rank *rank) {
    const sc_watch *watch = rank->watch;
    if (watch->replicas) hash_replicas(rank);
    if (!watch->leading_in || rank->updates + 1 < watch->plan->from_step) return;
    begin_record(rank);
    if (watch->plan->steer) sc_mat_copy(rank->masters, rank->values);
}

void sc_watch_end(sc_rank *rank) {
    sc_watch *watch = rank->watch;
    if (watch && watch->leading_in)
        (void)keep(watch,
                   sc_refuse(&watch->error, "lower `--from-step`, or raise `--train-iters`",
                             "the job ended before optimizer step %lld", (long long)watch->plan->from_step));
    if (watch && ATTEMPT(watch, sc_recorder_close(watch->recorder, &watch->error))) watch->open = false;
}

static void send_ids(const sc_rank *rank, sc_tensor ids) {
    sc_watch *watch = rank->watch;
    const char *fields = take_fields(watch);
    bool changed = false;
    (void)ATTEMPT(watch, sc_recorder_batch(watch->recorder, fields, &ids, &changed, &watch->error));
}

void sc_watch_batch(sc_rank *rank, sc_batch *batch) {
    if (!recording(rank)) return;
    const sc_engine_config *config = rank->config;
    sc_watch *watch = rank->watch;
    sc_shape shape = {2, {config->micro_batch, config->sequence}};
    batch->pass = watch->passes++;
    say(watch, "{\"event\":\"pass\",\"pass\":%d,\"training\":true,\"compute\":\"%s\"}", batch->pass,
        sc_dtypes[config->dtype].label);
    send_event(watch);
    say(watch, "{\"phase\":\"input\",\"pass\":%d,\"slot\":\"0\"}", batch->pass);
    send_ids(rank, (sc_tensor){batch->tokens, SC_I64, shape});
    say(watch,
        "{\"phase\":\"label\",\"pass\":%d,\"slot\":\"cross_entropy\",\"classes\":%lld,"
        "\"settings\":{\"label_smoothing\":%.17g}}",
        batch->pass, (long long)config->padded_vocab, config->label_smoothing);
    send_ids(rank, (sc_tensor){batch->labels, SC_I64, shape});
}

static void record_activation(const sc_rank *rank, const sc_part *part, const char *phase, const char *role,
                              sc_mat values) {
    if (!recording(rank)) return;
    say(rank->watch, "{\"phase\":\"%s\",\"pass\":%d,\"module\":%d,\"call\":%d,\"role\":\"%s\"}", phase,
        rank->batch->pass, part->id, part->call, role);
    send_tensor(rank->watch, activation_tensor(rank, values));
}

void sc_watch_call(sc_rank *rank, sc_part *part) {
    if (recording(rank)) part->call = rank->watch->calls++;
}

void sc_watch_input(sc_rank *rank, sc_part *part, sc_mat input) {
    sc_watch_call(rank, part);
    record_activation(rank, part, "forward", "in", input);
}

void sc_watch_random(sc_rank *rank, const sc_part *part) {
    if (!recording(rank)) return;
    say(rank->watch, "{\"event\":\"random\",\"pass\":%d,\"module\":%d}", rank->batch->pass, part->id);
    send_event(rank->watch);
}

void sc_watch_output(sc_rank *rank, const sc_part *part, sc_mat output) {
    if (recording(rank) && rank->watch->plan->twin && part == rank->model.words) {
        sc_tensor tensor = activation_tensor(rank, output);
        sc_recorder_nudge(rank->watch->recorder, &tensor, tensor.dtype);
        copy_back(output, &tensor);
    }
    record_activation(rank, part, "forward", "out", output);
}

bool sc_watch_bypasses(sc_rank *rank, const sc_part *part) {
    if (!recording(rank) || !sc_recorder_bypasses(rank->watch->recorder, part->id)) return false;
    if (rank->in_backward) return true;
    say(rank->watch, "{\"event\":\"bypassed\",\"module\":%d,\"streams\":1%s}", part->id,
        rank->layer ? ",\"direct\":true" : "");
    send_event(rank->watch);
    return true;
}

void sc_watch_output_grad(sc_rank *rank, const sc_part *part, sc_mat grad) {
    record_activation(rank, part, "backward", "out", grad);
}

void sc_watch_input_grad(sc_rank *rank, const sc_part *part, sc_mat grad) {
    record_activation(rank, part, "backward", "in", grad);
}

double sc_watch_loss(sc_rank *rank, double loss) {
    if (!recording(rank)) return 1;
    sc_watch *watch = rank->watch;
    bool scaled = rank->config->dtype == SC_F16;
    double value = 0;
    sc_store(&value, rank->storage, 0, loss * rank->loss_scale);
    say(watch, "{\"phase\":\"loss\"");
    if (scaled) say(watch, ",\"scale\":%.17g", rank->loss_scale);
    say(watch, "}");
    send_tensor(watch, (sc_tensor){&value, rank->storage});
    return sc_recorder_loss_factor(watch->recorder, rank->config->dtype, scaled);
}

void sc_watch_overflow(sc_rank *rank) {
    if (!recording(rank)) return;
    say(rank->watch, "{\"event\":\"cleared\",\"overflow\":true}");
    send_event(rank->watch);
}

static void pin_hyper(sc_watch *watch, sc_weight *weight) {
    const sc_json *pin = pinned(watch, "parameter", weight->id),
                  *betas = sc_json_first(sc_json_get(pin, "betas"));
    sc_hyper *hyper = &weight->hyper;
    hyper->lr = sc_json_number(sc_json_get(pin, "lr"), hyper->lr);
    hyper->weight_decay = sc_json_number(sc_json_get(pin, "weight_decay"), hyper->weight_decay);
    hyper->epsilon = sc_json_number(sc_json_get(pin, "eps"), hyper->epsilon);
    hyper->beta1 = sc_json_number(betas ? betas : sc_json_get(pin, "momentum"), hyper->beta1);
    hyper->beta2 = sc_json_number(betas ? betas->next : NULL, hyper->beta2);
}

/* Vectors form one group of the optimizer, and matrices, which decay, the other. */
static void record_group(const sc_rank *rank, bool vectors) {
    sc_watch *watch = rank->watch;
    bool adam = rank->config->optimizer == SC_OPTIMIZER_ADAM;
    const sc_hyper *hyper = NULL;
    SC_EACH (sc_weight *, weight, &rank->weights) {
        if ((*weight)->vector != vectors) continue;
        say(watch, "%s%d", hyper ? "," : "{\"event\":\"optimizer\",\"parameters\":[", (*weight)->id);
        hyper = &(*weight)->hyper;
    }
    if (!hyper) return;
    say(watch, "],\"class\":\"%s\",\"dtype\":\"%s\",\"settings\":{\"lr\":%.17g,\"weight_decay\":%.17g,",
        adam ? "AdamW" : "SGD", sc_dtypes[rank->storage].label, hyper->lr, hyper->weight_decay);
    if (adam)
        say(watch, "\"betas\":[%.17g,%.17g],\"eps\":%.17g}}", hyper->beta1, hyper->beta2, hyper->epsilon);
    else
        say(watch, "\"momentum\":%.17g}}", hyper->beta1);
    send_event(watch);
}

void sc_watch_optimizer(sc_rank *rank, double norm) {
    if (holds_weights(rank))
        SC_EACH (sc_weight *, weight, &rank->weights) (*weight)->hyper.lr = (*weight)->hyper.weight_decay = 0;
    if (!recording(rank)) return;
    sc_watch *watch = rank->watch;
    const sc_json *clip = pinned(watch, "clip", 0);
    rank->clip = sc_json_number(clip, sc_json_number(sc_json_get(clip, "max_norm"), rank->clip));
    if (rank->clip > 0 && isfinite(rank->clip)) {
        say(watch, "{\"event\":\"clip\",\"max_norm\":%.17g", rank->clip);
        if (isfinite(norm)) say(watch, ",\"backward_norm\":%.17g", norm);
        say(watch, "}");
        send_event(watch);
    }
    SC_EACH (sc_weight *, weight, &rank->weights) pin_hyper(watch, *weight);
    record_group(rank, false);
    record_group(rank, true);
}

void sc_watch_grad(sc_rank *rank, const sc_weight *weight, double *factor) {
    if (holds_weights(rank)) {
        sc_mat_clear(weight->grad);
        *factor = 1;
    }
    if (!recording(rank)) return;
    sc_watch *watch = rank->watch;
    double norm = sqrt(sc_mat_squares(rank->threads, sc_mat_flat(weight->grad))) / rank->loss_scale;
    sc_mat_scale(weight->grad, *factor);
    *factor = 1;
    sc_tensor grad = {weight->grad.data, rank->storage, weight_shape(weight)};
    say(watch, "{\"phase\":\"grad\",\"parameter\":%d", weight->id);
    if (isfinite(norm)) say(watch, ",\"backward_norm\":%.17g", norm);
    say(watch, "}");
    send_tensor(watch, grad);
    if (watch->plan->steer)
        (void)ATTEMPT(watch, sc_recorder_stand_in(watch->recorder, weight->id, 0, &grad, &watch->error));
}

void sc_watch_step(sc_rank *rank) {
    sc_watch *watch = rank->watch;
    if (!recording(rank)) {
        if (watch) end_unrecorded_step(rank);
        return;
    }
    if (!ATTEMPT(watch, sc_recorder_end_step(watch->recorder, &watch->error))) return;
    record_weights(rank);
    if (++watch->steps >= sc_recorder_last_step(watch->recorder)) sc_watch_end(rank);
}
