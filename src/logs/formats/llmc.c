/* llm.c's output:   step   10/500 | loss 9.123456 (+0.10z)| norm 1.2345 (-0.20z)| lr 1.00e-04 | 250.00 ms
 * and its main.log, which counts from 0:   s:9 trl:9.1235 lr:0.000100 norm:1.23 */
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format output = {"llmc", .trust = 4, .first_step = 1};
static const sc_log_format from_zero = {"llmc", .trust = 3};

static bool read_main_log(sc_reader *reader, const char *text) {
    const char *train = strstr(text, " trl:"), *at = train ? train : strstr(text, " tel:");
    if (!at) return false;
    while (at > text && sc_is_digit(at[-1])) at--;
    if (at - text < 2 || memcmp(at - 2, "s:", 2) != 0) return false;
    sc_value step = sc_value_after(at - 2, "s:");
    sc_add_validation(reader, step, sc_value_after(at, " tel:"));
    sc_record record = {.loss = sc_value_after(at, " trl:"),
                        .norm = sc_value_after(at, " norm:"),
                        .rate = sc_value_after(at, " lr:")};
    return !train || sc_add_step(reader, &from_zero, step, record);
}

static bool read_table_row(sc_reader *reader, const char *text) {
    static const struct {
        const char *label, *name;
    } rows[] = {{"| micro batch size b ", "micro_batch_size"},
                {"| sequence length t ", "seq_length"},
                {"| total batch size ", "tokens_per_step"},
                {"| learning rate (lr) ", "lr"},
                {"| warmup iterations ", "lr_warmup_iters"},
                {"| weight decay ", "weight_decay"},
                {"| precision ", "params_dtype"},
                {"| padded_vocab_size vp ", "padded_vocab_size"},
                {"| num_layers l ", "num_layers"},
                {"| num_heads nh ", "num_attention_heads"},
                {"| channels c ", "hidden_size"},
                {"| num_processes ", "data_parallel_size"},
                {"| zero_stage ", "zero_stage"},
                {"| use_master_weights ", "master_weights"},
                {"| lr scheduler ", "lr_decay_style"}};
    for (size_t i = 0; i < SC_COUNT(rows); i++) {
        const char *at = strstr(text, rows[i].label), *value = at ? strchr(at + 1, '|') : NULL;
        if (!value || !strchr(value + 1, '|')) continue;
        value += 1 + strspn(value + 1, " ");
        sc_set_text(reader, rows[i].name, (sc_bytes){value, strcspn(value, " |")});
        return true;
    }
    return false;
}

bool sc_llmc_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "step ");
    if (!at)
        return read_main_log(reader, line->text) ||
               (!reader->state.has_steps && strchr(line->text, '|') && read_table_row(reader, line->text));
    const char *after = at + 5 + strspn(at + 5, " 0123456789");
    bool timed = strstr(at, " ms") != NULL, has_total = *after == '/';
    bool train_loss =
        (strstr(at, ": train loss ") || strstr(at, "| train loss ")) && timed && !strstr(at, "val loss");
    if (!train_loss && !(has_total && strstr(at, "z)|"))) return false;
    sc_record record = {.loss = sc_value_after(at, " loss"),
                        .norm = sc_value_after(at, "| norm"),
                        .rate = sc_value_after(at, "| lr")};
    return sc_add_step(reader, has_total ? &output : &from_zero, sc_value_after(at, "step"), record);
}
