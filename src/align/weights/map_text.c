/* An expression is evaluated as it is read. With no reference at hand the same code only checks it. */
#include "align/weights/map_text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LARGEST_FILE = 1 << 20,
    MOST_LINES = 10000,
    LONGEST_NAME = 512,
    DEEPEST = 8,
    MOST_STEPS = 32,
    MOST_REPEATS = 1 << 16,
    MOST_QUOTED = 30
};
#define LARGEST_NUMBER ((int64_t)1 << 40)
#define FORM                                                                                                 \
    "write `TEST_NAME = REFERENCE_NAME` on each line; docs/alignment.md lists what else a line can say"

typedef struct {
    sc_arena *arena;
    const char *at;
    sc_evaluation *e;    /* its `wholes` are NULL while the text is only checked */
    const char *unbound; /* a wildcard that the test's name does not have */
    sc_strings names;    /* that were read */
    int stars;           /* in the last of them */
    int depth, stacks;   /* of open brackets, and of the stacks among them */
    bool changed;
} reader;

const char *sc_shape_text(sc_arena *arena, const sc_shape *shape) {
    sc_text text = {.arena = arena};
    for (int axis = 0; axis < shape->axes; axis++)
        sc_text_printf(&text, "%s%lld", axis ? ", " : "", (long long)shape->size[axis]);
    return sc_format(arena, "[%s]", sc_text_string(&text));
}

static const sc_weight_view *fail(reader *r, const char *problem) {
    if (!r->e->problem) r->e->problem = problem;
    return NULL;
}

static const sc_weight_view *expected(reader *r, const char *what) {
    int length = (int)SC_MIN(strcspn(r->at, "\n"), MOST_QUOTED);
    return fail(r, length ? sc_format(r->arena, "expected %s, not `%.*s`", what, length, r->at)
                          : sc_format(r->arena, "expected %s before the line's end", what));
}

/* Within brackets a line may go on in the next. */
static void skip_space(reader *r) { r->at += strspn(r->at, r->depth ? " \n" : " "); }

static bool take(reader *r, const char *word) {
    skip_space(r);
    bool found = !r->e->problem && sc_starts_with(r->at, word);
    r->at += found ? strlen(word) : 0;
    return found;
}

/* Names. */

static size_t wildcard_length(const char *at) {
    size_t length = *at == '{';
    while (length && (isalnum((unsigned char)at[length]) || at[length] == '_')) length++;
    return *at == '*' ? 1 : length && at[length] == '}' ? length + 1 : 0;
}

/* Those with no name are numbered within each name. */
static const char *wildcard(reader *r) {
    size_t length = wildcard_length(r->at);
    r->at += length;
    return length > 2 ? sc_strndup(r->arena, r->at - length, length)
                      : sc_format(r->arena, "{*%d}", ++r->stars);
}

static bool in_name(const char *at) {
    return *at && !strchr(" \n()[]{},;:=<>", *at) && !sc_starts_with(at, "->");
}

static bool is_method(const char *at) {
    const char *start = at;
    while (sc_starts_with(at, ".T") || sc_starts_with(at, ".mT")) at = strchr(at, 'T') + 1;
    if (*at != '.') return at > start && !in_name(at);
    for (at++; isalpha((unsigned char)*at) || *at == '_';) at++;
    return *at == '(';
}

/* What wrappers add to the names in a state_dict, and traces leave out. */
static size_t wrapper_length(const char *at, bool first) {
    static const char *const wrappers[] = {"module.", "_orig_mod.", "_checkpoint_wrapped_module.",
                                           "_fsdp_wrapped_module."};
    for (size_t i = !first; i < SC_COUNT(wrappers); i++)
        if (sc_starts_with(at, wrappers[i])) return strlen(wrappers[i]);
    return 0;
}

static const char *read_name(reader *r) {
    sc_text name = {.arena = r->arena};
    skip_space(r);
    for (r->stars = 0; name.size <= LONGEST_NAME;) {
        size_t index = *r->at == '[' ? wildcard_length(r->at + 1) + strspn(r->at + 1, "0123456789") : 0;
        if (name.size && index && sc_starts_with(r->at + 1 + index, "].") && !is_method(r->at + 2 + index)) {
            const char *end = r->at++ + index + 2; /* `layers[0].weight`, as in Python */
            sc_text_printf(&name, ".%s",
                           isdigit((unsigned char)*r->at) ? sc_strndup(r->arena, r->at, index) : wildcard(r));
            r->at = end;
        } else if (wildcard_length(r->at)) {
            sc_text_add(&name, wildcard(r));
        } else if ((!name.size || name.data[name.size - 1] == '.') && wrapper_length(r->at, !name.size)) {
            r->at += wrapper_length(r->at, !name.size);
        } else if (in_name(r->at) && !is_method(r->at)) {
            sc_text_append(&name, r->at++, 1);
        } else {
            break;
        }
    }
    if (!name.size) expected(r, "a name");
    if (name.size > LONGEST_NAME)
        fail(r, sc_format(r->arena, "a name is longer than %d characters", LONGEST_NAME));
    return sc_strndup(r->arena, sc_text_string(&name), name.size - sc_ends_with(sc_text_string(&name), "."));
}

static const char *value_of(const sc_name_match *match, const char *wildcard) {
    for (size_t i = 0; i < match->wildcards.count; i++)
        if (sc_equal(match->wildcards.items[i], wildcard)) return match->values.items[i];
    return NULL;
}

static void bind(sc_arena *arena, sc_name_match *match, const char *wildcard, const char *value) {
    SC_PUSH(arena, &match->wildcards, wildcard);
    SC_PUSH(arena, &match->values, value);
}

/* A wildcard runs up to a dot, or to the text that follows it in the pattern. */
bool sc_name_matches(sc_arena *arena, const char *pattern, const char *name, sc_name_match *out) {
    *out = (sc_name_match){0};
    name += wrapper_length(name, true);
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *name++) return false;
            continue;
        }
        const char *after = strchr(pattern, '}') + 1;
        size_t length = 1, most = strcspn(name, "."), fixed = strcspn(after, "{.");
        while (length < most && (!fixed || strncmp(name + length, after, fixed) != 0)) length++;
        if (!most) return false;
        const char *wildcard = sc_strndup(arena, pattern, (size_t)(after - pattern)),
                   *value = sc_strndup(arena, name, length);
        bind(arena, out, wildcard, value);
        if (!sc_equal(value_of(out, wildcard), value)) return false;
        pattern = after;
        name += length;
    }
    out->rest = name;
    return !*name || *name == '.';
}

static const char *bound(reader *r, const char *wildcard) {
    const char *value = value_of(&r->e->match, wildcard);
    if (value || !r->e->wholes) return value ? value : "0";
    if (!r->e->problem) r->unbound = wildcard;
    fail(r, "a wildcard on the right has none on the left, and lies in no `stack` or `cat`");
    return "0";
}

static const sc_weight_view *named_view(reader *r) {
    const char *pattern = read_name(r);
    SC_PUSH(r->arena, &r->names, pattern);
    sc_text name = {.arena = r->arena};
    for (size_t length; *pattern && r->e->wholes; pattern += length) {
        length = *pattern == '{' ? strcspn(pattern, "}") + 1 : strcspn(pattern, "{");
        const char *part = sc_strndup(r->arena, pattern, length);
        sc_text_add(&name, *pattern == '{' ? bound(r, part) : part);
    }
    if (!r->e->wholes || r->e->problem) return NULL;
    sc_text_add(&name, r->e->match.rest);
    const sc_whole *whole = r->e->source = sc_table_get(r->e->wholes, sc_hash_string(name.data));
    if (!whole) r->e->missing = name.data;
    return whole ? sc_view_of(r->arena, whole)
                 : fail(r, sc_format(r->arena, "the reference has no weight `%s`", name.data));
}

/* Numbers. */

static bool take_number(reader *r, int64_t *out) {
    skip_space(r);
    char *end = NULL;
    if (wildcard_length(r->at))
        return sc_parse_integer(bound(r, wildcard(r)), out) ||
               fail(r, "a wildcard that is an index stands for no number");
    if (!isdigit((unsigned char)r->at[*r->at == '-'])) return false;
    *out = strtoll(r->at, &end, 10);
    r->at = end;
    return (*out > -LARGEST_NUMBER && *out < LARGEST_NUMBER) || fail(r, "a number is too large");
}

/* The rest of a call: `1, 0)`, `(4, -1))` or `dim=1)`. */
static sc_shape read_numbers(reader *r) {
    sc_shape list = {0};
    bool bracketed = take(r, "(") || take(r, "[");
    do {
        if (take(r, "dim") || take(r, "axis")) take(r, "=");
        if (list.axes == SC_MAX_AXES || !take_number(r, &list.size[list.axes])) break;
        list.axes++;
    } while (take(r, ","));
    if ((bracketed && !take(r, ")") && !take(r, "]")) || !take(r, ")")) expected(r, "a number or `)`");
    r->depth--;
    return list;
}

static int64_t from_start(int64_t index, int64_t size) { return index < 0 ? index + size : index; }

/* Operations. A view is NULL after a problem, and while the text is only checked. */

static const sc_weight_view *checked(reader *r, const sc_weight_view *result, const sc_weight_view *given,
                                     const char *start) {
    r->changed = true;
    if (result || !given) return result;
    return fail(r, sc_format(r->arena, "`%.*s` is impossible for the shape %s", (int)(r->at - start), start,
                             sc_shape_text(r->arena, sc_view_shape(given))));
}

static const sc_weight_view *indexed(reader *r, const sc_weight_view *view) {
    int64_t axis = 0;
    do {
        int64_t size = view && axis < sc_view_shape(view)->axes ? sc_view_shape(view)->size[axis] : 0,
                first = 0, end = size, step = 1;
        bool single = take_number(r, &first);
        if (take(r, ":")) {
            take_number(r, &end);
            if (take(r, ":")) take_number(r, &step);
            view =
                sc_view_slice(r->arena, view, axis++, from_start(first, size), from_start(end, size), step);
        } else {
            view = single ? sc_view_select(r->arena, view, axis, from_start(first, size))
                          : expected(r, "an index");
        }
    } while (take(r, ","));
    if (!take(r, "]")) expected(r, "`]`");
    r->depth--;
    return view;
}

static const sc_weight_view *reshaped(reader *r, const sc_weight_view *view, sc_shape shape) {
    int64_t left = sc_shape_count(sc_view_shape(view));
    for (int i = 0; i < shape.axes; i++) left /= SC_MAX(shape.size[i], 1);
    for (int i = 0; i < shape.axes; i++)
        if (shape.size[i] == -1) shape.size[i] = left;
    return sc_view_reshape(r->arena, view, &shape);
}

static const sc_weight_view *method(reader *r, const sc_weight_view *view) {
    enum { TURN, TRANSPOSE, PERMUTE, RESHAPE, VIEW, CONTIGUOUS };
    static const char *const calls[] = {".t(",       ".transpose(", ".permute(",
                                        ".reshape(", ".view(",      ".contiguous("};
    int64_t axes = view ? sc_view_shape(view)->axes : 0;
    size_t call = TURN;
    sc_shape list = {0};
    if (!take(r, ".T") && !take(r, ".mT")) {
        while (call < SC_COUNT(calls) && !take(r, calls[call])) call++;
        if (call == SC_COUNT(calls)) return expected(r, "`.T`, `.transpose`, `.permute` or `.reshape`");
        r->depth++;
        list = read_numbers(r);
    }
    if (!view || call == CONTIGUOUS) return view;
    if (call == RESHAPE || call == VIEW) return reshaped(r, view, list);
    for (int i = 0; i < list.axes; i++) list.size[i] = from_start(list.size[i], axes);
    if (call == PERMUTE) return list.axes == axes ? sc_view_permute(r->arena, view, list.size) : NULL;
    if (list.axes)
        return list.axes == 2 ? sc_view_transpose(r->arena, view, list.size[0], list.size[1]) : NULL;
    return axes < 2 ? view : sc_view_transpose(r->arena, view, axes - 2, axes - 1);
}

static const sc_weight_view *expression(reader *r);

/* One with a wildcard of its own stands for as many as the reference has, numbered from 0. */
static void read_argument(reader *r, sc_weight_views *parts, bool repeats) {
    const reader start = *r;
    const sc_weight_view *view = expression(r);
    const char *wildcard = repeats ? r->unbound : NULL, *end = NULL;
    if (!wildcard) SC_PUSH(r->arena, parts, view);
    for (int number = 0; wildcard; number++) {
        *r = start;
        r->e->problem = NULL;
        bind(r->arena, &r->e->match, wildcard, sc_format(r->arena, "%d", number));
        view = number < MOST_REPEATS ? expression(r) : fail(r, "a wildcard stands for too many tensors");
        r->e->match.values.count = --r->e->match.wildcards.count;
        if (r->e->problem) break;
        SC_PUSH(r->arena, parts, view);
        end = r->at;
    }
    if (!end || !r->e->missing) return;
    *r = start;
    r->at = end;
    r->e->problem = r->e->missing = NULL;
}

static const sc_weight_view *joined(reader *r, bool stacks) {
    sc_weight_views parts = {0};
    bool listed = take(r, "[") || take(r, "("), repeats = stacks || !r->stacks;
    r->stacks += stacks;
    for (bool more = true; more;) {
        read_argument(r, &parts, repeats);
        more = take(r, ",");
        skip_space(r);
        size_t digits = strspn(r->at, "-0123456789");
        bool axis_follows = (digits && !in_name(r->at + digits)) ||
                            ((sc_starts_with(r->at, "dim") || sc_starts_with(r->at, "axis")) &&
                             r->at[strspn(r->at, "dimaxs ")] == '=');
        more &= !axis_follows && !strchr("])", *r->at);
    }
    r->stacks -= stacks;
    if (listed && (take(r, "]") || take(r, ")"))) take(r, ",");
    int64_t axis = read_numbers(r).size[0];
    r->changed = true;
    if (r->e->problem || !parts.items[0]) return NULL;
    axis = from_start(axis, sc_view_shape(parts.items[0])->axes + stacks);
    const sc_weight_view *view = (stacks ? sc_view_stack : sc_view_cat)(r->arena, &parts, axis);
    sc_text shapes = {.arena = r->arena};
    for (size_t i = 0; !view && i < SC_MIN(parts.count, DEEPEST); i++)
        sc_text_printf(&shapes, "%s%s", i ? ", " : "",
                       sc_shape_text(r->arena, sc_view_shape(parts.items[i])));
    return view ? view
                : fail(r, sc_format(r->arena, "the shapes %s cannot be joined along axis %lld", shapes.data,
                                    (long long)axis));
}

static const sc_weight_view *shard(reader *r, const char *start) {
    const sc_weight_view *view = expression(r);
    if (!take(r, ",")) return expected(r, "the number of shards");
    sc_shape list = read_numbers(r);
    int64_t count = list.size[0], axes = view ? sc_view_shape(view)->axes : 0,
            axis = from_start(list.size[1], axes),
            size = axis >= 0 && axis < axes && count > 0
                       ? (sc_view_shape(view)->size[axis] + count - 1) / count
                       : 0,
            first = size ? r->e->shard % count * size : 0,
            end = size ? SC_MIN(first + size, sc_view_shape(view)->size[axis]) : 0;
    return checked(r, sc_view_slice(r->arena, view, axis, first, end, 1), view, start);
}

static const sc_weight_view *expression(reader *r) {
    skip_space(r);
    const char *start = r->at;
    if (r->depth > DEEPEST) return fail(r, "the brackets are nested too deeply");
    take(r, "torch.");
    bool stacks = take(r, "stack("), joins = stacks || take(r, "cat(") || take(r, "concat("),
         splits = !joins && take(r, "shard(");
    r->at = joins || splits ? r->at : start;
    r->depth += joins || splits;
    const sc_weight_view *view = joins ? joined(r, stacks) : splits ? shard(r, start) : named_view(r);
    for (int steps = 0; !r->e->problem && (*r->at == '[' || *r->at == '.'); steps++) {
        if (steps == MOST_STEPS) return fail(r, "a line has too many steps");
        start = r->at;
        r->depth += *start == '[';
        view = checked(r, take(r, "[") ? indexed(r, view) : method(r, view), view, start);
    }
    if (*r->at == '(') expected(r, "`cat`, `stack` or `shard` before this bracket");
    return r->e->problem ? NULL : view;
}

const sc_weight_view *sc_map_evaluate(sc_arena *arena, const char *text, sc_evaluation *evaluation) {
    return expression(&(reader){arena, text, evaluation});
}

/* Lines. */

/* Also the punctuation of a JSON object, a Python dictionary or a YAML list. */
static void skip_between_lines(reader *r) {
    while (*r->at && (strchr(" \n,;}", *r->at) || (*r->at == '{' && !wildcard_length(r->at)) ||
                      (*r->at == '-' && strchr(" -\n", r->at[1]))))
        r->at++;
}

static sc_map_line read_line(reader *r) {
    static const char *const signs[] = {"=>", "->", "<-", "<=", "=", ":", ","};
    sc_map_line line = {.name = read_name(r)};
    if (*r->at && strchr("[(.", *r->at))
        fail(r, "the left side must be the plain name of a weight in the test");
    for (size_t i = 0; i < SC_COUNT(signs) && !take(r, signs[i]);) i++;
    line.expression = r->at;
    r->names = (sc_strings){0};
    r->changed = false;
    expression(r);
    skip_space(r);
    if (!strchr("\n,;}", *r->at)) expected(r, "the line's end");
    line.sources = r->names;
    line.plain = !r->changed;
    return line;
}

sc_status sc_map_text_parse(sc_arena *arena, const char *text, sc_map_lines *out, sc_error *err) {
    sc_evaluation unevaluated = {0};
    reader r = {arena, text, &unevaluated};
    *out = (sc_map_lines){0};
    int number = 1;
    for (skip_between_lines(&r); *r.at; skip_between_lines(&r)) {
        for (; text < r.at; text++) number += *text == '\n';
        sc_map_line line = read_line(&r);
        line.line = number;
        const sc_diag place = {.line = number, .hint = FORM};
        if (unevaluated.problem) return sc_fail(err, SC_ERR_USAGE, &place, "%s", unevaluated.problem);
        if (out->count == MOST_LINES)
            return sc_fail(
                err, SC_ERR_USAGE,
                (&(sc_diag){.line = number, .hint = "let `*` stand for the numbers of layers and experts"}),
                "the map has more than %d lines", MOST_LINES);
        SC_PUSH(arena, out, line);
    }
    return out->count ? SC_OK : sc_refuse(err, FORM, "the map names no weight");
}

/* The file. */

/* PowerShell and Notepad write UTF-16. */
static sc_bytes as_utf8(sc_arena *arena, sc_bytes file) {
    const unsigned char *bytes = (const unsigned char *)file.data;
    if (file.size < 2 || (bytes[0] && bytes[1] && bytes[0] + bytes[1] != 0xff + 0xfe)) return file;
    size_t high = bytes[0] != 0xfe && bytes[0];
    char *text = SC_NEW(arena, char, 2 * file.size), *end = text;
    for (size_t i = 0; i + 1 < file.size; i += 2)
        end = sc_utf8_put(end, (uint32_t)bytes[i + high] << 8 | bytes[i + !high]);
    return (sc_bytes){text, (size_t)(end - text)};
}

static const char *plain_text(sc_arena *arena, const char *at) {
    /* The byte order mark, spaces that do not break or show, curly quotes, an arrow and old line ends. */
    static const char *const spellings[][2] = {
        {"\ufeff", ""},  {"\u200b", ""},  {"\u00a0", " "},  {"\u2018", " "}, {"\u2019", " "},
        {"\u201c", " "}, {"\u201d", " "}, {"\u2192", "->"}, {"\r\n", "\n"},  {"\r", "\n"},
        {"\t", " "},     {"\"", " "},     {"'", " "},       {"`", " "}};
    sc_text text = {.arena = arena};
    while (*at) {
        size_t i = 0;
        while (i < SC_COUNT(spellings) && !sc_starts_with(at, spellings[i][0])) i++;
        bool after_gap = !text.size || strchr(" \n,;)]", text.data[text.size - 1]); /* names may hold a `#` */
        if (i < SC_COUNT(spellings)) {
            sc_text_add(&text, spellings[i][1]);
            at += strlen(spellings[i][0]);
        } else if (after_gap && (*at == '#' || sc_starts_with(at, "//"))) {
            at += strcspn(at, "\r\n");
        } else {
            sc_text_append(&text, at++, 1);
        }
    }
    return sc_printable(arena, sc_text_string(&text), true);
}

sc_status sc_map_text_read(sc_arena *arena, const char *path, const char **out, sc_error *err) {
    sc_bytes file;
    sc_map_lines lines;
    SC_TRY(sc_file_map(arena, path, &file, err));
    if (file.size > LARGEST_FILE)
        return sc_fail_at(err, SC_ERR_USAGE, path, FORM, "a map may have at most %d bytes", LARGEST_FILE);
    file = as_utf8(arena, file);
    if (file.size && memchr(file.data, 0, file.size))
        return sc_fail_at(err, SC_ERR_USAGE, path, FORM, "this is no text file");
    *out = plain_text(arena, file.size ? sc_strndup(arena, file.data, file.size) : "");
    sc_status status = sc_map_text_parse(arena, *out, &lines, err);
    if (status != SC_OK) (void)snprintf(err->file, sizeof err->file, "%s", path);
    return status;
}
