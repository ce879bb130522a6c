#include "trace/replica_log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "trace/plan.h"
#include "trace/trace.h"

enum { SAMPLES = 128, FEWEST_GROWN = 4 };

#define ENDING ".replicas.jsonl"

typedef struct {
    float values[SAMPLES];
    int64_t count;
} sample;

struct sc_replica_log {
    sc_arena arena;
    sc_plan plan;
    const char *path;
    int file;
    uint64_t bytes;
    SC_VEC(sample) starts;
    sc_text lines, hashes, trained; /* of the reading under way; `trained` has a digit for each weight */
};

typedef struct {
    sc_replica_log *log;
    const char *text;
    int rank, world;
    const sc_tensor *values;
    int64_t steps;
} request;

char *sc_replica_log_path(sc_arena *arena, const char *folder, int rank) {
    return sc_path_join(arena, folder, sc_format(arena, "rank%d" ENDING, rank));
}

const char *sc_restart_folder(sc_arena *arena, const char *folder, int number) {
    return number ? sc_path_join(arena, folder, sc_format(arena, "restart%d", number)) : folder;
}

int sc_restart_count(sc_arena *arena, const char *folder) {
    int count = 0;
    while (sc_is_folder(sc_restart_folder(arena, folder, count + 1))) count++;
    return count;
}

bool sc_holds_replica_logs(sc_arena *arena, const char *folder) {
    sc_strings names = {0};
    if (sc_folder_list(arena, folder, &names, NULL) != SC_OK) return false;
    SC_EACH (const char *, name, &names)
        if (sc_starts_with(*name, "rank") && sc_ends_with(*name, ENDING)) return true;
    return false;
}

static sc_text *begin_line(sc_replica_log *log, const char *event) {
    sc_text_printf(&log->lines, "{\"event\": \"%s\"", event);
    return &log->lines;
}

static sc_status write_lines(sc_replica_log *log, sc_error *err) {
    SC_TRY(sc_file_write_at(log->file, log->path, log->lines.data, log->lines.size, log->bytes, err));
    log->bytes += log->lines.size;
    log->lines.size = 0;
    return SC_OK;
}

static sc_status open_log(void *context, sc_error *err) {
    request *call = context;
    sc_arena first = {0};
    sc_replica_log *log = call->log = SC_NEW(&first, sc_replica_log, 1);
    sc_arena *arena = &log->arena;
    *log = (sc_replica_log){
        .arena = first, .file = -1, .lines.arena = arena, .hashes.arena = arena, .trained.arena = arena};
    SC_TRY(sc_plan_read(arena, call->text, &log->plan, err));
    log->path = sc_replica_log_path(arena, log->plan.folder, call->rank);
    log->file = open(log->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (log->file < 0) return sc_fail_errno(err, "create the file", log->path);
    sc_text *line = begin_line(log, "open");
    sc_json_put_integer(line, "format", SC_REPLICA_FORMAT);
    sc_json_put_string(line, "run", log->plan.run);
    sc_json_put_integer(line, "rank", call->rank);
    sc_json_put_integer(line, "world", call->world);
    sc_text_add(line, "}\n");
    return write_lines(log, err);
}

sc_status sc_replica_log_open(const char *plan_path, int rank, int world, sc_replica_log **out,
                              sc_error *err) {
    request call = {.text = plan_path, .rank = rank, .world = world};
    sc_status status = sc_guard(open_log, &call, err);
    if (status != SC_OK) sc_replica_log_free(call.log);
    *out = status == SC_OK ? call.log : NULL;
    return status;
}

void sc_replica_log_free(sc_replica_log *log) {
    if (!log) return;
    if (log->file >= 0) close(log->file);
    sc_arena_free(&log->arena);
}

/* The early readings, after steps 0, 1, 2, 4, ..., show which weights are copies. */
bool sc_replica_log_due(const sc_replica_log *log, int64_t steps) {
    int64_t every = SC_MAX(log->plan.watch_replicas, 1);
    return steps % every == 0 || (steps < every && (steps & (steps - 1)) == 0);
}

static sample sample_of(const sc_tensor *values) {
    int64_t count = values ? sc_tensor_count(values) : 0;
    sample taken = {.count = SC_MIN(count, SAMPLES)};
    for (int64_t i = 0; i < taken.count; i++)
        taken.values[i] = (float)sc_tensor_at(values, i * (count - 1) / SC_MAX(taken.count - 1, 1));
    return taken;
}

/* Weight decay moves equal shards alike too, and so does a gradient that is one number throughout. Only a
 * real gradient makes some values grow and leaves them unequal. */
static bool was_trained(const sample *start, const sample *now) {
    int grown = 0;
    bool uniform = true;
    for (int64_t i = 0; start->count == now->count && i < now->count; i++) {
        grown += now->values[i] * start->values[i] >= 0 && fabsf(now->values[i]) > fabsf(start->values[i]);
        uniform &= now->values[i] == now->values[0];
    }
    return !uniform && grown >= SC_MAX(FEWEST_GROWN, now->count / 16);
}

static sc_status add_weight(void *context, sc_error *err) {
    (void)err;
    const request *call = context;
    sc_replica_log *log = call->log;
    size_t id = log->trained.size;
    sample now = sample_of(call->values);
    if (id == log->starts.count) {
        SC_PUSH(&log->arena, &log->starts, now);
        sc_text *line = begin_line(log, "weight");
        sc_json_put_string(line, "name", call->text);
        if (call->rank >= 0) sc_json_put_integer(line, "first_copy", call->rank);
        sc_text_add(line, "}\n");
    }
    sc_text_add(&log->trained, was_trained(&log->starts.items[id], &now) ? "1" : "0");
    if (now.count)
        sc_json_put_hash(&log->hashes, NULL, sc_trace_hash(call->values, false));
    else
        sc_json_put_value(&log->hashes, NULL, NULL);
    return SC_OK;
}

sc_status sc_replica_log_weight(sc_replica_log *log, const char *name, int first_copy,
                                const sc_tensor *values, sc_error *err) {
    return sc_guard(add_weight, &(request){log, name, first_copy, .values = values}, err);
}

static sc_status write_reading(void *context, sc_error *err) {
    const request *call = context;
    sc_replica_log *log = call->log;
    sc_text *line = begin_line(log, "reading");
    sc_json_put_integer(line, "after", call->steps);
    if (log->trained.size)
        sc_text_printf(line, ", \"trained\": \"%s\", \"hashes\": [%s]", log->trained.data, log->hashes.data);
    sc_text_add(line, "}\n");
    log->trained.size = log->hashes.size = 0;
    return write_lines(log, err);
}

sc_status sc_replica_log_end_reading(sc_replica_log *log, int64_t steps, sc_error *err) {
    return sc_guard(write_reading, &(request){log, .steps = steps}, err);
}
