/* Preloaded into a recorded command, so that `PYTHONPATH=. python train.py` still loads our code. It acts in
 * Python processes only, before the interpreter reads its environment. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern void Py_Initialize(void) __attribute__((weak));

__attribute__((constructor)) static void restore_python_path(void) {
    const char *site = getenv("SHARDCHECK_SITE"), *path = getenv("PYTHONPATH");
    char *restored = NULL;
    if (!Py_Initialize || !site || (path && strncmp(path, site, strlen(site)) == 0)) return;
    if (asprintf(&restored, "%s%s%s", site, path && *path ? ":" : "", path ? path : "") < 0) return;
    setenv("PYTHONPATH", restored, 1);
    free(restored);
}
