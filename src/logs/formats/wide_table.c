/* Tables with a row for each run and a column for each step:
 *   | layout | step 1   | step 2  |
 *   | tp2    | 10.70201 | 9.74208 | */
#include <string.h>

#include "logs/formats/cells.h"
#include "logs/formats/reader.h"

static const sc_log_format wide = {"csv", .trust = 1, .first_step = -1, .drops_zeros = true};

enum { FEWEST_BARE_STEPS = 3, LONGEST_HEADING = 26 };

struct sc_wide_table {
    char separator;
    size_t width, first;              /* `first` is the column of the first step */
    double steps[SC_MOST_COLUMNS];    /* below 0: the column is no step's */
    sc_role roles[SC_MOST_COLUMNS];   /* where the heading names the quantity too */
    char label[SC_LONGEST_TITLE + 1]; /* the heading of the first column */
    sc_meaning assumed;
};

/* `step 10`, `loss@10`, `grad norm (iter 10)`; with `bare`, also `10`. */
static double step_in(sc_reader *reader, sc_bytes cell, bool bare, sc_role *role) {
    sc_bytes rest = cell, word, before = {"", 0};
    *role = sc_has_word(cell, "norm gnorm ") ? SC_ROLE_NORM
            : sc_has_word(cell, "loss ")     ? SC_ROLE_LOSS
                                             : SC_ROLE_NONE;
    if (cell.size > LONGEST_HEADING || sc_names_other_measure(cell)) return -1;
    for (; sc_next_word(&rest, &word); before = word) {
        size_t letters = 0;
        while (letters < word.size && !sc_is_digit(word.data[letters])) letters++;
        sc_value step = sc_value_of(word.data + letters, word.size - letters);
        if (!sc_value_is_step(step)) continue;
        bool named =
            sc_meaning_of(reader, letters ? (sc_bytes){word.data, letters} : before).role == SC_ROLE_STEP;
        if (named || (!letters && (before.size ? word.data[-1] == '@' : bare && word.size == cell.size)))
            return step.number;
    }
    return -1;
}

static bool read_header(sc_reader *reader, const sc_line *line, char separator, sc_row *row,
                        struct sc_wide_table *t) {
    sc_split_row(line->text, separator, row);
    if (sc_is_aligned(separator)) sc_drop_prefixes(row, 1);
    sc_role role = SC_ROLE_NONE;
    if (sc_is_aligned(separator) && row->count && step_in(reader, row->cells[0], false, &role) >= 0)
        sc_add_corner(row);
    if (row->count < 3) return false;
    sc_bytes corner = row->cells[separator == '|' && !row->cells[0].size];
    bool bare = !corner.size || sc_is_label_name(corner) || sc_has_word(corner, "step steps iter iteration ");
    size_t count = 0, numbers = 0;
    double last = -1;
    for (size_t i = 0; i < row->count; i++) {
        sc_value value = sc_cell_value(row->cells[i], false);
        t->steps[i] = step_in(reader, row->cells[i], bare, &t->roles[i]);
        if (t->steps[i] < 0 && value.present) return false;
        if (t->steps[i] < 0) continue;
        if (!count) t->first = i;
        if (t->steps[i] <= last && !t->roles[i]) return false;
        count += t->steps[i] > last;
        numbers += value.present;
        last = t->steps[i];
    }
    if (count < (numbers ? FEWEST_BARE_STEPS : 2U) || !t->first) return false;
    t->separator = separator;
    t->width = row->count;
    t->assumed = sc_has_word(corner, "norm ") ? (sc_meaning){SC_ROLE_NORM, SC_FIT_DOUBTFUL}
                                              : sc_assumed_meaning(reader);
    memset(t->label, 0, sizeof t->label);
    memcpy(t->label, corner.data, SC_MIN(corner.size, SC_LONGEST_TITLE));
    return true;
}

/* The words before the first step's column; where there are none, the first number there. */
static const char *name_of_row(sc_reader *reader, const struct sc_wide_table *t, const sc_row *row) {
    sc_text name = {.arena = &reader->scratch};
    for (size_t i = 0; i < t->first; i++)
        if (sc_cell_is_text(row->cells[i]))
            sc_text_printf(&name, "%s%.*s", name.size ? " " : "",
                           (int)SC_MIN(row->cells[i].size, SC_LONGEST_TITLE), row->cells[i].data);
    for (size_t i = 0; i < t->first && !name.size; i++)
        if (sc_cell_value(row->cells[i], false).present)
            sc_text_printf(&name, "%s=%.*s", t->label, (int)row->cells[i].size, row->cells[i].data);
    return name.data;
}

/* Prose is full of whole numbers. */
static bool is_measured(sc_bytes cell) {
    sc_value value = sc_cell_value(cell, false);
    return value.present && (value.decimals > 0 || !isfinite(value.number));
}

static bool read_row(sc_reader *reader, const struct sc_wide_table *t, const sc_line *line, sc_row *row) {
    char separator =
        (char)(t->separator == ' ' ? SC_HEADINGS : t->separator); /* so that a name may have spaces */
    if (!sc_split_to_width(line->text, separator, t->width, row) || row->count != t->width ||
        !is_measured(row->cells[t->first]))
        return false;
    const char *name = name_of_row(reader, t, row);
    if (!name) return false;
    sc_meaning own = sc_meaning_of(reader, sc_bytes_of(name));
    bool is_run = !own.role || (own.asked && !sc_has_word(sc_bytes_of(name), "loss "));
    if (is_run && !own.asked && sc_names_other_measure(sc_bytes_of(name))) return true;
    if (sc_has_word(sc_bytes_of(name), "test ") && own.role == SC_ROLE_VALIDATION &&
        reader->state.last_track &&
        sc_names_run(sc_bytes_of(reader->state.last_track->name)) == SC_RUN_REFERENCE)
        own.role = SC_ROLE_LOSS;
    for (size_t i = t->first; i < t->width; i++) {
        sc_bytes cell = row->cells[i];
        sc_field fields[] = {
            {sc_bytes_of("step"), {t->steps[i], .present = true}, {SC_ROLE_STEP, SC_FIT_EXACT}},
            {sc_bytes_of(name), sc_cell_value(cell, false), own}};
        if (is_run) fields[1].meaning = t->roles[i] ? (sc_meaning){t->roles[i], SC_FIT_DOUBTFUL} : t->assumed;
        fields[1].value.blank = !fields[1].value.present;
        fields[1].value.ends_line = cell.data + cell.size == line->text + line->size;
        sc_roles roles = sc_find_roles(reader, fields, SC_COUNT(fields));
        roles.run = is_run ? name : NULL;
        if (t->steps[i] >= 0) sc_add_roles(reader, &wide, &roles);
    }
    return true;
}

bool sc_wide_table_line(sc_reader *reader, const sc_line *line) {
    struct sc_wide_table *t = reader->state.wide_table, found;
    if (reader->state.has_steps && !t) return false;
    sc_row row;
    if (!strpbrk(line->text, "0123456789") || (!t && sc_is_prose(line->text))) return false;
    for (const char *separator = SC_SEPARATORS; *separator && !strchr(line->text, '.'); separator++) {
        if (!sc_can_split(line->text, *separator) || !read_header(reader, line, *separator, &row, &found))
            continue;
        if (!t) t = reader->state.wide_table = SC_NEW(reader->arena, struct sc_wide_table, 1);
        *t = found;
        reader->state.is_header = true;
        return false; /* only rows prove a header */
    }
    return t && read_row(reader, t, line, &row);
}
