/* The first activation that is wrong, and what its error looks like. */
#include <math.h>

#include "align/weights/place.h"
#include "judge/blame.h"

/* Values that were mixed up are off by about their own size. */
static const double FAR_OFF = 0.3;

static bool is_forward(const sc_failure *f, size_t site) {
    return site < f->sites.count && !f->sites.items[site].backward;
}

static bool is_clean(const sc_sighting *seen) {
    return seen->type > SC_WRONG && seen->error <= seen->tolerance / 2;
}

/* A tensor that a layout only holds differently does not pass its error through weights that both runs share.
 */
static bool spreads_through_weights(const sc_failure *f, size_t site) {
    for (size_t i = site; is_forward(f, i + 1) && f->sightings[i].type <= SC_WRONG; i++) {
        const sc_site *in = &f->sites.items[i], *out = in + 1;
        if (in->output || out->module != in->module || in->whole < 0 || f->sightings[i].type != SC_WRONG)
            continue;
        if (f->sightings[i + 1].type == SC_WRONG ||
            (f->gradients && sc_gradient_fails(f->trial, f->step, in->whole)))
            return true;
    }
    return false;
}

/* A correct layout may hold any intermediate differently: it is forgiven if what is made of it is right. */
static bool is_forgiven(const sc_failure *f, size_t site) {
    if (spreads_through_weights(f, site)) return false;
    const sc_site *own = &f->sites.items[site];
    for (size_t i = site; is_forward(f, i + 1); i++) {
        const sc_site *in = &f->sites.items[i];
        if (in->output || in->ref.items[0]->hash != own->ref.items[0]->hash) continue;
        for (size_t j = i + 1; is_forward(f, j); j++)
            if (f->sites.items[j].module == in->module && is_clean(&f->sightings[j]) &&
                f->sites.items[j].output)
                return true;
    }
    for (int up = own->enclosing; up >= 0; up = f->sites.items[up].enclosing)
        if (is_clean(&f->sightings[up]) && !f->sites.items[up].is_loss) return true;
    size_t last = site;
    for (size_t i = site; is_forward(f, i); i++)
        if (f->sites.items[i].output && f->sightings[i].type != SC_UNRELATED && !f->sites.items[i].is_loss)
            last = i;
    bool only_feeds_the_loss =
        last == site && own->whole < 0 && f->sightings[site].error > 0.3; /* as shifted logits */
    bool returned_as_it_is = site > 0 && is_clean(&f->sightings[site - 1]) &&
                             own[-1].ref.items[0]->hash == own->ref.items[0]->hash;
    if (only_feeds_the_loss && returned_as_it_is && f->loss.known && f->loss.right) return true;
    return (is_clean(&f->sightings[last]) || (only_feeds_the_loss && f->loss.known && f->loss.right)) &&
           sc_is_wide(f->trial->limits.unit); /* in a wide type nothing real fades below the limit */
}

/* The start of the run of unreduced sums that leads up to a site, or -1. */
static int open_sum_before(const sc_failure *f, size_t site) {
    int start = -1;
    for (int i = (int)site - 1; i >= 0 && f->sightings[i].type < SC_SLICES; i--)
        if (f->sightings[i].type == SC_TERMS && f->sites.items[i].output) start = i;
    return start;
}

typedef struct {
    bool first_rank_right, others_wrong, sliced, rows_split, each_row_scaled;
    bool far_off;    /* as a whole, or in what varies from row to row: a bias can make up most of a tensor */
    double multiple; /* of the reference, but for a bias; 0 if it is none */
    double likeness; /* how much of the reference it holds, as a whole or in what varies, whichever is less */
    double wrong_rows, offset_share, gap; /* the gap is an L2 norm */
} pattern;

static bool rows_are_only_scaled(const sc_relation *relation, const sc_overlay *o, double tolerance) {
    double left2 = 0, size2 = 0;
    for (int64_t row = 0; row < o->rows.count; row++) {
        sc_diff diff = sc_row_measure(&relation->ref, o->row_map[row], &o->rows, row, &o->columns);
        left2 += diff.ref2 > 0 ? diff.diff2 - diff.diff_ref * diff.diff_ref / diff.ref2 : diff.diff2;
        size2 += diff.ref2;
    }
    return left2 <= fmax(tolerance * tolerance * size2, 1e-4 * o->diff.diff2);
}

static pattern pattern_of(sc_failure *f, size_t site) {
    sc_relation relation = sc_relate(&f->relater, &f->sites.items[site], f->sightings[site].tolerance);
    pattern p = {.first_rank_right = true,
                 .far_off = f->sightings[site].error > FAR_OFF,
                 .likeness = f->sightings[site].factor};
    int64_t first_rank_rows = 0;
    bool seen = false;
    SC_EACH (const sc_overlay, o, &relation.overlays) {
        bool first = o->rank == relation.overlays.items[0].rank;
        first_rank_rows += first ? o->rows.count : 0;
        p.first_rank_right &= !first || o->right;
        p.others_wrong |= !first && !o->right;
        p.sliced |= o->rows.width < relation.ref.width;
        if (o->right || !o->row_map || seen) continue;
        seen = true;
        p.wrong_rows = o->wrong_rows;
        sc_diff offset = sc_overlay_offset(&relation.ref, o);
        sc_diff rest = {o->diff.diff2 - offset.diff2, o->diff.ref2 - offset.ref2,
                        o->diff.diff_ref - offset.diff_ref};
        p.offset_share = offset.diff2 / o->diff.diff2;
        p.far_off |= rest.ref2 > 1e-3 * o->diff.ref2 && rest.diff2 > FAR_OFF * FAR_OFF * rest.ref2;
        if (rest.ref2 > 1e-3 * o->diff.ref2) p.likeness = fmin(p.likeness, sc_diff_scale(&rest));
        if (rest.diff_ref * rest.diff_ref > 0.99 * rest.diff2 * rest.ref2) p.multiple = sc_diff_scale(&rest);
        p.each_row_scaled = rows_are_only_scaled(&relation, o, f->sightings[site].tolerance);
    }
    p.rows_split = first_rank_rows < relation.ref.count;
    p.gap = f->sightings[site].error * f->sightings[site].size;
    return p;
}

/* The nearest earlier weight that makes more features than reach this site, if the test cut it into plain
 * blocks. */
static const sc_whole *miscut_fused_weight(const sc_failure *f, size_t site, const pattern *p) {
    const sc_trial *trial = f->trial;
    for (size_t i = site, steps = 0; i-- > 0 && steps++ < 8;) {
        const sc_site *earlier = &f->sites.items[i];
        if (!earlier->output || earlier->whole < 0) continue;
        const sc_whole *whole = sc_trial_whole(trial, earlier->whole);
        const sc_pieces *pieces = &trial->layout.by_whole[whole->index];
        if (!pieces->count || sc_is_vector(&whole->start.tensor.shape)) continue;
        const sc_map *map = &pieces->items[0]->map;
        int64_t own = sc_map_count(map, whole->index), all = sc_map_count(map, -1);
        if (all > own) { /* fused in the test alone: every rank must have its share of each part */
            bool even = true;
            SC_EACH (const sc_block, block, map)
                even &= trial->layout.by_whole[block->whole].count == pieces->count;
            SC_EACH (sc_piece *const, piece, pieces) even &= (*piece)->map.count == map->count;
            return even && pieces->count > 1 ? NULL : sc_trial_whole(trial, map->items[0].whole);
        }
        size_t next = site;
        while (is_forward(f, next + 1) && (f->sites.items[next].whole < 0 || f->sites.items[next].output))
            next++;
        bool narrows = sc_shape_last(&f->sites.items[next].ref.items[0]->tensor.shape) <
                       sc_shape_last(&earlier->ref.items[0]->tensor.shape);
        return narrows && (map->count == 1 || p->likeness < 0.5) && own < sc_whole_count(whole) &&
                       f->sightings[i].type == SC_SLICES
                   ? whole
                   : NULL;
    }
    return NULL;
}

static bool blame_open_sum(sc_failure *f, size_t site, const pattern *p) {
    int sum = open_sum_before(f, site);
    if (sum < 0) return false;
    const char *name = sc_module_name(f->sites.items[sum].module);
    double times = p->gap / f->sightings[sum].size + 1;
    if (f->sightings[site].copies_disagree)
        sc_blame_site(f, site, name, SC_KIND_OUTPUT_NOT_REDUCED,
                      "each rank's output is one term of the right value, and the terms are never summed");
    else if (p->offset_share > 0.9)
        sc_blame_site(f, site, name, SC_KIND_BIAS_ADDED_N_TIMES,
                      "its output is off by the same vector for every token");
    else if (sc_layout_explains(f->trial, times, 0.05))
        sc_blame_site(f, site, name, SC_KIND_OUTPUT_REDUCED_TWICE,
                      "its output is summed over the ranks more than once")
            ->factor = round(times);
    else
        return false;
    return true;
}

static bool blame_weight_layout(sc_failure *f, size_t site, const pattern *p) {
    bool made_by_weights = f->sites.items[site].output && f->sites.items[site].whole >= 0;
    const sc_whole *fused = !made_by_weights && p->far_off && !(p->first_rank_right && p->others_wrong)
                                ? miscut_fused_weight(f, site, p)
                                : NULL;
    if (!fused) return false;
    const char *what = sc_format(
        f->trial->arena, "`%s` is not cut as its parts lie, so each rank reads rows of one part as another",
        fused->name);
    sc_blame_site(f, site, sc_site_maker(&f->sites.items[site]), SC_KIND_FUSED_WEIGHT_SPLIT_WRONG, what);
    return true;
}

static bool blame_reordering(sc_failure *f, size_t site, const pattern *p) {
    int first = -1;
    for (size_t i = site, clean = 0; i-- > 0 && clean < 2;) {
        if (f->sightings[i].reordered) first = (int)i;
        clean += f->sightings[i].type > SC_WRONG && !f->sightings[i].reordered && first >= 0;
        if (first < 0 && site - i > 6) break;
    }
    if (first < 0 || !p->far_off) return false;
    sc_blame_site(f, site, sc_module_name(f->sites.items[first].module), SC_KIND_EXCHANGE_WRONG_AXIS,
                  "its rows have the right values in the wrong order");
    return true;
}

/* A wrong input may be the output of a module that the test does not call as one. */
static const sc_site *producer_of(const sc_failure *f, size_t site) {
    const sc_site *own = &f->sites.items[site];
    for (const sc_site *earlier = f->sites.items; earlier < own && !own->output; earlier++)
        if (earlier->output && earlier->ref.items[0]->hash == own->ref.items[0]->hash &&
            (earlier->lookup || f->sightings[earlier - f->sites.items].type == SC_UNRELATED))
            return earlier;
    return own;
}

static bool mixes_batches(const sc_failure *f, size_t site) {
    const sc_entries *entries = &f->sites.items[site].test.items[0].entries;
    const uint64_t *keys = f->trial->evidence[f->step].data_keys;
    SC_EACH (const sc_entry *const, entry, entries)
        if ((*entry)->hash == entries->items[0]->hash &&
            keys[(*entry)->rank] != keys[entries->items[0]->rank])
            return !f->trial->evidence[f->step].sequence_split;
    return false;
}

static sc_signature of_lookup(const sc_failure *f, size_t site, const sc_site *maker, const pattern *p) {
    if (maker == &f->sites.items[site] && mixes_batches(f, site))
        return (sc_signature){SC_KIND_BATCH_WRONG_RANK,
                              "ranks with different batches sum their lookups into one output"};
    if (p->rows_split && p->first_rank_right && p->others_wrong && p->wrong_rows > 0.9)
        return (sc_signature){SC_KIND_POSITION_OFFSET_MISSING,
                              "the first sequence shard is right, and the later ones are not"};
    if (p->wrong_rows < 0.9)
        return (sc_signature){SC_KIND_EMBEDDING_MASK_EDGE,
                              "some tokens get a wrong or empty row, and the others are right"};
    return (sc_signature){0};
}

static sc_signature of_output(const sc_sighting *seen, const sc_site *maker, const pattern *p) {
    if (p->offset_share > 0.9 && p->sliced && maker->whole >= 0)
        return (sc_signature){SC_KIND_FUSED_WEIGHT_SPLIT_WRONG,
                              "its weight and its bias are split in different ways"};
    if (p->offset_share > 0.9 && p->wrong_rows > 0.9 && !p->sliced)
        return (sc_signature){SC_KIND_BIAS_ADDED_N_TIMES,
                              "its output is off by the same vector for every token"};
    bool scaled_in_parts = p->each_row_scaled || (seen->error < 0.3 && seen->factor_spread > seen->error / 2);
    if (p->multiple == 0 && maker->whole >= 0 && scaled_in_parts)
        return (sc_signature){SC_KIND_FP8_SCALE_NOT_SHARED,
                              "each sequence shard is off by a factor of its own"};
    return (sc_signature){0};
}

static sc_signature of_shards(const sc_failure *f, const sc_site *maker, const pattern *p) {
    bool by_position = p->rows_split && !p->sliced && f->trial->evidence[f->step].sequence_split;
    if (p->sliced && p->first_rank_right && p->others_wrong)
        return (sc_signature){SC_KIND_LOCAL_HEAD_INDEX,
                              "the first rank's heads are right, and the others' are not"};
    if (by_position && p->wrong_rows < 0.5 && (p->first_rank_right || !p->far_off))
        return (sc_signature){SC_KIND_CP_KEYS_DROPPED,
                              "only rows near the end of a sequence shard are wrong"};
    if (by_position)
        return (sc_signature){SC_KIND_POSITION_OFFSET_MISSING,
                              "the sequence shards are wrong where their positions matter"};
    bool computed_here = maker->output || !sc_equal(sc_site_maker(maker), sc_module_name(maker->module));
    return (sc_signature){SC_KIND_UNEXPLAINED, computed_here
                                                   ? "its inputs agree, but what it computes does not"
                                                   : "its input is wrong, though all before it is right"};
}

static void blame_values(sc_failure *f, size_t site, const pattern *p) {
    const sc_site *maker = producer_of(f, site);
    bool scaled = sc_layout_explains(f->trial, p->multiple, 0.05);
    sc_signature found = {0};
    if (scaled && p->multiple > 1)
        found =
            (sc_signature){SC_KIND_OUTPUT_REDUCED_TWICE, "its output is a whole multiple of the right one"};
    if (!found.what && maker->lookup && maker->whole >= 0) found = of_lookup(f, site, maker, p);
    if (!found.what && maker->output) found = of_output(&f->sightings[site], maker, p);
    if (!found.what) found = of_shards(f, maker, p);
    if ((found.kind == SC_KIND_UNEXPLAINED) && !maker->lookup && maker > f->sites.items &&
        maker != &f->sites.items[site] && f->sightings[maker - 1 - f->sites.items].type == SC_UNRELATED) {
        maker = &f->sites.items[site]; /* the producer's input was not seen, and may be wrong already */
        found = of_shards(f, maker, p);
    }
    sc_finding *finding = sc_blame_site(f, site, sc_site_maker(maker), found.kind, found.what);
    if (scaled) finding->factor = p->multiple;
}

/* A wide program may round coarsely inside a module. A last bit then now and again sends one value the other
 * way, which a twin that met no such value cannot show. A token that is mishandled is far more wrong. */
static bool may_be_an_edge(const sc_failure *f, size_t site, const pattern *p) {
    const sc_site *own = &f->sites.items[site];
    return sc_is_wide(f->trial->limits.unit) && !own->lookup && p->wrong_rows > 0 && p->wrong_rows <= 0.05 &&
           f->sightings[site].error < 0.02 * sqrt(p->wrong_rows);
}

bool sc_blame_forward(sc_failure *f) {
    size_t site = 0;
    while (is_forward(f, site) &&
           (f->sightings[site].type != SC_WRONG || f->sites.items[site].is_loss || is_forgiven(f, site)))
        site++;
    if (!is_forward(f, site)) return false;
    const sc_module *module = f->sites.items[site].module;
    if (strstr(module->class_name, "BatchNorm") && f->sites.items[site].output &&
        (f->trial->evidence[f->step].data_groups > 1 ||
         sc_micro_batches(f->trial->test, f->step) != sc_micro_batches(f->trial->ref, f->step)))
        SC_FIND(f->trial, SC_DIFFERENCE, SC_KIND_GLOBAL_BATCH, sc_module_name(module), f->step,
                SC_PHASE_FORWARD, "it normalises each rank's or micro-batch's rows by their own statistics")
            ->next =
            "use `SyncBatchNorm` and one micro-batch, or put the batch norms in evaluation mode in both runs";
    pattern p = pattern_of(f, site);
    if (may_be_an_edge(f, site, &p))
        SC_FIND(f->trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, sc_site_maker(&f->sites.items[site]), f->step,
                SC_PHASE_FORWARD,
                "a few rows are slightly off, as when a value lies on an edge of a coarser rounding")
            ->next = "if this module casts to fp8 or quantises, turn that off in both runs, or check in bf16";
    if (!blame_open_sum(f, site, &p) && !blame_reordering(f, site, &p) && !blame_weight_layout(f, site, &p))
        blame_values(f, site, &p);
    return true;
}
