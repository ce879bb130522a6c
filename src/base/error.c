#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *sc_version(void) { return SC_VERSION; }

static void copy_field(char *field, size_t size, const char *text) {
    snprintf(field, size, "%s", text ? text : "");
}

void sc_describe(sc_error *err, sc_status status, const sc_diag *diag, const char *format, ...) {
    if (!err) return;
    sc_error made = {.status = status}; /* the arguments may point into *err */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.message, sizeof made.message, format, arguments);
    va_end(arguments);
    if (diag) {
        made.line = diag->line;
        made.column = diag->column;
        copy_field(made.file, sizeof made.file, diag->file);
        copy_field(made.hint, sizeof made.hint, diag->hint);
        copy_field(made.excerpt, sizeof made.excerpt, diag->excerpt);
    }
    *err = made;
}

static const char *remedy(int code) {
    switch (code) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG: return "the disk is full: free some space, or choose another folder with `-o`";
    case ENOENT:
    case ENOTDIR: return "check the path";
    case EACCES:
    case EROFS: return "check the permissions, or choose another path";
    case EISDIR: return "name a file, not a folder";
    case EMFILE: return "raise the limit on open files (`ulimit -n`)";
    default: return NULL;
    }
}

void sc_describe_errno(sc_error *err, const char *verb, const char *path) {
    int code = errno;
    sc_describe(err, SC_ERR_IO, &(sc_diag){.file = path, .hint = remedy(code)}, "cannot %s: %s", verb,
                strerror(code));
}
