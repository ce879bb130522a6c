/* Megatron-LM's golden values:   {"lm loss": {"start_step": 1, "step_interval": 5, "values": {"1": 10.5,
 * "5": 10.4}}} In old files `values` is an array, and counts from 0. */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format by_step = {"golden", .trust = 4, .first_step = 1, .drops_zeros = true};
static const sc_log_format by_index = {"golden", .trust = 4, .drops_zeros = true};

static void read_series(sc_reader *reader, const sc_json *series, const sc_json *values) {
    const char *name = sc_lower_copy(reader->arena, series->key, strlen(series->key));
    sc_saw_name(reader, sc_bytes_of(name));
    sc_meaning meaning = sc_meaning_of(reader, sc_bytes_of(name));
    if (meaning.role != SC_ROLE_LOSS && meaning.role != SC_ROLE_NORM) return;
    sc_track *track =
        sc_track_for(reader, values->type == SC_JSON_OBJECT ? &by_step : &by_index, name, meaning);
    sc_value counted = {.number = sc_json_number(sc_json_get(series, "start_step"), 0), .present = true};
    double interval = sc_json_number(sc_json_get(series, "step_interval"), 1);
    SC_JSON_EACH (entry, values) {
        sc_value step = entry->key ? sc_value_of(entry->key, strlen(entry->key)) : counted,
                 value = sc_json_value(entry);
        counted.number += interval;
        bool not_logged = entry->type == SC_JSON_STRING && isnan(value.number);
        if (!sc_value_is_step(step) || !value.present || not_logged) continue;
        sc_record record = sc_record_with((int64_t)step.number, meaning.role, value);
        sc_track_add(reader, track, &record);
    }
}

bool sc_golden_document(sc_reader *reader, const sc_json *root) {
    bool found = false;
    SC_JSON_EACH (series, root) {
        const sc_json *values = sc_json_get(series, "values");
        if (!series->key || !values) continue;
        read_series(reader, series, values);
        found = true;
    }
    return found;
}
