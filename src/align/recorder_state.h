/* What recorder.c, which records, shares with recorder_steering.c. */
#ifndef SC_ALIGN_RECORDER_STATE_H
#define SC_ALIGN_RECORDER_STATE_H

#include "align/pins.h"
#include "align/place.h"
#include "align/recorder.h"
#include "align/steer.h"
#include "trace/plan.h"
#include "trace/writer.h"

typedef struct {
    bool placed;
    sc_steering steering;
    sc_map pinned;
} sc_steered_parameter;

struct sc_recorder {
    sc_arena arena, scratch; /* the scratch lasts for one call */
    sc_plan plan;
    int rank, world;
    bool failed;
    sc_writer *writer;
    sc_trace own;     /* only what the index reader asks for */
    sc_record record; /* its modules and parameters */
    SC_VEC(sc_steered_parameter) parameters;
    sc_trace *reference;
    sc_placer placer; /* for a test */
    const sc_treatment *treatments;
    sc_pins *pins;
    double loss_factor;
    int batches; /* in this step */
    uint64_t nudges;
};

/* The arguments of any one call. */
typedef struct {
    sc_recorder *recorder;
    const char *text;
    const sc_tensor *tensor, *features;
    sc_tensor *values;
    int parameter;
    int64_t first;
    sc_dtype compute;
    bool changed;
} sc_recorder_call;

/* Runs `work` on the call under a guard, and leaves the mark of a failure. */
sc_status sc_recorder_run(sc_status (*work)(void *call, sc_error *err), sc_recorder_call *call,
                          sc_error *err);
/* `role` is added to the fields unless it is NULL. */
sc_status sc_recorder_write(sc_recorder *recorder, const char *fields, const char *role,
                            const sc_tensor *tensor, sc_error *err);

#endif
