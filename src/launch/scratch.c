#include "launch/scratch.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

static bool before(struct timespec a, struct timespec b) {
    return a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec < b.tv_nsec);
}

static void remove_since(sc_arena *arena, const char *path, struct timespec since) {
    struct stat info;
    sc_strings names = {0};
    if (lstat(path, &info) != 0) return;
    if (!S_ISDIR(info.st_mode)) {
        if (!before(info.st_ctim, since)) unlink(path);
    } else if (sc_folder_list(arena, path, &names, NULL) == SC_OK) {
        SC_EACH (const char *, name, &names) remove_since(arena, sc_path_join(arena, path, *name), since);
        rmdir(path);
    }
}

void sc_scratch_roll_back(sc_arena *arena, const char *scratch, const char *mark) {
    struct stat info;
    sc_tree_remove(
        sc_path_join(arena, scratch, "stores")); /* a used rendezvous file would hang the next launch */
    if (stat(mark, &info) == 0) remove_since(arena, scratch, info.st_ctim);
}
