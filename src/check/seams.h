/* A test that stops and resumes: finding where, and judging it segment by segment. */
#ifndef SC_CHECK_SEAMS_H
#define SC_CHECK_SEAMS_H

#include "check/compare.h"
#include "launch/launch.h"

enum { SC_GUESS_SEAMS = -1 };

typedef struct {
    int count;     /* that a launch has shown, or that the command's text suggests */
    bool awaited;  /* a verdict without one is `inconclusive` */
    int64_t steps; /* that reach past the last of them; 0 if that is not known */
    int last;      /* the steps before it */
} sc_seams;

/* `given` is the user's count, or SC_GUESS_SEAMS. `ref` is "" for a stored reference. */
sc_seams sc_seams_expected(sc_arena *arena, const char *ref, const char *test, int64_t given);
/* Launches a test that is expected to resume, to see where. If that fails, `seams` stays awaited. */
sc_status sc_seams_scout(sc_launcher *launcher, const char *name, const char *command, int64_t from_step,
                         int64_t steps, sc_seams *seams, sc_error *err);

/* As sc_judge_traces(), for a test with any number of segments. */
sc_status sc_judge_segments(const sc_runs *runs, sc_verdict **out, sc_follow_up *follow_up, sc_error *err);

#endif
