/* Small traces for tests, written by the real recorder. */
#ifndef SC_TESTS_RECORDED_H
#define SC_TESTS_RECORDED_H

#include "kernel_test.h"

#include "align/weights/map.h"
#include "record/recorder.h"
#include "trace/plan.h"

static inline void remove_folder(void *folder) { sc_tree_remove(folder); }

/* Its folder goes with the arena. */
static inline sc_recorder *open_recorder(sc_arena *arena, sc_plan *plan) {
    char *folder = sc_strdup(arena, "/tmp/shardcheck-test-XXXXXX");
    assert_non_null(mkdtemp(folder));
    sc_arena_defer(arena, remove_folder, folder);
    plan->folder = sc_path_join(arena, folder, "trace");
    plan->run = "run";
    plan->steps = SC_MAX(plan->steps, 1);
    const char *path = sc_path_join(arena, folder, "plan.json");
    sc_recorder *recorder = NULL;
    assert_int_equal(sc_plan_write(arena, path, plan, NULL), SC_OK);
    assert_int_equal(sc_recorder_open(path, 0, 1, &recorder, NULL), SC_OK);
    return recorder;
}

static inline sc_trace *close_recorder(sc_arena *arena, sc_recorder *recorder, const sc_plan *plan) {
    sc_trace *trace = NULL;
    sc_error err;
    assert_int_equal(sc_recorder_close(recorder, &err), SC_OK);
    sc_recorder_free(recorder);
    assert_int_equal(sc_trace_open(arena, plan->folder, &trace, &err), SC_OK);
    return trace;
}

static inline void declare(sc_arena *arena, sc_recorder *recorder, int id, const char *name,
                           const sc_tensor *weight) {
    const char *fields = sc_format(arena, "{\"id\": %d, \"name\": \"%s\", \"trainable\": true}", id, name);
    assert_int_equal(sc_recorder_parameter(recorder, fields, weight, NULL), SC_OK);
}

static inline void give_gradient(sc_arena *arena, sc_recorder *recorder, int id, const sc_tensor *gradient) {
    const char *fields = sc_format(arena, "{\"phase\": \"grad\", \"parameter\": %d}", id);
    assert_int_equal(sc_recorder_tensor(recorder, fields, gradient, NULL), SC_OK);
}

static inline sc_trace *trace_of_weight(sc_arena *arena, const char *name, const sc_tensor *weight) {
    sc_plan plan = {0};
    sc_recorder *recorder = open_recorder(arena, &plan);
    declare(arena, recorder, 0, name, weight);
    give_gradient(arena, recorder, 0, weight);
    assert_int_equal(sc_recorder_end_step(recorder, NULL), SC_OK);
    return close_recorder(arena, recorder, &plan);
}

static inline sc_tensor random_matrix(sc_arena *arena, sc_dtype dtype, int64_t rows, int64_t columns) {
    sc_tensor matrix = sc_tensor_new(arena, dtype, &(sc_shape){2, {rows, columns}});
    for (int64_t i = 0; i < rows * columns; i++) sc_store(matrix.data, dtype, i, random_signed());
    return matrix;
}

#endif
