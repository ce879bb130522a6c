#include "check/megatron_layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MOST_RANKS = 64 };

static const char TP[] = "--tensor-model-parallel-size", PP[] = "--pipeline-model-parallel-size",
                  CP[] = "--context-parallel-size", EP[] = "--expert-model-parallel-size",
                  ETP[] = "--expert-tensor-parallel-size", SP[] = "--sequence-parallel",
                  GLOBAL_BATCH[] = "--global-batch-size", MICRO_BATCH[] = "--micro-batch-size";
/* We write these anew for the test. */
static const char *const SIZES[] = {TP, PP, SP, NULL};
/* These say how the model is cut, so one rank cannot have them. */
static const char *const PARALLEL_ONLY[] = {
    CP, EP, ETP, "--hierarchical-context-parallel-sizes", "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank", "--microbatch-group-size-per-virtual-pipeline-stage",
    "--pipeline-model-parallel-layout", "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers", "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split", "--defer-embedding-wgrad-compute",
    "--overlap-param-gather-with-optimizer-step", "--overlap-moe-expert-parallel-comm",
    "--num-distributed-optimizer-instances", "--tp-comm-overlap", "--tensor-parallel-num-weight-shards",
    "--expert-tensor-parallel-num-weight-shards",
    /* Megatron-LM refuses these without one of the above. */
    "--distribute-saved-activations", "--cp-comm-type", "--delay-wgrad-compute",
    "--ep-overlap-early-attn-memory-release", "--inference-batch-times-seqlen-threshold", NULL};
/* DeepEP and its kin need several ranks. One rank gets the plain dispatcher, which computes the same. */
static const char DISPATCHER[] = "--moe-token-dispatcher-type";
static const char *const FLEX_ONLY[] = {DISPATCHER, "--moe-enable-deepep", "--moe-flex-dispatcher-backend",
                                        NULL};

static bool is_among(const char *word, const char *const *names) {
    size_t length = strcspn(word, "=");
    while (*names && (strlen(*names) != length || strncmp(*names, word, length) != 0)) names++;
    return *names != NULL;
}

/* Leaves out the named flags and their values. */
static sc_strings without(sc_arena *arena, const sc_strings *words, const char *const *names) {
    sc_strings kept = {0};
    bool keep = true;
    SC_EACH (const char *, word, words) {
        if (sc_starts_with(*word, "--")) keep = !is_among(*word, names);
        if (keep) SC_PUSH(arena, &kept, *word);
    }
    return kept;
}

static sc_status read_size(const sc_strings *words, const char *flag, int64_t fallback, int64_t *out,
                           sc_error *err) {
    const char *text = sc_flag_text(words, flag);
    *out = fallback;
    if (!text || (sc_parse_integer(text, out) && *out >= 1 && *out <= INT32_MAX)) return SC_OK;
    return sc_refuse(err, "give it a whole number, 1 or more", "`%s` cannot be `%s`", flag, text);
}

static sc_status check_size(const char *flag, int64_t size, sc_error *err) {
    if (size >= 1 && size <= MOST_RANKS) return SC_OK;
    return sc_refuse(err, "2 shows most faults", "`%s` must be from 1 to %d, not %" PRId64, flag, MOST_RANKS,
                     size);
}

static sc_status check_multiple(const sc_strings *words, const char *flag, int64_t part, const char *why,
                                sc_error *err) {
    int64_t whole = 0;
    SC_TRY(read_size(words, flag, part, &whole, err));
    if (whole % part == 0) return SC_OK;
    return sc_refuse(err, "change that flag, or the layout",
                     "`%s %" PRId64 "` is no multiple of %" PRId64 ", %s", flag, whole, part, why);
}

static sc_status complete(sc_megatron_layout *layout, const sc_strings *words, int64_t *ranks,
                          sc_error *err) {
    int64_t cp = 1, ep = 1, etp = 1;
    if (layout->tp == SC_NOT_GIVEN) SC_TRY(read_size(words, TP, 1, &layout->tp, err));
    if (layout->pp == SC_NOT_GIVEN) SC_TRY(read_size(words, PP, 1, &layout->pp, err));
    SC_TRY(check_size("--tp", layout->tp, err));
    SC_TRY(check_size("--pp", layout->pp, err));
    SC_TRY(read_size(words, CP, 1, &cp, err));
    SC_TRY(read_size(words, EP, 1, &ep, err));
    SC_TRY(read_size(words, ETP, layout->tp, &etp, err));
    if (layout->dp == SC_NOT_GIVEN) /* experts are spread over data-parallel ranks */
        for (layout->dp = 1; layout->dp < MOST_RANKS && layout->dp * layout->tp * cp % (ep * etp);)
            layout->dp++;
    SC_TRY(check_size("--dp", layout->dp, err));
    if (layout->sp && layout->tp == 1)
        return sc_refuse(err, "add `--tp 2`",
                         "`--sp` splits the sequence between tensor-parallel ranks, and there is only one");
    layout->sp |= sc_flag_text(words, SP) != NULL;
    *ranks = layout->tp * layout->pp * layout->dp * cp;
    if (*ranks == 1)
        return sc_refuse(err, "add `--tp 2`, `--pp 2` or `--dp 2` before `--`",
                         "the test would be the reference: no parallel layout is given");
    if (*ranks > MOST_RANKS)
        return sc_refuse(err, "check a smaller one, or use `shardcheck record` on a cluster",
                         "this layout has %" PRId64 " ranks, and one machine runs at most %d", *ranks,
                         MOST_RANKS);
    return check_multiple(words, "--num-attention-heads", layout->tp, "the tensor-parallel size", err);
}

/* The flags are the user's, so an unknown version is no reason to refuse. */
static sc_status check_program(sc_arena *arena, const char *program, const char **warning, sc_error *err) {
    if (!sc_ends_with(program, ".py"))
        return sc_refuse(err,
                         "write `-- pretrain_gpt.py FLAGS...`; PYTHON names the interpreter. For "
                         "any other command, use `--ref` and `--test`",
                         "`%s` is no Python program", program);
    if (!sc_path_exists(program))
        return sc_fail_at(err, SC_ERR_USAGE, program, "give its path in your Megatron-LM checkout",
                          "there is no such program");
    const char *folder = sc_path_parent(arena, sc_path_absolute(arena, program));
    if (!sc_path_exists(sc_path_join(arena, folder, "megatron/core/package_info.py"))) return SC_OK;
    sc_megatron megatron;
    if ((sc_megatron_open(arena, folder, &megatron, NULL) != SC_OK || !megatron.tested) && megatron.version)
        *warning = sc_format(arena, "Megatron-LM %s is untested; commit d338252b and release 0.19.0 are",
                             megatron.version);
    return SC_OK;
}

static sc_text command(sc_arena *arena, int64_t ranks, const sc_strings *words) {
    sc_text text = {.arena = arena};
    sc_text_add(&text, sc_megatron_launcher(arena, ranks, words));
    SC_EACH (const char *, word, words) sc_text_printf(&text, " %s", sc_shell_quote(arena, *word));
    return text;
}

sc_status sc_megatron_commands_of(sc_arena *arena, sc_megatron_layout layout, const sc_strings *words,
                                  sc_megatron_commands *out, sc_error *err) {
    *out = (sc_megatron_commands){0};
    int64_t ranks = 1, micro_batch = 0;
    SC_TRY(check_program(arena, words->items[0], &out->warning, err));
    SC_TRY(complete(&layout, words, &ranks, err));
    SC_TRY(read_size(words, MICRO_BATCH, 1, &micro_batch, err));
    SC_TRY(check_multiple(words, GLOBAL_BATCH, micro_batch * layout.dp,
                          "the micro-batch size times the data-parallel size", err));
    sc_strings shared = without(arena, words, SIZES);
    /* Megatron-LM's default grows with the ranks, and would give the reference a smaller batch. */
    bool batch_is_given =
        sc_flag_text(words, GLOBAL_BATCH) || sc_flag_text(words, "--step-batch-size-schedule");
    if (layout.dp > 1 && sc_flag_text(words, MICRO_BATCH) && !batch_is_given) {
        SC_PUSH(arena, &shared, GLOBAL_BATCH);
        SC_PUSH(arena, &shared, sc_format(arena, "%" PRId64, micro_batch * layout.dp));
    }
    sc_strings alone = without(arena, &shared, PARALLEL_ONLY);
    if (sc_equal(sc_flag_text(words, DISPATCHER), "flex")) {
        alone = without(arena, &alone, FLEX_ONLY);
        SC_PUSH(arena, &alone, DISPATCHER);
        SC_PUSH(arena, &alone, "alltoall");
    }
    sc_text test = command(arena, ranks, &shared);
    if (layout.tp > 1) sc_text_printf(&test, " %s %" PRId64, TP, layout.tp);
    if (layout.pp > 1) sc_text_printf(&test, " %s %" PRId64, PP, layout.pp);
    if (layout.sp) sc_text_printf(&test, " %s", SP);
    out->ref = command(arena, 1, &alone).data;
    out->test = test.data;
    return SC_OK;
}

sc_status sc_megatron_explain(sc_arena *arena, sc_error *err) {
    sc_bytes output;
    const char *cause = NULL, *remedy = NULL;
    if (err->status != SC_ERR_COMMAND || sc_file_map(arena, err->file, &output, NULL) != SC_OK ||
        !sc_megatron_diagnose(arena, output, &cause, &remedy))
        return err->status;
    const char *role = sc_strndup(arena, err->message, strcspn(err->message, ":"));
    (void)snprintf(err->message, sizeof err->message, "%s: %s", role, cause);
    (void)snprintf(err->hint, sizeof err->hint, "%s", remedy);
    return err->status;
}
