/* What a wrong activation says about positions and masks: by the arguments that are not compared as tensors,
 * and by which tokens are wrong. */
#include "diagnose/signatures.h"
#include "diagnose/source.h"

static const double MOST = 0.75, /* of some tokens: they are the wrong ones */
    CLEAR = 2;                   /* limits: a row that is off by more is wrong by itself */

typedef struct {
    sc_called ref, test;
} maker;

/* The module whose code made the origin's tensor, in both runs. */
static sc_called caller_of(const sc_trace *trace, sc_called child) {
    for (int up = child.module ? child.module->parent : -1; up >= 0;
         up = child.record->modules.items[up].parent) {
        sc_called found =
            sc_called_module(trace, child.record->rank, up, 0, child.call ? child.call->pass : -1);
        if (found.call) return found;
    }
    return (sc_called){0};
}

static maker maker_of(const sc_origin *o) {
    const sc_site *site = &o->sites.items[o->site];
    maker m = {sc_called_module(o->facts->ref, site->record->rank, site->module->id, 0, -1),
               sc_called_at(o, (size_t)o->site)};
    return site->output ? m : (maker){caller_of(o->facts->ref, m.ref), caller_of(o->facts->test, m.test)};
}

const char *sc_uncompared_arguments(const sc_origin *o) {
    const sc_call_site *call = maker_of(o).test.call;
    sc_text names = {.arena = o->facts->arena};
    for (size_t i = 0; call && i < call->arguments.count; i++)
        sc_text_printf(&names, "%s`%s`", i ? ", " : "", call->arguments.items[i].name);
    return names.size ? sc_format(names.arena, "; it also takes %s, which %s not compared there", names.data,
                                  call->arguments.count > 1 ? "were" : "was")
                      : "";
}

static int64_t length_of(const sc_slot *tokens) {
    const sc_shape *shape = tokens ? &tokens->entries.items[0]->tensor->shape : NULL;
    return shape && shape->axes == 2 && tokens->integer ? shape->size[1] : 0;
}

static bool is_packed(const sc_origin *o) {
    const sc_step_batch *batch = &o->at->batch;
    return length_of(batch->input) && length_of(batch->test_input) > length_of(batch->input) &&
           batch->test_input->entries.items[0]->tensor->shape.size[0] <
               batch->input->entries.items[0]->tensor->shape.size[0];
}

/* Padding and another cut of the batch rightly move the last position, but not the first. */
static const char *other_positions(const sc_origin *o) {
    maker m = maker_of(o);
    if (!m.ref.call || !m.test.call || o->step > 1) return NULL;
    SC_EACH (const sc_argument, theirs, &m.ref.call->arguments)
        SC_EACH (const sc_argument, ours, &m.test.call->arguments) {
            bool positions = strstr(theirs->name, "pos") ||
                             (o->sites.items[o->site].lookup &&
                              theirs->most - theirs->least + 1 == length_of(o->at->batch.input));
            if (!positions || !theirs->count || !ours->count || !sc_equal(theirs->name, ours->name)) continue;
            if (ours->least != theirs->least || (is_packed(o) && ours->most > theirs->most) ||
                (ours->count == theirs->count && ours->most != theirs->most &&
                 !sc_batch_is_recut(o->facts, o->step)))
                return sc_format(
                    o->facts->arena,
                    "its positions (`%s`) run from %lld to %lld in the test, and from %lld to %lld "
                    "in the reference",
                    ours->name, (long long)ours->least, (long long)ours->most, (long long)theirs->least,
                    (long long)theirs->most);
        }
    return NULL;
}

/* Of the tokens inside a set, and of the others. */
typedef struct {
    double count[2], wrong[2];
} split;

static void count(split *s, bool inside, bool wrong) {
    s->count[inside]++;
    s->wrong[inside] += wrong;
}

static bool only_these_are_right(const split *s) {
    return s->count[1] > 0 && s->wrong[1] == 0 && s->wrong[0] > MOST * s->count[0];
}

/* Whether a mask of the reference's batch varies within this sequence. */
static bool is_padded(const sc_origin *o, int64_t sequence, int64_t length) {
    SC_EACH (const sc_slot, slot, &o->at->batch.ref) {
        const sc_tensor *mask = slot->entries.items[0]->tensor;
        if (!strstr(slot->name, "mask") || !mask->data || length_of(slot) != length ||
            sequence >= mask->shape.size[0])
            continue;
        if (sc_tensor_at(mask, sequence * length) != sc_tensor_at(mask, (sequence + 1) * length - 1))
            return true;
    }
    return false;
}

static sc_signature of_tokens(const sc_origin *o) {
    const sc_relation *relation = &o->relation;
    const sc_site *site = &o->sites.items[o->site];
    const sc_shape *shape = &site->ref.items[0]->tensor->shape;
    int64_t length = length_of(o->at->batch.input), test_length = length_of(o->at->batch.test_input),
            first_wrong = length;
    if (site->ref.count != 1 || shape->axes != 3 || shape->size[1] != length || length < 2 || !test_length)
        return (sc_signature){0};
    double limit2 =
        pow(CLEAR * o->seen[o->site].limit * o->seen[o->site].size, 2) / (double)relation->ref.count;
    split leading = {0}, last = {0}, unpadded = {0};
    SC_EACH (const sc_overlay, overlay, &relation->overlays)
        for (int64_t row = 0; overlay->row_map && row < overlay->rows.count; row++) {
            int64_t at = overlay->row_map[row];
            bool wrong =
                !(sc_row_measure(&relation->ref, at, &overlay->rows, row, &overlay->columns).diff2 <= limit2);
            count(&leading, at / length == overlay->row_map[row - row % test_length] / length, wrong);
            count(&last, at % length == length - 1, wrong);
            count(&unpadded, !is_padded(o, at / length, length), wrong);
            if (wrong) first_wrong = SC_MIN(first_wrong, at % length);
        }
    const char *what =
        only_these_are_right(&leading) ? "the test packs several sequences into a row: the first of each row "
                                         "is right, and the others are not"
        : only_these_are_right(&last)
            ? "only the last token of each sequence is right, as when tokens see later ones in one run"
        : only_these_are_right(&unpadded)
            ? "the sequences without padding are right, and the padded ones are not"
            : NULL;
    if (what) return (sc_signature){SC_KIND_ATTENTION_MASK, what};
    if (first_wrong < 2 || first_wrong == length) return (sc_signature){0};
    return (sc_signature){
        SC_KIND_UNEXPLAINED,
        sc_format(o->facts->arena, "the first %lld tokens of each sequence are right, and later ones are not",
                  (long long)first_wrong)};
}

sc_signature sc_of_positions(const sc_origin *o) {
    if (!o->facts->steps || o->at->batch.sequence_split) return (sc_signature){0};
    const char *positions = other_positions(o);
    if (positions) return (sc_signature){SC_KIND_TOKEN_POSITIONS, positions};
    const sc_site *site = &o->sites.items[o->site];
    return site->output && site->lookup ? (sc_signature){0} : of_tokens(o);
}
