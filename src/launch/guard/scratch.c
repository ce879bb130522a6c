#include "launch/guard/scratch.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

enum { MOST_CHANGES = 10000 };

/* A folder of ours that holds the changes to one of the user's. */
typedef struct {
    const char *upper, *covered;
} layer;
typedef SC_VEC(layer) layers;

static const char *link_target(sc_arena *arena, const char *path) {
    char target[PATH_MAX];
    ssize_t size = readlink(path, target, sizeof target);
    return size > 0 ? sc_strndup(arena, target, (size_t)size) : NULL;
}

static sc_strings entries_of(sc_arena *arena, const char *folder) {
    sc_strings names = {0};
    (void)sc_folder_list(arena, folder, &names, NULL);
    return names;
}

static layers overlays_of(sc_arena *arena, const sc_scratch *scratch) {
    layers found = {0};
    sc_strings names = entries_of(arena, scratch->layers);
    SC_EACH (const char *, name, &names) {
        const char *covered = link_target(arena, sc_format(arena, "%s/%s/at", scratch->layers, *name));
        if (covered)
            SC_PUSH(arena, &found, (layer){sc_format(arena, "%s/%s/upper", scratch->layers, *name), covered});
    }
    return found;
}

static void add_changes(sc_arena *arena, layer at, sc_strings *paths) {
    struct stat info;
    if (paths->count >= MOST_CHANGES || lstat(at.upper, &info) != 0) return;
    sc_strings names = S_ISDIR(info.st_mode) ? entries_of(arena, at.upper) : (sc_strings){0};
    if (!names.count && !(S_ISDIR(info.st_mode) && sc_is_folder(at.covered)))
        SC_PUSH(arena, paths, at.covered);
    SC_EACH (const char *, name, &names)
        if (!sc_equal(*name, "__pycache__"))
            add_changes(arena,
                        (layer){sc_path_join(arena, at.upper, *name), sc_path_join(arena, at.covered, *name)},
                        paths);
}

sc_strings sc_scratch_changes(sc_arena *arena, const sc_scratch *scratch) {
    sc_strings paths = {0};
    layers all = overlays_of(arena, scratch);
    SC_PUSH(arena, &all, (layer){sc_path_join(arena, scratch->shared, "files"), "/"});
    SC_EACH (const layer, one, &all) add_changes(arena, *one, &paths);
    const char *gone = sc_path_join(arena, scratch->shared, "gone");
    sc_strings marks = entries_of(arena, gone);
    SC_EACH (const char *, mark, &marks) {
        const char *path = link_target(arena, sc_path_join(arena, gone, *mark));
        if (path && paths.count < MOST_CHANGES) SC_PUSH(arena, &paths, path);
    }
    return paths;
}

static bool before(struct timespec a, struct timespec b) {
    return a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec < b.tv_nsec);
}

static void remove_since(sc_arena *arena, const char *path, struct timespec since) {
    struct stat info;
    if (lstat(path, &info) != 0) return;
    if (S_ISDIR(info.st_mode)) {
        sc_strings names = entries_of(arena, path);
        SC_EACH (const char *, name, &names) remove_since(arena, sc_path_join(arena, path, *name), since);
        rmdir(path);
    } else if (!before(info.st_ctim, since)) {
        unlink(path);
    }
}

void sc_scratch_roll_back(sc_arena *arena, const sc_scratch *scratch, const char *mark) {
    struct stat info;
    /* A used rendezvous file would hang the next launch. */
    sc_tree_remove(sc_path_join(arena, scratch->shared, "stores"));
    if (stat(mark, &info) != 0) return;
    remove_since(arena, scratch->shared, info.st_ctim);
    layers all = overlays_of(arena, scratch);
    SC_EACH (const layer, one, &all) remove_since(arena, one->upper, info.st_ctim);
}

void sc_scratch_keep(sc_arena *arena, const sc_scratch *scratch, const char *folder) {
    layers all = sc_path_exists(folder) ? (layers){0} : overlays_of(arena, scratch);
    SC_EACH (const layer, one, &all) {
        if (!sc_path_within(folder, one->covered)) continue;
        const char *made = sc_path_join(arena, one->upper, folder + strlen(one->covered));
        if (entries_of(arena, made).count && sc_folder_make(sc_path_parent(arena, folder), NULL) == SC_OK)
            (void)rename(made, folder);
    }
}
