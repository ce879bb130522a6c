/* One JSON object or Python dict a line, and JSON documents of the same records or of columns. */
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format jsonl = {"jsonl", .trust = 1, .first_step = -1, .averaging = SC_LOSS_UNKNOWN,
                                    .drops_zeros = true};
static const sc_log_format json = {"json", .trust = 1, .first_step = -1, .averaging = SC_LOSS_UNKNOWN,
                                   .drops_zeros = true};

static bool add_fields(sc_reader *reader, const sc_log_format *format, const sc_field *fields, size_t count,
                       int rank) {
    sc_roles roles = sc_find_roles(reader, fields, count);
    for (size_t i = 0; i < count && roles.field[SC_ROLE_STEP]; i++) sc_saw_name(reader, fields[i].name);
    return sc_add_roles(reader, format, &roles, rank) || roles.field[SC_ROLE_STEP];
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
        return add_fields(reader, &jsonl, fields,
                          sc_split_fields(line->text, line->size, fields, SC_MOST_FIELDS),
                          sc_rank_in(line->text));
    }
    size_t count = sc_json_fields(reader, object, fields);
    /* `step 10 {"loss": 2.3}` */
    count += sc_split_fields(sc_strndup(&reader->scratch, line->text, before), before, fields + count,
                             SC_MOST_FIELDS);
    return add_fields(reader, &jsonl, fields, count, sc_rank_in(line->text));
}

static bool read_rows(sc_reader *reader, const sc_json *rows) {
    bool found = false;
    SC_JSON_EACH (row, rows) {
        sc_field fields[SC_MOST_FIELDS];
        found |= row->type == SC_JSON_OBJECT &&
                 add_fields(reader, &json, fields, sc_json_fields(reader, row, fields), -1);
        sc_arena_free(&reader->scratch);
    }
    return found;
}

/* {"step": [1, 2], "loss": [2.5, 2.4]}: columns as long as the loss belong to it. */
static bool read_columns(sc_reader *reader, const sc_json *object) {
    sc_field fields[SC_MOST_FIELDS];
    const sc_json *cells[SC_MOST_FIELDS];
    uint32_t lengths[SC_MOST_FIELDS];
    size_t count = 0;
    SC_JSON_EACH (column, object) {
        if (column->type != SC_JSON_ARRAY || !column->first || !column->key || count == SC_MOST_FIELDS)
            continue;
        size_t size = strlen(column->key);
        fields[count] =
            (sc_field){{sc_lower_copy(reader->arena, column->key, size), size}, sc_json_value(column->first)};
        lengths[count] = column->count;
        cells[count++] = column->first;
    }
    const sc_field *loss = sc_find_roles(reader, fields, count).field[SC_ROLE_LOSS];
    if (!loss) return false;
    for (uint32_t row = 0, rows = lengths[loss - fields]; row < rows; row++) {
        for (size_t i = 0; i < count; i++) {
            fields[i].value = lengths[i] == rows ? sc_json_value(cells[i]) : (sc_value){0};
            if (cells[i]) cells[i] = cells[i]->next;
        }
        add_fields(reader, &json, fields, count, -1);
    }
    return true;
}

bool sc_records_document(sc_reader *reader, const sc_json *root) {
    if (root->type == SC_JSON_ARRAY) return read_rows(reader, root);
    SC_JSON_EACH (member, root)
        if (member->type == SC_JSON_ARRAY && read_rows(reader, member)) return true;
    return read_columns(reader, root);
}
