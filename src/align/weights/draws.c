#include "align/weights/draws.h"

/* What the reference drew at one site for one sample, or for one batch as a whole. */
typedef struct {
    SC_VEC(const char *) values;
    size_t wanted, taken;
} choices;

/* A site's draws that have no row for each sample. */
typedef struct {
    choices *first;
    int64_t count, samples;
} whole_draws;

struct sc_draws {
    sc_table by_sample, by_site;
};

static bool by_rows(const sc_draw *draw) { return draw->samples->shape.axes == 1; }
static int64_t rows_of(const sc_draw *draw) { return by_rows(draw) ? sc_tensor_count(draw->samples) : 1; }

static size_t row_bytes(const sc_draw *draw) {
    return sc_tensor_bytes(draw->values) / (size_t)SC_MAX(rows_of(draw), 1);
}

static char *row_of(const sc_draw *draw, int64_t row) {
    return (char *)draw->values->data + (size_t)row * row_bytes(draw);
}

static uint64_t form_of(const sc_draw *draw) {
    const sc_shape *shape = &draw->values->shape;
    uint64_t form =
        sc_hash_pair(sc_hash_string(draw->site), 2 * (uint64_t)draw->values->dtype + by_rows(draw));
    for (int axis = by_rows(draw); axis < shape->axes; axis++)
        form = sc_hash_pair(form, (uint64_t)shape->size[axis]);
    return form;
}

static uint64_t key_of(const sc_draw *draw, int64_t row) {
    size_t bytes = sc_tensor_bytes(draw->samples) / (size_t)rows_of(draw);
    return sc_hash_pair(form_of(draw),
                        sc_hash_bytes((const char *)draw->samples->data + (size_t)row * bytes, bytes));
}

/* The recorder writes a draw's samples, then its values. */
static bool draw_at(const sc_step *step, size_t index, sc_draw *out) {
    const sc_entry *samples = &step->entries.items[index], *values = samples + 1;
    if (index + 1 >= step->entries.count || samples->moment != SC_AT_DRAW || samples->output ||
        values->moment != SC_AT_DRAW || !values->output || !samples->tensor->data || !values->tensor->data)
        return false;
    *out = (sc_draw){values->slot, samples->tensor, values->tensor};
    return true;
}

typedef struct {
    sc_draw draw;
    const sc_entry *entry;
} recorded;
typedef SC_VEC(recorded) draw_list;

static draw_list list_draws(sc_arena *arena, const sc_trace *trace, int step_number) {
    draw_list list = {0};
    for (int rank = 0; rank < trace->world; rank++) {
        const sc_step *step = sc_trace_step(trace, rank, step_number);
        sc_draw draw;
        for (size_t i = 0; step && i < step->entries.count; i++)
            if (draw_at(step, i, &draw)) SC_PUSH(arena, &list, (recorded){draw, &step->entries.items[i]});
    }
    return list;
}

sc_draws *sc_draws_of(sc_arena *arena, const sc_trace *reference, int step) {
    sc_draws *draws = SC_NEW(arena, sc_draws, 1);
    draw_list list = list_draws(arena, reference, step);
    SC_EACH (const recorded, one, &list)
        for (int64_t row = 0; row < rows_of(&one->draw); row++) {
            choices *found = SC_TABLE_ITEM(arena, &draws->by_sample, key_of(&one->draw, row), choices);
            SC_PUSH(arena, &found->values, row_of(&one->draw, row));
            if (by_rows(&one->draw)) continue;
            whole_draws *site = SC_TABLE_ITEM(arena, &draws->by_site, form_of(&one->draw), whole_draws);
            *site = (whole_draws){found, site->count + 1, sc_tensor_count(one->draw.samples)};
        }
    return draws;
}

/* A draw that keeps its shape in a batch of another size, as for dropping a layer, serves all samples. */
static choices *choices_for(const sc_draws *draws, const sc_draw *draw, int64_t row) {
    choices *found = sc_table_get(&draws->by_sample, key_of(draw, row));
    const whole_draws *site = found ? NULL : sc_table_get(&draws->by_site, form_of(draw));
    return site && site->count == 1 && site->samples != sc_tensor_count(draw->samples) ? site->first : found;
}

bool sc_draws_replay(sc_draws *draws, const sc_draw *draw, int64_t data_rank) {
    bool changed = false;
    for (int64_t row = 0; row < rows_of(draw); row++) {
        choices *found = choices_for(draws, draw, row);
        if (found && !found->taken) found->wanted++;
    }
    for (int64_t row = 0; row < rows_of(draw); row++) {
        choices *found = choices_for(draws, draw, row);
        if (!found) continue;
        size_t turn = (size_t)data_rank * found->wanted + found->taken++;
        const char *values = found->values.items[turn % found->values.count];
        changed |= memcmp(row_of(draw, row), values, row_bytes(draw)) != 0;
        memcpy(row_of(draw, row), values, row_bytes(draw));
    }
    return changed;
}

static bool in_training(const sc_trace *trace, const recorded *one) {
    return one->entry->pass >= 0 && sc_entry_counts(trace, one->entry, false);
}

static uint64_t row_identity(const sc_draws *draws, const sc_draw *draw, int64_t row) {
    return sc_hash_pair((uintptr_t)choices_for(draws, draw, row),
                        sc_hash_bytes(row_of(draw, row), row_bytes(draw)));
}

/* Two sets are equal if the second has no stranger, and as many members. */
typedef struct {
    sc_table of[2];
    bool stranger;
} set_pair;

static void add_member(sc_arena *arena, set_pair *sets, bool of_test, uint64_t member) {
    sc_table_add(arena, &sets->of[of_test], member);
    sets->stranger |= !sc_table_get(&sets->of[0], member);
}

static bool are_equal(const set_pair *sets) {
    return !sets->stranger && sets->of[0].count == sets->of[1].count;
}

static void compare_step(const sc_trace *const runs[2], int step, sc_draws_match *match) {
    SC_SCRATCH(scratch);
    const sc_draws *draws = sc_draws_of(scratch, runs[0], step);
    set_pair rows = {0}, forms = {0};
    sc_table sampled = {0}, began = {0};
    for (int run = 0; run < 2; run++) {
        draw_list list = list_draws(scratch, runs[run], step);
        SC_EACH (const recorded, one, &list) {
            bool trains = in_training(runs[run], one),
                 first =
                     run && !trains && sc_table_add(scratch, &began, sc_mix((uint64_t)one->entry->rank + 1));
            if (trains) add_member(scratch, &forms, run, form_of(&one->draw));
            for (int64_t row = 0; row < rows_of(&one->draw); row++) {
                uint64_t identity = row_identity(draws, &one->draw, row);
                if (trains)
                    add_member(scratch, &rows, run, identity);
                else if (!run)
                    sc_table_add(scratch, &sampled, identity);
                else if (!choices_for(draws, &one->draw, row))
                    match->same_prompts &= !first;
                else if (!match->other_sample && !sc_table_get(&sampled, identity))
                    match->other_sample = one->entry;
            }
        }
    }
    match->same &= are_equal(&rows);
    match->replayable &= are_equal(&forms);
    match->same_prompts &= began.count > 0;
}

sc_draws_match sc_compare_draws(const sc_trace *ref, const sc_trace *test, int steps) {
    bool seen = steps > 0 && !ref->unseen_draws && !test->unseen_draws;
    sc_draws_match match = {seen, seen, NULL, steps > 0};
    for (int step = 1; step <= steps; step++) compare_step((const sc_trace *[]){ref, test}, step, &match);
    return match;
}
