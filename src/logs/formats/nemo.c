/* NeMo, in three forms, the most exact first:
 *   DLL 2025-03-01 10:00:00.000000 - 9 reduced_train_loss : 9.12345678  lr : 0.0001  grad_norm : 1.2345678
 *   Training epoch 0, iteration 9/499 | lr: 0.0001 | global_step: 9 | reduced_train_loss: 9.123
 *   Epoch 0: : 2%| | 10/500 [00:30<24:30, reduced_train_loss=9.120, global_step=9.000] */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format dllogger = {"nemo", .trust = 5, .drops_zeros = true};
static const sc_log_format printer = {"nemo", .trust = 4, .averaging = SC_LOSS_IS_MEAN, .drops_zeros = true};
static const sc_log_format bar = {"nemo", .trust = 3};

/* `cfg/name : value` pairs, two spaces apart. */
static void read_parameters(sc_reader *reader, const char *at) {
    while ((at = strstr(at, " cfg/")) != NULL) {
        at += 5;
        const char *colon = at + strcspn(at, " "), *name = colon;
        if (!sc_starts_with(colon, " : ")) continue;
        while (name > at && name[-1] != '/') name--;
        const char *value = colon + 3, *end = strstr(value, "  ");
        if (name > at && !sc_starts_with(at, "optim/") && !sc_starts_with(at, "data/")) name = at;
        sc_set_argument(reader, (sc_bytes){name, (size_t)(colon - name)},
                        (sc_bytes){value, end ? (size_t)(end - value) : strcspn(value, " ")});
        at = end ? end : value + strlen(value);
    }
    reader->log->all_settings = true;
}

static bool read_dllogger(sc_reader *reader, const char *record) {
    const char *dash = strstr(record, " - ");
    if (!dash) return false;
    if (sc_starts_with(dash, " - parameter ")) {
        read_parameters(reader, dash);
        return true;
    }
    sc_value step = sc_value_after(dash, " -");
    sc_add_validation(reader, step, sc_value_after(dash, " val_loss :"));
    return sc_add_step(reader, &dllogger, step,
                       (sc_record){.loss = sc_value_after(dash, " reduced_train_loss :"),
                                   .norm = sc_value_after(dash, " grad_norm :"),
                                   .rate = sc_value_after(dash, " lr :")});
}

/* The bar keeps three significant digits, and pads them with zeros. */
static sc_value without_padding(sc_value value) {
    if (isfinite(value.number) && value.number != 0)
        value.decimals = (int8_t)SC_MAX(SC_MIN(2 - floor(log10(fabs(value.number))), 100), -100);
    return value;
}

bool sc_nemo_line(sc_reader *reader, const sc_line *line) {
    const char *text = line->text, *record = strstr(text, "dll 2");
    if (record && read_dllogger(reader, record)) return true;
    if (strstr(text, "reduced_train_loss: ") && strstr(text, "iteration ")) {
        sc_record printed = {.loss = sc_value_after(text, "reduced_train_loss:"),
                             .norm = sc_value_after(text, "grad_norm:"),
                             .rate = sc_value_after(text, " lr:")};
        return sc_add_step(reader, &printer, sc_value_after(text, "global_step:"), printed);
    }
    if (!strstr(text, "reduced_train_loss=") || !strstr(text, "%|")) return false;
    sc_value step = sc_value_after(text, "global_step=");
    if (step.number >= 1000) return true; /* the step is rounded like the loss */
    return sc_add_step(reader, &bar, step,
                       (sc_record){.loss = without_padding(sc_value_after(text, "reduced_train_loss="))});
}
