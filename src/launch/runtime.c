#include "launch/runtime.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

#ifdef __APPLE__
#define LIBRARY_NAME "libshardcheck.dylib"
#else
#define LIBRARY_NAME "libshardcheck.so"
#endif

static void add_neighbours(sc_arena *arena, const char *program, sc_strings *candidates) {
    static const char *const places[] = {".", "../lib", ("../" SC_LIBRARY_FOLDER), "../shardcheck"};
    char resolved[PATH_MAX];
    if (!program || !realpath(program, resolved)) return;
    for (size_t i = 0; i < SC_COUNT(places); i++)
        SC_PUSH(arena, candidates,
                sc_format(arena, "%s/%s/" LIBRARY_NAME, sc_path_parent(arena, resolved), places[i]));
}

static sc_status map_library(sc_arena *arena, sc_bytes *out, sc_error *err) {
    const char *chosen = getenv("SHARDCHECK_LIBRARY");
    if (chosen && *chosen) return sc_file_map(arena, chosen, out, err);
    sc_strings candidates = {0};
    Dl_info self = {0};
    if (dladdr(sc_python_files, &self) && self.dli_fname && strstr(self.dli_fname, "/libshardcheck."))
        SC_PUSH(arena, &candidates, self.dli_fname);
    add_neighbours(arena, sc_path_exists("/proc/self/exe") ? "/proc/self/exe" : self.dli_fname, &candidates);
    SC_PUSH(arena, &candidates, SC_PREFIX "/" SC_LIBRARY_FOLDER "/" LIBRARY_NAME);
    SC_EACH (const char *, path, &candidates)
        if (sc_path_exists(*path)) return sc_file_map(arena, *path, out, err);
    return sc_fail_with(err, SC_ERR_IO,
                        "keep it beside the executable or in `../lib`, or name it in SHARDCHECK_LIBRARY",
                        "cannot find " LIBRARY_NAME ", which the recorded program loads");
}

static sc_status write_files(sc_arena *arena, const char *folder, sc_bytes library, sc_error *err) {
    for (const sc_embedded_file *file = sc_python_files; file->path; file++) {
        const char *path = sc_path_join(arena, folder, file->path);
        SC_TRY(sc_folder_make(sc_path_parent(arena, path), err));
        SC_TRY(sc_file_write(path, file->data, file->size, 0666, err));
    }
    return sc_file_write(sc_path_join(arena, folder, LIBRARY_NAME), library.data, library.size, 0777, err);
}

sc_status sc_runtime_install(const sc_workspace *workspace, sc_runtime *out, sc_error *err) {
    sc_arena *arena = workspace->arena;
    if (strchr(workspace->folder, ':'))
        return sc_fail_at(err, SC_ERR_USAGE, workspace->folder, "name another folder with `-o`",
                          "the output folder's path has a `:`, which PYTHONPATH cannot hold");
    sc_bytes library;
    SC_TRY(map_library(arena, &library, err));
    uint64_t version = sc_hash_bytes(library.data, library.size);
    for (const sc_embedded_file *file = sc_python_files; file->path; file++)
        version = sc_hash_pair(version, sc_hash_bytes(file->data, file->size));
    const char *folder = sc_format(arena, "%s/runtime-%016" PRIx64, workspace->hidden, version);
    *out = (sc_runtime){folder, sc_path_join(arena, folder, LIBRARY_NAME)};
    if (sc_path_exists(out->library)) return SC_OK;
    const char *draft = sc_path_join(arena, workspace->own, "runtime");
    SC_TRY(write_files(arena, draft, library, err));
    if (rename(draft, folder) != 0 && !sc_path_exists(out->library))
        return sc_fail_errno(err, "make the folder", folder);
    return SC_OK;
}
