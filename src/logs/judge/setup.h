/* What the logged settings say about why two runs differ. */
#ifndef SC_LOGS_JUDGE_SETUP_H
#define SC_LOGS_JUDGE_SETUP_H

#include "logs/judge/signs.h"

typedef struct {
    sc_finding finding;
    int64_t moment; /* it can explain any sign from then on */
    bool redraw;    /* it only gives other random weights, data or masks */
    bool if_parted; /* it may have no effect, so it counts only where there is a sign to explain */
} sc_log_cause;

typedef struct {
    SC_VEC(sc_log_cause) causes; /* the earliest first */
    const char *layout;          /* the differences that must not matter; NULL if there are none */
    const char *doubt;           /* why the settings cannot clear the set-up of any gap; or NULL */
    const char *start_doubt;     /* likewise, of a gap in the first loss */
    size_t unknown_differences;
    double padding_gap; /* what vocabulary padding alone adds to the test's first loss; NaN if equal */
} sc_log_setup;

sc_log_setup sc_compare_log_settings(sc_arena *arena, const sc_log_series *series,
                                     const sc_log_limits *limits);

#endif
