#include "launch/process.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include "base/threads.h"
#include "launch/descendants.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): macOS declares it nowhere */

enum { NOT_STARTED = 127, KILL_ROUNDS = 100 };

typedef struct {
    enum { STOP, CUT, PASS } what;
    double patience, grace; /* seconds before SIGTERM, and then before SIGKILL */
    int signal_number;
} order;

typedef struct {
    int wait_status, start_error;
} ending;

static const order ORPHANS = {STOP, 2, 3};
static const struct timespec SIGNAL_SPREAD = {.tv_nsec = 100000000}; /* for a sender to reach a whole job */

/* In the keeper the socket is standard input, which keeps it within what select() can watch. */
typedef struct {
    const sc_process_spec *spec;
    pid_t command; /* 0 once it has ended */
    bool childless, abandoned;
    int passed; /* the last signal that we were told to pass on */
    ending end;
} keeper;

static sc_descendant family[SC_MOST_PROCESSES]; /* only a keeper uses it */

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
static bool doze(keeper *self, double seconds, order *request) {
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
    order ignored;
    double deadline = sc_seconds() + seconds;
    while (!self->childless && !self->abandoned && sc_seconds() < deadline)
        doze(self, fmax(deadline - sc_seconds(), 0), &ignored);
}

static void signal_all(const keeper *self, int signal_number) {
    size_t count = sc_descendants(getpid(), family);
    for (size_t i = 0; i < count; i++) kill(family[i].id, signal_number);
    if (self->command && signal_number == SIGKILL)
        kill(self->spec->attached ? self->command : -self->command, SIGKILL);
}

/* These hold ranks or an allocation elsewhere, and must live to give them back. */
static bool needs_notice(const char *name) {
    static const char *const launchers[] = {"srun", "salloc", "mpirun", "mpiexec", "prterun", "docker"};
    for (size_t i = 0; i < SC_COUNT(launchers); i++)
        if (sc_starts_with(name, launchers[i])) return true;
    return false;
}

/* All are frozen first, so that none sees another die. */
static void cut_all(void) {
    size_t count = sc_descendants(getpid(), family);
    for (size_t i = 0; i < count; i++)
        if (!needs_notice(family[i].name)) kill(family[i].id, SIGSTOP);
    for (size_t i = 0; i < count; i++)
        if (!needs_notice(family[i].name)) kill(family[i].id, SIGKILL);
}

static void end_all(keeper *self, order request) {
    if (!self->childless && !self->abandoned) {
        if (request.what == CUT) cut_all();
        signal_all(self, SIGTERM);
        await_children(self, request.grace);
    }
    for (int round = 0; !self->childless && round < KILL_ROUNDS; round++) {
        signal_all(self, SIGKILL);
        doze(self, 0.1, &request);
    }
}

/* A terminal or a scheduler signals a whole group or job, the keeper among them, where it stays pending. */
static bool reached_us_too(int signal_number) {
    sigset_t pending;
    nanosleep(&SIGNAL_SPREAD, NULL);
    if (sigpending(&pending) != 0 || !sigismember(&pending, signal_number)) return false;
    void (*before)(int) = signal(signal_number, SIG_IGN); /* which discards it */
    (void)signal(signal_number, before);
    return true;
}

static void signal_children(int signal_number) {
    size_t count = sc_descendants(getpid(), family);
    for (size_t i = 0; i < count && family[i].parent == getpid(); i++) kill(family[i].id, signal_number);
}

/* A shell that wraps the job dies of a signal that was meant for the job. */
static bool died_of_signal(const keeper *self) {
    int status = self->end.wait_status;
    return !self->command && self->passed != SIGINT && WIFSIGNALED(status) &&
           WTERMSIG(status) == self->passed;
}

static void pass_on(keeper *self, int signal_number) {
    self->passed = signal_number;
    if (reached_us_too(signal_number)) return;
    if (self->command) {
        kill(self->command, signal_number);
        nanosleep(&SIGNAL_SPREAD, NULL);
        reap(self);
        if (!died_of_signal(self)) return;
    }
    signal_children(signal_number);
}

/* Waits for the job's end, or for an order to end it. True for an order. */
static bool attend(keeper *self, order *request) {
    while (self->command || (died_of_signal(self) && !self->childless)) {
        order next = ORPHANS;
        if (!doze(self, 3600, &next)) continue;
        if (next.what != PASS) return *request = next, true;
        pass_on(self, next.signal_number);
    }
    return false;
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
    int code = SC_NOT_PREPARED;
    if (!spec->prepare || spec->prepare(spec->context)) {
        environ = spec->environment;
        execvp(spec->words[0], spec->words);
        code = errno;
    }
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

/* `pkill shardcheck` must miss the keeper, which would take it for a signal to the whole job. */
static void change_name(void) {
#ifdef __linux__
    prctl(PR_SET_NAME, "keeper");
    memset(program_invocation_name, '-', strlen(program_invocation_name));
#endif
}

/* Runs with every signal blocked, so that only the socket ends it. Unless the job is a watched one, it also
 * leaves our process group, and so outlives a SIGKILL to that. */
static _Noreturn void keep(const sc_process_spec *spec, int socket) {
    keeper self = {.spec = spec};
    pid_t callers_group = getpgrp();
    if (!spec->watched) setpgid(0, 0);
#ifdef __linux__
    prctl(PR_SET_CHILD_SUBREAPER, 1);
#endif
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = wake}, NULL);
    start_command(&self, callers_group);
    if (spec->watched) change_name();
    dup2(socket, STDIN_FILENO);
    reap(&self);
    order request = ORPHANS;
    bool told = attend(&self, &request);
    await_children(&self, request.patience);
    if (told || !spec->watched) end_all(&self, request);
    if (self.abandoned)
        SC_EACH (const char *, folder, &spec->litter) sc_tree_remove(*folder);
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

static void tell(const sc_process *process, order request) {
    if (process->socket >= 0) send(process->socket, &request, sizeof request, MSG_NOSIGNAL);
}

void sc_process_stop(sc_process *process, double patience, double grace) {
    tell(process, (order){STOP, patience, grace});
    while (!sc_process_wait(process, 1)) continue;
}

void sc_process_cut(sc_process *process) {
    tell(process, (order){CUT, 0, ORPHANS.grace});
    while (!sc_process_wait(process, 1)) continue;
}

void sc_process_pass(const sc_process *process, int signal_number) {
    tell(process, (order){PASS, .signal_number = signal_number});
}
