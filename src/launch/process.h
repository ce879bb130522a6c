/* Running a command so that nothing it starts outlives us, even if we are killed.
 *
 * A keeper process stands between us and the command. It adopts the command's orphans, which matters because
 * torchrun puts each rank in a session of its own, and it kills them all once our end of a socket closes. */
#ifndef SC_LAUNCH_PROCESS_H
#define SC_LAUNCH_PROCESS_H

#include <sys/types.h>

#include "base/error.h"

typedef struct {
    char *const *words;
    char **environment;
    int input, output, errors; /* what become its three standard files */
    bool attached;             /* stay in our process group, so as to keep the terminal */
    bool leave_orphans;        /* what the command leaves running when it ends may go on */
    const char *litter;        /* a folder to remove if we are killed, or NULL */
} sc_process_spec;

typedef struct {
    pid_t keeper;
    int socket;
    int wait_status; /* as from waitpid(), once it has ended */
    int start_error; /* errno, if the program could not be started */
} sc_process;

sc_status sc_process_start(const sc_process_spec *spec, sc_process *out, sc_error *err);
/* True once the command has ended. Must be called until it is. */
bool sc_process_wait(sc_process *process, double seconds);
/* Sends all its processes SIGTERM after `patience` seconds, and SIGKILL after `grace` more. Waits for the
 * end. */
void sc_process_stop(sc_process *process, double patience, double grace);

/* Signals every process below the calling one. Allocates no arena, so it is safe in the keeper. */
void sc_signal_descendants(int signal_number);

#endif
