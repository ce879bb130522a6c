/* The view is built from the top down under a new root. Whatever cannot have an overlay is read-only, and any
 * other failure gives up the whole view, so nothing is left writable by accident. */
#include "launch/guard/view.h"

#ifdef __linux__
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <mntent.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/text.h"

enum { MOST_OVERLAYS = 512, LARGEST_COPY = 1 << 20, PERMISSIONS = 07777, ZFS_MAGIC = 0x2fc12fc1 };

#define SHARED_MEMORY "/dev/shm"

typedef struct {
    const sc_view *view;
    sc_arena arena;
    const char *root;   /* of the view, while it is built */
    const char *memory; /* a private tmpfs */
    const char *here;   /* the working folder */
    sc_strings mounts;
    bool privileged; /* root of the whole machine, not only of a user namespace */
    int overlays;
} builder;

static bool show(builder *self, const char *path);

static const char *in_view(builder *self, const char *path) {
    return sc_format(&self->arena, "%s%s", self->root, path);
}

static bool put(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file < 0) return false;
    bool written = write(file, text, strlen(text)) > 0;
    close(file);
    return written;
}

static bool has_every_user(void) {
    char map[128] = "";
    int file = open("/proc/self/uid_map", O_RDONLY | O_CLOEXEC);
    if (file < 0) return true; /* this kernel has no user namespaces */
    bool all = read(file, map, sizeof map - 1) > 0 && strstr(map, "4294967295");
    close(file);
    return all;
}

/* An ordinary user needs a user namespace too, and keeps the same ids in it. */
static bool enter_namespace(builder *self) {
    unsigned user = geteuid(), group = getegid();
    if (unshare(CLONE_NEWNS) == 0)
        self->privileged = has_every_user();
    else if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0 || !put("/proc/self/setgroups", "deny") ||
             !put("/proc/self/uid_map", sc_format(&self->arena, "%u %u 1", user, user)) ||
             !put("/proc/self/gid_map", sc_format(&self->arena, "%u %u 1", group, group)))
        return false;
    return mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0;
}

static bool list_mounts(builder *self) {
    FILE *table = setmntent("/proc/self/mounts", "re");
    if (!table) return false;
    for (const struct mntent *entry = getmntent(table); entry; entry = getmntent(table))
        if (!sc_strings_hold(&self->mounts, entry->mnt_dir))
            SC_PUSH(&self->arena, &self->mounts, sc_strdup(&self->arena, entry->mnt_dir));
    endmntent(table);
    return true;
}

static bool is_below(const char *path, const char *folder) {
    return sc_path_within(path, folder) && !sc_equal(path, folder);
}

/* The mount points below a folder, less those below another of them. */
static sc_strings next_mounts(builder *self, const char *folder) {
    sc_strings next = {0};
    for (size_t i = 0; i < self->mounts.count; i++) {
        const char *const *path = &self->mounts.items[i];
        bool is_next = is_below(*path, folder);
        SC_EACH (const char *, other, &self->mounts)
            is_next = is_next && !(is_below(*other, folder) && is_below(*path, *other));
        if (is_next) SC_PUSH(&self->arena, &next, *path);
    }
    return next;
}

static bool show_all(builder *self, sc_strings paths) {
    SC_EACH (const char *, path, &paths)
        if (!show(self, *path)) return false;
    return true;
}

static bool show_real(builder *self, const char *path) {
    return mount(path, in_view(self, path), NULL, MS_BIND | MS_REC, NULL) == 0;
}

static bool show_read_only(builder *self, const char *path, const struct statfs *system) {
    unsigned long locked = system->f_flags & (ST_NOSUID | ST_NODEV | ST_NOEXEC); /* the same bits as MS_* */
    return show_real(self, path) &&
           mount(NULL, in_view(self, path), NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | locked, NULL) == 0 &&
           show_all(self, next_mounts(self, path));
}

/* The twin of a real folder. An ordinary user will own it, so it gives its owner the rights that we have. */
static void make_like(const builder *self, const char *twin, const char *real) {
    struct stat info;
    if (stat(real, &info) != 0 || mkdir(twin, S_IRWXU) != 0) return;
    mode_t mode = info.st_mode & PERMISSIONS;
    if (!self->privileged || chown(twin, info.st_uid, info.st_gid) != 0)
        mode = access(real, W_OK) == 0 ? mode | S_IRWXU : mode & ~(mode_t)S_IWUSR;
    chmod(twin, mode);
}

/* In a user namespace the kernel cannot copy up a folder of another owner or group, such as /scratch/users.
 * So the upper layer starts with the folders that lead to where the program is likely to write. */
static void clear_way(builder *self, const char *upper, const char *covered, const char *path) {
    if (self->privileged || !path || !is_below(path, covered)) return;
    clear_way(self, upper, covered, sc_path_parent(&self->arena, path));
    make_like(self, sc_path_join(&self->arena, upper, path + strlen(covered)), path);
}

/* Folders go by their descriptors, since a path may hold the commas and colons that part the options. */
static bool mount_overlay(builder *self, const char *target, const char *const folders[3]) {
    int open_folders[3];
    for (int i = 0; i < 3; i++) open_folders[i] = open(folders[i], O_PATH | O_CLOEXEC);
    const char *options = sc_format(
        &self->arena, "lowerdir=/proc/self/fd/%d,upperdir=/proc/self/fd/%d,workdir=/proc/self/fd/%d,%s",
        open_folders[0], open_folders[1], open_folders[2],
        self->privileged ? "redirect_dir=on,metacopy=off,index=off" : "userxattr");
    /* Without `volatile`, which came with Linux 5.10, each overlay syncs the whole disk when it ends. */
    bool mounted =
        mount("shardcheck", target, "overlay", 0, sc_format(&self->arena, "%s,volatile", options)) == 0 ||
        (self->privileged && mount("shardcheck", target, "overlay", 0, options) == 0);
    for (int i = 0; i < 3; i++) close(open_folders[i]);
    return mounted;
}

static bool overlay(builder *self, const char *path, const char *lower) {
    sc_arena *arena = &self->arena;
    bool in_memory = sc_path_within(path, SHARED_MEMORY); /* CUDA can pin no other pages */
    const char *layer = sc_format(arena, "%s/%016" PRIx64, in_memory ? self->memory : self->view->layers,
                                  sc_hash_string(path));
    const char *work =
        sc_format(arena, "%s/work%d", in_memory ? self->memory : self->view->work, self->overlays++);
    const char *upper = sc_path_join(arena, layer, "upper");
    if (mkdir(layer, S_IRWXU) == 0 && symlink(path, sc_path_join(arena, layer, "at")) != 0) return false;
    mkdir(work, S_IRWXU);
    make_like(self, upper, path);
    clear_way(self, upper, path, self->here);
    clear_way(self, upper, path, getenv("HOME"));
    clear_way(self, upper, path, getenv("TMPDIR"));
    return mount_overlay(self, in_view(self, path), (const char *const[]){lower, upper, work});
}

static bool copy_file(const char *from, const char *to, const struct stat *info) {
    int source = open(from, O_RDONLY | O_CLOEXEC);
    if (source < 0) return false;
    int target = open(to, O_WRONLY | O_CREAT | O_CLOEXEC, info->st_mode & PERMISSIONS);
    bool copied = target >= 0 && sendfile(target, source, NULL, (size_t)info->st_size) == info->st_size &&
                  futimens(target, (struct timespec[]){info->st_atim, info->st_mtim}) == 0;
    close(source);
    if (target >= 0) close(target);
    return copied;
}

/* Puts a copy of a link or a small file at `place`. Anything else gets a mount point there, and true. */
static bool add_to_frame(const char *path, const char *place) {
    struct stat info;
    char target[PATH_MAX] = "";
    if (lstat(path, &info) != 0) return false;
    if (S_ISDIR(info.st_mode)) return mkdir(place, S_IRWXU) == 0;
    if (S_ISLNK(info.st_mode) && readlink(path, target, sizeof target - 1) > 0 && symlink(target, place) == 0)
        return false;
    if (S_ISREG(info.st_mode) && info.st_size <= LARGEST_COPY && copy_file(path, place, &info)) return false;
    return mknod(place, S_IFREG | S_IRUSR, 0) == 0 || errno == EEXIST;
}

/* In a user namespace a folder with mounts below it cannot be a lower layer. A frame with the same names
 * takes its place, and each entry is shown by itself. */
static bool show_framed(builder *self, const char *path, const sc_strings *names) {
    const char *frame = sc_format(&self->arena, "%s/frame%d", self->memory, self->overlays);
    sc_strings entries = {0};
    if (names->count > MOST_OVERLAYS || mkdir(frame, S_IRWXU) != 0) return false;
    SC_EACH (const char *, name, names) {
        const char *entry = sc_path_join(&self->arena, path, *name);
        if (add_to_frame(entry, sc_path_join(&self->arena, frame, *name)))
            SC_PUSH(&self->arena, &entries, entry);
    }
    return overlay(self, path, frame) && show_all(self, entries);
}

static bool show(builder *self, const char *path) {
    struct stat info;
    struct statfs system;
    if (sc_equal(path, "/proc") || sc_equal(path, "/sys")) return show_real(self, path);
    if (sc_equal(path, "/dev")) return show_real(self, path) && show(self, SHARED_MEMORY);
    /* What we cannot reach, such as a stale mount, the program cannot reach either. */
    if (lstat(path, &info) != 0 || S_ISLNK(info.st_mode) || statfs(path, &system) != 0 ||
        access(in_view(self, path), F_OK) != 0)
        return true;
    if (!S_ISDIR(info.st_mode) || (system.f_flags & ST_RDONLY) || system.f_type == AUTOFS_SUPER_MAGIC)
        return show_read_only(self, path, &system);
    if (self->overlays >= MOST_OVERLAYS) return false;
    sc_strings below = next_mounts(self, path), names;
    if ((self->privileged || !below.count) && overlay(self, path, path)) return show_all(self, below);
    if (below.count && sc_folder_list(&self->arena, path, &names, NULL) == SC_OK)
        return show_framed(self, path, &names);
    return !sc_path_within(self->here, path) && show_read_only(self, path, &system);
}

/* Nobody answers on a socket that is seen through an overlay, and Slurm, SSH and CUDA need theirs. */
static void show_sockets(builder *self) {
    FILE *table = fopen("/proc/net/unix", "re");
    sc_strings shown = {0};
    char line[PATH_MAX], path[PATH_MAX];
    struct stat info;
    while (table && fgets(line, sizeof line, table)) {
        char *rest = line;
        const char *name = strstr(strsep(&rest, "\n"), " /");
        if (!name || sc_strings_hold(&shown, name)) continue;
        SC_PUSH(&self->arena, &shown, sc_strdup(&self->arena, name));
        if (realpath(name + 1, path) && stat(path, &info) == 0 && S_ISSOCK(info.st_mode))
            show_real(self, path);
    }
    if (table) (void)fclose(table);
}

static bool mount_memory(const char *folder) {
    mkdir(folder, S_IRWXU);
    return mount("shardcheck", folder, "tmpfs", 0, "mode=700") == 0;
}

/* The new root may lie in a folder that the view shows, and must not be copied along with it. */
static bool make_stage(builder *self) {
    const char *stage = sc_path_join(&self->arena, self->view->work, "stage");
    self->root = sc_path_join(&self->arena, stage, "root");
    self->memory = sc_path_join(&self->arena, stage, "memory");
    return mount_memory(stage) && mount(NULL, stage, NULL, MS_UNBINDABLE, NULL) == 0 &&
           mount_memory(self->memory) && mkdir(self->root, S_IRWXU) == 0;
}

static bool build(builder *self) {
    if (!enter_namespace(self) || !list_mounts(self) || !make_stage(self) || !show(self, "/")) return false;
    SC_EACH (const char *, folder, &self->view->real)
        if (sc_is_folder(*folder) && !show_real(self, *folder)) return false;
    show_sockets(self);
    const char *marker = in_view(self, self->view->marker);
    return mount_memory(sc_path_parent(&self->arena, marker)) && mkdir(marker, S_IRWXU) == 0 &&
           chdir(self->root) == 0 && syscall(SYS_pivot_root, ".", ".") == 0 &&
           umount2(".", MNT_DETACH) == 0 && chdir(self->here) == 0;
}

bool sc_view_enter(const sc_view *view) {
    char here[PATH_MAX];
    builder self = {.view = view, .here = getcwd(here, sizeof here)};
    bool entered = self.here && build(&self);
    sc_arena_free(&self.arena);
    return entered;
}

bool sc_view_can_keep_layers(const char *folder) {
    static const uint32_t kinds[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC, TMPFS_MAGIC,     ZFS_MAGIC};
    struct statfs system;
    if (access(folder, W_OK) != 0 || statfs(folder, &system) != 0) return false;
    for (size_t i = 0; i < SC_COUNT(kinds); i++)
        if ((uint32_t)system.f_type == kinds[i]) return true;
    return false;
}
#else
bool sc_view_enter(const sc_view *view) { return (void)view, false; }
bool sc_view_can_keep_layers(const char *folder) { return (void)folder, false; }
#endif
