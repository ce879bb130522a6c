/* Turns the lines of an index into a record. */
#ifndef SC_TRACE_INDEX_H
#define SC_TRACE_INDEX_H

#include "trace/keeper.h"
#include "trace/trace.h"

/* Returns what is wrong with the line, or NULL. Tensors have no data yet. */
const char *sc_index_apply(sc_keeper *keeper, sc_trace *trace, sc_record *record, const sc_json *line);
/* Points an entry at its data. False if that lies outside the files. */
bool sc_index_resolve(sc_entry *entry, const sc_step_files *files);
/* Adds a note, unless the list has it or is full. */
void sc_index_remember(sc_arena *arena, sc_strings *list, const char *remark);

uint64_t sc_index_hash(const sc_json *hexadecimal);
bool sc_index_shape(const sc_json *sizes, sc_shape *out);

#endif
