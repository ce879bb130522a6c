/* One JSON object or Python dict a line, and JSON documents of the same records or of columns. */
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format jsonl = SC_GENERAL_FORMAT("jsonl", 1), json = SC_GENERAL_FORMAT("json", 1);

static sc_bytes label_in(sc_reader *reader, const sc_json *object) {
    sc_text label = {.arena = &reader->scratch};
    SC_JSON_EACH (member, object) {
        sc_bytes key = sc_bytes_of(member->key);
        /* A `name` is as often the metric's or the logger's. */
        if (member->type == SC_JSON_STRING && (sc_is_label_name(key) || sc_word_in(key, "mode ")) &&
            (!sc_word_in(key, "name mode ") || sc_names_run(sc_bytes_of(member->text)) >= SC_RUN_LAYOUT))
            sc_text_printf(&label, "%s%s", label.size ? " " : "", member->text);
        if (member->type == SC_JSON_NUMBER && sc_word_in(key, "tp tp_size gpus num_gpus world_size ") &&
            !sc_json_get(object, "rank"))
            sc_text_printf(&label, "%s%s=%s", label.size ? " " : "", member->key, member->text);
    }
    return (sc_bytes){label.data, label.size};
}

static bool add_fields(sc_reader *reader, const sc_log_format *format, sc_field *fields, size_t count,
                       sc_bytes label, int rank) {
    sc_roles roles = sc_find_roles(reader, fields, count);
    roles.label = label;
    roles.rank = rank;
    for (size_t i = 0; i < count && roles.field[SC_ROLE_STEP]; i++) sc_saw_name(reader, fields[i].name);
    return sc_add_roles(reader, format, &roles) || roles.field[SC_ROLE_STEP];
}

bool sc_jsonl_line(sc_reader *reader, const sc_line *line) {
    const char *at = strchr(line->text, '{');
    if (!at || !strchr("\"'", at[1 + strspn(at + 1, " ")])) return false;
    sc_json *object = NULL;
    size_t used = 0, before = (size_t)(at - line->text);
    sc_error problem;
    sc_field fields[2 * SC_MOST_FIELDS];
    if (sc_json_parse(&reader->scratch, at, line->size - before, &object, &used, &problem) != SC_OK) {
        if (strstr(problem.message, "limit")) reader->refusal = sc_strdup(reader->arena, problem.message);
        if (reader->refusal || (reader->line_is_cut && !strchr(at, '}'))) return true;
        /* A record that is almost JSON, with a stray comma or a `tensor(...)`, still belongs to the series.
         */
        if (strchr(at + 1, '{') || !strchr(at, '}')) return false;
        size_t count = sc_split_fields(line->text, line->size, fields, SC_MOST_FIELDS);
        const sc_field *loss = sc_find_roles(reader, fields, count).field[SC_ROLE_LOSS];
        if (sc_is_list(loss ? loss->name.data + loss->name.size : strchr(at, '['))) return false;
        return add_fields(reader, &jsonl, fields, count, (sc_bytes){0}, sc_rank_in(line->text));
    }
    size_t count = sc_json_fields(reader, object, fields);
    /* `step 10 {"loss": 2.3}` */
    count += sc_split_fields(sc_strndup(&reader->scratch, line->text, before), before, fields + count,
                             SC_MOST_FIELDS);
    return add_fields(reader, &jsonl, fields, count, label_in(reader, object), sc_rank_in(line->text));
}

static bool read_rows(sc_reader *reader, const sc_json *rows) {
    bool found = false;
    SC_JSON_EACH (row, rows) {
        sc_field fields[SC_MOST_FIELDS];
        sc_bytes label = row->type == SC_JSON_OBJECT ? label_in(reader, row) : (sc_bytes){0};
        found |= row->type == SC_JSON_OBJECT &&
                 add_fields(reader, &json, fields, sc_json_fields(reader, row, fields),
                            label.size ? label : sc_bytes_of(rows->key), 0);
        sc_arena_free(&reader->scratch);
    }
    return found;
}

/* {"step": [1, 2], "loss": [2.5, 2.4]} or {"loss": {"1": 2.5, "2": 2.4}}, and the same under the name of each
 * run. */
static void find_columns(sc_reader *reader, const sc_json *object, const char *prefix, sc_columns *columns) {
    SC_JSON_EACH (member, object) {
        if (!member->key || columns->count >= SC_MOST_FIELDS) return;
        const char *name = sc_format(reader->arena, "%s%.100s", prefix, member->key);
        bool indexed = member->count > 1 && member->first->key && sc_is_digit(*member->first->key);
        if (member->type == SC_JSON_OBJECT && !*prefix && !indexed)
            find_columns(reader, member, sc_format(reader->arena, "%s/", name), columns);
        if ((member->type != SC_JSON_ARRAY && !indexed) || !member->first || member->first->first) continue;
        sc_column column = {.field.name = sc_bytes_of(name)}, index = {.field.name = sc_bytes_of("i")};
        SC_JSON_EACH (cell, member) {
            SC_PUSH(reader->arena, &column.values, sc_json_value(cell));
            if (indexed) SC_PUSH(reader->arena, &index.values, sc_value_of(cell->key, strlen(cell->key)));
        }
        if (indexed && !columns->count) SC_PUSH(reader->arena, columns, index);

        SC_PUSH(reader->arena, columns, column);
    }
}

bool sc_records_document(sc_reader *reader, const sc_json *root) {
    if (root->type == SC_JSON_ARRAY) return read_rows(reader, root);
    bool found = false, reference = false;
    SC_JSON_EACH (member, root) {
        sc_bytes name = sc_bytes_of(member->key);
        bool is_run = found ? sc_names_run(name) && (reference || !sc_word_is_validation(name)) : true;
        if (member->type == SC_JSON_ARRAY && is_run) found |= read_rows(reader, member);
        reference |= sc_names_run(name) == SC_RUN_REFERENCE;
    }
    sc_columns columns = {0};
    if (!found) find_columns(reader, root, "", &columns);
    return found || (columns.count && sc_add_columns(reader, &json, &columns));
}
