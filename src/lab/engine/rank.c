#include "lab/engine/rank.h"

#include <math.h>

enum { ALIGNED_VALUES = 16, CACHE_LINE = 64 };

typedef struct {
    sc_arena *arena;
    sc_rank *rank;
    int64_t layer, offset;
} builder;

static sc_part *add_part(builder *b, const sc_part *parent, const char *name, const char *class_name) {
    sc_part *part = SC_NEW(b->arena, sc_part, 1);
    *part =
        (sc_part){.name = parent && *parent->name ? sc_format(b->arena, "%s.%s", parent->name, name) : name,
                  .class_name = class_name,
                  .id = (int)b->rank->parts.count,
                  .parent = parent ? parent->id : -1};
    SC_PUSH(b->arena, &b->rank->parts, part);
    return part;
}

static sc_part *add_dropout(builder *b, const sc_part *parent, const char *name, double rate) {
    sc_part *part = add_part(b, parent, name, "Dropout");
    part->setting_name = "p";
    part->setting = rate;
    return part;
}

/* `rows` and `columns` are those of the whole parameter. */
static sc_weight *add_weight(builder *b, const sc_part *part, const char *name, int64_t rows, int64_t columns,
                             sc_weight traits) {
    sc_weight *weight = SC_NEW(b->arena, sc_weight, 1);
    *weight = traits;
    weight->name = sc_format(b->arena, "%s.%s", part->name, name);
    weight->id = (int)b->rank->weights.count;
    weight->layer = b->layer;
    weight->offset = b->offset;
    if (traits.cut == SC_BY_ROWS) rows /= b->rank->tp.size;
    if (traits.cut == SC_BY_COLUMNS) columns /= b->rank->tp.size;
    weight->value = (sc_mat){NULL, rows, columns, columns, b->rank->storage};
    b->offset += (rows * columns + ALIGNED_VALUES - 1) / ALIGNED_VALUES * ALIGNED_VALUES;
    SC_PUSH(b->arena, &b->rank->weights, weight);
    return weight;
}

static sc_part *add_norm(builder *b, const sc_part *parent, const char *name) {
    const sc_engine_config *config = b->rank->config;
    if (config->normalization == SC_NORM_NONE) return NULL;
    bool centred = config->normalization == SC_NORM_LAYER;
    sc_part *part = add_part(b, parent, name, centred ? "LayerNorm" : "RMSNorm");
    part->setting_name = "eps";
    part->setting = config->norm_epsilon;
    sc_weight traits = {.vector = true, .of_norm = true, .sees_own_tokens = true, .mean = 1};
    part->weight = add_weight(b, part, "weight", 1, config->hidden, traits);
    traits.mean = 0;
    traits.deviation = config->init_bias_std;
    if (centred) part->bias = add_weight(b, part, "bias", 1, config->hidden, traits);
    return part;
}

static sc_part *add_column_linear(builder *b, const sc_part *parent, const char *name, int64_t outputs,
                                  bool fused) {
    const sc_engine_config *config = b->rank->config;
    sc_part *part = add_part(b, parent, name, "ColumnParallelLinear");
    part->weight = add_weight(b, part, "weight", outputs, config->hidden,
                              (sc_weight){.cut = SC_BY_ROWS, .fused = fused, .deviation = config->init_std});
    sc_weight bias = {
        .cut = SC_BY_COLUMNS, .vector = true, .fused = fused, .deviation = config->init_bias_std};
    if (!config->no_bias) part->bias = add_weight(b, part, "bias", 1, outputs, bias);
    return part;
}

static sc_part *add_row_linear(builder *b, const sc_part *parent, const char *name, int64_t inputs) {
    const sc_engine_config *config = b->rank->config;
    sc_part *part = add_part(b, parent, name, "RowParallelLinear");
    double deviation = config->init_std / sqrt(2 * (double)config->layers);
    part->weight = add_weight(b, part, "weight", config->hidden, inputs,
                              (sc_weight){.cut = SC_BY_COLUMNS, .deviation = deviation});
    sc_weight bias = {.vector = true, .sees_own_tokens = true, .deviation = config->init_bias_std};
    if (!config->no_bias) part->bias = add_weight(b, part, "bias", 1, config->hidden, bias);
    return part;
}

static void add_layer(builder *b, sc_layer *layer) {
    const sc_engine_config *config = b->rank->config;
    const char *name = sc_format(b->arena, "layers.%lld", (long long)b->layer);
    layer->part = add_part(b, b->rank->model.decoder, name, "TransformerLayer");

    sc_branch *attention = &layer->attention, *mlp = &layer->mlp;
    attention->norm.part = add_norm(b, layer->part, "input_layernorm");
    attention->part = add_part(b, layer->part, "self_attention", "SelfAttention");
    attention->up = add_column_linear(b, attention->part, "linear_qkv", 3 * config->hidden, true);
    attention->core = add_part(b, attention->part, "core_attention",
                               config->linear_attention ? "LinearAttention" : "DotProductAttention");
    attention->core->setting_name = "attention_dropout";
    attention->core->setting = config->attention_dropout;
    attention->down = add_row_linear(b, attention->part, "linear_proj", config->hidden);
    attention->dropout = add_dropout(b, layer->part, "self_attention_dropout", config->hidden_dropout);

    mlp->norm.part = add_norm(b, layer->part, "pre_mlp_layernorm");
    mlp->part = add_part(b, layer->part, "mlp", "MLP");
    mlp->up = add_column_linear(b, mlp->part, "linear_fc1", config->ffn_hidden, false);
    mlp->core = add_part(b, mlp->part, "activation", "GELU");
    mlp->down = add_row_linear(b, mlp->part, "linear_fc2", config->ffn_hidden);
    mlp->dropout = add_dropout(b, layer->part, "mlp_dropout", config->hidden_dropout);
}

static int64_t largest_power_of_two_in(int64_t number) { return number & -number; }

/* An exact sum has as many terms as the widest layout that the model allows has ranks. */
static void count_terms(sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    rank->terms = rank->token_terms = 1;
    if (!config->exact) return;
    int64_t terms = largest_power_of_two_in(config->heads | config->ffn_hidden | config->padded_vocab);
    rank->terms = terms / config->tp;
    rank->token_terms = largest_power_of_two_in(terms | config->sequence);
    if (config->sequence_parallel) rank->token_terms /= config->tp;
}

void sc_rank_declare(sc_arena *arena, sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    rank->storage = config->dtype == SC_F64 ? SC_F64 : SC_F32;
    rank->kernels = sc_engine_kernels_for(rank->storage);
    rank->batch_count = config->global_batch / config->micro_batch / config->dp;
    count_terms(rank);

    builder b = {.arena = arena, .rank = rank, .layer = SC_NO_LAYER};
    sc_model *model = &rank->model;
    sc_weight table = {.cut = SC_BY_ROWS, .of_vocabulary = true, .deviation = config->init_std};
    model->root = add_part(&b, NULL, "", "GPTModel");
    model->embedding = add_part(&b, model->root, "embedding", "LanguageModelEmbedding");
    model->words = add_part(&b, model->embedding, "word_embeddings", "VocabParallelEmbedding");
    model->words->weight =
        add_weight(&b, model->words, "weight", config->padded_vocab, config->hidden, table);
    if (config->positions == SC_POSITIONS_LEARNED) {
        model->positions = add_part(&b, model->embedding, "position_embeddings", "Embedding");
        model->positions->weight = add_weight(&b, model->positions, "weight", config->max_positions,
                                              config->hidden, (sc_weight){.deviation = config->init_std});
    }
    model->dropout = add_dropout(&b, model->embedding, "embedding_dropout", config->hidden_dropout);
    model->decoder = add_part(&b, model->root, "decoder", "TransformerBlock");
    model->layers = SC_NEW(arena, sc_layer, config->layers);
    for (b.layer = 0; b.layer < config->layers; b.layer++) add_layer(&b, &model->layers[b.layer]);
    b.layer = SC_NO_LAYER;
    model->final_norm.part = add_norm(&b, model->decoder, "final_layernorm");
    model->output = add_part(&b, model->root, "output_layer", "ColumnParallelLinear");
    model->output->weight =
        config->untied ? add_weight(&b, model->output, "weight", config->padded_vocab, config->hidden, table)
                       : model->words->weight;

    int64_t shard = config->padded_vocab / config->tp;
    int64_t live =
        config->without & SC_WITHOUT_VOCAB_PADDING ? sc_pad_vocab(config, 1) : config->padded_vocab;
    model->live_logits = SC_MAX(0, SC_MIN(shard, live - shard * rank->tp.index));
    rank->values = (sc_mat){NULL, 1, b.offset, b.offset, rank->storage};
}

/* Sizes are counted in a double, which cannot overflow however large a model is asked for. */
typedef struct {
    char *memory;
    double used;
    sc_dtype storage;
} dealer;

static void *deal_bytes(dealer *d, double bytes) {
    char *start = d->memory ? d->memory + (size_t)d->used : NULL;
    d->used += ceil(bytes / CACHE_LINE) * CACHE_LINE;
    return start;
}

static sc_mat deal(dealer *d, int64_t rows, int64_t columns) {
    char *data = deal_bytes(d, (double)rows * (double)columns * (double)sc_dtypes[d->storage].size);
    return (sc_mat){data, rows, columns, columns, d->storage};
}

static sc_mat within(sc_mat flat, const sc_weight *weight) {
    return sc_mat_shaped(sc_mat_columns(flat, weight->offset, 0), weight->value.rows, weight->value.columns);
}

static void place_weights(sc_rank *rank, dealer *d) {
    const sc_engine_config *config = rank->config;
    int64_t count = rank->values.columns,
            updated = config->sharded_optimizer ? count / config->dp + 1 : count;
    rank->values = deal(d, 1, count);
    rank->masters = config->dtype == rank->storage ? rank->values : deal(d, 1, count);
    rank->grads = deal(d, 1, count);
    rank->earlier_grads = deal(d, config->fault || (config->exact && rank->batch_count > 1), count);
    rank->first_moments = deal(d, 1, updated);
    rank->second_moments = deal(d, 1, config->optimizer == SC_OPTIMIZER_ADAM ? updated : 0);
    if (!d->memory) return;
    SC_EACH (sc_weight *, each, &rank->weights) {
        sc_weight *weight = *each;
        weight->value = within(rank->values, weight);
        weight->grad = within(rank->grads, weight);
    }
}

static void place_norm(sc_norm *norm, dealer *d, int64_t tokens, int64_t own, int64_t width) {
    norm->input = deal(d, own, width);
    norm->moments = deal(d, own, 2);
    norm->output = deal(d, tokens, width);
}

static void place_activations(sc_rank *rank, dealer *d) {
    const sc_engine_config *config = rank->config;
    int64_t tokens = config->sequence * config->micro_batch, width = config->hidden;
    int64_t own = config->sequence_parallel ? tokens / config->tp : tokens;
    int64_t heads_width = width / config->tp, ffn_width = config->ffn_hidden / config->tp;
    int64_t queries = config->layers ? tokens * (config->heads / config->tp) : 0;
    sc_model *model = &rank->model;
    for (sc_layer *layer = model->layers; layer < model->layers + config->layers; layer++) {
        place_norm(&layer->attention.norm, d, tokens, own, width);
        layer->attention.core_input = deal(d, tokens, 3 * heads_width);
        layer->attention.probabilities = deal(d, queries, config->sequence);
        layer->attention.core_output = deal(d, tokens, heads_width);
        place_norm(&layer->mlp.norm, d, tokens, own, width);
        layer->mlp.core_input = deal(d, tokens, ffn_width);
        layer->mlp.core_output = deal(d, tokens, ffn_width);
    }
    place_norm(&model->final_norm, d, tokens, own, width);
    model->logits = deal(d, tokens, config->padded_vocab / config->tp);
    model->loss_terms = deal(d, SC_LOSS_TERMS, tokens);
    model->largest = deal(d, 1, tokens);

    sc_scratch *scratch = &rank->scratch;
    scratch->tokens = deal(d, tokens, width);
    scratch->stream_grad = deal(d, own, width);
    scratch->kept_grad = deal(d, own, width);
    scratch->norm_grad = deal(d, own, width);
    scratch->norm_terms = deal(d, own, width);
    scratch->core_input_grad = deal(d, tokens, 3 * heads_width);
    scratch->core_output_grad = deal(d, tokens, SC_MAX(heads_width, ffn_width));
    scratch->scores = deal(d, queries, config->sequence);
    int64_t levels = (int64_t)log2((double)(rank->terms * config->tp));
    scratch->subtotals = deal(d, levels * tokens, SC_MAX(width, SC_LOSS_TERMS));
    scratch->pieces = deal(d, SC_LONG_SUM_PIECES * tokens, width);
}

static void place_batches(sc_rank *rank, dealer *d) {
    const sc_engine_config *config = rank->config;
    int64_t tokens = config->sequence * config->micro_batch;
    int64_t slots = SC_MAX(rank->batch_count * config->dp, rank->terms * config->tp + 1);
    rank->slots = deal_bytes(d, (double)slots * sizeof(double));
    rank->sample = deal_bytes(d, (double)(config->sequence + 1) * sizeof(int64_t));
    rank->batches = deal_bytes(d, (double)rank->batch_count * sizeof(sc_batch));
    int64_t *ids = deal_bytes(d, 2 * (double)rank->batch_count * (double)tokens * sizeof(int64_t));
    for (int64_t i = 0; d->memory && i < rank->batch_count; i++, ids += 2 * tokens)
        rank->batches[i] = (sc_batch){.tokens = ids, .labels = ids + tokens, .index = i};
}

double sc_rank_place(sc_rank *rank, char *memory) {
    dealer d = {.storage = rank->storage};
    d.memory = memory;
    place_weights(rank, &d);
    place_activations(rank, &d);
    place_batches(rank, &d);
    return d.used;
}
