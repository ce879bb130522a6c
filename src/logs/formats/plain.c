/* Users' own print lines:   Epoch 1, step [10/500] loss=2.3456 grad norm: 1.25 */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format plain = {"text", .first_step = -1, .averaging = SC_LOSS_UNKNOWN,
                                    .drops_zeros = true};

enum { EVALUATION_COST = 45 };

/* `[eval] step 10 loss 2.3`. The word must stand alone: `test` in a path or a host's name means nothing. */
static bool marks_evaluation(const char *text, const char *end) {
    sc_bytes rest = {text, (size_t)(end - text)}, word = {0};
    while (sc_next_word(&rest, &word)) {
        bool alone = (word.data == text || strchr(" [(|*:\t", word.data[-1])) &&
                     strchr(" ]):|,\t", word.data[word.size]);
        if (alone && sc_word_is_validation(word)) return true;
    }
    return false;
}

static const char *name_end(const sc_field *field) { return field->name.data + field->name.size; }

/* The mark may stand before the step, or just before the loss. Between them it belongs to another value. */
static bool is_evaluation(const char *text, const sc_field *step, const sc_field *loss) {
    if (!step || step > loss) return marks_evaluation(text, loss->name.data);
    return marks_evaluation(text, name_end(step)) || marks_evaluation(name_end(loss - 1), loss->name.data);
}

/* A count with no name: `[10/500]`, or a progress bar's `| 10/500 [`. */
static sc_value find_count(const char *text, const char *end) {
    for (const char *at = text; at < end; at++) {
        if (at > text && at[-1] != '[' && at[-1] != '|' && at[-1] != '(') continue;
        const char *digits = at + strspn(at, " ");
        size_t size = strspn(digits, "0123456789");
        if (!size || digits[size] != '/') continue;
        const char *after = digits + size + 1 + strspn(digits + size + 1, " ");
        after += strspn(after, "0123456789");
        if (*after == ']' || *after == ')' || (*after == ' ' && !sc_is_digit(after[1])))
            return sc_value_of(digits, size);
    }
    return (sc_value){0};
}

static bool may_hold_record(const sc_reader *reader, const char *text) {
    if (reader->keys.loss_key || !reader->state.has_steps) return true;
    static const char *const words[] = {"loss", "norm", "nll",     "xent", "cost",
                                        "ce",   "mse",  "entropy", "epoch"};
    for (size_t i = 0; i < SC_COUNT(words); i++)
        if (strstr(text, words[i])) return true;
    return false;
}

bool sc_plain_line(sc_reader *reader, const sc_line *line) {
    const char *text = line->text;
    if (!may_hold_record(reader, text) || (reader->state.megatron && !reader->keys.loss_key)) return false;
    sc_field fields[SC_MOST_FIELDS], count_field = {0};
    size_t count = sc_split_fields(text, line->size, fields, SC_MOST_FIELDS);
    sc_roles roles = sc_find_roles(reader, fields, count);
    const sc_field *loss = roles.field[SC_ROLE_LOSS], *step = roles.field[SC_ROLE_STEP],
                   *epoch = roles.field[SC_ROLE_EPOCH];
    for (size_t i = 0; i < count && step && roles.fit[SC_ROLE_STEP] > 70; i++)
        sc_saw_name(reader, fields[i].name);
    if (epoch && !loss && !step) reader->state.epoch = epoch->value;
    sc_field heading = {.value = reader->state.epoch};
    if (!epoch && heading.value.present) roles.field[SC_ROLE_EPOCH] = &heading;
    if (!loss && !roles.field[SC_ROLE_VALIDATION] && !(step && roles.field[SC_ROLE_NORM])) return false;
    /* With no step beside it, a whole number is a count or a flag, not a loss. */
    if (!step && loss && loss->value.decimals <= 0 && isfinite(loss->value.number)) return false;
    /* Errors and settings name losses too. */
    if (!step && (strstr(text, "error") || strstr(text, "namespace(") || strstr(text, "....") ||
                  strstr(text, "warning")))
        return false;

    bool in_bar = strstr(text, "%|") != NULL;
    if (loss && !step && !reader->keys.step_key) {
        const char *from =
            epoch && epoch->name.data < loss->name.data ? epoch->name.data + epoch->name.size + 2 : text;
        count_field.value = in_bar ? find_count(strstr(text, "%|"), text + line->size)
                                   : find_count(SC_MIN(from, loss->name.data), loss->name.data);
        if (sc_value_is_step(count_field.value)) roles.field[SC_ROLE_STEP] = &count_field;
    }
    if (loss && is_evaluation(text, step, loss))
        roles.fit[SC_ROLE_LOSS] = SC_MAX(roles.fit[SC_ROLE_LOSS] - EVALUATION_COST, 1);
    sc_track *track = sc_add_roles(reader, &plain, &roles, sc_rank_in(text));
    if (track && in_bar) {
        track->redrawn = true;
        track->steps_guessed |=
            !step; /* a bar's count and the value beside it are drawn at different times */
    }
    return roles.field[SC_ROLE_STEP] != NULL;
}
