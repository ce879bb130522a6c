/* MLPerf:   :::MLLOG {"key": "train_loss", "value": 9.12345678, "metadata": {"samples_count": 640}} */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format mllog = SC_GENERAL_FORMAT("mllog", 3);

static void add_loss(sc_reader *reader, const sc_json *event, const char *key) {
    sc_field fields[SC_MOST_FIELDS + 2];
    size_t count = sc_json_fields(reader, event, fields);
    sc_value samples = {0};
    for (size_t i = 0; i < count; i++) {
        if (sc_equal(fields[i].name.data, "value")) fields[i].name = sc_bytes_of(key);
        if (sc_ends_with(fields[i].name.data, "/samples_count")) samples = fields[i].value;
    }
    sc_roles roles = sc_find_roles(reader, fields, count);
    samples.number = floor(samples.number / sc_log_setting_number(reader->log, "global_batch_size", NAN));
    sc_field step = {.value = samples};
    if (!roles.field[SC_ROLE_STEP] && sc_value_is_step(samples)) roles.field[SC_ROLE_STEP] = &step;
    sc_add_roles(reader, &mllog, &roles);
}

bool sc_mllog_line(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, ":::mllog ");
    if (!at) return false;
    sc_json *event = NULL;
    size_t used = 0;
    if (sc_json_parse(&reader->scratch, at + 9, strlen(at + 9), &event, &used, NULL) != SC_OK) return true;
    const char *key = sc_json_string(sc_json_get(event, "key"), "");
    const sc_json *value = sc_json_get(event, "value");
    if (strstr(key, "loss") || sc_equal(key, "tracked_stats"))
        add_loss(reader, event, key);
    else if (value && value->text)
        sc_set_known(reader, sc_bytes_of(key), sc_bytes_of(value->text), false);
    return true;
}
