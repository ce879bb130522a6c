/* Numbers as logs print them, and the names that they go by. All text here is in lower case. */
#ifndef SC_LOGS_FORMATS_VALUE_H
#define SC_LOGS_FORMATS_VALUE_H

#include <math.h>

#include "logs/formats/names.h"

typedef struct {
    double number;
    int8_t decimals;
    bool present;
    bool ends_line; /* nothing follows it, so it may be cut */
    bool blank;     /* not present, though its place is there: an empty cell, `null`, `None` */
} sc_value;

typedef struct {
    sc_bytes name;
    sc_value value;
    sc_meaning meaning; /* where it has no fit, sc_find_roles() looks it up */
} sc_field;

static inline bool sc_is_digit(char c) { return c >= '0' && c <= '9'; }
static inline bool sc_is_letter(char c) { return c >= 'a' && c <= 'z'; }
static inline bool sc_is_word(char c) { return sc_is_letter(c) || sc_is_digit(c) || c == '_'; }
static inline char sc_lower(char c) { return (char)(c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c); }
char *sc_lower_copy(sc_arena *arena, const char *text, size_t size);

/* Reads the number at `at`, and returns its end; NULL if there is none. */
const char *sc_value_scan(const char *at, const char *end, sc_value *out);
/* The number after `label` and any of ` :=`. It is absent where other output is glued to it. */
sc_value sc_value_after(const char *text, const char *label);
/* A cell or a string that is one number and nothing else. Of a count such as `5/100`, the first. */
sc_value sc_value_of(const char *text, size_t size);
bool sc_value_is_step(sc_value value);
/* Two runs of one job, or a job and its restart, give first losses this close. */
static inline bool sc_start_alike(double a, double b) { return fabs(a - b) < 0.01 * fabs(a); }

/* Past `tensor(`, `np.float32(` and the like at `at`; else `at`. */
const char *sc_skip_wrapper(const char *at, const char *end);

/* Splits free text into `name: number` pairs, and returns how many it kept. */
size_t sc_split_fields(const char *text, size_t size, sc_field *fields, size_t room);

#endif
