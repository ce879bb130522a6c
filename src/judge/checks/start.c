/* Do the runs start from the same weights, and was every one of them found? */
#include "align/weights/align.h"
#include "align/weights/place.h"
#include "align/weights/sketch.h"
#include "judge/checks/check.h"

static const double UNRELATED = 0.5; /* gradients further apart, for their size, are not one weight's */
enum { MOST_SEARCHES = 8 };          /* with more unmatched weights it is another model */

typedef struct {
    const sc_facts *facts;
    sc_findings *out;
    const sc_whole *whole;
    sc_parts parts;
    int64_t covered, largest;
    bool by_value; /* every part was found by its values */
} holding;

/* Whether values that only one run has take part: then their gradient is not zero. */
static bool outside_map_matters(const sc_layout *layout, const sc_piece *piece, const uint8_t *covered) {
    SC_SCRATCH(scratch);
    sc_parts parts = {0};
    sc_piece_parts(scratch, layout, piece, SC_AT_GRAD, 1, &parts);
    SC_EACH (const sc_part, part, &parts)
        for (int64_t i = sc_tensor_count(&part->values.tensor); i-- > 0;) {
            if (sc_tensor_at(&part->values.tensor, i) == 0) continue;
            sc_place place = sc_map_find(&part->map, i);
            if (covered ? place.whole >= 0 && !(covered[place.at / 8] >> place.at % 8 & 1) : place.whole < 0)
                return true;
        }
    return false;
}

static void list_unmatched(sc_findings *out, const char *name, const char *why) {
    SC_EACH (const sc_finding, earlier, out)
        if (earlier->effect == SC_UNMATCHED && sc_equal(earlier->tensor, name)) return;
    sc_finding *finding = sc_find(out, SC_UNMATCHED, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_INIT, "%s", why);
    finding->scope.phases = SC_IN(INIT);
    finding->next =
        "check that both runs build the same model; docs/support.md lists the layouts that can be aligned";
}

static void report_padding(const holding *h, int64_t extra, bool matters) {
    const sc_shape *shape = &h->whole->start.tensor.shape;
    int64_t lines = SC_MAX(shape->axes ? shape->size[0] : 1, sc_shape_last(shape)),
            line = sc_whole_count(h->whole) / lines;
    if (extra % line) {
        line = 1;
        lines = sc_whole_count(h->whole);
    }
    if (!h->whole->table && !sc_is_vector(shape)) {
        list_unmatched(h->out, h->whole->name,
                       extra > 0 ? "it is larger in the test" : "it is smaller in the test");
        return;
    }
    if (!matters && h->facts->steps && h->whole->first->parameter->trainable) {
        SC_NOTE_THAT(h->out, "`%s` is padded differently; the padding has no gradient, so it changes nothing",
                     h->whole->name);
        return;
    }
    sc_finding *finding = sc_find(
        h->out, matters ? SC_JOBS_DIFFER : SC_JOBS_MAY_DIFFER, SC_KIND_VOCAB_PADDING, h->whole->name, 1,
        SC_PHASE_INIT,
        "it has %lld rows in the test and %lld in the reference, and the extra ones enter the softmax",
        (long long)lines + extra / line, (long long)lines);
    sc_add_holders(h->facts, h->out, finding, h->whole->index);
}

static bool ends_in(const sc_piece *piece, int whole) {
    return piece->map.count ? piece->map.items[piece->map.count - 1].whole == whole
                            : piece->padding_of == 1 + whole;
}

/* Elements of the test's pieces that lie past the whole's end. */
static void check_test_padding(const holding *h) {
    SC_SCRATCH(scratch);
    sc_table seen = {0};
    sc_pieces pieces = {0};
    int64_t extra = 0;
    bool matters = false;
    SC_EACH (const sc_part, part, &h->parts) SC_PUSH(scratch, &pieces, (sc_piece *)part->piece);
    for (int rank = 0; h->whole->table && rank < h->facts->test->world; rank++)
        SC_EACH (sc_piece *const, piece, &h->facts->layout.ranks[rank])
            if ((*piece)->padding_of) SC_PUSH(scratch, &pieces, *piece);
    SC_EACH (sc_piece *const, listed, &pieces) {
        const sc_piece *piece = *listed;
        int64_t left = sc_tensor_count(sc_piece_start(piece)) - sc_map_count(&piece->map, -1);
        if (!left || !ends_in(piece, h->whole->index) ||
            !sc_table_add(scratch, &seen, piece->parameter->start.hash))
            continue;
        extra += left;
        matters |= outside_map_matters(&h->facts->layout, piece, NULL);
    }
    if (extra) report_padding(h, extra, matters);
}

/* A whole that nobody holds, beside one of its role that too many do: a stage or rank loaded the wrong
 * layers. */
static bool another_is_held_instead(const holding *h, sc_arena *scratch) {
    const sc_facts *facts = h->facts;
    SC_EACH (const sc_whole, other, &facts->reference->wholes) {
        if (other->constant || other == h->whole ||
            sc_name_role(other->name) != sc_name_role(h->whole->name) || facts->steps < 1)
            continue;
        sc_parts gradients = sc_whole_parts(scratch, &facts->layout, other->index, SC_AT_GRAD, 1);
        sc_values joined;
        if (!sc_parts_join(scratch, &gradients, other->index, &other->start.tensor.shape, &joined)) continue;
        sc_diff itself = sc_values_measure(&joined, &joined);
        if (sc_copies_gap(scratch, &gradients, other, NULL) > UNRELATED * sqrt(itself.ref2)) return true;
    }
    return false;
}

/* As where the reference is padded further. The last shard of a split reference may be nothing but padding.
 */
static bool lacks_only_the_end(const holding *h, const uint8_t *covered) {
    int64_t last = sc_whole_count(h->whole) - 1;
    int first = sc_wholes_named(h->facts->reference, h->whole->name)->items[0];
    bool later_shard = h->whole->table && first != h->whole->index && h->facts->layout.by_whole[first].count;
    return !(covered[last / 8] >> last % 8 & 1) &&
           (later_shard || (covered[0] & 1 && 2 * h->covered > last + 1));
}

static int count_of(const sc_findings *list, sc_effect effect) {
    int count = 0;
    SC_EACH (const sc_finding, finding, list) count += finding->effect == effect;
    return count;
}

/* A whole of another role whose starting values are in a shard that the test declares as this one's, or NULL.
 */
static const sc_whole *repeated_from(const holding *h) {
    for (int rank = 0; rank < h->facts->test->world; rank++)
        SC_EACH (sc_piece *const, piece, &h->facts->layout.ranks[rank]) {
            const sc_whole *other =
                (*piece)->map.count ? sc_whole_at(h->facts, (*piece)->map.items[0].whole) : h->whole;
            if (sc_piece_declared(*piece) && sc_equal((*piece)->parameter->name, h->whole->name) &&
                sc_name_role(other->name) != sc_name_role(h->whole->name))
                return other;
        }
    return NULL;
}

static void check_missing(const holding *h, sc_arena *scratch, const uint8_t *covered) {
    const sc_facts *facts = h->facts;
    sc_findings *out = h->out;
    const sc_whole *whole = h->whole;
    int64_t count = sc_whole_count(whole), missing = count - h->covered;
    bool repeated =
        h->parts.count > 1 && h->largest * (int64_t)h->parts.count >= count && missing >= h->largest / 2 + 1;
    const sc_whole *other = h->covered && !h->by_value && !whole->constant ? repeated_from(h) : NULL;
    if (other) {
        sc_add_holders(facts, out,
                       sc_find(out, SC_PROVES_BUG, SC_KIND_SHARDS_SAME_INIT, whole->name, 1, SC_PHASE_INIT,
                               "some of its shards are copies of shards of `%s`", other->name),
                       whole->index);
    } else if (repeated && !whole->constant) {
        sc_finding *finding =
            sc_find(out, SC_PROVES_BUG, h->by_value ? SC_KIND_WRONG_SLICE_LOADED : SC_KIND_SHARDS_SAME_INIT,
                    whole->name, 1, SC_PHASE_INIT,
                    h->by_value ? "several ranks hold the same slice of it, and %.0f%% of it is on none"
                                : "its shards are copies of each other, so %.0f%% of it is repeated",
                    100.0 * (double)missing / (double)count);
        sc_add_holders(facts, out, finding, whole->index);
    } else if (lacks_only_the_end(h, covered)) {
        bool matters = false;
        SC_EACH (sc_piece *const, piece, &facts->reference->layout.by_whole[whole->index])
            matters |= outside_map_matters(&facts->reference->layout, *piece, covered);
        report_padding(h, -missing, matters);
    } else if (!h->covered && whole->first->parameter->frozen) { /* the test may have stored its results */
        if (!count_of(out, SC_LIKELY_CAUSE))
            sc_find(out, SC_LIKELY_CAUSE, SC_KIND_UNEXPLAINED,
                    whole->first->record->modules.items[whole->first->module].name, 1, SC_PHASE_FORWARD,
                    "the reference's steps call this frozen model, and the test's do not")
                ->next = "compare what the test uses in place of that model's results";
    } else if (!h->covered && !whole->constant && count_of(out, SC_UNMATCHED) < MOST_SEARCHES &&
               !sc_earliest(out, SC_PROVES_BUG) && another_is_held_instead(h, scratch)) {
        sc_find(out, SC_PROVES_BUG, SC_KIND_WRONG_SLICE_LOADED, whole->name, 1, SC_PHASE_INIT,
                "no rank holds it, and another layer's values are used twice");
    } else {
        list_unmatched(out, whole->name,
                       h->covered ? "only part of it was found in the test"
                                  : "nothing in the test matches it");
    }
}

static void report_other_values(holding *h, sc_arena *scratch) {
    const sc_whole *whole = h->whole;
    bool sure = !sc_earliest(h->out, SC_UNMATCHED);
    SC_EACH (const sc_part, part, &h->parts) sure &= part->piece->placement != SC_BY_GUESS;
    double error = sc_start_error(scratch, h->facts->reference, &h->facts->layout, whole, &h->parts);
    int rank = 0;
    if (sure && sc_copies_gap(scratch, &h->parts, whole, &rank) > 0) {
        sc_finding *finding = sc_find(h->out, SC_PROVES_BUG, SC_KIND_REPLICA_INIT_DIFFERS, whole->name, 1,
                                      SC_PHASE_INIT, "its copies differ between ranks before the first step");
        sc_add_rank(h->out, finding, h->parts.items[0].piece->record->rank);
        sc_add_rank(h->out, finding, rank);
        return;
    }
    sc_finding *finding = sc_find(h->out, SC_JOBS_DIFFER, SC_KIND_INIT_BY_LAYOUT, whole->name, 1,
                                  SC_PHASE_INIT, "the runs start from different weights");
    finding->error = error;
    SC_EACH (const sc_whole, other,
             &h->facts->reference->wholes) /* one seed gives each rank the same experts */
        if (sc_names_an_expert(other->name)) finding->next = "load both runs from one checkpoint";
    sc_add_holders(h->facts, h->out, finding, whole->index);
}

static void check_whole(const sc_facts *facts, sc_findings *out, const sc_whole *whole) {
    SC_SCRATCH(scratch);
    holding h = {facts,
                 out,
                 whole,
                 sc_start_parts(scratch, &facts->layout, whole->index),
                 facts->starts[whole->index].covered,
                 .by_value = true};
    SC_EACH (const sc_part, part, &h.parts) {
        h.largest = SC_MAX(h.largest, sc_map_count(&part->map, whole->index));
        h.by_value &= part->piece->placement == SC_BY_VALUE;
    }
    if (h.covered < sc_whole_count(whole)) {
        const uint8_t *covered = NULL;
        sc_parts_cover(scratch, &h.parts, whole, &covered);
        check_missing(&h, scratch, covered);
    } else {
        check_test_padding(&h);
    }
    if (facts->starts[whole->index].error != 0) report_other_values(&h, scratch);
}

sc_outcome sc_check_start(const sc_facts *facts, sc_findings *out) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes)
        if (whole->used) check_whole(facts, out, whole);
    for (int rank = 0; rank < facts->test->world; rank++)
        SC_EACH (sc_piece *const, listed, &facts->layout.ranks[rank]) {
            const sc_piece *piece = *listed;
            if (!piece->used || piece->map.count || !sc_tensor_count(sc_piece_start(piece)) ||
                piece->padding_of)
                continue;
            list_unmatched(out, piece->parameter->name,
                           "the test has this weight, and nothing in the reference matches it");
        }
    const sc_piece *foreign = facts->layout.foreign;
    if (foreign)
        sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_INIT_BY_LAYOUT, foreign->parameter->name, 1, SC_PHASE_INIT,
                "it starts from the values that the reference gives `%s`",
                sc_whole_at(facts, foreign->map.items[0].whole)->name)
            ->scope.phases = SC_IN(FORWARD);
    return sc_outcome_of(out);
}
