/* DeepSpeed's pipeline engine:   steps: 10 loss: 9.1234 iter time (s): 1.234 samples/sec: 25.931 */
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format deepspeed = {"deepspeed", .trust = 2, .first_step = 1};

bool sc_deepspeed_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "steps: ");
    if (!at || !strstr(at, " iter time")) return false;
    return sc_add_step(reader, &deepspeed, sc_value_after(at, "steps:"),
                       (sc_record){.loss = sc_value_after(at, " loss:")});
}
