/* Records whose names the user chose: rows of a table, JSON objects and print lines. */
#include <stdlib.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_REMEMBERED = 4096, MOST_NAMES_SEEN = 12, LONGEST_NAME = 120 };
enum { NO_STEP_COST = 30, EVALUATION_COST = 45 }; /* off the fit of a name */

sc_meaning sc_meaning_of(sc_reader *reader, sc_bytes name) {
    uint64_t key = sc_hash_bytes(name.data, name.size);
    sc_meaning *known = sc_table_get(&reader->meanings, key);
    if (known) return *known;
    sc_meaning meaning = sc_name_meaning(name, &reader->keys);
    if (reader->meanings.count < MOST_REMEMBERED)
        sc_table_put(reader->arena, &reader->meanings, key, SC_COPY(reader->arena, &meaning, 1));
    return meaning;
}

void sc_saw_name(sc_reader *reader, sc_bytes name) {
    if (reader->state.has_steps || reader->names_seen.count >= MOST_NAMES_SEEN || !name.size ||
        name.size > 48)
        return;
    SC_EACH (const char *, seen, &reader->names_seen)
        if (sc_bytes_are(name, *seen)) return;
    SC_PUSH(reader->arena, &reader->names_seen, sc_strndup(reader->arena, name.data, name.size));
}

/* Beside `baseline loss`, `test loss` is the other run's, and no evaluation. */
static void read_test_as_run(sc_field *fields, size_t count) {
    bool reference = false;
    for (size_t i = 0; i < count && !reference; i++)
        reference =
            fields[i].meaning.role == SC_ROLE_LOSS && sc_names_run(fields[i].name) == SC_RUN_REFERENCE;
    for (size_t i = 0; i < count && reference; i++)
        if (fields[i].meaning.role == SC_ROLE_VALIDATION && sc_has_word(fields[i].name, "test ") &&
            !sc_has_word(fields[i].name, "val valid validation eval ") &&
            sc_names_run(fields[i].name) != SC_RUN_REFERENCE)
            fields[i].meaning.role = SC_ROLE_LOSS;
}

static bool is_usable(const sc_field *field) {
    if (field->meaning.role == SC_ROLE_STEP) return sc_value_is_step(field->value);
    bool may_be_blank = field->meaning.role == SC_ROLE_LOSS || field->meaning.role == SC_ROLE_TERM;
    return field->value.present || (field->value.blank && may_be_blank);
}

sc_roles sc_find_roles(sc_reader *reader, sc_field *fields, size_t count) {
    bool validation = false;
    for (sc_field *field = fields; field < fields + count; field++) {
        if (!field->meaning.fit) field->meaning = sc_meaning_of(reader, field->name);
        validation |= field->meaning.role == SC_ROLE_VALIDATION;
    }
    if (validation) read_test_as_run(fields, count);
    sc_roles roles = {.all = fields, .count = count};
    for (const sc_field *field = fields; field < fields + count; field++) {
        const sc_field **best = &roles.field[field->meaning.role];
        if (is_usable(field) && field->meaning.fit > (*best ? (*best)->meaning.fit : 0)) *best = field;
    }
    return roles;
}

static sc_value value_in(const sc_roles *roles, sc_role role) {
    return roles->field[role] ? roles->field[role]->value : (sc_value){0};
}

static sc_track *track_of(sc_reader *reader, const sc_log_format *format, const sc_roles *roles,
                          const sc_field *field, int group) {
    char name[LONGEST_NAME + 1] = {0};
    memcpy(name, field->name.data, SC_MIN(field->name.size, LONGEST_NAME));
    /* Lines with a step and lines with none are two series, whatever their names. */
    sc_meaning meaning = field->meaning;
    meaning.fit += roles->bonus - (roles->field[SC_ROLE_STEP] ? 0 : NO_STEP_COST) -
                   (roles->evaluation ? EVALUATION_COST : 0);
    meaning.fit = SC_MAX(meaning.fit, 1);
    sc_track *track = sc_track_in(reader, format, name, meaning, roles->run, group);
    track->steps_guessed |= !roles->field[SC_ROLE_STEP];
    track->evaluation = roles->evaluation;
    track->several_ranks |= track->rank && roles->rank && track->rank != roles->rank;
    track->rank = roles->rank;
    return track;
}

/* The field whose track counts the steps. A row of an evaluation leaves the training loss empty. */
static const sc_field *lead_of(const sc_roles *roles) {
    const sc_field *loss = roles->field[SC_ROLE_LOSS], *validation = roles->field[SC_ROLE_VALIDATION];
    if (loss && (loss->value.present || !validation)) return loss;
    if (roles->field[SC_ROLE_NORM]) return roles->field[SC_ROLE_NORM];
    return validation ? validation : roles->field[SC_ROLE_TERM];
}

static uint64_t names_beside_losses(const sc_roles *roles) {
    uint64_t sum = 0;
    for (const sc_field *field = roles->all; field < roles->all + roles->count; field++)
        if (field->meaning.role != SC_ROLE_LOSS && field->meaning.role != SC_ROLE_NORM)
            sum += sc_hash_bytes(field->name.data, field->name.size);
    return sum;
}

/* Some writers leave out a NaN, key and all. */
static void mark_missing_loss(sc_reader *reader, const sc_log_format *format, const sc_roles *roles) {
    sc_track *last = reader->state.last_track;
    if (!last || last->format != format || !format->trust || last->counter.carried || roles->run ||
        !roles->field[SC_ROLE_STEP] || roles->field[SC_ROLE_LOSS] || roles->field[SC_ROLE_VALIDATION] ||
        reader->line_is_cut ||
        !(roles->field[SC_ROLE_RATE] || roles->field[SC_ROLE_NORM] ||
          names_beside_losses(roles) == last->other_names))
        return;
    sc_track_add(reader, last, &(sc_record){(int64_t)value_in(roles, SC_ROLE_STEP).number, {.blank = true}});
}

sc_track *sc_add_roles(sc_reader *reader, const sc_log_format *format, const sc_roles *roles) {
    sc_value step = value_in(roles, SC_ROLE_STEP);
    if (step.ends_line && reader->line_is_cut && !roles->field[SC_ROLE_LOSS]) return NULL;
    sc_list_validation(reader, value_in(roles, SC_ROLE_VALIDATION));
    mark_missing_loss(reader, format, roles);
    const sc_field *lead = lead_of(roles);
    if (!lead || (!step.present && reader->keys.step_key)) return NULL;
    bool has_loss = lead->meaning.role == SC_ROLE_LOSS;
    int group = sc_row_group_of(reader, roles);
    for (const sc_field *field = roles->all; has_loss && field < lead;
         field++) /* the left run is the reference */
        if (field->meaning.role == SC_ROLE_LOSS && is_usable(field))
            track_of(reader, format, roles, field, group);
    sc_track *track = track_of(reader, format, roles, lead, group);
    if (lead->value.blank && !step.present && !track->count) return NULL;
    if (!track->count) track->other_names = names_beside_losses(roles);
    track->counted_alone |= !has_loss && !step.present;
    reader->saw_difference |= has_loss && roles->field[SC_ROLE_DIFFERENCE];

    sc_record record = sc_record_with(sc_step_of(reader, track, roles), lead->meaning.role, lead->value);
    if (step.ends_line && reader->line_is_cut && track->count &&
        record.step <= track->steps[track->count - 1].step)
        return NULL;
    record.rate = value_in(roles, SC_ROLE_RATE);
    sc_value epoch = value_in(roles, SC_ROLE_EPOCH);
    if (!step.present && epoch.decimals == 0 && sc_value_is_step(epoch))
        record.epoch = (int64_t)epoch.number + 1;
    sc_track_add(reader, track, &record);
    for (const sc_field *field = roles->all; field < roles->all + roles->count; field++) {
        sc_role role = field->meaning.role;
        if (!role && track->count <= SC_UNREAD_RECORDS && !roles->evaluation)
            sc_keep_unread(reader, format, group, record.step, field->name, field->value);
        if (field == lead || role < SC_ROLE_LOSS || role > SC_ROLE_NORM || !is_usable(field) ||
            (field->value.blank && !has_loss))
            continue;
        sc_track *own = track_of(reader, format, roles, field, group);
        sc_record other = sc_record_with(record.step, role, field->value);
        other.epoch = record.epoch;
        if (own != track) sc_track_add(reader, own, &other);
    }
    if (has_loss) reader->state.last_track = track;
    return has_loss ? track : NULL;
}

/* Columns as long as a loss belong to it. Two runs need not be equally long. */
static bool fits_a_loss(const sc_columns *columns, const sc_field *fields, size_t index, size_t lead) {
    sc_role role = fields[index].meaning.role;
    for (size_t i = 0; i < SC_MIN(columns->count, SC_MOST_FIELDS); i++)
        if ((i == lead ||
             (fields[i].meaning.role == SC_ROLE_LOSS && (role == SC_ROLE_LOSS || role == SC_ROLE_NORM))) &&
            columns->items[i].values.count == columns->items[index].values.count)
            return true;
    return false;
}

bool sc_add_columns(sc_reader *reader, const sc_log_format *format, sc_columns *columns) {
    sc_field fields[SC_MOST_FIELDS];
    size_t count = SC_MIN(columns->count, SC_MOST_FIELDS), rows = 0, lengths[SC_MOST_FIELDS];
    for (size_t i = 0; i < count; i++) {
        fields[i] = columns->items[i].field;
        fields[i].value = (sc_value){.present = columns->items[i].values.count > 0};
        sc_saw_name(reader, fields[i].name);
    }
    const sc_field *loss = sc_find_roles(reader, fields, count).field[SC_ROLE_LOSS];
    size_t lead =
        loss ? (size_t)(loss - fields) : count - 1; /* a folder may keep the norm in a file of its own */
    for (size_t i = 0; i < count; i++) {
        bool used = loss ? fits_a_loss(columns, fields, i, lead) : reader->in_folder;
        lengths[i] = used ? columns->items[i].values.count : 0;
        rows = SC_MAX(rows, lengths[i]);
    }
    for (size_t row = 0; row < rows; row++) {
        for (size_t i = 0; i < count; i++)
            fields[i].value = row < lengths[i] ? columns->items[i].values.items[row] : (sc_value){0};
        sc_roles roles = sc_find_roles(reader, fields, count);
        sc_add_roles(reader, format, &roles);
    }
    return loss != NULL;
}

sc_bytes sc_numbered_name(sc_arena *arena, sc_bytes name, int copy) {
    const char *text = sc_strndup(arena, name.data, SC_MIN(name.size, LONGEST_NAME - 8));
    return sc_bytes_of(copy > 1 ? sc_format(arena, "%s (%d)", text, copy) : text);
}

int sc_rank_in(const char *text) {
    const char *at = strstr(text, "rank");
    if (!at) return 0;
    at += 4 + strspn(at + 4, " :=_-\"'");
    return sc_is_digit(*at) ? (int)(strtol(at, NULL, 10) & 0xffffff) + 1 : 0;
}

sc_value sc_json_value(const sc_json *value) {
    if (value && (value->type == SC_JSON_NULL || (value->type == SC_JSON_STRING && !*value->text)))
        return (sc_value){.blank = true};
    bool numeric = value && (value->type == SC_JSON_NUMBER || value->type == SC_JSON_STRING);
    return numeric ? sc_value_of(value->text, strlen(value->text)) : (sc_value){0};
}

static bool marks_validation(const sc_json *member, const char *name) {
    if (member->type != SC_JSON_STRING ||
        !sc_word_in(sc_bytes_of(name), "split mode phase stage type event "))
        return false;
    char word[16] = {0};
    for (size_t i = 0; i + 1 < sizeof word && member->text[i]; i++) word[i] = sc_lower(member->text[i]);
    return sc_word_is_validation(sc_bytes_of(word));
}

/* {"tag": "loss", "value": 2.5} */
static const char *metric_of(sc_reader *reader, const sc_json *object) {
    SC_JSON_EACH (member, object)
        if (member->type == SC_JSON_STRING && sc_word_in(sc_bytes_of(member->key), "tag metric name key "))
            return sc_lower_copy(&reader->scratch, member->text, strnlen(member->text, LONGEST_NAME));
    return "value";
}

static size_t add_members(sc_reader *reader, const sc_json *object, const char *prefix, sc_field *fields,
                          size_t count) {
    size_t first = count;
    bool validation = false;
    SC_JSON_EACH (member, object) {
        if (!member->key || count == SC_MOST_FIELDS || strlen(prefix) > LONGEST_NAME) break;
        const char *name = sc_lower_copy(&reader->scratch, member->key, strnlen(member->key, LONGEST_NAME));
        validation |= marks_validation(member, name);
        if (sc_equal(name, "value")) name = metric_of(reader, object);
        if (*prefix) name = sc_format(&reader->scratch, "%s/%s", prefix, name);
        if (member->type == SC_JSON_OBJECT) count = add_members(reader, member, name, fields, count);
        sc_value value =
            sc_json_value(member->type == SC_JSON_ARRAY && member->count == 1 ? member->first : member);
        if ((value.present || value.blank) && count < SC_MOST_FIELDS)
            fields[count++] = (sc_field){{name, strlen(name)}, value};
    }
    for (size_t i = first; validation && i < count; i++)
        fields[i].name = sc_bytes_of(sc_format(&reader->scratch, "eval/%s", fields[i].name.data));
    return count;
}

size_t sc_json_fields(sc_reader *reader, const sc_json *object, sc_field *fields) {
    return add_members(reader, object, "", fields, 0);
}
