#include "trace/calls.h"

#include <stdlib.h>

#include "base/hash.h"

enum { LAST_LINE = 1 << 28, LARGEST_SOURCE = 16 << 20 };

static uint64_t map_source(sc_arena *arena, const char *path, sc_bytes *file) {
    bool read = sc_file_map(arena, path, file, NULL) == SC_OK && file->size && file->size <= LARGEST_SOURCE;
    return read ? sc_hash_bytes(file->data, file->size) : 0;
}

uint64_t sc_source_hash(const char *folder, const char *path) {
    SC_SCRATCH(scratch);
    return map_source(scratch, sc_path_join(scratch, folder, path), &(sc_bytes){0});
}

sc_bytes sc_source_text(sc_arena *arena, const sc_line *line) {
    const char *const paths[] = {line->path, line->file};
    sc_bytes file;
    for (size_t i = 0; line->hash && i < SC_COUNT(paths); i++)
        if (map_source(arena, paths[i], &file) == line->hash) return file;
    return (sc_bytes){0};
}

static const char *text_of(sc_arena *arena, const sc_json *event, const char *key) {
    return sc_strdup(arena, sc_json_string(sc_json_get(event, key), ""));
}

/* -1 unless it is below `count`. */
static int index_of(const sc_json *value, size_t count) {
    int64_t index = sc_json_integer(value, -1);
    return index >= 0 && (uint64_t)index < count ? (int)index : -1;
}

const char *sc_calls_add_line(sc_arena *arena, sc_calls *all, const sc_json *event, const char *folder) {
    if (sc_json_integer(sc_json_get(event, "id"), -1) != (int64_t)all->lines.count)
        return "line ids must count up from 0";
    sc_line *line = SC_NEW(arena, sc_line, 1);
    *line = (sc_line){text_of(arena, event, "file"),
                      text_of(arena, event, "function"),
                      sc_path_join(arena, folder, text_of(arena, event, "path")),
                      strtoull(sc_json_string(sc_json_get(event, "hash"), ""), NULL, 16),
                      index_of(sc_json_get(event, "line"), LAST_LINE),
                      index_of(sc_json_get(event, "begins"), LAST_LINE),
                      sc_json_true(sc_json_get(event, "library"))};
    SC_PUSH(arena, &all->lines, line);
    return NULL;
}

static sc_stack stack_of(sc_arena *arena, const sc_calls *all, const sc_json *ids) {
    sc_stack stack = {0};
    SC_JSON_EACH (id, ids)
        if (index_of(id, all->lines.count) >= 0)
            SC_PUSH(arena, &stack, all->lines.items[index_of(id, all->lines.count)]);
    return stack;
}

void sc_calls_add_return(sc_arena *arena, sc_calls *all, const sc_json *event) {
    int64_t module = sc_json_integer(sc_json_get(event, "module"), -1);
    for (size_t i = all->calls.count; i-- > 0;) {
        if (all->calls.items[i].module != module || !sc_equal(all->calls.items[i].what, "module")) continue;
        all->calls.items[i].body = stack_of(arena, all, sc_json_get(event, "body"));
        return;
    }
}

static void read_arguments(sc_arena *arena, sc_call_site *call, const sc_json *arguments) {
    SC_JSON_EACH (given, arguments) {
        if (!given->key) continue;
        sc_argument argument = {sc_strdup(arena, given->key)};
        if (given->type == SC_JSON_ARRAY && given->count == 3) {
            argument.least = sc_json_integer(given->first, 0);
            argument.most = sc_json_integer(given->first->next, 0);
            argument.count = sc_json_integer(given->first->next->next, 0);
        }
        SC_PUSH(arena, &call->arguments, argument);
    }
}

const char *sc_calls_add(sc_arena *arena, sc_calls *all, const sc_json *event, size_t modules,
                         size_t passes) {
    const char *without = sc_json_string(sc_json_get(event, "without_gradient"), NULL);
    sc_call_site call = {.what = text_of(arena, event, "what"),
                         .step = index_of(sc_json_get(event, "step"), INT32_MAX),
                         .module = index_of(sc_json_get(event, "module"), modules),
                         .pass = index_of(sc_json_get(event, "pass"), passes),
                         .stack = stack_of(arena, all, sc_json_get(event, "stack")),
                         .made = stack_of(arena, all, sc_json_get(event, "made")),
                         .body = stack_of(arena, all, sc_json_get(event, "body")),
                         .mode = !without                        ? SC_WITH_GRADIENT
                                 : sc_equal(without, "function") ? SC_INSIDE_FUNCTION
                                                                 : SC_UNDER_NO_GRAD,
                         .collective = sc_json_true(sc_json_get(event, "collective")),
                         .backward = sc_json_true(sc_json_get(event, "backward")),
                         .again = sc_json_true(sc_json_get(event, "again")),
                         .detaches = sc_json_true(sc_json_get(event, "detaches")),
                         .op = text_of(arena, event, "op"),
                         .values = sc_json_integer(sc_json_get(event, "values"), 0),
                         .size = sc_json_integer(sc_json_get(event, "size"), 0)};
    if (sc_equal(call.what, "module") && (call.module < 0 || call.pass < 0))
        return "unknown `module` or `pass`";
    for (size_t i = 1; call.collective && i < call.stack.count; i++) {
        sc_line *line = call.stack.items[i - 1];
        line->shared |= line->caller && line->caller != call.stack.items[i];
        line->caller = call.stack.items[i];
    }
    read_arguments(arena, &call, sc_json_get(event, "arguments"));
    SC_JSON_EACH (rank, sc_json_get(event, "group")) SC_PUSH(arena, &call.group, sc_json_integer(rank, 0));
    SC_JSON_EACH (package, sc_json_get(event, "packages"))
        SC_PUSH(arena, &all->packages, sc_strdup(arena, sc_json_string(package, "")));
    SC_PUSH(arena, &all->calls, call);
    return NULL;
}
