#include "judge/sketches.h"

#include <math.h>

#include "align/weights/bands.h"
#include "align/weights/sketch.h"

/* How many wholes, in the order of calls, are recorded in full before and after a suspect one. */
enum { BEFORE = 3, AFTER = 4, MOST_BEFORE = 12 };

sc_status sc_refuse_foreign_sketches(const sc_trial *trial, sc_error *err) {
    const sc_trace *test = trial->test;
    if (!test->sketched ||
        (test->against ? test->against == sc_reference_key(trial->reference) : !test->twin))
        return SC_OK;
    return sc_fail(
        err, SC_ERR_USAGE,
        (&(sc_diag){.file = test->folder, .hint = "record the test with `--steer --ref` and this reference"}),
        "this trace holds sketches that were not made for this reference");
}

static void suspect(sc_trial *trial, int first, int last, int step) {
    for (int whole = SC_MAX(first, 0); whole <= SC_MIN(last, sc_trial_wholes(trial) - 1); whole++)
        SC_PUSH(trial->arena, &trial->suspects, whole);
    trial->follow_up.focus_step = step;
}

bool sc_sketches_add_up(const sc_trial *trial, const sc_whole *whole) {
    if (!sc_trial_sketched(trial)) return true;
    sc_arena scratch = {0};
    sc_parts starts = {0}, gradients = {0};
    bool sketched = whole->sketched, keyed = true;
    SC_EACH (sc_piece *const, piece, &trial->layout.by_whole[whole->index]) {
        sketched |= (*piece)->parameter->sketched;
        keyed &= sc_piece_keeps_its_keys(*piece);
        sc_piece_parts(&scratch, &trial->layout, *piece, SC_AT_START, 0, &starts);
        sc_piece_parts(&scratch, &trial->layout, *piece, SC_AT_GRAD, 1, &gradients);
    }
    int64_t held = 0;
    SC_EACH (const sc_part, part, &gradients) held += sc_map_count(&part->map, whole->index);
    /* A whole that no rank holds is unmatched, and a gradient that is not there is zero, as in a full trace.
     */
    bool well = !sketched || !starts.count ||
                (keyed && sc_parts_tile(&scratch, &starts, whole) &&
                 (held < sc_whole_count(whole) || sc_parts_tile(&scratch, &gradients, whole)));
    sc_arena_free(&scratch);
    return well;
}

void sc_check_sketches(sc_trial *trial) {
    if (!sc_trial_sketched(trial)) return;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        if (!whole->used || sc_sketches_add_up(trial, whole)) continue;
        trial->lock_steps = trial->sound_steps = 0;
        if (!trial->same_start) return; /* the pinned rerun's will */
        SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, whole->name, 1, SC_PHASE_INIT,
                "the test's pieces do not make up exactly this weight, so their sketches cannot be compared")
            ->next = "record all runs with `--trace full`";
        suspect(trial, whole->index, whole->index, 0);
    }
}

typedef struct {
    sc_sketch sketch;
    int64_t rows;
} column_sums;

/* Ranks that hold the same values count once. No rows if a tensor has another width. */
static column_sums sum_outputs(const sc_entries *entries, int64_t width) {
    sc_arena scratch = {0};
    sc_table first_holder = {0};
    column_sums sums = {0};
    bool comparable = true;
    SC_EACH (const sc_entry *const, listed, entries) {
        const sc_entry *entry = *listed, *first = sc_table_get(&first_holder, entry->hash);
        comparable &= entry->sketch && sc_shape_last(&entry->tensor.shape) == width;
        if (!comparable || (first && first->rank != entry->rank)) continue;
        sc_table_put(&scratch, &first_holder, entry->hash, (void *)entry);
        sc_sketch_add_stored(&sums.sketch, entry, 0, 1);
        sums.rows += sc_tensor_count(&entry->tensor) / width;
    }
    sc_arena_free(&scratch);
    if (!comparable) sums.rows = 0;
    return sums;
}

static double error_of(const column_sums *ref, const column_sums *test, double scale) {
    sc_diff diff = sc_sketch_measure(NULL, 0, &(sc_values){.scale = 1, .sketch = &ref->sketch},
                                     &(sc_values){.scale = scale, .sketch = &test->sketch});
    return sc_diff_error(&diff);
}

/* The test's outputs may be rows of the reference's, terms of a sum, or copies that round differently. */
static sc_sighting sight(const sc_failure *f, const sc_site *site) {
    int64_t width = sc_shape_last(&site->ref.items[0]->tensor.shape);
    if (site->backward || !site->output || sc_tensor_count(&site->ref.items[0]->tensor) < 2)
        return (sc_sighting){0};
    const sc_limits *limits = &f->trial->limits;
    column_sums ref = sum_outputs(&site->ref, width), twin = sum_outputs(&site->twin, width);
    double noise = fmax(twin.rows ? error_of(&ref, &twin, 1) : limits->assumed_noise, limits->unit);
    sc_sighting seen = {.error = INFINITY, .tolerance = limits->ratio * noise};
    SC_EACH (const sc_counterpart, counterpart, &site->test) {
        column_sums test = sum_outputs(&counterpart->entries, width);
        if (!ref.rows || !test.rows || test.rows % ref.rows) continue;
        seen.error = fmin(seen.error, fmin(error_of(&ref, &test, 1),
                                           error_of(&ref, &test, (double)ref.rows / (double)test.rows)));
        seen.type = seen.error <= seen.tolerance ? SC_COPIES : SC_WRONG;
    }
    return seen;
}

/* A correct layout may hold any one intermediate differently, so it takes a run of wrong ones: this is the
 * start of the stretch to the end in which they most outnumber the right ones. -1 if there is none. */
static int first_wrong_output(const sc_failure *f) {
    int first = -1, lead = 0, best = 0;
    for (size_t i = f->sites.count; i-- > 0;) {
        lead += (f->sightings[i].type == SC_WRONG) - (f->sightings[i].type == SC_COPIES);
        if (lead <= best) continue;
        best = lead;
        first = (int)i;
    }
    return first;
}

static void blame_output(sc_failure *f, int site) {
    int latest = 0, right = 0;
    for (int i = 0; i <= site; i++) {
        latest = SC_MAX(latest, f->sites.items[i].whole);
        if (f->sightings[i].type == SC_COPIES) right = latest;
    }
    sc_finding *finding =
        SC_FIND(f->trial, SC_FAILURE, SC_KIND_UNEXPLAINED, sc_module_name(f->sites.items[site].module),
                f->step, SC_PHASE_FORWARD, "its output is the first whose sketch is wrong");
    finding->error = f->sightings[site].error;
    finding->limit = f->sightings[site].tolerance;
    finding->consequences = f->gradients;
    SC_EACH (const sc_entry *const, entry, &f->sites.items[site].test.items[0].entries)
        sc_finding_add_rank(f->trial, finding, (*entry)->rank);
    suspect(f->trial, SC_MAX(right - BEFORE, latest - MOST_BEFORE), latest + 2, f->step);
}

/* Such as ", in rows 512 to 1023", if nearly all of the error lies in at most half of the bands. */
static const char *wrong_lines(const sc_failure *f, const sc_whole *whole) {
    const sc_shape *shape = &whole->start.tensor.shape;
    sc_arena scratch = {0};
    sc_values ref, test;
    int first = -1, last = -1;
    if (f->step == SC_BANDED_STEP && sc_gradient_bands(&scratch, &f->trial->reference->layout, whole, &ref) &&
        sc_gradient_bands(&scratch, &f->trial->layout, whole, &test)) {
        double mean = sc_values_measure(&ref, &test).diff2 / sc_band_count(shape);
        for (int band = 0; band < sc_band_count(shape); band++) {
            sc_block row = sc_block_run(0, (int64_t)band * SC_BAND_BUCKETS, (int64_t)band * SC_BAND_BUCKETS,
                                        SC_BAND_BUCKETS);
            if (sc_map_measure(&(sc_map){&row, 1, 1}, 0, &ref, &test).diff2 < mean / 50) continue;
            first = first < 0 ? band : first;
            last = band;
        }
    }
    sc_arena_free(&scratch);
    if (first < 0 || 2 * (last + 1 - first) > sc_band_count(shape)) return "";
    const char *line = sc_band_axis(shape) ? "column" : "row";
    long long from = sc_band_first(shape, first), to = sc_band_first(shape, last + 1) - 1;
    return from == to ? sc_format(f->trial->arena, ", in %s %lld", line, from)
                      : sc_format(f->trial->arena, ", in %ss %lld to %lld", line, from, to);
}

static void blame_last_gradient(sc_failure *f, int whole) {
    sc_trial *trial = f->trial;
    const sc_gradient *gradient = &trial->evidence[f->step].gradients[whole];
    bool coarse = sc_is_wide(trial->limits.unit);
    for (int other = 0; other < sc_trial_wholes(trial); other++) {
        const sc_gradient *g = &trial->evidence[f->step].gradients[other];
        coarse &= !g->telling || g->error < 4 * sc_dtypes[SC_BF16].roundoff * g->size;
    }
    if (coarse && trial->test->world > 1 && f->gradients > 1)
        SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, sc_trial_whole(trial, whole)->name, f->step,
                SC_PHASE_GRAD, "sketches cannot tell so small a difference from a reduction in a 16-bit type")
            ->next = "use `shardcheck check` with both commands, which records this place again in full";
    sc_finding *finding = SC_FIND(trial, SC_FAILURE, SC_KIND_UNEXPLAINED, sc_trial_whole(trial, whole)->name,
                                  f->step, SC_PHASE_GRAD, "%s%s",
                                  gradient->copies_gap > gradient->copies_limit
                                      ? "the ranks' copies of its gradient disagree"
                                      : "its gradient is the first wrong one that backward reaches",
                                  wrong_lines(f, sc_trial_whole(trial, whole)));
    finding->error = gradient->error / gradient->size;
    finding->limit = gradient->limit / gradient->size;
    finding->consequences = f->gradients - 1;
    sc_finding_add_holders(trial, finding, whole);
    suspect(trial, whole - BEFORE, whole + AFTER, f->step);
}

bool sc_blame_by_sketches(sc_failure *f) {
    sc_trial *trial = f->trial;
    if (!sc_trial_sketched(trial) || trial->ref->focus_step == f->step) return false;
    f->sites =
        sc_sites_of(trial->arena, trial->reference, trial->evidence[f->step].twin, &trial->layout, f->step);
    f->sightings = SC_NEW(trial->arena, sc_sighting, f->sites.count);
    for (size_t i = 0; i < f->sites.count; i++) f->sightings[i] = sight(f, &f->sites.items[i]);
    int site = first_wrong_output(f), whole = sc_trial_wholes(trial) - 1;
    while (whole >= 0 && !(sc_trial_whole(trial, whole)->used && sc_gradient_fails(trial, f->step, whole)))
        whole--;
    bool loss_wrong = !f->loss.right && !f->loss.by_weighting;
    if (!loss_wrong && whole < 0) return false;
    trial->follow_up.same_masks = site < 0 && !loss_wrong && sc_trial_first(trial, SC_RANDOM);
    if (site >= 0) {
        blame_output(f, site);
    } else if (loss_wrong) {
        sc_finding *finding = SC_FIND(trial, SC_FAILURE, SC_KIND_UNEXPLAINED, "loss", f->step, SC_PHASE_LOSS,
                                      "the losses differ, and no sketch of an earlier output does");
        finding->error = f->loss.error;
        finding->limit = f->loss.limit;
        finding->consequences = f->gradients;
        suspect(trial, sc_trial_wholes(trial) - 1 - BEFORE, sc_trial_wholes(trial), f->step);
    } else if (f->step > 2 && trial->evidence[f->step].clip_acts &&
               4 * f->gradients > sc_trial_wholes(trial)) {
        /* Shards that are clipped by different factors add up to a sketch that is no multiple of the right
         * one. */
        sc_finding *finding =
            SC_FIND(trial, SC_FAILURE, SC_KIND_UNEXPLAINED, "grad_norm", f->step, SC_PHASE_NORM,
                    "the gradients agree while the clip is idle, and differ once it acts");
        finding->consequences = f->gradients;
        finding->next = "check that every rank clips by the norm of the whole model's gradient";
    } else {
        blame_last_gradient(f, whole);
    }
    return true;
}

/* Marks the modules that hold a suspect, those around them, and their children that hold no weights. The
 * root's output may be all the logits, so it is kept only near the end. */
static void mark_modules(const sc_record *record, const bool *holds_suspect, bool with_root, bool *marked,
                         bool *weighty) {
    for (size_t id = record->modules.count; id-- > 0;) { /* parents come first */
        const sc_module *module = &record->modules.items[id];
        weighty[id] |= module->parameters.count > 0;
        SC_EACH (const int, held, &module->parameters) marked[id] |= holds_suspect[*held];
        if (module->parent < 0) continue;
        weighty[module->parent] |= weighty[id];
        marked[module->parent] |= marked[id];
    }
    SC_EACH (const sc_module, module, &record->modules)
        marked[module->id] |= module->parent >= 0 && !weighty[module->id] && marked[module->parent];
    SC_EACH (const sc_module, module, &record->modules)
        marked[module->id] &= module->parent >= 0 || with_root || module->parameters.count;
}

static const char *focus_of(sc_trial *trial, const sc_layout *layout) {
    sc_text names = {.arena = &trial->verdict->arena};
    sc_table listed = {0};
    for (int rank = 0; rank < layout->trace->world; rank++) {
        const sc_record *record = &layout->trace->ranks[rank];
        bool *holds_suspect = SC_NEW(trial->arena, bool, record->parameters.count), at_the_end = false;
        bool *marked = SC_NEW(trial->arena, bool, 2 * record->modules.count);
        SC_EACH (const int, whole, &trial->suspects) {
            at_the_end |= *whole == sc_trial_wholes(trial) - 1;
            SC_EACH (sc_piece *const, piece, &layout->ranks[rank])
                holds_suspect[(*piece)->parameter->id] |= sc_map_count(&(*piece)->map, *whole) > 0;
        }
        mark_modules(record, holds_suspect, at_the_end, marked, marked + record->modules.count);
        SC_EACH (const sc_module, module, &record->modules) {
            if (!marked[module->id] || sc_table_get(&listed, sc_hash_string(module->name))) continue;
            sc_table_put(trial->arena, &listed, sc_hash_string(module->name), trial);
            sc_text_printf(&names, "%s\n", module->name);
        }
    }
    return names.data;
}

void sc_finish_sketches(sc_trial *trial) {
    sc_verdict *verdict = trial->verdict;
    if (!sc_trial_sketched(trial)) return;
    verdict->evidence = "sketches";
    if (!verdict->findings.count) return;
    sc_finding *first = verdict->findings.items;
    if (trial->ref->outlined) {
        trial->follow_up.start_values = trial->follow_up.other_start =
            !trial->same_start || trial->follow_up.unseeded;
        SC_EACH (const sc_finding, finding, &verdict->findings)
            trial->follow_up.start_values |= finding->phase == SC_PHASE_INIT;
    }
    if (!trial->steps && verdict->answer == SC_INCONCLUSIVE)
        first->next = "sketches cannot judge a program that only infers: record all runs with `--trace full`";
    if (verdict->answer == SC_BUG && trial->suspects.count && (first->kind == SC_KIND_UNEXPLAINED))
        first->next =
            "sketches locate a fault only roughly: `shardcheck check` with both commands records this place "
            "again in full, and names it";
    if (!trial->suspects.count && first->tensor && first->phase != SC_PHASE_INIT &&
        verdict->answer != SC_SETUP)
        SC_EACH (const int, whole, sc_wholes_named(trial->reference, first->tensor))
            if (first->phase == SC_PHASE_UPDATE || (first->kind == SC_KIND_UNEXPLAINED))
                suspect(trial, *whole, *whole, (int)first->step);
    if (!trial->suspects.count) return;
    trial->follow_up.ref_focus = focus_of(trial, &trial->reference->layout);
    trial->follow_up.test_focus = focus_of(trial, &trial->layout);
}
