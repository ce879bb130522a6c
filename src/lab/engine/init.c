#include "lab/engine/step.h"

#include "base/hash.h"
#include "lab/engine/seams.h"

/* Megatron-LM has one stream for whole tensors, and one for each rank's shards. */
enum { WHOLE_STREAM = 1, VECTOR_STREAMS, PADDING_STREAM, SHARD_STREAMS };

typedef struct {
    const sc_rank *rank;
    const sc_weight *weight;
    sc_mat block;
    int64_t first, stride;
} draw_job;

static void draw_rows(void *context, int64_t begin, int64_t end) {
    const draw_job *job = context;
    const sc_weight *weight = job->weight;
    for (int64_t row = begin; row < end; row++) {
        void *values = sc_mat_at(job->block, row, 0);
        uint64_t place = weight->first_draw + (uint64_t)(job->first + row * job->stride);
        job->rank->kernels->draw_normal(values, job->block.columns, weight->stream, place, weight->deviation);
        if (weight->mean != 0) job->rank->kernels->affine(values, job->block.columns, 1, weight->mean);
    }
}

void sc_draw_block(const sc_rank *rank, const sc_weight *weight, sc_mat block, int64_t first,
                   int64_t stride) {
    sc_spread(rank->threads, block.rows, block.columns, draw_rows,
              &(draw_job){rank, weight, block, first, stride});
}

static bool drawn_whole(const sc_engine_config *config, const sc_weight *weight) {
    return weight->vector || config->whole_init || config->without & SC_WITHOUT_INIT_BY_LAYOUT;
}

/* The rows of the whole weight that take numbers from its stream. */
static int64_t drawn_rows(const sc_engine_config *config, const sc_weight *weight) {
    if (weight->of_vocabulary && config->without & SC_WITHOUT_INIT_BY_LAYOUT) return sc_pad_vocab(config, 1);
    return weight->value.rows * (weight->cut == SC_BY_ROWS ? config->tp : 1);
}

void sc_draw_shard(const sc_rank *rank, const sc_weight *weight, int index) {
    sc_mat shard = weight->value;
    if (weight->cut == SC_WHOLE || !drawn_whole(rank->config, weight)) {
        sc_draw_block(rank, weight, shard, 0, shard.columns);
    } else if (weight->cut == SC_BY_COLUMNS) {
        sc_draw_block(rank, weight, shard, index * shard.columns, rank->tp.size * shard.columns);
    } else {
        int64_t first = index * shard.rows;
        int64_t drawn = SC_MAX(0, SC_MIN(shard.rows, drawn_rows(rank->config, weight) - first));
        sc_draw_block(rank, weight, sc_mat_rows(shard, 0, drawn), first * shard.columns, shard.columns);
        sc_weight padding = *weight;
        padding.stream = sc_hash_pair(weight->stream, PADDING_STREAM);
        sc_draw_block(rank, &padding, sc_mat_rows(shard, drawn, shard.rows - drawn),
                      (first + drawn) * shard.columns, shard.columns);
    }
}

/* Matrices take their numbers one after another, so a larger one shifts all that follow it. */
void sc_init_weights(sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    uint64_t seed = sc_mix((uint64_t)config->seed), whole_draws = 0, shard_draws = 0;
    SC_EACH (sc_weight *, each, &rank->weights) {
        sc_weight *weight = *each;
        bool whole = drawn_whole(config, weight);
        int64_t columns = weight->value.columns * (weight->cut == SC_BY_COLUMNS ? config->tp : 1);
        uint64_t draws =
            (uint64_t)(whole ? drawn_rows(config, weight) * columns : sc_mat_count(weight->value));
        if (weight->vector) {
            weight->stream = sc_hash_pair(sc_hash_pair(seed, VECTOR_STREAMS), (uint64_t)weight->id);
        } else if (config->whole_init || weight->cut == SC_WHOLE) {
            weight->stream = sc_hash_pair(seed, WHOLE_STREAM);
            weight->first_draw = whole_draws;
            whole_draws += draws;
        } else {
            weight->stream = sc_hash_pair(seed, SHARD_STREAMS + (whole ? 0 : (uint64_t)rank->tp.index));
            weight->first_draw = shard_draws;
            shard_draws += draws;
        }
        rank->seams->draw_weight(rank, weight);
    }
    sc_mat_round(rank->values, config->dtype);
}
