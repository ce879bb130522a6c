/* Collecting steps. A step that comes again replaces its earlier copy, so memory follows the distinct steps.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_TRACKS = 1024, RANK_LAG = 4, RECENT = 8, MOST_VALIDATIONS = 1 << 20 };

static void free_steps(void *track) { free(((sc_track *)track)->steps); }

const sc_log_format sc_validation_format = {"validation", .first_step = -1, .drops_zeros = true};

static sc_track *new_track(sc_reader *reader) {
    if (reader->tracks.count < MOST_TRACKS) {
        sc_track *track = SC_NEW(reader->arena, sc_track, 1);
        sc_arena_defer(reader->arena, free_steps, track);
        SC_PUSH(reader->arena, &reader->tracks, track);
        return track;
    }
    /* Stray lines must not crowd out the real series: the shortest gives way. */
    sc_track *shortest = reader->tracks.items[0];
    SC_EACH (sc_track *, track, &reader->tracks)
        if ((*track)->count < shortest->count) shortest = *track;
    return shortest;
}

sc_track *sc_track_in(sc_reader *reader, const sc_log_format *format, const char *name, sc_meaning meaning,
                      const char *run, int group) {
    uint64_t key = sc_hash_pair(sc_hash_string(name), (uint64_t)meaning.fit * SC_ROLES + meaning.role);
    key = sc_hash_pair(key + (uintptr_t)format, sc_hash_string(run) + (uint64_t)group);
    sc_track *track = sc_table_get(&reader->tracks_by_key, key);
    if (track && track->key == key) return track;
    track = new_track(reader);
    int file = (int)reader->files.count - 1;
    *track = (sc_track){.format = format,
                        .name = sc_strdup(reader->arena, name),
                        .run = sc_strdup(reader->arena, run),
                        .group = group,
                        .key = key,
                        .meaning = meaning,
                        .steps = track->steps,
                        .capacity = track->capacity,
                        .file = file,
                        .first_file = file};
    sc_table_put(reader->arena, &reader->tracks_by_key, key, track);
    return track;
}

sc_track *sc_track_for(sc_reader *reader, const sc_log_format *format, const char *name, sc_meaning meaning) {
    return sc_track_in(reader, format, name, meaning, NULL, 0);
}

/* Pipeline stages that do not have the loss print 0 or -1. */
static bool is_placeholder(double loss) { return loss == 0 || loss == -1; }

static bool losses_conflict(const sc_log_step *a, const sc_log_step *b) {
    if (!(a->flags & b->flags & SC_STEP_HAS_LOSS) || a->loss == b->loss) return false;
    return !is_placeholder(a->loss) && !is_placeholder(b->loss) && !(isnan(a->loss) && isnan(b->loss));
}

void sc_track_merge_step(sc_log_step *kept, const sc_log_step *later) {
    bool had_loss = kept->flags & SC_STEP_HAS_LOSS;
    if ((later->flags & SC_STEP_HAS_LOSS) && !(had_loss && is_placeholder(later->loss))) {
        double copies = had_loss && !is_placeholder(kept->loss) && isfinite(kept->loss) ? kept->copies : 0;
        kept->to_mean =
            copies > 0 ? (float)((kept->loss + kept->to_mean - later->loss) * copies / (copies + 1)) : 0;
        kept->copies = (uint8_t)SC_MIN(copies + 1, UINT8_MAX);
        kept->loss = later->loss;
        kept->loss_decimals = later->loss_decimals;
        kept->skipped = later->skipped;
        kept->flags &= (uint8_t)~SC_STEP_HIDDEN_NAN;
    }
    if (later->flags & SC_STEP_HAS_NORM) {
        kept->grad_norm = later->grad_norm;
        kept->norm_decimals = later->norm_decimals;
    }
    if (later->flags & SC_STEP_HAS_RATE) {
        kept->rate = later->rate;
        kept->rate_decimals = later->rate_decimals;
    }
    kept->flags |= later->flags;
}

/* Per-rank files have names that differ only in their digits. */
static bool differ_in_digits(const char *a, const char *b) {
    for (;; a++, b++) {
        while (sc_is_digit(*a)) a++;
        while (sc_is_digit(*b)) b++;
        if (*a != *b || !*a) return *a == *b;
    }
}

/* Event files in one folder are one run and its restarts. */
static bool is_same_run(const char *a, const char *b, bool events) {
    if (!events || strstr(b, "rank")) return differ_in_digits(a, b);
    const char *slash = strrchr(a, '/');
    size_t folder = slash ? (size_t)(slash - a) + 1 : 0;
    return strncmp(a, b, folder) == 0 && !strchr(b + folder, '/');
}

static void replace_step(sc_reader *reader, sc_track *track, size_t at, const sc_log_step *step,
                         bool new_file) {
    if (losses_conflict(&track->steps[at], step)) {
        track->conflicts++;
        const char *const *files = reader->files.items;
        if (track->file != track->first_file && !is_same_run(files[track->first_file], files[track->file],
                                                             sc_equal(track->format->name, "tfevents")))
            track->other_run = track->file + 1;
    }
    track->restarts += !new_file && at + RANK_LAG < track->latest;
    sc_track_merge_step(&track->steps[at], step);
    track->latest = at;
}

static size_t find_step(const sc_track *track, int64_t step) {
    size_t low = 0, high = track->in_order;
    if (track->latest + 1 < high && track->steps[track->latest + 1].step == step) return track->latest + 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (track->steps[middle].step < step)
            low = middle + 1;
        else
            high = middle;
    }
    return low < track->in_order && track->steps[low].step == step ? low : SIZE_MAX;
}

static bool grow(sc_reader *reader, sc_track *track) {
    if (track->in_order < track->count) sc_track_sort(reader, track);
    if (2 * track->count < track->capacity) return true;
    size_t capacity = 2 * track->capacity + 64;
    sc_log_step *grown = realloc(track->steps, capacity * sizeof *grown);
    reader->out_of_memory |= !grown;
    if (!grown) return false;
    track->steps = grown;
    track->capacity = capacity;
    return true;
}

/* A number that ends a file with no line end is whole only if it is as long as those before it. */
static bool looks_whole(const sc_track *track, sc_value value, bool is_loss) {
    int fewest = SC_ALL_DECIMALS;
    for (size_t i = track->count - SC_MIN(track->count, RECENT); i < track->count; i++) {
        const sc_log_step *step = &track->steps[i];
        if (step->flags & (is_loss ? SC_STEP_HAS_LOSS : SC_STEP_HAS_NORM))
            fewest = SC_MIN(fewest, is_loss ? step->loss_decimals : step->norm_decimals);
    }
    return fewest == SC_ALL_DECIMALS || value.decimals >= fewest || !isfinite(value.number);
}

static sc_record without_cut_values(sc_reader *reader, const sc_track *track, sc_record record) {
    bool loss_cut = record.loss.ends_line && !looks_whole(track, record.loss, true);
    bool norm_cut = record.norm.ends_line && !looks_whole(track, record.norm, false);
    if (loss_cut || norm_cut) sc_log_note(reader, "the last line ends inside a number, which was dropped");
    if (loss_cut) record.loss.present = false;
    if (norm_cut) record.norm.present = false;
    if (record.rate.ends_line) record.rate.present = false;
    if (record.loss.ends_line || record.norm.ends_line) record.flags |= SC_STEP_MAYBE_CUT;
    return record;
}

void sc_track_add(sc_reader *reader, sc_track *track, const sc_record *record) {
    sc_record whole;
    if (reader->line_is_cut) {
        whole = without_cut_values(reader, track, *record);
        if (record->loss.present && !whole.loss.present) return;
        record = &whole;
    }
    sc_log_step step = {.step = record->step,
                        .loss = record->loss.present ? record->loss.number : NAN,
                        .grad_norm = record->norm.present ? record->norm.number : NAN,
                        .rate = record->rate.present ? (float)record->rate.number : NAN,
                        .span = 1,
                        .copies = 1,
                        .skipped = record->skipped,
                        .loss_decimals = record->loss.decimals,
                        .norm_decimals = record->norm.decimals,
                        .rate_decimals = record->rate.decimals,
                        .flags = (uint8_t)(record->flags | (record->loss.present ? SC_STEP_HAS_LOSS : 0) |
                                           (record->norm.present ? SC_STEP_HAS_NORM : 0) |
                                           (record->rate.present ? SC_STEP_HAS_RATE : 0) |
                                           (record->loss.blank ? SC_STEP_BLANK : 0))};
    bool new_file = track->file != (int)reader->files.count - 1;
    track->file = (int)reader->files.count - 1;
    track->records++;
    track->records_in_file = new_file ? 1 : track->records_in_file + 1;
    if (track->count == track->capacity && !grow(reader, track)) return;
    if (track->meaning.role == SC_ROLE_LOSS && (track->count || track->format->trust > 0)) {
        reader->state.has_steps |= record->loss.present && (track->meaning.asked || !reader->keys.loss_key);
        reader->crash_weight = 0; /* the job lived through it */
    }
    bool follows = !track->in_order || step.step > track->steps[track->in_order - 1].step;
    size_t at = follows ? SIZE_MAX : find_step(track, step.step);
    if (at != SIZE_MAX) {
        replace_step(reader, track, at, &step, new_file);
        return;
    }
    track->in_order += follows && track->in_order == track->count;
    track->latest = track->count;
    if (record->epoch && track->epochs.count == track->count)
        SC_PUSH(reader->arena, &track->epochs, record->epoch - 1);
    track->steps[track->count++] = step;
}

static int by_step_then_place(const void *left, const void *right) {
    const sc_log_step *a = *(const sc_log_step *const *)left, *b = *(const sc_log_step *const *)right;
    return a->step != b->step ? (a->step > b->step) - (a->step < b->step) : (a > b) - (a < b);
}

void sc_track_sort(sc_reader *reader, sc_track *track) {
    if (track->in_order == track->count) return;
    const sc_log_step **order = (const sc_log_step **)malloc(track->count * sizeof(void *));
    sc_log_step *sorted = malloc(track->capacity * sizeof *sorted);
    reader->out_of_memory |= !order || !sorted;
    if (order && sorted) {
        size_t count = 0;
        for (size_t i = 0; i < track->count; i++) order[i] = &track->steps[i];
        qsort((void *)order, track->count, sizeof(void *), by_step_then_place);
        for (size_t i = 0; i < track->count; i++) {
            bool again = count && sorted[count - 1].step == order[i]->step;
            track->conflicts += again && losses_conflict(&sorted[count - 1], order[i]);
            if (again)
                sc_track_merge_step(&sorted[count - 1], order[i]);
            else
                sorted[count++] = *order[i];
        }
        sc_log_step *old = track->steps;
        track->steps = sorted;
        sorted = old;
        track->in_order = track->count = count;
        track->latest = 0;
    }
    free((void *)order);
    free(sorted);
}

bool sc_add_step(sc_reader *reader, const sc_log_format *format, sc_value step, sc_record record) {
    if (!sc_value_is_step(step) || !record.loss.present) return false;
    record.step = (int64_t)step.number;
    sc_track_add(reader, sc_track_for(reader, format, "loss", (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT}),
                 &record);
    return true;
}

sc_record sc_record_with(int64_t step, sc_role role, sc_value value) {
    sc_record record = {.step = step};
    *(role == SC_ROLE_NORM ? &record.norm : role == SC_ROLE_RATE ? &record.rate : &record.loss) = value;
    return record;
}

sc_track *sc_add_value(sc_reader *reader, const sc_log_format *format, int64_t step, const char *name,
                       sc_meaning meaning, sc_value value) {
    if (!meaning.role) sc_keep_unread(reader, format, 0, step, sc_bytes_of(name), value);
    if (meaning.role < SC_ROLE_LOSS || meaning.role > SC_ROLE_RATE) return NULL;
    if (meaning.role == SC_ROLE_VALIDATION) sc_list_validation(reader, value);
    sc_track *track = sc_track_for(reader, format, name, meaning);
    sc_record record = sc_record_with(step, meaning.role, value);
    sc_track_add(reader, track, &record);
    return track;
}

void sc_list_validation(sc_reader *reader, sc_value loss) {
    if (!loss.present || (loss.ends_line && reader->line_is_cut) ||
        reader->log->validation.count >= MOST_VALIDATIONS)
        return;
    SC_PUSH(reader->arena, &reader->log->validation, loss.number);
}

void sc_add_validation(sc_reader *reader, sc_value step, sc_value loss) {
    if (sc_value_is_step(step) && loss.present)
        sc_add_value(reader, &sc_validation_format, (int64_t)step.number, "validation loss",
                     (sc_meaning){SC_ROLE_VALIDATION, SC_FIT_EXACT}, loss);
    else
        sc_list_validation(reader, loss);
}
