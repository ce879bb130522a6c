/* nanoGPT:   iter 10: loss 9.1234, time 250.00ms, mfu 30.00%
 * and build-nanogpt:   step 10 | loss: 9.123456 | lr 1.0000e-04 | norm: 1.2345 | dt: 250.00ms
 * whose log file has   10 train 9.123456 */
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format nanogpt = {"nanogpt", .trust = 4, .one_rank_loss = true};
static const sc_log_format build_nanogpt = {"nanogpt", .trust = 4, .first_step = -1};
static const sc_log_format log_file = {"nanogpt", .trust = 3};

static bool read_log_file(sc_reader *reader, const char *text) {
    const char *train = strstr(text, " train "), *at = train ? train : strstr(text, " val ");
    if (!at || at == text || !sc_is_digit(at[-1])) return false;
    sc_value loss = sc_value_after(at, train ? "train" : "val");
    const char *start = at;
    while (start > text && sc_is_digit(start[-1])) start--;
    if (!loss.ends_line || loss.decimals < 4 || (start > text && start[-1] != ' ' && start[-1] != ':'))
        return false;
    sc_value step = sc_value_of(start, (size_t)(at - start));
    if (train) return sc_add_step(reader, &log_file, step, (sc_record){.loss = loss});
    sc_add_validation(reader, step, loss);
    return true;
}

bool sc_nanogpt_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "iter ");
    if (at && strstr(at, ": loss ") && strstr(at, ", time "))
        return sc_add_step(reader, &nanogpt, sc_value_after(at, "iter"),
                           (sc_record){.loss = sc_value_after(at, ": loss")});
    at = strstr(line->text, "step ");
    if (at && strstr(at, "| loss: ") && strstr(at, "| norm: ") && strstr(at, "| lr ")) {
        sc_record record = {.loss = sc_value_after(at, "| loss"),
                            .norm = sc_value_after(at, "| norm"),
                            .rate = sc_value_after(at, "| lr")};
        return sc_add_step(reader, &build_nanogpt, sc_value_after(at, "step"), record);
    }
    return read_log_file(reader, line->text);
}
