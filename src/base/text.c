#include "base/text.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static char *room(sc_text *text, size_t more) {
    if (!text->data || text->size + more >= text->capacity) {
        text->capacity = 2 * (text->size + more) + 64;
        char *grown = sc_alloc(text->arena, text->capacity, 1);
        if (text->data) memcpy(grown, text->data, text->size);
        text->data = grown;
    }
    return text->data + text->size;
}

void sc_text_append(sc_text *text, const char *bytes, size_t size) {
    char *end = room(text, size);
    if (size) memcpy(end, bytes, size);
    end[size] = 0;
    text->size += size;
}

void sc_text_add(sc_text *text, const char *string) { sc_text_append(text, string, strlen(string)); }

void sc_text_printf(sc_text *text, const char *format, ...) {
    char brief[128];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(brief, sizeof brief, format, arguments);
    va_end(arguments);
    if (length <= 0) return;
    if ((size_t)length < sizeof brief) {
        sc_text_append(text, brief, (size_t)length);
        return;
    }
    char *end = room(text, (size_t)length);
    va_start(arguments, format);
    vsnprintf(end, (size_t)length + 1, format, arguments);
    va_end(arguments);
    text->size += (size_t)length;
}

const char *sc_text_string(const sc_text *text) { return text->data ? text->data : ""; }

void sc_emit(const sc_sink *sink, const char *text) {
    if (sink && sink->write) sink->write(sink->context, text, strlen(text));
}

void sc_emitf(const sc_sink *sink, const char *format, ...) {
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    sc_emit(sink, line);
}

bool sc_equal(const char *a, const char *b) { return a == b || (a && b && *a == *b && strcmp(a, b) == 0); }

bool sc_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool sc_ends_with(const char *text, const char *suffix) {
    size_t size = strlen(text), tail = strlen(suffix);
    return size >= tail && strcmp(text + size - tail, suffix) == 0;
}

bool sc_strings_hold(const sc_strings *strings, const char *wanted) {
    SC_EACH (const char *, string, strings)
        if (sc_equal(*string, wanted)) return true;
    return false;
}

void sc_strings_add(sc_arena *arena, sc_strings *strings, const sc_strings *more) {
    SC_EACH (const char *, string, more) SC_PUSH(arena, strings, *string);
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void sc_strings_sort(sc_strings *strings) {
    if (strings->count) qsort((void *)strings->items, strings->count, sizeof *strings->items, by_text);
}

size_t sc_utf8_length(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    if (size == 0) return 0;
    if (bytes[0] < 0x80) return 1;
    size_t length = 2 + (size_t)(bytes[0] >= 0xe0) + (size_t)(bytes[0] >= 0xf0);
    if (bytes[0] < 0xc2 || bytes[0] > 0xf4 || length > size) return 0;
    uint32_t point = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return 0;
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return point < smallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

char *sc_utf8_put(char *out, uint32_t point) {
    static const unsigned lead[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(lead[more] | point >> (6 * more));
    while (more--) *out++ = (char)(0x80 | (point >> (6 * more) & 0x3f));
    return out;
}

char *sc_printable(sc_arena *arena, const char *text, bool keep_newlines) {
    size_t size = strlen(text), used = 0;
    char *copy = sc_alloc(arena, size + 1, 1);
    for (size_t at = 0; at < size;) {
        const unsigned char *bytes = (const unsigned char *)text + at;
        size_t length = sc_utf8_length(text + at, size - at);
        bool control = bytes[0] < 0x20 || bytes[0] == 0x7f || (bytes[0] == 0xc2 && bytes[1] < 0xa0);
        if (length && (!control || (keep_newlines && bytes[0] == '\n'))) {
            memcpy(copy + used, bytes, length);
            used += length;
        } else {
            copy[used++] = bytes[0] == '\t' ? ' ' : '?';
        }
        at += SC_MAX(length, 1);
    }
    return copy;
}

char *sc_shell_quote(sc_arena *arena, const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@%=";
    if (*word && !word[strspn(word, plain)]) return sc_strdup(arena, word);
    sc_text quoted = {.arena = arena};
    sc_text_add(&quoted, "'");
    for (; *word; word++) sc_text_append(&quoted, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    sc_text_add(&quoted, "'");
    return quoted.data;
}

char *sc_format_bytes(sc_arena *arena, double bytes) {
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB", "PB"};
    size_t unit = 0;
    for (; bytes >= 1000 && unit + 1 < SC_COUNT(units); unit++) bytes /= 1000;
    return sc_format(arena, "%.*f %s", unit && bytes < 100, bytes, units[unit]);
}

enum { LONGEST_SUGGESTION = 96 };

static size_t edit_distance(const char *a, const char *b) {
    size_t width = strnlen(b, LONGEST_SUGGESTION), row[LONGEST_SUGGESTION + 1];
    for (size_t j = 0; j <= width; j++) row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= width; j++) {
            size_t replaced = diagonal + (size_t)(*a != b[j - 1]), moved = SC_MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = SC_MIN(replaced, moved);
        }
    }
    return row[width];
}

const char *sc_suggest(const char *word, const char *const *candidates, size_t count) {
    const char *best = NULL;
    size_t nearest = strlen(word) / 3 + 2;
    for (size_t i = 0; i < count; i++) {
        size_t distance = edit_distance(word, candidates[i]);
        if (strlen(word) > 3 && sc_starts_with(candidates[i], word)) distance = SC_MIN(distance, 2);
        if (distance >= nearest) continue;
        best = candidates[i];
        nearest = distance;
    }
    return best;
}

sc_strings sc_nearest_words(sc_arena *arena, const char *word, const sc_strings *candidates, size_t most) {
    size_t *distances = SC_NEW(arena, size_t, candidates->count);
    for (size_t i = 0; i < candidates->count; i++) distances[i] = edit_distance(word, candidates->items[i]);
    sc_strings found = {0};
    while (found.count < SC_MIN(most, candidates->count)) {
        size_t best = 0;
        for (size_t i = 1; i < candidates->count; i++)
            if (distances[i] < distances[best]) best = i;
        distances[best] = SIZE_MAX;
        SC_PUSH(arena, &found, candidates->items[best]);
    }
    return found;
}

static size_t skip_digits(const char *text, size_t at, size_t size) {
    while (at < size && text[at] >= '0' && text[at] <= '9') at++;
    return at;
}

static size_t scan_non_finite(const char *text, size_t at, size_t size, double *out) {
    static const char *const words[] = {"infinity", "inf", "nan"};
    for (size_t i = 0; i < SC_COUNT(words); i++) {
        size_t length = strlen(words[i]);
        if (size - at < length || strncasecmp(text + at, words[i], length) != 0) continue;
        *out = words[i][0] == 'n' ? NAN : copysign(INFINITY, text[0] == '-' ? -1 : 1);
        return at + length;
    }
    return 0;
}

size_t sc_scan_double(const char *text, size_t size, double *out) {
    size_t start = size && (text[0] == '-' || text[0] == '+');
    size_t point = skip_digits(text, start, size), end = point;
    if (end < size && text[end] == '.') end = skip_digits(text, end + 1, size);
    if (point == start && end <= point + 1) return scan_non_finite(text, start, size, out);
    bool has_point = end > point;
    if (end + 1 < size && (text[end] == 'e' || text[end] == 'E')) {
        size_t digits = end + 1 + (size_t)(text[end + 1] == '-' || text[end + 1] == '+');
        if (skip_digits(text, digits, size) > digits) end = skip_digits(text, digits, size);
    }
    if (end == point && end - start <= 15) { /* an integer that a double holds exactly */
        int64_t value = 0;
        for (size_t i = start; i < end; i++) value = 10 * value + (text[i] - '0');
        *out = text[0] == '-' ? -(double)value : (double)value;
        return end;
    }
    char copy[400];
    if (end >= sizeof copy) return 0;
    memcpy(copy, text, end);
    copy[end] = 0;
    if (has_point) copy[point] = localeconv()->decimal_point[0]; /* a host program may have set a locale */
    *out = strtod(copy, NULL);
    return end;
}

bool sc_parse_double(const char *text, double *out) {
    size_t size = strlen(text);
    return size && sc_scan_double(text, size, out) == size;
}

bool sc_parse_integer(const char *text, int64_t *out) {
    char *end = NULL;
    errno = 0;
    *out = strtoll(text, &end, 10);
    return *text && !*end && errno == 0;
}
