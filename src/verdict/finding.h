/* One thing that a check saw, and what it counts for. */
#ifndef SC_VERDICT_FINDING_H
#define SC_VERDICT_FINDING_H

#include "base/file.h"
#include "verdict/kinds.h"

typedef enum {
    SC_PHASE_INIT,
    SC_PHASE_INPUT,
    SC_PHASE_FORWARD,
    SC_PHASE_LOSS,
    SC_PHASE_BACKWARD,
    SC_PHASE_GRAD,
    SC_PHASE_NORM,
    SC_PHASE_UPDATE
} sc_phase;
#define SC_IN(phase) (1U << SC_PHASE_##phase)

/* What a finding counts for. Only sc_decide() turns these into an answer. */
typedef enum {
    SC_PROVES_BUG,      /* a bug, whatever else differs */
    SC_MISMATCH,        /* the runs differ beyond a limit: a bug, unless something explains it */
    SC_COPIES_DIFFER,   /* a bug even if the jobs differ, but a mismatch says better where */
    SC_LIKELY_CAUSE,    /* proves nothing, but names the cause if there is a bug */
    SC_JOBS_DIFFER,     /* a set-up difference */
    SC_JOBS_MAY_DIFFER, /* a set-up difference, if there is a mismatch within its scope */
    SC_UNMATCHED,       /* rules out `rounding`, `setup`, and a `bug` within its scope */
    SC_NOT_COMPARED,    /* rules out `rounding` */
    SC_DOUBT,           /* rules out a `bug` within its scope, unless one is proved */
    SC_VOIDS,           /* the comparison itself was unsound, so nothing else counts */
    SC_UNCONFIRMED,     /* another round throws doubt on the answer, even a proved one */
    SC_NOTE             /* worth telling the user, and counts for nothing */
} sc_effect;

/* Of a mismatch or of copies that differ: where the fault may have come in. Of a finding that could explain
 * one: where it acts. A member that is zero or empty stands for all. */
typedef struct {
    unsigned phases; /* SC_IN(FORWARD) | SC_IN(LOSS) */
    int64_t first_step, last_step;
    sc_strings tensors;
} sc_scope;

typedef SC_VEC(int) sc_ranks;

/* Some lines of the test's code. */
typedef struct {
    const char *source; /* "file.py:123" */
    const char *role;   /* what happens there, such as "the clip" */
    const char *text;   /* from line `first` on; empty if the file has changed or is not here */
    int first;
    int from, line; /* the suspect ones; `source` names the last */
} sc_code;

/* In a language model: both count from 0, in the reference and without padding. */
typedef struct {
    bool known;
    int sequence, position;
} sc_finding_token;

typedef struct {
    sc_effect effect;
    sc_scope scope;
    sc_answer answer; /* its class in the report, from sc_decide() */
    sc_kind kind;
    const char *tensor; /* in the reference's names; NULL where there is none */
    int64_t step;
    sc_phase phase;
    sc_ranks ranks;
    sc_finding_token token;
    double error, limit, factor; /* NaN where they do not apply */
    const char *what;            /* what was seen, as a clause */
    const char *next;            /* what to do about it */
    bool of_state;               /* it is about the ledger, and `coverage.uncompared` lists its tensor */
    int consequences;            /* later failures that follow from it */
    SC_VEC(sc_code) code;        /* first the line that the user can act on */
    const char *collectives;     /* those that ran at its place, or NULL */
} sc_finding;

typedef struct {
    sc_arena *arena; /* for the list and its texts */
    sc_finding *items;
    size_t count, capacity;
} sc_findings;

/* Appends a finding with no numbers yet, and its kind's usual next step. The pointer holds until the next. */
SC_PRINTF(7, 8)
sc_finding *sc_find(sc_findings *list, sc_effect effect, sc_kind kind, const char *tensor, int64_t step,
                    sc_phase phase, const char *what, ...);
#define SC_NOTE_THAT(list, ...)                                                                              \
    sc_find(list, SC_NOTE, SC_KIND_UNEXPLAINED, NULL, 0, SC_PHASE_INIT, __VA_ARGS__)
/* The one with this effect at the earliest step and phase, or NULL. */
sc_finding *sc_earliest(const sc_findings *list, sc_effect effect);
void sc_add_rank(const sc_findings *list, sc_finding *finding, int rank);

const char *sc_phase_name(sc_phase phase);

#endif
