/* Deals the source's rows to the target's ranks and passes, in order. A larger batch gets them over again. */
#include "align/activations/batch.h"
#include "check/pinning.h"

enum { TELLING_ROW = 16 }; /* bytes; shorter rows are equal by chance */

/* What holds for all of a slot's tensors in a step. */
typedef struct {
    const sc_slot *source; /* or NULL */
    size_t lanes;
    int64_t repeats;
    bool any_width;
} deal;

typedef struct {
    sc_batch source, target;
    const deal *deals; /* by slot of the target */
} step_batches;

struct sc_batch_pins {
    const sc_trace *source, *target;
    int steps;
    step_batches *by_step; /* from 0 */
    bool needed, any_varies;
};

static bool varies(const sc_batch_pins *pins, const sc_slot *slot) {
    for (int step = 0; step < pins->steps; step++) {
        const sc_slot *other = sc_batch_slot(&pins->by_step[step].target, slot);
        if (other && other->hash != slot->hash) return true;
    }
    return false;
}

/* What stays the same while other slots change is no data: positions, masks, a variable that only has as many
 * rows. */
static bool is_data(const sc_batch_pins *pins, const sc_slot *slot) {
    return !pins->any_varies || varies(pins, slot);
}

static int64_t total_rows(const sc_slot *slot) {
    int64_t rows = 0;
    SC_EACH (const sc_entry *const, entry, &slot->entries) rows += sc_entry_rows(*entry);
    return rows;
}

/* How often a slot holds the source's rows; 0 unless that is a whole number. */
static int64_t repeats_of(const sc_slot *slot, const sc_slot *source) {
    int64_t rows = total_rows(slot), theirs = total_rows(source);
    return theirs && rows % theirs == 0 ? rows / theirs : 0;
}

static bool same_rows(const sc_slot *a, const sc_slot *b) {
    const sc_entry *x = a->entries.items[0], *y = b->entries.items[0];
    return x->tensor->dtype == y->tensor->dtype &&
           sc_tensor_count(x->tensor) * sc_entry_rows(y) == sc_tensor_count(y->tensor) * sc_entry_rows(x);
}

static bool is_loose_input(const sc_slot *slot, const sc_batch *other, const sc_slot *like) {
    return slot->moment == SC_AT_INPUT && !sc_batch_slot(other, slot) && same_rows(slot, like);
}

/* A wrapper may take the batch under other names. Arguments of one form then pair up in their order. */
static const sc_slot *counterpart(const step_batches *step, const sc_slot *slot) {
    const sc_slot *namesake = sc_batch_slot(&step->source, slot);
    if (namesake || slot->local || slot->moment != SC_AT_INPUT) return namesake;
    int before = 0;
    for (const sc_slot *own = step->target.items; own < slot; own++)
        before += !own->local && is_loose_input(own, &step->source, slot);
    SC_EACH (const sc_slot, other, &step->source)
        if (is_loose_input(other, &step->target, slot) && !before--) return other;
    return NULL;
}

static int64_t width_of(const sc_entry *entry) {
    return entry->tensor->shape.axes == 2 ? entry->tensor->shape.size[1] : 0;
}

/* The program pads each batch to its longest row, so it can take the source's rows at their own width. */
static bool pads_by_batch(const sc_batch_pins *pins, const sc_slot *slot) {
    for (int step = 0; step < pins->steps && width_of(slot->entries.items[0]); step++) {
        const sc_slot *other = sc_batch_slot(&pins->by_step[step].target, slot);
        for (size_t i = 0; other && i < other->entries.count; i++)
            if (width_of(other->entries.items[i]) != width_of(slot->entries.items[0])) return true;
    }
    return false;
}

static const sc_slot *source_of(const sc_batch_pins *pins, const step_batches *step, const sc_slot *slot) {
    const sc_slot *source = counterpart(step, slot);
    if (!source || !is_data(pins, slot) || !repeats_of(slot, source)) return NULL;
    const sc_entry *theirs = source->entries.items[0], *ours = slot->entries.items[0];
    bool repadded = theirs->tensor->dtype == ours->tensor->dtype && width_of(theirs) &&
                    total_rows(slot) == total_rows(source) && pads_by_batch(pins, slot);
    return (same_rows(source, slot) || repadded) && ours->classes >= theirs->classes ? source : NULL;
}

/* How many of a slot's tensors go into each backward. */
static int64_t per_backward(const sc_trace *trace, const sc_slot *slot) {
    const sc_entry *first = slot->entries.items[0];
    int64_t tensors = 0, losses = 0;
    SC_EACH (const sc_entry *const, entry, &slot->entries) tensors += (*entry)->rank == first->rank;
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, first->rank, first->step)->entries)
        losses += entry->moment == SC_AT_LOSS && sc_entry_counts(trace, entry, false);
    SC_EACH (const sc_entry *const, entry, &slot->entries)
        if (!sc_entry_rows(*entry)) return 1;
    return losses && tensors % losses == 0 ? tensors / losses : 1;
}

/* Labels for each row or each token of a pass, and no chunk of them. */
static bool label_a_whole_pass(const sc_batch *batch, const sc_slot *labels) {
    int64_t count = sc_entry_rows(labels->entries.items[0]);
    SC_EACH (const sc_slot, slot, batch) {
        const sc_entry *input = slot->entries.items[0];
        if (slot->moment != SC_AT_INPUT || slot->local) continue;
        return count == sc_entry_rows(input) ||
               (slot->integer && count >= sc_tensor_count(input->tensor) - sc_entry_rows(input));
    }
    return false;
}

/* A micro-batch may fill a slot several times, with two views or the labels of two losses. Each of these
 * lanes is dealt by itself. */
static int64_t lanes_of(const sc_batch_pins *pins, const step_batches *step, const sc_slot *slot) {
    const sc_slot *source = source_of(pins, step, slot);
    int64_t lanes = per_backward(pins->target, slot);
    if (!source || lanes == 1 || lanes != per_backward(pins->source, source)) return 1;
    if (slot->moment == SC_AT_LABEL) return label_a_whole_pass(&step->target, slot) ? lanes : 1;
    SC_EACH (const sc_slot, labels, &step->target)
        if (labels->moment == SC_AT_LABEL && source_of(pins, step, labels) &&
            lanes_of(pins, step, labels) == 1)
            return 1;
    return lanes;
}

static const deal *deals_of(sc_arena *arena, const sc_batch_pins *pins, const step_batches *step) {
    deal *deals = SC_NEW(arena, deal, step->target.count);
    SC_EACH (const sc_slot, slot, &step->target) {
        const sc_slot *source = source_of(pins, step, slot);
        if (source)
            deals[slot - step->target.items] = (deal){source, (size_t)lanes_of(pins, step, slot),
                                                      repeats_of(slot, source), pads_by_batch(pins, slot)};
    }
    return deals;
}

sc_batch_pins *sc_batch_pins_new(sc_arena *arena, const sc_trace *source, const sc_trace *target,
                                 bool even_if_equal) {
    sc_batch_pins *pins = SC_NEW(arena, sc_batch_pins, 1);
    /* With other weights the target found no blocks to bypass in its extra step. Once pinned, it will. */
    int reached = target->steps + (target->bypass_follows && !target->ended_before_bypass);
    *pins = (sc_batch_pins){source, target, SC_MAX(SC_MIN(sc_steps_taken(source), reached), 1),
                            .needed = even_if_equal};
    pins->by_step = SC_NEW(arena, step_batches, pins->steps);
    for (int step = 0; step < pins->steps; step++)
        pins->by_step[step] = (step_batches){sc_batch_of(arena, source, step + 1, false),
                                             sc_batch_of(arena, target, step + 1, false)};
    SC_EACH (const sc_slot, slot, &pins->by_step[0].target)
        pins->any_varies |= !slot->local && varies(pins, slot);
    for (step_batches *step = pins->by_step; step < pins->by_step + pins->steps; step++) {
        step->deals = deals_of(arena, pins, step);
        SC_EACH (const sc_slot, slot, &step->target) {
            const sc_slot *from = step->deals[slot - step->target.items].source;
            bool telling = !slot->local || (slot->integer && from && from->items.count == slot->items.count);
            pins->needed |= from && telling && sc_slot_overlap(from, slot) != SC_SAME_ITEMS;
        }
    }
    SC_EACH (const sc_slot, slot,
             &pins->by_step[0].target) { /* labels without their inputs would be another job */
        bool input = slot->moment == SC_AT_INPUT && !slot->local && is_data(pins, slot) &&
                     counterpart(&pins->by_step[0], slot);
        pins->needed &= !input || source_of(pins, &pins->by_step[0], slot);
    }
    return pins;
}

/* One lane's tensors in a slot: every `lanes`-th, from `first`. */
typedef struct {
    const sc_slot *slot;
    size_t first, lanes;
} lane;

/* The rows that come before a rank's tensor, the `turn`-th in its slot: those of the ranks with other data
 * that precede its first equal, and its own. */
static int64_t rows_before(lane own, int rank, size_t turn) {
    const sc_entries *entries = &own.slot->entries;
    int64_t rows = 0;
    for (size_t i = 0; i < entries->count; i++) {
        if (own.slot->rank_hashes[entries->items[i]->rank] == own.slot->rank_hashes[rank] && !turn--) break;
        if (i % own.lanes == own.first) rows += sc_entry_rows(entries->items[i]);
    }
    return rows;
}

static void put_rows(const sc_batch_pins *pins, lane source, int64_t first, int64_t count, sc_text *out) {
    const sc_entries *entries = &source.slot->entries;
    sc_json_open(out, "rows", '[');
    for (size_t i = source.first; count > 0; i = (i + source.lanes) % entries->count) {
        const sc_entry *entry = entries->items[i];
        int64_t taken = SC_MIN(sc_entry_rows(entry) - first, count);
        if (taken > 0) {
            sc_json_open(out, NULL, '[');
            sc_text_printf(out, "%d, %td, %lld, %lld]", entry->rank,
                           entry - sc_trace_step(pins->source, entry->rank, entry->step)->entries.items,
                           (long long)first, (long long)taken);
            count -= taken;
        }
        first = SC_MAX(first - sc_entry_rows(entry), 0);
    }
    sc_json_close(out, ']');
}

static bool is_batch(const sc_entry *entry) {
    return entry->moment == SC_AT_INPUT || entry->moment == SC_AT_LABEL;
}

typedef struct {
    lane source;
    int64_t first, count;
    bool any_width;
} pin;

static void put_pin(const sc_batch_pins *pins, int step, int number, const pin *rows, sc_text *out) {
    sc_json_open(out, NULL, '{');
    sc_json_put_integer(out, "step", step);
    sc_json_put_integer(out, "number", number);
    if (rows->any_width) sc_json_put_bool(out, "any_width", true);
    put_rows(pins, rows->source, rows->first, rows->count, out);
    sc_json_close(out, '}');
}

/* A pass without gradients may read the batch first, as for pseudo-labels or an old policy's scores. */
static const pin *pin_of_later_use(const sc_step *recorded, const pin *by_entry, size_t index) {
    const sc_entry *entries = recorded->entries.items;
    for (size_t later = index + 1; later < recorded->entries.count; later++)
        if (by_entry[later].count && entries[later].hash == entries[index].hash &&
            sc_shape_equal(&entries[later].tensor->shape, &entries[index].tensor->shape))
            return &by_entry[later];
    return &by_entry[index];
}

/* As where a rollout is scored whole, and then trained on in parts. */
static bool holds_a_pinned_row(const sc_step *recorded, const pin *by_entry, const sc_entry *preview) {
    size_t bytes = sc_tensor_bytes(preview->tensor) / (size_t)SC_MAX(sc_entry_rows(preview), 1);
    if (bytes < TELLING_ROW || sc_starts_with(preview->slot, "local:")) return false;
    SC_EACH (const sc_entry, entry, &recorded->entries) {
        int64_t rows = by_entry[entry - recorded->entries.items].count;
        if (!rows || sc_tensor_bytes(entry->tensor) != bytes * (size_t)rows ||
            !sc_equal(entry->slot, preview->slot))
            continue;
        for (size_t at = 0; at < sc_tensor_bytes(preview->tensor); at += bytes)
            if (!memcmp((const char *)preview->tensor->data + at, entry->tensor->data, bytes)) return true;
    }
    return false;
}

static void put_step(const sc_batch_pins *pins, int rank, int step, sc_text *out, sc_pinning *result) {
    SC_SCRATCH(scratch);
    const step_batches *batches = &pins->by_step[step - 1];
    const sc_step *recorded = sc_trace_step(pins->target, rank, step);
    size_t *turns = SC_NEW(scratch, size_t, batches->target.count);
    pin *by_entry = SC_NEW(scratch, pin, recorded->entries.count);
    int number = 0, slots = 0;
    bool labels = false, inputs = false;
    SC_EACH (const sc_entry, entry, &recorded->entries) {
        if (!is_batch(entry) || !sc_entry_counts(pins->target, entry, false)) continue;
        const sc_slot *slot =
            sc_batch_slot(&batches->target, &(sc_slot){.key = sc_slot_key(pins->target, entry, false)});
        const deal *dealt = slot ? &batches->deals[slot - batches->target.items] : NULL;
        if (!dealt || !dealt->source) continue;
        size_t turn = turns[slot - batches->target.items]++, lanes = dealt->lanes;
        if (!sc_entry_rows(entry)) continue;
        by_entry[entry - recorded->entries.items] =
            (pin){{dealt->source, turn % lanes, lanes},
                  rows_before((lane){slot, turn % lanes, lanes}, rank, turn),
                  sc_entry_rows(entry),
                  dealt->any_width};
        if (!slot->local) result->repeats = SC_MAX(result->repeats, dealt->repeats);
        slots += turn == 0;
        labels |= entry->moment == SC_AT_LABEL;
        inputs |= entry->moment == SC_AT_INPUT;
    }
    for (size_t i = 0; i < recorded->entries.count; i++) {
        const sc_entry *entry = &recorded->entries.items[i];
        if (!is_batch(entry)) continue;
        bool preview =
            entry->moment == SC_AT_INPUT && !entry->derived && !sc_entry_counts(pins->target, entry, false);
        const pin *rows =
            preview && !by_entry[i].count ? pin_of_later_use(recorded, by_entry, i) : &by_entry[i];
        if (rows->count) put_pin(pins, step, number, rows, out);
        result->read_early |= preview && !rows->count && holds_a_pinned_row(recorded, by_entry, entry);
        number++;
    }
    result->pinned |= slots ? SC_PIN_BATCHES : 0;
    result->labels_unseen |= inputs && !labels && slots < 2;
}

void sc_batch_pins_put(const sc_batch_pins *pins, int rank, sc_text *out, sc_pinning *result) {
    sc_json_open(out, "batches", '[');
    for (int step = 1; pins->needed && step <= pins->steps; step++) put_step(pins, rank, step, out, result);
    sc_json_close(out, ']');
}
