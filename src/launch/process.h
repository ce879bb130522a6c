/* Running a command so that nothing it starts outlives us, even if we are killed.
 *
 * A keeper process stands between us and the command. It adopts the command's orphans, which matters because
 * torchrun puts each rank in a session of its own, and it kills them all once our end of a socket closes. */
#ifndef SC_LAUNCH_PROCESS_H
#define SC_LAUNCH_PROCESS_H

#include <sys/types.h>

#include "base/file.h"

typedef struct {
    char *const *words;
    char **environment;
    int input, output, errors; /* what become its three standard files */
    bool attached;             /* stay in our process group, so as to keep the terminal */
    bool watched;              /* a real job: it gets our signals, and what it leaves running may go on */
    sc_strings litter;         /* folders to remove if we are killed */
    bool (*prepare)(const void *context); /* NULL, or called in the new process just before the command */
    const void *context;
} sc_process_spec;

typedef struct {
    pid_t keeper;
    int socket;
    int wait_status; /* as from waitpid(), once it has ended */
    int start_error; /* errno if the program could not be started, or SC_NOT_PREPARED */
} sc_process;

enum { SC_NOT_PREPARED = -1 };

sc_status sc_process_start(const sc_process_spec *spec, sc_process *out, sc_error *err);
/* True once the command has ended. Must be called until it is. */
bool sc_process_wait(sc_process *process, double seconds);
/* Sends all its processes SIGTERM after `patience` seconds, and SIGKILL after `grace` more. Waits for the
 * end. */
void sc_process_stop(sc_process *process, double patience, double grace);
/* Kills all its processes at once, so that none runs a next command or a trap. Waits for the end. */
void sc_process_cut(sc_process *process);
/* Gives a watched command a signal that we got, unless the sender gave it one too. */
void sc_process_pass(const sc_process *process, int signal_number);

#endif
