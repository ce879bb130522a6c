/* Runs that take turns in the rows of one file. A cell or a prefix names each row's run, or a title names
 * that of the rows below it. A new name starts a new group of rows only if the steps start again. */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_GROUPS = 200, MOST_TITLE_WORDS = 12 };

bool sc_is_label_name(sc_bytes name) {
    return sc_word_in(name,
                      "run run_name run_id name config configuration layout variant experiment exp "
                      "setup setting settings case job version branch parallelism strategy test model method "
                      "framework backend impl implementation hardware series ") ||
           (sc_has_word(name, "run experiment config test ") && sc_has_word(name, "name id case "));
}

bool sc_is_layout_name(sc_bytes name) {
    return sc_word_in(name, "tp dp pp cp ep gpus ranks world_size num_gpus seed tp_size precision dtype ");
}

static bool has_fraction(const char *text) {
    for (const char *at = strchr(text, '.'); at; at = strchr(at + 1, '.'))
        if (at > text && sc_is_digit(at[-1]) && sc_is_digit(at[1]) && sc_is_digit(at[2])) return true;
    return false;
}

void sc_title_line(sc_reader *reader, const sc_line *line) {
    if (line->size > SC_LONGEST_TITLE || reader->state.is_header || reader->state.megatron ||
        has_fraction(line->text))
        return;
    sc_bytes rest = {line->text, line->size}, word, title = {0};
    int words = 0;
    for (; sc_next_word(&rest, &word); words++) {
        if (!words) title.data = word.data;
        title.size = (size_t)(word.data + word.size - title.data);
    }
    if (!words || !strpbrk(line->text, "abcdefghijklmnopqrstuvwxyz")) return;
    title.size += title.data[title.size] == ')' && memchr(title.data, '(', title.size);
    memcpy(reader->state.caption, title.data, title.size);
    reader->state.caption[title.size] = 0;
    bool names_run = sc_names_run(title) >= (words <= 3 ? SC_RUN_HINT : SC_RUN_LAYOUT);
    if (names_run && words <= MOST_TITLE_WORDS && !sc_rank_in(line->text))
        memcpy(reader->state.title, reader->state.caption, sizeof reader->state.title);
}

sc_meaning sc_assumed_meaning(sc_reader *reader) {
    sc_bytes caption = sc_bytes_of(reader->state.caption);
    bool loss = sc_has_word(caption, "loss losses ");
    if (!loss && sc_has_word(caption, "norm norms gnorm "))
        return (sc_meaning){SC_ROLE_NORM, SC_FIT_DOUBTFUL};
    if (!loss && sc_names_other_measure(caption)) return (sc_meaning){0};
    return (sc_meaning){SC_ROLE_LOSS, SC_FIT_DOUBTFUL};
}

static int find_group(const sc_reader *reader, sc_bytes label) {
    uint64_t hash = sc_hash_bytes(label.data, label.size);
    for (size_t i = 0; label.size && i < reader->groups.count; i++)
        if (reader->groups.items[i].latest_label == hash) return (int)i;
    return -1;
}

static double number_in(const sc_roles *roles, sc_role role) {
    return roles->field[role] ? roles->field[role]->value.number : NAN;
}

int sc_row_group_of(sc_reader *reader, const sc_roles *roles) {
    if (reader->in_folder || roles->evaluation || !roles->field[SC_ROLE_LOSS]) {
        int named = find_group(reader, roles->label.size ? roles->label : sc_bytes_of(reader->state.title));
        return named < 0 ? reader->state.group : named;
    }
    double epoch = number_in(roles, SC_ROLE_EPOCH),
           step = roles->field[SC_ROLE_STEP] ? number_in(roles, SC_ROLE_STEP) : epoch;
    sc_bytes label = roles->label.size ? roles->label : sc_bytes_of(reader->state.title);
    bool begun = reader->groups.count > 0, starts_again = !begun;
    sc_row_group *now = begun ? &reader->groups.items[reader->state.group] : NULL;
    if (begun && roles->label.size)
        starts_again = !(step > now->last_step);
    else if (begun && label.size && now->name) /* any line may pass for a title, so it takes more */
        starts_again = isnan(step) ? sc_names_run(label) >= SC_RUN_LAYOUT &&
                                         sc_names_run(sc_bytes_of(now->name)) >= SC_RUN_LAYOUT
                                   : step <= now->first_step && !(epoch > now->first_epoch);
    int known = roles->label.size || starts_again ? find_group(reader, label) : -1;
    if (known >= 0) {
        reader->state.group = known;
    } else if (starts_again && reader->groups.count == MOST_GROUPS) {
        reader->refusal = "the file names more runs or experiments than the limit of 200";
    } else if (starts_again) {
        const char *name =
            label.size ? sc_strndup(reader->arena, label.data, SC_MIN(label.size, SC_LONGEST_TITLE)) : NULL;
        reader->state.group = (int)reader->groups.count;
        SC_PUSH(reader->arena, &reader->groups,
                (sc_row_group){name, sc_hash_bytes(label.data, label.size), epoch, step});
    } else if (roles->label.size) { /* a run that was resumed under a new name */
        now->latest_label = sc_hash_bytes(label.data, label.size);
    }
    reader->groups.items[reader->state.group].last_step = step;
    reader->state.title[0] = 0;
    return reader->state.group;
}
