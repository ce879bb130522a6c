/* Errors, and the few macros that every file uses. */
#ifndef SC_BASE_ERROR_H
#define SC_BASE_ERROR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shardcheck.h"

#define SC_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define SC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define SC_MAX(a, b) ((a) > (b) ? (a) : (b))
#define SC_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

/* Returns from the calling function if `call` fails. */
#define SC_TRY(call)                                                                                         \
    do {                                                                                                     \
        sc_status sc_tried = (call);                                                                         \
        if (sc_tried != SC_OK) return sc_tried;                                                              \
    } while (0)

/* Where an error is and what to try. Every field is optional. */
typedef struct {
    const char *file;
    long line, column;
    const char *hint;
    const char *excerpt;
} sc_diag;

SC_PRINTF(4, 5)
void sc_describe(sc_error *err, sc_status status, const sc_diag *diag, const char *format, ...);

/* `diag` and `err` may be NULL. A macro, so that static analysis sees the status come back. */
#define sc_fail(err, status, diag, ...) (sc_describe(err, status, diag, __VA_ARGS__), (status))
/* The usual forms: a failure with a remedy, a wrong call, and a fault in a file. */
#define sc_fail_with(err, status, remedy, ...) sc_fail(err, status, &(sc_diag){.hint = (remedy)}, __VA_ARGS__)
#define sc_refuse(err, remedy, ...) sc_fail_with(err, SC_ERR_USAGE, remedy, __VA_ARGS__)
#define sc_fail_at(err, status, path, remedy, ...)                                                           \
    sc_fail(err, status, (&(sc_diag){.file = (path), .hint = (remedy)}), __VA_ARGS__)

void sc_describe_errno(sc_error *err, const char *verb, const char *path);
/* "cannot VERB: <errno's text>", with a remedy for the common causes. */
#define sc_fail_errno(err, verb, path) (sc_describe_errno(err, verb, path), SC_ERR_IO)

#endif
