/* One test is checked in rounds. Each begins with a request, which follows from the rounds before it.
 * A new kind of rerun is one purpose here and one function in requests.c. */
#ifndef SC_CHECK_ROUNDS_H
#define SC_CHECK_ROUNDS_H

#include "check/check.h"
#include "check/pinning.h"

/* In the order in which they may come. */
typedef enum {
    SC_ROUND_NONE,
    SC_ROUND_FIRST,
    SC_ROUND_LONGER,        /* all runs again, past the warm-up of a CUDA graph */
    SC_ROUND_WEIGHTS,       /* the reference again, with its starting weights */
    SC_ROUND_WITH_WEIGHTS,  /* the test again: values may place what signs could not */
    SC_ROUND_UNSTIRRED,     /* all runs again, with constant weights left as they are */
    SC_ROUND_FOLLOWING,     /* the test again, and twins if need be, generating the reference's tokens */
    SC_ROUND_CLOSER,        /* all runs again, with enough in full to place what sketches showed */
    SC_ROUND_PINNED,        /* the test as the reference's job */
    SC_ROUND_PINNED_CLOSER, /* all runs again, pinned and with enough in full */
    SC_ROUND_SHAKEN,        /* one step of the reference: does it read the rows of its batch together? */
    SC_ROUND_ONE_PART,      /* then all runs again, on one part of each batch */
    SC_ROUND_SHARE          /* one step with some causes pinned, for their share of the loss gap */
} sc_purpose;

typedef struct {
    sc_purpose purpose;
    const char *why; /* for the progress report, or NULL */
    sc_baseline baseline;
    const char *ref_suffix; /* unless NULL, the baseline is first recorded again by its plan */
    const char *ref_pins;
    const char *name, *role; /* of the test, as for sc_launch() */
    const sc_trace *test;    /* to judge again; NULL launches it */
    bool twin;               /* launches a twin of `test` */
    const char *focus;       /* the test's, if not the plan's */
    sc_pinning pins;
    const sc_trace *to_pin;   /* or NULL: the test whose `pins` can be made only from the new baseline */
    unsigned wanted, fusions; /* as given to sc_pin_test() */
    bool trusts_replay;       /* if that leaves a difference, there is a surer way to pin it */
    bool replaces_replay;     /* this is that way */
} sc_request;

typedef struct {
    sc_request request;
    sc_baseline baseline;
    const sc_trace *test;
    sc_verdict *verdict; /* NULL if it was not judged, or a twin's round has replaced it */
    sc_follow_up asks;
    double free_bytes; /* on the disk, after it */
    bool mixes_rows;   /* what a shaken round showed */
} sc_round;

#define SC_LIFTED "-fp32" /* after the names of a second series of rounds, in fp32 */

typedef struct {
    sc_arena *arena;
    const char *command;
    bool may_pin;
    sc_request first;
    sc_round *items;
    size_t count, capacity;
    const char *failure; /* of a launch after the first verdict, which stands */
    bool cannot_lift;    /* the reference is known to break in fp32 */
    bool too_wide; /* once concluded: only the limits kept the last verdict that counts from `rounding` */
    const sc_baseline *stored_lifted; /* a stored reference's counterpart in fp32, or NULL */
    /* NULL, or gets the runner's context and the answer so far, before launches that only refine it. An
     * interruption then ends the rounds with that answer. */
    void (*tell)(void *context, sc_verdict *so_far);
    bool told;
} sc_rounds;

/* Carries out a round's request, and fills in the rest. */
typedef sc_status (*sc_round_runner)(void *context, const char *command, sc_round *round, sc_error *err);
/* Runs rounds until none is requested. A second series follows in fp32 if the limits were too wide, or in the
 * programs' own types if the test broke in fp32. The caller frees the verdict. */
sc_status sc_run_rounds(sc_rounds *rounds, sc_round_runner run, void *context, sc_verdict **out,
                        sc_error *err);

/* What the rounds so far come to. */
typedef struct {
    const sc_round *unpinned;     /* the one whose verdict counts */
    bool came_and_went;           /* it found a bug, and a closer look found none */
    const sc_round *first_pinned; /* or NULL */
    const sc_round *best_pinned;  /* of the fused layouts that were tried */
    bool pinned_came_and_went;
    const sc_round *mixed; /* or NULL: its `bug` follows from how the test cuts the batch */
    double runner_up;      /* the error of the next best, or NaN */
    unsigned causes;       /* of the loss gap, as SC_PIN_*; none if there is no gap to share out */
} sc_results;

static inline const sc_round *sc_deciding_round(const sc_results *r) {
    return r->best_pinned ? r->best_pinned : r->unpinned;
}

/* These three are pure. */
sc_results sc_results_of(const sc_rounds *rounds);
sc_request sc_next_request(const sc_rounds *rounds);
/* The first of a second series; its purpose is SC_ROUND_NONE if there can be none. */
sc_request sc_request_in_other_type(const sc_rounds *rounds);
/* Whether a pinned rerun's bug may only be that its weights were pinned in the wrong layout. */
bool sc_layout_may_be_wrong(const sc_verdict *rerun);
static inline bool sc_pins_need_the_reference(const sc_follow_up *asks, const sc_pinning *pins) {
    return (asks->noise && !asks->replayable) || asks->norms_frozen || asks->unseeded || pins->source_padding;
}
/* Whether the first sample's gradients notice what a `shaken` twin did to others. */
bool sc_mixes_rows(const sc_baseline *baseline, const sc_trace *shaken);
/* Whether no rank hears from another before its first backward. */
bool sc_parts_stay_apart(const sc_trace *test);
/* Puts the cut of the batch in the place of the `bug` that it explains in `mixed`. */
void sc_name_statistics(sc_verdict *verdict, const sc_verdict *mixed);
/* Takes the verdicts that count out of their rounds, and makes them one. */
sc_verdict *sc_conclude(sc_rounds *rounds);
/* Makes one of a verdict whose limits were too wide, and that of the series in fp32. It takes both. */
sc_verdict *sc_conclude_lifted(sc_verdict *narrow, sc_verdict *lifted);
/* Tells why a series in fp32 gave no verdict. */
void sc_note_failed_lift(sc_verdict *verdict, const sc_error *failure);

#endif
