#include <signal.h>

#include "cli/cli.h"

static volatile sig_atomic_t caught;

static void catch(int signal_number) { caught = signal_number; }

const volatile int *sc_cli_catch_signals(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < SC_COUNT(signals); i++) {
        struct sigaction before;
        if (signals[i] == SIGHUP && sigaction(SIGHUP, NULL, &before) == 0 && before.sa_handler == SIG_IGN)
            continue; /* nohup */
        /* A second one ends us at once; the keeper then kills the command. */
        sigaction(signals[i],
                  &(struct sigaction){.sa_handler = catch, .sa_flags = (int)(SA_RESTART | SA_RESETHAND)},
                  NULL);
    }
    return &caught;
}

int sc_cli_caught_signal(void) { return caught; }
