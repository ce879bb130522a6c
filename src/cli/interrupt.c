#include <signal.h>

#include "cli/cli.h"
#include "launch/launch.h"

static volatile sig_atomic_t caught, counts[SC_SIGNAL_COUNT];

static void catch(int signal_number) {
    counts[signal_number]++;
    if (signal_number == SIGINT || signal_number == SIGTERM || signal_number == SIGHUP)
        caught = signal_number;
}

static void catch_all(const int *signals, size_t count, unsigned flags) {
    for (size_t i = 0; i < count; i++) {
        struct sigaction before;
        if (signals[i] == SIGHUP && sigaction(SIGHUP, NULL, &before) == 0 && before.sa_handler == SIG_IGN)
            continue; /* nohup */
        sigaction(signals[i], &(struct sigaction){.sa_handler = catch, .sa_flags = (int)(SA_RESTART | flags)},
                  NULL);
    }
}

const volatile int *sc_cli_catch_signals(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    catch_all(signals, SC_COUNT(signals),
              SA_RESETHAND); /* a second one ends us, and the keeper the command */
    return &caught;
}

const volatile int *sc_cli_count_signals(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    catch_all(signals, SC_COUNT(signals), 0);
    (void)signal(SIGPIPE, SIG_IGN); /* our end would be the job's */
    return counts;
}

int sc_cli_caught_signal(void) { return caught; }
