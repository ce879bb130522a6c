/* What a bypassed block hands to its neighbours reaches no weight in that step, so its length is compared. */
#include "judge/blocks.h"
#include "judge/gather.h"

/* Ranks with one input and different results hold terms of a sum, whose squares say nothing of it. */
typedef struct {
    double square, gradient_square;
    sc_table by_input;
} sums;

static void add_module(sc_arena *arena, sums *all, const sc_hand_over_sums *own) {
    uint64_t input = 0;
    memcpy(&input, &own->input_sum, sizeof input);
    const sc_hand_over_sums *same_input = sc_table_get(&all->by_input, sc_mix(input));
    all->square += same_input && same_input->square != own->square ? NAN : own->square;
    all->gradient_square += own->gradient_square;
    sc_table_put(arena, &all->by_input, sc_mix(input), (void *)own);
}

/* By each block's first whole, over that of the gradient which the block got; NaN where it is not known. */
static double *lengths_of(const sc_facts *facts, const sc_layout *layout, bool backward) {
    sums *all = SC_NEW(facts->arena, sums, facts->wholes);
    for (int rank = 0; rank < layout->trace->world; rank++) {
        const sc_record *record = &layout->trace->ranks[rank];
        int *after_first = SC_NEW(facts->arena, int, record->modules.count); /* 0 unless it is a block */
        SC_EACH (sc_piece *const, piece, &layout->ranks[rank]) {
            const sc_module *block = sc_block_holding(*piece);
            SC_EACH (const sc_block, place, &(*piece)->map)
                if (block)
                    after_first[block->id] =
                        SC_MAX(after_first[block->id], facts->blocks.of[place->whole].first + 1);
        }
        SC_EACH (const sc_module, module, &record->modules) {
            const sc_hand_over_sums *own = &module->hands_over[backward];
            if (after_first[module->id] && own->square + own->gradient_square != 0)
                add_module(facts->arena, &all[after_first[module->id] - 1], own);
        }
    }
    double *lengths = SC_NEW(facts->arena, double, facts->wholes);
    for (int whole = 0; whole < facts->wholes; whole++)
        lengths[whole] = sqrt(all[whole].square / all[whole].gradient_square);
    return lengths;
}

/* Of the gradients in one block, or in all if `block` is -1. */
static double median_limit(const sc_facts *facts, int step, int block) {
    SC_VEC(double) limits = {0};
    for (int whole = 0; whole < facts->wholes; whole++) {
        const sc_gradient *g = &facts->at[step].gradients[whole];
        if (g->testable && (block < 0 || facts->blocks.of[whole].first == block))
            SC_PUSH(facts->arena, &limits, g->limit / g->size);
    }
    return sc_median(limits.items, limits.count);
}

static void compare_lengths(sc_facts *facts, int step, bool backward) {
    const double *ref = lengths_of(facts, &facts->reference->layout, backward),
                 *twin = lengths_of(facts, facts->at[step].twin, backward),
                 *test = lengths_of(facts, &facts->layout, backward);
    SC_VEC(double) moved = {0};
    for (int block = 0; block < facts->wholes; block++)
        if (isfinite(twin[block] / ref[block]))
            SC_PUSH(facts->arena, &moved, fabs(twin[block] / ref[block] - 1));
    double siblings = sc_median(moved.items, moved.count), typical = median_limit(facts, step, -1);
    for (int block = 0; block < facts->wholes && typical > 0; block++) {
        if (!isfinite(twin[block] / ref[block]) || isnan(test[block])) continue;
        double limit = sc_hand_over_limit(fmax(typical, median_limit(facts, step, block)),
                                          fabs(twin[block] / ref[block] - 1), siblings);
        SC_PUSH(facts->arena, &facts->blocks.hand_overs,
                (sc_hand_over){block, backward, test[block] / ref[block], sc_with_drift(facts, step, limit)});
    }
}

void sc_gather_hand_overs(sc_facts *facts, int step) {
    compare_lengths(facts, step, false);
    compare_lengths(facts, step, true);
}

const sc_hand_over *sc_wrong_hand_over(const sc_facts *facts, int block) {
    const sc_hand_over *worst = NULL;
    double most = 1;
    SC_EACH (const sc_hand_over, one, &facts->blocks.hand_overs) {
        double past = fabs(one->factor - 1) / one->limit;
        if (past <= most || (block >= 0 && one->block != block)) continue;
        most = past;
        worst = one;
    }
    return worst;
}
