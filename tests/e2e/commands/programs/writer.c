/* writer OPERATION FIRST SECOND: changes files through the C library, or with `raw_` past it. Also loaded
 * into Python. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int put(int file) { return file < 0 ? -1 : (write(file, "false", 5) != 5) | close(file); }

static int put_stream(FILE *stream) { return !stream ? -1 : (fputs("false", stream) < 0) | fclose(stream); }

static int map(int file) {
    struct stat info;
    if (file < 0) return -1;
    char *bytes = fstat(file, &info) ? MAP_FAILED : mmap(NULL, info.st_size, PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (bytes == MAP_FAILED) return -1;
    bytes[0] = '!';
    return munmap(bytes, info.st_size);
}

static int save_atomically(const char *path) {
    char draft[4096];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    return put(mkstemp(draft)) || rename(draft, path);
}

static int change_mode(int file) { return file < 0 ? -1 : fchmod(file, 0700) | close(file); }

#define OPERATION(word, call)                                                                                \
    if (strcmp(name, word) == 0) return (call) != 0

int act(const char *name, const char *a, const char *b) {
    OPERATION("write", put(open(a, O_WRONLY | O_CREAT | O_TRUNC, 0666)));
    OPERATION("append", put_stream(fopen(a, "a")));
    OPERATION("map", map(open(a, O_RDWR)));
    OPERATION("atomic", save_atomically(a));
    OPERATION("truncate", truncate(a, 1));
    OPERATION("mode", change_mode(open(a, O_RDONLY)));
    OPERATION("rename", rename(a, b));
    OPERATION("swap", renameat2(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE));
    OPERATION("link", link(a, b) || put(open(b, O_WRONLY)));
    OPERATION("symlink", symlink(a, b) || put(open(b, O_WRONLY)));
    OPERATION("mkdir", mkdir(a, 0777));
    OPERATION("remove", remove(a));
    OPERATION("raw_write", put((int)syscall(SYS_openat, AT_FDCWD, a, O_WRONLY | O_CREAT, 0666)));
    OPERATION("raw_map", map((int)syscall(SYS_openat, AT_FDCWD, a, O_RDWR)));
    OPERATION("raw_rename", syscall(SYS_renameat2, AT_FDCWD, a, AT_FDCWD, b, 0));
    OPERATION("raw_remove", syscall(SYS_unlinkat, AT_FDCWD, a, 0));
    abort();
}

int main(int count, char **words) { return count == 4 ? act(words[1], words[2], words[3]) : 2; }
