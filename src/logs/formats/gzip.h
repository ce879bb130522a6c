/* Unzips a stream with the system's zlib, which is loaded only when a file needs it. */
#ifndef SC_LOGS_FORMATS_GZIP_H
#define SC_LOGS_FORMATS_GZIP_H

#include "logs/formats/source.h"

/* Takes over the source's waiting bytes as the start of the stream. */
sc_status sc_gzip_open(sc_source *source, sc_error *err);
/* *got is 0 at the end. */
sc_status sc_gzip_read(sc_source *source, char *out, size_t room, size_t *got, sc_error *err);

/* The bytes as they are in the file. */
sc_status sc_source_read_file(sc_source *source, char *out, size_t room, size_t *got, sc_error *err);

#endif
