/* torchtitan:   step: 10  loss:  7.12345  grad_norm:  1.2345  memory:  5.00GiB(6.00%) */
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

/* Until January 2025 the loss was a mean. Those versions print no gradient norm, but nor do some later ones.
 */
static const sc_log_format with_norm = {"torchtitan", .trust = 4, .first_step = 1};
static const sc_log_format without_norm = {"torchtitan", .trust = 3, .first_step = 1,
                                           .averaging = SC_LOSS_UNKNOWN};

static bool read_settings(sc_reader *reader, const char *text) {
    static const struct {
        const char *line, *label, *name;
    } settings[] = {
        {"building device mesh", "pp=", "pipeline_model_parallel_size"},
        {"building device mesh", " tp=", "tensor_model_parallel_size"},
        {"building device mesh", "cp=", "context_parallel_size"},
        {"building device mesh", " ep=", "expert_model_parallel_size"},
        {"building device mesh", "dp_replicate=", "data_parallel_size"},
        {"building device mesh", "dp_shard=", "data_parallel_shard_size"},
        {"trainer is initialized", "local batch size", "micro_batch_size"},
        {"trainer is initialized", "global batch size", "global_batch_size"},
        {"trainer is initialized", "accumulation steps", "gradient_accumulation_steps"},
        {"trainer is initialized", "sequence length", "seq_length"},
        {"trainer is initialized", "total steps", "train_iters"},
        {"trainer is initialized", "(warmup", "lr_warmup_iters"},
    };
    bool found = false;
    for (size_t i = 0; i < SC_COUNT(settings); i++) {
        const char *at = strstr(text, settings[i].line);
        if (at) sc_set_number(reader, settings[i].name, sc_value_after(at, settings[i].label));
        found |= at != NULL;
    }
    return found;
}

bool sc_torchtitan_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "step:");
    if (!at) return !reader->state.has_steps && read_settings(reader, line->text);
    const char *memory = strstr(at, " memory:");
    if (!memory || !strstr(memory, "gib(")) return false;
    sc_value step = sc_value_after(at, "step:");
    sc_record record = {.loss = sc_value_after(at, " loss:"), .norm = sc_value_after(at, " grad_norm:")};
    if (record.loss.number < 0) return true; /* a pipeline stage that does not have the loss */
    if (!strstr(line->text, "validate step:"))
        return sc_add_step(reader, record.norm.present ? &with_norm : &without_norm, step, record);
    sc_add_validation(reader, step, record.loss);
    return true;
}
