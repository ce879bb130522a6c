#include "trace/course.h"

#include "base/text.h"

static sc_order read_order(sc_arena *arena, const sc_json *list) {
    sc_order order = {0};
    SC_JSON_EACH (index, list) SC_PUSH(arena, &order, sc_json_integer(index, -1));
    return order;
}

static const char *add_graph(sc_arena *arena, sc_course *course, const sc_json *line) {
    static const char *const uses[] = {"", "hinted", "due", "replayed", "hidden"};
    const char *owner = sc_json_string(sc_json_get(line, "owner"), NULL);
    if (owner) course->graph_owner = sc_strdup(arena, owner);
    for (size_t use = course->graph; use < SC_COUNT(uses); use++)
        if (sc_equal(uses[use], sc_json_string(sc_json_get(line, "use"), "")))
            course->graph = (sc_graph_use)use;
    return NULL;
}

static const char *add_load(sc_arena *arena, sc_course *course, const sc_json *line, size_t modules) {
    uint64_t module = (uint64_t)sc_json_integer(sc_json_get(line, "module"), -1);
    sc_load_shares load = {(int)module};
    if (module >= modules) return "unknown `module`";
    if (!sc_dtype_parse(sc_json_string(sc_json_get(line, "dtype"), NULL), &load.dtype))
        return "unknown `dtype`";
    SC_JSON_EACH (share, sc_json_get(line, "shares")) SC_PUSH(arena, &load.shares, sc_json_number(share, 0));
    SC_PUSH(arena, &course->loads, load);
    return NULL;
}

const char *sc_course_add(sc_arena *arena, sc_course *course, const char *event, const sc_json *line,
                          size_t modules) {
    if (sc_equal(event, "graph")) return add_graph(arena, course, line);
    if (sc_equal(event, "load")) return add_load(arena, course, line, modules);
    if (sc_equal(event, "epoch"))
        course->epoch = (sc_epoch){
            sc_json_integer(sc_json_get(line, "number"), 0), sc_json_integer(sc_json_get(line, "samples"), 0),
            sc_json_true(sc_json_get(line, "shuffles")),     sc_json_true(sc_json_get(line, "ran_out")),
            read_order(arena, sc_json_get(line, "order")),   read_order(arena, sc_json_get(line, "before"))};
    return NULL;
}
