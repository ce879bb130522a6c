#include "launch/process.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include "base/file.h"
#include "base/threads.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

enum { NOT_STARTED = 127, KILL_ROUNDS = 100 };

typedef struct {
    double patience, grace;
} stop_request;

typedef struct {
    int wait_status, start_error;
} ending;

static const stop_request ORPHANS = {2, 3};

/* In the keeper the socket is standard input, which keeps it within what select() can watch. */
typedef struct {
    const sc_process_spec *spec;
    pid_t command; /* 0 once it has ended */
    bool childless, abandoned;
    ending end;
} keeper;

static void wake(int signal_number) { (void)signal_number; }

static void reap(keeper *self) {
    int status = 0;
    pid_t child = 0;
    while ((child = waitpid(-1, &status, WNOHANG)) > 0) {
        if (child != self->command) continue;
        self->command = 0;
        self->end.wait_status = status;
    }
    self->childless = child < 0;
}

/* Sleeps until a child ends, the time is over, or the socket speaks. True if it brought a request. */
static bool doze(keeper *self, double seconds, stop_request *request) {
    sigset_t all_but_children;
    sigfillset(&all_but_children);
    sigdelset(&all_but_children, SIGCHLD);
    fd_set readable;
    FD_ZERO(&readable);
    if (!self->abandoned) FD_SET(STDIN_FILENO, &readable);
    struct timespec limit = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    bool spoke = pselect(1, &readable, NULL, NULL, &limit, &all_but_children) > 0;
    if (spoke && read(STDIN_FILENO, request, sizeof *request) != sizeof *request) self->abandoned = true;
    reap(self);
    return spoke;
}

static void await_children(keeper *self, double seconds) {
    stop_request ignored;
    double deadline = sc_seconds() + seconds;
    while (!self->childless && !self->abandoned && sc_seconds() < deadline)
        doze(self, fmax(deadline - sc_seconds(), 0), &ignored);
}

static void signal_all(const keeper *self, int signal_number) {
    sc_signal_descendants(signal_number);
    if (self->command && signal_number == SIGKILL)
        kill(self->spec->attached ? self->command : -self->command, SIGKILL);
}

static void end_all(keeper *self, stop_request request) {
    if (!self->childless && !self->abandoned) {
        signal_all(self, SIGTERM);
        await_children(self, request.grace);
    }
    for (int round = 0; !self->childless && round < KILL_ROUNDS; round++) {
        signal_all(self, SIGKILL);
        doze(self, 0.1, &request);
    }
}

static _Noreturn void become_command(const sc_process_spec *spec, pid_t callers_group, int failure_pipe) {
    setpgid(0, spec->attached ? callers_group : 0);
    dup2(spec->input, STDIN_FILENO);
    dup2(spec->output, STDOUT_FILENO);
    dup2(spec->errors, STDERR_FILENO);
    static const int inherited[] = {SIGPIPE, SIGXFSZ, SIGINT, SIGTERM};
    for (size_t i = 0; i < SC_COUNT(inherited); i++) (void)signal(inherited[i], SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    environ = spec->environment;
    execvp(spec->words[0], spec->words);
    int code = errno;
    _exit(write(failure_pipe, &code, sizeof code) < 0 ? 1 : NOT_STARTED);
}

static void start_command(keeper *self, pid_t callers_group) {
    int failure[2];
    if (pipe(failure) != 0 || fcntl(failure[0], F_SETFD, FD_CLOEXEC) != 0 ||
        fcntl(failure[1], F_SETFD, FD_CLOEXEC) != 0) {
        self->end.start_error = errno;
        return;
    }
    pid_t child = fork();
    if (child == 0) become_command(self->spec, callers_group, failure[1]);
    if (child < 0)
        self->end.start_error = errno;
    else
        self->command = child;
    close(failure[1]);
    if (read(failure[0], &self->end.start_error, sizeof(int)) < 0) self->end.start_error = errno;
}

/* Runs with every signal blocked, and outside our process group, so that only the socket ends it. */
static _Noreturn void keep(const sc_process_spec *spec, int socket) {
    keeper self = {.spec = spec};
    pid_t callers_group = getpgrp();
    setpgid(0, 0);
#ifdef __linux__
    prctl(PR_SET_CHILD_SUBREAPER, 1);
#endif
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = wake}, NULL);
    start_command(&self, callers_group);
    dup2(socket, STDIN_FILENO);
    reap(&self);
    stop_request request = ORPHANS;
    bool told = false;
    while (self.command && !told) told = doze(&self, 3600, &request);
    await_children(&self, request.patience);
    if (told || !spec->leave_orphans) end_all(&self, request);
    if (self.abandoned && spec->litter) sc_tree_remove(spec->litter);
    _exit(write(STDIN_FILENO, &self.end, sizeof self.end) < 0);
}

sc_status sc_process_start(const sc_process_spec *spec, sc_process *out, sc_error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) return sc_fail_errno(err, "start the command", NULL);
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    *out = (sc_process){.keeper = fork(), .socket = ends[0]};
    if (out->keeper == 0) {
        close(ends[0]);
        keep(spec, ends[1]);
    }
    sc_status status = out->keeper < 0 ? sc_fail_errno(err, "start the command", NULL) : SC_OK;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    close(ends[1]);
    if (status != SC_OK) close(ends[0]);
    return status;
}

bool sc_process_wait(sc_process *process, double seconds) {
    if (process->socket < 0) return true;
    if (poll(&(struct pollfd){.fd = process->socket, .events = POLLIN}, 1, (int)(seconds * 1000)) <= 0)
        return false;
    ending end = {0};
    bool reported = read(process->socket, &end, sizeof end) == sizeof end;
    int keepers_status = SIGKILL;
    while (waitpid(process->keeper, &keepers_status, 0) < 0 && errno == EINTR) continue;
    close(process->socket);
    *process = (sc_process){.socket = -1,
                            .wait_status = reported ? end.wait_status : keepers_status,
                            .start_error = end.start_error};
    return true;
}

void sc_process_stop(sc_process *process, double patience, double grace) {
    if (process->socket >= 0)
        send(process->socket, &(stop_request){patience, grace}, sizeof(stop_request), MSG_NOSIGNAL);
    while (!sc_process_wait(process, 1)) continue;
}
