/* Records whose names the user chose: rows of a table, JSON objects and print lines. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_REMEMBERED = 4096, MOST_NAMES_SEEN = 12, LONGEST_NAME = 120 };

sc_meaning sc_meaning_of(sc_reader *reader, sc_bytes name) {
    uint64_t key = sc_hash_bytes(name.data, name.size);
    sc_meaning *known = sc_table_get(&reader->meanings, key);
    if (known) return *known;
    sc_meaning meaning = sc_name_meaning(name, &reader->keys);
    if (reader->meanings.count < MOST_REMEMBERED) {
        known = SC_NEW(reader->arena, sc_meaning, 1);
        *known = meaning;
        sc_table_put(reader->arena, &reader->meanings, key, known);
    }
    return meaning;
}

void sc_saw_name(sc_reader *reader, sc_bytes name) {
    if (reader->state.has_steps || reader->names_seen.count >= MOST_NAMES_SEEN || !name.size ||
        name.size > 48)
        return;
    SC_EACH (const char *, seen, &reader->names_seen)
        if (strlen(*seen) == name.size && memcmp(*seen, name.data, name.size) == 0) return;
    SC_PUSH(reader->arena, &reader->names_seen, sc_strndup(reader->arena, name.data, name.size));
}

sc_roles sc_find_roles(sc_reader *reader, const sc_field *fields, size_t count) {
    sc_roles roles = {0};
    for (size_t i = 0; i < count; i++) {
        sc_meaning meaning = sc_meaning_of(reader, fields[i].name);
        if (meaning.fit <= roles.fit[meaning.role] || !fields[i].value.present) continue;
        if (meaning.role == SC_ROLE_STEP && !sc_value_is_step(fields[i].value)) continue;
        roles.field[meaning.role] = &fields[i];
        roles.fit[meaning.role] = meaning.fit;
    }
    return roles;
}

static sc_value value_in(const sc_roles *roles, sc_role role) {
    return roles->field[role] ? roles->field[role]->value : (sc_value){0};
}

sc_record sc_record_of(const sc_roles *roles) {
    return (sc_record){.step = (int64_t)value_in(roles, SC_ROLE_STEP).number,
                       .loss = value_in(roles, SC_ROLE_LOSS),
                       .norm = value_in(roles, SC_ROLE_NORM),
                       .rate = value_in(roles, SC_ROLE_RATE)};
}

/* Where the count starts again in each epoch, go on counting. A slow rank may still be in the epoch before.
 */
static int64_t step_across_epochs(sc_track *track, int64_t epoch, int64_t step) {
    if (track->count && epoch == track->epoch - 1) return track->previous_epoch_start + step;
    if (!track->count || epoch < track->epoch)
        track->epoch_start = track->previous_epoch_start = track->highest = 0;
    else if (epoch > track->epoch) {
        track->previous_epoch_start = track->epoch_start;
        if (track->epoch_start + step <= track->highest) {
            track->epoch_start = SC_MIN(track->highest + (step == 0), (int64_t)1 << 52);
            track->counts_epochs = true;
        }
    }
    track->epoch = epoch;
    track->highest = SC_MAX(track->highest, track->epoch_start + step);
    return track->epoch_start + step;
}

sc_track *sc_add_roles(sc_reader *reader, const sc_log_format *format, const sc_roles *roles, int rank) {
    sc_value step = value_in(roles, SC_ROLE_STEP), epoch = value_in(roles, SC_ROLE_EPOCH);
    if (step.ends_line && reader->line_is_cut && !roles->field[SC_ROLE_LOSS]) return NULL;
    sc_add_validation(reader, step, value_in(roles, SC_ROLE_VALIDATION));
    sc_role role = roles->field[SC_ROLE_LOSS] ? SC_ROLE_LOSS : SC_ROLE_NORM;
    if (!roles->field[role] || (!step.present && (role == SC_ROLE_NORM || reader->keys.step_key)))
        return NULL;

    char name[LONGEST_NAME + 1];
    (void)snprintf(name, sizeof name, "%.*s", (int)SC_MIN(roles->field[role]->name.size, LONGEST_NAME),
                   roles->field[role]->name.data);
    /* Lines with a step and lines with none are two series, whatever their names. */
    sc_meaning meaning = {role, step.present ? roles->fit[role] : SC_MAX(roles->fit[role] - 30, 1)};
    sc_track *track = sc_track_for(reader, format, name, meaning);
    sc_record record = sc_record_of(roles);
    if (!step.present) {
        bool same_file = track->file == (int)reader->files.count - 1;
        record.step = (same_file ? (int64_t)track->records_in_file : 0) + 1;
        track->steps_guessed = true;
    } else if (sc_value_is_step(epoch) && roles->fit[SC_ROLE_STEP] < SC_FIT_EXACT) {
        record.step = step_across_epochs(track, (int64_t)epoch.number, record.step);
    }
    if (step.ends_line && reader->line_is_cut && track->count &&
        record.step <= track->steps[track->count - 1].step)
        return NULL;
    track->several_ranks |= track->rank && rank >= 0 && track->rank != rank + 1;
    track->rank = rank + 1;
    sc_track_add(reader, track, &record);
    return role == SC_ROLE_LOSS ? track : NULL;
}

int sc_rank_in(const char *text) {
    const char *at = strstr(text, "rank");
    if (!at) return -1;
    at += 4 + strspn(at + 4, " :=_-\"'");
    return sc_is_digit(*at) ? (int)(strtol(at, NULL, 10) & 0xffffff) : -1;
}

sc_value sc_json_value(const sc_json *value) {
    bool numeric = value && (value->type == SC_JSON_NUMBER || value->type == SC_JSON_STRING);
    return numeric ? sc_value_of(value->text, strlen(value->text)) : (sc_value){0};
}

static bool marks_validation(const sc_json *member, const char *name) {
    if (member->type != SC_JSON_STRING ||
        !sc_word_in((sc_bytes){name, strlen(name)}, "split mode phase stage type event "))
        return false;
    char word[16] = {0};
    for (size_t i = 0; i + 1 < sizeof word && member->text[i]; i++) word[i] = sc_lower(member->text[i]);
    return sc_word_is_validation((sc_bytes){word, strlen(word)});
}

static size_t add_members(sc_reader *reader, const sc_json *object, const char *prefix, sc_field *fields,
                          size_t count) {
    size_t first = count;
    bool validation = false;
    SC_JSON_EACH (member, object) {
        if (!member->key || count == SC_MOST_FIELDS || strlen(prefix) > LONGEST_NAME) break;
        const char *name = sc_lower_copy(&reader->scratch, member->key, strnlen(member->key, LONGEST_NAME));
        validation |= marks_validation(member, name);
        if (*prefix) name = sc_format(&reader->scratch, "%s/%s", prefix, name);
        if (member->type == SC_JSON_OBJECT) count = add_members(reader, member, name, fields, count);
        sc_value value =
            sc_json_value(member->type == SC_JSON_ARRAY && member->count == 1 ? member->first : member);
        if (value.present && count < SC_MOST_FIELDS)
            fields[count++] = (sc_field){{name, strlen(name)}, value};
    }
    for (size_t i = first; validation && i < count; i++) {
        const char *name = sc_format(&reader->scratch, "eval/%s", fields[i].name.data);
        fields[i].name = (sc_bytes){name, strlen(name)};
    }
    return count;
}

size_t sc_json_fields(sc_reader *reader, const sc_json *object, sc_field *fields) {
    return add_members(reader, object, "", fields, 0);
}
