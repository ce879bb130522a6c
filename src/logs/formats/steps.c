/* The step of a record: counted on where it starts again in each epoch, or by the records where it has none.
 */
#include <math.h>

#include "logs/formats/reader.h"

static void carry_on(struct sc_count *count, int64_t step) {
    count->start = SC_MIN(count->highest + (step == 0), (int64_t)1 << 52);
    count->carried = true;
}

static void enter_epoch(struct sc_count *count, int64_t epoch, int64_t step) {
    if (epoch < count->epoch) count->start = count->previous_start = count->highest = 0;
    if (epoch > count->epoch) count->previous_start = count->start;
    if (epoch > count->epoch && count->start + step <= count->highest) carry_on(count, step);
    count->epoch = epoch;
}

/* With no epoch in the log, the count may go back for a new epoch, a restart or another rank. Only in a new
 * epoch does the loss go on from where it was. */
static bool starts_an_epoch(const sc_track *track, const sc_roles *roles, int64_t step, double loss) {
    const struct sc_count *count = &track->counter;
    if (step > count->first || count->last <= count->first || track->several_ranks) return false;
    if (count->carried) return true;
    double from_first = fabs(loss - count->first_loss);
    bool ran_out = roles->total > 0 && (double)(2 * count->last - count->first) >= roles->total;
    return isfinite(from_first) && !sc_start_alike(count->first_loss, loss) &&
           (ran_out || fabs(loss - count->last_loss) < from_first);
}

int64_t sc_step_of(sc_reader *reader, sc_track *track, const sc_roles *roles) {
    const sc_field *own = roles->field[SC_ROLE_STEP], *epoch = roles->field[SC_ROLE_EPOCH],
                   *loss = roles->field[SC_ROLE_LOSS];
    bool goes_on = track->count && track->file == (int)reader->files.count - 1;
    if (!own) return (goes_on ? (int64_t)track->records_in_file : 0) + 1;
    int64_t step = (int64_t)own->value.number;
    if (own->meaning.fit >= SC_FIT_EXACT && !reader->keys.step_key) return step; /* `global_step` */

    struct sc_count *count = &track->counter;
    bool has_epoch = epoch && sc_value_is_step(epoch->value);
    int64_t number = has_epoch ? (int64_t)epoch->value.number : 0;
    double value = loss && loss->value.present ? loss->value.number : NAN;
    if (!track->count || (!goes_on && !has_epoch))
        *count =
            (struct sc_count){.epoch = number, .first = step, .first_loss = value, .carried = count->carried};
    else if (has_epoch && number == count->epoch - 1) /* a slow rank */
        return count->previous_start + step;
    else if (has_epoch)
        enter_epoch(count, number, step);
    else if (starts_an_epoch(track, roles, step, value))
        carry_on(count, step);
    else if (!loss && count->last > step && step <= count->first && reader->state.last_track)
        count->start =
            reader->state.last_track->counter.start; /* a norm on a line of its own follows the loss */
    count->last = step;
    count->last_loss = value;
    count->highest = SC_MAX(count->highest, count->start + step);
    return count->start + step;
}

void sc_number_by_epochs(sc_track *track) {
    if (track->count < 2 || track->epochs.count != track->count || track->in_order != track->count) return;
    const int64_t *epochs = track->epochs.items;
    size_t rises = 0;
    for (size_t i = 1; i < track->count; i++) rises += epochs[i] > epochs[i - 1];
    if (4 * rises < 3 * (track->count - 1)) return; /* a restart repeats a few */
    for (size_t i = 0; i < track->count; i++) track->steps[i].step = epochs[i];
    track->by_epoch = true;
    track->in_order = 0;
}
