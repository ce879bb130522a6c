/* What the logged settings say about why two runs differ. */
#include <inttypes.h>
#include <string.h>

#include "logs/formats/settings.h"
#include "logs/judge/facts.h"

enum { MOST_LISTED = 6 };

typedef struct {
    sc_arena *arena;
    const sc_log *ref, *test;
    sc_log_facts *facts;
    sc_text layout, schedule;
    size_t layout_count;
    bool same_start, rate_explained;
} comparison;

SC_PRINTF(5, 6)
static sc_log_difference *add_cause(comparison *c, sc_kind kind, sc_phase phase, const char *next,
                                    const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *what = sc_vformat(c->arena, format, arguments);
    va_end(arguments);
    int64_t step = c->facts->series.resumed ? c->facts->series.points[0].step : 1;
    sc_finding *finding = sc_find(&(sc_findings){c->arena}, SC_JOBS_DIFFER,
                                  kind ? kind : SC_KIND_HIDDEN_DEFAULT, NULL, step, phase, "%s", what);
    if (next) finding->next = next;
    int64_t onset = phase == SC_PHASE_UPDATE ? sc_onset(2, false) : sc_onset(1, phase == SC_PHASE_GRAD);
    SC_PUSH(c->arena, &c->facts->causes, (sc_log_difference){*finding, onset});
    return &c->facts->causes.items[c->facts->causes.count - 1];
}

static bool differs(const comparison *c, const char *name) {
    const sc_log_setting *ref = sc_log_setting_named(c->ref, name),
                         *test = sc_log_setting_named(c->test, name);
    return ref && test && !sc_settings_agree(ref, test);
}

/* Of a setting that both runs share. One log may have lost its line. */
static double shared_number(const comparison *c, const char *name, double fallback) {
    return sc_log_setting_number(c->ref, name, sc_log_setting_number(c->test, name, fallback));
}

static bool is_megatron(const comparison *c) {
    return c->ref->all_settings && c->test->all_settings && !sc_equal(c->test->format, "nemo") &&
           !sc_equal(c->test->format, "neox");
}

static const char *describe(const comparison *c, const sc_log_setting *ref, const sc_log_setting *test) {
    const char *before = sc_setting_shown(ref), *after = sc_setting_shown(test);
    if (!before || !after) return sc_format(c->arena, "`%s` differs", ref->name);
    return sc_format(c->arena, "`%s` is %s in the reference and %s in the test", ref->name, before, after);
}

static const char *remedy(const comparison *c, const sc_log_setting *ref) {
    const char *value = sc_setting_shown(ref);
    double number = 0;
    if (!value || !sc_parse_double(value, &number) || !is_megatron(c))
        return sc_format(c->arena, "give `%s` the same value in both runs", ref->name);
    char *flag = sc_strdup(c->arena, ref->name);
    for (char *at = strchr(flag, '_'); at; at = strchr(at, '_')) *at = '-';
    return sc_format(c->arena, "run the test with `--%s %s`", flag, value);
}

static void list_difference(sc_text *list, const sc_log_setting *ref, const sc_log_setting *test) {
    const char *before = sc_setting_shown(ref), *after = sc_setting_shown(test);
    sc_text_printf(list, "%s%s", list->size ? ", " : "", ref->name);
    if (before && after) sc_text_printf(list, " %s -> %s", before, after);
}

/* Megatron-LM's output says when it has loaded a checkpoint. Often `--load` names a folder that is still
 * empty. */
static bool started_afresh(const sc_log *log) {
    return sc_equal(log->format, "megatron") && log->all_settings && !log->loaded_checkpoint;
}

static void compare_known(comparison *c, const sc_log_setting *ref, const sc_log_setting *test) {
    sc_known_setting known = sc_setting_known(sc_bytes_of(ref->name));
    bool is_seed = sc_ends_with(ref->name, "seed"), is_input = known.kind;
    sc_phase first_phase = is_seed ? SC_PHASE_INIT : SC_PHASE_FORWARD;
    const char *what = describe(c, ref, test), *next = remedy(c, ref);
    switch (known.effect) {
    case SC_ACTS_LAYOUT:
        if (c->layout_count++ < MOST_LISTED) list_difference(&c->layout, ref, test);
        break;
    case SC_ACTS_SCHEDULE: list_difference(&c->schedule, ref, test); break;
    case SC_ACTS_SOURCE:
        if (sc_equal(ref->name, "load") && started_afresh(c->ref) && started_afresh(c->test)) break;
        if (!c->same_start)
            add_cause(c, known.kind, is_input ? SC_PHASE_INPUT : SC_PHASE_INIT, next, "%s", what)
                ->may_be_idle = true;
        break;
    case SC_ACTS_AT_ONCE:
        /* Outside a dump of the arguments a name may mean something else, such as one rank's heads. */
        if (!ref->certain && !is_seed && !is_input && c->same_start) break;
        add_cause(c, known.kind, is_input ? SC_PHASE_INPUT : first_phase, next, "%s", what)->redraw = is_seed;
        break;
    case SC_ACTS_BACKWARD: add_cause(c, known.kind, SC_PHASE_GRAD, next, "%s", what); break;
    case SC_ACTS_UPDATE:
        c->rate_explained |= sc_equal(ref->name, "lr");
        add_cause(c, known.kind, SC_PHASE_UPDATE, next, "%s", what)->may_be_idle =
            !ref->certain && sc_equal(ref->name, "optimizer"); /* it may name a wrapper */
        break;
    default: break;
    }
}

static void compare_each(comparison *c) {
    SC_EACH (sc_log_setting *, ref, &c->ref->settings) {
        const sc_log_setting *test = sc_table_get(&c->test->settings_by_key, (*ref)->key);
        if (!test || sc_settings_agree(*ref, test)) continue;
        if ((*ref)->name)
            compare_known(c, *ref, test);
        else
            c->facts->unknown_differences++;
    }
    if (c->layout_count > MOST_LISTED)
        sc_text_printf(&c->layout, " and %zu more", c->layout_count - MOST_LISTED);
    c->facts->layout = c->layout.data;
}

/* Megatron-LM pads to a multiple of this flag times the tensor-parallel size, so the smaller run can be
 * padded alike. */
static const char *padding_remedy(const comparison *c, const sc_log *smaller, const sc_log *larger) {
    double ranks = sc_log_setting_number(smaller, "tensor_model_parallel_size", NAN),
           size = sc_log_setting_number(larger, "padded_vocab_size", NAN);
    double multiple = sc_log_setting_number(larger, "make_vocab_size_divisible_by", NAN) *
                      sc_log_setting_number(larger, "tensor_model_parallel_size", NAN);
    double flag = fmod(multiple, ranks) == 0 ? multiple / ranks : size / ranks;
    if (flag != floor(flag)) return NULL;
    return sc_format(c->arena,
                     "run the %s with `--make-vocab-size-divisible-by %.0f`, so that both have %.0f rows",
                     smaller == c->ref ? "reference" : "test", flag, size);
}

/* Equal logits, as from weights that are 0, give a loss of exactly ln(rows). NaN for any other loss. */
static double rows_of_loss(double loss, double slack) {
    static const double unpadded[] = {30522, 32001, 50257, 50277, 250002}; /* of common tokenizers */
    double rows = exp(loss), tolerance = rows * (slack + FLOAT_NOISE) / 2;
    double padded = round(rows / PADDING_UNIT) * PADDING_UNIT;
    if (tolerance > PADDING_UNIT / CLEARLY) return NAN;
    for (size_t i = 0; i < SC_COUNT(unpadded); i++)
        if (fabs(rows - unpadded[i]) <= tolerance) return unpadded[i];
    return fabs(rows - padded) <= tolerance ? padded : NAN;
}

/* Whether `larger` is the next multiple of the unit times some tensor-parallel size. */
static bool pads_to(double smaller, double larger) {
    for (int ranks = 1; ranks <= 2 * PADDING_UNIT && larger < smaller * (1 + MOST_PADDING); ranks++)
        if (larger > smaller && ceil(smaller / (PADDING_UNIT * ranks)) * PADDING_UNIT * ranks == larger)
            return true;
    return false;
}

static void find_padding_in_losses(comparison *c) {
    const sc_log_point *first = sc_first_loss(&c->facts->series);
    if (!first) return;
    double ref = rows_of_loss(first->loss.ref, first->loss.slack),
           test = rows_of_loss(first->loss.test, first->loss.slack);
    if (!pads_to(ref, test) && !pads_to(test, ref)) return;
    c->facts->padding_gap = log(test / ref);
    add_cause(c, SC_KIND_VOCAB_PADDING, SC_PHASE_INIT, NULL,
              "the losses are ln %.0f in the reference and ln %.0f in the test: the vocabulary is padded to "
              "two sizes, so they are two models",
              ref, test)
        ->redraw = true;
}

static void compare_padding(comparison *c) {
    double ref = sc_log_setting_number(c->ref, "padded_vocab_size", NAN),
           test = sc_log_setting_number(c->test, "padded_vocab_size", NAN);
    if (!(ref > 0 && test > 0)) find_padding_in_losses(c);
    if (!(ref > 0 && test > 0) || !differs(c, "padded_vocab_size") || differs(c, "vocab_size") ||
        differs(c, "tokenizer_type"))
        return;
    c->facts->padding_gap = log(test / ref);
    const char *next = ref < test ? padding_remedy(c, c->ref, c->test) : padding_remedy(c, c->test, c->ref);
    add_cause(c, SC_KIND_VOCAB_PADDING, SC_PHASE_INIT, next,
              "the vocabulary is padded to %.0f rows in the reference and %.0f in the test, so "
              "they are two models",
              ref, test)
        ->redraw = true;
}

static void compare_precision(comparison *c) {
    const sc_log_precision *ref = sc_precision_of(c->ref), *test = sc_precision_of(c->test);
    if (ref && test && ref != test)
        add_cause(c, SC_KIND_PRECISION_FLAGS, SC_PHASE_FORWARD, NULL,
                  "the reference computes in %s and the test in %s", ref->name, test->name);
}

static void compare_rates(comparison *c) {
    const sc_log_series *series = &c->facts->series;
    const sc_log_point *at = series->rate.at;
    const char *settings = c->schedule.data;
    if (at && !c->rate_explained) {
        const char *next = settings ? "give both runs the same schedule" : NULL;
        sc_log_difference *cause = add_cause(
            c, settings ? SC_KIND_HIDDEN_DEFAULT : SC_KIND_LR_SCHEDULE_BY_WORLD, SC_PHASE_UPDATE, next,
            "the learning rate at step %" PRId64 " is %.4g in the reference and %.4g in the test%s", at->step,
            series->rate.ref, series->rate.test, settings ? sc_format(c->arena, " (%s)", settings) : "");
        cause->finding.step = at->step;
        /* It may have differed since the line before. */
        cause->onset = sc_onset(at == series->points ? 2 : SC_MAX((at - 1)->age + 1, 2), false);
    } else if (settings && !series->rate.compared) {
        add_cause(c, SC_KIND_HIDDEN_DEFAULT, SC_PHASE_UPDATE, "give both runs the same schedule",
                  "the schedule differs (%s)", settings)
            ->may_be_idle = true;
    }
}

static bool any_differs(const comparison *c, const char *const *names) {
    for (; *names; names++)
        if (differs(c, *names)) return true;
    return false;
}

static bool does_as_one_rank(const sc_log *log, const char *cause) {
    const char *without = sc_log_setting_text(log, "without");
    return without && (strstr(without, cause) || sc_log_setting_number(log, "world_size", 0) == 1);
}

/* The built-in engine can be told to do as one rank does: `--without CAUSE`. */
static bool removed(const comparison *c, const char *cause) {
    return does_as_one_rank(c->ref, cause) && does_as_one_rank(c->test, cause);
}

/* Equal settings that draw other weights in each layout. */
static void compare_initialisation(comparison *c) {
    const sc_log_point *first = sc_first_loss(&c->facts->series);
    bool norms_part = first && sc_pair_finite(&first->norm) &&
                      sc_pair_relative_gap(&first->norm) > c->facts->limits.norm * SAME_NORM;
    bool loaded = c->ref->loaded_checkpoint && c->test->loaded_checkpoint,
         known = c->ref->all_settings && c->test->all_settings;
    bool identical = first && sc_pair_gap(&first->loss) <= IDENTICAL * fabs(first->loss.ref) &&
                     first->loss.slack < IDENTICAL_DIGITS;
    if (loaded || !known || identical || (c->same_start && !norms_part) ||
        shared_number(c, "init_method_std", 1) == 0)
        return;
    static const char *const stages[] = {"pipeline_model_parallel_size",
                                         "virtual_pipeline_model_parallel_size",
                                         "num_layers_per_virtual_pipeline_stage", NULL};
    const char *from_checkpoint =
        "start both runs from one checkpoint (Megatron-LM: `--load DIR --finetune`)";
    const char *on_cpu = "add `--use-cpu-initialization` to both runs, or start both from one checkpoint";
    const char *what = NULL, *next = from_checkpoint;
    if (any_differs(c, stages))
        what = "each pipeline stage draws its weights from its own seed, so another pipeline layout starts "
               "from other weights";
    else if (differs(c, "expert_model_parallel_size"))
        what = "each rank draws its own experts, so another expert-parallel size starts from other weights";
    else if (differs(c, "use_cpu_initialization"))
        what = "one run draws its weights on the CPU and the other on the GPU";
    else if (differs(c, "tensor_model_parallel_size") && shared_number(c, "use_cpu_initialization", 0) == 0)
        what = "the weights are drawn on the GPU, shard by shard, so another tensor-parallel size starts "
               "from other weights";
    if (!what || (removed(c, "init_by_layout") && !differs(c, "use_cpu_initialization"))) return;
    if (!any_differs(c, stages) && !differs(c, "expert_model_parallel_size") && is_megatron(c)) next = on_cpu;
    add_cause(c, SC_KIND_INIT_BY_LAYOUT, SC_PHASE_INIT, next, "%s", what)->redraw = true;
}

static bool first_two_losses_match(const sc_log_series *series) {
    for (size_t i = 0; i < SC_MIN(series->count, 2); i++) {
        const sc_log_pair *loss = &series->points[i].loss;
        if (!sc_pair_finite(loss) || sc_pair_gap(loss) > IDENTICAL * fabs(loss->ref)) return false;
    }
    return true;
}

/* Equal settings that draw other masks or samples in each layout. Equal losses show that they did not. */
static void compare_streams(comparison *c) {
    static const char *const splits[] = {"tensor_model_parallel_size",
                                         "pipeline_model_parallel_size",
                                         "context_parallel_size",
                                         "data_parallel_size",
                                         "data_parallel_shard_size",
                                         "sequence_parallel",
                                         "micro_batch_size",
                                         "world_size",
                                         "transformer_impl",
                                         "attention_backend",
                                         "use_flash_attn",
                                         NULL};
    if (first_two_losses_match(&c->facts->series)) return;
    double rate = fmax(shared_number(c, "hidden_dropout", 0), shared_number(c, "attention_dropout", 0));
    if (rate > 0 && any_differs(c, splits) && !differs(c, "hidden_dropout") &&
        !differs(c, "attention_dropout") && !removed(c, "dropout_streams")) {
        const char *next = is_megatron(c) ? "run both with `--hidden-dropout 0 --attention-dropout 0`"
                                          : "set dropout to 0 in both runs";
        add_cause(c, SC_KIND_DROPOUT_STREAMS, SC_PHASE_FORWARD, next,
                  "dropout is %g, and each layout draws other masks", rate)
            ->redraw = true;
    }
    bool batches_split = differs(c, "data_parallel_size") || differs(c, "micro_batch_size");
    if (batches_split && !c->same_start && sc_equal(sc_log_setting_text(c->ref, "dataloader_type"), "cyclic"))
        add_cause(c, SC_KIND_DATA_ORDER, SC_PHASE_INPUT, "run both with `--dataloader-type single`",
                  "the cyclic loader deals samples by rank, so each layout sees other batches")
            ->redraw = true;
    bool uneven =
        shared_number(c, "eod_mask_loss", 0) != 0 && shared_number(c, "calculate_per_token_loss", 0) == 0;
    if (differs(c, "micro_batch_size") && (uneven || shared_number(c, "moe_aux_loss_coeff", 0) > 0))
        c->facts->doubt =
            "with masked tokens or a balancing loss, the micro-batch size changes the mathematics";
}

static void find_doubts(comparison *c) {
    sc_log_facts *setup = c->facts;
    size_t unknown = setup->unknown_differences;
    if (unknown)
        setup->doubt = sc_format(c->arena, "%zu setting%s that shardcheck does not know differ%s", unknown,
                                 unknown == 1 ? "" : "s", unknown == 1 ? "s" : "");
    if (!c->ref->settings.count || !c->test->settings.count || sc_equal(c->ref->path, c->test->path))
        setup->start_doubt = "there is no configuration to read";
    else if (!c->ref->all_settings || !c->test->all_settings)
        setup->start_doubt = "the logs give only part of their configuration";
    else if (c->ref->loaded_checkpoint != c->test->loaded_checkpoint)
        setup->start_doubt = "only one run loaded a checkpoint";
    else if (differs(c, "train_iters") || differs(c, "train_samples"))
        setup->start_doubt = "the length of the run differs, which can shuffle the data anew";
    else if (differs(c, "transformer_impl") || differs(c, "deepspeed"))
        setup->start_doubt = "the runs build their layers with different libraries";
}

void sc_find_log_causes(sc_log_facts *facts) {
    comparison c = {facts->arena,
                    facts->series.ref,
                    facts->series.test,
                    facts,
                    .layout.arena = facts->arena,
                    .schedule.arena = facts->arena,
                    .same_start = sc_same_start(facts)};
    compare_padding(&c);
    compare_each(&c);
    compare_precision(&c);
    compare_initialisation(&c);
    compare_streams(&c);
    compare_rates(&c);
    find_doubts(&c);
    sc_log_difference *causes = facts->causes.items;
    for (size_t i = 1; i < facts->causes.count; i++)
        for (size_t j = i; j && causes[j].onset < causes[j - 1].onset; j--) {
            sc_log_difference later = causes[j - 1];
            causes[j - 1] = causes[j];
            causes[j] = later;
        }
}
