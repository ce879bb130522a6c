#include "launch/guard/landlock.h"

#ifdef __linux__
#include <fcntl.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <unistd.h>

/* From <linux/landlock.h>, which the machine that builds us may be too old to have. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446, ASK_VERSION = 1, PATH_BENEATH = 1 };
enum {
    WRITE_FILE = 1 << 1,
    REMOVE_AND_MAKE = 0x1df0, /* of everything but sockets, which hold no data */
    MOVE = 1 << 13,           /* from version 2 */
    TRUNCATE = 1 << 14        /* from version 3 */
};
typedef struct __attribute__((packed)) {
    uint64_t rights;
    int32_t folder;
} rule;

static long version(void) { return syscall(CREATE_RULESET, NULL, 0, ASK_VERSION); }

bool sc_landlock_works(void) { return version() > 0; }

static void allow(int rules, const char *path, uint64_t rights) {
    rule entry = {rights, open(path, O_PATH | O_CLOEXEC)};
    if (entry.folder < 0) return;
    syscall(ADD_RULE, rules, PATH_BENEATH, &entry, 0);
    close(entry.folder);
}

bool sc_landlock_confine(const char *const *writable, size_t count) {
    uint64_t rights =
        WRITE_FILE | REMOVE_AND_MAKE | (version() >= 2 ? MOVE : 0) | (version() >= 3 ? TRUNCATE : 0);
    int rules = (int)syscall(CREATE_RULESET, &rights, sizeof rights, 0);
    if (rules < 0) return false;
    for (size_t i = 0; i < count; i++) allow(rules, writable[i], rights);
    /* `echo > /dev/stderr` opens whatever file the output goes to. */
    allow(rules, "/proc/self/fd/1", rights & (WRITE_FILE | TRUNCATE));
    allow(rules, "/proc/self/fd/2", rights & (WRITE_FILE | TRUNCATE));
    bool confined = prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && syscall(RESTRICT_SELF, rules, 0) == 0;
    close(rules);
    return confined;
}
#else
bool sc_landlock_works(void) { return false; }
bool sc_landlock_confine(const char *const *writable, size_t count) {
    return (void)writable, (void)count, false;
}
#endif
