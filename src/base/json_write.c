#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

static void quote(sc_text *out, const char *text) {
    sc_text_add(out, "\"");
    size_t plain = 0;
    while (text[plain] >= ' ' && text[plain] <= '~' && text[plain] != '"' && text[plain] != '\\') plain++;
    sc_text_append(out, text, plain);
    for (size_t size = plain + strlen(text + plain), at = plain; at < size;) {
        unsigned char byte = (unsigned char)text[at];
        size_t length = sc_utf8_length(text + at, size - at);
        if (byte == '"' || byte == '\\')
            sc_text_printf(out, "\\%c", byte);
        else if (byte == '\n')
            sc_text_add(out, "\\n");
        else if (byte < 0x20 || byte == 0x7f)
            sc_text_printf(out, "\\u%04x", byte);
        else if (length)
            sc_text_append(out, text + at, length);
        else
            sc_text_add(out, "\\ufffd");
        at += SC_MAX(length, 1);
    }
    sc_text_add(out, "\"");
}

static void begin(sc_text *out, const char *key) {
    if (out->size && !strchr("{[\n", out->data[out->size - 1])) sc_text_add(out, ", ");
    if (!key) return;
    quote(out, key);
    sc_text_add(out, ": ");
}

static void put_word(sc_text *out, const char *key, const char *word) {
    begin(out, key);
    sc_text_add(out, word);
}

void sc_json_open(sc_text *out, const char *key, char bracket) { put_word(out, key, (char[]){bracket, 0}); }

void sc_json_open_document(sc_text *out) { put_word(out, NULL, "{\"schema\": 1"); }

void sc_json_close(sc_text *out, char bracket) { sc_text_append(out, &bracket, 1); }

void sc_json_put_string(sc_text *out, const char *key, const char *value) {
    begin(out, key);
    if (value)
        quote(out, value);
    else
        sc_text_add(out, "null");
}

void sc_json_put_number(sc_text *out, const char *key, double value) {
    if (!isfinite(value)) {
        const char *infinity = value > 0 ? "inf" : "-inf";
        sc_json_put_string(out, key, isnan(value) ? "nan" : infinity);
        return;
    }
    if (fabs(value) < 1e15 && value == trunc(value) && !signbit(value)) { /* as below, but faster */
        sc_json_put_integer(out, key, (int64_t)value);
        return;
    }
    char word[32];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(word, sizeof word, "%.*g", digits, value);
        if (strtod(word, NULL) == value) break;
    }
    char *comma = strchr(word, ','); /* a host program may have set a locale */
    if (comma) *comma = '.';
    put_word(out, key, word);
}

void sc_json_put_integer(sc_text *out, const char *key, int64_t value) {
    char word[24] = "", *first = word + sizeof word - 1;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do *--first = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0) *--first = '-';
    put_word(out, key, first);
}

void sc_json_put_integers(sc_text *out, const char *key, const int64_t *values, size_t count) {
    sc_json_open(out, key, '[');
    for (size_t i = 0; i < count; i++) sc_json_put_integer(out, NULL, values[i]);
    sc_json_close(out, ']');
}

void sc_json_put_hash(sc_text *out, const char *key, uint64_t hash) {
    begin(out, key);
    sc_text_printf(out, "\"%016" PRIx64 "\"", hash);
}

void sc_json_put_bool(sc_text *out, const char *key, bool value) {
    put_word(out, key, value ? "true" : "false");
}

void sc_json_put_or_null(sc_text *out, const char *key, bool present, double value) {
    if (present)
        sc_json_put_number(out, key, value);
    else
        put_word(out, key, "null");
}

void sc_json_put_strings(sc_text *out, const char *key, const sc_strings *strings) {
    sc_json_open(out, key, '[');
    SC_EACH (const char *, string, strings) sc_json_put_string(out, NULL, *string);
    sc_json_close(out, ']');
}

void sc_json_put_value(sc_text *out, const char *key, const sc_json *value) {
    switch (value ? value->type : SC_JSON_NULL) {
    case SC_JSON_NULL: put_word(out, key, "null"); break;
    case SC_JSON_BOOL: sc_json_put_bool(out, key, value->number != 0); break;
    case SC_JSON_NUMBER: sc_json_put_number(out, key, value->number); break;
    case SC_JSON_STRING: sc_json_put_string(out, key, value->text); break;
    default:
        sc_json_open(out, key, value->type == SC_JSON_OBJECT ? '{' : '[');
        SC_JSON_EACH (child, value) sc_json_put_value(out, child->key, child);
        sc_json_close(out, value->type == SC_JSON_OBJECT ? '}' : ']');
    }
}
