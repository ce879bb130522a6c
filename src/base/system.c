#include "base/system.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "base/hash.h"

char *sc_file_end(sc_arena *arena, const char *path, size_t most_bytes) {
    char *text = sc_alloc(arena, most_bytes + 1, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return text;
    off_t size = lseek(file, 0, SEEK_END);
    ssize_t count = pread(file, text, most_bytes, SC_MAX(size - (off_t)most_bytes, 0));
    close(file);
    for (ssize_t i = 0; i < count; i++)
        if (text[i] == 0 || text[i] == '\r') text[i] = text[i] && text[i + 1] != '\n' ? '\n' : ' ';
    return text;
}

const char *sc_last_lines(const char *text, char *end, int lines, size_t most_bytes) {
    while (end > text && end[-1] == '\n') end--;
    *end = 0;
    const char *start = end;
    while (start > text && (size_t)(end - start) < most_bytes && (start[-1] != '\n' || --lines > 0)) start--;
    return start;
}

const char *sc_file_tail(sc_arena *arena, const char *path, int lines, size_t most_bytes) {
    char *text = sc_file_end(arena, path, most_bytes);
    return sc_last_lines(text, text + strlen(text), lines, most_bytes);
}

double sc_free_bytes(const char *folder) {
    struct statvfs disk;
    return statvfs(folder, &disk) == 0 && disk.f_blocks ? (double)disk.f_bavail * (double)disk.f_frsize
                                                        : INFINITY;
}

/* The number after `label` at the start of a line of a kernel's file. */
static double number_in(const char *path, const char *label, double fallback) {
    FILE *file = fopen(path, "re");
    char line[256], *end = NULL;
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file)) found = !strncmp(line, label, strlen(label));
    if (file) (void)fclose(file);
    double number = found ? strtod(line + strlen(label), &end) : 0;
    return found && end > line + strlen(label) ? number : fallback;
}

double sc_free_memory(void) {
    double in_container = number_in("/sys/fs/cgroup/memory.max", "", INFINITY) -
                          number_in("/sys/fs/cgroup/memory.stat", "anon ", 0);
    return fmin(1024 * number_in("/proc/meminfo", "MemAvailable:", 0), in_container);
}

const char *sc_unique_id(sc_arena *arena) {
    static atomic_uint counter;
    char host[256] = "";
    struct timespec now;
    gethostname(host, sizeof host - 1);
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t time = sc_hash_pair((uint64_t)now.tv_sec, (uint64_t)now.tv_nsec);
    uint64_t place = sc_hash_pair(sc_hash_string(host), (uint64_t)getpid());
    return sc_format(arena, "%016" PRIx64, sc_hash_pair(sc_hash_pair(time, place), counter++));
}
