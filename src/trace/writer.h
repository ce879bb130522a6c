/* Writes one rank's record as it goes. */
#ifndef SC_TRACE_WRITER_H
#define SC_TRACE_WRITER_H

#include "trace/trace.h"

typedef struct sc_writer sc_writer;

/* Refuses to replace a record that is already there. The arena closes the files. */
sc_status sc_writer_open(sc_arena *arena, const char *folder, int rank, sc_writer **out, sc_error *err);
int sc_writer_step(const sc_writer *writer);
uint64_t sc_writer_bytes(const sc_writer *writer); /* so far */

/* An index line is begun, given its keys with sc_json_put_*(), and ended. `fields` may be NULL. */
sc_text *sc_writer_begin(sc_writer *writer, const char *event, const sc_json *fields);
/* Stores a tensor unless its bytes are there already, and adds its keys to the open line. */
sc_status sc_writer_put_tensor(sc_writer *writer, const char *label, const sc_tensor *tensor, sc_error *err);
void sc_writer_put_type_and_shape(sc_text *out, const sc_tensor *tensor);
sc_status sc_writer_end(sc_writer *writer, sc_error *err);

sc_status sc_writer_next_step(sc_writer *writer, sc_error *err);
sc_status sc_writer_close(sc_writer *writer, const char *run, int world, sc_error *err);

/* Maps the tensor data written so far, one item a step. It holds until the step ends. */
sc_status sc_writer_map(sc_writer *writer, sc_arena *arena, sc_step_files *out, sc_error *err);

#endif
