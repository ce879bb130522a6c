/* What the guard held back, and whether that is why a command failed. */
#include <string.h>

#include "launch/guard/caches.h"
#include "launch/guard/guard.h"
#include "launch/guard/rules.h"

enum { MOST_REMEMBERED = 1000, NAMES_SHOWN = 4, SIGN_BYTES = 64 << 10 };

/* It never names a folder, since the one that a program saves in holds the user's checkpoints. */
#define ALLOW_HINT "have it write to a new, empty folder, and name that with `--allow-write DIR`"

static sc_strings lines_of_sign(sc_arena *arena, const sc_guarded_launch *launch, const char *name) {
    const char *path = sc_path_join(arena, launch->signs, name);
    char *text = sc_strdup(arena, sc_file_tail(arena, path, MOST_REMEMBERED, SIGN_BYTES)), *rest = NULL;
    sc_strings lines = {0};
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        SC_PUSH(arena, &lines, line);
    return lines;
}

/* Caches, and what libraries put in the temporary folder for themselves. */
static bool is_incidental(const sc_file_guard *guard, const char *temporary, const char *path) {
    static const char *const own_names[] = {"/tmp", "/torch", "/pymp-", "/ompi", "/cc"};
    SC_EACH (const char *, cache, &guard->caches)
        if (sc_path_within(path, *cache) || sc_path_within(*cache, path)) return true;
    if (!sc_path_within(path, temporary)) return false;
    const char *name = path + strlen(temporary);
    if (sc_path_exists(sc_strndup(guard->home.arena, path, strlen(temporary) + 1 + strcspn(name + 1, "/"))))
        return false;
    for (size_t i = 0; i < SC_COUNT(own_names); i++)
        if (sc_starts_with(name, own_names[i])) return true;
    return false;
}

static void remember(sc_file_guard *guard, sc_strings paths) {
    const char *temporary = sc_temporary_folder(guard->home.arena);
    SC_EACH (const char *, path, &paths)
        if (guard->held_back.count < MOST_REMEMBERED && !is_incidental(guard, temporary, *path) &&
            !sc_strings_hold(&guard->held_back, *path))
            SC_PUSH(guard->home.arena, &guard->held_back, *path);
}

void sc_file_guard_collect(sc_file_guard *guard, const sc_guarded_launch *launch) {
    sc_arena *arena = guard->home.arena;
    SC_EACH (const char *, cache, &guard->caches) sc_scratch_keep(arena, &launch->scratch, *cache);
    remember(guard, lines_of_sign(arena, launch, SC_SIGN_UPLOADS));
    sc_strings refused = lines_of_sign(arena, launch, SC_SIGN_REFUSED);
    SC_EACH (const char *, line, &refused) *line += strcspn(*line, "/");
    remember(guard, refused);
    remember(guard, sc_scratch_changes(arena, &launch->scratch));
}

const char *sc_file_guard_summary(const sc_file_guard *guard) {
    if (!guard->held_back.count) return NULL;
    sc_arena *arena = guard->home.arena;
    const char *here = sc_path_join(arena, sc_path_resolved(arena, "."), "");
    sc_strings names = {0}; /* those in the working folder come first */
    SC_EACH (const char *, path, &guard->held_back)
        if (sc_starts_with(*path, here)) SC_PUSH(arena, &names, *path + strlen(here));
    SC_EACH (const char *, path, &guard->held_back)
        if (!sc_starts_with(*path, here)) SC_PUSH(arena, &names, *path);
    sc_text text = {.arena = arena};
    sc_text_add(&text, "held back the program's changes to ");
    for (size_t i = 0; i < SC_MIN(names.count, NAMES_SHOWN); i++)
        sc_text_printf(&text, "%s`%s`", i ? ", " : "", sc_printable(arena, names.items[i], false));
    if (names.count > NAMES_SHOWN)
        sc_text_printf(&text, " and %s%zu more", names.count == MOST_REMEMBERED ? "at least " : "",
                       names.count - NAMES_SHOWN);
    return text.data;
}

/* The last line of the output that has these words, or NULL. */
static const char *line_with(sc_arena *arena, const char *output, const char *words) {
    const char *start = NULL;
    for (const char *found = strstr(output, words); found; found = strstr(found + 1, words)) start = found;
    if (!start) return NULL;
    while (start > output && start[-1] != '\n') start--;
    return sc_strndup(arena, start, strcspn(start, "\n"));
}

static const char *overlays_limit(const sc_guarded_launch *launch, const char *output) {
    static const char *const symptoms[] = {
        "Value too large for defined data type", /* a file of another owner or group, in a user namespace */
        "Invalid cross-device link",         /* a rename from one overlay to another, or of a real folder */
        "Read-only file system",             /* what could have no overlay */
        "Too many levels of symbolic links", /* a disk that is mounted on first use */
        "Bad owner or permissions"};         /* SSH, to which root's files look like nobody's */
    for (size_t i = 0; launch->level == SC_GUARD_OVERLAY && i < SC_COUNT(symptoms); i++)
        if (strstr(output, symptoms[i])) return symptoms[i];
    return NULL;
}

/* A write that failed for want of space may have been undone, so the program's own words count too. */
static const char *full_folder(const sc_file_guard *guard, const sc_guarded_launch *launch,
                               const char *output) {
    const char *folder = launch->level == SC_GUARD_OVERLAY ? guard->local : launch->scratch.shared;
    bool full = sc_free_bytes(folder) < SC_NEARLY_FULL || strstr(output, "No space left on device") ||
                strstr(output, "Disk quota exceeded");
    return full && guard->held_back.count ? folder : NULL;
}

/* Layers that the output's disk cannot hold may be on a small one, such as a container's /dev/shm. */
bool sc_overlay_was_in_the_way(const sc_file_guard *guard, const sc_guarded_launch *launch,
                               const char *output) {
    const char *full = full_folder(guard, launch, output);
    return overlays_limit(launch, output) || (full && !sc_path_within(full, guard->home.folder));
}

sc_status sc_file_guard_explain(const sc_file_guard *guard, const sc_guarded_launch *launch, const char *role,
                                const char *output, sc_error *err) {
    sc_arena *arena = guard->home.arena;
    const char *full = full_folder(guard, launch, output), *limit = overlays_limit(launch, output);
    if (full) {
        bool in_output = sc_path_within(full, guard->home.folder);
        const char *hint = sc_format(arena, "free some space, choose another disk with %s, or save less",
                                     in_output ? "`-o`" : "TMPDIR");
        return sc_fail(
            err, SC_ERR_IO,
            (&(sc_diag){.file = in_output ? guard->home.shown : sc_path_parent(arena, full), .hint = hint}),
            "%s failed: the disk is full, and its scratch folder there %s", role,
            sc_file_guard_summary(guard));
    }
    sc_strings refused = lines_of_sign(arena, launch, SC_SIGN_REFUSED);
    bool denied = strstr(output, "Permission denied");
    const char *last = refused.count ? refused.items[refused.count - 1] : "", *path = strchr(last, '/');
    if (path && (denied || !*output || strstr(output, "CalledProcessError"))) {
        const char *hint =
            sc_starts_with(last, SC_REFUSED_WRITE)
                ? ALLOW_HINT
                : "it is still there; leave that step out, or give the command a new folder to save in";
        return sc_fail(err, SC_ERR_COMMAND, (&(sc_diag){.file = path, .hint = hint}),
                       "%s failed after the guard refused to %.*s`%s`", role, (int)(path - last), last, path);
    }
    if (denied && launch->level != SC_GUARD_OVERLAY)
        return sc_fail(err, SC_ERR_COMMAND, &(sc_diag){.hint = "if it works alone: " ALLOW_HINT},
                       "%s failed, perhaps on a write that the guard refused: %s", role,
                       line_with(arena, output, "Permission denied"));
    if (limit)
        return sc_fail(err, SC_ERR_COMMAND,
                       &(sc_diag){.hint = "if it works alone, set SHARDCHECK_GUARD=landlock; or " ALLOW_HINT},
                       "%s failed, perhaps on a limit of the guard's overlay: %s", role,
                       line_with(arena, output, limit));
    return SC_OK;
}
