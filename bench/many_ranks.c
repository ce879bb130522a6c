/* Writes the traces of a simulated job, for bench/many_ranks.py: many_ranks FOLDER LAYERS ROWS [REFERENCE
 * REPLICAS [FAULTY_RANK]]
 *
 * With 80 layers the model has the 720 weights of a 70B Llama, only narrower: a sketch's size does not depend
 * on its tensor's. The test is 8 tensor-parallel ranks by 8 stages by REPLICAS. Both go through the real
 * recorder. A rank takes 3 MB, so past 16 replicas the stages without a batch link to the first one's
 * tensors. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"
#include "record/recorder.h"
#include "trace/plan.h"
#include "trace/trace.h"

enum { WIDTH = 256, SHARDS = 8, STAGES = 8, STEPS = 3, LENGTH = 32, READINGS = 2 * STEPS + 1 };
enum { RECORDED_REPLICAS = 16 };

static const struct {
    const char *name;
    int split_axis; /* -1: a norm's weight, on every rank of the stage */
} weights[] = {{"attention_norm", -1}, {"q", 0},    {"k", 0},  {"v", 0},   {"out", 1},
               {"mlp_norm", -1},       {"gate", 0}, {"up", 0}, {"down", 1}};
enum { EACH_LAYER = SC_COUNT(weights) };

typedef struct {
    sc_arena arena;
    const char *folder, *plan;
    int shards, stages, replicas, shard, stage, count, rows, faulty_rank;
    sc_tensor
        *readings; /* of each weight: its value before each step and after the last, then its gradients */
    sc_recorder *recorder;
} job;

static sc_error error;

static void must(sc_status status) {
    if (status == SC_OK) return;
    fprintf(stderr, "%s: %s\n", error.file, error.message);
    exit(1);
}

static int whole_of(const job *j, int id) { return j->stage * j->count + id; }

static int rank_of(const job *j, int replica) {
    return (j->stage * j->replicas + replica) * j->shards + j->shard;
}

static const char *name_of(job *j, int id) {
    return sc_format(&j->arena, "layers.%d.%s", whole_of(j, id) / EACH_LAYER, weights[id % EACH_LAYER].name);
}

static sc_tensor reading_of(job *j, int id, int reading) {
    int axis = weights[id % EACH_LAYER].split_axis;
    int64_t size[2] = {axis < 0 ? 1 : WIDTH, WIDTH}, first[2] = {0, 0};
    if (axis >= 0) size[axis] /= j->shards, first[axis] = j->shard * size[axis];
    uint16_t *values = SC_NEW(&j->arena, uint16_t, size[0] * size[1]);
    uint64_t seed = sc_hash_pair((uint64_t)whole_of(j, id), (uint64_t)reading);
    for (int64_t i = 0; i < size[0] * size[1]; i++) {
        uint64_t place = (uint64_t)((first[0] + i / size[1]) * WIDTH + first[1] + i % size[1]);
        values[i] =
            sc_f32_to_bf16(axis < 0 && !reading ? 1 : (float)(int16_t)sc_mix(seed + place) * 0x1p-20F);
    }
    return (sc_tensor){values, SC_BF16,
                       axis < 0 ? (sc_shape){1, {WIDTH}} : (sc_shape){2, {size[0], size[1]}}};
}

#define FIELDS(...) sc_format(&j->arena, __VA_ARGS__)

static void record_parameters(job *j, const char *phase, int reading) {
    for (int id = 0; id < j->count; id++)
        must(sc_recorder_tensor(j->recorder, FIELDS("{'phase': '%s', 'parameter': %d}", phase, id),
                                &j->readings[id * READINGS + reading], &error));
}

static void record_step(job *j, int step, int replica) {
    int64_t rows = j->rows / j->replicas, *tokens = SC_NEW(&j->arena, int64_t, rows *LENGTH);
    float outputs[WIDTH], loss = 1;
    for (int i = 0; i < rows * LENGTH; i++)
        tokens[i] = (int64_t)(sc_hash_pair(step, replica * rows * LENGTH + i) % 1000);
    record_parameters(j, "weight", step);
    must(sc_recorder_event(j->recorder,
                           FIELDS("{'event': 'pass', 'pass': %d, 'training': true, 'compute': 'bf16'}", step),
                           &error));
    if (j->stage == 0)
        must(sc_recorder_batch(j->recorder, FIELDS("{'phase': 'input', 'pass': %d, 'slot': '0'}", step),
                               &(sc_tensor){tokens, SC_I64, {2, {rows, LENGTH}}}, NULL, &error));
    for (int call = 0; call <= j->count + 1;
         call++) { /* each module's output, the root's, and its gradient */
        for (int i = 0; i < WIDTH; i++) outputs[i] = (float)(i + WIDTH * (call + step * 1000 + replica));
        must(sc_recorder_tensor(j->recorder,
                                FIELDS("{'phase': '%s', 'pass': %d, 'module': %d, 'call': %d, 'role': 'out'}",
                                       call > j->count ? "backward" : "forward", step,
                                       call < j->count ? call + 1 : 0, step * 1000 + SC_MIN(call, j->count)),
                                &(sc_tensor){outputs, SC_F32, {2, {1, WIDTH}}}, &error));
    }
    if (j->stage == j->stages - 1)
        must(sc_recorder_tensor(j->recorder, "{'phase': 'loss'}", &(sc_tensor){&loss, SC_F32, {0}}, &error));
    record_parameters(j, "grad", rank_of(j, replica) == j->faulty_rank ? 0 : STEPS + 1 + step);
    const char *ids = "0";
    for (int id = 1; id < j->count; id++) ids = FIELDS("%s, %d", ids, id);
    must(sc_recorder_event(j->recorder,
                           FIELDS("{'event': 'optimizer', 'class': 'SGD', 'dtype': 'bf16', 'settings': "
                                  "{'lr': 1}, 'parameters': [%s]}",
                                  ids),
                           &error));
    must(sc_recorder_end_step(j->recorder, &error));
}

static void record_rank(job *j, int replica) {
    int rank = rank_of(j, replica);
    must(sc_recorder_open(j->plan, rank, j->shards * j->stages * j->replicas, &j->recorder, &error));
    must(sc_recorder_event(
        j->recorder, "{'event': 'module', 'id': 0, 'name': '', 'class': 'Model', 'parent': -1}", &error));
    for (int id = 0; id < j->count; id++) {
        must(sc_recorder_parameter(
            j->recorder, FIELDS("{'id': %d, 'name': '%s.weight', 'trainable': true}", id, name_of(j, id)),
            &j->readings[(size_t)id * READINGS], &error));
        must(sc_recorder_event(j->recorder,
                               FIELDS("{'event': 'module', 'id': %d, 'name': '%s', 'class': 'Layer', "
                                      "'parent': 0, 'parameters': [%d]}",
                                      id + 1, name_of(j, id), id),
                               &error));
    }
    must(sc_recorder_place(j->recorder, true, &error));
    for (int step = 0; step < STEPS; step++) record_step(j, step, replica);
    record_parameters(j, "weight", STEPS);
    must(sc_recorder_close(j->recorder, &error));
    sc_recorder_free(j->recorder);
}

/* The index is the first replica's with another rank, and so with another hash. */
static void link_rank(job *j, int replica) {
    SC_SCRATCH(scratch);
    int from = rank_of(j, 0), to = rank_of(j, replica);
    for (int step = 1; step <= STEPS + 1; step++) {
        const char *path = sc_trace_step_path(scratch, j->folder, to, step);
        if (link(sc_trace_step_path(scratch, j->folder, from, step), path) != 0)
            must(sc_fail_errno(&error, "link the file", path));
    }
    sc_bytes index;
    must(sc_file_map(scratch, sc_trace_index_path(scratch, j->folder, from), &index, &error));
    const char *own = sc_strndup(scratch, index.data, index.size), *rank = strstr(own, "\"rank\"");
    char *text = sc_format(scratch, "%.*s\"rank\": %d%s", (int)(rank - own), own, to, strchr(rank, ','));
    uint64_t hash = 0;
    char *line = text;
    for (char *end = strchr(line, '\n') + 1; *end; line = end, end = strchr(line, '\n') + 1)
        hash = sc_hash_pair(hash, sc_hash_bytes(line, (size_t)(end - line)));
    char *closing = strstr(line, "\"hash\"");
    snprintf(closing, strlen(closing) + 1, "\"hash\": \"%016" PRIx64 "\"}\n", hash);
    must(sc_file_write(sc_trace_index_path(scratch, j->folder, to), text, strlen(text), 0666, &error));
}

static int number(const char *word) { return word ? (int)strtol(word, NULL, 10) : -1; }

static sc_status record_all(void *context, sc_error *err) {
    char **words = context;
    bool test = words[4] != NULL;
    sc_arena arena = {0};
    const char *plan = sc_format(&arena, "%s.json", words[1]);
    SC_TRY(sc_plan_write(
        &arena, plan,
        &(sc_plan){words[1], "simulated", STEPS, .steer = true, .reference = words[4], .trace = "sketch"},
        err));
    for (int part = 0; part < (test ? SHARDS * STAGES : 1); part++) {
        job j = {.folder = words[1],
                 plan,
                 1,
                 1,
                 1,
                 part % SHARDS,
                 part / SHARDS,
                 .rows = number(words[3]),
                 test ? number(words[6]) : -1};
        if (test) j.shards = SHARDS, j.stages = STAGES, j.replicas = number(words[5]);
        j.count = number(words[2]) / j.stages * EACH_LAYER;
        j.readings = SC_NEW(&j.arena, sc_tensor, j.count * READINGS);
        for (int i = 0; i < j.count * READINGS; i++)
            j.readings[i] = reading_of(&j, i / READINGS, i % READINGS);
        for (int replica = 0; replica < j.replicas; replica++)
            (j.stage && replica >= RECORDED_REPLICAS ? link_rank : record_rank)(&j, replica);
        sc_arena_free(&j.arena);
    }
    sc_arena_free(&arena);
    return SC_OK;
}

int main(int count, char **words) {
    if (count != 4 && count != 6 && count != 7) {
        fputs("usage: many_ranks FOLDER LAYERS ROWS [REFERENCE REPLICAS [FAULTY_RANK]]\n", stderr);
        return 2;
    }
    must(sc_guard(record_all, (void *)words, &error));
    return 0;
}
