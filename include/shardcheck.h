/* shardcheck: is a parallel training run the same job as its reference run?
 *
 * The library never prints and never exits. Calls take inputs, then outputs, then the error. */
#ifndef SHARDCHECK_H
#define SHARDCHECK_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SC_API __attribute__((visibility("default")))

typedef enum sc_status {
    SC_OK = 0,
    SC_ERR_USAGE,   /* a wrong call or option */
    SC_ERR_IO,      /* a file could not be read or written */
    SC_ERR_FORMAT,  /* input is cut, corrupt, past a limit, or from a newer version */
    SC_ERR_COMMAND, /* the user's command failed, hung or recorded nothing */
    SC_ERR_MEMORY,
    SC_ERR_INTERRUPTED
} sc_status;

/* Filled in by a call that fails. Fields that do not apply are empty or zero. */
typedef struct sc_error {
    sc_status status;
    long line, column;
    char file[1024];
    char message[1024];
    char hint[1024];
    char excerpt[4096]; /* the end of a command's output, or the line at fault */
} sc_error;

/* The four answers. Their values are the exit codes of the command. */
typedef enum sc_answer { SC_ROUNDING = 0, SC_BUG = 1, SC_SETUP = 3, SC_INCONCLUSIVE = 4 } sc_answer;

/* Receives text from the library. A NULL `write` drops it. */
typedef struct sc_sink {
    void (*write)(void *context, const char *text, size_t size);
    void *context;
} sc_sink;

SC_API const char *sc_version(void);

#ifdef __cplusplus
}
#endif
#endif
