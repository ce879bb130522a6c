/* How a program records itself and is steered: one recorder for each rank. The PyTorch capture and the engine
 * both use it. `fields` is a JSON object as docs/traces.md describes; the recorder adds the step and the
 * bytes. The calls are exported for the capture code, and are no public API.
 *
 *   open
 *   as modules appear     event(module), parameter, then place; start each parameter, record its `weight`
 *   each step             tensor(weight) from step 2 on; passes; the loss times loss_factor; tensor(grad);
 *                         stand_in; the optimizer's step; end_step
 *   the bypassed step     the same, if last_step says so: event(bypassed) for each module that it bypasses
 *   after the last step   tensor(weight) as the next forward would read it, then close
 */
#ifndef SC_RECORD_RECORDER_H
#define SC_RECORD_RECORDER_H

#include "tensor/tensor.h"

typedef struct sc_recorder sc_recorder;

/* After any failure the recorder writes `rankN.failed` (the message and hint, a line each) and refuses to
 * close. */
SC_API sc_status sc_recorder_open(const char *plan_path, int rank, int world, sc_recorder **out,
                                  sc_error *err);
SC_API sc_status sc_recorder_event(sc_recorder *recorder, const char *fields, sc_error *err);
/* Equal bytes are stored once, so a module's input costs nothing where it is another's output. */
SC_API sc_status sc_recorder_tensor(sc_recorder *recorder, const char *fields, const sc_tensor *tensor,
                                    sc_error *err);

/* Declares a parameter with this rank's part of its starting value. Ids count from 0 without gaps.
 * Declaring an id again replaces it, for a program that loads its weights after a first pass. */
SC_API sc_status sc_recorder_parameter(sc_recorder *recorder, const char *fields, const sc_tensor *value,
                                       sc_error *err);
/* Finds where the parameters declared since the last call lie in the reference's. Steered runs only. A
 * reference stirs none of them unless they will be `trained`. */
SC_API sc_status sc_recorder_place(sc_recorder *recorder, bool trained, sc_error *err);

/* The next two work on the elements of a parameter from `first` on, in row-major order, so that they also
 * serve a master copy or a flat shard of it, in any floating type. */
/* Turns starting values into those that the run must use: pinned, then stirred. Call it once for each copy.
 */
SC_API sc_status sc_recorder_start(sc_recorder *recorder, int parameter, int64_t first, sc_tensor *values,
                                   bool *changed, sc_error *err);
/* The same without stirring, for a pass that runs before training. */
SC_API sc_status sc_recorder_pin(sc_recorder *recorder, int parameter, int64_t first, sc_tensor *values,
                                 bool *changed, sc_error *err);
/* The gradient that the optimizer gets at this step instead of the run's own. */
SC_API sc_status sc_recorder_stand_in(sc_recorder *recorder, int parameter, int64_t first,
                                      sc_tensor *gradient, sc_error *err);

/* What to multiply the loss by at this step: the idle clip, or at the last step the acting one, and a twin's
 * odd factor; 1 if the run only watches. Tensors are recorded as they come, and the judge divides it out.
 * `loss_scaled`: the program scales its loss too. */
SC_API double sc_recorder_loss_factor(sc_recorder *recorder, sc_dtype compute, bool loss_scaled);
/* For a twin: moves each value by one unit in the last place of `compute`, up or down by a private stream. */
SC_API void sc_recorder_nudge(sc_recorder *recorder, sc_tensor *activation, sc_dtype compute);

/* Records an `input` or `label` tensor. In a pinned rerun it is first overwritten with the reference's rows.
 */
SC_API sc_status sc_recorder_batch(sc_recorder *recorder, const char *fields, sc_tensor *values,
                                   bool *changed, sc_error *err);
/* Records a top-k choice, and in a test or a twin replaces it with the reference's where it was a near tie.
 * scores (N,E) and features (N,F), the start of each row of the router's input, are fp32; choices (N,K) is
 * int64. */
SC_API sc_status sc_recorder_route(sc_recorder *recorder, const char *fields, const sc_tensor *scores,
                                   const sc_tensor *features, sc_tensor *choices, sc_dtype compute,
                                   bool *changed, sc_error *err);
/* Records random values, which a pinned rerun first replaces with the reference's. `samples` are int64 keys
 * of the batch's rows: of shape (N) if the values have a row for each, else (1,N). */
SC_API sc_status sc_recorder_draw(sc_recorder *recorder, const char *fields, const sc_tensor *samples,
                                  sc_tensor *values, bool *changed, sc_error *err);
/* `ids` is int64: a sequence's tokens, then the one that the program likes best. If the reference went on
 * from there, sets `known` and puts its next token in the last place. */
SC_API sc_status sc_recorder_follow(sc_recorder *recorder, sc_tensor *ids, bool *known, sc_error *err);
/* A pinned rerun's values for a `module`'s settings, a `parameter`'s optimizer settings at this step, the
 * `clip` (id 0), or a parameter's `padding` ({"axis": 0, "masked": [[first, count], ...]}: logits to set to
 * -inf), as JSON. NULL where nothing is pinned. The text lasts until the recorder is freed. */
SC_API const char *sc_recorder_pinned(sc_recorder *recorder, const char *what, int id);

/* A tensor on an NVIDIA GPU, as rows of its last axis. Strides count elements. */
typedef struct {
    int device;
    void *stream;
    const char *nvrtc; /* see sc_cuda_open() */
    int64_t row_stride, column_stride;
} sc_location;
/* In a run that keeps sketches, these three queue their work on the tensor's stream. Where they leave `done`
 * false, use the calls above on a copy in main memory. */
SC_API sc_status sc_recorder_device_tensor(sc_recorder *recorder, const char *fields, const sc_tensor *tensor,
                                           const sc_location *location, bool *done, sc_error *err);
SC_API sc_status sc_recorder_device_stand_in(sc_recorder *recorder, int parameter, int64_t first,
                                             sc_tensor *gradient, const sc_location *location, bool *done,
                                             sc_error *err);
SC_API sc_status sc_recorder_device_nudge(sc_recorder *recorder, sc_dtype compute, sc_tensor *contiguous,
                                          const sc_location *location, bool *done, sc_error *err);
/* For a run that keeps sketches: a contiguous tensor of each of `count` parameters, in the type and shape
 * that were declared. `what` is `weight`, `grad` or `stand_in`. `norms` may hold each gradient's
 * `backward_norm`. `location` is NULL for main memory; its strides are not read. Sets a `done` for each. */
SC_API sc_status sc_recorder_together(sc_recorder *recorder, const char *what, int count,
                                      const int *parameters, void *const *addresses, const double *norms,
                                      const sc_location *location, bool *done, sc_error *err);
/* For each parameter as it is declared: the kernels for its type compile while the others are. */
SC_API sc_status sc_recorder_device_prepare(sc_recorder *recorder, sc_dtype dtype,
                                            const sc_location *location, sc_error *err);
/* Before an optimizer's step: the sketches so far set out for main memory ahead of its kernels. */
SC_API sc_status sc_recorder_device_send(sc_recorder *recorder, sc_error *err);
/* Whether this module's outputs are only sketched at this step, and its inputs dropped. -1 asks of the run.
 */
SC_API bool sc_recorder_sketches(const sc_recorder *recorder, int module);
/* Whether sc_recorder_start() is sure to leave this parameter as it is. */
SC_API bool sc_recorder_keeps_start(const sc_recorder *recorder, int parameter);

/* Whether this module's output is to give way to its input at this step. It must have been declared with a
 * `keeps_shape` event. */
SC_API bool sc_recorder_bypasses(const sc_recorder *recorder, int module);
/* The width that the next batch must have to be pinned; 0 if its own will do. */
SC_API int64_t sc_recorder_batch_width(const sc_recorder *recorder);
/* False against a reference of format 1 or 2, which took losses in parts and frozen models otherwise. */
SC_API bool sc_recorder_follows_format_3(const sc_recorder *recorder);
/* False if no frozen model feeds the reference's steps, so that there is nothing to compare one with. */
SC_API bool sc_recorder_follows_frozen(const sc_recorder *recorder);
/* Whether the program may resume in a further segment: see trace/segments.h. */
SC_API bool sc_recorder_joins(const sc_recorder *recorder);
/* The plan's steps; one more once they are over, if the bypassed step follows. */
SC_API int sc_recorder_last_step(const sc_recorder *recorder);

SC_API sc_status sc_recorder_end_step(sc_recorder *recorder, sc_error *err);
/* Writes the closing mark. What was recorded since the last end_step counts only as `weight`, or as
 * inference. */
SC_API sc_status sc_recorder_close(sc_recorder *recorder, sc_error *err);
/* Whether every rank of the run has closed or failed, so that this one may exit. */
SC_API bool sc_recorder_all_closed(const sc_recorder *recorder);
SC_API void sc_recorder_free(sc_recorder *recorder);

#endif
