/* nanotron:   iteration: 11 / 500 | consumed_tokens: 1.44M | grad_norm: 1.5K | lm_loss: 9.12 | lr: 0.0001 */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format nanotron = {"nanotron", .trust = 4, .first_step = 1};

/* Three significant digits with no trailing zeros, and K, M, B or T on a large value. */
static sc_value human_value(const char *text, const char *label) {
    static const char suffixes[] = "kmbt";
    const char *at = strstr(text, label);
    sc_value value = {0};
    if (at) at = sc_value_scan(at + strlen(label), at + strlen(at), &value);
    if (!at) return (sc_value){0};
    const char *suffix = *at ? strchr(suffixes, *at) : NULL;
    if (suffix) value.number *= pow(1000, (double)(suffix - suffixes + 1));
    value.ends_line = !*at;
    if (isfinite(value.number) && value.number != 0) {
        double three_digits = SC_MAX(SC_MIN(2 - floor(log10(fabs(value.number))), 100), -100);
        value.decimals = (int8_t)(suffix ? three_digits : SC_MAX(three_digits, value.decimals));
    }
    return value;
}

bool sc_nanotron_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "iteration: ");
    if (!at || !strstr(at, " / ") || !strstr(at, " lm_loss: ")) return false;
    sc_record record = {.loss = human_value(at, " lm_loss: "),
                        .norm = human_value(at, " grad_norm: "),
                        .rate = human_value(at, " lr: ")};
    if (reader->line_is_cut && record.norm.ends_line) record.norm.present = false;
    if (reader->line_is_cut && record.loss.ends_line && record.loss.number == floor(record.loss.number))
        return true;
    return sc_add_step(reader, &nanotron, sc_value_after(at, "iteration:"), record);
}
