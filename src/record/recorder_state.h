/* What recorder.c, which records, shares with the other files here. */
#ifndef SC_RECORD_RECORDER_STATE_H
#define SC_RECORD_RECORDER_STATE_H

#include "align/weights/draws.h"
#include "align/weights/pins.h"
#include "align/weights/place.h"
#include "align/weights/steer.h"
#include "record/route.h"
#include "record/sketcher.h"
#include "trace/keeper.h"
#include "trace/plan.h"
#include "trace/tokens.h"

typedef struct {
    bool placed;
    sc_steering steering;
    sc_map pinned;
    sc_map keys;              /* the places that its sketches follow; empty if it is kept in full */
    const sc_whole *keyed_to; /* NULL if those are places in its own whole */
    sc_bytes held;            /* its starting values, until it is known what must be kept of them */
} sc_steered_parameter;

struct sc_recorder {
    sc_arena arena, scratch; /* the scratch lasts for one call */
    sc_plan plan;
    int rank, world;
    bool failed;
    sc_writer *writer;
    sc_keeper keeper;
    sc_trace own;     /* only what the index reader asks for */
    sc_record record; /* its modules and parameters */
    SC_VEC(sc_steered_parameter) parameters;
    sc_trace *reference;
    sc_placer placer; /* for a test */
    const sc_treatment *treatments;
    sc_pins *pins;
    sc_routes routes;
    sc_draws *draws;      /* the reference's, of this step, once they are needed */
    sc_prefixes prefixes; /* of the reference, once they are followed */
    int *dealt;           /* how often each has been */
    double loss_factor;
    double clip_margin, last_factor; /* the threshold over the latest norm; what that asks of the last loss */
    int batches;                     /* in this step */
    uint64_t nudges;
    bool narrow;                         /* some pass computed in 16 bits or fewer */
    bool takes_bypassed_step, *bypassed; /* by module, of those known when the blocks were chosen */
    size_t known_modules;
    bool sketching, chose_trace;
    bool trains; /* a backward has begun */
    sc_sketcher sketcher;
    sc_table focus, heads;  /* by module name; the latter to whether its heads are still to be written */
    sc_table backward_seen; /* by pass */
};

/* The arguments of any one call. */
typedef struct {
    sc_recorder *recorder;
    const char *text;
    const sc_tensor *tensor, *features;
    sc_tensor *values;
    const sc_location *location;
    int parameter;
    int64_t first;
    sc_dtype compute;
    bool frozen, changed;
} sc_recorder_call;

/* Runs `work` on the call under a guard, and leaves the mark of a failure. */
sc_status sc_recorder_run(sc_status (*work)(void *call, sc_error *err), sc_recorder_call *call,
                          sc_error *err);
/* `role` is added to the fields unless it is NULL. */
sc_status sc_recorder_write(sc_recorder *recorder, const char *fields, const char *role,
                            const sc_tensor *tensor, sc_error *err);

sc_status sc_recorder_run_changing(sc_status (*work)(void *, sc_error *), sc_recorder_call *call,
                                   bool *changed, sc_error *err);
/* The work of sc_recorder_tensor() and of sc_recorder_stand_in(), on a call. */
sc_status sc_recorder_keep(void *context, sc_error *err);
sc_status sc_recorder_fill(void *context, sc_error *err);
/* The call's parameter, placed. */
sc_status sc_recorder_steered(sc_recorder_call *call, const sc_steered_parameter **out, sc_error *err);
/* The name under which other tools show a tensor. */
const char *sc_recorder_label(sc_recorder *recorder, const sc_json *fields);

/* At the end of each step: after the last ordinary one, decides whether the bypassed step follows. */
sc_status sc_plan_bypassed_step(sc_recorder *recorder, sc_error *err);

/* A test or a twin keeps sketches if its reference did. A reference chooses once its parameters are known. */
sc_status sc_sketching_follow(sc_recorder *recorder, sc_error *err);
sc_status sc_sketching_choose(sc_recorder *recorder, sc_error *err);
bool sc_sketching_is_due(const sc_recorder *recorder); /* it would choose sketches now */
bool sc_weights_exceed_budget(const sc_recorder *recorder);
/* Fails with SC_OVER_BUDGET once the steps so far show that whole tensors would not fit. */
sc_status sc_keep_to_budget(const sc_recorder *recorder, sc_error *err);
bool sc_sketching_in_focus(const sc_recorder *recorder, int64_t module); /* of a closer look */
bool sc_could_be_sketched(const sc_tensor *start, const sc_shape *whole);
/* True if it keeps the starting values in memory for now, and has said so on the open `parameter` line. */
bool sc_sketching_hold(sc_recorder *recorder, sc_text *line, const sc_tensor *start,
                       sc_steered_parameter *steered);
void sc_sketching_release(sc_steered_parameter *steered);
/* Writes the starting values that a reference still holds, as it does if it never trains them. */
sc_status sc_sketching_close(sc_recorder *recorder, sc_error *err);
/* Ends the open `placed` line, and writes what must be kept of the starting values. */
sc_status sc_sketching_place(sc_recorder *recorder, const sc_piece *piece, sc_text *line, sc_error *err);
/* Sets the call's `changed` unless the tensor is still to be written in full. */
sc_status sc_sketching_write(sc_recorder_call *call, sc_error *err);

#endif
