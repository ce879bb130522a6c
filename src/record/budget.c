/* `--trace auto` keeps whole tensors only while the reference's trace stays within a budget. The weights are
 * counted before the first step. Activations show only as it runs, so then the launch is given up. */
#include <stdlib.h>

#include "record/recorder_state.h"
#include "trace/sketches.h"

bool sc_weights_exceed_budget(const sc_recorder *recorder) {
    double bytes = 0;
    SC_EACH (const sc_parameter, parameter, &recorder->record.parameters)
        if (sc_could_be_sketched(parameter->start.tensor, &parameter->whole))
            bytes += (double)sc_tensor_bytes(parameter->start.tensor);
    return bytes * recorder->world * (double)(2 * recorder->plan.steps + 1) > sc_full_trace_limit();
}

/* Writers that a scheduler started on several nodes cannot agree to begin again. */
static bool can_be_launched_again(const sc_recorder *recorder) {
    const char *here = getenv("LOCAL_WORLD_SIZE");
    int64_t ranks = 1;
    return !recorder->plan.has_peers ||
           ((!here || sc_parse_integer(here, &ranks)) && ranks == recorder->world);
}

sc_status sc_keep_to_budget(const sc_recorder *recorder, sc_error *err) {
    const sc_plan *plan = &recorder->plan;
    int step = sc_writer_step(recorder->writer);
    /* A program that only infers needs its tensors whole. */
    if (recorder->sketching || !recorder->chose_trace || !recorder->trains || step > plan->steps ||
        !sc_equal(plan->trace, "auto"))
        return SC_OK;
    double a_step = (double)sc_writer_bytes(recorder->writer) * recorder->world / step;
    if (a_step * (double)(plan->steps + recorder->narrow) <= sc_full_trace_limit() ||
        !can_be_launched_again(recorder))
        return SC_OK;
    return sc_fail_with(err, SC_ERR_IO, "use `--trace sketch` or `--trace full`", SC_OVER_BUDGET);
}
