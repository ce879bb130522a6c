/* People keep checkpoints near their caches, and point cache variables at whole disks. So a folder counts
 * only if it is the tool's very own, or holds nothing but what the tool makes. Any other is guarded as usual.
 */
#include "launch/guard/caches.h"

#include <fnmatch.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

typedef enum { HOME, USER_CACHE, TORCH, HUGGING_FACE, INDUCTOR, BASE_COUNT } base;

#define HASHED "????????????????????????????????*"
#define REPOSITORIES "*s--* .locks version*.txt CACHEDIR.TAG tmp*"

static const struct {
    base parent;
    const char *name;
    const char *variable; /* names another folder instead */
    const char *contents; /* patterns for what that one may hold */
} caches[] = {
    {INDUCTOR, "", "TORCHINDUCTOR_CACHE_DIR",
     "?? aot* cache cutlass* dynamo fxgraph locks precompiled_headers triton .*.tmp " HASHED},
    {HOME, ".triton", "TRITON_CACHE_DIR", "*.pickle* " HASHED},
    {HOME, ".nv", "CUDA_CACHE_PATH", "? index"},
    {USER_CACHE, "torch_extensions", "TORCH_EXTENSIONS_DIR", "py3*"},
    {TORCH, "kernels"},
    {TORCH, "hub"},
    {HUGGING_FACE, "hub", "HF_HUB_CACHE", REPOSITORIES},
    {HUGGING_FACE, "hub", "HUGGINGFACE_HUB_CACHE", REPOSITORIES},
    {HUGGING_FACE, "hub", "TRANSFORMERS_CACHE", REPOSITORIES},
    {HUGGING_FACE, "datasets", "HF_DATASETS_CACHE", "*___* *.lock downloads csv json parquet text generator"},
    {HUGGING_FACE, "modules"},
    {HUGGING_FACE, "xet"}};

static const char *variable_or(const char *name, const char *fallback) {
    const char *value = name ? getenv(name) : NULL;
    return value && *value ? value : fallback;
}

const char *sc_temporary_folder(sc_arena *arena) {
    const char *named = variable_or("TMPDIR", "/tmp");
    return sc_path_resolved(arena, sc_is_folder(named) && access(named, W_OK) == 0 ? named : "/tmp");
}

static bool matches_any(sc_arena *arena, const char *patterns, const char *name) {
    char *rest = NULL;
    for (char *one = strtok_r(sc_strdup(arena, patterns), " ", &rest); one; one = strtok_r(NULL, " ", &rest))
        if (fnmatch(one, name, 0) == 0) return true;
    return false;
}

static bool holds_only(sc_arena *arena, const char *folder, const char *patterns) {
    sc_strings names = {0};
    if (sc_folder_list(arena, folder, &names, NULL) != SC_OK) return !sc_path_exists(folder);
    SC_EACH (const char *, name, &names)
        if (!matches_any(arena, patterns, *name)) return false;
    return true;
}

/* As Python's `getpass` has it. */
static const char *user_name(void) {
    const char *name = variable_or("LOGNAME", variable_or("USER", NULL));
    const struct passwd *account = name ? NULL : getpwuid(getuid());
    return account ? account->pw_name : name ? name : "unknown";
}

sc_strings sc_cache_folders(sc_arena *arena) {
    const char *bases[BASE_COUNT] = {[HOME] = variable_or("HOME", "/nonexistent")};
    bases[USER_CACHE] = variable_or("XDG_CACHE_HOME", sc_path_join(arena, bases[HOME], ".cache"));
    bases[TORCH] = variable_or("TORCH_HOME", sc_path_join(arena, bases[USER_CACHE], "torch"));
    bases[HUGGING_FACE] = variable_or("HF_HOME", sc_path_join(arena, bases[USER_CACHE], "huggingface"));
    bases[INDUCTOR] = sc_format(arena, "%s/torchinductor_%s", sc_temporary_folder(arena), user_name());
    const char *here = sc_path_resolved(arena, ".");
    sc_strings folders = {0};
    for (size_t i = 0; i < SC_COUNT(caches); i++) {
        const char *own =
            sc_path_resolved(arena, sc_path_join(arena, bases[caches[i].parent], caches[i].name));
        const char *folder = sc_path_resolved(arena, variable_or(caches[i].variable, own));
        if (sc_path_within(here, folder) || sc_strings_hold(&folders, folder)) continue;
        if (sc_equal(folder, own) || holds_only(arena, folder, caches[i].contents))
            SC_PUSH(arena, &folders, folder);
    }
    return folders;
}
