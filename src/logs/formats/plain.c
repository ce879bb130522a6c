/* Users' own print lines:   Epoch 1, step [10/500] loss=2.3456 grad norm: 1.25 */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

static const sc_log_format plain = SC_GENERAL_FORMAT("text", 0);

/* The same lines, numbered by the step on a line above them. */
static const sc_log_format headed = SC_GENERAL_FORMAT("text", 0);

enum { MOST_UNDER_A_HEADING = 16, RISES_PER_FALL = 3, SURE_STEP = 70 };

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
    if (!step || step > loss || name_end(loss - 1) > loss->name.data)
        return marks_evaluation(text, loss->name.data);
    return marks_evaluation(text, name_end(step)) || marks_evaluation(name_end(loss - 1), loss->name.data);
}

typedef struct {
    sc_value epoch, step;
    double total;
} counts;

static const char *scan_count(const char *at, sc_value *value) {
    at += strspn(at, " ");
    size_t size = strspn(at, "0123456789");
    *value = sc_value_of(at, size);
    return size && at[size] != '.' ? at + size : NULL;
}

/* The whole number that ends just before the bracket at `at`: the 2 of `[2][`, `[2/10] [` and `Train: 2 [`.
 */
static sc_value number_before(const char *text, const char *at) {
    while (at > text && strchr(" ,:])", at[-1])) at--;
    const char *start = at;
    while (start > text && (sc_is_digit(start[-1]) || start[-1] == '/')) start--;
    bool apart = start == text || strchr("[( ", start[-1]);
    bool is_rank = memmem(text, (size_t)(start - text), "rank", 4) && start - text < 12;
    return apart && !is_rank ? sc_value_of(start, (size_t)(at - start)) : (sc_value){0};
}

/* The last count with no name before `end`: `[10/500]`, a bar's `| 10/500 [`, `[2, 2000]` or `epoch 2:
 * 10/500`. The number before it is the epoch. */
static counts find_counts(const char *text, const char *from, const char *end, bool first) {
    counts found = {0};
    for (const char *at = from; at < end && !(first && found.step.present); at++) {
        if (at > text && !strchr("[|(", at[-1]) && !(at - text > 1 && at[-1] == ' ' && strchr(":,-", at[-2])))
            continue;
        sc_value left, right;
        const char *mark = scan_count(at, &left);
        if (mark) mark += *mark == ' ' && mark[1] == '/';
        const char *after = mark && (*mark == '/' || *mark == ',') ? scan_count(mark + 1, &right) : NULL;
        if (!after) continue;
        if (*mark == ',' && at > text && at[-1] == '[' && *after == ']')
            found = (counts){left, right};
        else if (*mark == '/' && left.number <= right.number &&
                 (strchr("]),", *after) || (*after == ' ' && !sc_is_digit(after[1]))))
            found = (counts){at > text ? number_before(text, at - 1) : (sc_value){0}, left, right.number};
    }
    return found;
}

/* A count that stands before its name: `after 10 steps`, or ESPnet's `2epoch:train:1-10batch`. `over 10
 * steps` and `converged after 10 steps` give a length, and no count. */
static counts find_counts_before_names(const char *text, const char *end) {
    counts found = {0};
    for (const char *at = text; at < end; at++) {
        if (!sc_is_digit(*at) || (at > text && (sc_is_word(at[-1]) || at[-1] == '.'))) continue;
        sc_value count;
        const char *after = scan_count(at, &count);
        if (!after) continue;
        bool follows_after =
            at - text >= 6 && sc_starts_with(at - 6, "after ") && (at - text < 8 || !sc_is_letter(at[-8]));
        bool ends_range = at - text >= 2 && at[-1] == '-' && sc_is_digit(at[-2]);
        bool ordinal = sc_word_in((sc_bytes){after, strcspn(after, " ")}, "st nd rd th ");
        const char *name = after + (ordinal ? 3 : *after == ' ');
        if (name >= end) continue;
        sc_bytes word = {name, strspn(name, "abcdefghijklmnopqrstuvwxyz")};
        if (sc_word_in(word, "epoch ") && (name == after || ordinal)) found.epoch = count;
        if ((follows_after || ends_range || ordinal) &&
            sc_word_in(word, "step steps iter iters iteration iterations batch batches update updates "))
            found.step = count;
    }
    return found;
}

/* LeRobot prints `step:800`, and then `step:1K` several times. The steps go on at their interval, as long as
 * that rounds to what is printed. */
static sc_value unrounded_step(const sc_track *last, const char *text) {
    const char *name = strstr(text, "step");
    sc_value thousands;
    const char *unit = name ? scan_count(name + 4 + strspn(name + 4, ":="), &thousands) : NULL;
    if (!unit || *unit != 'k' || sc_is_word(unit[1])) return (sc_value){0};
    double printed = 1000 * thousands.number, next = NAN;
    if (last && !last->steps_guessed && last->count > 1)
        next = (double)(2 * last->steps[last->count - 1].step - last->steps[last->count - 2].step);
    return (sc_value){fabs(next - printed) <= 500 ? next : printed, .present = true};
}

static bool may_hold_record(const sc_reader *reader, const char *text) {
    const sc_track *last = reader->state.last_track;
    if (reader->keys.loss_key || !reader->state.has_steps || reader->state.heading.used ||
        (last && strstr(text, last->name)))
        return true;
    static const char *const words[] = {"loss", "norm", "nll",     "xent",  "cost",
                                        "ce",   "mse",  "entropy", "epoch", "kl"};
    for (size_t i = 0; i < SC_COUNT(words); i++)
        if (strstr(text, words[i])) return true;
    return false;
}

/* A line with a step and no loss numbers the losses below it. Once it has, only its like can follow it. */
static void read_heading(sc_reader *reader, const sc_line *line, const sc_field *step) {
    struct sc_heading *heading = &reader->state.heading;
    sc_bytes text = {line->text, line->size};
    bool evaluation = marks_evaluation(line->text, line->text + line->size);
    heading->evaluation |= evaluation && heading->used;
    if (sc_has_word(text, "train training ") && !evaluation) heading->evaluation = false;
    if (!step || evaluation ||
        sc_has_word(text, "saving saved save checkpoint resuming resumed loading loaded "))
        return;
    uint64_t name = sc_name_id(step->name);
    if (!heading->used || name == heading->name)
        *heading = (struct sc_heading){step->value, name, heading->used};
}

static void add_under_heading(sc_reader *reader, sc_roles roles) {
    struct sc_heading *heading = &reader->state.heading;
    sc_field step = {.value = heading->step, .meaning = {SC_ROLE_STEP, SC_FIT_DOUBTFUL}};
    step.value.ends_line = false;
    roles.field[SC_ROLE_STEP] = &step;
    roles.field[SC_ROLE_VALIDATION] = NULL; /* it is listed already */
    sc_track *track = sc_add_roles(reader, &headed, &roles);
    if (!track) return;
    heading->used = true;
    track->falls += step.value.number < track->last_heading;
    track->rises += step.value.number > track->last_heading;
    track->last_heading = step.value.number;
}

/* Any line can mention a step. It was a heading only if every loss had one above it, few shared one, and they
 * mostly rose: a model's answers say `Step 2:` too. */
void sc_plain_finish(sc_reader *reader) {
    SC_EACH (sc_track *, each, &reader->tracks) {
        sc_track *track = *each;
        if (track->format != &headed || track->meaning.role != SC_ROLE_LOSS) continue;
        bool crowded = !track->several_ranks && (track->records > MOST_UNDER_A_HEADING * track->count ||
                                                 (track->count == 1 && track->records > 1) ||
                                                 track->rises < RISES_PER_FALL * track->falls);
        SC_EACH (sc_track *, counted, &reader->tracks)
            crowded |= (*counted)->format == &plain && (*counted)->steps_guessed &&
                       (*counted)->group == track->group && (*counted)->evaluation == track->evaluation &&
                       (*counted)->records > track->records && sc_equal((*counted)->name, track->name);
        if (crowded) track->count = track->in_order = 0;
    }
}

/* `[tp2] step 1 ...` or `baseline: step 1 ...`. A zero, as in `[dp0]`, numbers a rank. */
static sc_bytes run_in_prefix(const char *text) {
    const char *start = text + strspn(text, " [(");
    size_t size = strcspn(start, "]):|,");
    sc_bytes prefix = {start, size};
    if (sc_has_word(prefix, "step iter iteration epoch loss ")) prefix.size = strcspn(start, " ");
    while (prefix.size && start[prefix.size - 1] == ' ') prefix.size--;
    bool device = sc_starts_with(start, "gpu") || sc_starts_with(start, "node") || sc_rank_in(text);
    return !device && prefix.size && start[prefix.size - 1] != '0' && sc_names_run(prefix) >= SC_RUN_LAYOUT &&
                   !sc_has_word(prefix, "loss ")
               ? prefix
               : (sc_bytes){0};
}

/* `| loss | 2.5 |`, a row of a box of names and values. */
static const char *without_box(sc_reader *reader, const sc_line *line) {
    const char *middle = line->text[0] == '|' ? strchr(line->text + 1, '|') : NULL;
    if (!middle || strchr(middle + 1, '|') != line->text + line->size - 1) return line->text;
    char *text = sc_strdup(&reader->scratch, line->text);
    text[middle - line->text] = ':';
    return text;
}

/* Errors and settings name losses too. With no step beside it, a whole number is a count or a flag. */
static bool is_no_record(const char *text, const sc_field *loss) {
    if (loss && loss->value.present &&
        ((loss->value.decimals <= 0 && isfinite(loss->value.number)) || sc_is_list(name_end(loss))))
        return true;
    if (loss && loss->value.number == 0 && loss->value.decimals == 1 && strstr(text, " = 0.0"))
        return true; /* source code */
    return strstr(text, "error") || strstr(text, "namespace(") || strstr(text, "....") ||
           strstr(text, "warning");
}

/* `step 5 loss: ?`, where the lines before had a number under that name. */
static bool find_blank_loss(const sc_reader *reader, const char *text, sc_field *out) {
    const sc_track *last = reader->state.last_track;
    const char *name = last && last->format == &plain ? strstr(text, last->name) : NULL;
    const char *mark = name ? name + strlen(last->name) : "";
    if ((*mark != ':' && *mark != '=') || reader->line_is_cut) return false;
    *out = (sc_field){{name, strlen(last->name)}, {.blank = true}};
    return true;
}

/* `step 1 baseline=2.31 fsdp=2.32`: only the runs have names, and their values start out alike. */
static bool find_unnamed_losses(const sc_reader *reader, sc_field *fields, size_t count) {
    const sc_track *last = reader->state.last_track;
    sc_field *first = NULL;
    bool found = false;
    for (sc_field *field = fields; field < fields + count; field++) {
        if (field->meaning.role || field->value.decimals <= 0 || !sc_names_run(field->name) ||
            sc_names_other_measure(field->name))
            continue;
        if (!first) first = field;
        bool seen = last && sc_name_id(sc_bytes_of(last->name)) == sc_name_id(first->name);
        if (field == first || !(seen || sc_start_alike(first->value.number, field->value.number))) continue;
        first->meaning = field->meaning = (sc_meaning){SC_ROLE_LOSS, SC_FIT_DOUBTFUL};
        found = true;
    }
    return found;
}

/* `loss 2.31 vs 2.32`. The new name lies outside the line. */
static void name_second_values(sc_reader *reader, sc_field *fields, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (sc_word_in(fields[i].name, "vs vs. versus ") && fields[i - 1].meaning.role >= SC_ROLE_LOSS)
            fields[i] = (sc_field){sc_numbered_name(&reader->scratch, fields[i - 1].name, 2), fields[i].value,
                                   fields[i - 1].meaning};
}

/* Two logs pasted side by side: the step comes again after a wide gap. Ranks' lines that ran together have
 * none. */
static void name_second_half(sc_reader *reader, sc_field *fields, size_t count, const sc_field *step) {
    bool second = false;
    for (size_t i = (size_t)(step - fields) + 1; i < count; i++) {
        sc_field *field = &fields[i];
        if (second) {
            field->name = sc_numbered_name(&reader->scratch, field->name, 2);
        } else if (field->meaning.role == SC_ROLE_STEP && field->value.number == step->value.number &&
                   sc_name_id(field->name) == sc_name_id(step->name)) {
            const char *at = field->name.data;
            while (strchr("|[ ", at[-1]) && (at[-1] != ' ' || at[-2] != ' ')) at--;
            second = at[-1] == ' ' || at[-1] == '\t';
        }
    }
}

bool sc_plain_line(sc_reader *reader, const sc_line *line) {
    if (!may_hold_record(reader, line->text) || (reader->state.megatron && !reader->keys.loss_key))
        return false;
    const char *text = without_box(reader, line);
    sc_field fields[SC_MOST_FIELDS];
    size_t count = sc_split_fields(text, line->size, fields, SC_MOST_FIELDS - 1);
    sc_roles roles = sc_find_roles(reader, fields, count);
    if (roles.field[SC_ROLE_STEP] && !roles.field[SC_ROLE_LOSS] && !roles.field[SC_ROLE_VALIDATION] &&
        !find_unnamed_losses(reader, fields, count))
        count += find_blank_loss(reader, text, &fields[count]);
    if (!roles.field[SC_ROLE_LOSS]) roles = sc_find_roles(reader, fields, count);
    const sc_field *loss = roles.field[SC_ROLE_LOSS], *step = roles.field[SC_ROLE_STEP],
                   *epoch = roles.field[SC_ROLE_EPOCH], *norm = roles.field[SC_ROLE_NORM];
    if (step && sc_is_list(name_end(step))) return false;
    for (size_t i = 0; i < count && step && step->meaning.fit > SURE_STEP; i++)
        sc_saw_name(reader, fields[i].name);
    if (epoch && !loss) reader->state.epoch = epoch->value;
    if (!loss) read_heading(reader, line, step);
    if ((!loss && !roles.field[SC_ROLE_VALIDATION] && !norm && !roles.field[SC_ROLE_TERM]) ||
        (!step && is_no_record(text, loss ? loss : norm)))
        return false;

    const char *bar = strstr(text, "%|");
    counts bare = {0};
    if (loss && !step && !reader->keys.step_key) {
        const char *from =
            epoch && epoch < loss ? name_end(epoch) + strspn(name_end(epoch), " :=[(") + 1 : text;
        bare = bar ? find_counts(text, bar, text + line->size, true)
                   : find_counts(text, from, loss->name.data, false);
        if (!bare.step.present) bare = find_counts_before_names(text, name_end(loss));
        if (!bare.step.present) bare.step = unrounded_step(reader->state.last_track, text);
    }
    sc_field bare_step = {.value = bare.step},
             bare_epoch = {.value = bare.epoch.present && !bar ? bare.epoch : reader->state.epoch};
    if (sc_value_is_step(bare.step)) roles.field[SC_ROLE_STEP] = &bare_step;
    if (!epoch && bare_epoch.value.present) roles.field[SC_ROLE_EPOCH] = &bare_epoch;
    roles.total = bare.total;
    roles.rank = sc_rank_in(text);
    roles.label = run_in_prefix(text);
    roles.evaluation =
        loss && (is_evaluation(text, step, loss) || (!step && reader->state.heading.evaluation));
    /* Where a line is printed for each micro-batch, the one that ends an update has the step's loss. */
    roles.bonus = step && (strstr(text, "(step)") || strstr(text, "(update)") || strstr(text, "[step]"));
    if (roles.bonus)
        sc_log_note(reader, "only the lines marked as a step were read; the others are micro-batches");
    if (step) name_second_half(reader, fields, count, step);
    name_second_values(reader, fields, count);
    sc_track *track = sc_add_roles(reader, &plain, &roles);
    if (!roles.field[SC_ROLE_STEP] && reader->state.heading.step.present) add_under_heading(reader, roles);
    if (track && bar) {
        track->redrawn = true;
        track->steps_guessed |=
            !step; /* a bar's count and the value beside it are drawn at different times */
    }
    return roles.field[SC_ROLE_STEP] != NULL;
}
