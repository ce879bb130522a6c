/* Printed lists, with one value for each step, on one line or several:
 *   losses: [10.78, 10.22, 9.81]      DDP: tensor([10.78, 10.22, 9.81])      [[1731000000.25, 1, 10.78], ...]
 */
#include <string.h>

#include "logs/formats/cells.h"
#include "logs/formats/reader.h"

static const sc_log_format list = SC_GENERAL_FORMAT("list", 1);

enum { FEWEST_VALUES = 3, LONGEST_NAME = 80, MOST_OTHER_LINES = 6, WIDEST_ROW = 8 };

/* One number, bare or as `tensor(2.5, device='cuda:0')` or `'2.5'`. Returns its end, or NULL. */
static const char *scan_item(const char *at, const char *end, sc_value *value) {
    const char *inside = sc_skip_wrapper(at, end), *start = inside + (inside < end && strchr("'\"", *inside));
    start += inside > at && *start == '[';
    if (sc_starts_with(at, "none") || sc_starts_with(at, "null")) {
        *value = (sc_value){.blank = true};
        return at + strlen("none");
    }
    const char *after = sc_value_scan(start, end, value);
    if (!after || sc_is_word(*after) || *after == '.') return NULL;
    if (inside == at) return after + (start > at && *after == *at);
    after += start > inside && *after == ']';
    if (start > inside && after[-1] != ']') return NULL; /* a whole list in one tensor */
    after += strcspn(after, ")\n");
    return *after == ')' ? after + 1 : NULL;
}

/* The numbers from `at` on, as long as only `gaps` lie between them. Returns where they stop. */
static const char *scan_items(sc_arena *arena, const char *at, const char *end, const char *gaps,
                              sc_column *out) {
    for (sc_value value;;) {
        const char *start = at + strspn(at, gaps), *after = scan_item(start, end, &value);
        if (!after || (after < end && !strchr(gaps, *after) && !strchr("])\n", *after))) return start;
        value.ends_line = after == end;
        SC_PUSH(arena, &out->values, value);
        at = after;
    }
}

bool sc_is_list(const char *at) {
    if (!at) return false;
    const char *end = at + strnlen(at, 1000);
    at += strspn(at, " :=\"'");
    if (strchr("[(", *sc_skip_wrapper(at, end))) at = sc_skip_wrapper(at, end);
    at += strspn(at, "[( ");
    int count = 0;
    for (sc_value value; count < FEWEST_VALUES && at < end && (at = scan_item(at, end, &value)) != NULL;
         count++) {
        if (value.decimals <= 0 && count) return false;
        at += strspn(at, ", ");
    }
    return count == FEWEST_VALUES || (count && at && at[-1] == ',' && !*at);
}

/* `[(1, 10.78), (2, 10.22)]` */
static const char *scan_rows(sc_arena *arena, const char *at, const char *end, sc_columns *out) {
    for (at += strspn(at, ", \n"); *at == '[' || *at == '('; at += 1 + strspn(at + 1, ", \n")) {
        sc_column row = {0};
        at = scan_items(arena, at + 1, end, ", \t\n", &row);
        if (!out->count && row.values.count <= WIDEST_ROW)
            for (size_t i = 0; i < row.values.count; i++) SC_PUSH(arena, out, (sc_column){0});
        if ((*at != ']' && *at != ')') || row.values.count != out->count) break;
        for (size_t i = 0; i < out->count; i++) SC_PUSH(arena, &out->items[i].values, row.values.items[i]);
    }
    return at;
}

/* The words before a list, on its own line or else on the one above, and no further back than `floor`. */
static sc_bytes name_before(const char *floor, const char *at) {
    static const char marks[] = " \t:=\"'[({,>-#*`";
    for (const char *start = at - SC_MIN(at - floor, (ptrdiff_t)strlen("tensor(")); start < at; start++)
        if (sc_skip_wrapper(start, at + 1) == at) at = start;
    while (at > floor && (strchr(marks, at[-1]) || at[-1] == '\n')) at--;
    const char *start = at;
    while (start > floor && at - start < LONGEST_NAME && !strchr("\n{,\"'", start[-1])) start--;
    while (start < at && (strchr(marks, *start) || strchr("])", *start))) start++;
    return (sc_bytes){start, (size_t)(at - start)};
}

static bool has_fractions(const sc_column *column) {
    SC_EACH (const sc_value, value, &column->values)
        if (value->decimals > 0) return true;
    return false;
}

/* A list that is printed again as it grows replaces itself. */
static bool continues(const sc_column *before, const sc_column *now) {
    for (size_t i = 0; i < before->values.count && now->values.count > before->values.count; i++)
        if (before->values.items[i].number != now->values.items[i].number) return false;
    return now->values.count > before->values.count;
}

static void add_list(sc_reader *reader, sc_arena *arena, sc_columns *lists, sc_column found, bool alone) {
    sc_bytes name = found.field.name;
    sc_meaning meaning = sc_meaning_of(reader, name);
    if (meaning.role != SC_ROLE_STEP && !has_fractions(&found)) return;
    /* Among other text, a list of round numbers is a setting. */
    bool is_run =
        sc_names_run(name) && !sc_names_other_measure(name) && (alone || found.values.items[0].decimals > 2);
    if (!meaning.role && (is_run || (!name.size && alone))) {
        name = sc_bytes_of(sc_format(arena, "%.*s%sloss", (int)name.size, name.data, name.size ? " " : ""));
        sc_log_note(reader, "a list names no quantity, so its numbers were read as losses");
    }
    int copy = 1;
    found.field.name = sc_numbered_name(arena, name, copy);
    SC_EACH (sc_column, earlier, lists) {
        if (!sc_equal(earlier->field.name.data, found.field.name.data)) continue;
        if (continues(earlier, &found)) {
            *earlier = found;
            return;
        }
        found.field.name = sc_numbered_name(arena, name, ++copy);
    }
    if (name.size && lists->count < SC_MOST_FIELDS) SC_PUSH(arena, lists, found);
}

/* An unnamed list is the loss only in a file with little else: errors print tensors too. */
static bool has_little_else(const char *text) {
    int lines = 0;
    for (const char *at = text; *at && lines <= MOST_OTHER_LINES;
         at += strcspn(at, "\n"), at += *at == '\n') {
        const char *start = at + strspn(at, " \t[(");
        lines += sc_is_letter(*start) && sc_skip_wrapper(start, start + strnlen(start, 16)) == start;
    }
    return lines <= MOST_OTHER_LINES;
}

/* Whether `at` ends a name, as in `tp2,10.78,10.22`, and not one of the numbers. */
static bool follows_name(const char *text, const char *at) {
    const char *start = at;
    while (start > text && !strchr(" ,\t\n", start[-1])) start--;
    return sc_cell_is_text((sc_bytes){start, (size_t)(at - start)});
}

bool sc_read_lists(sc_reader *reader, const char *text) {
    sc_arena *arena = reader->state.unread.arena;
    const char *end = text + strlen(text), *floor = text;
    bool alone = has_little_else(text) && !reader->crash_weight;
    sc_columns lists = {0};
    const char *marks = alone ? "[(:=, \t" : "[(:=";
    for (const char *at = strpbrk(text, marks); at; at = strpbrk(at, marks)) {
        bool bracket = *at == '[' || *at == '(';
        if (strchr(", \t", *at) && !follows_name(text, at)) {
            at++;
            continue;
        }
        const char *inside = at + 1 + strspn(at + 1, bracket ? " \n" : " ");
        sc_column found = {0};
        sc_columns rows = {0};
        const char *stop = scan_items(arena, inside, end, bracket ? ", \t\n" : ", \t", &found);
        if (*at == '[' && !found.values.count) stop = scan_rows(arena, inside, end, &rows);
        bool nested = rows.count && rows.items[0].values.count > 1;
        bool in_name = !bracket && found.values.count && found.values.items[0].decimals <= 0 &&
                       has_fractions(&found); /* `tp=2 10.78` */
        if (in_name || (!nested && found.values.count < (*at == '[' ? 2U : FEWEST_VALUES))) {
            at++;
            continue;
        }
        found.field.name = name_before(floor, at);
        bool may_be_loss =
            found.field.name.size ? sc_meaning_of(reader, found.field.name).role == SC_ROLE_LOSS : alone;
        if (nested && rows.count > 1 && may_be_loss) return sc_add_bare_columns(reader, &rows);
        if (nested && rows.count == 1) found.values = rows.items[0].values;
        if (sc_starts_with(stop, "..."))
            sc_log_note(reader, "a list was printed with `...`; only the values before that were read");
        add_list(reader, arena, &lists, found, alone);
        at = floor = stop + (*stop && bracket ? strcspn(stop, "\n]") : 0);
    }
    return lists.count && sc_add_columns(reader, &list, &lists);
}
