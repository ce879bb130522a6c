/* Tables with a header row and a row for each step: plain CSV, Markdown, aligned text, Lightning's
 * metrics.csv, and the exports of Weights & Biases, TensorBoard and MLflow. */
#include <math.h>
#include <string.h>

#include "logs/formats/cells.h"
#include "logs/formats/reader.h"

static const sc_log_format plain = SC_GENERAL_FORMAT("csv", 2), wandb = SC_GENERAL_FORMAT("wandb-csv", 2),
                           lightning = SC_GENERAL_FORMAT("lightning-csv", 2),
                           unnamed = SC_GENERAL_FORMAT("csv", 0);

enum { TITLE_LINES = 20, WAYS = 3, MOST_LABELS = 4, MOST_HEADINGS = 24, LONGEST_HEADING = 48 };

typedef struct {
    sc_field field;
    size_t index;
    const char *run;
} column;

typedef struct {
    const sc_log_format *format;
    char separator;
    size_t width;
    sc_strings names, runs;
    SC_VEC(column) columns;                                                     /* those with a role */
    size_t step_column, split_column, rank_column, metric_column, value_column; /* plus 1 */
    size_t labels[MOST_LABELS], label_count; /* the columns that name a row's run or experiment */
    size_t middles[MOST_HEADINGS];           /* twice the offset of each heading's middle in its line */
    size_t run_columns;                      /* losses whose names say which run they belong to */
    size_t rows;
    bool has_norm, counts_epochs;
    bool by_values; /* no heading says that its columns are two runs */
} table;

/* Aligned text can be split in several ways. The first row shows which is right. */
struct sc_csv {
    sc_arena arena;
    table ways[WAYS];
    size_t count;
};

static void free_tables(void *csv) { sc_arena_free(&((struct sc_csv *)csv)->arena); }

/* Weights & Biases names a column `RUN - METRIC`. A key may name the metric, the run, or both. */
static void split_export_name(sc_reader *reader, sc_arena *arena, column *out) {
    sc_bytes name = out->field.name;
    const char *dash = NULL;
    for (const char *at = strstr(name.data, " - "); at; at = strstr(at + 1, " - ")) dash = at;
    if (!dash) return;
    out->run = sc_strndup(arena, name.data, (size_t)(dash - name.data));
    bool named = sc_equal(reader->keys.loss_key, name.data);
    out->field.meaning =
        named ? out->field.meaning : sc_meaning_of(reader, sc_bytes_of(dash + strlen(" - ")));
}

/* `step=3` and `loss 2.5` are values. `loss (tp=2)`, `loss tp=2` and `loss 2` are headings. */
static bool holds_value(sc_reader *reader, sc_bytes name) {
    sc_field field;
    if (!sc_split_fields(name.data, name.size, &field, 1)) return false;
    sc_role role = sc_meaning_of(reader, field.name).role;
    if (role == SC_ROLE_STEP || role == SC_ROLE_EPOCH) return true;
    if (field.value.decimals <= 0 && sc_names_run(field.name) == SC_RUN_LAYOUT) return false;
    return role != SC_ROLE_NONE && field.name.data == name.data && !strchr(name.data, '(') &&
           (field.value.decimals > 0 || strpbrk(name.data, ":="));
}

static int copies_before(const table *t, sc_bytes name) {
    int copies = 0;
    SC_EACH (const char *, earlier, &t->names) copies += sc_equal(*earlier, name.data);
    return copies;
}

static void add_column(sc_arena *arena, table *t, column found) {
    if (!found.field.meaning.role || t->columns.count == SC_MOST_FIELDS) return;
    SC_PUSH(arena, &t->columns, found);
    if (found.field.meaning.role != SC_ROLE_LOSS && found.field.meaning.role != SC_ROLE_NORM) return;
    if (!sc_strings_hold(&t->runs, found.run)) SC_PUSH(arena, &t->runs, found.run);
}

static const column *best_column(const table *t, sc_role role) {
    const column *best = NULL;
    SC_EACH (const column, each, &t->columns)
        if (each->field.meaning.role == role && (!best || each->field.meaning.fit > best->field.meaning.fit))
            best = each;
    return best;
}

static bool is_remark(sc_bytes name) {
    return !name.size || sc_is_label_name(name) || sc_names_other_measure(name) ||
           sc_has_word(name, "description observation observations note notes comment result status match ");
}

/* A Markdown row opens with a bar. */
static size_t first_column(const table *t) {
    return t->separator == '|' && !*t->names.items[0] && t->width > 1;
}

/* Much of a job's output has words such as `gpu` in it. Headings are few and short, and the first is the
 * step's or the experiment's. */
static bool looks_like_headings(const table *t) {
    SC_EACH (const char *, name, &t->names)
        if (strlen(*name) > LONGEST_HEADING || strpbrk(*name, "[]{}")) return false;
    size_t first = first_column(t);
    bool labelled = !*t->names.items[first] || sc_is_label_name(sc_bytes_of(t->names.items[first])) ||
                    t->step_column == first + 1;
    return t->width <= MOST_HEADINGS &&
           (labelled || !sc_is_aligned(t->separator) || t->separator == SC_WIDE_GAPS);
}

/* `step | tp=1 | tp=2`: the headings name only the runs. */
static void add_unnamed_runs(sc_reader *reader, sc_arena *arena, table *t) {
    sc_meaning meaning = sc_assumed_meaning(reader);
    SC_VEC(column) found = {0};
    size_t named = 0;
    for (size_t i = 0; i < t->names.count; i++) {
        sc_bytes name = sc_bytes_of(t->names.items[i]);
        bool is_label = !t->step_column && i == first_column(t);
        if (is_label || is_remark(name) || sc_meaning_of(reader, name).role) continue;
        SC_PUSH(arena, &found, (column){{name, .meaning = meaning}, i, name.data});
        named += sc_names_run(name) || strchr(name.data, '='); /* `bs=8` */
    }
    bool has_difference = best_column(t, SC_ROLE_DIFFERENCE);
    bool a_pair = found.count == 2 && (t->step_column || has_difference) &&
                  !sc_word_in(found.items[0].field.name, "train training ");
    if (named < 2 && !a_pair) return;
    t->by_values = !named && !has_difference;
    t->format = &unnamed;
    SC_EACH (column, each, &found)
        if (a_pair || sc_names_run(each->field.name) || strchr(each->run, '=')) add_column(arena, t, *each);
}

static void note_special(table *t, sc_bytes name, size_t place) {
    if (sc_word_in(name, "split mode phase stage ")) t->split_column = place;
    if (sc_word_in(name, "rank ")) t->rank_column = place;
    if (sc_word_in(name, "tag key metric variable ")) t->metric_column = place;
    if (sc_word_in(name, "value ")) t->value_column = place;
}

static bool read_names(sc_reader *reader, sc_arena *arena, const sc_line *line, const sc_row *row, table *t) {
    bool tensorboard = strstr(line->text, "wall time") && strstr(line->text, "value");
    for (size_t i = 0; i < row->count; i++) {
        bool bare = i || t->format == &wandb || !sc_without_prefix(row->cells[0]).size;
        sc_bytes name = sc_numbered_name(arena, bare ? row->cells[i] : sc_without_prefix(row->cells[i]), 1);
        if (sc_cell_value(name, false).present || (t->format != &wandb && holds_value(reader, name)))
            return false;
        column found = {{name, .meaning = sc_meaning_of(reader, name)}, i};
        if (t->format == &wandb) split_export_name(reader, arena, &found);
        if (tensorboard && sc_word_in(name, "value ") && !found.field.meaning.asked)
            found.field.meaning = (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT};
        sc_role role = found.field.meaning.role;
        if (role == SC_ROLE_LOSS && sc_ends_with(name.data, "_step") && t->format == &plain)
            t->format = &lightning;
        if (role && t->columns.count < SC_MOST_FIELDS)
            found.field.name = sc_numbered_name(arena, name, copies_before(t, name) + 1);
        if (i < MOST_HEADINGS)
            t->middles[i] = 2 * (size_t)(row->cells[i].data - line->text) + row->cells[i].size;
        note_special(t, name, i + 1);
        add_column(arena, t, found);
        SC_PUSH(arena, &t->names, name.data);
    }
    return true;
}

static bool read_header(sc_reader *reader, const sc_line *line, char separator, sc_row *row, table *t) {
    sc_arena *arena = &reader->scratch;
    sc_split_row(line->text, separator, row);
    if (sc_is_aligned(separator)) sc_drop_prefixes(row, 1);
    if (!row->count || (row->count == 1 && separator != ' ')) return false;
    if (separator == ' ' && sc_runs_follow_losses(row)) return false;
    if (separator == SC_WIDE_GAPS && sc_starts_with(line->text, "  ") && sc_names_run(row->cells[0]) &&
        !sc_is_label_name(row->cells[0]) &&
        !sc_has_word(sc_bytes_of(line->text), "step iter iteration epoch "))
        sc_add_corner(row);
    bool exported = strstr(line->text, "__min") ||
                    (strstr(line->text, " - ") && separator == ',' && sc_word_in(row->cells[0], "step "));
    *t = (table){.format = exported ? &wandb : &plain, .separator = separator, .width = row->count};
    if (!read_names(reader, arena, line, row, t)) return false;
    const column *step = best_column(t, SC_ROLE_STEP);
    t->step_column = step ? step->index + 1 : 0;
    if (t->format == &plain && step && best_column(t, SC_ROLE_VALIDATION) &&
        sc_starts_with(line->text, "epoch,"))
        t->format = &lightning;
    if (step && !sc_is_aligned(separator))
        SC_EACH (const char *, name, &t->names) sc_saw_name(reader, sc_bytes_of(*name));
    if (!t->value_column || !step) t->metric_column = 0;
    if (!best_column(t, SC_ROLE_LOSS) && !t->metric_column && looks_like_headings(t))
        add_unnamed_runs(reader, arena, t);
    SC_EACH (const column, each, &t->columns)
        t->run_columns +=
            each->field.meaning.role == SC_ROLE_LOSS && (each->run || sc_names_run(each->field.name));
    t->has_norm = best_column(t, SC_ROLE_NORM) != NULL;
    const column *loss = best_column(t, SC_ROLE_LOSS);
    if (step) return loss || t->metric_column || (t->has_norm && reader->state.last_track);
    /* With no step column, too much other text would pass for a header: it must open the file. */
    if (!loss || reader->keys.step_key) return false;
    if (t->run_columns > 1) return looks_like_headings(t) && !reader->state.has_steps;
    return reader->line <= TITLE_LINES && loss->field.meaning.fit > SC_FIT_DOUBTFUL &&
           (separator == SC_WIDE_GAPS || !sc_is_aligned(separator) || t->width == 1 ||
            best_column(t, SC_ROLE_EPOCH) || sc_is_label_name(sc_bytes_of(t->names.items[0])));
}

/* The header was read into the scratch arena, which does not outlive the line. */
static table kept_table(sc_arena *arena, const table *from) {
    table t = *from;
    t.names = t.runs = (sc_strings){0};
    memset(&t.columns, 0, sizeof t.columns);
    SC_EACH (const char *, name, &from->names) SC_PUSH(arena, &t.names, sc_strdup(arena, *name));
    SC_EACH (const column, each, &from->columns) {
        column copy = *each;
        copy.field.name.data = sc_strdup(arena, each->field.name.data);
        copy.run = sc_strdup(arena, each->run);
        add_column(arena, &t, copy);
    }
    return t;
}

static void try_header(sc_reader *reader, const sc_line *line, sc_row *row) {
    table found[WAYS];
    size_t count = 0;
    if (strstr(line->text, "%|") /* a progress bar */ || (!reader->keys.loss_key && sc_is_prose(line->text)))
        return;
    for (const char *separator = SC_SEPARATORS; *separator && (!count || sc_is_aligned(found[0].separator));
         separator++)
        count +=
            sc_can_split(line->text, *separator) && read_header(reader, line, *separator, row, &found[count]);
    struct sc_csv *csv = reader->state.csv;
    if (!count || (csv && csv->ways[0].rows && found[0].separator != csv->ways[0].separator &&
                   !(sc_is_aligned(found[0].separator) && sc_is_aligned(csv->ways[0].separator))))
        return;
    if (!csv) {
        csv = reader->state.csv = SC_NEW(reader->arena, struct sc_csv, 1);
        sc_arena_defer(reader->arena, free_tables, csv);
    }
    sc_arena_free(&csv->arena);
    for (csv->count = 0; csv->count < count; csv->count++)
        csv->ways[csv->count] = kept_table(&csv->arena, &found[csv->count]);
    reader->state.is_header =
        found[0].width > 1 && (found[0].step_column || !sc_is_aligned(found[0].separator));
}

static sc_bytes cell_at(const sc_row *row, size_t place) {
    return place && place <= row->count ? row->cells[place - 1] : (sc_bytes){"", 0};
}

/* A column names the runs if its heading or its first cell says so. */
static void find_labels(sc_reader *reader, table *t, const sc_row *row) {
    bool experiments = t->run_columns > 1;
    t->label_count = 0;
    for (size_t i = 0; i < SC_MIN(row->count, t->width) && t->label_count < (experiments ? 1U : MOST_LABELS);
         i++) {
        sc_bytes name = sc_bytes_of(t->names.items[i]), cell = row->cells[i];
        if (sc_meaning_of(reader, name).role ||
            (i + 1 == t->split_column && sc_names_run(cell) < SC_RUN_LAYOUT) || i + 1 == t->metric_column)
            continue;
        bool layout = sc_is_layout_name(name) && !t->rank_column && !experiments && !sc_word_in(cell, "0 ");
        bool text = sc_cell_is_text(cell) &&
                    (experiments ? !t->step_column
                                 : sc_names_run(cell) >= SC_RUN_LAYOUT && !strchr(name.data, '/') &&
                                       !sc_has_word(name, "device host path "));
        if (sc_is_label_name(name) || layout || text) t->labels[t->label_count++] = i;
    }
}

static sc_bytes label_of(sc_reader *reader, const table *t, const sc_row *row, size_t from, size_t to) {
    sc_text label = {.arena = &reader->scratch};
    for (size_t i = from; i < to; i++) {
        sc_bytes cell = cell_at(row, t->labels[i] + 1);
        if (!cell.size) continue;
        if (label.size) sc_text_add(&label, " ");
        if (!sc_cell_is_text(cell)) sc_text_printf(&label, "%s=", t->names.items[t->labels[i]]);
        sc_text_append(&label, cell.data, cell.size);
    }
    return (sc_bytes){label.data, label.size};
}

static int digits_of(sc_bytes cell) {
    return memchr(cell.data, '.', cell.size) && sc_cell_value(cell, false).present ? (int)cell.size : 0;
}

/* A table of experiments whose gaps were lost: a name, words, the numbers side by side, more words. */
static bool pick_out_numbers(const table *t, const sc_line *line, sc_row *row) {
    if (t->separator != SC_HEADINGS || t->step_column || t->run_columns < 2) return false;
    size_t first = t->width, last = 0, start = 0;
    SC_EACH (const column, each, &t->columns) {
        if (each->field.meaning.role == SC_ROLE_DIFFERENCE) continue;
        first = SC_MIN(first, each->index);
        last = SC_MAX(last, each->index);
    }
    size_t count = last - first + 1;
    sc_split_row(line->text, ' ', row);
    int most = 0;
    for (size_t at = 1; first && count <= SC_MOST_FIELDS && at + count <= row->count; at++) {
        int digits = SC_MIN(digits_of(row->cells[at]), digits_of(row->cells[at + 1]));
        if (digits > most) start = at;
        most = SC_MAX(most, digits);
    }
    if (!most || (!t->rows && !sc_is_label_name(sc_bytes_of(t->names.items[0])))) return false;
    memmove(row->cells + first, row->cells + start, count * sizeof *row->cells);
    for (size_t i = 1; i < t->width; i++)
        if (i < first || i > last) row->cells[i] = (sc_bytes){"", 0};
    row->count = t->width;
    return true;
}

/* In aligned text an empty cell leaves only a gap, so each number goes under the nearest heading. Where the
 * gaps were lost, all but the step count as blank. */
static bool spread_short_row(const table *t, const sc_line *line, sc_row *row) {
    if (!sc_is_aligned(t->separator) || t->step_column != 1 || t->width > MOST_HEADINGS) return false;
    sc_split_row(line->text, ' ', row);
    sc_drop_prefixes(row, 1);
    if (!row->count || row->count >= t->width || line->is_cut) return false;
    sc_bytes cells[MOST_HEADINGS];
    for (size_t i = 0; i < t->width; i++) cells[i] = i ? (sc_bytes){"", 0} : row->cells[0];
    for (size_t i = 0, place = 0; i < row->count; i++) {
        sc_bytes cell = row->cells[i];
        if (!sc_cell_value(cell, false).present) return false;
        if (!i || !strstr(line->text, "  ")) continue;
        size_t middle = 2 * (size_t)(cell.data - line->text) + cell.size;
        for (place++;
             place + row->count - i < t->width && 2 * middle > t->middles[place] + t->middles[place + 1];)
            place++;
        cells[place] = cell;
    }
    if (!t->rows && (row->count < 2 || !cells[1].size)) return false;
    row->count = t->width;
    memcpy(row->cells, cells, t->width * sizeof *cells);
    return true;
}

static sc_value value_at(const table *t, const sc_line *line, const sc_row *row, size_t place, sc_role role) {
    sc_bytes cell = cell_at(row, place);
    sc_value value = sc_cell_value(cell, role == SC_ROLE_STEP &&
                                             (t->separator == ';' || memchr(cell.data, ',', cell.size)));
    value.ends_line = value.present && cell.data + cell.size == line->text + line->size;
    value.blank = !value.present && (place < row->count || !line->is_cut);
    return value;
}

/* The cells of one run, and those that all runs share. */
static size_t fields_of(sc_reader *reader, const table *t, const sc_line *line, const sc_row *row,
                        const char *run, sc_field *fields) {
    size_t count = 0;
    SC_EACH (const column, each, &t->columns) {
        sc_role role = each->field.meaning.role;
        bool shared = !each->run && (role < SC_ROLE_LOSS || role > SC_ROLE_NORM);
        if (!shared && !sc_equal(each->run, run)) continue;
        fields[count] = each->field;
        fields[count++].value = value_at(t, line, row, each->index + 1, role);
    }
    if (t->metric_column)
        fields[count++] =
            (sc_field){cell_at(row, t->metric_column), value_at(t, line, row, t->value_column, SC_ROLE_LOSS)};
    bool wants_rest = !t->metric_column && !run && t->rows < SC_UNREAD_RECORDS;
    for (size_t i = 0; wants_rest && i < t->width && count < SC_MOST_FIELDS; i++) {
        sc_bytes name = sc_bytes_of(t->names.items[i]);
        if (!sc_meaning_of(reader, name).role)
            fields[count++] = (sc_field){name, value_at(t, line, row, i + 1, SC_ROLE_NONE)};
    }
    return count;
}

static bool add_run(sc_reader *reader, const table *t, const sc_line *line, const sc_row *row,
                    const char *run) {
    sc_field fields[SC_MOST_FIELDS + 1];
    size_t count = fields_of(reader, t, line, row, run, fields);
    for (size_t i = 0; i < count && sc_word_is_validation(cell_at(row, t->split_column)); i++) {
        if (fields[i].meaning.role == SC_ROLE_LOSS) fields[i].meaning.role = SC_ROLE_VALIDATION;
        if (fields[i].meaning.role == SC_ROLE_NORM) fields[i].value.present = false;
    }
    sc_roles roles = sc_find_roles(reader, fields, count);
    sc_value rank = sc_cell_value(cell_at(row, t->rank_column), true);
    roles.rank = sc_value_is_step(rank) ? (int)SC_MIN(rank.number, 1e6) + 1 : 0;
    /* In `experiment,layout,loss` the first names the experiment, and the rest its runs. */
    bool nested = !run && t->label_count > 1 &&
                  sc_has_word(sc_bytes_of(t->names.items[t->labels[0]]), "experiment test case ");
    roles.run = nested ? label_of(reader, t, row, 1, t->label_count).data : run;
    roles.label = label_of(reader, t, row, 0, nested ? 1 : t->label_count);
    if (t->step_column && !roles.field[SC_ROLE_STEP]) return false;
    /* An export has a row for each step of any run, and writes a NaN out. */
    if (t->format == &wandb && t->runs.count > 1 && !roles.field[SC_ROLE_NORM] &&
        !(roles.field[SC_ROLE_LOSS] && roles.field[SC_ROLE_LOSS]->value.present))
        return false;
    return sc_add_roles(reader, t->format, &roles) || roles.field[SC_ROLE_NORM];
}

static bool mostly_numbers(const sc_row *row) {
    size_t numbers = 0;
    for (size_t i = 0; i < row->count; i++)
        numbers += !row->cells[i].size || sc_cell_value(row->cells[i], false).present;
    return 2 * numbers > row->count;
}

/* Where the header is a guess, the first row must bear it out. */
static bool proves_header(const table *t, const sc_row *row) {
    if (t->format != &unnamed) return !sc_is_aligned(t->separator) || t->label_count || mostly_numbers(row);
    size_t numbers = 0;
    double first = NAN;
    SC_EACH (const column, each, &t->columns) {
        sc_value value = sc_cell_value(cell_at(row, each->index + 1), false);
        if (!each->run || value.decimals <= 0) continue;
        if (!numbers) first = value.number;
        numbers += !t->by_values || sc_start_alike(first, value.number);
    }
    return numbers > 1 && row->count == t->width;
}

static sc_bytes epoch_cell(const table *t, const sc_row *row) {
    const column *epoch = best_column(t, SC_ROLE_EPOCH);
    return cell_at(row, epoch ? epoch->index + 1 : 0);
}

/* Whether the line is a row. Notes those that look like one, and cannot be read. */
static bool check_row(sc_reader *reader, const table *t, const sc_line *line, const sc_row *row) {
    const column *loss = best_column(t, SC_ROLE_LOSS);
    sc_bytes cell = cell_at(row, loss ? loss->index + 1 : t->value_column);
    bool has_loss = sc_cell_value(cell, false).present;
    if (t->step_column && !sc_value_is_step(value_at(t, line, row, t->step_column, SC_ROLE_STEP))) {
        if (has_loss && t->rows && cell_at(row, t->step_column).size && row->count == t->width)
            sc_log_note(reader, "line %ld was dropped: its `%s` is not a step", reader->line,
                        t->names.items[t->step_column - 1]);
        return false;
    }
    if (!t->step_column && t->counts_epochs && sc_cell_is_text(epoch_cell(t, row)))
        return false; /* a summary, or a row of another table that is as wide */
    if (!t->step_column && !has_loss && !(t->rows && row->count == t->width && mostly_numbers(row)))
        return false;
    if (row->count > t->width) {
        if (t->rows || has_loss)
            sc_log_note(reader, "rows with more cells than the header were dropped: with decimal commas, "
                                "split the cells by `;`");
        return false;
    }
    if (!t->step_column && (row->count < t->width || (!t->rows && !t->label_count && !mostly_numbers(row))))
        return false;
    if (loss && !has_loss && !sc_cell_is_blank(cell))
        sc_log_note(reader, "line %ld was dropped: its `%s` is not a number", reader->line,
                    loss->field.name.data);
    return true;
}

static bool read_row(sc_reader *reader, table *t, const sc_line *line, sc_row *row) {
    const char *bar =
        sc_is_aligned(t->separator) ? strstr(line->text, ": 100%|") : NULL; /* YOLO's rows end in one */
    const char *text =
        bar ? sc_strndup(&reader->scratch, line->text, (size_t)(bar - line->text)) : line->text;
    bool fits = sc_split_to_width(text, t->separator, t->width, row) || spread_short_row(t, line, row);
    if (!(fits && (t->step_column || t->separator != SC_HEADINGS || mostly_numbers(row))) &&
        !pick_out_numbers(t, line, row) && !fits)
        return false;
    if (sc_without_prefix(row->cells[0]).size || !t->label_count)
        row->cells[0] = sc_without_prefix(row->cells[0]);
    if (!t->rows) find_labels(reader, t, row);
    if ((!t->rows && !proves_header(t, row)) || !check_row(reader, t, line, row)) return false;
    bool added = !t->runs.count && add_run(reader, t, line, row, NULL);
    SC_EACH (const char *, run, &t->runs) added |= add_run(reader, t, line, row, *run);
    if (added && t->format == &unnamed && !t->rows && best_column(t, SC_ROLE_LOSS))
        sc_log_note(reader, "the headings name no quantity, so their numbers were read as losses");
    t->rows += added;
    t->counts_epochs |= added && sc_cell_value(epoch_cell(t, row), false).present;
    return t->rows > 0;
}

bool sc_csv_line(sc_reader *reader, const sc_line *line) {
    struct sc_csv *csv = reader->state.csv;
    if (reader->state.has_steps && !csv) return false;
    sc_row row;
    for (size_t i = 0; csv && i < csv->count; i++) {
        if (!read_row(reader, &csv->ways[i], line, &row)) continue;
        csv->ways[0] = csv->ways[i];
        csv->count = 1;
        return true;
    }
    try_header(reader, line, &row);
    return false; /* a header may be any other line too: only rows prove it */
}
