/* Columns of numbers with no header: `step loss`, TensorBoard's download (seconds, step, value) and MLflow's
 * metric files (milliseconds, value, step). */
#include <string.h>

#include "logs/formats/cells.h"
#include "logs/formats/reader.h"

static const sc_log_format bare = SC_GENERAL_FORMAT("columns", 1), mlflow = SC_GENERAL_FORMAT("mlflow", 1);

enum { WIDEST = 16, MLFLOW_WIDTH = 3 };
static const double EARLIEST_TIME = 1e9, EARLIEST_MILLISECONDS = 1e12; /* since 1970: the year 2001 */

typedef enum { CONSTANT, TIME, COUNT, MEASURE } kind;

static kind kind_of(const sc_column *column) {
    const sc_value *first = column->values.items;
    bool whole = true, constant = true, time = true;
    SC_EACH (const sc_value, value, &column->values) {
        whole &= sc_value_is_step(*value);
        constant &= value->number == first->number;
        time &= value->number >= EARLIEST_TIME;
    }
    return time ? TIME : !whole ? MEASURE : constant ? CONSTANT : COUNT;
}

static size_t rises(const sc_column *column) {
    size_t count = 0;
    for (size_t i = 1; i < column->values.count; i++)
        count += column->values.items[i].number > column->values.items[i - 1].number;
    return count;
}

static bool never_falls(const sc_column *column) {
    for (size_t i = 1; i < column->values.count; i++)
        if (column->values.items[i].number < column->values.items[i - 1].number) return false;
    return true;
}

/* MLflow keeps `train/loss` in RUN/metrics/train/loss. */
static sc_bytes metric_of_file(sc_reader *reader) {
    const char *path = reader->files.items[reader->files.count - 1], *name = strrchr(path, '/');
    name = name ? name + 1 : path;
    for (const char *at = strstr(path, "metrics/"); at; at = strstr(at + 1, "metrics/"))
        name = at + strlen("metrics/");
    return sc_bytes_of(sc_lower_copy(reader->arena, name, strlen(name)));
}

/* A file that was named by itself is the loss, whatever it is called. In a folder its name decides. */
static void name_the_measure(sc_reader *reader, sc_field *field, bool is_mlflow) {
    sc_bytes metric = metric_of_file(reader);
    if (reader->in_folder || (is_mlflow && sc_meaning_of(reader, metric).role == SC_ROLE_LOSS)) {
        *field = (sc_field){metric};
    } else if (!field->meaning.asked) {
        field->meaning = (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT};
        sc_log_note(reader, "there is no header, so `%s` was read as the loss", field->name.data);
    }
}

static void note_choice(sc_reader *reader, const sc_columns *columns, kind wanted, const char *what,
                        const char *flag) {
    sc_text names = {.arena = reader->arena};
    SC_EACH (const sc_column, column, columns)
        if (kind_of(column) == wanted)
            sc_text_printf(&names, "%s`%s`", names.size ? " or " : "", column->field.name.data);
    if (!reader->in_folder)
        sc_log_note(reader,
                    "there is no header, and the %s could be %s: pick one with `%s N`, or add a header row "
                    "such as `step,loss`",
                    what, names.data, flag);
}

/* One count that mostly rises is the step. Of two, the first may be the epoch. */
static bool name_the_counts(sc_reader *reader, sc_columns *columns) {
    sc_column *counts[WIDEST];
    size_t count = 0;
    SC_EACH (sc_column, column, columns)
        if (kind_of(column) == COUNT) counts[count++] = column;
    if (!count || reader->keys.step_key) return true;
    size_t rows = counts[0]->values.count;
    bool epochs = count == 2 && never_falls(counts[0]) && rises(counts[0]) < rises(counts[1]);
    if ((count > 1 && !epochs) ||
        (!never_falls(counts[epochs]) && 3 * rises(counts[epochs]) < 2 * (rows - 1))) {
        note_choice(reader, columns, COUNT, "step", "--step-key");
        return false;
    }
    if (epochs) counts[0]->field.meaning = (sc_meaning){SC_ROLE_EPOCH, SC_FIT_EXACT};
    counts[epochs]->field.meaning = (sc_meaning){SC_ROLE_STEP, SC_FIT_DOUBTFUL};
    return true;
}

bool sc_add_bare_columns(sc_reader *reader, sc_columns *columns) {
    sc_column *measures[WIDEST];
    size_t count = 0;
    bool asked = false;
    SC_EACH (sc_column, column, columns) {
        sc_bytes name =
            sc_bytes_of(sc_format(reader->arena, "column %d", (int)(column - columns->items) + 1));
        column->field = (sc_field){name, .meaning = sc_meaning_of(reader, name)};
        asked |= column->field.meaning.asked;
        if (kind_of(column) == MEASURE) measures[count++] = column;
    }
    bool is_mlflow = columns->count == MLFLOW_WIDTH &&
                     columns->items[0].values.items[0].number >= EARLIEST_MILLISECONDS && count == 1 &&
                     measures[0] == &columns->items[1];
    bool two_runs = count == 2 && !reader->in_folder &&
                    sc_start_alike(measures[0]->values.items[0].number, measures[1]->values.items[0].number);
    if (count > 1 && !two_runs && !asked) note_choice(reader, columns, MEASURE, "loss", "--loss-key");
    if ((count != 1 && !two_runs && !asked) || !name_the_counts(reader, columns)) return false;
    for (size_t i = 0; i < count && !asked; i++) name_the_measure(reader, &measures[i]->field, is_mlflow);
    return sc_add_columns(reader, is_mlflow ? &mlflow : &bare, columns);
}

/* Splits a line that is all numbers, and returns its separator; else 0. */
static char split_numbers(const char *line, sc_row *row) {
    row->cells[0] = sc_bytes_of(line);
    row->count = 1;
    if (sc_skip_wrapper(line, line + row->cells[0].size) > line &&
        sc_cell_value(row->cells[0], false).present)
        return ' '; /* print(loss) */
    for (const char *separator = "\t;| ,"; *separator; separator++) {
        if (!strchr(line, *separator) && *separator != ',') continue;
        sc_split_row(line, *separator, row);
        sc_drop_prefixes(row, 1);
        if (*separator == '|' && row->count > 1 && !row->cells[0].size) sc_drop_cells(row, 0, 1);
        if (*separator == '|' && row->count > 1 && !row->cells[row->count - 1].size) row->count--;
        if (row->count > MLFLOW_WIDTH && *separator == ' ' &&
            sc_cell_value(row->cells[0], false).number >= EARLIEST_MILLISECONDS)
            row->count = MLFLOW_WIDTH; /* the name of a data set may follow */
        size_t numbers = 0, blanks = 0;
        for (size_t i = 0; i < row->count; i++) {
            sc_bytes cell = row->cells[i];
            bool spaced = *separator == '\t' || *separator == ';' || !memchr(cell.data, ' ', cell.size);
            numbers += spaced && sc_cell_value(cell, false).present;
            blanks += sc_cell_is_blank(cell);
        }
        if (numbers && numbers + blanks == row->count) return *separator;
    }
    return 0;
}

/* Names that shardcheck does not know are a header all the same, and the user must pick among them. */
static bool is_header(sc_reader *reader, const char *line, char separator, size_t width, sc_row *row) {
    sc_split_row(line, separator, row);
    size_t names = 0;
    for (size_t i = 0; i < row->count; i++) names += sc_cell_is_text(row->cells[i]);
    if (names != width || (width == 1 && strchr(line, ' ')) ||
        (separator == ' ' && !sc_has_word(sc_bytes_of(line), "step steps iter iteration epoch ")))
        return false;
    for (size_t i = 0; i < row->count; i++) sc_saw_name(reader, row->cells[i]);
    return true;
}

/* A line or two of many numbers are lists without their brackets. */
static bool read_as_lists(sc_reader *reader, const sc_columns *columns) {
    sc_text lists = {.arena = reader->state.unread.arena};
    for (size_t row = 0; row < columns->items[0].values.count; row++) {
        sc_text_add(&lists, "[");
        SC_EACH (const sc_column, column, columns) {
            sc_value value = column->values.items[row];
            sc_text_printf(&lists, "%.*f ", SC_MAX(value.decimals, 0), value.number);
        }
        sc_text_add(&lists, "]\n");
    }
    return sc_read_lists(reader, lists.data);
}

bool sc_read_bare_rows(sc_reader *reader, const char *text) {
    sc_arena *arena = reader->state.unread.arena;
    sc_columns columns = {0};
    sc_row row;
    size_t rows = 0, other_lines = 0;
    const char *above = "";
    for (char *line = sc_strdup(arena, text), *next = NULL; line && *line; line = next) {
        char *stop = strchr(line, '\n');
        next = stop ? stop + 1 : NULL;
        if (stop) *stop = 0;
        char separator = split_numbers(line, &row);
        if (!separator) {
            bool words = sc_cell_is_text(sc_bytes_of(line));
            other_lines += words;
            above = words ? line : above;
            continue;
        }
        for (size_t i = 0; !rows && i < row.count; i++) SC_PUSH(arena, &columns, (sc_column){0});
        if (row.count != columns.count) {
            if (!stop) break;
            if (!reader->in_folder && other_lines < rows)
                sc_log_note(reader,
                            "the rows of numbers differ in width: add a header row, such as `step,loss`");
            return false;
        }
        for (size_t i = 0; i < row.count; i++) {
            sc_value value = sc_cell_value(row.cells[i], false);
            value.ends_line = !stop && i + 1 == row.count;
            value.blank = !value.present && !value.ends_line;
            SC_PUSH(arena, &columns.items[i].values, value);
        }
        if (!rows++ && is_header(reader, above, separator, columns.count, &row)) return false;
    }
    if (!rows || other_lines > rows) return false;
    if (rows <= 2 && columns.count > MLFLOW_WIDTH && kind_of(&columns.items[0]) == MEASURE)
        return read_as_lists(reader, &columns);
    return rows + (columns.count > 1) > 1 && columns.count <= WIDEST && sc_add_bare_columns(reader, &columns);
}
