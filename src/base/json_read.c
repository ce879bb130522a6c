#include <math.h>
#include <string.h>

#include "base/json.h"

typedef struct {
    sc_arena *arena;
    const char *at, *end;
    const char *problem;
    size_t values;
} parser;

static bool refuse(parser *p, const char *problem) {
    p->problem = problem;
    return false;
}

static char peek(parser *p) {
    while (p->at < p->end && (*p->at == ' ' || *p->at == '\n' || *p->at == '\r' || *p->at == '\t')) p->at++;
    return p->at < p->end ? *p->at : (char)0;
}

static bool take(parser *p, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length) != 0) return false;
    p->at += length;
    return true;
}

static bool read_hex4(parser *p, const char *end, uint32_t *out) {
    static const char digits[] = "0123456789abcdef";
    if (end - p->at < 4) return false;
    *out = 0;
    for (int i = 0; i < 4; i++) {
        const char *digit = strchr(digits, *p->at++ | 0x20);
        if (!digit) return false;
        *out = *out << 4 | (uint32_t)(digit - digits);
    }
    return true;
}

static char *read_escape(parser *p, const char *end, char *out) {
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    char letter = *p->at++;
    if (letter != 'u') {
        const char *known = letter ? strchr(letters, letter) : NULL;
        *out = known ? meanings[known - letters] : letter;
        return out + 1;
    }
    uint32_t point = 0, low = 0;
    if (!read_hex4(p, end, &point)) return NULL;
    if (point >> 10 == 0x36 && end - p->at >= 6 && take(p, "\\u")) {
        if (!read_hex4(p, end, &low)) return NULL;
        if (low >> 10 == 0x37) point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
    }
    return sc_utf8_put(out, point == 0 || (point >= 0xd800 && point < 0xe000) ? 0xfffd : point);
}

static bool read_string(parser *p, const char **out) {
    char quote = peek(p);
    if (quote != '"' && quote != '\'') return refuse(p, "expected a string");
    const char *end = ++p->at;
    while (end < p->end && *end != quote) end += *end == '\\' && end + 1 < p->end ? 2 : 1;
    if (end >= p->end) return refuse(p, "a string is not closed");
    char *text = sc_alloc(p->arena, (size_t)(end - p->at) + 1, 1);
    *out = text;
    while (p->at < end) {
        char byte = *p->at++;
        if (byte != '\\')
            *text++ = byte;
        else
            text = read_escape(p, end, text);
        if (!text) return refuse(p, "a \\u escape needs four hexadecimal digits");
    }
    p->at = end + 1;
    return true;
}

static bool read_scalar(parser *p, sc_json *value) {
    if (take(p, "null") || take(p, "None") || take(p, "none")) return true; /* logs are read in lower case */
    value->type = SC_JSON_BOOL;
    if (take(p, "false") || take(p, "False")) return true;
    value->number = 1;
    if (take(p, "true") || take(p, "True")) return true;
    size_t length = sc_scan_double(p->at, (size_t)(p->end - p->at), &value->number);
    if (!length) return refuse(p, "expected a value");
    value->type = SC_JSON_NUMBER;
    value->text = sc_strndup(p->arena, p->at, length);
    p->at += length;
    return true;
}

static bool read_value(parser *p, sc_json *value, int depth) {
    if (depth > SC_JSON_MAX_DEPTH) return refuse(p, "nested deeper than the limit of 64 levels");
    if (++p->values > SC_JSON_MAX_VALUES) return refuse(p, "more values than the limit of 4,194,304");
    char opening = peek(p);
    if (opening == '"' || opening == '\'') {
        value->type = SC_JSON_STRING;
        return read_string(p, &value->text);
    }
    if (opening != '{' && opening != '[') return read_scalar(p, value);
    value->type = opening == '{' ? SC_JSON_OBJECT : SC_JSON_ARRAY;
    p->at++;
    for (sc_json **link = &value->first; peek(p) != (opening == '{' ? '}' : ']'); value->count++) {
        if (value->count && !take(p, ",")) return refuse(p, "expected `,` or a closing bracket");
        sc_json *child = *link = SC_NEW(p->arena, sc_json, 1);
        link = &child->next;
        if (opening == '{' && !read_string(p, &child->key)) return false;
        if (opening == '{' && (peek(p) != ':' || !take(p, ":"))) return refuse(p, "expected `:`");
        if (!read_value(p, child, depth + 1)) return false;
    }
    p->at++;
    return true;
}

sc_status sc_json_parse(sc_arena *arena, const char *text, size_t size, sc_json **out, size_t *used,
                        sc_error *err) {
    parser p = {.arena = arena, .at = text, .end = text + size};
    *out = SC_NEW(arena, sc_json, 1);
    if (read_value(&p, *out, 1)) {
        if (used) *used = (size_t)(p.at - text);
        peek(&p);
        if (used || p.at == p.end) return SC_OK;
        p.problem = "text follows the value";
    }
    sc_diag place = {.line = 1, .column = 1};
    for (const char *at = text; err && at < p.at; at++) {
        place.line += *at == '\n';
        place.column = *at == '\n' ? 1 : place.column + 1;
    }
    return sc_fail(err, SC_ERR_FORMAT, &place, "invalid JSON: %s", p.problem);
}

/* Keys are short and mostly differ at once, where a call of strcmp() costs more than the comparison. */
static bool is_key(const char *own, const char *key) {
    while (*key && *own == *key) own++, key++;
    return *own == *key;
}

const sc_json *sc_json_get(const sc_json *object, const char *key) {
    SC_JSON_EACH (child, object)
        if (child->key && is_key(child->key, key)) return child;
    return NULL;
}

const char *sc_json_string(const sc_json *value, const char *fallback) {
    return value && value->type == SC_JSON_STRING ? value->text : fallback;
}

double sc_json_number(const sc_json *value, double fallback) {
    return value && value->type == SC_JSON_NUMBER ? value->number : fallback;
}

int64_t sc_json_integer(const sc_json *value, int64_t fallback) {
    double number = sc_json_number(value, NAN);
    return fabs(number) <= 0x1p53 && number == floor(number) ? (int64_t)number : fallback;
}

bool sc_json_true(const sc_json *value) { return value && value->type == SC_JSON_BOOL && value->number != 0; }
