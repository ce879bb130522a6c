#include "verdict/advice.h"

typedef enum { MEGATRON, TRAINER, LIGHTNING, TITAN, DEEPSPEED, ACCELERATE } framework;

static const char *const names[] = {"Megatron-LM", "Trainer",   "Lightning",
                                    "torchtitan",  "DeepSpeed", "Accelerate"};

static const struct {
    const char *prefix;
    framework which;
} packages[] = {{SC_MEGATRON_LM, MEGATRON},       {"transformers.trainer", TRAINER},
                {"lightning.pytorch", LIGHTNING}, {"pytorch_lightning.", LIGHTNING},
                {"torchtitan.", TITAN},           {"deepspeed.", DEEPSPEED},
                {"accelerate.", ACCELERATE}};

#define TOKEN_COUNT                                                                                          \
    "the loss must divide by `num_items_in_batch`, with `average_tokens_across_devices=True`; if the model " \
    "ignores that argument, set `model.accepts_loss_kwargs = False`"

/* A row of SC_KIND_HIDDEN_DEFAULT is for the clipping threshold, and one of SC_KIND_GRAD_WRONG_DIVISOR for a
 * factor on the loss. */
static const struct {
    framework which;
    sc_kind kind;
    const char *words;
} rows[] = {
    {MEGATRON, SC_KIND_VOCAB_PADDING, "`--make-vocab-size-divisible-by`"},
    {MEGATRON, SC_KIND_INIT_BY_LAYOUT, "`--use-cpu-initialization`"},
    {MEGATRON, SC_KIND_DROPOUT_STREAMS, "`--hidden-dropout 0 --attention-dropout 0`"},
    {MEGATRON, SC_KIND_HIDDEN_DEFAULT, "`--clip-grad`"},
    {MEGATRON, SC_KIND_GLOBAL_BATCH, "`--global-batch-size`"},
    {MEGATRON, SC_KIND_MEAN_OF_MEANS, "`--calculate-per-token-loss`"},
    {TRAINER, SC_KIND_INIT_BY_LAYOUT, "call `set_seed` before the model is made"},
    {TRAINER, SC_KIND_DROPOUT_STREAMS, "the dropout and drop-path rates in the model's config"},
    {TRAINER, SC_KIND_HIDDEN_DEFAULT, "`max_grad_norm`"},
    {TRAINER, SC_KIND_GLOBAL_BATCH, "`per_device_train_batch_size` and `gradient_accumulation_steps`"},
    {TRAINER, SC_KIND_MEAN_OF_MEANS, TOKEN_COUNT},
    {TRAINER, SC_KIND_LOSS_NOT_DIVIDED, TOKEN_COUNT},
    {TRAINER, SC_KIND_GRAD_WRONG_DIVISOR,
     "if the model ignores `num_items_in_batch`, set `model.accepts_loss_kwargs = False`"},
    {TRAINER, SC_KIND_AUX_LOSS_SCALE,
     "it takes the whole loss to be divided by `num_items_in_batch`; `model.accepts_loss_kwargs = False` "
     "makes it "
     "average instead"},
    {TRAINER, SC_KIND_REENTRANT_CHECKPOINT,
     "`gradient_checkpointing_kwargs={\"use_reentrant\": False}`, or `model.enable_input_require_grads()`"},
    {TRAINER, SC_KIND_WEIGHTS_UNTIED, "`model.tie_weights()`"},
    {TRAINER, SC_KIND_LABELS_SHIFTED, "a causal model shifts `labels` itself"},
    {LIGHTNING, SC_KIND_INIT_BY_LAYOUT, "call `seed_everything` before the model is made"},
    {LIGHTNING, SC_KIND_HIDDEN_DEFAULT, "`gradient_clip_val`"},
    {LIGHTNING, SC_KIND_GLOBAL_BATCH, "the loader's `batch_size` x `accumulate_grad_batches` x `devices`"},
    {LIGHTNING, SC_KIND_DATA_ORDER,
     "on several devices it swaps in a `DistributedSampler`, with another shuffle"},
    {LIGHTNING, SC_KIND_SHORT_WINDOW,
     "it always divides by `accumulate_grad_batches`, so make an epoch's batches a multiple of that with "
     "`limit_train_batches`"},
    {TITAN, SC_KIND_INIT_BY_LAYOUT, "load one seed checkpoint in both"},
    {TITAN, SC_KIND_HIDDEN_DEFAULT, "`training.max_norm`"},
    {DEEPSPEED, SC_KIND_HIDDEN_DEFAULT, "`gradient_clipping`"},
    {DEEPSPEED, SC_KIND_GLOBAL_BATCH, "`train_batch_size`"},
    {ACCELERATE, SC_KIND_CLIP_BEFORE_SUM, "clip under `if accelerator.sync_gradients:`"},
    {ACCELERATE, SC_KIND_ACCUMULATION_LOST, "call `optimizer.zero_grad()` after `optimizer.step()`"},
    {ACCELERATE, SC_KIND_DP_GRAD_NOT_SYNCED, "call the model that `prepare` returned"},
    {ACCELERATE, SC_KIND_LR_SCHEDULE_BY_WORLD,
     "`step_scheduler_with_optimizer=False`, or a schedule that is `num_processes` times as long"},
    {ACCELERATE, SC_KIND_GLOBAL_BATCH, "a prepared loader's `batch_size` is for each process"}};

bool sc_advise_for(sc_findings *findings, const char *package) {
    size_t known = 0;
    while (known < SC_COUNT(packages) && !sc_starts_with(package, packages[known].prefix)) known++;
    if (known == SC_COUNT(packages)) return false;
    SC_EACH (sc_finding, finding, findings)
        for (size_t i = 0; i < SC_COUNT(rows); i++) {
            const char *usual = rows[i].kind == SC_KIND_HIDDEN_DEFAULT       ? SC_ONE_THRESHOLD
                                : rows[i].kind == SC_KIND_GRAD_WRONG_DIVISOR ? SC_FACTOR_IN_LOSS
                                                                             : sc_kind_advice(rows[i].kind);
            if (rows[i].which == packages[known].which && sc_equal(finding->next, usual))
                finding->next =
                    sc_format(findings->arena, "%s (%s: %s)", usual, names[rows[i].which], rows[i].words);
        }
    return true;
}
