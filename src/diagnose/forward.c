/* What the error of the first wrong activation looks like. */
#include "align/weights/place.h"
#include "diagnose/signatures.h"

static const double NEARLY_ALL = 0.9, HALF = 0.5, /* of the rows, the error or the reference */
    PARALLEL = 0.99,                              /* the squared cosine of a multiple */
    VARYING_SHARE = 1e-3,    /* of a tensor's square: with less, its rows are all but the same */
    SCALED_ROWS_REST = 1e-4; /* of the error's square, once each row's factor is out */
enum { NEARBY_SITES = 8, REORDERED_SITES = 6 }; /* how far back the cause is sought */

/* The start of the run of unreduced sums that leads up to a site, or -1. */
static int open_sum_before(const sc_origin *o, size_t site) {
    int start = -1;
    for (int i = (int)site - 1; i >= 0 && o->seen[i].type < SC_SLICES; i--)
        if (o->seen[i].type == SC_TERMS && o->sites.items[i].output) start = i;
    return start;
}

typedef struct {
    bool first_rank_right, others_wrong, sliced, rows_split, each_row_scaled;
    bool far_off;    /* as a whole, or in what varies from row to row: a bias can make up most of a tensor */
    double multiple; /* of the reference, but for a bias; 0 if it is none */
    double likeness; /* how much of the reference it holds, as a whole or in what varies, whichever is less */
    double wrong_rows, offset_share, gap; /* the gap is an L2 norm */
} pattern;

static bool rows_are_only_scaled(const sc_relation *relation, const sc_overlay *overlay, double tolerance) {
    double left2 = 0, size2 = 0;
    for (int64_t row = 0; row < overlay->rows.count; row++) {
        sc_diff diff =
            sc_row_measure(&relation->ref, overlay->row_map[row], &overlay->rows, row, &overlay->columns);
        left2 += diff.ref2 > 0 ? diff.diff2 - diff.diff_ref * diff.diff_ref / diff.ref2 : diff.diff2;
        size2 += diff.ref2;
    }
    return left2 <= fmax(tolerance * tolerance * size2, SCALED_ROWS_REST * overlay->diff.diff2);
}

static pattern pattern_of(const sc_origin *o, size_t site) {
    const sc_relation *relation = &o->relation;
    pattern p = {.first_rank_right = true,
                 .far_off = o->seen[site].error > SC_FAR_OFF,
                 .likeness = o->seen[site].factor};
    int64_t first_rank_rows = 0;
    bool seen = false;
    SC_EACH (const sc_overlay, overlay, &relation->overlays) {
        bool first = overlay->rank == relation->overlays.items[0].rank;
        first_rank_rows += first ? overlay->rows.count : 0;
        p.first_rank_right &= !first || overlay->right;
        p.others_wrong |= !first && !overlay->right;
        p.sliced |= overlay->rows.width < relation->ref.width;
        if (overlay->right || !overlay->row_map || seen) continue;
        seen = true;
        p.wrong_rows = overlay->wrong_rows;
        sc_diff offset = sc_overlay_offset(&relation->ref, overlay);
        sc_diff rest = {overlay->diff.diff2 - offset.diff2, overlay->diff.ref2 - offset.ref2,
                        overlay->diff.diff_ref - offset.diff_ref};
        p.offset_share = offset.diff2 / overlay->diff.diff2;
        p.far_off |= rest.ref2 > VARYING_SHARE * overlay->diff.ref2 &&
                     rest.diff2 > SC_FAR_OFF * SC_FAR_OFF * rest.ref2;
        if (rest.ref2 > VARYING_SHARE * overlay->diff.ref2)
            p.likeness = fmin(p.likeness, sc_diff_scale(&rest));
        if (rest.diff_ref * rest.diff_ref > PARALLEL * rest.diff2 * rest.ref2)
            p.multiple = sc_diff_scale(&rest);
        p.each_row_scaled = rows_are_only_scaled(relation, overlay, o->seen[site].limit);
    }
    p.rows_split = first_rank_rows < relation->ref.count;
    p.gap = o->seen[site].error * o->seen[site].size;
    return p;
}

/* The nearest earlier weight that makes more features than reach this site, if the test cut it into plain
 * blocks. */
static const sc_whole *miscut_fused_weight(const sc_origin *o, size_t site, const pattern *p) {
    const sc_facts *facts = o->facts;
    for (size_t i = site, steps = 0; i-- > 0 && steps++ < NEARBY_SITES;) {
        const sc_site *earlier = &o->sites.items[i];
        if (!earlier->output || earlier->whole < 0) continue;
        const sc_whole *whole = sc_whole_at(facts, earlier->whole);
        const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
        if (!pieces->count || sc_is_vector(&whole->start.tensor.shape)) continue;
        const sc_map *map = &pieces->items[0]->map;
        int64_t own = sc_map_count(map, whole->index), all = sc_map_count(map, -1);
        if (all > own) { /* fused in the test alone: every rank must have its share of each part */
            bool even = true;
            SC_EACH (const sc_block, block, map)
                even &= facts->layout.by_whole[block->whole].count == pieces->count;
            SC_EACH (sc_piece *const, piece, pieces) even &= (*piece)->map.count == map->count;
            return even && pieces->count > 1 ? NULL : sc_whole_at(facts, map->items[0].whole);
        }
        size_t next = site;
        while (sc_is_forward(o, next + 1) && (o->sites.items[next].whole < 0 || o->sites.items[next].output))
            next++;
        bool narrows = sc_shape_last(&o->sites.items[next].ref.items[0]->tensor->shape) <
                       sc_shape_last(&earlier->ref.items[0]->tensor->shape);
        return narrows && (map->count == 1 || p->likeness < HALF) && own < sc_whole_count(whole) &&
                       o->seen[i].type == SC_SLICES
                   ? whole
                   : NULL;
    }
    return NULL;
}

static bool name_open_sum(const sc_origin *o, sc_findings *out, size_t site, const pattern *p) {
    int sum = open_sum_before(o, site);
    if (sum < 0) return false;
    const char *name = sc_module_name(o->sites.items[sum].module);
    double times = p->gap / o->seen[sum].size + 1;
    if (o->seen[site].copies_disagree)
        sc_name_site(o, out, name, SC_KIND_OUTPUT_NOT_REDUCED,
                     "each rank's output is one term of the right value, and the terms are never summed");
    else if (p->offset_share > NEARLY_ALL)
        sc_name_site(o, out, name, SC_KIND_BIAS_ADDED_N_TIMES,
                     "its output is off by the same vector for every token");
    else if (sc_layout_explains(o->facts, times, SC_NEAR_COUNT))
        sc_name_site(o, out, name, SC_KIND_OUTPUT_REDUCED_TWICE,
                     "its output is summed over the ranks more than once")
            ->factor = round(times);
    else
        return false;
    return true;
}

static bool name_weight_layout(const sc_origin *o, sc_findings *out, size_t site, const pattern *p) {
    bool made_by_weights = o->sites.items[site].output && o->sites.items[site].whole >= 0;
    const sc_whole *fused = !made_by_weights && p->far_off && !(p->first_rank_right && p->others_wrong)
                                ? miscut_fused_weight(o, site, p)
                                : NULL;
    if (!fused) return false;
    const char *what = sc_format(
        o->facts->arena, "`%s` is not cut as its parts lie, so each rank reads rows of one part as another",
        fused->name);
    sc_name_site(o, out, sc_site_maker(&o->sites.items[site]), SC_KIND_FUSED_WEIGHT_SPLIT_WRONG, what);
    return true;
}

/* Of the reference's first tensor, in the test's. */
static double share_held(const sc_site *site) {
    return (double)sc_tensor_count(site->test.items[0].entries.items[0]->tensor) /
           (double)sc_tensor_count(site->ref.items[0]->tensor);
}

/* A layer with weights that returns the rows which it got in another order, or -1. No layout does that. */
static int shuffling_layer(const sc_origin *o, size_t site) {
    const sc_site *wrong = &o->sites.items[site];
    if (site > 0 && wrong->output && wrong[-1].module == wrong->module) wrong--; /* it may have got them so */
    for (size_t i = 1; i < site; i++) {
        const sc_site *in = &o->sites.items[i - 1], *out = in + 1;
        if (o->seen[i].reordered && out->whole >= 0 && in->module == out->module && !in->output &&
            o->seen[i - 1].type > SC_WRONG && !o->seen[i - 1].reordered &&
            share_held(in) == share_held(out) && sc_lies_in_maker(out, wrong))
            return (int)i;
    }
    return -1;
}

/* Equal tokens get equal rows from a table, so lookups do not show which of them a sequence shard has. */
static bool order_was_known(const sc_origin *o, size_t site) {
    for (size_t i = 0; i < site; i++)
        if (o->seen[i].type > SC_WRONG && !o->sites.items[i].lookup) return true;
    return !o->at->batch.sequence_split;
}

static bool name_reordering(const sc_origin *o, sc_findings *out, size_t site, const pattern *p) {
    int first = -1;
    for (size_t i = site, clean = 0; i-- > 0 && clean < 2;) {
        if (o->seen[i].reordered && order_was_known(o, i)) first = (int)i;
        clean += o->seen[i].type > SC_WRONG && !o->seen[i].reordered && first >= 0;
        if (first < 0 && site - i > REORDERED_SITES) break;
    }
    if (first < 0 || !p->far_off) first = shuffling_layer(o, site);
    if (first < 0) return false;
    sc_name_site(o, out, sc_module_name(o->sites.items[first].module), SC_KIND_EXCHANGE_WRONG_AXIS,
                 "its rows have the right values in the wrong order");
    return true;
}

/* A wrong input may be the output of a module that the test does not call as one. */
static const sc_site *producer_of(const sc_origin *o, size_t site) {
    const sc_site *own = &o->sites.items[site];
    for (const sc_site *earlier = o->sites.items; earlier < own && !own->output; earlier++)
        if (earlier->output && earlier->ref.items[0]->hash == own->ref.items[0]->hash &&
            (earlier->lookup || o->seen[earlier - o->sites.items].type == SC_UNRELATED))
            return earlier;
    return own;
}

static bool mixes_batches(const sc_origin *o, size_t site) {
    const sc_entries *entries = &o->sites.items[site].test.items[0].entries;
    const uint64_t *keys = o->at->batch.keys;
    SC_EACH (const sc_entry *const, entry, entries)
        if ((*entry)->hash == entries->items[0]->hash &&
            keys[(*entry)->rank] != keys[entries->items[0]->rank])
            return !o->at->batch.sequence_split;
    return false;
}

static sc_signature of_lookup(const sc_origin *o, size_t site, const sc_site *maker, const pattern *p) {
    if (maker == &o->sites.items[site] && mixes_batches(o, site))
        return (sc_signature){SC_KIND_BATCH_WRONG_RANK,
                              "ranks with different batches sum their lookups into one output"};
    if (p->rows_split && p->first_rank_right && p->others_wrong && p->wrong_rows > NEARLY_ALL)
        return (sc_signature){SC_KIND_POSITION_OFFSET_MISSING,
                              "the first sequence shard is right, and the later ones are not"};
    if (p->wrong_rows > 0 && p->wrong_rows < NEARLY_ALL)
        return (sc_signature){SC_KIND_EMBEDDING_MASK_EDGE,
                              "some tokens get a wrong or empty row, and the others are right"};
    return (sc_signature){0};
}

static sc_signature of_output(const sc_activation *seen, const sc_site *maker, const pattern *p) {
    if (p->offset_share > NEARLY_ALL && p->sliced && maker->whole >= 0)
        return (sc_signature){SC_KIND_FUSED_WEIGHT_SPLIT_WRONG,
                              "its weight and its bias are split in different ways"};
    if (p->offset_share > NEARLY_ALL && p->wrong_rows > NEARLY_ALL && !p->sliced)
        return (sc_signature){SC_KIND_BIAS_ADDED_N_TIMES,
                              "its output is off by the same vector for every token"};
    bool scaled_in_parts =
        p->each_row_scaled || (seen->error < SC_FAR_OFF && seen->factor_spread > seen->error / 2);
    if (p->multiple == 0 && maker->whole >= 0 && scaled_in_parts)
        return (sc_signature){SC_KIND_FP8_SCALE_NOT_SHARED,
                              "parts of its output are off by factors of their own"};
    return (sc_signature){0};
}

static const char *what_differs(const sc_origin *o, const sc_site *site) {
    const char *what = "its output is the first wrong value";
    if (!site->output && sc_equal(sc_site_maker(site), sc_module_name(site->module)))
        what = "its input is the first wrong value";
    else if (!site->output)
        what = sc_format(o->facts->arena, "the input that it makes for `%s` is the first wrong value",
                         site->module->name);
    for (const sc_site *in = o->sites.items; in < site && site->output; in++)
        if (in->module == site->module && !in->output && in->ref.items[0]->call == site->ref.items[0]->call &&
            o->seen[in - o->sites.items].type > SC_WRONG)
            what = "its input agrees, but its output does not";
    return sc_format(o->facts->arena, "%s%s", what,
                     site == &o->sites.items[o->site] ? sc_uncompared_arguments(o) : "");
}

static sc_signature of_shards(const sc_origin *o, const sc_site *maker, const pattern *p) {
    bool by_position = p->rows_split && !p->sliced && o->at->batch.sequence_split;
    if (p->sliced && p->first_rank_right && p->others_wrong)
        return (sc_signature){SC_KIND_LOCAL_HEAD_INDEX,
                              "the first rank's heads are right, and the others' are not"};
    if (by_position && p->wrong_rows < HALF && (p->first_rank_right || !p->far_off))
        return (sc_signature){SC_KIND_CP_KEYS_DROPPED,
                              "only rows near the end of a sequence shard are wrong"};
    if (by_position)
        return (sc_signature){SC_KIND_POSITION_OFFSET_MISSING,
                              "the sequence shards are wrong where their positions matter"};
    return (sc_signature){SC_KIND_UNEXPLAINED, what_differs(o, maker)};
}

static void name_values(const sc_origin *o, sc_findings *out, size_t site, const pattern *p) {
    const sc_site *maker = producer_of(o, site);
    bool scaled = sc_layout_explains(o->facts, p->multiple, SC_NEAR_COUNT);
    sc_signature tokens = sc_of_positions(o), found = tokens.kind ? tokens : (sc_signature){0};
    if (!found.what && scaled && p->multiple > 1)
        found =
            (sc_signature){SC_KIND_OUTPUT_REDUCED_TWICE, "its output is a whole multiple of the right one"};
    if (!found.what && maker->lookup && maker->whole >= 0) found = of_lookup(o, site, maker, p);
    if (!found.what && maker->output) found = of_output(&o->seen[site], maker, p);
    if (!found.what) found = of_shards(o, maker, p);
    if (found.kind == SC_KIND_UNEXPLAINED && !maker->lookup && maker > o->sites.items &&
        maker != &o->sites.items[site] && o->seen[maker - 1 - o->sites.items].type == SC_UNRELATED) {
        maker = &o->sites.items[site]; /* the producer's input was not seen, and may be wrong already */
        found = of_shards(o, maker, p);
    }
    if (!found.kind && tokens.what) found = tokens;
    sc_finding *finding = sc_name_site(o, out, sc_site_maker(maker), found.kind, found.what);
    if (scaled) finding->factor = p->multiple;
    if (found.kind == SC_KIND_ATTENTION_MASK)
        finding->next = "compare the masks: which of the later tokens, the padding and a packed row's other "
                        "sequences each hides";
    if (found.kind == SC_KIND_TOKEN_POSITIONS)
        finding->next = "count positions from each sequence's first token, also within a packed row";
}

void sc_name_forward(const sc_origin *o, sc_findings *out) {
    size_t site = (size_t)o->site;
    pattern p = pattern_of(o, site);
    if (!name_open_sum(o, out, site, &p) && !name_reordering(o, out, site, &p) &&
        !name_weight_layout(o, out, site, &p))
        name_values(o, out, site, &p);
}
