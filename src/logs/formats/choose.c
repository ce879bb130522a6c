/* Picks the training loss of each run among the series of a log, and the series that go with it. */
#include <inttypes.h>
#include <string.h>

#include "logs/formats/reader.h"

enum {
    MOST_NOTES = 12,
    STRAY_RECORDS = 2,
    RIVAL_FIT = 10,
    PLAIN_FIT = SC_FIT_EXACT - 4,
    SHARED_WORD = 15,
    MOST_OTHERS = 100
};
enum { GENERAL_TRUST = 2 }; /* the most that a format has whose names the user chose */

void sc_log_note(sc_reader *reader, const char *format, ...) {
    if (reader->log->notes.count >= MOST_NOTES) return;
    va_list arguments;
    va_start(arguments, format);
    const char *note = sc_printable(reader->arena, sc_vformat(reader->arena, format, arguments), false);
    va_end(arguments);
    if (!sc_strings_hold(&reader->log->notes, note)) SC_PUSH(reader->arena, &reader->log->notes, note);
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

/* Where the user chose all names, a line with a step is the log, and a dict with none is a debugging print.
 */
static bool has_truer_steps(const sc_track *a, const sc_track *b) {
    return !a->steps_guessed && b->steps_guessed && b->format->trust <= 1 && a->meaning.fit >= PLAIN_FIT &&
           2 * a->count >= b->count;
}

static bool is_mere_guess(const sc_track *track, const sc_track *other) {
    return track->meaning.fit <= SC_FIT_DOUBTFUL && other->meaning.fit >= PLAIN_FIT &&
           track->count < other->count;
}

static bool is_better(const sc_track *a, const sc_track *b) {
    if (a->meaning.asked != b->meaning.asked) return a->meaning.asked;
    if (a->format->trust && b->format->trust && has_loss(a) != has_loss(b)) return has_loss(a);
    if (is_stray(a, b) != is_stray(b, a)) return is_stray(b, a);
    if (is_mere_guess(a, b) != is_mere_guess(b, a)) return is_mere_guess(b, a);
    if (has_truer_steps(a, b) != has_truer_steps(b, a)) return has_truer_steps(a, b);
    if (a->format->trust != b->format->trust) return a->format->trust > b->format->trust;
    return a->meaning.fit != b->meaning.fit ? a->meaning.fit > b->meaning.fit : a->count > b->count;
}

/* The tracks of one run. With `any_run`, those of all the columns of its rows. */
typedef struct {
    const sc_log_format *format; /* NULL: any format, and any rows */
    int group;
    const char *run;
    bool any_run;
} selection;

static bool is_selected(const sc_track *track, selection which) {
    if (!track->count || !which.format) return track->count > 0;
    return track->format == which.format && track->group == which.group &&
           (which.any_run || sc_equal(track->run, which.run));
}

static sc_track *best_loss(const sc_reader *reader, selection which) {
    sc_track *best = NULL;
    SC_EACH (sc_track *, track, &reader->tracks)
        if ((*track)->meaning.role == SC_ROLE_LOSS && is_selected(*track, which) &&
            (!best || is_better(*track, best)))
            best = *track;
    return best;
}

/* Series that were counted each by itself belong together only if they are equally long. */
static bool shares_steps(const sc_track *lead, const sc_track *other) {
    if (other->evaluation != lead->evaluation || other->steps_guessed != lead->steps_guessed)
        return lead->redrawn && other->meaning.role != SC_ROLE_LOSS;
    if (lead->by_epoch || other->by_epoch) return lead->by_epoch == other->by_epoch;
    return !other->counted_alone || other->count == lead->count || other->count + 1 == lead->count;
}

/* `actor/grad_norm` goes with `actor/pg_loss`. */
static const sc_track *companion(const sc_reader *reader, const sc_track *lead, sc_role role,
                                 selection which) {
    const sc_track *best = NULL;
    int best_fit = 0;
    SC_EACH (sc_track *, each, &reader->tracks) {
        const sc_track *track = *each;
        if (track->meaning.role != role || !is_selected(track, which) || !shares_steps(lead, track)) continue;
        int fit = track->meaning.fit +
                  SHARED_WORD * sc_shared_words(sc_bytes_of(lead->name), sc_bytes_of(track->name));
        if (best && (is_stray(track, best) || (fit <= best_fit && !is_stray(best, track)))) continue;
        best = track;
        best_fit = fit;
    }
    return best;
}

/* Copies the norm or the rate of `from` into the steps that `into` has too. */
static void join(sc_track *into, const sc_track *from, int flag) {
    for (size_t i = 0, j = 0; from && i < into->count && j < from->count;) {
        sc_log_step other = from->steps[j];
        int64_t step = into->steps[i].step;
        other.flags &= (uint8_t)(flag | SC_STEP_MAYBE_CUT);
        if (step == other.step) sc_track_merge_step(&into->steps[i], &other);
        i += step <= other.step;
        j += other.step <= step;
    }
}

static uint64_t id_of(const sc_track *track, selection which) {
    return sc_name_id(sc_bytes_of(track->name)) - (which.any_run ? 0 : sc_name_id(sc_bytes_of(track->run)));
}

static sc_track copy_of(sc_reader *reader, const sc_track *track) {
    sc_track copy = *track;
    copy.steps = SC_COPY(reader->arena, track->steps, track->count);
    return copy;
}

/* `losses` is changed in place. */
static void fill_steps(sc_reader *reader, sc_log *log, sc_track *losses, const sc_track *norms,
                       selection which) {
    join(losses, norms, SC_STEP_HAS_NORM | SC_STEP_HAS_RATE);
    join(losses, companion(reader, losses, SC_ROLE_RATE, which), SC_STEP_HAS_RATE);
    sc_finish_series(losses);
    bool rerun = sc_equal(losses->format->name, "tfevents")
                     ? !strstr(reader->files.items[losses->file], "rank")
                     : losses->restarts > 0;
    log->ranks_differ =
        2 * losses->conflicts >= losses->count && !losses->redrawn && (losses->several_ranks || !rerun);
    log->overwritten = log->ranks_differ || (losses->redrawn && !losses->restarts) ? 0 : losses->conflicts;
    log->steps_doubtful = log->overwritten > losses->count && losses->format->trust <= GENERAL_TRUST;
    log->loss_name = sc_printable(reader->arena, losses->name, false);
    log->loss_id = id_of(losses, which);
    log->norm_name = norms ? sc_printable(reader->arena, norms->name, false) : NULL;
    log->norm_id = norms ? id_of(norms, which) : 0;
    log->steps.items = losses->steps;
    log->steps.count = losses->count;
    log->blank_losses = losses->blanks;
    log->blank_norms = sc_find_blanks(losses->steps, losses->count, SC_STEP_HAS_NORM);
}

static bool is_other(const sc_reader *reader, const sc_track *track, const sc_track *lead, selection which) {
    sc_role role = track->meaning.role;
    bool own_format = track->format == &sc_validation_format && track->count && !lead->steps_guessed;
    if (!own_format && (!is_selected(track, which) || !shares_steps(lead, track))) return false;
    if (role == SC_ROLE_NORM) return !is_stray(track, lead);
    if (reader->keys.loss_key && lead->meaning.asked) return false;
    if (role == SC_ROLE_VALIDATION) return 2 * track->conflicts <= track->count && !track->counter.carried;
    return (role == SC_ROLE_LOSS || role == SC_ROLE_TERM) && !sc_equal(track->name, lead->name) &&
           (track->count > 1 || lead->count == 1);
}

static void add_others(sc_reader *reader, sc_log *log, const sc_track *lead, const sc_track *norms,
                       selection which) {
    const sc_log shared = *log;
    SC_EACH (sc_track *, each, &reader->tracks) {
        const sc_track *track = *each;
        if (!track->count && track->blanks.count > 1 && track->meaning.role == SC_ROLE_LOSS)
            SC_PUSH(reader->arena, &log->always_blank, sc_printable(reader->arena, track->name, false));
        if (track == norms || !is_other(reader, track, lead, which)) continue;
        if (log->others.count == MOST_OTHERS) {
            sc_log_note(reader, "only the first %d further losses and norms were read", MOST_OTHERS);
            return;
        }
        bool is_norm = track->meaning.role == SC_ROLE_NORM,
             is_loss = !is_norm && track->meaning.role != SC_ROLE_VALIDATION;
        sc_log *other = SC_COPY(reader->arena, &shared, 1);
        other->is_term = track->meaning.role == SC_ROLE_TERM;
        other->part = is_norm ? SC_LOG_OTHER_NORM : is_loss ? SC_LOG_OTHER_LOSS : SC_LOG_VALIDATION;
        sc_track losses = copy_of(reader, is_norm ? lead : track);
        const sc_track *own_norms = is_norm   ? track
                                    : is_loss ? companion(reader, track, SC_ROLE_NORM, which)
                                              : NULL;
        if (is_loss && !own_norms && lead->format->trust) join(&losses, lead, SC_STEP_HAS_NORM);
        fill_steps(reader, other, &losses, own_norms, which);
        SC_PUSH(reader->arena, &log->others, other);
    }
}

static void fill_log(sc_reader *reader, sc_log *log, sc_track *lead, selection which) {
    log->format = lead->format->name;
    log->first_step = lead->steps_guessed && !lead->redrawn ? 1 : lead->format->first_step;
    log->steps_guessed = lead->steps_guessed;
    log->one_rank_loss = lead->format->one_rank_loss;
    SC_EACH (sc_unread *, unread, &reader->unread)
        if ((*unread)->format == lead->format && (*unread)->group == lead->group)
            SC_PUSH(reader->arena, &log->unread, (*unread)->column);
    const sc_track *norms = companion(reader, lead, SC_ROLE_NORM, which);
    add_others(reader, log, lead, norms, which);
    fill_steps(reader, log, lead, norms, which);
}

static void note_choices(sc_reader *reader, const sc_track *track) {
    const sc_log *log = reader->log;
    SC_EACH (sc_track *, other, &reader->tracks) {
        const sc_track *rival = *other;
        if (rival->format != track->format || rival->meaning.role != SC_ROLE_LOSS || log->runs.count ||
            sc_equal(rival->name, track->name) || rival->group != track->group ||
            !sc_equal(rival->run, track->run))
            continue;
        if (rival->meaning.fit + RIVAL_FIT > track->meaning.fit && 2 * rival->count > track->count &&
            (track->meaning.fit < PLAIN_FIT || track->meaning.fit == rival->meaning.fit)) {
            sc_log_note(reader, "`%s` leads, though `%s` fits too: `--loss-key` picks one", track->name,
                        rival->name);
            break;
        }
    }
    if (track->meaning.fit <= SC_FIT_DOUBTFUL && !track->steps_guessed && !track->run)
        sc_log_note(reader, "`%s` may not be the training loss: `--loss-key` picks another", track->name);
    if (track->by_epoch)
        sc_log_note(reader, "there is one record for each epoch, so the epoch stands for the step");
    else if (track->steps_guessed && (track->count > 1 || !log->runs.count))
        sc_log_note(
            reader,
            "no true step numbers were found, so its records are counted: `--step-key` names the step");
    SC_EACH (sc_track *, other, &reader->tracks)
        if ((*other)->format == track->format && (*other)->steps_guessed && !track->steps_guessed &&
            !(*other)->evaluation && !(*other)->redrawn && (*other)->count > track->count &&
            sc_equal((*other)->name, track->name))
            sc_log_note(reader, "%zu more values of `%s` have no whole step number, and were left out",
                        (*other)->count, track->name);
    if (track->counter.carried)
        sc_log_note(reader, "the step starts again in each epoch, so the count was carried on");
    if (log->blank_losses.count)
        sc_log_note(reader, "the loss is blank at %zu steps, from step %" PRId64, log->blank_losses.count,
                    log->blank_losses.first);
    if (log->ranks_differ)
        sc_log_note(reader,
                    "%zu losses fall on %zu steps, as from several ranks or micro-batches; the last of each "
                    "is shown, and a verdict uses their mean",
                    track->records, track->count);
    else if (log->overwritten)
        sc_log_note(reader,
                    "%zu steps come again with another loss (a restart, or two runs in one log); the last of "
                    "each is kept",
                    track->conflicts);
}

typedef SC_VEC(sc_track *) leads;

static const char *group_name(const sc_reader *reader, const sc_track *track) {
    return reader->groups.count > 1 ? reader->groups.items[track->group].name : NULL;
}

static selection run_of(const sc_track *lead) { return (selection){lead->format, lead->group, lead->run}; }

static bool is_named(const char *name, const char *key) {
    return name && sc_name_id(sc_bytes_of(name)) == sc_name_id(sc_bytes_of(key)) &&
           sc_name_holds(sc_bytes_of(name), sc_bytes_of(key));
}

/* A key names a loss, or else a run. */
static bool is_wanted(const sc_reader *reader, const sc_track *lead, const sc_track *best) {
    const char *key = reader->keys.loss_key;
    if (!key) return true;
    if (best->meaning.asked)
        return lead->meaning.asked && (is_named(lead->name, key) || !is_named(best->name, key));
    return is_named(lead->run, key) || is_named(group_name(reader, lead), key);
}

/* The best loss of each run, in the file's order, but for a run that is called the reference. */
static leads find_leads(sc_reader *reader, const sc_track *best) {
    leads found = {0};
    SC_EACH (sc_track *, each, &reader->tracks) {
        sc_track *track = *each;
        if (track->format != best->format || !track->run != !best->run ||
            track->meaning.role != SC_ROLE_LOSS || best_loss(reader, run_of(track)) != track ||
            !is_wanted(reader, track, best))
            continue;
        SC_PUSH(reader->arena, &found, track);
        const char *name = track->run ? track->run : group_name(reader, track);
        for (size_t i = found.count - 1; i && sc_names_run(sc_bytes_of(name)) == SC_RUN_REFERENCE; i--) {
            const sc_track *before = found.items[i - 1];
            if ((track->run && before->group != track->group) ||
                sc_names_run(sc_bytes_of(track->run ? before->run : group_name(reader, before))) ==
                    SC_RUN_REFERENCE)
                break;
            found.items[i] = found.items[i - 1];
            found.items[i - 1] = track;
        }
    }
    return found;
}

static void add_runs(sc_reader *reader, const leads *found) {
    sc_log *log = reader->log;
    const sc_log shared = *log;
    bool by_columns = false;
    SC_EACH (sc_track *, lead, found) by_columns |= !sc_equal((*lead)->run, found->items[0]->run);
    SC_EACH (sc_track *, lead, found) {
        sc_log *run = SC_COPY(reader->arena, &shared, 1);
        sc_track losses = copy_of(reader, *lead);
        const char *rows = group_name(reader, *lead), *name = by_columns ? losses.run : rows;
        run->notes = (sc_strings){0};
        run->run = sc_printable(reader->arena, name && *name ? name : losses.name, false);
        run->experiment = by_columns && rows ? sc_printable(reader->arena, rows, false) : NULL;
        fill_log(reader, run, &losses, run_of(*lead));
        SC_PUSH(reader->arena, &log->runs, run);
    }
}

sc_status sc_choose_track(sc_reader *reader, sc_error *err) {
    SC_EACH (sc_track *, track, &reader->tracks) {
        sc_number_by_epochs(*track);
        sc_track_sort(reader, *track);
    }
    sc_log *log = reader->log;
    if (reader->out_of_memory)
        return sc_fail(err, SC_ERR_MEMORY, &(sc_diag){.file = log->path}, "out of memory");
    SC_EACH (sc_track *, track, &reader->tracks) sc_take_out_blanks(*track);
    const sc_track *best = best_loss(reader, (selection){0});
    if (!best) return SC_OK;
    if (best->other_run)
        return sc_fail_at(err, SC_ERR_USAGE, log->path, "name the file or folder of one run",
                          "the folder holds several runs: `%s` and `%s` give different losses for one step",
                          reader->files.items[best->first_file], reader->files.items[best->other_run - 1]);
    bool by_names = !best->run;
    sc_find_runs(reader, best);
    leads found = find_leads(reader, best);
    if (!found.count) return SC_OK;
    if (found.count > 1) add_runs(reader, &found);
    sc_track *lead = found.items[0];
    selection which = run_of(lead);
    which.any_run = log->runs_are_others = found.count > 1 && by_names && reader->groups.count < 2;
    const char *rows = group_name(reader, lead);
    if (lead->run || rows)
        log->run = sc_format(reader->arena, "%s %s", rows ? rows : "", lead->run ? lead->run : "");
    fill_log(reader, log, lead, which);
    note_choices(reader, lead);
    return SC_OK;
}
