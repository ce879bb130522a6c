/* JSON as training jobs write it: bare NaN and Infinity are numbers, and Python's spellings
 * (single quotes, True, False, None) are read too. */
#ifndef SC_BASE_JSON_H
#define SC_BASE_JSON_H

#include "base/text.h"

enum { SC_JSON_MAX_DEPTH = 64, SC_JSON_MAX_VALUES = 4 << 20 };

typedef enum {
    SC_JSON_NULL,
    SC_JSON_BOOL,
    SC_JSON_NUMBER,
    SC_JSON_STRING,
    SC_JSON_ARRAY,
    SC_JSON_OBJECT
} sc_json_type;

typedef struct sc_json {
    sc_json_type type;
    uint32_t count;   /* of children */
    double number;    /* a boolean is 0 or 1 */
    const char *text; /* a string's value, or a number as it was written */
    const char *key;  /* inside an object */
    struct sc_json *first, *next;
} sc_json;

/* Reads one value. With `used`, text may follow it and *used is its length; without, none may.
 * An error has the line and column; the caller adds the file. The result does not point into `text`. */
sc_status sc_json_parse(sc_arena *arena, const char *text, size_t size, sc_json **out, size_t *used,
                        sc_error *err);

/* These accept NULL, and give the fallback for a value that is absent or of another type. */
const sc_json *sc_json_get(const sc_json *object, const char *key);
const char *sc_json_string(const sc_json *value, const char *fallback);
double sc_json_number(const sc_json *value, double fallback);
int64_t sc_json_integer(const sc_json *value, int64_t fallback);
bool sc_json_true(const sc_json *value);
static inline const sc_json *sc_json_first(const sc_json *value) { return value ? value->first : NULL; }
#define SC_JSON_EACH(child, parent)                                                                          \
    for (const sc_json *child = sc_json_first(parent); child; child = child->next)

/* Writing appends to `out`, and adds commas where they are due. `key` is NULL outside an object. */
void sc_json_open(sc_text *out, const char *key, char bracket); /* '{' or '[' */
void sc_json_open_document(sc_text *out); /* an object, with the `schema` of our output */
void sc_json_close(sc_text *out, char bracket);
void sc_json_put_string(sc_text *out, const char *key, const char *value); /* NULL is null */
/* The shortest form that reads back exactly; "nan", "inf" or "-inf" as a string where not finite. */
void sc_json_put_number(sc_text *out, const char *key, double value);
void sc_json_put_integer(sc_text *out, const char *key, int64_t value);
void sc_json_put_integers(sc_text *out, const char *key, const int64_t *values, size_t count);
void sc_json_put_hash(sc_text *out, const char *key, uint64_t hash); /* 16 hexadecimal digits */
void sc_json_put_bool(sc_text *out, const char *key, bool value);
void sc_json_put_or_null(sc_text *out, const char *key, bool present, double value);
void sc_json_put_strings(sc_text *out, const char *key, const sc_strings *strings);
void sc_json_put_value(sc_text *out, const char *key, const sc_json *value); /* NULL is null */

#endif
