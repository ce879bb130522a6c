/* Tells two runs' losses, `ref_loss` and `tp2_loss`, from two losses of one run, `box_loss` and `cls_loss`.
 */
#include <math.h>
#include <string.h>

#include "logs/formats/reader.h"

enum { FIRST_FEW = 3 };
static const double STEADY = 0.002; /* a ratio that is a constant factor */

static sc_bytes label_of(const sc_track *track) { return sc_name_label(sc_bytes_of(track->name)); }

static uint64_t quantity_of(const sc_track *track) {
    return sc_name_id(sc_bytes_of(track->name)) - sc_name_id(label_of(track));
}

static bool values_match(const sc_track *a, const sc_track *b) {
    double first = a->steps[0].loss / b->steps[0].loss;
    if (sc_start_alike(a->steps[0].loss, b->steps[0].loss)) return true;
    if (SC_MIN(a->count, b->count) < FIRST_FEW || a->steps[0].loss == a->steps[1].loss) return false;
    for (size_t i = 1; i < FIRST_FEW; i++)
        if (!(fabs(a->steps[i].loss / b->steps[i].loss / first - 1) < STEADY)) return false;
    return true;
}

static bool has_own_norm(const sc_reader *reader, const sc_track *loss) {
    SC_EACH (sc_track *, track, &reader->tracks)
        if ((*track)->meaning.role == SC_ROLE_NORM &&
            sc_name_id(label_of(*track)) == sc_name_id(label_of(loss)))
            return true;
    return false;
}

static bool is_number(sc_bytes label) { return sc_value_of(label.data, label.size).present; }

static bool is_other_run(const sc_reader *reader, const sc_track *lead, const sc_track *track) {
    sc_bytes a = label_of(lead), b = label_of(track);
    if (track->meaning.role != SC_ROLE_LOSS || !track->count || track->format != lead->format ||
        track->group != lead->group || track->steps_guessed != lead->steps_guessed || track->evaluation ||
        sc_name_id(a) == sc_name_id(b) || quantity_of(track) != quantity_of(lead) || sc_rank_in(track->name))
        return false;
    sc_run_clue clue = SC_MAX(sc_names_run(a), sc_names_run(b));
    if (clue >= SC_RUN_LAYOUT || reader->saw_difference) return true;
    if (a.size && b.size)
        return clue || values_match(lead, track) ||
               (has_own_norm(reader, lead) && has_own_norm(reader, track));
    /* Beside a plain `loss`, another that is close to it is most often its largest part. */
    sc_bytes label = a.size ? a : b;
    return (is_number(label) || (clue && !sc_has_word(label, "main base "))) && values_match(lead, track);
}

void sc_find_runs(sc_reader *reader, const sc_track *lead) {
    sc_strings runs = {0};
    SC_EACH (sc_track *, each, &reader->tracks) {
        const sc_track *track = *each;
        if (track->group != lead->group) continue;
        if (lead->run && track->run) SC_PUSH(reader->arena, &runs, track->run);
        if (!lead->run && (track == lead || is_other_run(reader, lead, track)))
            SC_PUSH(reader->arena, &runs,
                    sc_strndup(reader->arena, label_of(track).data, label_of(track).size));
    }
    if (runs.count < 2 && !lead->run) return;
    /* A series belongs to the run with the longest name that its own holds. One that holds none is nobody's.
     */
    SC_EACH (sc_track *, each, &reader->tracks) {
        sc_track *track = *each;
        if (track->run || track->format != lead->format) continue;
        SC_EACH (const char *, run, &runs)
            if (sc_name_holds(sc_bytes_of(track->name), sc_bytes_of(*run)) &&
                (!track->run || strlen(*run) > strlen(track->run)))
                track->run = *run;
    }
}
