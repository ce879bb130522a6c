/* Keeping and comparing settings. Of an unknown one only hashes are kept, so it can never be printed. */
#include "logs/formats/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_SETTINGS = 8192, LONGEST_VALUE = 1024, LONGEST_SHOWN = 24 };

static uint64_t key_of(sc_bytes name) { return sc_hash_bytes(name.data, name.size); }

static const char *kept_value(sc_arena *arena, sc_bytes value, bool known) {
    while (value.size && strchr(" '\"", value.data[value.size - 1])) value.size--;
    for (; value.size && strchr(" '\"", value.data[0]); value.size--) value.data++;
    if (sc_word_in(value, "null ")) value = (sc_bytes){"none", 4};
    if (known && value.size <= LONGEST_VALUE) return sc_strndup(arena, value.data, value.size);
    return sc_format(arena, "#%" PRIx64, sc_hash_bytes(value.data, value.size));
}

static sc_log_setting *put(sc_reader *reader, sc_bytes name, sc_known_setting known, sc_bytes value,
                           bool overrides) {
    sc_log *log = reader->log;
    if (known.name) name = sc_bytes_of(known.name);
    sc_log_setting *setting = sc_table_get(&log->settings_by_key, key_of(name));
    sc_log_setting found = {.value = kept_value(&reader->scratch, value, known.effect != SC_ACTS_UNKNOWN),
                            .key = key_of(name)};
    if (!setting) {
        if (log->settings.count >= MOST_SETTINGS) return NULL;
        setting = SC_NEW(reader->arena, sc_log_setting, 1);
        setting->key = found.key;
        if (known.effect != SC_ACTS_UNKNOWN) setting->name = sc_strndup(reader->arena, name.data, name.size);
        SC_PUSH(reader->arena, &log->settings, setting);
        sc_table_put(reader->arena, &log->settings_by_key, found.key, setting);
    } else if (!overrides) {
        setting->doubtful |= !setting->certain && !sc_settings_agree(setting, &found);
        return setting;
    }
    if (!sc_equal(setting->value, found.value)) setting->value = sc_strdup(reader->arena, found.value);
    setting->doubtful = false;
    setting->certain = overrides;
    return setting;
}

sc_log_setting *sc_set_argument(sc_reader *reader, sc_bytes name, sc_bytes value) {
    sc_known_setting known = sc_setting_known(name);
    if (known.effect == SC_ACTS_UNKNOWN && sc_setting_looks_harmless(name)) return NULL;
    /* A dump can hold a name and its alias: an alias that is not set must not hide the name. */
    bool is_alias = known.name && !sc_bytes_are(name, known.name);
    if (is_alias && (sc_word_in(value, "none null ") || sc_log_setting_text(reader->log, known.name)))
        return NULL;
    return put(reader, name, known, value, true);
}

void sc_set_known(sc_reader *reader, sc_bytes name, sc_bytes value, bool overrides) {
    sc_known_setting known = sc_setting_known(name);
    if (known.effect != SC_ACTS_UNKNOWN && value.size) put(reader, name, known, value, overrides);
}

void sc_set_members(sc_reader *reader, const sc_json *object) {
    SC_JSON_EACH (member, object) {
        const char *value =
            member->type == SC_JSON_BOOL ? (sc_json_true(member) ? "true" : "false") : member->text;
        if (member->key && value) sc_set_known(reader, sc_bytes_of(member->key), sc_bytes_of(value), false);
    }
}

void sc_set_text(sc_reader *reader, const char *name, sc_bytes value) {
    sc_set_known(reader, sc_bytes_of(name), value, true);
}

void sc_set_number(sc_reader *reader, const char *name, sc_value value) {
    char text[32];
    if (!sc_value_is_step(value)) return;
    int size = snprintf(text, sizeof text, "%" PRId64, (int64_t)value.number);
    sc_set_text(reader, name, (sc_bytes){text, (size_t)size});
}

const sc_log_setting *sc_log_setting_named(const sc_log *log, const char *name) {
    return sc_table_get(&log->settings_by_key, key_of(sc_bytes_of(name)));
}

const char *sc_log_setting_text(const sc_log *log, const char *name) {
    const sc_log_setting *setting = sc_log_setting_named(log, name);
    return setting ? setting->value : NULL;
}

static double number_of(const char *value, double fallback) {
    double number = 0;
    if (sc_equal(value, "true")) return 1;
    if (sc_equal(value, "false")) return 0;
    return value && sc_parse_double(value, &number) ? number : fallback;
}

double sc_log_setting_number(const sc_log *log, const char *name, double fallback) {
    return number_of(sc_log_setting_text(log, name), fallback);
}

static bool is_off(const char *value) { return sc_equal(value, "none") || sc_equal(value, "false"); }

/* An argument in doubt may have lost its end. Any other setting in doubt may be anything. */
static bool may_be(const sc_log_setting *doubted, const sc_log_setting *other) {
    return doubted->doubtful &&
           (!doubted->certain || !doubted->name || sc_starts_with(other->value, doubted->value));
}

bool sc_settings_agree(const sc_log_setting *a, const sc_log_setting *b) {
    if (sc_equal(a->value, b->value) || number_of(a->value, NAN) == number_of(b->value, NAN)) return true;
    return (is_off(a->value) && is_off(b->value)) || may_be(a, b) || may_be(b, a);
}

const char *sc_setting_shown(const sc_log_setting *setting) {
    const char *value = setting->value;
    if (!setting->name || sc_setting_known(sc_bytes_of(setting->name)).effect == SC_ACTS_SOURCE) return NULL;
    size_t size = strlen(value);
    return size && size <= LONGEST_SHOWN &&
                   strspn(value, "abcdefghijklmnopqrstuvwxyz0123456789_.,+-[]() ") == size
               ? value
               : NULL;
}
