/* Do the runs start from the same weights, and was every one of them found? */
#include <math.h>

#include "align/weights/align.h"
#include "align/weights/place.h"
#include "align/weights/start.h"
#include "judge/trial.h"

typedef struct {
    sc_trial *trial;
    const sc_whole *whole;
    sc_parts parts;
    int64_t covered, largest;
    bool by_value; /* every part was found by its values */
} holding;

/* Whether values that only one run has take part: then their gradient is not zero. */
static bool outside_map_matters(const sc_layout *layout, const sc_piece *piece, const uint8_t *covered) {
    sc_arena scratch = {0};
    sc_parts parts = {0};
    sc_piece_parts(&scratch, layout, piece, SC_AT_GRAD, 1, &parts);
    bool matters = false;
    SC_EACH (const sc_part, part, &parts)
        for (int64_t i = sc_tensor_count(&part->values.tensor); i-- > 0 && !matters;) {
            if (sc_tensor_at(&part->values.tensor, i) == 0) continue;
            sc_place place = sc_map_find(&part->map, i);
            matters =
                covered ? place.whole >= 0 && !(covered[place.at / 8] >> place.at % 8 & 1) : place.whole < 0;
        }
    sc_arena_free(&scratch);
    return matters;
}

static void list_unmatched(sc_trial *trial, const char *name, const char *why) {
    sc_verdict *verdict = trial->verdict;
    const char *line = sc_strdup(&verdict->arena, name);
    SC_EACH (const char *, earlier, &verdict->unmatched)
        if (sc_equal(*earlier, line)) return;
    SC_PUSH(&verdict->arena, &verdict->unmatched, line);
    sc_finding *first = sc_trial_first(trial, SC_NO_MATCH);
    if (first)
        first->consequences++;
    else
        SC_FIND(trial, SC_NO_MATCH, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_INIT, "%s", why)->next =
            "check that both runs build the same model; docs/support.md lists the layouts that can be "
            "aligned";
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
        list_unmatched(h->trial, h->whole->name,
                       extra > 0 ? "it is larger in the test" : "it is smaller in the test");
        return;
    }
    if (!matters && h->trial->steps && h->whole->first->parameter->trainable) {
        sc_verdict_note(h->trial->verdict,
                        "`%s` is padded differently; the padding has no gradient, so it changes nothing",
                        h->whole->name);
        return;
    }
    sc_finding *finding = SC_FIND(
        h->trial, matters ? SC_DIFFERENCE : SC_SUSPICION, SC_KIND_VOCAB_PADDING, h->whole->name, 1,
        SC_PHASE_INIT,
        "it has %lld rows in the test and %lld in the reference, and the extra ones enter the softmax",
        (long long)(lines + extra / line), (long long)lines);
    sc_finding_add_holders(h->trial, finding, h->whole->index);
}

static bool ends_in(const sc_piece *piece, int whole) {
    return piece->map.count ? piece->map.items[piece->map.count - 1].whole == whole
                            : piece->padding_of == 1 + whole;
}

/* Elements of the test's pieces that lie past the whole's end. */
static void check_test_padding(const holding *h) {
    sc_arena scratch = {0};
    sc_table seen = {0};
    sc_pieces pieces = {0};
    int64_t extra = 0;
    bool matters = false;
    SC_EACH (const sc_part, part, &h->parts) SC_PUSH(&scratch, &pieces, (sc_piece *)part->piece);
    for (int rank = 0; h->whole->table && rank < h->trial->test->world; rank++)
        SC_EACH (sc_piece *const, piece, &h->trial->layout.ranks[rank])
            if ((*piece)->padding_of) SC_PUSH(&scratch, &pieces, *piece);
    SC_EACH (sc_piece *const, listed, &pieces) {
        const sc_piece *piece = *listed;
        int64_t left = sc_tensor_count(sc_piece_start(piece)) - sc_map_count(&piece->map, -1);
        if (!left || !ends_in(piece, h->whole->index) || sc_table_get(&seen, piece->parameter->start.hash))
            continue;
        sc_table_put(&scratch, &seen, piece->parameter->start.hash, &seen);
        extra += left;
        matters |= outside_map_matters(&h->trial->layout, piece, NULL);
    }
    sc_arena_free(&scratch);
    if (extra) report_padding(h, extra, matters);
}

/* A whole that nobody holds, beside one of its role that too many do: a stage or rank loaded the wrong
 * layers. */
static bool another_is_held_instead(const holding *h, sc_arena *scratch) {
    const sc_trial *trial = h->trial;
    SC_EACH (const sc_whole, other, &trial->reference->wholes) {
        if (other->constant || other == h->whole ||
            sc_name_role(other->name) != sc_name_role(h->whole->name) || trial->steps < 1)
            continue;
        sc_parts gradients = sc_whole_parts(scratch, &trial->layout, other->index, SC_AT_GRAD, 1);
        sc_values joined;
        if (!sc_parts_join(scratch, &gradients, other->index, &other->start.tensor.shape, &joined)) continue;
        sc_diff itself = sc_values_measure(&joined, &joined);
        if (sc_copies_gap(scratch, &gradients, other, NULL) > 0.5 * sqrt(itself.ref2)) return true;
    }
    return false;
}

/* As where the reference is padded further. The last shard of a split reference may be nothing but padding.
 */
static bool lacks_only_the_end(const holding *h, const uint8_t *covered) {
    int64_t last = sc_whole_count(h->whole) - 1;
    int first = sc_wholes_named(h->trial->reference, h->whole->name)->items[0];
    bool later_shard = h->whole->table && first != h->whole->index && h->trial->layout.by_whole[first].count;
    return !(covered[last / 8] >> last % 8 & 1) &&
           (later_shard || (covered[0] & 1 && 2 * h->covered > last + 1));
}

static void check_missing(const holding *h, sc_arena *scratch, const uint8_t *covered) {
    sc_trial *trial = h->trial;
    const sc_whole *whole = h->whole;
    int64_t count = sc_whole_count(whole), missing = count - h->covered;
    bool repeated =
        h->parts.count > 1 && h->largest * (int64_t)h->parts.count >= count && missing >= h->largest / 2 + 1;
    if (repeated && !whole->constant) {
        sc_finding *finding =
            SC_FIND(trial, SC_PROOF, h->by_value ? SC_KIND_WRONG_SLICE_LOADED : SC_KIND_SHARDS_SAME_INIT,
                    whole->name, 1, SC_PHASE_INIT,
                    h->by_value ? "several ranks hold the same slice of it, and %.0f%% of it is on none"
                                : "its shards are copies of each other, so %.0f%% of it is repeated",
                    100.0 * (double)missing / (double)count);
        sc_finding_add_holders(trial, finding, whole->index);
    } else if (lacks_only_the_end(h, covered)) {
        bool matters = false;
        SC_EACH (sc_piece *const, piece, &trial->reference->layout.by_whole[whole->index])
            matters |= outside_map_matters(&trial->reference->layout, *piece, covered);
        report_padding(h, -missing, matters);
    } else if (!h->covered && !whole->constant && !sc_trial_first(trial, SC_PROOF) &&
               trial->verdict->unmatched.count < 8 && another_is_held_instead(h, scratch)) {
        SC_FIND(trial, SC_PROOF, SC_KIND_WRONG_SLICE_LOADED, whole->name, 1, SC_PHASE_INIT,
                "no rank holds it, and another layer's values are used twice");
    } else {
        list_unmatched(trial, whole->name,
                       h->covered ? "only part of it was found in the test"
                                  : "nothing in the test matches it");
    }
}

double sc_start_error(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                      const sc_whole *whole, sc_parts *parts) {
    sc_values ref;
    if (!sc_starts_to_compare(scratch, reference, layout, whole, parts, &ref)) return 0;
    sc_diff diff = sc_parts_measure(parts, whole->index, &ref, 1);
    double error = sc_diff_error(&diff);
    return error <= sc_cast_error(parts->items[0].values.tensor.dtype, ref.tensor.dtype) ? 0 : error;
}

static void check_values(holding *h, sc_arena *scratch) {
    sc_trial *trial = h->trial;
    const sc_whole *whole = h->whole;
    bool sure = true;
    SC_EACH (const sc_part, part, &h->parts) sure &= part->piece->placement != SC_BY_GUESS;
    double error = sc_start_error(scratch, trial->reference, &trial->layout, whole, &h->parts);
    if (error == 0) return;
    trial->same_start = false;
    int rank = 0;
    if (sure && sc_copies_gap(scratch, &h->parts, whole, &rank) > 0 && !sc_trial_first(trial, SC_NO_MATCH)) {
        sc_finding *finding = SC_FIND(trial, SC_PROOF, SC_KIND_REPLICA_INIT_DIFFERS, whole->name, 1,
                                      SC_PHASE_INIT, "its copies differ between ranks before the first step");
        sc_finding_add_rank(trial, finding, h->parts.items[0].piece->record->rank);
        sc_finding_add_rank(trial, finding, rank);
        return;
    }
    sc_finding *finding = SC_FIND(trial, SC_DIFFERENCE, SC_KIND_INIT_BY_LAYOUT, whole->name, 1, SC_PHASE_INIT,
                                  "the runs start from different weights");
    finding->error = error;
    sc_finding_add_holders(trial, finding, whole->index);
}

static int64_t check_whole(sc_trial *trial, const sc_whole *whole) {
    sc_arena scratch = {0};
    const uint8_t *covered = NULL;
    holding h = {trial, whole, sc_start_parts(&scratch, &trial->layout, whole->index), .by_value = true};
    SC_EACH (const sc_part, part, &h.parts) {
        h.largest = SC_MAX(h.largest, sc_map_count(&part->map, whole->index));
        h.by_value &= part->piece->placement == SC_BY_VALUE;
    }
    h.covered = sc_parts_cover(&scratch, &h.parts, whole, &covered);
    if (h.covered < sc_whole_count(whole))
        check_missing(&h, &scratch, covered);
    else
        check_test_padding(&h);
    check_values(&h, &scratch);
    sc_arena_free(&scratch);
    return h.covered;
}

void sc_check_start(sc_trial *trial) {
    double total = 0, covered = 0;
    trial->same_start = true;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        if (!whole->used) continue;
        total += (double)sc_whole_count(whole);
        covered += (double)check_whole(trial, whole);
    }
    for (int rank = 0; rank < trial->test->world; rank++)
        SC_EACH (sc_piece *const, listed, &trial->layout.ranks[rank]) {
            const sc_piece *piece = *listed;
            if (!piece->used || piece->map.count || !sc_tensor_count(sc_piece_start(piece)) ||
                piece->padding_of)
                continue;
            list_unmatched(trial, piece->parameter->name,
                           "the test has this weight, and nothing in the reference matches it");
        }
    const sc_piece *foreign = trial->layout.foreign;
    if (foreign)
        SC_FIND(trial, SC_SUSPICION, SC_KIND_INIT_BY_LAYOUT, foreign->parameter->name, 1, SC_PHASE_INIT,
                "it starts from the values that the reference gives `%s`",
                sc_trial_whole(trial, foreign->map.items[0].whole)->name);
    trial->verdict->parameter_coverage = total > 0 ? covered / total : NAN;
}
