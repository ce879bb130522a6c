#include "lab/engine/data.h"

#include <math.h>

#include "base/hash.h"

enum { GPT2_VOCAB = 50257, BYTE_VOCAB = 256 };

/* An index is this mark, a version (8 bytes), a type code (1), the counts of sequences and of documents (8
 * each), then a length (4) and an offset (8) for each sequence, and a start (8) for each document. */
static const char index_mark[9] = "MMIDIDX\0";
enum { VERSION_AT = 9, TYPE_AT = 17, SEQUENCES_AT = 18, DOCUMENTS_AT = 26, INDEX_HEADER = 34 };

static const char remake_hint[] = "make the files again with Megatron-LM's `tools/preprocess_data.py`";

static int64_t token_at(const sc_corpus *corpus, int64_t place) {
    int64_t token = (int64_t)sc_load(corpus->tokens.data, corpus->token_type, place);
    return corpus->token_type == SC_I16 ? token & 0xffff : token;
}

static sc_status read_index(const char *path, sc_bytes index, sc_corpus *corpus, int64_t *tokens,
                            sc_error *err) {
    static const struct {
        int code;
        sc_dtype type;
    } types[] = {{1, SC_U8}, {2, SC_I8}, {3, SC_I16}, {4, SC_I32}, {5, SC_I64}, {8, SC_I16}};
    sc_diag diag = {.file = path, .hint = remake_hint};
    if (index.size < INDEX_HEADER || memcmp(index.data, index_mark, sizeof index_mark) != 0)
        return sc_fail(err, SC_ERR_FORMAT, &diag, "`--data-path`: this is not a Megatron-LM index");
    if (sc_load(index.data + VERSION_AT, SC_I64, 0) != 1)
        return sc_fail(err, SC_ERR_FORMAT, &diag, "`--data-path`: the index is not of version 1");
    size_t row = 0;
    while (row < SC_COUNT(types) && types[row].code != index.data[TYPE_AT]) row++;
    if (row == SC_COUNT(types))
        return sc_fail(err, SC_ERR_FORMAT, &diag,
                       "`--data-path`: the index says that the tokens are not integers");
    corpus->token_type = types[row].type;
    double sequences = sc_load(index.data + SEQUENCES_AT, SC_I64, 0);
    double documents = sc_load(index.data + DOCUMENTS_AT, SC_I64, 0);
    if (sequences < 0 || documents < 0 || INDEX_HEADER + 12 * sequences + 8 * documents > (double)index.size)
        return sc_fail(err, SC_ERR_FORMAT, &diag, "`--data-path`: the index is cut short");
    for (int64_t i = 0; i < (int64_t)sequences; i++) {
        int64_t length = (int64_t)sc_load(index.data + INDEX_HEADER, SC_I32, i);
        if (length < 0)
            return sc_fail(err, SC_ERR_FORMAT, &diag, "`--data-path`: sequence %lld has a negative length",
                           (long long)i);
        *tokens += length;
    }
    return SC_OK;
}

static sc_status open_indexed(sc_arena *arena, const char *prefix, sc_corpus *corpus, sc_error *err) {
    const char *index_path = sc_format(arena, "%s.idx", prefix), *path = sc_format(arena, "%s.bin", prefix);
    sc_bytes index = {0};
    int64_t tokens = 0;
    SC_TRY(sc_file_map(arena, index_path, &index, err));
    SC_TRY(read_index(index_path, index, corpus, &tokens, err));
    SC_TRY(sc_file_map(arena, path, &corpus->tokens, err));
    double expected = (double)tokens * (double)sc_dtypes[corpus->token_type].size;
    if (expected != (double)corpus->tokens.size)
        return sc_fail_at(err, SC_ERR_FORMAT, path, remake_hint,
                          "`--data-path`: the file has %zu bytes, but its index describes %.0f",
                          corpus->tokens.size, expected);
    if (!corpus->vocab) corpus->vocab = GPT2_VOCAB;
    corpus->end_of_document = corpus->vocab - 1;
    corpus->description = "tokens in Megatron-LM's indexed format";
    return SC_OK;
}

static sc_status open_text(sc_arena *arena, const char *path, sc_corpus *corpus, sc_error *err) {
    if (!sc_path_exists(path) || sc_is_folder(path))
        return sc_fail_at(err, SC_ERR_IO, path,
                          "give a text file or the prefix of a `.bin` and `.idx` pair, or leave "
                          "the flag out to train on synthetic tokens",
                          "`--data-path` names no file");
    SC_TRY(sc_file_map(arena, path, &corpus->tokens, err));
    if (!corpus->vocab) corpus->vocab = BYTE_VOCAB;
    corpus->token_type = SC_U8;
    corpus->end_of_document = '\n';
    corpus->description = "the bytes of a text file";
    return SC_OK;
}

static sc_status open_file(sc_arena *arena, const char *path, sc_corpus *corpus, sc_error *err) {
    if (sc_ends_with(path, ".bin") || sc_ends_with(path, ".idx"))
        return open_indexed(arena, sc_strndup(arena, path, strlen(path) - strlen(".bin")), corpus, err);
    if (sc_path_exists(sc_format(arena, "%s.idx", path)) || sc_path_exists(sc_format(arena, "%s.bin", path)))
        return open_indexed(arena, path, corpus, err);
    return open_text(arena, path, corpus, err);
}

static sc_status read_split(const char *text, double *shares, sc_error *err) {
    const char *next = text;
    double total = 0;
    for (int set = 0; set < SC_SET_COUNT && *next; set++) {
        size_t length = sc_scan_double(next, strlen(next), &shares[set]);
        if (!length || shares[set] < 0) break;
        total += shares[set];
        next += length + (next[length] == ',' || next[length] == '/');
    }
    if (*next || !isfinite(total) || shares[SC_TRAIN_SET] <= 0)
        return sc_refuse(err, "write it like `--split 949,50,1`",
                         "`--split %s` is not the shares of the training, validation and test sets", text);
    for (int set = 0; set < SC_SET_COUNT; set++) shares[set] /= total;
    return SC_OK;
}

static int64_t sample_count(const sc_corpus *corpus, sc_data_set set, int64_t sequence) {
    return (corpus->bounds[set + 1] - corpus->bounds[set] - 1) / sequence;
}

/* Each pass over a set takes its samples in a new order. A Feistel network permutes the numbers below a
 * power of four, and is applied again until the result is a sample: no table, however large the data. */
static int64_t sample_start(const sc_engine_config *config, const sc_corpus *corpus, sc_data_set set,
                            int64_t number) {
    uint64_t count = (uint64_t)sample_count(corpus, set, config->sequence), place = (uint64_t)number % count;
    uint64_t key = sc_hash_pair((uint64_t)config->seed, (uint64_t)number / count);
    unsigned half = 1;
    while (count >> half >> half) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        for (uint64_t round = 0; round < 4; round++)
            place =
                (place & mask) << half | ((place >> half ^ sc_hash_pair(key + round, place & mask)) & mask);
    } while (place >= count);
    return corpus->bounds[set] + (int64_t)place * config->sequence;
}

/* Reads only the samples that the job will use, since the file may be far larger than they are. */
static sc_status check_tokens(const sc_engine_config *config, const sc_corpus *corpus, sc_data_set set,
                              sc_error *err) {
    int64_t evaluations = set == SC_TEST_SET ? 1 : config->iterations / config->eval_interval + 1;
    double batches = set == SC_TRAIN_SET ? (double)config->iterations
                                         : (double)evaluations * (double)config->eval_iterations;
    double used =
        fmin(batches * (double)config->global_batch, (double)sample_count(corpus, set, config->sequence));
    for (int64_t number = 0; number < (int64_t)used; number++) {
        int64_t start = sample_start(config, corpus, set, number);
        for (int64_t place = start; place <= start + config->sequence; place++) {
            int64_t token = token_at(corpus, place);
            if (token >= 0 && token < corpus->vocab) continue;
            return sc_fail_at(err, SC_ERR_FORMAT, config->data_path, "set `--vocab-size` to the tokenizer's",
                              "`--data-path`: token %lld is %lld, outside the vocabulary of %lld",
                              (long long)place, (long long)token, (long long)corpus->vocab);
        }
    }
    return SC_OK;
}

sc_status sc_corpus_open(sc_arena *arena, const sc_engine_config *config, sc_corpus *out, sc_error *err) {
    double shares[SC_SET_COUNT] = {0}, reached = 0;
    SC_TRY(read_split(config->split, shares, err));
    *out = (sc_corpus){.vocab = config->vocab};
    if (!config->data_path) {
        if (!out->vocab) out->vocab = GPT2_VOCAB;
        out->end_of_document = out->vocab - 1;
        out->description = "synthetic tokens";
        for (int set = 0; set < SC_SET_COUNT; set++) out->usable[set] = shares[set] > 0;
        return SC_OK;
    }
    SC_TRY(open_file(arena, config->data_path, out, err));
    int64_t count = (int64_t)(out->tokens.size / sc_dtypes[out->token_type].size);
    for (sc_data_set set = 0; set < SC_SET_COUNT; set++) {
        reached += shares[set];
        out->bounds[set + 1] = SC_MIN(count, llround(reached * (double)count));
        out->usable[set] = sample_count(out, set, config->sequence) > 0;
        if (out->usable[set]) SC_TRY(check_tokens(config, out, set, err));
    }
    if (out->usable[SC_TRAIN_SET]) return SC_OK;
    return sc_fail_at(err, SC_ERR_FORMAT, config->data_path, "use more data or less length",
                      "`--data-path` gives %lld training tokens, too few for `--seq-length %lld`",
                      (long long)out->bounds[1], (long long)config->sequence);
}

/* The made-up language has something to learn at two depths. Words follow Zipf's law, and half of the time
 * a word is followed by its own fixed successor. They are scattered over the vocabulary, so that every shard
 * of the embedding is used. */
static void make_up(const sc_corpus *corpus, uint64_t stream, int64_t count, int64_t *tokens) {
    enum { DOCUMENT_LENGTH = 24 };
    const uint64_t scatter = 2654435761U; /* a prime */
    uint64_t words = (uint64_t)corpus->vocab - 1, word = 0, octaves = 1;
    while (words >> octaves) octaves++;
    for (int64_t i = 0; i < count; i++) {
        uint64_t choice = sc_hash_pair(stream, (uint64_t)i);
        uint64_t bits = sc_hash_pair(0, i > 0 && choice >> 63 ? word : choice);
        uint64_t octave = (uint64_t)1 << (bits >> 32) % octaves;
        word = (octave - 1 + (bits & (octave - 1))) % words;
        tokens[i] = choice % DOCUMENT_LENGTH ? (int64_t)(word * scatter % words) : corpus->end_of_document;
    }
}

void sc_corpus_sample(const sc_engine_config *config, sc_data_set set, int64_t number, int64_t *tokens) {
    const sc_corpus *corpus = config->corpus;
    if (!config->data_path) {
        uint64_t stream = sc_hash_pair(sc_hash_pair((uint64_t)config->seed, set), (uint64_t)number);
        make_up(corpus, stream, config->sequence + 1, tokens);
        return;
    }
    int64_t start = sample_start(config, corpus, set, number);
    for (int64_t i = 0; i <= config->sequence; i++) tokens[i] = token_at(corpus, start + i);
}
