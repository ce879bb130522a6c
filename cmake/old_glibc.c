/* Lets what is built with a new glibc run on 2.28, as the manylinux_2_28 tag promises. The library also
 * travels into users' containers. old_glibc.cmake sends the calls of each name on a line `OLD(name, ...)` or
 * `NEW(name, ...)` here, and they go on to a version that 2.28 has. */
#include <fcntl.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FIRST(name) "old_" #name ", " #name "@" SC_FIRST_GLIBC
#define NEW(name, type, parameters, value)                                                                   \
    type __wrap_##name parameters { return value; }
#define OLD(name, type, parameters, arguments)                                                               \
    type old_##name parameters;                                                                              \
    __asm__(".symver " FIRST(name));                                                                         \
    NEW(name, type, parameters, old_##name arguments)

OLD(dladdr, int, (const void *address, void *out), (address, out))
OLD(dlclose, int, (void *library), (library))
OLD(dlerror, char *, (void), ())
OLD(dlopen, void *, (const char *path, int flags), (path, flags))
OLD(dlsym, void *, (void *library, const char *name), (library, name))
OLD(exp, double, (double x), (x))
OLD(exp2, double, (double x), (x))
OLD(fmod, double, (double x, double y), (x, y))
OLD(hypot, double, (double x, double y), (x, y))
OLD(log, double, (double x), (x))
OLD(log2, double, (double x), (x))
OLD(pow, double, (double x, double y), (x, y))
OLD(pthread_attr_setstacksize, int, (void *attributes, size_t size), (attributes, size))
OLD(pthread_create, int, (void *id, const void *attributes, void *work, void *context),
    (id, attributes, work, context))
OLD(pthread_join, int, (unsigned long id, void **result), (id, result))
OLD(pthread_once, int, (void *done, void *work), (done, work))
OLD(pthread_sigmask, int, (int how, const void *set, void *before), (how, set, before))
OLD(strtol, long, (const char *text, char **end, int base), (text, end, base))
OLD(strtoul, unsigned long, (const char *text, char **end, int base), (text, end, base))

NEW(__isoc23_strtol, long, (const char *text, char **end, int base), old_strtol(text, end, base))
NEW(__isoc23_strtoll, long, (const char *text, char **end, int base), old_strtol(text, end, base))
NEW(__isoc23_strtoul, unsigned long, (const char *text, char **end, int base), old_strtoul(text, end, base))
NEW(__isoc23_strtoull, unsigned long, (const char *text, char **end, int base), old_strtoul(text, end, base))
/* On these processors the kernel's `struct stat` is the C library's. */
NEW(fstat64, int, (int file, void *out), syscall(SYS_fstat, file, out))
NEW(fstatat64, int, (int at, const char *path, void *out, int flags),
    syscall(SYS_newfstatat, at, path, out, flags))
NEW(lstat64, int, (const char *path, void *out), __wrap_fstatat64(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW))
NEW(stat64, int, (const char *path, void *out), __wrap_fstatat64(AT_FDCWD, path, out, 0))
NEW(mknod, int, (const char *path, unsigned mode, size_t device),
    syscall(SYS_mknodat, AT_FDCWD, path, mode, device))

#ifdef SC_EXECUTABLE
typedef void constructor(int, char **, char **);
extern constructor *__init_array_start[], *__init_array_end[];

/* Before 2.34 the program, not the C library, had to run these. */
static void construct(int count, char **words, char **environment) {
    for (constructor **each = __init_array_start; each < __init_array_end; each++)
        (*each)(count, words, environment);
}

OLD(__libc_start_main, int,
    (void *run, int count, char **words, constructor *init, void *a, void *b, void *stack),
    (run, count, words, init ? init : construct, a, b, stack))
#endif
