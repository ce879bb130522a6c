/* Building and reading text. */
#ifndef SC_BASE_TEXT_H
#define SC_BASE_TEXT_H

#include "base/arena.h"

/* A growing string: sc_text t = {.arena = arena}. */
typedef struct {
    sc_arena *arena;
    char *data;
    size_t size, capacity;
} sc_text;

void sc_text_append(sc_text *text, const char *bytes, size_t size);
void sc_text_add(sc_text *text, const char *string);
SC_PRINTF(2, 3) void sc_text_printf(sc_text *text, const char *format, ...);
const char *sc_text_string(const sc_text *text); /* never NULL */

void sc_emit(const sc_sink *sink, const char *text);                         /* `sink` may be NULL */
SC_PRINTF(2, 3) void sc_emitf(const sc_sink *sink, const char *format, ...); /* cut at 4 KB */

bool sc_equal(const char *a, const char *b); /* NULL equals only NULL */
bool sc_starts_with(const char *text, const char *prefix);
bool sc_ends_with(const char *text, const char *suffix);

typedef SC_VEC(const char *) sc_strings;
#define SC_STRINGS_OF(array) (&(const sc_strings){(const char **)(array), SC_COUNT(array)})
bool sc_strings_hold(const sc_strings *strings, const char *wanted);
void sc_strings_add(sc_arena *arena, sc_strings *strings, const sc_strings *more);
void sc_strings_sort(sc_strings *strings);

/* The length of the valid UTF-8 character at `text`, or 0. */
size_t sc_utf8_length(const char *text, size_t size);
char *sc_utf8_put(char *out, uint32_t point); /* returns the end of what it wrote */
/* A copy that is safe on a terminal: control characters and invalid UTF-8 become `?`. */
char *sc_printable(sc_arena *arena, const char *text, bool keep_newlines);
/* One word for a POSIX shell, quoted only if it must be. */
char *sc_shell_quote(sc_arena *arena, const char *word);
char *sc_format_bytes(sc_arena *arena, double bytes); /* "1.5 GB" */
/* The candidate that `word` is most likely a typo of, or NULL. */
const char *sc_suggest(const char *word, const char *const *candidates, size_t count);
/* Up to `most` candidates, the nearest to `word` first, however far that is. */
sc_strings sc_nearest_words(sc_arena *arena, const char *word, const sc_strings *candidates, size_t most);

/* Reads a decimal number, `nan` or `inf[inity]` in any letter case, whatever the locale.
 * Returns the bytes read, 0 if there is no number. */
size_t sc_scan_double(const char *text, size_t size, double *out);
bool sc_parse_double(const char *text, double *out); /* the whole string */
bool sc_parse_integer(const char *text, int64_t *out);

#endif
