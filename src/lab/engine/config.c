/* From flags to a job that is known to run. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "lab/engine/seams.h"

static const sc_engine_config defaults = {
    .layers = 2,
    .hidden = 64,
    .heads = 8,
    .sequence = 32,
    .vocab_multiple = 128,
    .norm_epsilon = 1e-5,
    .attention_dropout = 0.1,
    .hidden_dropout = 0.1,
    .seed = 1234,
    .init_std = 0.02,
    .tp = 1,
    .dp = 1,
    .pp = 1,
    .cp = 1,
    .micro_batch = 1,
    .initial_loss_scale = 65536,
    .min_loss_scale = 1,
    .loss_scale_window = 1000,
    .hysteresis = 2,
    .decay_style = SC_DECAY_LINEAR,
    .lr = 1e-3,
    .beta1 = 0.9,
    .beta2 = 0.999,
    .adam_epsilon = 1e-8,
    .momentum = 0.9,
    .weight_decay = 0.01,
    .clip = 1,
    .split = "969,30,1",
    .log_interval = 1,
    .eval_interval = 1000,
    .eval_iterations = 1,
    .fault_step = 1,
    .fault_layer = -1,
};

enum { DEFAULT_ITERATIONS = 10, MOST_ITERATIONS = 1 << 24, MOST_RANKS = 256 };

static sc_status settle_precision(sc_engine_config *c, sc_error *err) {
    if (c->fp64 + c->bf16 + c->fp16 > 1)
        return sc_refuse(err, "keep one of them", "`--fp64`, `--bf16` and `--fp16` exclude each other");
    c->dtype = c->grad_dtype = c->fp64 ? SC_F64 : SC_F32;
    if (c->bf16) c->dtype = SC_BF16;
    if (c->fp16) c->dtype = SC_F16;
    if (!c->fp32_grads && (c->fp16 || (c->bf16 && c->bf16_grads))) c->grad_dtype = c->dtype;
    return SC_OK;
}

static sc_status divide(sc_arena *arena, const char *flag, int64_t size, const char *by, int64_t divisor,
                        sc_error *err) {
    if (size % divisor == 0) return SC_OK;
    return sc_refuse(err, sc_format(arena, "make `%s` a multiple of %lld", flag, (long long)divisor),
                     "`%s %lld` cannot be divided by %s (%lld)", flag, (long long)size, by,
                     (long long)divisor);
}

static sc_status settle_layout(sc_arena *arena, sc_engine_config *c, sc_error *err) {
    const char *tp = "`--tensor-model-parallel-size`";
    if (!c->ffn_hidden) c->ffn_hidden = 4 * c->hidden;
    if (!c->max_positions) c->max_positions = c->sequence;
    if (!c->global_batch) c->global_batch = c->micro_batch * c->dp;
    SC_TRY(divide(arena, "--hidden-size", c->hidden, "`--num-attention-heads`", c->heads, err));
    SC_TRY(divide(arena, "--num-attention-heads", c->heads, tp, c->tp, err));
    SC_TRY(divide(arena, "--ffn-hidden-size", c->ffn_hidden, tp, c->tp, err));
    if (c->sequence_parallel) SC_TRY(divide(arena, "--seq-length", c->sequence, tp, c->tp, err));
    SC_TRY(divide(arena, "--global-batch-size", c->global_batch,
                  "`--micro-batch-size` times `--data-parallel-size`", c->micro_batch * c->dp, err));
    if (c->sequence > c->max_positions)
        return sc_refuse(err, "raise the second, or leave it out",
                         "`--seq-length %lld` is above `--max-position-embeddings %lld`",
                         (long long)c->sequence, (long long)c->max_positions);
    if (c->tp * c->dp > MOST_RANKS)
        return sc_refuse(err, "use fewer ranks", "%s times `--data-parallel-size` is above %d", tp,
                         MOST_RANKS);
    if (c->exact && c->tp & (c->tp - 1))
        return sc_refuse(err, "use 1, 2, 4, 8 and so on", "`--exact` needs %s to be a power of two", tp);
    return SC_OK;
}

/* The schedule is kept in samples. */
static sc_status settle_schedule(sc_engine_config *c, sc_error *err) {
    if (c->iterations && c->train_samples)
        return sc_refuse(err, "keep one of them", "`--train-iters` and `--train-samples` exclude each other");
    if (c->train_samples) c->iterations = c->train_samples / c->global_batch;
    if (c->train_samples && (c->iterations < 1 || c->iterations > MOST_ITERATIONS))
        return sc_refuse(err, "it is divided by `--global-batch-size`",
                         "`--train-samples %lld` must make 1 to %d steps", (long long)c->train_samples,
                         MOST_ITERATIONS);
    if (!c->iterations) c->iterations = DEFAULT_ITERATIONS;
    if (c->decay_iterations) c->decay_samples = c->decay_iterations * c->global_batch;
    if (!c->decay_samples) c->decay_samples = c->iterations * c->global_batch;
    if (c->warmup_iterations) c->warmup_samples = c->warmup_iterations * c->global_batch;
    if (c->warmup_fraction > 0) c->warmup_samples = llround(c->warmup_fraction * (double)c->decay_samples);
    if (c->min_lr > c->lr)
        return sc_refuse(err, "lower the first", "`--min-lr %g` is above `--lr %g`", c->min_lr, c->lr);
    return SC_OK;
}

static sc_status settle_data(sc_arena *arena, sc_engine_config *c, sc_error *err) {
    if (c->vocab && sc_equal(c->tokenizer, "NullTokenizer")) c->vocab++;
    if (c->tokenizer && !sc_equal(c->tokenizer, "NullTokenizer"))
        SC_PUSH(arena, &c->ignored, "--tokenizer-type");
    sc_corpus *corpus = SC_NEW(arena, sc_corpus, 1);
    SC_TRY(sc_corpus_open(arena, c, corpus, err));
    c->corpus = corpus;
    c->vocab = corpus->vocab;
    c->padded_vocab = sc_pad_vocab(c, c->tp);
    return SC_OK;
}

/* The machine's memory, or a container's share of it. */
static double memory_limit(void) {
    double limit = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE), share = 0;
    FILE *file = fopen("/sys/fs/cgroup/memory.max", "r");
    if (!file) return limit;
    char text[32];
    if (sc_scan_double(text, fread(text, 1, sizeof text, file), &share) && share > 0)
        limit = fmin(limit, share);
    (void)fclose(file);
    return limit;
}

static sc_status check_memory(sc_arena *arena, const sc_engine_config *c, sc_error *err) {
    sc_rank rank = {.config = c, .tp = {.size = (int)c->tp}, .dp = {.size = (int)c->dp}};
    sc_rank_declare(arena, &rank);
    double needed = sc_rank_place(&rank, NULL) * (double)(c->tp * c->dp), limit = memory_limit();
    if (needed <= limit) return SC_OK;
    return sc_fail_with(
        err, SC_ERR_MEMORY,
        "lower `--hidden-size`, `--num-layers`, `--seq-length`, `--vocab-size`, "
        "`--micro-batch-size` or `--data-parallel-size`",
        "`--num-layers %lld --hidden-size %lld --seq-length %lld` needs %s of memory, and there is %s",
        (long long)c->layers, (long long)c->hidden, (long long)c->sequence, sc_format_bytes(arena, needed),
        sc_format_bytes(arena, limit));
}

sc_status sc_engine_parse(sc_arena *arena, const char *const *words, size_t count, sc_engine_config *out,
                          sc_error *err) {
    *out = defaults;
    SC_TRY(sc_engine_read_flags(arena, words, count, out, err));
    SC_TRY(settle_precision(out, err));
    SC_TRY(settle_layout(arena, out, err));
    SC_TRY(settle_schedule(out, err));
    SC_TRY(sc_fault_check(arena, out, err));
    SC_TRY(settle_data(arena, out, err));
    return check_memory(arena, out, err);
}
