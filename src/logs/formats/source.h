/* The bytes of a file or of standard input, a piece at a time: unzipped, and turned into UTF-8. */
#ifndef SC_LOGS_FORMATS_SOURCE_H
#define SC_LOGS_FORMATS_SOURCE_H

#include "base/arena.h"

typedef struct {
    const char *path;
    char *data; /* `size` bytes are waiting */
    size_t size;
    bool ended; /* nothing follows them */
    bool cut;   /* the gzip stream broke off */

    sc_arena *arena;
    int file;
    char *buffer;
    size_t capacity;
    struct sc_gzip *gzip;
    struct sc_wide *wide;
} sc_source;

/* Opens the source until the arena is freed, and reads its first piece. */
sc_status sc_source_open(sc_arena *arena, const char *path, sc_source **out, sc_error *err);
/* Adds to the waiting bytes, which may move. */
sc_status sc_source_more(sc_source *source, sc_error *err);
/* Reads until `size` bytes are waiting, or the source has ended. */
sc_status sc_source_want(sc_source *source, size_t size, sc_error *err);

static inline void sc_source_drop(sc_source *source, size_t size) {
    source->data += size;
    source->size -= size;
}

/* The bytes as they are in the file. */
sc_status sc_source_read_file(sc_source *source, char *out, size_t room, size_t *got, sc_error *err);
/* gzip.c. Takes over the source's waiting bytes as the start of the stream. */
sc_status sc_gzip_open(sc_source *source, sc_error *err);
/* *got is 0 at the end. */
sc_status sc_gzip_read(sc_source *source, char *out, size_t room, size_t *got, sc_error *err);

#endif
