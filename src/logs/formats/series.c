/* What the values of a finished series stand for: their digits, the steps they cover, the missing ones. */
#include <math.h>

#include "logs/formats/reader.h"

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

void sc_finish_series(sc_track *track) {
    if (track->format->drops_zeros) restore_dropped_zeros(track);
    set_spans(track);
    widen_second_line(track);
}

/* The commonest distance between two steps with a value, by a majority vote; 1 if there is none. */
static int64_t usual_interval(const sc_log_step *steps, size_t count, int flag) {
    int64_t usual = 1, votes = 0;
    for (const sc_log_step *step = steps, *before = NULL; step < steps + count; step++) {
        if (!(step->flags & flag)) continue;
        if (before && !votes) usual = step->step - before->step;
        if (before) votes += step->step - before->step == usual ? 1 : -1;
        before = step;
    }
    return usual;
}

/* A value that is logged at every tenth step leaves nine rows empty, and those are no loss of evidence. */
sc_log_blanks sc_find_blanks(const sc_log_step *steps, size_t count, int flag) {
    sc_log_blanks found = {0};
    int64_t interval = usual_interval(steps, count, flag), last = -1;
    for (const sc_log_step *step = steps; step < steps + count; step++) {
        bool leading = last < 0 && flag == SC_STEP_HAS_LOSS && interval == 1;
        bool due = leading || (last >= 0 && step->step - last >= interval);
        if (step->flags & flag) {
            last = step->step;
            found.to_the_end = false;
        } else if (due && !step->skipped && (flag == SC_STEP_HAS_LOSS) == !(step->flags & SC_STEP_HAS_LOSS) &&
                   (flag == SC_STEP_HAS_NORM || (step->flags & SC_STEP_BLANK))) {
            if (!found.count++) found.first = step->step;
            found.to_the_end = true;
        }
    }
    return found;
}

void sc_take_out_blanks(sc_track *track) {
    size_t kept = 0;
    while (kept < track->count && !(track->steps[kept].flags & SC_STEP_BLANK)) kept++;
    if (kept == track->count) return;
    track->blanks = sc_find_blanks(track->steps, track->count, SC_STEP_HAS_LOSS);
    for (size_t i = kept; i < track->count; i++)
        if ((track->steps[i].flags & (SC_STEP_BLANK | SC_STEP_HAS_LOSS)) != SC_STEP_BLANK)
            track->steps[kept++] = track->steps[i];
    track->in_order = track->count = kept;
}
