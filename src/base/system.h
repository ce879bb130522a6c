/* The ends of other programs' output, the room on a disk and in memory, and names that no other process has.
 */
#ifndef SC_BASE_SYSTEM_H
#define SC_BASE_SYSTEM_H

#include "base/file.h"

enum { SC_NEARLY_FULL = 1 << 20 }; /* free bytes */

/* The end of a text file, or its last lines, within `most_bytes`; "" if it cannot be read. */
char *sc_file_end(sc_arena *arena, const char *path, size_t most_bytes);
const char *sc_file_tail(sc_arena *arena, const char *path, int lines, size_t most_bytes);
/* Cuts the text at `end`, and gives its last lines. */
const char *sc_last_lines(const char *text, char *end, int lines, size_t most_bytes);

double sc_free_bytes(const char *folder); /* infinite if unknown */
double sc_free_memory(void);              /* in bytes, within a container's limit; 0 if unknown */
const char *sc_unique_id(sc_arena *arena);

#endif
