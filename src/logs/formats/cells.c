#include "logs/formats/cells.h"

#include <string.h>

enum { LONGEST_NUMBER = 64, PROSE_WORDS = 10 };

static const char decoration[] = " \t\"'=`*";

static sc_bytes trim(const char *at, const char *end, const char *junk) {
    while (at < end && strchr(junk, *at)) at++;
    while (end > at && strchr(junk, end[-1])) end--;
    return (sc_bytes){at, (size_t)(end - at)};
}

bool sc_is_aligned(char separator) {
    return separator == ' ' || separator == SC_WIDE_GAPS || separator == SC_HEADINGS;
}

bool sc_is_prose(const char *text) {
    size_t spaces = 0;
    for (const char *at = strchr(text, ' '); at; at = strchr(at + 1, ' ')) spaces++;
    if (spaces < PROSE_WORDS || strpbrk(text, "|\t;\"")) return false;
    static const char *const signs[] = {"  ",    "loss",       "step", "iter",
                                        "epoch", "experiment", "test", "config"};
    for (size_t i = 0; i < SC_COUNT(signs); i++)
        if (strstr(text, signs[i])) return false;
    return true;
}

bool sc_can_split(const char *text, char separator) {
    if (*text == '|' && strchr(",;", separator)) return false; /* a Markdown row */
    return sc_is_aligned(separator) || strchr(text, separator);
}

static bool ends_cell(const char *at, char separator) {
    if (!sc_is_aligned(separator)) return *at == separator;
    return *at == '\t' || (*at == ' ' && (separator != SC_WIDE_GAPS || at[1] == ' '));
}

bool sc_runs_follow_losses(const sc_row *row) {
    size_t losses = 0, followed = 0;
    for (size_t i = 0; i < row->count; i++) {
        if (!sc_word_in(row->cells[i], "loss ")) continue;
        sc_bytes next = i + 1 < row->count ? row->cells[i + 1] : sc_bytes_of(NULL);
        losses++;
        followed += *next.data == '(' || sc_names_run(next) || sc_word_in(next, "w/ w/o ");
    }
    return losses > 1 && followed == losses;
}

/* Where the gaps were lost: `Step Single GPU loss TP=2 grad norm (avg)`. */
static bool goes_on(sc_bytes before, sc_bytes word, bool runs_follow) {
    sc_bytes last = {0};
    for (sc_bytes rest = before, next; sc_next_word(&rest, &next);) last = next;
    if (!word.size || *word.data == '(' || sc_word_in(word, "gpu gpus rate time name final % ")) return true;
    if (memchr(before.data, '(', before.size) && !memchr(before.data, ')', before.size)) return true;
    if (runs_follow && sc_word_in(word, "loss grad gradient grad_norm "))
        return sc_word_in(before, "train training lm final ");
    if (runs_follow && sc_has_word(before, "loss norm ") && before.data[before.size - 1] != ')' &&
        (sc_names_run(word) || sc_word_in(word, "w/ w/o ")))
        return true;
    if (sc_cell_value(word, true).present) return sc_word_in(last, "step iter iteration run tp dp pp ");
    if (sc_word_in(word, "diff difference error rel abs "))
        return sc_word_in(last, "abs rel relative max loss norm ");
    bool complete =
        sc_word_in(last, "step steps iter iteration epoch loss norm lr rate diff experiment name config ");
    return !complete && sc_word_in(word, "loss grad gradient norm grad_norm ");
}

static void join_headings(sc_row *row) {
    bool runs_follow = sc_runs_follow_losses(row);
    size_t kept = 0;
    for (size_t i = 0; i < row->count; i++) {
        sc_bytes word = row->cells[i], *before = kept ? &row->cells[kept - 1] : NULL;
        if (before && goes_on(*before, word, runs_follow))
            before->size = (size_t)(word.data + word.size - before->data);
        else
            row->cells[kept++] = word;
    }
    row->count = kept;
}

void sc_split_row(const char *at, char separator, sc_row *out) {
    out->cells[0] = (sc_bytes){at, 0};
    for (out->count = 0; out->count < SC_MOST_COLUMNS; at++) {
        if (sc_is_aligned(separator)) at += strspn(at, " \t");
        if (sc_is_aligned(separator) && !*at) break;
        const char *start = at;
        for (bool quoted = false; *at && (quoted || !ends_cell(at, separator)); at++) quoted ^= *at == '"';
        out->cells[out->count++] = trim(start, at, decoration);
        if (!*at) break;
    }
    if (separator == SC_HEADINGS) join_headings(out);
}

sc_bytes sc_without_prefix(sc_bytes cell) {
    const char *end = cell.data + cell.size, *at = end;
    while (at > cell.data && at[-1] != ':' && at[-1] != ']' && at[-1] != '|') at--;
    return trim(at, end, " \t\"'#`*");
}

void sc_drop_cells(sc_row *row, size_t first, size_t count) {
    row->count -= count;
    memmove(row->cells + first, row->cells + first + count, (row->count - first) * sizeof *row->cells);
}

void sc_add_corner(sc_row *row) {
    row->count = SC_MIN(row->count + 1, SC_MOST_COLUMNS);
    memmove(row->cells + 1, row->cells, (row->count - 1) * sizeof *row->cells);
    row->cells[0].size = 0;
}

static bool is_prefix(sc_bytes cell) { return cell.size && !sc_without_prefix(cell).size; }

void sc_drop_prefixes(sc_row *row, size_t width) {
    size_t count = 0;
    while (row->count - count > SC_MAX(width, 1) && is_prefix(row->cells[count])) count++;
    sc_drop_cells(row, 0, count);
}

/* The name of a row may have spaces in it: `single GPU 10.8 10.5`. */
static void join_name(sc_row *row, size_t width) {
    size_t extra = row->count - width;
    if (!sc_cell_is_text(row->cells[extra]) || !sc_cell_value(row->cells[extra + 1], false).present) return;
    row->cells[0].size = (size_t)(row->cells[extra].data + row->cells[extra].size - row->cells[0].data);
    sc_drop_cells(row, 1, extra);
}

bool sc_split_to_width(const char *text, char separator, size_t width, sc_row *row) {
    bool aligned = sc_is_aligned(separator);
    sc_split_row(text, (char)(aligned ? ' ' : separator), row);
    sc_drop_prefixes(row, width);
    if (aligned && row->count > width) {
        sc_split_row(text, SC_WIDE_GAPS, row);
        sc_drop_prefixes(row, width);
        if (row->count == width && width > 1) return true;
        sc_split_row(text, ' ', row);
        sc_drop_prefixes(row, width);
        if (width > 1 && row->count == width + 1 &&
            sc_value_is_step(sc_value_of(row->cells[0].data, row->cells[0].size)) &&
            sc_cell_value(row->cells[1], false).present)
            sc_drop_cells(row, 0, 1); /* the index of a printed data frame */
        else if (width > 1 && separator != ' ')
            join_name(row, width);
    }
    while (separator == '|' && row->count > SC_MAX(width, 1) && !row->cells[0].size &&
           row->cells[row->count - 1].size)
        sc_drop_cells(row, 0, 1);
    while (row->count > width && !row->cells[row->count - 1].size) row->count--;
    return row->count && (!aligned || row->count == width);
}

bool sc_cell_is_blank(sc_bytes cell) {
    return !cell.size || sc_word_in(cell, "none null na n/a #n/a <na> - -- \xe2\x80\x94 \xe2\x80\x93 ");
}

bool sc_cell_is_text(sc_bytes cell) {
    if (sc_cell_is_blank(cell) || sc_cell_value(cell, false).present) return false;
    for (size_t i = 0; i < cell.size; i++)
        if (sc_is_letter(cell.data[i]) || (cell.data[i] & 0x80)) return true;
    return false;
}

/* Spreadsheets write 2,5 and 1.000,5 and 1 000. A step has no fraction, so any mark in threes there is for
 * thousands. */
sc_value sc_cell_value(sc_bytes cell, bool is_step) {
    const char *remark = memmem(cell.data, cell.size, " (", 2); /* `2.31 (+0.01)` */
    if (remark) cell.size = (size_t)(remark - cell.data);
    for (size_t i = 1; i + 1 < cell.size; i++) /* a tick or a cross after it */
        if (cell.data[i] == ' ' && (cell.data[i + 1] & 0x80) && memchr(cell.data, '.', i))
            cell = trim(cell.data, cell.data + i, decoration);
    char text[LONGEST_NUMBER];
    size_t size = 0, commas = 0, last_mark = 0;
    if (cell.size >= sizeof text ||
        (cell.size && (sc_is_letter(cell.data[0]) || cell.data[cell.size - 1] == ',')))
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
