/* The plan file tells a recorded program what to do. SHARDCHECK_PLAN holds its path. It is one JSON object:
 * "version", then the fields below under the same names. Paths are absolute. */
#ifndef SC_TRACE_PLAN_H
#define SC_TRACE_PLAN_H

#include "base/arena.h"

enum { SC_PLAN_VERSION = 1 };
#define SC_SKETCH_AND_WEIGHTS "sketch+weights"
#define SC_NO_BYPASS_GIVEN "`--no-bypass` was given"
#define SC_PLAN_VARIABLE "SHARDCHECK_PLAN"

typedef struct {
    const char *folder;     /* of the trace */
    const char *run;        /* an id that all ranks of one launch share */
    int64_t steps;          /* optimizer steps to record */
    int64_t from_step;      /* the first of them; 0 is 1, and with SC_EPOCH_END the program finds it */
    bool open_ended;        /* `check` may take more steps; the program is not told */
    int64_t watch_replicas; /* record nothing, but hash the weights every so many steps; or 0 */
    int64_t audit;          /* take the probes of `audit`, with so many directions; or 0 */
    bool deals;             /* its last step gets rows of the step before */
    bool stop;              /* end the program once they are recorded */
    bool has_peers;         /* other writers may record the rest of its ranks */
    bool steer;             /* lock step and an idle clip; else only watch */
    bool stir;              /* move constant parameters apart (`--thorough`) */
    int64_t twin;           /* 0, or which twin this is */
    bool of_test;           /* the twin is the test's, not the reference's */
    const char *reference;  /* the reference's trace, for a test or a twin */
    const char *pins;       /* a file of pins, for a pinned rerun */
    const char *map;        /* for a test: the text of the user's map */
    bool replay_draws;      /* random draws follow the reference's */
    bool dropout_off;       /* and other noise is made constant */
    bool norms_frozen;      /* batch norms use their running statistics, and balance losses fixed ones */
    bool host_seeded;       /* every pass of a step starts NumPy's and Python's generators alike */
    int64_t parts;          /* a reference keeps only the first of so many parts of each batch; or 0 */
    bool shaken;            /* a twin negates the first activation in the later half of its batch */
    bool follow;            /* a program that generates takes the reference's tokens */
    int64_t rotary;         /* 1 pairs neighbours where the model pairs halves, 2 the reverse; or 0 */
    bool in_fp32;           /* lift 16-bit and fp8 arithmetic */
    bool less_capture;      /* leave the calls inside a model alone */
    int64_t uncaptured;     /* unless 0: record nothing, and stop after the steps or so many seconds */
    const char *no_bypass;  /* why the bypassed step is left out; NULL takes it where it helps */
    const char *scratch;    /* where a steered program's own writes go instead */
    const char *trace;      /* for a reference: as `--trace`; NULL is "full". Others follow it. */
    const char *focus;      /* with sketches: the modules whose weights are kept in full, a line each */
    int64_t focus_step;     /* and the step at which their activations are */
    bool resumes;           /* the test is expected to stop and resume: see segments.h */
    int64_t seams;          /* so often it is let go on to do that */
    int64_t resumed_after;  /* in the plan that a later segment makes for itself: the steps before it */
} sc_plan;

sc_status sc_plan_read(sc_arena *arena, const char *path, sc_plan *out, sc_error *err);
const char *sc_plan_text(sc_arena *arena, const sc_plan *plan);
sc_status sc_plan_write(sc_arena *arena, const char *path, const sc_plan *plan, sc_error *err);

#endif
