/* What a recorded program loads: our Python code and preloads, which the library carries, and a copy of the
 * library. */
#ifndef SC_LAUNCH_RUNTIME_H
#define SC_LAUNCH_RUNTIME_H

#include "launch/workspace.h"

typedef struct {
    const char *path; /* in the runtime folder; NULL ends the table */
    const unsigned char *data;
    size_t size;
} sc_embedded_file;
extern const sc_embedded_file sc_python_files[]; /* made by cmake/embed.cmake */

typedef struct {
    const char *python_path, *library;
} sc_runtime;

/* Writes both into the workspace, unless this very version is there. Many processes may do so at once. */
sc_status sc_runtime_install(const sc_workspace *workspace, sc_runtime *out, sc_error *err);

#endif
