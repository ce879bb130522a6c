#include "trace/plan.h"

#include <string.h>

#include "base/file.h"
#include "base/json.h"

typedef enum { TEXT, COUNT, SWITCH } field_type;

#define FIELD(name, type) {#name, type, offsetof(sc_plan, name)}
static const struct {
    const char *key;
    field_type type;
    size_t offset;
} fields[] = {FIELD(folder, TEXT),         FIELD(run, TEXT),
              FIELD(steps, COUNT),         FIELD(stop, SWITCH),
              FIELD(has_peers, SWITCH),    FIELD(steer, SWITCH),
              FIELD(from_step, COUNT),     FIELD(watch_replicas, COUNT),
              FIELD(audit, COUNT),         FIELD(stir, SWITCH),
              FIELD(twin, COUNT),          FIELD(of_test, SWITCH),
              FIELD(reference, TEXT),      FIELD(pins, TEXT),
              FIELD(dropout_off, SWITCH),  FIELD(scratch, TEXT),
              FIELD(trace, TEXT),          FIELD(focus, TEXT),
              FIELD(focus_step, COUNT),    FIELD(no_bypass, TEXT),
              FIELD(in_fp32, SWITCH),      FIELD(norms_frozen, SWITCH),
              FIELD(resumes, SWITCH),      FIELD(less_capture, SWITCH),
              FIELD(uncaptured, COUNT),    FIELD(seams, COUNT),
              FIELD(resumed_after, COUNT), FIELD(host_seeded, SWITCH),
              FIELD(replay_draws, SWITCH), FIELD(follow, SWITCH),
              FIELD(rotary, COUNT),        FIELD(map, TEXT),
              FIELD(parts, COUNT),         FIELD(shaken, SWITCH),
              FIELD(deals, SWITCH)};

sc_status sc_plan_read(sc_arena *arena, const char *path, sc_plan *out, sc_error *err) {
    sc_bytes file;
    sc_json *json = NULL;
    SC_TRY(sc_file_map(arena, path, &file, err));
    const sc_diag place = {.file = path, .hint = "start the program through the `shardcheck` that it loads"};
    if (sc_json_parse(arena, file.data, file.size, &json, NULL, NULL) != SC_OK ||
        sc_json_integer(sc_json_get(json, "version"), 0) != SC_PLAN_VERSION)
        return sc_fail(err, SC_ERR_FORMAT, &place, "this is not a plan of version %d", SC_PLAN_VERSION);
    *out = (sc_plan){0};
    for (size_t i = 0; i < SC_COUNT(fields); i++) {
        const sc_json *value = sc_json_get(json, fields[i].key);
        void *field = (char *)out + fields[i].offset;
        switch (fields[i].type) {
        case TEXT: *(const char **)field = sc_json_string(value, NULL); break;
        case COUNT: *(int64_t *)field = sc_json_integer(value, 0); break;
        case SWITCH: *(bool *)field = sc_json_true(value); break;
        }
    }
    if (!out->folder || !out->run || out->steps < 1)
        return sc_fail(err, SC_ERR_FORMAT, &place, "the plan lacks its folder, run or steps");
    return SC_OK;
}

const char *sc_plan_text(sc_arena *arena, const sc_plan *plan) {
    sc_text out = {.arena = arena};
    sc_json_open(&out, NULL, '{');
    sc_json_put_integer(&out, "version", SC_PLAN_VERSION);
    for (size_t i = 0; i < SC_COUNT(fields); i++) {
        const void *field = (const char *)plan + fields[i].offset;
        switch (fields[i].type) {
        case TEXT: sc_json_put_string(&out, fields[i].key, *(const char *const *)field); break;
        case COUNT: sc_json_put_integer(&out, fields[i].key, *(const int64_t *)field); break;
        case SWITCH: sc_json_put_bool(&out, fields[i].key, *(const bool *)field); break;
        }
    }
    sc_text_add(&out, "}\n");
    return sc_text_string(&out);
}

sc_status sc_plan_write(sc_arena *arena, const char *path, const sc_plan *plan, sc_error *err) {
    const char *text = sc_plan_text(arena, plan);
    return sc_file_write(path, text, strlen(text), 0666, err);
}
