/* Mutated safetensors files and trace indexes. They may be refused, but nothing may crash or read out of
 * bounds. SC_FUZZ_ROUNDS sets the number of mutants. */
#include "kernel_test.h"

#include <inttypes.h>
#include <stdio.h>

#include "check/checkpoints.h"
#include "check/compare.h"
#include "lab/engine/engine.h"
#include "report/overview.h"
#include "report/report.h"
#include "trace/plan.h"
#include "trace/safetensors_read.h"

static sc_arena shared;
static char folder[] = "/tmp/shardcheck-fuzz-XXXXXX";

static long rounds(long usual) {
    const char *asked = getenv("SC_FUZZ_ROUNDS");
    return asked ? strtol(asked, NULL, 10) : usual;
}

static sc_text splice(const sc_text *text, size_t at, size_t removed, const char *added, size_t size) {
    sc_text out = {.arena = text->arena};
    sc_text_append(&out, text->data, at);
    sc_text_append(&out, added, size);
    sc_text_append(&out, text->data + at + removed, text->size - at - removed);
    return out;
}

/* Mostly a value swapped for an awkward one, which keeps the JSON whole and so reaches the code behind it. */
static sc_text mutate(const sc_text *text) {
    static const char *const values[] = {"0",
                                         "1",
                                         "2",
                                         "3",
                                         "-1",
                                         "7",
                                         "64",
                                         "65536",
                                         "2147483647",
                                         "4294967296",
                                         "9007199254740992",
                                         "1e999",
                                         "0.5",
                                         "NaN",
                                         "null",
                                         "true",
                                         "[]",
                                         "{}",
                                         "\"\"",
                                         "\"../x\"",
                                         "\"F64\"",
                                         "\"i8\"",
                                         "\"grad\"",
                                         "[0]",
                                         "[[0, 1]]",
                                         "[1, 1, 1, 1, 1, 1, 1, 1, 1]"};
    if (!text->size) return *text;
    size_t at = (size_t)random_below((int64_t)text->size), line = strcspn(text->data + at, "\n");
    switch (random_below(8)) {
    case 0: return splice(text, at, 1, (char[]){(char)random_bits()}, 1);
    case 1: return splice(text, at, (size_t)random_below((int64_t)line + 1), "", 0);
    case 2:
    case 3: { /* a line is dropped, or repeated somewhere else */
        size_t start = SC_MIN(at + line + 1, text->size),
               size = SC_MIN(strcspn(text->data + start, "\n") + 1, text->size - start);
        size_t target = (size_t)random_below((int64_t)text->size);
        target = SC_MIN(target + strcspn(text->data + target, "\n") + 1, text->size);
        return random_below(2) ? splice(text, start, size, "", 0)
                               : splice(text, target, 0, text->data + start, size);
    }
    default: {
        at += strcspn(text->data + at, ":[");
        at = SC_MIN(at + 1, text->size);
        const char *value = values[random_below(SC_COUNT(values))];
        return splice(text, at, strcspn(text->data + at, ",]}"), value, strlen(value));
    }
    }
}

static sc_text mutate_often(sc_arena *arena, const char *original, size_t size) {
    sc_text text = {.arena = arena};
    sc_text_append(&text, original, size);
    for (int64_t count = random_below(3); count >= 0; count--) text = mutate(&text);
    return text;
}

static void write_every_report(sc_arena *arena, sc_verdict *verdict) {
    void (*const forms[])(sc_text *, sc_verdicts) = {sc_report_json, sc_report_html, sc_report_junit,
                                                     sc_report_markdown};
    for (size_t i = 0; i < SC_COUNT(forms); i++) {
        sc_text out = {.arena = arena};
        forms[i](&out, (sc_verdicts){(const sc_verdict *[]){verdict}, 1});
        sc_json *document = NULL;
        if (forms[i] == sc_report_json)
            assert_int_equal(sc_json_parse(arena, out.data, out.size, &document, NULL, NULL), SC_OK);
    }
    sc_verdict_free(verdict);
}

static sc_text safetensors_file(sc_arena *arena, const char *header, uint64_t header_size) {
    sc_text file = {.arena = arena};
    sc_text_append(&file, (const char *)&header_size, sizeof header_size);
    sc_text_append(&file, header, header_size);
    for (int i = 0; i < 48; i++) sc_text_append(&file, (char[]){(char)random_bits()}, 1);
    return file;
}

static void safetensors_mutants_are_refused_or_judged(void **state) {
    (void)state;
    static const char header[] =
        "{\"__metadata__\": {\"a\": \"b\"}, \"w\": {\"dtype\": \"F32\", \"shape\": [2, 3], \"data_offsets\": "
        "[0, 24]},"
        "\"h\": {\"dtype\": \"BF16\", \"shape\": [1, 8], \"data_offsets\": [24, 40]},"
        "\"none\": {\"dtype\": \"F16\", \"shape\": [0, 3], \"data_offsets\": [40, 40]},"
        "\"odd\": {\"dtype\": \"F8_E4M3\", \"shape\": [4], \"data_offsets\": [40, 44]},"
        "\"n\": {\"dtype\": \"I32\", \"shape\": [], \"data_offsets\": [44, 48]}}";
    const char *ref_path = sc_path_join(&shared, folder, "a"),
               *test_path = sc_path_join(&shared, folder, "b");
    sc_text ref = safetensors_file(&shared, header, sizeof header - 1);
    assert_int_equal(sc_file_write(ref_path, ref.data, ref.size, 0666, NULL), SC_OK);
    long accepted = 0, total = rounds(20000);
    for (long round = 0; round < total; round++) {
        sc_arena arena = {0};
        sc_text changed = mutate_often(&arena, header, sizeof header - 1),
                file = safetensors_file(&arena, changed.data, changed.size);
        if (round % 16 == 0) file = mutate(&file);
        char *exact = malloc(SC_MAX(file.size, 1)); /* so that the sanitizer sees the file's end */
        sc_arena_defer(&arena, free, exact);
        memcpy(exact, file.data, file.size);
        sc_named_tensors tensors;
        sc_verdict *verdict = NULL;
        if (sc_safetensors_parse(&arena, (sc_bytes){exact, file.size}, "b", &tensors, NULL) == SC_OK) {
            SC_EACH (const sc_named_tensor, item, &tensors)
                assert_true((char *)item->tensor.data >= exact &&
                            (char *)item->tensor.data + item->bytes <= exact + file.size);
            assert_int_equal(sc_file_write(test_path, exact, file.size, 0666, NULL), SC_OK);
            assert_int_equal(sc_compare_checkpoints(&arena, accepted++ % 2 ? ref_path : test_path, test_path,
                                                    0, &verdict, NULL),
                             SC_OK);
            write_every_report(&arena, verdict);
        }
        sc_arena_free(&arena);
    }
    assert_in_range(accepted, total / 100, total / 2);
}

static sc_trace *record_engine(const char *name, const char *ranks, const char *reference) {
    const char *words[] = {"--tensor-model-parallel-size",
                           ranks,
                           "--use-cpu-initialization",
                           "--vocab-size",
                           "256",
                           "--num-layers",
                           "1",
                           "--hidden-size",
                           "16",
                           "--num-attention-heads",
                           "2",
                           "--seq-length",
                           "8",
                           "--hidden-dropout",
                           "0",
                           "--attention-dropout",
                           "0"};
    const sc_plan plan = {.folder = sc_path_join(&shared, folder, name),
                          .run = name,
                          .steps = 2,
                          .stop = true,
                          .steer = true,
                          .stir = true,
                          .reference = reference};
    sc_engine_config config;
    sc_engine_result result;
    sc_trace *trace = NULL;
    sc_error err = {0};
    bool parsed = sc_engine_parse(&shared, words, SC_COUNT(words), &config, &err) == SC_OK;
    config.plan = sc_path_join(&shared, folder, "plan.json");
    if (!parsed || sc_folder_make(plan.folder, &err) || sc_plan_write(&shared, config.plan, &plan, &err) ||
        sc_engine_run(&shared, &config, NULL, &result, &err) ||
        sc_trace_open(&shared, plan.folder, &trace, &err))
        fail_msg("%s", err.message);
    return trace;
}

/* Gives the closing mark the hash of the lines before it, as a careless or hostile writer would. */
static void reseal(sc_text *index) {
    uint64_t hash = 0;
    char *line = index->data, *end = line + index->size;
    for (;;) {
        char *newline = memchr(line, '\n', (size_t)(end - line));
        if (!newline || newline + 1 == end) break;
        hash = sc_hash_pair(hash, sc_hash_bytes(line, (size_t)(newline + 1 - line)));
        line = newline + 1;
    }
    static const char key[] = "\"hash\": \"";
    char digits[17], *field = strstr(line, key);
    snprintf(digits, sizeof digits, "%016" PRIx64, hash);
    if (field && strlen(field) > strlen(key) + 16) memcpy(field + strlen(key), digits, 16);
}

typedef struct {
    sc_arena arena;
    sc_runs runs;
} comparison;

static sc_status judge_and_report(void *context, sc_error *err) {
    comparison *self = context;
    sc_verdict *verdict = NULL;
    SC_TRY(sc_judge_traces(&self->runs, &verdict, &(sc_follow_up){0}, err));
    write_every_report(&self->arena, verdict);
    return SC_OK;
}

static void index_mutants_are_refused_or_judged(void **state) {
    (void)state;
    const sc_trace *ref = record_engine("ref", "1", NULL), *test = record_engine("test", "2", ref->folder);
    long accepted = 0, total = rounds(1500);
    for (long round = 0; round < total; round++) {
        comparison self = {.runs = {ref, test}};
        const sc_trace *victim = round % 3 ? test : ref;
        const char *path = victim->ranks[random_below(victim->world)].index_path;
        sc_bytes original;
        sc_trace *mutant = NULL;
        sc_error err;
        assert_int_equal(sc_file_map(&self.arena, path, &original, NULL), SC_OK);
        sc_text index = mutate_often(&self.arena, original.data, original.size), out = {.arena = &self.arena};
        bool sealed = round % 8 != 0,
             same = index.size == original.size && memcmp(index.data, original.data, index.size) == 0;
        if (sealed) reseal(&index);
        assert_int_equal(sc_file_write(path, index.data, index.size, 0666, NULL), SC_OK);
        if (sc_trace_open(&self.arena, victim->folder, &mutant, &err) == SC_OK &&
            sc_trace_verify(mutant, &err) == SC_OK) {
            /* Only the closing mark is outside the hash. */
            const char *mark = strstr(index.data, "\"close\"");
            assert_true(sealed || same ||
                        (mark && memcmp(index.data, original.data, (size_t)(mark - index.data)) == 0));
            accepted++;
            sc_overview_text(&out, mutant, true);
            sc_overview_json(&out, mutant, true);
            *(victim == ref ? &self.runs.ref : &self.runs.test) = mutant;
            (void)sc_guard(judge_and_report, &self, &err);
        }
        assert_int_equal(sc_file_write(path, original.data, original.size, 0666, NULL), SC_OK);
        sc_arena_free(&self.arena);
    }
    assert_in_range(accepted, total / 50, total * 3 / 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(safetensors_mutants_are_refused_or_judged),
                                       cmocka_unit_test(index_mutants_are_refused_or_judged)};
    if (!mkdtemp(folder)) return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    sc_arena_free(&shared);
    sc_tree_remove(folder);
    return failures;
}
