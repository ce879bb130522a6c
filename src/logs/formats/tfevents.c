/* TensorBoard event files: checksummed records, each a protobuf Event with a step and some tagged values. */
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format tfevents = {"tfevents", .trust = 4, .first_step = -1,
                                       .averaging = SC_LOSS_UNKNOWN};

enum {
    HEADER = 12,
    FOOTER = 4,
    LARGEST_RECORD = 16 << 20,
    LONGEST_TAG = 200,
    LONGEST_TEXT = 64 << 10,
    WHOLE_CONFIGURATION = 100
};
enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
enum {
    EVENT_STEP = 2,
    EVENT_SUMMARY = 5,
    SUMMARY_VALUE = 1,
    VALUE_TAG = 1,
    VALUE_SIMPLE = 2,
    VALUE_TENSOR = 8
};
enum {
    TENSOR_TYPE = 1,
    TENSOR_BYTES = 4,
    TENSOR_FLOATS = 5,
    TENSOR_DOUBLES = 6,
    TENSOR_STRINGS = 8,
    FLOAT32 = 1,
    FLOAT64 = 2
};

static uint64_t little_endian(const char *bytes, size_t size) {
    uint64_t value = 0;
    while (size--) value = value << 8 | (unsigned char)bytes[size];
    return value;
}

/* CRC-32C, four bits at a time, masked as TensorFlow does. */
static bool checksum_holds(const char *bytes, size_t size) {
    static const uint32_t table[16] = {0x00000000, 0x105ec76f, 0x20bd8ede, 0x30e349b1, 0x417b1dbc, 0x5125dad3,
                                       0x61c69362, 0x7198540d, 0x82f63b78, 0x92a8fc17, 0xa24bb5a6, 0xb21572c9,
                                       0xc38d26c4, 0xd3d3e1ab, 0xe330a81a, 0xf36e6f75};
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned char)bytes[i];
        crc = crc >> 4 ^ table[crc & 15];
        crc = crc >> 4 ^ table[crc & 15];
    }
    crc = ~crc;
    return (uint32_t)((crc >> 15 | crc << 17) + 0xa282ead8U) == little_endian(bytes + size, FOOTER);
}

bool sc_is_tfevents(const sc_source *source) {
    return source->size >= HEADER && checksum_holds(source->data, 8);
}

typedef struct {
    uint64_t number, integer;
    sc_bytes bytes; /* of every type but a varint */
} proto_field;

static bool take_varint(sc_bytes *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; rest->size && shift < 64; shift += 7) {
        unsigned char byte = (unsigned char)*rest->data++;
        rest->size--;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool take_field(sc_bytes *rest, proto_field *field) {
    uint64_t key = 0, size = 0;
    if (!take_varint(rest, &key)) return false;
    *field = (proto_field){.number = key >> 3, .bytes = {"", 0}};
    switch (key & 7) {
    case VARINT: return take_varint(rest, &field->integer);
    case FIXED64: size = 8; break;
    case FIXED32: size = 4; break;
    case DELIMITED:
        if (!take_varint(rest, &size)) return false;
        break;
    default: return false;
    }
    if (size > rest->size) return false;
    field->bytes = (sc_bytes){rest->data, size};
    *rest = (sc_bytes){rest->data + size, rest->size - size};
    return true;
}

static sc_value scalar_of(sc_bytes bytes, uint64_t type) {
    if (bytes.size != (type == FLOAT32 ? 4U : 8U) || (type != FLOAT32 && type != FLOAT64))
        return (sc_value){0};
    union {
        uint64_t bits;
        double wide;
    } eight = {little_endian(bytes.data, bytes.size)};
    union {
        uint32_t bits;
        float narrow;
    } four = {(uint32_t)eight.bits};
    return (sc_value){
        .number = type == FLOAT32 ? four.narrow : eight.wide, .decimals = SC_ALL_DECIMALS, .present = true};
}

typedef struct {
    char tag[LONGEST_TAG + 1];
    sc_value number;
    sc_bytes text;
} tagged_value;

static void read_tensor(sc_bytes rest, tagged_value *out) {
    uint64_t type = 0;
    sc_bytes content = {"", 0};
    int pieces = 0;
    for (proto_field field; take_field(&rest, &field);) {
        if (field.number == TENSOR_TYPE) type = field.integer;
        if (field.number == TENSOR_STRINGS) out->text = field.bytes;
        if (field.number < TENSOR_BYTES || field.number > TENSOR_DOUBLES) continue;
        content = field.bytes;
        pieces++;
    }
    if (pieces == 1) out->number = scalar_of(content, type);
}

static void read_value(sc_bytes rest, tagged_value *out) {
    for (proto_field field; take_field(&rest, &field);) {
        if (field.number == VALUE_SIMPLE) out->number = scalar_of(field.bytes, FLOAT32);
        if (field.number == VALUE_TENSOR) read_tensor(field.bytes, out);
        for (size_t i = 0; field.number == VALUE_TAG && i < SC_MIN(field.bytes.size, LONGEST_TAG); i++)
            out->tag[i] = sc_lower(field.bytes.data[i]);
    }
}

/* Megatron-LM writes a text for each argument, and the Hugging Face Trainer one JSON object for all. */
static void add_text(sc_reader *reader, sc_bytes name, sc_bytes raw) {
    sc_bytes text = {sc_lower_copy(&reader->scratch, raw.data, raw.size), raw.size};
    sc_json *object = NULL;
    if (text.data[0] == '{' &&
        sc_json_parse(&reader->scratch, text.data, text.size, &object, NULL, NULL) == SC_OK) {
        sc_set_members(reader, object);
    } else {
        sc_set_argument(reader, name, text);
        reader->log->all_settings |= reader->log->settings.count >= WHOLE_CONFIGURATION &&
                                     sc_log_setting_text(reader->log, "tensor_model_parallel_size");
    }
    sc_arena_free(&reader->scratch);
}

static void add_value(sc_reader *reader, int64_t step, const tagged_value *value) {
    sc_bytes tag = {value->tag, strlen(value->tag)};
    if (value->text.data && sc_ends_with(value->tag, "/text_summary") && value->text.size < LONGEST_TEXT)
        add_text(reader, (sc_bytes){tag.data, tag.size - strlen("/text_summary")}, value->text);
    if (!value->number.present) return;
    sc_saw_name(reader, tag);
    sc_add_value(reader, &tfevents, step, value->tag, sc_meaning_of(reader, tag), value->number);
}

static void read_event(sc_reader *reader, sc_bytes rest) {
    uint64_t step = 0;
    sc_bytes summary = {0};
    for (proto_field field; take_field(&rest, &field);) {
        if (field.number == EVENT_STEP) step = field.integer;
        if (field.number == EVENT_SUMMARY) summary = field.bytes;
    }
    for (proto_field field; step < (uint64_t)1 << 52 && take_field(&summary, &field);) {
        tagged_value value = {0};
        if (field.number == SUMMARY_VALUE) read_value(field.bytes, &value);
        add_value(reader, (int64_t)step, &value);
    }
}

/* Images and graphs can be huge, and hold no scalar. */
static sc_status skip_bytes(sc_source *source, uint64_t size, sc_error *err) {
    while (size > source->size && !source->ended) {
        size -= source->size;
        sc_source_drop(source, source->size);
        SC_TRY(sc_source_more(source, err));
    }
    sc_source_drop(source, SC_MIN(size, source->size));
    return SC_OK;
}

sc_status sc_read_tfevents(sc_reader *reader, sc_source *source, sc_error *err) {
    for (size_t record = 1;; record++) {
        SC_TRY(sc_source_want(source, HEADER, err));
        if (source->size < HEADER) return SC_OK;
        if (!checksum_holds(source->data, 8)) {
            sc_log_note(reader, "record %zu of `%s` is corrupt; nothing after it was read", record,
                        source->path);
            return SC_OK;
        }
        uint64_t size = SC_MIN(little_endian(source->data, 8), UINT64_MAX / 2),
                 whole = HEADER + size + FOOTER;
        if (size <= LARGEST_RECORD) {
            SC_TRY(sc_source_want(source, whole, err));
            if (source->size < whole) return SC_OK; /* a running job's last record */
            if (checksum_holds(source->data + HEADER, size))
                read_event(reader, (sc_bytes){source->data + HEADER, size});
            else
                sc_log_note(reader, "`%s` has corrupt records, which were dropped", source->path);
        }
        SC_TRY(skip_bytes(source, whole, err));
    }
}
