/* Verdicts from tensors. Call these under sc_guard(); the caller frees the verdict. */
#ifndef SC_CHECK_COMPARE_H
#define SC_CHECK_COMPARE_H

#include "judge/facts.h"
#include "verdict/verdict.h"

/* What another round of launches could still settle. */
typedef struct {
    bool unstirred;       /* stirring went wrong: run everything again without it */
    bool same_prompts;    /* the runs were compared token by token, so their batches need no pins */
    bool follow;          /* but what they generate parts */
    bool twin_follows;    /* and so does the twin's */
    bool other_choices;   /* and not by chance, which is a set-up difference */
    bool other_rotary;    /* a fault spares only the first tokens, as a wrong rotary layout does */
    bool pinned;          /* a set-up difference may hide a bug */
    bool test_twin;       /* the difference is small enough to be the noise of the test's own kernels */
    bool other_precision; /* which the pinned rerun must take as given */
    bool too_wide;        /* the runs agree, but within limits that a wider type would tighten */
    bool noise;           /* for that rerun: random numbers were drawn */
    bool replayable;      /* and the test can be given all of the reference's */
    bool sampled;         /* the batches are samples for the same prompts, and would follow the draws */
    bool norms_frozen;    /* and batch norms see other rows */
    bool host_seeded;     /* and some of those numbers came from NumPy or Python */
    bool same_counts;     /* another would show in the loss of a wide type, and in more blocks than one */
    bool same_masks;      /* sketches show no sign of other random masks: a closer look can rule them out */
    bool unseeded;        /* and the reference does not repeat itself */
    int64_t parts;        /* see sc_parts_to_try() */
    bool graph_pools;     /* and sc_graph_pools() */
    /* Where the reference kept only outlines of its starting weights: */
    bool start_values; /* those are in question */
    bool other_start;  /* and a pinned rerun needs them */
    /* With sketches: what to record in full, as in sc_plan. The verdict owns the texts; NULL if nothing. */
    const char *ref_focus, *test_focus;
    int focus_step;
    /* For the test's next segment: */
    bool agreed; /* the runs are still in lock step */
    double seam_drift;
} sc_follow_up;

/* Into how many parts the test cuts the reference's batch, if that alone could be behind a `bug`; else 0. */
int64_t sc_parts_to_try(const sc_facts *facts, const sc_verdict *verdict);
/* Whether, by the reference's graph, those parts have met by the time that the runs first differ. */
bool sc_graph_pools(const sc_facts *facts, int64_t parts);

sc_status sc_judge_traces(const sc_runs *runs, sc_verdict **out, sc_follow_up *follow_up, sc_error *err);

#endif
