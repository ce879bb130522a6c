/* The Hugging Face Trainer: trainer_state.json, and the dicts on its output. Those have no step, so it comes
 * from the progress bar beside them:
 *   {'loss': 2.3456, 'grad_norm': 1.25, 'learning_rate': 5e-05, 'epoch': 0.1}
 *     2%|#         | 10/500 [00:30<24:30,  3.00s/it] */
#include <stdlib.h>
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format state_file = {"hf-state", .trust = 5, .first_step = 1,
                                         .averaging = SC_LOSS_IS_MEAN, .drops_zeros = true};
static const sc_log_format output = {"hf-stdout", .trust = 4, .first_step = 1, .averaging = SC_LOSS_IS_MEAN,
                                     .drops_zeros = true};

typedef struct {
    int64_t count, total;
} bar;

typedef struct {
    SC_VEC(sc_field) fields;
    int64_t step;
    bar before, after;
} printed_record;

struct sc_hf {
    bar latest;
    SC_VEC(printed_record) records;
};

static struct sc_hf *state_of(sc_reader *reader) {
    if (!reader->state.hf) reader->state.hf = SC_NEW(reader->arena, struct sc_hf, 1);
    return reader->state.hf;
}

/* Takes each `| COUNT/TOTAL [` between `at` and `end`. */
static void read_bars(sc_reader *reader, const char *at, const char *end) {
    while ((at = strstr(at, "| ")) != NULL && at < end) {
        at += 2;
        if (!sc_is_digit(*at)) continue;
        char *after = NULL;
        bar found = {.count = strtoll(at, &after, 10)};
        if (*after != '/' || !sc_is_digit(after[1])) continue;
        found.total = strtoll(after + 1, &after, 10);
        if (!sc_starts_with(after, " [") || found.count > INT32_MAX) continue;
        struct sc_hf *state = state_of(reader);
        state->latest = found;
        printed_record *last = state->records.count ? &state->records.items[state->records.count - 1] : NULL;
        if (last && !last->after.total) last->after = found;
    }
}

static bool read_dict(sc_reader *reader, const char *at, size_t *used) {
    sc_json *dict = NULL;
    if (sc_json_parse(&reader->scratch, at, strlen(at), &dict, used, NULL) != SC_OK) return false;
    sc_field fields[SC_MOST_FIELDS];
    sc_roles roles = sc_find_roles(reader, fields, sc_json_fields(reader, dict, fields));
    if (roles.field[SC_ROLE_STEP] || !roles.field[SC_ROLE_EPOCH]) return false;
    if (roles.field[SC_ROLE_VALIDATION]) sc_list_validation(reader, roles.field[SC_ROLE_VALIDATION]->value);
    if (!roles.field[SC_ROLE_LOSS] || sc_json_get(dict, "train_runtime")) return true;
    struct sc_hf *state = state_of(reader);
    printed_record printed = {.before = state->latest};
    for (const sc_field *field = roles.all; field < roles.all + roles.count; field++) {
        sc_role role = field->meaning.role;
        if (role == SC_ROLE_EPOCH || role == SC_ROLE_VALIDATION ||
            (!role && state->records.count >= SC_UNREAD_RECORDS))
            continue;
        SC_PUSH(reader->arena, &printed.fields,
                (sc_field){sc_numbered_name(reader->arena, field->name, 1), field->value, field->meaning});
    }
    SC_PUSH(reader->arena, &state->records, printed);
    reader->state.has_steps = true;
    reader->crash_weight = 0;
    return true;
}

bool sc_hf_line(sc_reader *reader, const sc_line *line) {
    const char *end = line->text + line->size, *dict = strstr(line->text, "{'");
    bool is_trainers = dict && !reader->keys.step_key &&
                       (sc_starts_with(dict, "{'loss'") || sc_starts_with(dict, "{'eval_") ||
                        sc_starts_with(dict, "{'train_runtime'"));
    read_bars(reader, line->text, is_trainers ? dict : end);
    if (!reader->state.has_steps && strstr(line->text, "total train batch size"))
        sc_set_number(reader, "global_batch_size",
                      sc_value_after(strstr(line->text, "total train batch size"), "="));
    size_t used = 0;
    if (!is_trainers || !read_dict(reader, dict, &used)) return false;
    read_bars(reader, dict + used, end);
    return true;
}

/* Bars can be missing, stale or an evaluation's. They give the steps only if every record gets a later one.
 */
static bool steps_from_bars(struct sc_hf *state) {
    const printed_record *first = state->records.items;
    bool started = first->before.count > 0 && first->before.count < first->before.total;
    int64_t total = started || !first->after.total ? first->before.total : first->after.total, previous = 0;
    SC_EACH (printed_record, printed, &state->records) {
        bar nearest = printed->after.total == total ? printed->after : printed->before;
        if (nearest.total != total || nearest.count <= previous) return false;
        printed->step = previous = nearest.count;
    }
    return true;
}

void sc_hf_finish(sc_reader *reader) {
    struct sc_hf *state = reader->state.hf;
    if (!state || !state->records.count) return;
    bool numbered = steps_from_bars(state);
    int crash_weight = reader->crash_weight;
    SC_EACH (printed_record, printed, &state->records) {
        sc_field step = {.value = {(double)printed->step, .present = true}, .meaning.fit = SC_FIT_EXACT};
        sc_roles roles = sc_find_roles(reader, printed->fields.items, printed->fields.count);
        if (numbered) roles.field[SC_ROLE_STEP] = &step;
        sc_add_roles(reader, &output, &roles);
    }
    reader->crash_weight = crash_weight;
}

bool sc_hf_document(sc_reader *reader, const sc_json *root) {
    const sc_json *history = sc_json_get(root, "log_history");
    if (!history) return false;
    sc_set_number(reader, "micro_batch_size", sc_json_value(sc_json_get(root, "train_batch_size")));
    sc_set_number(reader, "train_iters", sc_json_value(sc_json_get(root, "max_steps")));
    SC_JSON_EACH (entry, history) {
        sc_field fields[SC_MOST_FIELDS];
        size_t count = sc_json_fields(reader, entry, fields);
        sc_roles roles = sc_find_roles(reader, fields, count);
        roles.field[SC_ROLE_EPOCH] = NULL; /* its steps run on across epochs */
        for (size_t i = 0; i < count; i++) sc_saw_name(reader, fields[i].name);
        if (!sc_json_get(entry, "train_runtime") && !sc_json_get(entry, "train_loss"))
            sc_add_roles(reader, &state_file, &roles);
        sc_arena_free(&reader->scratch);
    }
    return true;
}
