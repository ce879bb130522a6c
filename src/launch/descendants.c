#include "launch/descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __APPLE__
#include <libproc.h>

static size_t list_processes(sc_descendant *all) {
    pid_t ids[SC_MOST_PROCESSES];
    int count = proc_listallpids(ids, (int)sizeof ids);
    for (int i = 0; i < count; i++) all[i].id = ids[i];
    return count > 0 ? (size_t)count : 0;
}

static sc_descendant describe(pid_t id) {
    sc_descendant process = {.id = id};
    struct proc_bsdshortinfo info;
    if (proc_pidinfo(id, PROC_PIDT_SHORTBSDINFO, 0, &info, sizeof info) <= 0) return process;
    process.parent = (pid_t)info.pbsi_ppid;
    snprintf(process.name, sizeof process.name, "%s", info.pbsi_comm);
    return process;
}
#else
/* Without /proc this finds nothing, and the keeper reaches only the command's process group. */
static size_t list_processes(sc_descendant *all) {
    DIR *folder = opendir("/proc");
    if (!folder) return 0;
    size_t count = 0;
    for (const struct dirent *entry = readdir(folder); entry && count < SC_MOST_PROCESSES;
         entry = readdir(folder)) {
        all[count].id = (pid_t)strtol(entry->d_name, NULL, 10);
        count += all[count].id > 0;
    }
    closedir(folder);
    return count;
}

static sc_descendant describe(pid_t id) {
    sc_descendant process = {.id = id};
    char path[64], line[256] = "";
    snprintf(path, sizeof path, "/proc/%ld/stat", (long)id);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return process;
    ssize_t size = read(file, line, sizeof line - 1);
    close(file);
    const char *name = strchr(line, '('), *name_end = strrchr(line, ')'); /* "PID (NAME) STATE PARENT ..." */
    if (size <= 0 || !name || !name_end || strlen(name_end) <= 4) return process;
    process.parent = (pid_t)strtol(name_end + 4, NULL, 10);
    snprintf(process.name, sizeof process.name, "%.*s", (int)(name_end - name - 1), name + 1);
    return process;
}
#endif

size_t sc_descendants(pid_t top, sc_descendant *all) {
    size_t count = list_processes(all), found = 0;
    for (size_t i = 0; i < count; i++) all[i] = describe(all[i].id);
    /* The children of each one found move to the front, to be searched in their turn. */
    for (size_t searched = 0; searched <= found; searched++) {
        pid_t parent = searched ? all[searched - 1].id : top;
        for (size_t i = found; i < count; i++) {
            if (all[i].parent != parent) continue;
            sc_descendant child = all[i];
            all[i] = all[found];
            all[found++] = child;
        }
    }
    return found;
}
