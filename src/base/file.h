/* Files and folders. */
#ifndef SC_BASE_FILE_H
#define SC_BASE_FILE_H

#include "base/text.h"

typedef struct {
    const char *data;
    size_t size;
} sc_bytes;

char *sc_path_join(sc_arena *arena, const char *folder, const char *name);
char *sc_path_absolute(sc_arena *arena, const char *path);
const char *sc_path_parent(sc_arena *arena, const char *path); /* "." for a bare name */
/* Absolute and free of links, as far as the path exists. */
const char *sc_path_resolved(sc_arena *arena, const char *path);
bool sc_path_within(const char *path, const char *folder); /* by its text; true of the folder itself */
bool sc_path_exists(const char *path);
bool sc_is_folder(const char *path);
bool sc_same_file(const char *a, const char *b);

/* Maps a regular file, read-only, until the arena is freed. */
sc_status sc_file_map(sc_arena *arena, const char *path, sc_bytes *out, sc_error *err);
/* How many more files this process can safely keep mapped. SHARDCHECK_MAX_FILES replaces the limit. */
long sc_mappings_left(void);
/* Read-only zeros that take no memory. */
void *sc_zeros(sc_arena *arena, size_t bytes);
/* Lets the system take back the pages of part of a mapped file. They stay readable. */
void sc_file_release(const void *mapped, size_t size);
/* After the first, the disk is read only for the pages that are touched, or that the second asks for. */
void sc_file_read_sparsely(const void *mapped, size_t size);
void sc_file_fetch(const void *mapped, size_t size);
/* Writes through a temporary file, so that a reader sees all of it or nothing. */
sc_status sc_file_write(const char *path, const void *data, size_t size, unsigned mode, sc_error *err);
/* Writes all of `data` at `offset` of an open file; `path` is for the error. */
sc_status sc_file_write_at(int file, const char *path, const void *data, size_t size, uint64_t offset,
                           sc_error *err);

sc_status sc_folder_make(const char *path, sc_error *err); /* with its parents */
sc_status sc_folder_list(sc_arena *arena, const char *path, sc_strings *sorted_names, sc_error *err);
/* Removes a file, or a folder and all below it, as far as it can. It follows no link. */
void sc_tree_remove(const char *path);

#endif
