#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/json.h"
#include "lab/engine/seams.h"

typedef enum { SWITCH, INTEGER, NUMBER, TEXT, CHOICE, CHOICES } flag_type;

typedef struct {
    const char *name;
    flag_type type;
    size_t offset;
    const char *help;
    double least, most;  /* of a number */
    const char *choices; /* separated by `|`; or what help calls a text */
} flag;

#define FIELD(name) offsetof(sc_engine_config, name)
/* Limits that keep every product of sizes inside 64 bits. */
#define WIDE 0x1p20
#define LONG 0x1p40
#define BELOW_ONE (1 - 0x1p-24)

/* clang-format off */
static const flag flags[] = {
    {"--num-layers", INTEGER, FIELD(layers), "transformer layers, 0 for none (2)", 0, 4096},
    {"--hidden-size", INTEGER, FIELD(hidden), "the model's width (64)", 1, WIDE},
    {"--ffn-hidden-size", INTEGER, FIELD(ffn_hidden), "the MLP's width (4 times the model's)", 1, 4 * WIDE},
    {"--num-attention-heads", INTEGER, FIELD(heads), "heads (8)", 1, 4096},
    {"--seq-length", INTEGER, FIELD(sequence), "tokens in a sample (32)", 1, WIDE},
    {"--max-position-embeddings", INTEGER, FIELD(max_positions), "rows of the position table", 1, WIDE},
    {"--position-embedding-type", CHOICE, FIELD(positions), "", .choices = "learned_absolute|alibi|none"},
    {"--normalization", CHOICE, FIELD(normalization), "", .choices = "LayerNorm|RMSNorm|None"},
    {"--norm-epsilon", NUMBER, FIELD(norm_epsilon), "added to the variance (1e-5)", 0, LONG},
    {"--linear-attention", SWITCH, FIELD(linear_attention), "attention without softmax"},
    {"--disable-bias-linear", SWITCH, FIELD(no_bias), "linear layers without biases"},
    {"--untie-embeddings-and-output-weights", SWITCH, FIELD(untied), "give the output layer its own matrix"},
    {"--attention-dropout", NUMBER, FIELD(attention_dropout), "(0.1)", 0, BELOW_ONE},
    {"--hidden-dropout", NUMBER, FIELD(hidden_dropout), "(0.1)", 0, BELOW_ONE},
    {"--label-smoothing", NUMBER, FIELD(label_smoothing), "(0)", 0, BELOW_ONE},
    {"--vocab-size", INTEGER, FIELD(vocab), "(50257, or 256 for a text file)", 2, 16 * WIDE},
    {"--make-vocab-size-divisible-by", INTEGER, FIELD(vocab_multiple), "pad to this times TP (128)", 1, WIDE},

    {"--seed", INTEGER, FIELD(seed), "for weights, data and dropout (1234)", 0, 0x1p53},
    {"--init-method-std", NUMBER, FIELD(init_std), "the spread of the first weights (0.02)", 0, WIDE},
    {"--init-bias-std", NUMBER, FIELD(init_bias_std), "the spread of the first biases (0)", 0, WIDE},
    {"--use-cpu-initialization", SWITCH, FIELD(whole_init), "draw whole tensors, then split them"},

    {"--tensor-model-parallel-size", INTEGER, FIELD(tp), "TP (1)", 1, 256},
    {"--sequence-parallel", SWITCH, FIELD(sequence_parallel), "split the sequence between linear layers"},
    {"--data-parallel-size", INTEGER, FIELD(dp), "replicas of the model (1)", 1, 256},
    {"--use-distributed-optimizer", SWITCH, FIELD(sharded_optimizer), "split the optimizer over the replicas"},
    {"--pipeline-model-parallel-size", INTEGER, FIELD(pp), "must be 1", 1, 1},
    {"--context-parallel-size", INTEGER, FIELD(cp), "must be 1", 1, 1},
    {"--micro-batch-size", INTEGER, FIELD(micro_batch), "samples in one pass (1)", 1, WIDE},
    {"--global-batch-size", INTEGER, FIELD(global_batch), "samples in one step (one pass a replica)", 1, WIDE},
    {"--collective", CHOICE, FIELD(order), "the order of sums over ranks", .choices = "ring|tree"},
    {"--exact", SWITCH, FIELD(exact), "sum in an order that no layout changes"},
    {"--without", CHOICES, FIELD(without), "", .choices = "vocab_padding|init_by_layout|dropout_streams"},

    {"--fp64", SWITCH, FIELD(fp64), "compute in fp64 (fp32)"},
    {"--bf16", SWITCH, FIELD(bf16), "compute in bf16, with fp32 gradients"},
    {"--fp16", SWITCH, FIELD(fp16), "compute in fp16, with loss scaling"},
    {"--accumulate-allreduce-grads-in-fp32", SWITCH, FIELD(fp32_grads), "fp32 gradients under `--fp16`"},
    {"--grad-reduce-in-bf16", SWITCH, FIELD(bf16_grads), "bf16 gradients under `--bf16`"},
    {"--loss-scale", NUMBER, FIELD(loss_scale), "a fixed scale instead of a dynamic one", 0, LONG},
    {"--initial-loss-scale", NUMBER, FIELD(initial_loss_scale), "(65536)", 1 / LONG, LONG},
    {"--min-loss-scale", NUMBER, FIELD(min_loss_scale), "(1)", 1 / LONG, LONG},
    {"--loss-scale-window", INTEGER, FIELD(loss_scale_window), "clean steps before it doubles (1000)", 1, LONG},
    {"--hysteresis", INTEGER, FIELD(hysteresis), "overflows before it halves (2)", 1, LONG},

    {"--optimizer", CHOICE, FIELD(optimizer), "", .choices = "adam|sgd"},
    {"--lr", NUMBER, FIELD(lr), "(1e-3)", 0, LONG},
    {"--min-lr", NUMBER, FIELD(min_lr), "(0)", 0, LONG},
    {"--lr-decay-style", CHOICE, FIELD(decay_style), "(linear)", .choices = "constant|linear|cosine"},
    {"--lr-decay-iters", INTEGER, FIELD(decay_iterations), "(the whole run)", 1, 0x1p32},
    {"--lr-decay-samples", INTEGER, FIELD(decay_samples), "", 1, LONG},
    {"--lr-warmup-iters", INTEGER, FIELD(warmup_iterations), "(0)", 0, 0x1p32},
    {"--lr-warmup-samples", INTEGER, FIELD(warmup_samples), "", 0, LONG},
    {"--lr-warmup-fraction", NUMBER, FIELD(warmup_fraction), "", 0, 1},
    {"--adam-beta1", NUMBER, FIELD(beta1), "(0.9)", 0, BELOW_ONE},
    {"--adam-beta2", NUMBER, FIELD(beta2), "(0.999)", 0, BELOW_ONE},
    {"--adam-eps", NUMBER, FIELD(adam_epsilon), "(1e-8)", 0, LONG},
    {"--sgd-momentum", NUMBER, FIELD(momentum), "(0.9)", 0, BELOW_ONE},
    {"--weight-decay", NUMBER, FIELD(weight_decay), "on matrices only (0.01)", 0, LONG},
    {"--clip-grad", NUMBER, FIELD(clip), "the largest gradient norm, 0 for any (1)", 0, LONG},

    {"--train-iters", INTEGER, FIELD(iterations), "steps (10)", 1, 16 * WIDE},
    {"--train-samples", INTEGER, FIELD(train_samples), "the same, in samples", 1, LONG},
    {"--exit-interval", INTEGER, FIELD(exit_interval), "stop early, at this step", 1, LONG},
    {"--data-path", TEXT, FIELD(data_path), "a text file, or a .bin and .idx prefix", .choices = "PATH"},
    {"--split", TEXT, FIELD(split), "training, validation, test (969,30,1)", .choices = "A,B,C"},
    {"--tokenizer-type", TEXT, FIELD(tokenizer), "NullTokenizer adds a token to the size", .choices = "NAME"},
    {"--eod-mask-loss", SWITCH, FIELD(mask_end_of_document), "no loss at the end of a document"},
    {"--log-interval", INTEGER, FIELD(log_interval), "(1)", 1, LONG},
    {"--eval-interval", INTEGER, FIELD(eval_interval), "(1000)", 1, LONG},
    {"--eval-iters", INTEGER, FIELD(eval_iterations), "batches in an evaluation (1)", 0, WIDE},

    {"--fault", TEXT, FIELD(fault), "plant one of the bugs below", .choices = "KIND"},
    {"--fault-step", INTEGER, FIELD(fault_step), "from this iteration on", 1, LONG},
    {"--fault-layer", INTEGER, FIELD(fault_layer), "in this layer only, counted from 0", 0, LONG},
    {"--threads", INTEGER, FIELD(threads), "cores for all ranks together (all)", 1, 256},
};

/* Megatron-LM's flags for what the engine lacks or always does: checkpoints, trackers, kernels, overlap. */
static const char *const ignored_switches[] = {
    "--attention-softmax-in-fp32", "--apply-query-key-layer-scaling", "--calculate-per-token-loss",
    "--deterministic-mode", "--finetune", "--log-memory-to-tensorboard", "--log-num-zeros-in-grad",
    "--log-params-norm", "--log-throughput", "--log-timers-to-tensorboard",
    "--log-validation-ppl-to-tensorboard", "--mock-data", "--no-async-tensor-model-parallel-allreduce",
    "--no-bias-dropout-fusion", "--no-bias-gelu-fusion", "--no-check-for-nan-in-loss-and-grad",
    "--no-create-attention-mask-in-dataloader", "--no-gradient-accumulation-fusion", "--no-load-optim",
    "--no-load-rng", "--no-masked-softmax-fusion", "--no-mmap-bin-files", "--no-persist-layer-norm",
    "--no-rope-fusion", "--no-save-optim", "--no-save-rng", "--overlap-grad-reduce", "--overlap-param-gather",
    "--recompute-activations", "--tp-comm-overlap", "--use-flash-attn", "--use-legacy-models",
    "--use-mcore-models"};
static const char *const ignored_options[] = {
    "--attention-backend", "--ckpt-format", "--data-cache-path", "--data-impl", "--dataloader-type",
    "--distributed-backend", "--distributed-timeout-minutes", "--load", "--local-rank", "--merge-file",
    "--num-workers", "--recompute-granularity", "--recompute-method", "--recompute-num-layers", "--save",
    "--save-interval", "--tensorboard-dir", "--tensorboard-log-interval", "--timing-log-level",
    "--tokenizer-model", "--transformer-impl", "--vocab-file", "--wandb-exp-name", "--wandb-project"};

/* Names that people try, but that are no near miss by their spelling. */
static const struct { const char *tried, *meant; } other_names[] = {
    {"--layernorm-epsilon", "--norm-epsilon"}, {"--tp", "--tensor-model-parallel-size"},
    {"--dp", "--data-parallel-size"}, {"--sp", "--sequence-parallel"}, {"--steps", "--train-iters"},
    {"--batch-size", "--micro-batch-size"}, {"--learning-rate", "--lr"}, {"--dropout", "--hidden-dropout"}};
/* clang-format on */

static sc_status refuse_unknown(sc_arena *arena, const char *name, sc_error *err) {
    sc_strings known = {0};
    for (size_t i = 0; i < SC_COUNT(flags); i++) SC_PUSH(arena, &known, flags[i].name);
    sc_strings_add(arena, &known, SC_STRINGS_OF(ignored_switches));
    sc_strings_add(arena, &known, SC_STRINGS_OF(ignored_options));
    const char *near = sc_suggest(name, known.items, known.count);
    for (size_t i = 0; i < SC_COUNT(other_names); i++)
        if (sc_equal(other_names[i].tried, name)) near = other_names[i].meant;
    const char *hint =
        near ? sc_format(arena, "did you mean `%s`?", near) : "`shardcheck train --help` lists the flags";
    if (name[0] != '-') return sc_refuse(err, hint, "`%s` is no flag's value", name);
    return sc_refuse(err, hint, "the engine has no flag `%s`", name);
}

/* Choice number `index`, or NULL. */
static const char *choice_name(sc_arena *arena, const flag *row, int index) {
    const char *name = row->choices;
    for (; index > 0; index--) {
        name = strchr(name, '|');
        if (!name++) return NULL;
    }
    return sc_strndup(arena, name, strcspn(name, "|"));
}

static sc_status read_choice(sc_arena *arena, const flag *row, const char *value, void *field,
                             sc_error *err) {
    const char *name = NULL;
    for (int index = 0; (name = choice_name(arena, row, index)); index++) {
        if (strcasecmp(name, value) != 0) continue;
        if (row->type == CHOICES)
            *(unsigned *)field |= 1U << index;
        else
            *(int *)field = index;
        return SC_OK;
    }
    return sc_refuse(err, sc_format(arena, "the engine has %s", row->choices), "`%s` cannot be `%s`",
                     row->name, value);
}

static sc_status read_number(sc_arena *arena, const flag *row, const char *value, void *field,
                             sc_error *err) {
    double number = 0;
    bool whole = row->type == INTEGER;
    if (sc_parse_double(value, &number) && number >= row->least && number <= row->most &&
        (!whole || number == floor(number))) {
        if (whole)
            *(int64_t *)field = (int64_t)number;
        else
            *(double *)field = number;
        return SC_OK;
    }
    const char *hint =
        sc_format(arena, "give a %snumber from %.10g to %.0f", whole ? "whole " : "", row->least, row->most);
    if (row->most == BELOW_ONE) hint = "give a number from 0 to below 1";
    if (row->most == row->least) hint = "the engine has tensor, sequence and data parallelism only";
    return sc_refuse(err, hint, "`%s` cannot be `%s`", row->name, value);
}

static sc_status store(sc_arena *arena, const flag *row, const char *value, sc_engine_config *config,
                       sc_error *err) {
    void *field = (char *)config + row->offset;
    switch (row->type) {
    case SWITCH: *(bool *)field = true; return SC_OK;
    case TEXT: *(const char **)field = value; return SC_OK;
    case CHOICE:
    case CHOICES: return read_choice(arena, row, value, field, err);
    default: return read_number(arena, row, value, field, err);
    }
}

static const flag *find_flag(const char *name) {
    for (size_t i = 0; i < SC_COUNT(flags); i++)
        if (sc_equal(flags[i].name, name)) return &flags[i];
    return NULL;
}

sc_status sc_engine_read_flags(sc_arena *arena, const char *const *words, size_t count,
                               sc_engine_config *config, sc_error *err) {
    for (size_t at = 0; at < count; at++) {
        const char *value = sc_starts_with(words[at], "--") ? strchr(words[at], '=') : NULL;
        const char *name = value ? sc_strndup(arena, words[at], (size_t)(value++ - words[at])) : words[at];
        const flag *row = find_flag(name);
        bool takes_value = row ? row->type != SWITCH : sc_strings_hold(SC_STRINGS_OF(ignored_options), name);
        if (!row && !takes_value && !sc_strings_hold(SC_STRINGS_OF(ignored_switches), name))
            return refuse_unknown(arena, name, err);
        if (takes_value && !value && at + 1 < count && !sc_starts_with(words[at + 1], "--"))
            value = words[++at];
        if (takes_value != (value != NULL))
            return sc_refuse(err, "`shardcheck train --help` shows each flag's form", "`%s` takes %s value",
                             name, takes_value ? "a" : "no");
        if (row)
            SC_TRY(store(arena, row, value, config, err));
        else if (!sc_strings_hold(&config->ignored, name))
            SC_PUSH(arena, &config->ignored, name);
    }
    return SC_OK;
}

static const char *setting_text(sc_arena *arena, const flag *row, const sc_engine_config *config) {
    const void *field = (const char *)config + row->offset;
    sc_text text = {.arena = arena};
    switch (row->type) {
    case SWITCH: return *(const bool *)field ? "True" : "False";
    case INTEGER: return sc_format(arena, "%lld", (long long)*(const int64_t *)field);
    case CHOICE: return choice_name(arena, row, *(const int *)field);
    case NUMBER: sc_json_put_number(&text, NULL, *(const double *)field); break;
    case TEXT:
        if (*(const char *const *)field)
            sc_text_add(&text, sc_printable(arena, *(const char *const *)field, false));
        break;
    case CHOICES:
        for (int index = 0; *(const unsigned *)field >> index; index++)
            if (*(const unsigned *)field >> index & 1)
                sc_text_printf(&text, "%s%s", text.size ? "," : "", choice_name(arena, row, index));
    }
    return text.size ? sc_text_string(&text) : "None";
}

static const char *setting_line(sc_arena *arena, const char *name, const char *value) {
    static const char dots[] = "................................................";
    char *line = sc_format(arena, "  %s %s %s\n", name, dots + strlen(name), value);
    for (char *letter = line + 2; *letter != ' '; letter++)
        if (*letter == '-') *letter = '_';
    return line;
}

/* A fault is no setting: a real bug is not listed among a job's arguments either. Nor are the flags that
 * change only the speed or the order of sums. */
static bool is_setting(const flag *row) {
    static const char *const others[] = {"--fault",   "--fault-step", "--fault-layer",
                                         "--threads", "--exact",      "--collective"};
    return !sc_strings_hold(SC_STRINGS_OF(others), row->name);
}

void sc_engine_list_settings(sc_text *out, const sc_engine_config *config) {
    static const char *const types[] = {"torch.float64", "torch.float32", "torch.bfloat16", "torch.float16"};
    sc_arena *arena = out->arena;
    sc_strings lines = {0};
    SC_PUSH(arena, &lines, setting_line(arena, "params_dtype", types[config->dtype]));
    SC_PUSH(arena, &lines,
            setting_line(arena, "world_size", sc_format(arena, "%d", (int)(config->tp * config->dp))));
    for (const flag *row = flags; row < flags + SC_COUNT(flags); row++)
        if (is_setting(row))
            SC_PUSH(arena, &lines, setting_line(arena, row->name + 2, setting_text(arena, row, config)));
    sc_strings_sort(&lines);
    SC_EACH (const char *, line, &lines) sc_text_add(out, *line);
}

static void list_names(sc_text *out, const char *const *names, size_t count, size_t *column) {
    enum { WIDTH = 90 };
    for (size_t i = 0; i < count; i++) {
        if (*column + strlen(names[i]) > WIDTH) *column = 0;
        sc_text_printf(out, "%s %s", *column ? "" : "\n ", names[i]);
        *column += strlen(names[i]) + 1;
    }
}

void sc_engine_help(sc_text *out) {
    sc_text_add(out, "Flags, with their defaults (for a choice, the first):\n");
    for (const flag *row = flags; row < flags + SC_COUNT(flags); row++) {
        const char *value = row->type == INTEGER ? "N" : "X";
        const char *form = row->type == SWITCH ? row->name
                                               : sc_format(out->arena, "%s %s", row->name,
                                                           row->choices ? row->choices : value);
        sc_text_printf(out, "  %-*s%s\n", *row->help ? 42 : 0, form, row->help);
    }
    sc_text_add(out, "\nFaults:\n");
    sc_fault_help(out);
    sc_text_add(out, "\nAccepted, with no effect:");
    size_t column = 0;
    list_names(out, ignored_options, SC_COUNT(ignored_options), &column);
    list_names(out, ignored_switches, SC_COUNT(ignored_switches), &column);
    sc_text_add(out, "\n");
}
