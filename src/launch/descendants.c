#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/process.h"

enum { MOST_PROCESSES = 1 << 16 };

#ifdef __APPLE__
#include <libproc.h>

static size_t list_processes(pid_t *ids) {
    int count = proc_listallpids(ids, (int)(MOST_PROCESSES * sizeof *ids));
    return count > 0 ? (size_t)count : 0;
}

static pid_t parent_of(pid_t id) {
    struct proc_bsdshortinfo info;
    return proc_pidinfo(id, PROC_PIDT_SHORTBSDINFO, 0, &info, sizeof info) > 0 ? (pid_t)info.pbsi_ppid : 0;
}
#else
/* Without /proc this finds nothing, and the keeper reaches only the command's process group. */
static size_t list_processes(pid_t *ids) {
    DIR *folder = opendir("/proc");
    if (!folder) return 0;
    size_t count = 0;
    for (const struct dirent *entry = readdir(folder); entry && count < MOST_PROCESSES;
         entry = readdir(folder)) {
        ids[count] = (pid_t)strtol(entry->d_name, NULL, 10);
        count += ids[count] > 0;
    }
    closedir(folder);
    return count;
}

static pid_t parent_of(pid_t id) {
    char path[64], line[256] = "";
    snprintf(path, sizeof path, "/proc/%ld/stat", (long)id);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t size = read(file, line, sizeof line - 1);
    close(file);
    const char *name_end = size > 0 ? strrchr(line, ')') : NULL; /* "PID (NAME) STATE PARENT ..." */
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}
#endif

static bool is_below(pid_t id, pid_t ancestor) {
    for (int depth = 0; id > 1 && depth < 256; depth++) {
        id = parent_of(id);
        if (id == ancestor) return true;
    }
    return false;
}

void sc_signal_descendants(int signal_number) {
    static pid_t ids[MOST_PROCESSES];
    size_t count = list_processes(ids), found = 0;
    /* All are found first: a signalled parent may die, and cut the chain to its children. */
    for (size_t i = 0; i < count; i++)
        if (is_below(ids[i], getpid())) ids[found++] = ids[i];
    for (size_t i = 0; i < found; i++) kill(ids[i], signal_number);
}
