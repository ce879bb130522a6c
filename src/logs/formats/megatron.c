/* Megatron-LM's standard output, and that of its forks Megatron-DeepSpeed and GPT-NeoX:
 *   iteration 20/ 500 | learning rate: 1.0E-04 | lm loss: 9.123456E+00 | grad norm: 1.234 | */
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

static const sc_log_format megatron = {"megatron", .trust = 5, .first_step = 1, .averaging = SC_LOSS_IS_MEAN};
static const sc_log_format neox = {"neox", .trust = 5, .first_step = 1, .averaging = SC_LOSS_IS_MEAN};

enum { MOST_OTHER_LOSSES = 8 };
typedef enum {
    STEP,
    RATE,
    LOSS,
    NORM,
    SKIPPED,
    BATCH,
    OTHER_LOSS,
    SLOTS = OTHER_LOSS + MOST_OTHER_LOSSES
} slot;
enum { LONGEST_LABEL = 48, LABEL_TAIL = 8 };

/* Lines mostly repeat their layout, so the next one is read by looking where each label was. */
typedef struct {
    slot slot;
    char text[LONGEST_LABEL];
    size_t size;
    size_t offset; /* from the start of the line */
} label;

struct sc_megatron {
    sc_track *track, *others[MOST_OTHER_LOSSES];
    size_t other_count;
    label labels[SLOTS];
    size_t label_count; /* 0: the last line was no pattern for others */
    bool has_norm;
};

typedef struct {
    sc_value values[SLOTS];
    label labels[SLOTS];
    size_t label_count;
    sc_bytes loss_name, other_names[MOST_OTHER_LOSSES];
    size_t other_count;
    int loss_fit;
} parsed_line;

static const char *skip_spaces(const char *at, const char *end) {
    while (at < end && *at == ' ') at++;
    return at;
}

/* A value counts only with its delimiter after it: a launcher or a kill can cut a line anywhere. */
static const char *scan_closed(const char *at, const char *end, slot kind, sc_value *value) {
    at = sc_value_scan(at, end, value);
    if (!at) return NULL;
    if (kind != STEP) at = skip_spaces(at, end);
    return at < end && *at == (kind == STEP ? '/' : '|') ? at : NULL;
}

static sc_record record_of(const sc_value *values) {
    sc_record record = {.step = (int64_t)values[STEP].number,
                        .loss = values[LOSS],
                        .norm = values[NORM],
                        .rate = values[RATE]};
    if (values[SKIPPED].number >= 1) record.skipped = (uint8_t)SC_MIN(values[SKIPPED].number, UINT8_MAX);
    if (record.skipped && record.loss.number == 0) record.loss.present = false; /* a mean of no steps */
    return record;
}

static void add_record(sc_reader *reader, const sc_record *record, const sc_value *values) {
    const struct sc_megatron *state = reader->state.megatron;
    sc_track_add(reader, state->track, record);
    for (size_t i = 0; i < state->other_count; i++)
        sc_track_add(reader, state->others[i],
                     &(sc_record){record->step, values[OTHER_LOSS + i], .skipped = record->skipped,
                                  .flags = record->flags & SC_STEP_SPAN_UNSURE});
}

static bool is_label_at(const label *wanted, const char *text, const char *end) {
    const char *at = text + wanted->offset;
    if ((size_t)(end - text) < wanted->offset + wanted->size) return false;
    for (size_t i = 0; i + LABEL_TAIL < wanted->size; i += LABEL_TAIL)
        if (memcmp(at + i, wanted->text + i, LABEL_TAIL) != 0) return false;
    return memcmp(at + wanted->size - LABEL_TAIL, wanted->text + wanted->size - LABEL_TAIL, LABEL_TAIL) == 0;
}

/* A wider value shifts the rest of the line by a few places. */
static bool find_label(label *wanted, const char *text, const char *end, ptrdiff_t *shift) {
    size_t before = wanted->offset;
    static const ptrdiff_t nudges[] = {0, 1, -1, 2, -2, 3, -3, 4, -4};
    for (size_t i = 0; i < SC_COUNT(nudges); i++) {
        ptrdiff_t offset = (ptrdiff_t)before + *shift + nudges[i];
        wanted->offset = (size_t)SC_MAX(offset, 0);
        if (!is_label_at(wanted, text, end)) continue;
        *shift += nudges[i];
        return true;
    }
    wanted->offset = before;
    return false;
}

bool sc_megatron_repeat(sc_reader *reader, const char *text, const char *end) {
    struct sc_megatron *state = reader->state.megatron;
    if (!state->label_count || reader->line_is_cut) return false;
    sc_value values[SLOTS]; /* the labels fill in those of the other losses */
    memset(values, 0, OTHER_LOSS * sizeof *values);
    ptrdiff_t shift = 0;
    for (label *wanted = state->labels; wanted < state->labels + state->label_count; wanted++) {
        if (!find_label(wanted, text, end, &shift)) return false;
        if (!scan_closed(skip_spaces(text + wanted->offset + wanted->size, end), end, wanted->slot,
                         &values[wanted->slot]))
            return false;
    }
    if (!sc_value_is_step(values[STEP]) ||
        (!state->has_norm && memmem(text, (size_t)(end - text), "grad norm", 9)))
        return false;
    sc_record record = record_of(values);
    add_record(reader, &record, values);
    return true;
}

static slot slot_of(sc_reader *reader, sc_bytes name, parsed_line *parsed) {
    if (sc_bytes_are(name, "learning rate")) return RATE;
    if (sc_bytes_are(name, "grad norm")) return NORM;
    if (sc_bytes_are(name, "global batch size")) return BATCH;
    if (sc_bytes_are(name, "number of skipped iterations")) return SKIPPED;
    sc_meaning meaning = sc_meaning_of(reader, name);
    if (sc_bytes_are(name, "lm loss") && !reader->keys.loss_key) meaning.fit = SC_FIT_EXACT + 1;
    sc_saw_name(reader, name);
    if (meaning.role != SC_ROLE_LOSS || (reader->keys.loss_key && !meaning.asked)) return SLOTS;
    if (meaning.fit <= SC_MAX(parsed->loss_fit, SC_FIT_DOUBTFUL)) {
        if (parsed->other_count == MOST_OTHER_LOSSES || meaning.fit == parsed->loss_fit) return SLOTS;
        parsed->other_names[parsed->other_count] = name;
        return (slot)(OTHER_LOSS + parsed->other_count++);
    }
    parsed->loss_name = name;
    parsed->loss_fit = meaning.fit;
    return LOSS;
}

static void keep_label(parsed_line *parsed, const sc_line *line, slot kind, const char *start,
                       const char *stop) {
    label found = {.slot = kind, .size = (size_t)(stop - start), .offset = (size_t)(start - line->text)};
    size_t at = 0;
    while (at < parsed->label_count && parsed->labels[at].slot != kind) at++;
    if (found.size >= LABEL_TAIL && found.size <= LONGEST_LABEL)
        memcpy(found.text, line->raw + found.offset, found.size);
    else
        found.size = 0;
    parsed->labels[at] = found;
    parsed->label_count += at == parsed->label_count;
}

static void read_fields(sc_reader *reader, const sc_line *line, const char *bar, parsed_line *parsed) {
    const char *end = line->text + line->size;
    for (const char *next = NULL; bar && (next = strchr(bar + 1, '|')) != NULL; bar = next) {
        const char *name = skip_spaces(bar + 1, next), *stop = memchr(name, ':', (size_t)(next - name));
        if (!stop) /* in 2019 a space stood before the value */
            for (stop = next - 1; stop > name && (stop[-1] != ' ' || *stop == ' ');) stop--;
        if (stop <= name) continue;
        bool colon = *stop == ':';
        sc_value value = {0};
        if (!scan_closed(skip_spaces(stop + colon, end), end, LOSS, &value)) continue;
        slot kind = slot_of(reader, (sc_bytes){name, (size_t)(stop - name) - !colon}, parsed);
        if (kind == SLOTS) continue;
        parsed->values[kind] = value;
        if (kind != BATCH) keep_label(parsed, line, kind, bar, stop + colon);
        if (kind == SKIPPED && strstr(next, "iteration ")) break; /* another rank's line is glued on */
    }
}

/* Finds `iteration N/ TOTAL |`, and returns its bar. */
static const char *find_step(const sc_line *line, parsed_line *parsed) {
    const char *end = line->text + line->size;
    for (const char *at = strstr(line->text, "iteration "); at; at = strstr(at + 1, "iteration ")) {
        const char *slash = scan_closed(skip_spaces(at + 10, end), end, STEP, &parsed->values[STEP]);
        if (!slash || !sc_value_is_step(parsed->values[STEP])) continue;
        const char *bar = slash + 1 + strspn(slash + 1, " 0123456789");
        if (*bar != '|') continue;
        keep_label(parsed, line, STEP, at, at + 10);
        return bar;
    }
    return NULL;
}

static bool read_validation(sc_reader *reader, const sc_line *line) {
    const char *at = strstr(line->text, "validation loss at ");
    if (!at && !strstr(line->text, " results at ")) return false;
    const char *bar = strchr(at ? at : line->text, '|');
    if (!bar) return false;
    sc_value loss = sc_value_after(bar, "loss value");
    sc_add_validation(reader, sc_value_after(line->text, "at iteration"),
                      loss.present ? loss : sc_value_after(bar, "loss"));
    return true;
}

/* A hint of the version: logs from 2026 have microseconds in the time stamp. See widen_second_line(). */
static bool has_microseconds(const sc_line *line, const label *step) {
    const char *at = line->text + step->offset;
    while (at > line->text && at[-1] == ' ') at--;
    return at - line->text > 8 && at[-1] == ']' && at[-8] == '.';
}

static void remember_layout(struct sc_megatron *state, const parsed_line *parsed) {
    bool usable = parsed->values[LOSS].present && parsed->values[SKIPPED].number == 0;
    for (size_t i = 0; i < parsed->label_count; i++) usable &= parsed->labels[i].size > 0;
    memcpy(state->labels, parsed->labels, sizeof state->labels);
    state->label_count = usable ? parsed->label_count : 0;
    state->has_norm = parsed->values[NORM].present;
}

bool sc_megatron_line(sc_reader *reader, const sc_line *line) {
    if (read_validation(reader, line)) return true;
    if (reader->keys.step_key && !sc_equal(reader->keys.step_key, "iteration")) return false;
    parsed_line parsed = {0};
    const char *bar = find_step(line, &parsed);
    if (!bar || strstr(line->text, "reduced_train_loss")) return false;
    bool known = strstr(bar, "lm loss") || strstr(bar, "lm_loss") || strstr(bar, "consumed samples") ||
                 strstr(bar, "elapsed time per iteration") || strstr(bar, "number of skipped");
    if (!known) return false;
    read_fields(reader, line, bar, &parsed);
    sc_record record = record_of(parsed.values);
    bool finished = parsed.values[SKIPPED].present;
    if (!record.loss.present && (!finished || reader->keys.loss_key)) return true;
    if (!record.loss.present && !record.skipped && !strstr(bar, "lm loss"))
        record.flags |= SC_STEP_HIDDEN_NAN;

    if (!reader->state.megatron) reader->state.megatron = SC_NEW(reader->arena, struct sc_megatron, 1);
    struct sc_megatron *state = reader->state.megatron;
    const sc_log_format *format =
        strstr(bar, "approx flops") || sc_bytes_are(parsed.loss_name, "lm_loss") ? &neox : &megatron;
    if (!state->track)
        state->track = sc_track_for(reader, format, reader->keys.loss_key ? reader->keys.loss_key : "lm loss",
                                    (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT, reader->keys.loss_key != NULL});
    state->other_count = parsed.other_count;
    for (size_t i = 0; i < parsed.other_count; i++)
        state->others[i] =
            sc_track_for(reader, format,
                         sc_strndup(&reader->scratch, parsed.other_names[i].data, parsed.other_names[i].size),
                         (sc_meaning){SC_ROLE_LOSS, SC_FIT_DOUBTFUL});
    if (!state->track->count && has_microseconds(line, &parsed.labels[0]))
        record.flags |= SC_STEP_SPAN_UNSURE;
    if (parsed.values[BATCH].present && !state->track->count &&
        !sc_log_setting_text(reader->log, "global_batch_size"))
        sc_set_number(reader, "global_batch_size", parsed.values[BATCH]);
    reader->state.in_arguments = false;
    add_record(reader, &record, parsed.values);
    remember_layout(state, &parsed);
    return true;
}
