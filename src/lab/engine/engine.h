/* The built-in GPT: Megatron-LM's flags in, its log out. Ranks are threads. docs/engine.md lists the flags.
 */
#ifndef SC_LAB_ENGINE_ENGINE_H
#define SC_LAB_ENGINE_ENGINE_H

#include "base/file.h"
#include "base/text.h"
#include "tensor/dtype.h"

/* What `--without CAUSE` removes: the run then does in this respect what one rank does with the same flags.
 */
typedef enum {
    SC_WITHOUT_VOCAB_PADDING = 1,
    SC_WITHOUT_INIT_BY_LAYOUT = 2,
    SC_WITHOUT_DROPOUT_STREAMS = 4
} sc_without;

/* The values of flags that offer a choice, in the order of their words. */
enum { SC_NORM_LAYER, SC_NORM_RMS, SC_NORM_NONE };
enum { SC_POSITIONS_LEARNED, SC_POSITIONS_ALIBI, SC_POSITIONS_NONE };
enum { SC_OPTIMIZER_ADAM, SC_OPTIMIZER_SGD };
enum { SC_DECAY_CONSTANT, SC_DECAY_LINEAR, SC_DECAY_COSINE };
enum { SC_ORDER_RING, SC_ORDER_TREE };

/* A job, with every default filled in. Only sc_engine_parse() makes a valid one: to vary it, add words. */
typedef struct {
    /* The model. */
    int64_t layers, hidden, ffn_hidden, heads, sequence, max_positions;
    int64_t vocab, vocab_multiple, padded_vocab;
    int normalization, positions;
    double norm_epsilon, attention_dropout, hidden_dropout, label_smoothing;
    bool linear_attention, no_bias, untied;
    /* Its first weights. */
    int64_t seed;
    double init_std, init_bias_std;
    bool whole_init;
    /* The layout. */
    int64_t tp, dp, pp, cp, micro_batch, global_batch;
    bool sequence_parallel, sharded_optimizer, exact;
    int order;
    unsigned without; /* of sc_without */
    /* Precision. */
    bool fp64, bf16, fp16, fp32_grads, bf16_grads;
    sc_dtype dtype, grad_dtype;
    double loss_scale, initial_loss_scale, min_loss_scale;
    int64_t loss_scale_window, hysteresis;
    /* The optimizer. */
    int optimizer, decay_style;
    double lr, min_lr, beta1, beta2, adam_epsilon, momentum, weight_decay, clip, warmup_fraction;
    int64_t iterations, train_samples, decay_iterations, decay_samples, warmup_iterations, warmup_samples;
    /* Data and reporting. */
    const char *data_path, *split, *tokenizer;
    bool mask_end_of_document;
    int64_t log_interval, eval_interval, eval_iterations, exit_interval;
    const char *fault;
    int64_t fault_step;  /* the first iteration that has it */
    int64_t fault_layer; /* -1: every layer */
    int64_t threads;     /* for all ranks together; 0: every core */
    sc_strings ignored;  /* flags that were given and have no effect */
    const struct sc_corpus *corpus;
    const char *plan; /* the path of a plan to record under; the caller may set it */
} sc_engine_config;

typedef SC_VEC(double) sc_engine_series;

typedef struct {
    sc_engine_series losses, grad_norms; /* one a step; the norm of a skipped step is NaN */
    sc_engine_series validation;         /* as logged: at each interval, then the validation and test sets */
    sc_engine_series step_seconds;
} sc_engine_result;

/* Reads flags (a later one overrides an earlier), opens the data, and checks that the job can run.
 * The config points into `arena` and `words`. */
sc_status sc_engine_parse(sc_arena *arena, const char *const *words, size_t count, sc_engine_config *out,
                          sc_error *err);

/* Trains. `log` may be NULL; it is called from one thread at a time. The result lives in `arena`, and the
 * model's memory is freed before the call returns. Several jobs may run at once: give each `--threads 1`. */
sc_status sc_engine_run(sc_arena *arena, const sc_engine_config *config, const sc_sink *log,
                        sc_engine_result *out, sc_error *err);

/* Sets the fields that `words` name, and leaves the others. */
sc_status sc_engine_read_flags(sc_arena *arena, const char *const *words, size_t count,
                               sc_engine_config *config, sc_error *err);
/* The settings as Megatron-LM lists them between `arguments` and `end of arguments`. */
void sc_engine_list_settings(sc_text *out, const sc_engine_config *config);

/* Appends the list of flags and faults. */
void sc_engine_help(sc_text *out);

#endif
