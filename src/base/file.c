#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

char *sc_path_join(sc_arena *arena, const char *folder, const char *name) {
    return sc_format(arena, "%s%s%s", folder, sc_ends_with(folder, "/") ? "" : "/", name);
}

char *sc_path_absolute(sc_arena *arena, const char *path) {
    char here[PATH_MAX];
    if (path[0] == '/' || !getcwd(here, sizeof here)) return sc_strdup(arena, path);
    return sc_path_join(arena, here, path);
}

const char *sc_path_parent(sc_arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? sc_strndup(arena, path, SC_MAX((size_t)(slash - path), 1)) : ".";
}

const char *sc_path_resolved(sc_arena *arena, const char *path) {
    char resolved[PATH_MAX];
    if (realpath(path, resolved)) return sc_strdup(arena, resolved);
    if (sc_equal(path, ".")) return path; /* the working folder is gone */
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *parent = sc_path_resolved(arena, sc_path_parent(arena, path));
    return *name ? sc_path_join(arena, parent, name) : parent;
}

bool sc_path_within(const char *path, const char *folder) {
    size_t size = strlen(folder);
    return sc_starts_with(path, folder) && (sc_ends_with(folder, "/") || !path[size] || path[size] == '/');
}

bool sc_path_exists(const char *path) { return access(path, F_OK) == 0; }

bool sc_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool sc_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static atomic_long mappings;

long sc_mappings_left(void) {
    enum { OF_LINUX = 65530, FOR_OTHER_USES = 8192 };
    const char *chosen = getenv("SHARDCHECK_MAX_FILES");
    return (chosen ? strtol(chosen, NULL, 10) : OF_LINUX - FOR_OTHER_USES) - mappings;
}

static void unmap(void *context) {
    const sc_bytes *mapping = context;
    mappings--;
    munmap((void *)mapping->data, mapping->size);
}

static sc_status map_open_file(int file, const char *path, sc_bytes *out, sc_error *err) {
    struct stat info;
    if (fstat(file, &info) != 0) return sc_fail_errno(err, "read the file", path);
    if (!S_ISREG(info.st_mode))
        return sc_fail_at(err, SC_ERR_IO, path, "name a regular file", "this is not a regular file");
    *out = (sc_bytes){"", (size_t)info.st_size};
    if (out->size) out->data = mmap(NULL, out->size, PROT_READ, MAP_SHARED, file, 0);
    return out->data == MAP_FAILED ? sc_fail_errno(err, "map the file", path) : SC_OK;
}

sc_status sc_file_map(sc_arena *arena, const char *path, sc_bytes *out, sc_error *err) {
    sc_bytes *mapping = SC_NEW(arena, sc_bytes, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a named pipe must not hang us */
    if (file < 0) return sc_fail_errno(err, "open the file", path);
    sc_status status = map_open_file(file, path, mapping, err);
    close(file);
    SC_TRY(status);
    mappings += mapping->size > 0;
    if (mapping->size) sc_arena_defer(arena, unmap, mapping);
    *out = *mapping;
    return SC_OK;
}

void *sc_zeros(sc_arena *arena, size_t bytes) {
    sc_bytes *zeros = SC_NEW(arena, sc_bytes, 1);
    /* Mapped, and never from the heap: readers may release their pages. */
    *zeros = (sc_bytes){mmap(NULL, bytes + 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), bytes + 1};
    if (zeros->data == MAP_FAILED)
        return sc_alloc(arena, SIZE_MAX, 2); /* which reports that memory ran out */
    mappings++;
    sc_arena_defer(arena, unmap, zeros);
    return (void *)zeros->data;
}

static void advise(const void *mapped, size_t size, int advice) {
    size_t before = (uintptr_t)mapped % (size_t)sysconf(_SC_PAGESIZE);
    if (size) madvise((char *)mapped - before, before + size, advice);
}

void sc_file_release(const void *mapped, size_t size) { advise(mapped, size, MADV_DONTNEED); }
void sc_file_read_sparsely(const void *mapped, size_t size) { advise(mapped, size, MADV_RANDOM); }
void sc_file_fetch(const void *mapped, size_t size) { advise(mapped, size, MADV_WILLNEED); }

sc_status sc_file_write_at(int file, const char *path, const void *data, size_t size, uint64_t offset,
                           sc_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file, (const char *)data + done, SC_MIN(size - done, (size_t)1 << 30),
                                 (off_t)(offset + done));
        if (written < 0 && errno != EINTR) return sc_fail_errno(err, "write the file", path);
        if (written > 0) done += (size_t)written;
    }
    return SC_OK;
}

sc_status sc_file_write(const char *path, const void *data, size_t size, unsigned mode, sc_error *err) {
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%ld.tmp", path, (long)getpid());
    int file = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, (mode_t)mode);
    if (file < 0) return sc_fail_errno(err, "create the file", path);
    sc_status status = sc_file_write_at(file, path, data, size, 0, err);
    if (close(file) != 0 && status == SC_OK) status = sc_fail_errno(err, "write the file", path);
    if (status == SC_OK && rename(temporary, path) != 0) status = sc_fail_errno(err, "write the file", path);
    if (status != SC_OK) unlink(temporary);
    return status;
}

sc_status sc_folder_make(const char *path, sc_error *err) {
    char prefix[PATH_MAX];
    size_t length = strnlen(path, sizeof prefix - 1);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/') continue;
        snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
        if (!sc_is_folder(prefix) && mkdir(prefix, 0777) != 0 && errno != EEXIST)
            return sc_fail_errno(err, "make the folder", prefix);
    }
    errno = ENOTDIR;
    return sc_is_folder(path) ? SC_OK : sc_fail_errno(err, "make the folder", path);
}

sc_status sc_folder_list(sc_arena *arena, const char *path, sc_strings *sorted_names, sc_error *err) {
    DIR *folder = opendir(path);
    if (!folder) return sc_fail_errno(err, "open the folder", path);
    sc_strings names = {0};
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        if (!sc_equal(entry->d_name, ".") && !sc_equal(entry->d_name, ".."))
            SC_PUSH(arena, &names, sc_strdup(arena, entry->d_name));
    closedir(folder);
    sc_strings_sort(&names);
    *sorted_names = names;
    return SC_OK;
}

static void remove_at(int parent, const char *name) {
    struct stat info;
    if (fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW) != 0) return;
    if (!S_ISDIR(info.st_mode)) {
        unlinkat(parent, name, 0);
        return;
    }
    if ((~info.st_mode & S_IRWXU) && fchmodat(parent, name, S_IRWXU, 0) != 0) return;
    int file = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = file < 0 ? NULL : fdopendir(file);
    if (!folder) return;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        if (!sc_equal(entry->d_name, ".") && !sc_equal(entry->d_name, "..")) remove_at(file, entry->d_name);
    closedir(folder);
    unlinkat(parent, name, AT_REMOVEDIR);
}

void sc_tree_remove(const char *path) { remove_at(AT_FDCWD, path); }
