/* Tables with a header row: plain CSV, Lightning's metrics.csv, and the exports of Weights & Biases and
 * TensorBoard. The header may come after a title, and cells may be split by , ; | tabs or spaces. */
#include <stdio.h>
#include <string.h>

#include "logs/formats/reader.h"

#define TABLE(name, first, loss)                                                                             \
    {name, .trust = 2, .first_step = (first), .averaging = (loss), .drops_zeros = true}
static const sc_log_format plain = TABLE("csv", -1, SC_LOSS_UNKNOWN),
                           wandb = TABLE("wandb-csv", -1, SC_LOSS_UNKNOWN),
                           lightning = TABLE("lightning-csv", -1, SC_LOSS_UNKNOWN);

enum { MOST_COLUMNS = 4096, LONGEST_NUMBER = 64, RIVAL_FIT = 10, TITLE_LINES = 20 };

struct sc_csv {
    const sc_log_format *format;
    char separator;
    size_t width;
    bool has_rows;
    struct {
        size_t index;
        sc_bytes name;
        int fit; /* 0: there is no such column */
    } columns[SC_ROLES];
    size_t split_column, rank_column; /* plus 1 */
    const char *rival;
    sc_strings names;
};

typedef struct {
    sc_bytes cells[MOST_COLUMNS];
    size_t count;
} row;

static sc_bytes trim(const char *at, const char *end, const char *junk) {
    while (at < end && strchr(junk, *at)) at++;
    while (end > at && strchr(junk, end[-1])) end--;
    return (sc_bytes){at, (size_t)(end - at)};
}

static void split_row(const char *at, char separator, row *out) {
    out->cells[0] = (sc_bytes){at, 0};
    for (out->count = 0; out->count < MOST_COLUMNS; at++) {
        if (separator == ' ') at += strspn(at, " \t");
        if (separator == ' ' && !*at) return;
        const char *start = at;
        for (bool quoted = false; *at && (quoted || (*at != separator && !(separator == ' ' && *at == '\t')));
             at++)
            quoted ^= *at == '"';
        out->cells[out->count++] = trim(start, at, " \t\"'=");
        if (!*at) return;
    }
}

/* A launcher's prefix lands in the first cell. */
static sc_bytes without_prefix(sc_bytes cell) {
    const char *end = cell.data + cell.size, *at = end;
    while (at > cell.data && at[-1] != ':' && at[-1] != ']' && at[-1] != '|') at--;
    return trim(at, end, " \t\"'#");
}

/* Spreadsheets write 2,5 and 1.000,5 and 1 000. A step has no fraction, so any mark in threes there is for
 * thousands. */
static sc_value cell_value(sc_bytes cell, bool is_step) {
    char text[LONGEST_NUMBER];
    size_t size = 0, commas = 0, last_mark = 0;
    if (cell.size >= sizeof text || (cell.size && sc_is_letter(cell.data[0])))
        return sc_value_of(cell.data, cell.size);
    for (size_t i = 0; i < cell.size; i++) {
        commas += cell.data[i] == ',';
        if (cell.data[i] == ',' || cell.data[i] == '.') last_mark = i;
    }
    bool in_threes = is_step && last_mark && cell.size - last_mark == 4 && cell.data[0] != '0' &&
                     (commas || last_mark < 4);
    char point = (char)(in_threes ? 0 : commas == 1 && cell.data[last_mark] == ',' ? ',' : '.');
    for (size_t i = 0; i < cell.size; i++) {
        char c = cell.data[i];
        if (c == point)
            text[size++] = '.';
        else if (c != ',' && c != '.' && c != ' ' && c != '\'')
            text[size++] = c;
    }
    return sc_value_of(text, size);
}

/* Weights & Biases names a column `RUN - METRIC`. A key may name the metric, the run, or both. */
static sc_meaning column_meaning(sc_reader *reader, sc_bytes name, bool exported) {
    const char *dash = NULL;
    for (size_t i = 0; exported && i + 3 < name.size; i++)
        if (memcmp(name.data + i, " - ", 3) == 0) dash = name.data + i;
    if (!dash) return sc_meaning_of(reader, name);
    sc_bytes run = {name.data, (size_t)(dash - name.data)}, metric = {dash + 3, name.size - run.size - 3};
    const char *key = reader->keys.loss_key;
    if (key && strlen(key) == run.size && memcmp(key, run.data, run.size) == 0)
        return sc_name_meaning(metric, &(sc_log_keys){0});
    if (key && strlen(key) == name.size && memcmp(key, name.data, name.size) == 0)
        return (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT};
    return sc_meaning_of(reader, metric);
}

static void add_column(sc_reader *reader, struct sc_csv *table, sc_bytes name, size_t index,
                       sc_meaning meaning) {
    if (sc_word_in(name, "split mode phase stage ")) table->split_column = index + 1;
    if (sc_word_in(name, "rank ")) table->rank_column = index + 1;
    int best = table->columns[meaning.role].fit;
    if (meaning.role == SC_ROLE_LOSS && best && meaning.fit + RIVAL_FIT > best &&
        best + RIVAL_FIT > meaning.fit) {
        sc_bytes loser = meaning.fit > best ? table->columns[SC_ROLE_LOSS].name : name;
        table->rival = meaning.fit == best || SC_MAX(best, meaning.fit) < SC_FIT_EXACT - 4
                           ? sc_strndup(&reader->scratch, loser.data, loser.size)
                           : NULL;
    }
    if (meaning.fit <= best) return;
    table->columns[meaning.role].index = index;
    table->columns[meaning.role].name = name;
    table->columns[meaning.role].fit = meaning.fit;
}

static bool read_header(sc_reader *reader, const sc_line *line, char separator, row *cells,
                        struct sc_csv *table) {
    split_row(line->text, separator, cells);
    if (!cells->count || (cells->count == 1 && separator != ' ')) return false;
    bool exported =
        strstr(line->text, "__min") || (strstr(line->text, " - ") && sc_word_in(cells->cells[0], "step "));
    bool tensorboard = strstr(line->text, "wall time") && strstr(line->text, "value");
    *table =
        (struct sc_csv){.format = exported ? &wandb : &plain, .separator = separator, .width = cells->count};
    for (size_t i = 0; i < cells->count; i++) {
        sc_bytes name = i || exported ? cells->cells[i] : without_prefix(cells->cells[i]);
        bool prefix = separator == ' ' && table->width > 1 && !table->names.count && cells->cells[i].size &&
                      !without_prefix(cells->cells[i]).size;
        if (prefix) { /* rows are matched to the header from the right */
            table->width--;
            continue;
        }
        sc_field field;
        if (cell_value(name, false).present ||
            (name.size && memchr(name.data, '=', name.size) && !exported) ||
            (!exported &&
             sc_split_fields(sc_strndup(&reader->scratch, name.data, name.size), name.size, &field, 1) &&
             field.value.decimals > 0))
            return false;
        sc_meaning meaning = column_meaning(reader, name, exported);
        if (tensorboard && sc_word_in(name, "value ")) meaning = (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT};
        if (meaning.role == SC_ROLE_LOSS && name.size > 5 &&
            memcmp(name.data + name.size - 5, "_step", 5) == 0)
            table->format = exported ? &wandb : &lightning;
        add_column(reader, table, name, table->names.count, meaning);
        SC_PUSH(&reader->scratch, &table->names, sc_strndup(&reader->scratch, name.data, name.size));
    }
    if (table->format == &plain && strstr(line->text, "epoch") && table->columns[SC_ROLE_STEP].fit &&
        table->columns[SC_ROLE_VALIDATION].fit && sc_starts_with(line->text, "epoch,"))
        table->format = &lightning;
    bool has_loss = table->columns[SC_ROLE_LOSS].fit > 0, has_step = table->columns[SC_ROLE_STEP].fit > 0;
    if (has_step && separator != ' ')
        SC_EACH (const char *, name, &table->names) sc_saw_name(reader, (sc_bytes){*name, strlen(*name)});
    /* With no step column, too much other text would pass for a header: it must open the file. */
    bool opens_file = reader->line <= TITLE_LINES && table->columns[SC_ROLE_LOSS].fit > SC_FIT_DOUBTFUL;
    return has_loss &&
           (has_step || (opens_file && !reader->keys.step_key && (separator != ' ' || table->width == 1)));
}

static bool try_header(sc_reader *reader, const sc_line *line, row *cells) {
    struct sc_csv table, *old = reader->state.csv;
    bool found = false;
    for (const char *separator = "\t;,| "; *separator && !found; separator++)
        found = (*separator == ' ' || strchr(line->text, *separator)) &&
                read_header(reader, line, *separator, cells, &table);
    if (!found || (old && old->has_rows && table.separator != old->separator)) return false;
    if (!old) old = reader->state.csv = SC_NEW(reader->arena, struct sc_csv, 1);
    for (size_t role = 0; role < SC_ROLES; role++) {
        sc_bytes *name = &table.columns[role].name;
        if (table.columns[role].fit)
            name->data = sc_strndup(reader->arena, name->data, name->size = SC_MIN(name->size, 200));
    }
    table.rival = sc_strdup(reader->arena, table.rival);
    table.names = (sc_strings){0};
    *old = table;
    return false; /* it may be any other line too: only rows prove a header */
}

static bool is_blank(sc_bytes cell) { return !cell.size || sc_word_in(cell, "none null na n/a #n/a - "); }

static bool mostly_numbers(const sc_bytes *cells, size_t count) {
    size_t numbers = 0;
    for (size_t i = 0; i < count; i++) numbers += !cells[i].size || cell_value(cells[i], false).present;
    return 2 * numbers > count;
}

static bool read_row(sc_reader *reader, struct sc_csv *table, const sc_line *line, row *cells) {
    split_row(line->text, table->separator, cells);
    sc_bytes *cell = cells->cells;
    size_t count = cells->count;
    if (!count) return false;
    for (; count > 1 && count > table->width && !without_prefix(cell[0]).size && cell[0].size; count--)
        cell++;
    for (; count > 1 && count > table->width && table->separator == '|' && !cell[0].size &&
           cell[count - 1].size;
         count--)
        cell++;
    while (count > table->width && !cell[count - 1].size) count--;
    if (!count || (table->separator == ' ' && count != table->width)) return false;
    cell[0] = without_prefix(cell[0]);

    sc_field fields[SC_ROLES];
    sc_roles roles = {0};
    for (size_t role = 1; role < SC_ROLES; role++) {
        size_t index = table->columns[role].index;
        if (!table->columns[role].fit || index >= count) continue;
        fields[role] =
            (sc_field){table->columns[role].name,
                       cell_value(cell[index],
                                  role == SC_ROLE_STEP && (table->separator == ';' ||
                                                           memchr(cell[index].data, ',', cell[index].size)))};
        fields[role].value.ends_line =
            fields[role].value.present && cell[index].data + cell[index].size == line->text + line->size;
        if (fields[role].value.present) roles.field[role] = &fields[role];
        roles.fit[role] = table->columns[role].fit;
    }
    bool has_step = roles.field[SC_ROLE_STEP] && sc_value_is_step(fields[SC_ROLE_STEP].value);
    if (table->columns[SC_ROLE_STEP].fit ? !has_step : !roles.field[SC_ROLE_LOSS]) return false;
    size_t loss = table->columns[SC_ROLE_LOSS].index;
    if (count > table->width) {
        if (table->has_rows || roles.field[SC_ROLE_LOSS])
            sc_log_note(reader, "rows with more cells than the header were dropped: with decimal commas, "
                                "split the cells by `;`");
        return table->has_rows;
    }
    if (!has_step && (count < table->width || (!table->has_rows && !mostly_numbers(cell, count))))
        return false;
    if (!roles.field[SC_ROLE_LOSS] && loss < count && !is_blank(cell[loss]) && has_step)
        sc_log_note(reader, "line %ld was dropped: its `%s` is not a number", reader->line,
                    table->columns[SC_ROLE_LOSS].name.data);
    if (table->split_column && table->split_column <= count &&
        sc_word_is_validation(cell[table->split_column - 1])) {
        roles.field[SC_ROLE_VALIDATION] = roles.field[SC_ROLE_LOSS];
        roles.field[SC_ROLE_LOSS] = roles.field[SC_ROLE_NORM] = NULL;
    }
    sc_value rank = table->rank_column && table->rank_column <= count
                        ? cell_value(cell[table->rank_column - 1], true)
                        : (sc_value){0};
    sc_track *track = sc_add_roles(reader, table->format, &roles,
                                   sc_value_is_step(rank) ? (int)SC_MIN(rank.number, 1e6) : -1);
    if (track && !table->has_rows && table->rival)
        sc_log_note(reader, "read the column `%s`, though `%s` fits too: `--loss-key` picks one", track->name,
                    table->rival);
    table->has_rows |= track != NULL;
    return track || table->has_rows;
}

bool sc_csv_line(sc_reader *reader, const sc_line *line) {
    struct sc_csv *table = reader->state.csv;
    if (reader->state.has_steps && !table) return false;
    row cells;
    return (table && read_row(reader, table, line, &cells)) || try_header(reader, line, &cells);
}
