#include "launch/workspace.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "trace/replica_log.h"

/* These belong to the open file, not the process, so they also keep two threads apart. */
#ifdef F_OFD_SETLK
enum { TRY_LOCK = F_OFD_SETLK, AWAIT_LOCK = F_OFD_SETLKW };
#else
enum { TRY_LOCK = F_SETLK, AWAIT_LOCK = F_SETLKW };
#endif

/* Two bytes of one file: every user shares the first, and one who must be alone takes the second as well. */
enum { USERS, SOLE_USER };

/* False only if another process holds the byte: some cluster file systems have no locks, and we go on
 * without. */
static bool take(int file, int command, int type, int byte) {
    struct flock range = {.l_type = (short)type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(file, command, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

static void release(void *context) {
    const sc_workspace *workspace = context;
    sc_tree_remove(workspace->own);
    take(workspace->lock, TRY_LOCK, F_UNLCK,
         USERS); /* first, or two who leave at once would each see the other */
    if (take(workspace->lock, TRY_LOCK, F_WRLCK, USERS)) sc_tree_remove(workspace->scratch);
    close(workspace->lock);
}

static sc_status mark_as_ours(sc_workspace *workspace, sc_error *err) {
    sc_strings names;
    if (sc_folder_make(workspace->shown, err) != SC_OK) {
        if (err) snprintf(err->hint, sizeof err->hint, "name a folder that you may write to with `-o`");
        return SC_ERR_IO;
    }
    SC_TRY(sc_folder_list(workspace->arena, workspace->shown, &names, err));
    char *resolved = realpath(workspace->shown, NULL);
    if (!resolved) return sc_fail_errno(err, "open the folder", workspace->shown);
    sc_arena_defer(workspace->arena, free, resolved);
    workspace->folder = resolved;
    workspace->hidden = sc_path_join(workspace->arena, resolved, ".shardcheck");
    if (access(resolved, W_OK) != 0)
        return sc_fail_at(err, SC_ERR_IO, workspace->shown, "name a folder that you may write to with `-o`",
                          "cannot write to the output folder: %s", strerror(errno));
    if (names.count && !sc_is_folder(workspace->hidden))
        return sc_fail_at(err, SC_ERR_USAGE, workspace->shown, "name a new or empty folder with `-o`",
                          "the output folder holds files that shardcheck did not make, such as `%s`",
                          names.items[0]);
    return sc_folder_make(workspace->hidden, err);
}

static void come_in(sc_workspace *workspace) {
    workspace->alone = take(workspace->lock, TRY_LOCK, F_WRLCK, USERS);
    if (!workspace->alone)
        take(workspace->lock, AWAIT_LOCK, F_RDLCK, USERS); /* until the first has cleared it */
}

void sc_workspace_step_out(sc_workspace *workspace) {
    take(workspace->lock, TRY_LOCK, F_UNLCK, USERS);
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    come_in(workspace);
}

sc_status sc_workspace_open(sc_arena *arena, const char *folder, bool shared, sc_workspace **out,
                            sc_error *err) {
    sc_workspace *workspace = SC_NEW(arena, sc_workspace, 1);
    *workspace = (sc_workspace){.arena = arena, .shown = folder};
    SC_TRY(mark_as_ours(workspace, err));
    workspace->scratch = sc_path_join(arena, workspace->hidden, "scratch");
    workspace->incoming = sc_path_join(arena, workspace->hidden, "incoming");
    workspace->sites = sc_path_join(arena, workspace->hidden, "sites");
    workspace->own = sc_format(arena, "%s/writer-%s", workspace->hidden, sc_unique_id(arena));
    const char *lock_path = sc_path_join(arena, workspace->hidden, "lock");
    workspace->lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (workspace->lock < 0) return sc_fail_errno(err, "create the file", lock_path);
    sc_arena_defer(arena, release, workspace);
    if (!take(workspace->lock, TRY_LOCK, shared ? F_RDLCK : F_WRLCK, SOLE_USER))
        return sc_fail_at(err, SC_ERR_USAGE, folder, "wait for it, or name another folder with `-o`",
                          "another shardcheck is using the output folder");
    come_in(workspace);
    *out = workspace;
    return sc_folder_make(workspace->own, err);
}

/* The text after a word and a number, or NULL if it does not begin with them. */
static const char *after_number(const char *text, const char *word) {
    size_t digits = sc_starts_with(text, word) ? strspn(text + strlen(word), "0123456789") : 0;
    return digits ? text + strlen(word) + digits : NULL;
}

/* Exact, since a program may save its own `rank0.safetensors` or `rank0_log.jsonl` beside ours. */
int sc_rank_of_file(const char *name) {
    const char *rest = after_number(name, "rank");
    bool is_ours =
        rest && (sc_equal(rest, ".jsonl") || sc_equal(rest, ".replicas.jsonl") || sc_equal(rest, ".failed") ||
                 sc_equal(after_number(rest, ".step"), ".safetensors"));
    return is_ours ? (int)strtol(name + strlen("rank"), NULL, 10) : -1;
}

static sc_status remove_trace(sc_arena *arena, const char *folder, sc_error *err) {
    struct stat info;
    if (lstat(folder, &info) != 0 || !S_ISDIR(info.st_mode)) return SC_OK;
    sc_strings names;
    SC_TRY(sc_folder_list(arena, folder, &names, err));
    SC_EACH (const char *, name, &names) {
        const char *path = sc_path_join(arena, folder, *name);
        if (sc_rank_of_file(*name) >= 0 && unlink(path) != 0 && errno != ENOENT)
            return sc_fail_errno(err, "remove the old trace", path);
        if (!sc_equal(after_number(*name, "resume"), "") ||
            !sc_path_exists(sc_path_join(arena, path, "rank0.jsonl")))
            continue;
        SC_TRY(remove_trace(arena, path, err));
        rmdir(path);
    }
    return SC_OK;
}

static sc_status remove_launch(const sc_workspace *workspace, const char *name, sc_error *err) {
    sc_arena *arena = workspace->arena;
    const char *folder = sc_path_join(arena, workspace->folder, name);
    SC_TRY(remove_trace(arena, folder, err));
    unlink(sc_format(arena, "%s.log", folder));
    if (rmdir(folder) == 0 || errno == ENOENT)
        unlink(sc_format(arena, "%s/launches/%s", workspace->hidden, name));
    return SC_OK;
}

void sc_workspace_remove_launch(const sc_workspace *workspace, const char *name) {
    (void)remove_launch(workspace, name, NULL);
}

static sc_status remove_launches(const sc_workspace *workspace, const sc_strings *kept, sc_error *err) {
    sc_arena *arena = workspace->arena;
    const char *list = sc_path_join(arena, workspace->hidden, "launches");
    sc_strings names = {0};
    if (sc_is_folder(list)) SC_TRY(sc_folder_list(arena, list, &names, err));
    SC_EACH (const char *, name, &names) {
        const char *folder = sc_path_join(arena, workspace->folder, *name);
        bool keep = false;
        SC_EACH (const char *, trace, kept) keep |= sc_same_file(*trace, folder);
        if (!keep) SC_TRY(remove_launch(workspace, *name, err));
    }
    return SC_OK;
}

sc_status sc_workspace_clear(const sc_workspace *workspace, const sc_strings *kept, sc_error *err) {
    SC_EACH (const char *, trace, kept)
        if (sc_same_file(*trace, workspace->folder))
            return sc_fail_at(err, SC_ERR_USAGE, workspace->shown, "name another folder with `-o`",
                              "the output folder is the reference's trace, and would replace it");
    if (!workspace->alone) return SC_OK;
    SC_TRY(remove_trace(workspace->arena, workspace->folder, err));
    for (int start = sc_restart_count(workspace->arena, workspace->folder); start > 0; start--) {
        const char *folder = sc_restart_folder(workspace->arena, workspace->folder, start);
        SC_TRY(remove_trace(workspace->arena, folder, err));
        rmdir(folder);
    }
    SC_TRY(remove_launches(workspace, kept, err));
    sc_tree_remove(workspace->scratch);
    unlink(sc_path_join(workspace->arena, workspace->folder, SC_VERDICT_FILE));
    sc_tree_remove(workspace->incoming);
    sc_tree_remove(workspace->sites);
    return SC_OK;
}

void sc_workspace_admit(const sc_workspace *workspace) { take(workspace->lock, TRY_LOCK, F_RDLCK, USERS); }

sc_status sc_workspace_add_launch(const sc_workspace *workspace, const char *name, const char **folder,
                                  sc_error *err) {
    sc_arena *arena = workspace->arena;
    const char *list = sc_path_join(arena, workspace->hidden, "launches"),
               *entry = sc_path_join(arena, list, name);
    *folder = sc_path_join(arena, workspace->folder, name);
    if (!sc_path_exists(entry) &&
        (sc_path_exists(*folder) || sc_path_exists(sc_format(arena, "%s.log", *folder))))
        return sc_fail_at(err, SC_ERR_USAGE, workspace->shown, "move it, or name another folder with `-o`",
                          "the output folder holds a `%s` or `%s.log` that `check` did not make", name, name);
    SC_TRY(sc_folder_make(list, err));
    SC_TRY(sc_file_write(entry, "", 0, 0666, err));
    SC_TRY(remove_trace(arena, *folder, err));
    return sc_folder_make(*folder, err);
}
