#include "launch/guard/guard.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launch/guard/caches.h"
#include "launch/guard/landlock.h"
#include "launch/guard/rules.h"

enum { MOST_ALLOWED = 200, ID_LETTERS = 8 };

static const char *const level_names[] = {"overlay", "landlock", "redirect"};

static sc_status read_level(sc_guard_level *level, sc_error *err) {
    const char *name = getenv("SHARDCHECK_GUARD");
    for (size_t i = 0; i < SC_COUNT(level_names); i++) {
        *level = (sc_guard_level)i;
        if (!name || !*name || sc_equal(name, level_names[i])) return SC_OK;
    }
    return sc_fail(
        err, SC_ERR_USAGE,
        &(sc_diag){.hint = "use `overlay`, `landlock` or `redirect`; `--no-guard` lifts the guard"},
        "SHARDCHECK_GUARD cannot be `%s`", name);
}

static bool is_above_one(const char *variable) {
    int64_t value = 0;
    return getenv(variable) && sc_parse_integer(getenv(variable), &value) && value > 1;
}

/* Such ranks must share their files, their shared memory and their sockets, which a private view would part.
 */
static bool has_sibling_ranks(void) {
    return is_above_one("SLURM_STEP_NUM_TASKS") || is_above_one("OMPI_COMM_WORLD_SIZE") ||
           is_above_one("PMI_SIZE") || is_above_one("WORLD_SIZE") || getenv("SHARDCHECK_RUN");
}

/* An ordinary user's overlay cannot change the files of a project's group. */
static bool works_in_group_folder(void) {
    struct stat here;
    return geteuid() && stat(".", &here) == 0 && here.st_gid && here.st_gid != getegid() &&
           sc_landlock_works();
}

static sc_status resolve_allowed(sc_file_guard *guard, sc_arena *arena, sc_error *err) {
    sc_strings resolved = {0};
    if (guard->allowed.count > MOST_ALLOWED)
        return sc_fail(err, SC_ERR_USAGE, &(sc_diag){.hint = "name a folder that holds them"},
                       "`--allow-write` takes at most %d folders", MOST_ALLOWED);
    SC_EACH (const char *, folder, &guard->allowed) {
        if (!*folder || !**folder || (sc_path_exists(*folder) && !sc_is_folder(*folder)))
            return sc_fail(
                err, SC_ERR_USAGE,
                (&(sc_diag){.file = *folder, .hint = "name the folder that the program writes in"}),
                "`--allow-write` needs a folder");
        SC_TRY(sc_folder_make(*folder, err));
        SC_PUSH(arena, &resolved, sc_path_resolved(arena, *folder));
    }
    guard->allowed = resolved;
    return SC_OK;
}

static void remove_folder(void *path) { sc_tree_remove(path); }

/* Its name is short, since the path of a socket in it may have only 108 bytes. */
static sc_status make_private_folder(sc_arena *arena, const char *parent, const char **out, sc_error *err) {
    char *path =
        sc_format(arena, "%s/sc-%.*s", sc_path_resolved(arena, parent), ID_LETTERS, sc_unique_id(arena));
    if (mkdir(path, S_IRWXU) != 0) return sc_fail_errno(err, "make the folder", path);
    sc_arena_defer(arena, remove_folder, path);
    *out = path;
    return SC_OK;
}

static const char *place_for_layers(const sc_guard_home *home) {
    const char *places[] = {home->own, sc_temporary_folder(home->arena), "/tmp", "/var/tmp", "/dev/shm"};
    for (size_t i = 0; i < SC_COUNT(places); i++)
        if (sc_view_can_keep_layers(places[i])) return places[i];
    return NULL;
}

static void settle_on(sc_file_guard *guard, sc_guard_level level) {
    guard->level = level == SC_GUARD_LANDLOCK && !sc_landlock_works() ? SC_GUARD_REDIRECT : level;
    if (guard->level == SC_GUARD_REDIRECT)
        sc_emit(
            guard->progress,
            "warning: the kernel cannot guard your files here (no private mounts, no Landlock): writes are "
            "redirected or refused in Python and the C library, which a static program can get past\n");
}

void sc_file_guard_weaken(sc_file_guard *guard) {
    settle_on(guard, guard->level == SC_GUARD_OVERLAY ? SC_GUARD_LANDLOCK : SC_GUARD_REDIRECT);
}

sc_status sc_file_guard_open(sc_file_guard *guard, const sc_guard_home *home, const sc_sink *progress,
                             sc_error *err) {
    sc_arena *arena = home->arena;
    guard->home = *home;
    guard->progress = progress;
    if (guard->off) {
        sc_emit(progress,
                "warning: with `--no-guard`, the false weights of a steered run are really saved\n");
        return SC_OK;
    }
    sc_guard_level level = SC_GUARD_OVERLAY;
    const char *place = place_for_layers(home);
    SC_TRY(read_level(&level, err));
    SC_TRY(resolve_allowed(guard, arena, err));
    SC_TRY(make_private_folder(arena, place ? place : home->own, &guard->local, err));
    if (make_private_folder(arena, sc_temporary_folder(arena), &guard->temporary, NULL) != SC_OK)
        SC_TRY(make_private_folder(arena, home->own, &guard->temporary, err));
    guard->caches = sc_cache_folders(arena);
    settle_on(guard, level == SC_GUARD_OVERLAY && (!place || has_sibling_ranks() || works_in_group_folder())
                         ? SC_GUARD_LANDLOCK
                         : level);
    return SC_OK;
}

sc_scratch sc_file_guard_scratch(const sc_file_guard *guard, const char *name) {
    sc_arena *arena = guard->home.arena;
    return (sc_scratch){sc_path_join(arena, guard->home.scratch, name),
                        sc_path_join(arena, guard->local, name)};
}

void sc_file_guard_discard(const sc_file_guard *guard, const char *name) {
    if (!guard->local) return;
    sc_scratch scratch = sc_file_guard_scratch(guard, name);
    sc_tree_remove(scratch.shared);
    sc_tree_remove(scratch.layers);
}

static void add_all(sc_arena *arena, sc_strings *list, const sc_strings *more) {
    SC_EACH (const char *, item, more) SC_PUSH(arena, list, *item);
}

/* Jobs stage their data in TMPDIR, and must still find it when that names the launch's own folder. */
static sc_status renew_temporary(const sc_file_guard *guard, const char *folder, sc_error *err) {
    sc_arena *arena = guard->home.arena;
    const char *users = sc_temporary_folder(arena);
    sc_strings names = {0};
    sc_tree_remove(folder);
    if (mkdir(folder, S_IRWXU) != 0) return sc_fail_errno(err, "make the folder", folder);
    if (getenv("TMPDIR")) (void)sc_folder_list(arena, users, &names, NULL);
    SC_EACH (const char *, name, &names)
        if (symlink(sc_path_join(arena, users, *name), sc_path_join(arena, folder, *name)) != 0) break;
    return SC_OK;
}

static sc_status write_rules(const sc_file_guard *guard, const sc_guarded_launch *launch, sc_error *err) {
    sc_arena *arena = guard->home.arena;
    const char *fields[] = {[SC_RULE_LANDLOCK] = launch->level == SC_GUARD_REDIRECT ? "" : "landlock",
                            [SC_RULE_SCRATCH] = launch->scratch.shared,
                            [SC_RULE_LAYERS] = launch->scratch.layers,
                            [SC_RULE_PROBE] = guard->home.probe};
    sc_text text = {.arena = arena};
    for (size_t i = 0; i < SC_COUNT(fields); i++) sc_text_append(&text, fields[i], strlen(fields[i]) + 1);
    SC_EACH (const char *, folder, &launch->writable) sc_text_append(&text, *folder, strlen(*folder) + 1);
    return sc_file_write(sc_path_join(arena, launch->signs, "guard"), text.data, text.size, 0666, err);
}

sc_status sc_file_guard_prepare(const sc_file_guard *guard, sc_scratch scratch, const char *signs,
                                const sc_strings *ours, bool beside, sc_guarded_launch *out, sc_error *err) {
    static const char *const system[] = {"/dev", "/proc", "/sys"};
    sc_arena *arena = guard->home.arena;
    sc_view view = {scratch.layers, sc_format(arena, "%s.work", scratch.layers),
                    sc_path_join(arena, signs, SC_SIGN_IN_VIEW)};
    sc_tree_remove(view.work);
    const char *needed[] = {scratch.shared, view.layers, view.work, sc_path_parent(arena, view.marker)};
    for (size_t i = 0; i < SC_COUNT(needed); i++) SC_TRY(sc_folder_make(needed[i], err));
    const char *temporary = guard->temporary;
    if (beside) SC_TRY(make_private_folder(arena, sc_path_parent(arena, temporary), &temporary, err));
    SC_TRY(renew_temporary(guard, temporary, err));
    SC_PUSH(arena, &view.real, temporary);
    SC_PUSH(arena, &view.real, scratch.shared);
    SC_PUSH(arena, &view.real, signs);
    add_all(arena, &view.real, ours);
    add_all(arena, &view.real, &guard->caches);
    add_all(arena, &view.real, &guard->allowed);
    *out = (sc_guarded_launch){
        .level = guard->level, .scratch = scratch, .view = view, .signs = signs, temporary};
    add_all(arena, &out->writable, &view.real);
    for (size_t i = 0; i < SC_COUNT(system); i++) SC_PUSH(arena, &out->writable, system[i]);
    return write_rules(guard, out, err);
}

bool sc_file_guard_enter(const void *launch) {
    const sc_guarded_launch *self = launch;
    if (self->level == SC_GUARD_OVERLAY) return sc_view_enter(&self->view);
    SC_EACH (const char *, folder, &self->writable) (void)sc_folder_make(*folder, NULL);
    return self->level == SC_GUARD_REDIRECT ||
           sc_landlock_confine(self->writable.items, self->writable.count);
}
