#include "trace/state.h"

#include <math.h>

#include "base/hash.h"

static bool read_sums(const sc_json *list, sc_state_sums *out) {
    double numbers[4] = {0};
    size_t count = 0;
    SC_JSON_EACH (item, list) {
        if (count == SC_COUNT(numbers) || !isfinite(sc_json_number(item, NAN))) return false;
        numbers[count++] = item->number;
    }
    *out = (sc_state_sums){numbers[0], numbers[1], numbers[2], numbers[3]};
    return count == SC_COUNT(numbers) && out->count >= 1 && out->square >= 0;
}

static const char *text(sc_arena *arena, const sc_json *line, const char *key, const char *fallback) {
    return sc_strdup(arena, sc_json_string(sc_json_get(line, key), fallback));
}

const char *sc_ledger_add(sc_arena *arena, sc_ledger *ledger, const sc_json *line) {
    sc_state state = {.name = text(arena, line, "name", ""),
                      .class_name = text(arena, line, "class", ""),
                      .model = text(arena, line, "model", NULL),
                      .unreadable = text(arena, line, "unreadable", NULL),
                      .buffer = sc_json_true(sc_json_get(line, "buffer")),
                      .unsaved = sc_json_true(sc_json_get(line, "unsaved")),
                      .in_passes = sc_json_true(sc_json_get(line, "in_passes")),
                      .parameter = (int)sc_json_integer(sc_json_get(line, "parameter"), -1),
                      .per_value = sc_json_true(sc_json_get(line, "per_value"))};
    if (!state.unreadable) {
        const sc_json *start = sc_json_get(line, "start");
        if (!sc_dtype_parse(sc_json_string(sc_json_get(line, "type"), NULL), &state.dtype))
            return "unknown `type`";
        if (!read_sums(sc_json_get(line, "sums"), &state.end) || (start && !read_sums(start, &state.start)))
            return "invalid `sums` or `start`";
    }
    SC_JSON_EACH (size, sc_json_get(line, "sizes"))
        state.shape = sc_hash_pair(state.shape, (uint64_t)sc_json_integer(size, 0));
    if (state.parameter < 0)
        SC_PUSH(arena, &ledger->states, state);
    else if (!state.unreadable)
        SC_PUSH(arena, &ledger->of_optimizers, state);
    return NULL;
}
