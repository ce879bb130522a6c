/* Picks the training loss among the series of a log, and works out what each of its values stands for. */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_NOTES = 12, STRAY_RECORDS = 2, RIVAL_FIT = 10 };

void sc_log_note(sc_reader *reader, const char *format, ...) {
    if (reader->log->notes.count >= MOST_NOTES) return;
    va_list arguments;
    va_start(arguments, format);
    const char *note = sc_printable(reader->arena, sc_vformat(reader->arena, format, arguments), false);
    va_end(arguments);
    SC_EACH (const char *, earlier, &reader->log->notes)
        if (sc_equal(*earlier, note)) return;
    SC_PUSH(reader->arena, &reader->log->notes, note);
}

static bool has_loss(const sc_track *track) {
    for (size_t i = 0; i < track->count; i++)
        if (track->steps[i].flags & SC_STEP_HAS_LOSS) return true;
    return false;
}

static bool is_stray(const sc_track *track, const sc_track *other) {
    return track->count <= STRAY_RECORDS && other->count >= 3 * track->count &&
           track->format->trust <= other->format->trust + 1 && other->meaning.fit > SC_FIT_DOUBTFUL &&
           !(other->steps_guessed && !track->steps_guessed);
}

static bool is_better(const sc_track *a, const sc_track *b) {
    if (a->format->trust && b->format->trust && has_loss(a) != has_loss(b)) return has_loss(a);
    if (is_stray(a, b) != is_stray(b, a)) return is_stray(b, a);
    if (a->format->trust != b->format->trust) return a->format->trust > b->format->trust;
    return a->meaning.fit != b->meaning.fit ? a->meaning.fit > b->meaning.fit : a->count > b->count;
}

static sc_track *best_track(const sc_reader *reader, sc_role role, const sc_log_format *format) {
    sc_track *best = NULL;
    SC_EACH (sc_track *, track, &reader->tracks) {
        if ((*track)->meaning.role != role || !(*track)->count || (format && (*track)->format != format))
            continue;
        if (!best || is_better(*track, best)) best = *track;
    }
    return best;
}

/* Event files and sparse tables hold the norm and the rate in records of their own. */
static void join_track(sc_track *losses, const sc_track *other) {
    for (size_t i = 0, j = 0; other && i < losses->count && j < other->count;) {
        int64_t step = losses->steps[i].step, other_step = other->steps[j].step;
        if (step == other_step) sc_track_merge_step(&losses->steps[i], &other->steps[j]);
        i += step <= other_step;
        j += other_step <= step;
    }
}

static int digits_before_point(double value) { return (int)floor(log10(fabs(value))) + 1; }

typedef struct {
    int decimals, significant;
} digit_counts;

static void count_digits(digit_counts *most, double value, int decimals) {
    if (!isfinite(value) || value == 0) return;
    most->decimals = SC_MAX(most->decimals, decimals);
    most->significant = SC_MAX(most->significant, decimals + digits_before_point(value));
}

/* The writer keeps either so many decimals or so many significant digits: assume the coarser. */
static int8_t restore_zeros(digit_counts most, double value, int8_t decimals) {
    if (!isfinite(value)) return decimals;
    int kept =
        value == 0 ? most.decimals : SC_MIN(most.decimals, most.significant - digits_before_point(value));
    return (int8_t)SC_MAX(kept, decimals);
}

static void restore_dropped_zeros(sc_track *track) {
    digit_counts loss = {0}, norm = {0}, rate = {0};
    for (sc_log_step *step = track->steps; step < track->steps + track->count; step++) {
        count_digits(&loss, step->loss, step->loss_decimals);
        count_digits(&norm, step->grad_norm, step->norm_decimals);
        count_digits(&rate, step->rate, step->rate_decimals);
    }
    for (sc_log_step *step = track->steps; step < track->steps + track->count; step++) {
        if (step->flags & SC_STEP_MAYBE_CUT) continue;
        step->loss_decimals = restore_zeros(loss, step->loss, step->loss_decimals);
        step->norm_decimals = restore_zeros(norm, step->grad_norm, step->norm_decimals);
        step->rate_decimals = restore_zeros(rate, step->rate, step->rate_decimals);
    }
}

static void set_spans(sc_track *track) {
    sc_averaging averaging = track->format->averaging;
    sc_log_step *steps = track->steps;
    bool every_step = steps[track->count - 1].step - steps[0].step + 1 == (int64_t)track->count;
    if (averaging == SC_LOSS_OF_STEP || (every_step && track->count > 1)) return;
    int64_t interval = track->count > 1 ? steps[1].step - steps[0].step : steps[0].step;
    for (size_t i = 0; i < track->count; i++) {
        int64_t span = i ? steps[i].step - steps[i - 1].step : SC_MIN(steps[0].step, interval);
        steps[i].span = (uint16_t)SC_MAX(SC_MIN(span, UINT16_MAX), 1);
        if (averaging == SC_LOSS_UNKNOWN && span > 1) steps[i].flags |= SC_STEP_SPAN_UNSURE;
    }
}

/* Since 2026 Megatron-LM prints a run's first step, and leaves it in the sums of the next line. */
static void widen_second_line(sc_track *track) {
    sc_log_step *steps = track->steps;
    if (track->count < 2 || !sc_equal(track->format->name, "megatron")) return;
    bool looks_new = steps[0].flags & SC_STEP_SPAN_UNSURE;
    steps[0].flags &= (uint8_t)~SC_STEP_SPAN_UNSURE;
    bool off_interval = track->count > 2 && steps[1].span + 1 == steps[2].span;
    if (steps[1].span > 1 && !off_interval) return;
    steps[0].span = 1;
    steps[1].span += off_interval || looks_new;
    if (!off_interval) steps[1].flags |= SC_STEP_SPAN_UNSURE;
}

static void note_choices(sc_reader *reader, const sc_track *track) {
    SC_EACH (sc_track *, other, &reader->tracks) {
        const sc_track *rival = *other;
        if (rival == track || rival->format != track->format || rival->meaning.role != SC_ROLE_LOSS) continue;
        if (rival->meaning.fit + RIVAL_FIT > track->meaning.fit && 2 * rival->count > track->count &&
            track->meaning.fit < SC_FIT_EXACT - 1)
            sc_log_note(reader, "read `%s`, though `%s` fits too: `--loss-key` picks one", track->name,
                        rival->name);
    }
    if (track->meaning.fit <= SC_FIT_DOUBTFUL && !track->steps_guessed)
        sc_log_note(reader, "`%s` may not be the training loss: `--loss-key` picks another", track->name);
    if (track->steps_guessed)
        sc_log_note(
            reader,
            "no true step numbers were found, so its records are counted: `--step-key` names the step");
    if (track->counts_epochs)
        sc_log_note(reader, "the step starts again in each epoch, so the count was carried on");
    if (reader->log->ranks_differ)
        sc_log_note(reader, "each step has several losses, as from several ranks; the last is shown, and a "
                            "verdict uses their mean");
    else if (track->conflicts && !track->redrawn)
        sc_log_note(reader,
                    "%zu steps come again with another loss (a restart, or two runs in one log); the last of "
                    "each is kept",
                    track->conflicts);
}

sc_status sc_choose_track(sc_reader *reader, sc_error *err) {
    SC_EACH (sc_track *, track, &reader->tracks) sc_track_sort(reader, *track);
    if (reader->out_of_memory)
        return sc_fail(err, SC_ERR_MEMORY, &(sc_diag){.file = reader->log->path}, "out of memory");
    sc_track *track = best_track(reader, SC_ROLE_LOSS, NULL);
    if (!track) return SC_OK;
    sc_log *log = reader->log;
    if (track->other_run)
        return sc_fail(err, SC_ERR_USAGE,
                       (&(sc_diag){.file = log->path, .hint = "name the file or folder of one run"}),
                       "the folder holds several runs: `%s` and `%s` give different losses for one step",
                       reader->files.items[track->first_file], reader->files.items[track->other_run - 1]);
    join_track(track, best_track(reader, SC_ROLE_NORM, track->format));
    join_track(track, best_track(reader, SC_ROLE_RATE, track->format));
    if (track->format->drops_zeros) restore_dropped_zeros(track);
    set_spans(track);
    widen_second_line(track);

    bool rerun = sc_equal(track->format->name, "tfevents") ? !strstr(reader->files.items[track->file], "rank")
                                                           : track->restarts > 0;
    log->ranks_differ =
        2 * track->conflicts >= track->count && !track->redrawn && (track->several_ranks || !rerun);
    log->format = track->format->name;
    log->loss_name = sc_printable(reader->arena, track->name, false);
    log->steps.items = track->steps;
    log->steps.count = track->count;
    log->first_step = track->steps_guessed && !track->redrawn ? 1 : track->format->first_step;
    log->steps_guessed = track->steps_guessed;
    log->one_rank_loss = track->format->one_rank_loss;
    note_choices(reader, track);
    return SC_OK;
}
