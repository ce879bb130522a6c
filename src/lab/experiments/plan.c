/* The flags of each run: an experiment's two sides, and the reruns that remove one cause after another. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lab/engine/engine.h"
#include "lab/experiments/experiments.h"

enum { GPT2_VOCABULARY = 50257, VOCABULARY_MULTIPLE = 128, MOST_RANKS = 64 };

const char *const sc_side_names[SC_SIDES] = {"single", "tp"};
const sc_cause_names sc_causes[SC_SETUP_CAUSES] = {
    {"vocab_padding", {"single_padded", "tp_masked"}},
    {"init_by_layout", {"single_same_weights", "tp_same_weights"}},
    {"dropout_streams", {"single_same_masks", "tp_same_masks"}}};

static const char COMMON_FLAGS[] =
    "--num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32 "
    "--micro-batch-size 1 --global-batch-size 1 --seed 1234 --init-method-std 0.02 "
    "--optimizer adam --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8 --weight-decay 0 --clip-grad 100 "
    "--lr 1e-10 --min-lr 1e-10 --lr-decay-style constant --attention-dropout 0 --hidden-dropout 0 "
    "--log-interval 1 --eval-interval 5 --eval-iters 1 --split 949,50,1 "
    "--pipeline-model-parallel-size 1 --distributed-backend nccl";
static const char TP_FLAG[] = "--tensor-model-parallel-size";
static const char *const PATH_FLAGS[] = {"--data-path", "--vocab-file", "--merge-file", "--tokenizer-model"};

SC_PRINTF(3, 4) static void add(sc_arena *arena, sc_strings *flags, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    sc_split_words(arena, sc_vformat(arena, format, arguments), flags);
    va_end(arguments);
}

/* Scripts run in the plan's folder, so paths become absolute. */
static void add_users(sc_arena *arena, sc_strings *flags, const sc_strings *more) {
    for (size_t i = 0; i < more->count; i++) {
        const char *word = more->items[i];
        for (size_t j = 0; j < SC_COUNT(PATH_FLAGS); j++) {
            size_t length = strlen(PATH_FLAGS[j]);
            double weight = 0;
            if (i > 0 && sc_equal(more->items[i - 1], PATH_FLAGS[j]) && !sc_parse_double(word, &weight))
                word = sc_path_absolute(arena, word);
            else if (sc_starts_with(word, PATH_FLAGS[j]) && word[length] == '=')
                word = sc_format(arena, "%s=%s", PATH_FLAGS[j], sc_path_absolute(arena, word + length + 1));
        }
        SC_PUSH(arena, flags, word);
    }
}

static sc_strings users_flags(sc_arena *arena, const sc_experiment_options *options,
                              const sc_experiment *experiment) {
    const char *paths[] = {options->data_path, options->vocab_file, options->merge_file};
    sc_strings flags = {0};
    for (size_t i = 0; i < SC_COUNT(paths); i++) {
        if (!paths[i]) continue;
        SC_PUSH(arena, &flags, PATH_FLAGS[i]);
        SC_PUSH(arena, &flags, sc_path_absolute(arena, paths[i]));
    }
    add_users(arena, &flags, &options->flags);
    add_users(arena, &flags, &experiment->flags);
    return flags;
}

static void add_megatrons(sc_arena *arena, const sc_megatron *megatron, const sc_experiment *experiment,
                          const sc_strings *users, sc_strings *flags) {
    add(arena, flags, SC_MEGATRON_PLAIN_FLAGS " --num-workers 0");
    if (sc_flag_text(users, "--vocab-file"))
        add(arena, flags, "--tokenizer-type GPT2BPETokenizer");
    else
        add(arena, flags, "--tokenizer-type NullTokenizer --vocab-size %d",
            GPT2_VOCABULARY - megatron->null_tokenizer_adds);
    if (sc_flag_text(users, "--data-path"))
        add(arena, flags, "--data-cache-path attribution/%s_state/data", experiment->name);
    else
        add(arena, flags, "--mock-data");
}

static sc_strings shared_flags(sc_arena *arena, const sc_experiment_plan *plan,
                               const sc_experiment *experiment) {
    const sc_experiment_options *options = plan->options;
    sc_strings flags = {0}, users = users_flags(arena, options, experiment);
    add(arena, &flags, "%s", COMMON_FLAGS);
    if (!sc_flag_text(&users, "--train-iters"))
        add(arena, &flags, "--train-samples 10 --lr-decay-samples 10 --lr-warmup-samples 0");
    if (!experiment->half_softmax) add(arena, &flags, "--attention-softmax-in-fp32");
    if (!plan->megatron || plan->megatron->cpu_initialization_works)
        add(arena, &flags, "--use-cpu-initialization");
    if (options->bf16) add(arena, &flags, "--bf16");
    if (options->fp16 || sc_flag_text(&users, "--fp16"))
        add(arena, &flags, "--fp16 --initial-loss-scale 1024 --min-loss-scale 1");
    if (plan->megatron) add_megatrons(arena, plan->megatron, experiment, &users, &flags);
    add_users(arena, &flags, &users);
    /* A rank needs a head. Our own choice of heads gives way to `--tp`; a user's does not. */
    const char *heads = "--num-attention-heads";
    bool chosen =
        sc_flag_text(&options->flags, heads) || (experiment->line && sc_flag_text(&experiment->flags, heads));
    if (!chosen && sc_flag_number(&flags, heads, 0) < (double)options->tp)
        add(arena, &flags, "%s %" PRId64, heads, options->tp);
    return flags;
}

static sc_strings copy(sc_arena *arena, const sc_strings *flags) {
    return (sc_strings){SC_COPY(arena, flags->items, flags->count), flags->count};
}

/* The flags of each side, with the causes removed so far. */
typedef struct {
    sc_arena *arena;
    sc_experiment *experiment;
    sc_strings sides[SC_SIDES];
} ladder;

/* Adds flags to a side, and a run with all that it now has. Returns the run's own copy of them. */
static sc_strings *rerun(ladder *self, sc_cause cause, sc_side side, const char *more) {
    sc_arena *arena = self->arena;
    add(arena, &self->sides[side], "%s", more);
    const char *label = sc_format(arena, "%s_%s", self->experiment->name, sc_causes[cause].reruns[side]);
    SC_PUSH(arena, &self->experiment->runs,
            (sc_experiment_run){label, sc_format(arena, "attribution/%s.sh", label),
                                sc_format(arena, "attribution/%s.log", label),
                                copy(arena, &self->sides[side])});
    return &self->experiment->runs.items[self->experiment->runs.count - 1].flags;
}

static bool has_dropout(const sc_strings *flags) {
    return sc_flag_number(flags, "--hidden-dropout", 0) > 0 ||
           sc_flag_number(flags, "--attention-dropout", 0) > 0;
}

static void add_engine_reruns(ladder *self) {
    for (sc_cause cause = SC_CAUSE_PADDING; cause < SC_SETUP_CAUSES; cause++)
        if (cause != SC_CAUSE_DROPOUT || has_dropout(&self->sides[SC_SIDE_TP]))
            rerun(self, cause, SC_SIDE_TP, sc_format(self->arena, "--without %s", sc_causes[cause].kind));
}

static void add_megatron_reruns(ladder *self, const sc_experiment_plan *plan) {
    sc_arena *arena = self->arena;
    const sc_strings *flags = &self->sides[SC_SIDE_TP];
    double multiple = sc_flag_number(flags, "--make-vocab-size-divisible-by", VOCABULARY_MULTIPLE) *
                      (double)plan->options->tp;
    sc_strings *padded = rerun(self, SC_CAUSE_PADDING, SC_SIDE_SINGLE,
                               sc_format(arena, "--make-vocab-size-divisible-by %.0f", multiple));
    if (!sc_flag_text(flags, "--use-cpu-initialization") &&
        sc_flag_number(flags, "--init-method-std", 1) != 0) {
        const char *weights = sc_format(arena, "attribution/%s_state/weights", self->experiment->name);
        const char *load = sc_format(
            arena, "--load %s --finetune --no-load-optim --no-load-rng --exit-on-missing-checkpoint",
            weights);
        add(arena, padded, "--save %s --save-interval 1000000 --no-save-optim --no-save-rng", weights);
        for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) rerun(self, SC_CAUSE_INIT, side, load);
    }
    if (!has_dropout(flags)) return;
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++)
        rerun(self, SC_CAUSE_DROPOUT, side, "--hidden-dropout 0 --attention-dropout 0");
}

/* Leaves out what only the parallel run can have. */
static sc_strings for_one_rank(sc_arena *arena, const sc_strings *flags) {
    sc_strings kept = {0};
    bool keep = true;
    SC_EACH (const char *, word, flags) {
        if (sc_starts_with(*word, "--"))
            keep = !sc_equal(*word, "--sequence-parallel") && !sc_starts_with(*word, "--fault");
        if (keep) SC_PUSH(arena, &kept, *word);
    }
    return kept;
}

static void add_runs(sc_arena *arena, const sc_experiment_plan *plan, sc_experiment *experiment) {
    sc_strings shared = shared_flags(arena, plan, experiment);
    ladder self = {arena, experiment, {for_one_rank(arena, &shared), shared}};
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
        add(arena, &self.sides[side], "%s %" PRId64, TP_FLAG, side == SC_SIDE_TP ? plan->options->tp : 1);
        const char *label = sc_format(arena, "%s_%s", experiment->name, sc_side_names[side]);
        SC_PUSH(arena, &experiment->runs,
                (sc_experiment_run){label, sc_format(arena, "scripts/test_%s.sh", label),
                                    sc_format(arena, "logs/%s.log", label), copy(arena, &self.sides[side])});
    }
    if (plan->megatron)
        add_megatron_reruns(&self, plan);
    else
        add_engine_reruns(&self);
}

static sc_status check_division(const sc_strings *flags, const char *whole, const char *part, sc_error *err) {
    double a = sc_flag_number(flags, whole, 0), b = sc_flag_number(flags, part, 0);
    if (b > 0 && fmod(a, b) == 0) return SC_OK;
    return sc_refuse(err, "change one of them", "`%s %g` is no multiple of `%s %g`", whole, a, part, b);
}

static sc_status check_flags(sc_arena *arena, const sc_experiment_plan *plan, const sc_experiment *experiment,
                             sc_error *err) {
    if (sc_flag_text(&experiment->flags, TP_FLAG) || sc_flag_text(&plan->options->flags, TP_FLAG))
        return sc_refuse(err, "use `--tp N`", "`%s` is what the two runs differ in", TP_FLAG);
    for (sc_side side = SC_SIDE_SINGLE; side < SC_SIDES; side++) {
        const sc_strings *flags = &experiment->runs.items[side].flags;
        sc_engine_config config;
        if (!plan->megatron) SC_TRY(sc_engine_parse(arena, flags->items, flags->count, &config, err));
        SC_TRY(check_division(flags, "--hidden-size", "--num-attention-heads", err));
        SC_TRY(check_division(flags, "--num-attention-heads", TP_FLAG, err));
    }
    return SC_OK;
}

static sc_status blame(sc_arena *arena, const sc_experiment_options *options, const sc_experiment *experiment,
                       sc_error *err) {
    const char *place = experiment->line
                            ? sc_format(arena, "line %ld, `%s`", experiment->line, experiment->name)
                            : sc_format(arena, "`%s` at `--tp %" PRId64 "`", experiment->name, options->tp);
    const char *message = sc_format(arena, "%s: %s", place, err->message);
    (void)snprintf(err->message, sizeof err->message, "%s", message);
    if (experiment->line && !err->file[0]) {
        (void)snprintf(err->file, sizeof err->file, "%s", options->added);
        err->line = experiment->line;
    }
    return err->status;
}

static sc_status check_megatron_data(sc_arena *arena, const sc_experiment_options *options, sc_error *err) {
    if (!options->vocab_file != !options->merge_file)
        return sc_refuse(err, "give both, or neither", "`--vocab-file` and `--merge-file` go together");
    const char *prefix = options->data_path;
    const struct {
        const char *flag, *path;
    } files[] = {{"--vocab-file", options->vocab_file},
                 {"--merge-file", options->merge_file},
                 {"--data-path", prefix ? sc_format(arena, "%s.bin", prefix) : NULL},
                 {"--data-path", prefix ? sc_format(arena, "%s.idx", prefix) : NULL}};
    for (size_t i = 0; i < SC_COUNT(files); i++)
        if (files[i].path && !sc_path_exists(files[i].path))
            return sc_fail_at(err, SC_ERR_USAGE, files[i].path,
                              "correct the path, or leave the data flags out for mock data",
                              "`%s` names a file that does not exist", files[i].flag);
    return SC_OK;
}

static sc_status open_megatron(sc_arena *arena, sc_experiment_plan *plan, sc_error *err) {
    sc_megatron *megatron = SC_NEW(arena, sc_megatron, 1);
    SC_TRY(sc_megatron_open(arena, plan->options->megatron, megatron, err));
    plan->megatron = megatron;
    if (!megatron->tested)
        SC_PUSH(arena, &plan->notes,
                sc_format(arena, "Megatron-LM %s is untested; it may refuse a flag", megatron->version));
    if (!megatron->cpu_initialization_works)
        SC_PUSH(arena, &plan->notes,
                "`--use-cpu-initialization` fails on this Megatron-LM, so each layout draws its own weights");
    return check_megatron_data(arena, plan->options, err);
}

sc_status sc_experiments_plan(sc_arena *arena, const sc_experiment_options *options, sc_experiment_plan *out,
                              sc_error *err) {
    *out = (sc_experiment_plan){.options = options};
    if (options->tp < 2 || options->tp > MOST_RANKS)
        return sc_refuse(err, "try `--tp 2`, 4 or 8", "`--tp` must be from 2 to %d", MOST_RANKS);
    if (options->bf16 && options->fp16)
        return sc_refuse(err, "choose one", "`--bf16` and `--fp16` exclude each other");
    if (options->megatron) SC_TRY(open_megatron(arena, out, err));
    if (options->tp > 2)
        SC_PUSH(arena, &out->notes, "an experiment with fewer heads than ranks gets one head a rank");
    SC_TRY(sc_experiments_list(arena, options, &out->experiments, err));
    SC_EACH (sc_experiment, experiment, &out->experiments) {
        if (experiment->obstacle) {
            SC_PUSH(arena, &out->notes,
                    sc_format(arena, "`%s` is left out. %s", experiment->name, experiment->obstacle));
            continue;
        }
        add_runs(arena, out, experiment);
        if (check_flags(arena, out, experiment, err) != SC_OK) return blame(arena, options, experiment, err);
    }
    return SC_OK;
}
