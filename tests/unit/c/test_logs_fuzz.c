/* Feeds damaged logs of every format to the readers, the judge and the reports. Under the sanitizers a bad
 * access fails the test. `test_logs_fuzz ROUNDS [SEED]` runs longer. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "logs/judge/verdict.h"
#include "report/log_listing.h"
#include "report/report.h"

/* Each is written for several steps, with `#` as the step and `$` as a loss, between its head and its tail.
 */
static const struct {
    const char *format, *head, *body, *tail;
} seeds[] = {
    {"megatron",
     "--- arguments ---\n  seed .... 1\n  bf16 .... True\n  tensor_model_parallel_size ... 2\n  lr ... "
     "1\n--- end of arguments ---\n > padded vocab (size: 9) (new size: 128)\n",
     " [2026-03-01 10:00:00.000000] iteration #/ 9 | learning rate: 1.0E-04 | lm loss: $E+00 | grad norm: $ "
     "| number of skipped iterations: 0 |\n"
     " validation loss at iteration # | lm loss value: $ |\n",
     "Traceback (most recent call last):\nValueError: --token x\n"},
    {"neox", "", " iteration #/ 9 | lm_loss: $ | loss scale: 1.0 |\n", ""},
    {"deepspeed", "", "steps: # loss: $ iter time (s): 1\n", ""},
    {"torchtitan", "Building device mesh pp=2, tp=1\n",
     "\x1b[31mstep: # \x1b[0m loss: $ grad_norm: $ memory: 5GiB(6%)\n", ""},
    {"hf-stdout", "Total train batch size = 8\n",
     "\r 2%|x| #/500 [00:30]\r{'loss': '$', 'grad_norm': $, 'epoch': 0.1}\n", ""},
    {"hf-state", "{\"max_steps\": 9, \"log_history\": [", "{\"step\": #, \"loss\": $, \"grad_norm\": NaN},\n",
     "{}]}"},
    {"golden", "{\"lm loss\": {\"values\": {", "\"#\": $, ", "\"0\": \"nan\"}}}"},
    {"golden", "{\"lm loss\": {\"start_step\": 0, \"step_interval\": 5, \"values\": [", "$, ", "1]}}"},
    {"json", "{\"step\": [1], \"loss\": [", "$, ", "1]}"},
    {"nanogpt", "Overriding: dropout = 0.1\n", "iter #: loss $, time 2ms\n# train $000\n", ""},
    {"llmc", "| precision | BF16 |\n",
     "step #/9 | loss $ (+nanz)| norm $ (0z)| lr 1e-4 | 2 ms\ns:# trl:$ norm:1\n", ""},
    {"nemo", "DLL 2025 - PARAMETER cfg/seed : 1  cfg/optim/lr : 1  \n",
     "2%| reduced_train_loss=$, global_step=#]DLL 2025 - # reduced_train_loss : $  lr : 1 \n", ""},
    {"nanotron", "", "iteration: # / 9 | grad_norm: 1.5K | lm_loss: $ | lr: 1\n", ""},
    {"olmo", "", "[step=#/9]\n    train/CE loss=$\n    optim/LR (group 0)=1,234\n", ""},
    {"mllog", ":::MLLOG {\"key\": \"global_batch_size\", \"value\": 1}\n",
     ":::MLLOG {\"key\": \"train_loss\", \"value\": $, \"metadata\": {\"samples_count\": #}}\n", ""},
    {"csv", "title\nepoch;step;rank;split;loss;grad_norm\n", "0;#;0;train;$;\"1,5\"\n", ""},
    {"csv", "0: step loss\n", "0: # $\n", ""},
    {"wandb-csv", "\"Step\",\"a - loss\",\"a - loss__MIN\"\n", "\"#\",\"$\",\"1\"\n", ""},
    {"jsonl", "", "{\"step\": #, \"mode\": \"train\", \"train\": {\"loss\": [$]}, \"lr\": 1}\n", ""},
    {"text", "Namespace(lr=0.1, betas=(0.9, 1), precision='fp32')\n",
     "[rank0] Epoch 1 [#/99] loss=tensor($) gnorm 1,000\n[eval] step # loss $\n", ""},
    {"csv", "| Step | `tp=1` loss | TP=2 loss | tp=1 grad norm | TP=2 grad norm | diff |\n|-|-|\n",
     "| # | $ | **$** | $ | $ | 0 |\n", ""},
    {"csv", "step    A100     H100\n", "#       $   $\n", "99      2.5\n"},
    {"csv", "Experiment Description Single GPU TP=2 Note\n", "e# zero weights $ $ same\n", ""},
    {"csv", "experiment,layout,step,loss\n", "a,tp1,#,$\na,tp2,#,$\nb,tp1,#,\n", ""},
    {"csv", "        step 1  step 2  step 3\n", "run #  $  $  $\n", ""},
    {"csv", "Epoch  box_loss  cls_loss  Size\n", "#/30  $  $  640: 100%|x| 8/8\n", ""},
    {"text", "baseline:\nstep 1 loss 9.0\nstep 2 loss 8.5\nwith TP=2:\n",
     "step # loss $ vs $ aux_loss: None\n", ""},
    {"text", "", "Step # | single GPU: $ | TP=2: $\n", ""},
    {"text", "", "== Step #/30 ==\nactor/pg_loss:np.float64($) critic/loss $\ngrad norm: $\n", ""},
    {"text", "", "Epoch(train) [#][1/2] loss: $\n[#, 2] loss (x) at step 2: $ loss[3] = $\n", ""},
    {"text", "", "Epoch #0: lossG=$ val_loss=$\n", ""},
    {"jsonl", "",
     "{\"tp\": 1, \"step\": #, \"loss\": $}\n{\"tp\": 2, \"step\": #, \"loss\": $, \"kl_loss\": null}\n", ""},
    {"json", "{\"loss\": {", "\"#\": $, ", "\"99\": null}}"},
    {"list", "ref = [9.0, 8.5]\nDDP losses: [", "tensor($, device='cuda:0'),\n", "None]\n"},
    {"list", "tp=1 9.0 8.5 8.25\ntp=2", " $", "\n"},
    {"columns", "[", "[1731000000.25, #, $], ", "[1731000001.5, 99, 2.0]]"},
    {"columns", "", "#;$;$\n", ""},
    {"mlflow", "", "1731000000000 $ #\n", ""},
    {"tfevents", "", "", ""},
};

enum { STEPS = 24, ROOM = 16 << 10 };
static long rounds = 10000;
static uint64_t random_state = 1;

static size_t draw(size_t below) { return (size_t)(sc_mix(++random_state) % below); }

typedef struct {
    char data[ROOM];
    size_t size;
} buffer;

static void insert(buffer *to, size_t at, const char *bytes, size_t size) {
    if (to->size + size > ROOM) return;
    memmove(to->data + at + size, to->data + at, to->size - at);
    memcpy(to->data + at, bytes, size);
    to->size += size;
}

static void damage(buffer *file) {
    static const char *const pieces[] = {"\n",
                                         "\r",
                                         "|",
                                         ",",
                                         ";",
                                         "\"",
                                         " ",
                                         "{",
                                         "[",
                                         "]",
                                         "}",
                                         "-",
                                         ".",
                                         "e",
                                         "0",
                                         "nan",
                                         "-inf",
                                         "1e308",
                                         "1e-320",
                                         "99999999999999",
                                         "99999999999999999999",
                                         "\x1b[",
                                         "\x1b]",
                                         "\xff\xfe",
                                         "\xe2\x88",
                                         " loss ",
                                         "step ",
                                         "error: ",
                                         "/",
                                         ":",
                                         "=",
                                         "\\",
                                         "(",
                                         ")",
                                         "\t",
                                         "  ",
                                         "null",
                                         " tp2 ",
                                         " vs ",
                                         "epoch ",
                                         "\xef\xbc"};
    size_t at = draw(file->size + 1), size = draw(SC_MIN(file->size - at, 200) + 1);
    const char *piece = pieces[draw(SC_COUNT(pieces))];
    char copy[200];
    switch (draw(12)) {
    case 0: file->size = at; break;
    case 1:
    case 2:
        size = draw(2) ? size : SC_MIN(size, 2);
        memmove(file->data + at, file->data + at + size, file->size - at - size);
        file->size -= size;
        break;
    case 3:
    case 4: insert(file, draw(file->size + 1), memcpy(copy, file->data + at, size), size); break;
    case 5:
    case 6:
        if (at < file->size) file->data[at] = (char)draw(256);
        break;
    default: insert(file, at, piece, strlen(piece));
    }
}

static void add_checked(buffer *to, const char *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned char)bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    crc = (~crc >> 15 | ~crc << 17) + 0xa282ead8U;
    insert(to, to->size, bytes, size);
    insert(to, to->size, (char[]){(char)crc, (char)(crc >> 8), (char)(crc >> 16), (char)(crc >> 24)}, 4);
}

/* Records are damaged before their checksums are made, or the parser would never see them. */
static void write_events(buffer *file, bool damaged) {
    static const char event[] = "\x10\x01\x2a\x37\x0a\x0b\x0a\x04loss\x15\x00\x00\x20\x40"
                                "\x0a\x0e\x0a\x02lr\x42\x08\x08\x01\x2a\x04\x00\x00\x80\x3f"
                                "\x0a\x18\x0a\x0flr/text_summary\x42\x05\x08\x07\x42\x01\x31";
    static buffer record;
    for (int step = 1; step <= STEPS; step++) {
        record.size = 0;
        insert(&record, 0, event, sizeof event - 1);
        record.data[1] = (char)step;
        if (damaged && draw(2)) damage(&record);
        add_checked(file, (char[8]){(char)record.size, (char)(record.size >> 8)}, 8);
        add_checked(file, record.data, record.size);
    }
}

static void write_seed(buffer *file, size_t seed) {
    insert(file, 0, seeds[seed].head, strlen(seeds[seed].head));
    for (int step = 1; step <= STEPS; step++)
        for (const char *at = seeds[seed].body; *at; at++) {
            char text[32] = {*at};
            if (*at == '#') (void)snprintf(text, sizeof text, "%d", step);
            if (*at == '$') (void)snprintf(text, sizeof text, "%.4f", 2 + 7.0 / step);
            insert(file, file->size, text, strlen(text));
        }
    insert(file, file->size, seeds[seed].tail, strlen(seeds[seed].tail));
}

static char path[] = "/tmp/shardcheck-fuzz-XXXXXX";
static int scratch_file;

static sc_status read_sample(sc_arena *arena, size_t seed, bool damaged, sc_log **log, sc_error *err) {
    static buffer file;
    file.size = 0;
    if (sc_equal(seeds[seed].format, "tfevents"))
        write_events(&file, damaged);
    else
        write_seed(&file, seed);
    for (size_t left = damaged ? 1 + draw(12) : 0; left; left--) damage(&file);
    if (damaged && draw(40) == 0) insert(&file, 0, draw(2) ? "\x1f\x8b\x08" : "\xff\xfe ", 3);
    assert_int_equal(sc_file_write_at(scratch_file, path, file.data, file.size, 0, NULL), SC_OK);
    assert_int_equal(ftruncate(scratch_file, (off_t)file.size), 0);
    return sc_log_read(arena, path,
                       damaged && draw(10) == 0 ? &(sc_log_keys){"loss", draw(2) ? "step" : NULL} : NULL, log,
                       err);
}

static void assert_printable(const sc_text *text) {
    for (size_t i = 0; i < text->size; i++)
        assert_true((unsigned char)text->data[i] >= ' ' || text->data[i] == '\n');
}

typedef struct {
    size_t seed;
    sc_arena arena;
    sc_verdict *verdict;
} round_state;

static sc_status one_round(void *context, sc_error *err) {
    round_state *round = context;
    sc_log *sound = NULL, *damaged = NULL;
    assert_int_equal(read_sample(&round->arena, round->seed, false, &sound, err), SC_OK);
    assert_string_equal(sound->format, seeds[round->seed].format);
    if (sound->steps.count < STEPS && sound->runs.count < 2)
        fail_msg("not read: %s", seeds[round->seed].body);
    SC_TRY(read_sample(&round->arena, round->seed, true, &damaged, err));
    SC_TRY(sc_log_require_steps(damaged, err));
    for (size_t i = 1; i < damaged->steps.count; i++)
        assert_true(damaged->steps.items[i - 1].step < damaged->steps.items[i].step);
    sc_text text = {.arena = &round->arena};
    sc_list_log_text(&text, damaged, true);
    round->verdict = sc_verdict_new("logs");
    bool swap = draw(2), alone = damaged->runs.count && draw(2);
    sc_log_judging how = {draw(2) ? "fp32" : NULL, (const sc_log *const[]){damaged}, draw(4) == 0};
    SC_TRY(alone ? sc_judge_runs(damaged, &how, round->verdict, err)
                 : sc_judge_logs(swap ? damaged : sound, swap ? sound : damaged, &how, round->verdict, err));
    assert_int_equal(round->verdict->answer == SC_ROUNDING, round->verdict->findings.count == 0);
    sc_report_text(&text, (sc_verdicts){(const sc_verdict *const[]){round->verdict}, 1}, false);
    sc_plot_curve(&text, round->verdict->curve.items, round->verdict->curve.count, false);
    sc_curve_csv(&text, round->verdict->curve.items, round->verdict->curve.count);
    assert_printable(&text);
    return SC_OK;
}

static void damaged_logs_give_a_verdict_or_a_message(void **state) {
    (void)state;
    long judged = 0;
    for (long i = 0; i < rounds; i++) {
        round_state round = {.seed = (size_t)i % SC_COUNT(seeds)};
        sc_error err = {0};
        sc_status status = sc_guard(one_round, &round, &err);
        assert_true(status == SC_OK || ((status == SC_ERR_FORMAT || status == SC_ERR_USAGE) && *err.message));
        judged += status == SC_OK;
        sc_verdict_free(round.verdict);
        sc_arena_free(&round.arena);
    }
    assert_true(judged > rounds / 2);
}

static void the_public_call_checks_its_options(void **state) {
    (void)state;
    static const char log[] = "step,ref_loss,tp2_loss\n1,2.5000,2.5000\n2,2.2500,2.2500\n";
    assert_int_equal(sc_file_write(path, log, sizeof log - 1, 0600, NULL), SC_OK);
    sc_verdict *verdict = NULL;
    assert_int_equal(sc_compare_logs(path, path, &(sc_log_options){0}, &verdict, NULL), SC_ERR_USAGE);
    assert_int_equal(sc_compare_logs(path, NULL, NULL, &verdict, NULL), SC_ERR_USAGE);
    assert_null(verdict);
    /* A caller built against an older header has fewer fields. */
    sc_log_options older = {
        .size = offsetof(sc_log_options, loss_key), .precision = "fp32", .loss_key = "never read"};
    assert_int_equal(sc_compare_logs(path, path, &older, &verdict, NULL), SC_OK);
    assert_int_equal(verdict->answer, SC_ROUNDING);
    sc_verdict_free(verdict);
}

int main(int count, char **arguments) {
    if (count > 1) rounds = strtol(arguments[1], NULL, 10);
    if (count > 2) random_state = sc_hash_string(arguments[2]);
    scratch_file = mkstemp(path);
    const struct CMUnitTest tests[] = {cmocka_unit_test(damaged_logs_give_a_verdict_or_a_message),
                                       cmocka_unit_test(the_public_call_checks_its_options)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    close(scratch_file);
    unlink(path);
    return failed;
}
