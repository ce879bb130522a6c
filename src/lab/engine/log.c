#include <math.h>
#include <stdio.h>
#include <time.h>

#include "lab/engine/step.h"

static void add_notes(sc_text *out, const sc_engine_config *config) {
    if (config->ignored.count) sc_text_add(out, "> flags with no effect on this engine:");
    SC_EACH (const char *, name, &config->ignored) sc_text_printf(out, " %s", *name);
    if (config->ignored.count) sc_text_add(out, "\n");
    sc_text_printf(out, "> shardcheck train, on %s\n", config->corpus->description);
    if (config->eval_iterations && !config->corpus->usable[SC_VALIDATION_SET])
        sc_text_add(out, "> `--split` leaves no sample for the validation set\n");
    if (config->eval_iterations && !config->corpus->usable[SC_TEST_SET])
        sc_text_add(out, "> `--split` leaves no sample for the test set\n");
    if (config->exact) sc_text_add(out, "> summing in an order that does not depend on the layout\n");
    if (config->fault) sc_text_printf(out, "> planted fault: %s\n", config->fault);
}

void sc_log_opening(sc_arena *arena, const sc_sink *log, const sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    sc_text out = {.arena = arena};
    sc_text_printf(&out,
                   "using world size: %d, data-parallel size: %d, context-parallel size: 1, "
                   "tensor-model-parallel size: %d, pipeline-model-parallel size: 1\n",
                   rank->world.size, rank->dp.size, rank->tp.size);
    sc_text_add(&out, "------------------------ arguments ------------------------\n");
    sc_engine_list_settings(&out, config);
    sc_text_add(&out, "-------------------- end of arguments ---------------------\n");
    add_notes(&out, config);
    int64_t padded =
        config->without & SC_WITHOUT_VOCAB_PADDING ? sc_pad_vocab(config, 1) : config->padded_vocab;
    sc_text_printf(&out, " > padded vocab (size: %lld) with %lld dummy tokens (new size: %lld)\n",
                   (long long)config->vocab, (long long)(padded - config->vocab), (long long)padded);
    int64_t parameters = 0;
    SC_EACH (sc_weight *, weight, &rank->weights) parameters += sc_mat_count((*weight)->value);
    for (int index = 0; index < rank->tp.size; index++)
        sc_text_printf(&out,
                       " > number of parameters on (tensor, pipeline) model parallel rank (%d, 0): %lld\n",
                       index, (long long)parameters);
    sc_text_add(&out, "training ...\n");
    sc_emit(log, sc_text_string(&out));
}

/* As in Megatron-LM, the learning rate is the next step's, and a skipped step has no loss and no norm. */
void sc_log_iteration(const sc_sink *log, const sc_rank *rank, const sc_log_interval *interval) {
    const sc_engine_config *config = rank->config;
    char stamp[32] = "", loss[64] = "", norm[400] = "";
    time_t now = time(NULL);
    struct tm local;
    if (localtime_r(&now, &local)) (void)strftime(stamp, sizeof stamp, "%Y-%m-%d %H:%M:%S", &local);
    int64_t advanced = interval->steps - interval->skipped;
    if (advanced)
        (void)snprintf(loss, sizeof loss, " lm loss: %.6E |", fabs(interval->loss_sum) / (double)advanced);
    if (!rank->skipped) (void)snprintf(norm, sizeof norm, " grad norm: %.3f |", fabs(interval->grad_norm));
    sc_emitf(
        log,
        " [%s] iteration %8lld/%8lld | consumed samples: %12lld | elapsed time per iteration (ms): %.1f |"
        " learning rate: %.6E | global batch size: %5lld |%s loss scale: %.1f |%s"
        " number of skipped iterations: %3lld | number of nan iterations: %3lld |\n",
        stamp, (long long)rank->iteration, (long long)config->iterations,
        (long long)rank->iteration * config->global_batch, 1e3 * interval->seconds / (double)interval->steps,
        sc_learning_rate(config, rank->updates), (long long)config->global_batch, loss, rank->loss_scale,
        norm, (long long)interval->skipped, (long long)interval->not_finite);
}

void sc_log_validation(const sc_sink *log, const sc_rank *rank, const char *where, double loss) {
    char line[160], rule[sizeof line] = "";
    (void)snprintf(line, sizeof line,
                   " validation loss at iteration %lld%s | lm loss value: %.6E | lm loss PPL: %.6E | ",
                   (long long)rank->iteration, where, loss, exp(fmin(loss, 20)));
    memset(rule, '-', SC_MIN(strlen(line) + 1, sizeof rule - 1));
    sc_emitf(log, "%s\n%s\n%s\n", rule, line, rule);
}
