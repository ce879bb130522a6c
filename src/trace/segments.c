#include "base/hash.h"
#include "trace/trace.h"

sc_carried sc_carried_of(sc_arena *arena, const sc_json *line) {
    sc_carried item = {.what = sc_strdup(arena, sc_json_string(sc_json_get(line, "what"), "")),
                       .name = sc_strdup(arena, sc_json_string(sc_json_get(line, "name"), "")),
                       .key = sc_strdup(arena, sc_json_string(sc_json_get(line, "key"), "")),
                       .value = sc_json_number(sc_json_get(line, "value"), 0),
                       .count = sc_json_number(sc_json_get(line, "count"), 0),
                       .square = sc_json_number(sc_json_get(line, "square"), 0),
                       .pattern = sc_json_number(sc_json_get(line, "pattern"), 0),
                       .rounded = sc_json_true(sc_json_get(line, "rounded"))};
    sc_dtype type = SC_U8;
    sc_dtype_parse(sc_json_string(sc_json_get(line, "type"), NULL), &type);
    item.roundoff = sc_dtypes[type].roundoff;
    return item;
}

bool sc_event_lasts(const char *event) {
    static const char *const lasting[] = {"program", "environment", "lead_in", "module",      "parameter",
                                          "placed",  "start",       "pass",    "keeps_shape", "note",
                                          "unsure",  "unreadable",  "line",    "call",        "returned"};
    return sc_strings_hold(SC_STRINGS_OF(lasting), event);
}

static char *segment_folder(sc_arena *arena, const char *folder, int number) {
    return sc_path_join(arena, folder, sc_format(arena, "resume%d", number));
}

/* The weights that step 1 reads become the starting ones. */
static void start_at_first_step(sc_arena *arena, sc_trace *trace) {
    for (sc_record *record = trace->ranks; record < trace->ranks + trace->world; record++) {
        SC_EACH (sc_parameter, parameter, &record->parameters) parameter->stirred = false;
        SC_EACH (const sc_entry, entry, &record->steps.items[0].entries) {
            if (entry->moment != SC_AT_WEIGHT || entry->absent || entry->first >= 0 || entry->ranges)
                continue;
            sc_entry *start = &record->parameters.items[entry->parameter].start;
            sc_tensor values = {entry->tensor->data, entry->tensor->dtype, start->tensor->shape};
            start->tensor = SC_COPY(arena, &values, 1);
            start->hash = entry->hash;
            start->file = entry->file;
            start->offset = entry->offset;
        }
    }
}

/* The ledger says what has changed since training began, not since the seam. */
static void continue_ledger(const sc_record *before, sc_record *record) {
    SC_SCRATCH(scratch);
    sc_table known = {0};
    SC_EACH (sc_state, state, &before->ledger.states)
        sc_table_put(scratch, &known, sc_hash_pair(sc_hash_string(state->model), sc_hash_string(state->name)),
                     state);
    SC_EACH (sc_state, state, &record->ledger.states) {
        const sc_state *earlier =
            sc_table_get(&known, sc_hash_pair(sc_hash_string(state->model), sc_hash_string(state->name)));
        if (earlier && earlier->start.count == state->start.count) state->start = earlier->start;
    }
}

/* The user may have a folder of this name too. */
static bool has_record(sc_arena *arena, const char *folder) {
    return sc_path_exists(sc_trace_index_path(arena, folder, 0)) ||
           sc_path_exists(sc_path_join(arena, folder, "rank0.failed"));
}

sc_status sc_open_segments(sc_arena *arena, sc_trace *first, sc_error *err) {
    sc_trace *last = first, *next = NULL;
    for (int number = 1; has_record(arena, segment_folder(arena, first->folder, number));
         number++, last = next) {
        SC_TRY(sc_trace_open_from(arena, segment_folder(arena, first->folder, number), 0, &next, err));
        if (next->seam.after < 1)
            return sc_fail_at(err, SC_ERR_FORMAT, next->folder, SC_TRACE_DAMAGED,
                              "this record does not say after which step it resumes");
        next->lead_in = first->lead_in + next->seam.after;
        next->seam.before = last;
        last->seam.next = next;
        first->bytes += next->bytes;
        start_at_first_step(arena, next);
        for (int rank = 0; rank < next->world; rank++)
            continue_ledger(&last->ranks[rank < last->world ? rank : 0], &next->ranks[rank]);
    }
    return SC_OK;
}

sc_status sc_reference_after(sc_arena *arena, const sc_trace *whole, int steps, sc_trace **out,
                             sc_error *err) {
    if (whole->sketched || whole->steps <= steps)
        return sc_fail_at(err, SC_ERR_USAGE, whole->folder,
                          "record the reference with `--trace full`, and with more `--steps`",
                          "the test resumes after its step %d, and this trace lacks the weights of the next",
                          steps);
    SC_TRY(sc_trace_open_from(arena, whole->folder, steps, out, err));
    sc_trace *rest = *out;
    rest->lead_in += steps;
    rest->moved = false;
    rest->seam = (sc_seam){steps, steps, .before = whole};
    for (sc_record *record = rest->ranks; record < rest->ranks + rest->world; record++)
        record->ledger.after = SC_MAX(record->ledger.after - steps, 0);
    start_at_first_step(arena, rest);
    return SC_OK;
}

/* Where the reference itself goes on with new weights, so may the test, and that is no resuming. */
bool sc_can_be_resumed(const sc_trace *reference) {
    SC_EACH (const sc_parameter, parameter, &reference->ranks[0].parameters)
        if (parameter->trainable && parameter->start.step > 1) return false;
    return !reference->sketched;
}
