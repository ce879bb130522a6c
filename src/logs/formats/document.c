/* Files that are one JSON document. */
#include <string.h>

#include "logs/formats/reader.h"

enum { LARGEST_DOCUMENT = 64 << 20, HEAD = 1 << 20, TITLE_LINES = 3, LONGEST_FENCE = 8 };

static const char *skip_space(const char *at, const char *end) {
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

typedef struct {
    const char *closed;     /* just past the outermost closing bracket, or NULL */
    const char *last_whole; /* the last comma, or the end of the last inner bracket */
    char open[SC_JSON_MAX_DEPTH + 1];
    size_t depth, depth_there;
} outline;

static const char *skip_string(const char *at, const char *end) {
    for (at++; at < end && *at != '"'; at++) at += *at == '\\' && at + 1 < end;
    return at;
}

static outline follow_brackets(const char *at, const char *end) {
    outline found = {0};
    for (; at < end && !found.closed && found.depth <= SC_JSON_MAX_DEPTH; at += at < end) {
        if (*at == '"')
            at = skip_string(at, end);
        else if (*at == '{' || *at == '[')
            found.open[found.depth++] = *at;
        else if (*at == ',' || *at == '}' || *at == ']') {
            found.depth -= *at != ',';
            found.last_whole = at + (*at != ',');
            found.depth_there = found.depth;
            if (!found.depth) found.closed = at + 1;
        }
    }
    return found;
}

static bool starts_like_json(const char *at, const char *end) {
    if (at == end || (*at != '{' && *at != '[')) return false;
    const char *second = skip_space(at + 1, end);
    return second < end && (*at == '{' ? *second == '"' : *second == '{' || *second == '[');
}

/* Where the JSON begins, after a title or a code fence; NULL if the file does not start like that. */
static const char *find_start(const char *at, const char *end) {
    for (int line = 0; at && line < TITLE_LINES; line++, at = memchr(at, '\n', (size_t)(end - at))) {
        at = skip_space(at, end);
        if (starts_like_json(at, end)) return at;
    }
    return NULL;
}

/* A file that is still being written keeps the values that are whole. */
static sc_bytes close_brackets(sc_arena *arena, const char *start, const outline *found) {
    size_t size = (size_t)(found->last_whole - start);
    char *text = sc_alloc(arena, size + found->depth_there, 1);
    memcpy(text, start, size);
    for (size_t level = found->depth_there; level-- > 0;)
        text[size++] = found->open[level] == '{' ? '}' : ']';
    return (sc_bytes){text, size};
}

static bool offer(sc_reader *reader, const sc_json *root) {
    return sc_hf_document(reader, root) || sc_golden_document(reader, root) ||
           sc_records_document(reader, root);
}

sc_status sc_read_document(sc_reader *reader, sc_source *source, bool *done, sc_error *err) {
    *done = false;
    const char *start = find_start(source->data, source->data + source->size), *end = NULL;
    if (!start) return SC_OK;
    size_t title = (size_t)(start - source->data);
    sc_diag place = {.file = source->path, .hint = "write one JSON object a line instead"};
    outline found = {0};
    for (size_t size = HEAD; !found.closed; size *= 4) {
        SC_TRY(sc_source_want(source, size, err));
        end = source->data + source->size;
        start = source->data + title;
        found = follow_brackets(start, end);
        if (found.depth > SC_JSON_MAX_DEPTH)
            return sc_fail(err, SC_ERR_FORMAT, &place,
                           "the JSON is nested deeper than the limit of %d levels", SC_JSON_MAX_DEPTH);
        if (source->ended || found.closed) break;
        if (size >= LARGEST_DOCUMENT)
            return sc_fail(err, SC_ERR_FORMAT, &place, "the JSON document is larger than the limit of 64 MB");
    }
    /* One record among many lines is no document. */
    bool more_follows = found.closed && end - skip_space(found.closed, end) > LONGEST_FENCE;
    if (more_follows || !found.last_whole) return SC_OK;
    sc_bytes text = found.closed ? (sc_bytes){start, (size_t)(found.closed - start)}
                                 : close_brackets(source->arena, start, &found);
    sc_json *root = NULL;
    text.data = sc_lower_copy(source->arena, text.data, text.size);
    if (sc_json_parse(source->arena, text.data, text.size, &root, NULL, err) != SC_OK) {
        if (!found.closed || !err || skip_space(source->data, end) < start || !memchr(start, '\n', text.size))
            return SC_OK;
        place = (sc_diag){
            .file = source->path, .line = err->line, .column = err->column, .hint = "correct the JSON there"};
        return sc_fail(err, SC_ERR_FORMAT, &place, "%s", sc_strdup(source->arena, err->message));
    }
    *done = offer(reader, root);
    if (*done && !found.closed)
        sc_log_note(reader, "the JSON is cut short; the values before the cut were read");
    return SC_OK;
}
