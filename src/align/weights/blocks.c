#include "align/weights/blocks.h"

const sc_module *sc_enclosing_block(const sc_record *record, const sc_module *module) {
    while (!module->bypass.streams && module->parent >= 0) module = &record->modules.items[module->parent];
    return module->bypass.streams ? module : NULL;
}

const sc_module *sc_block_holding(const sc_piece *piece) {
    return piece->used && piece->module >= 0
               ? sc_enclosing_block(piece->record, &piece->record->modules.items[piece->module])
               : NULL;
}

static void add_rank(const sc_layout *layout, int rank, sc_in_block *blocks) {
    SC_SCRATCH(scratch);
    int *after_first =
        SC_NEW(scratch, int, layout->trace->ranks[rank].modules.count); /* 0 until one is seen */
    SC_EACH (sc_piece *const, piece, &layout->ranks[rank]) {
        const sc_module *block = sc_block_holding(*piece);
        SC_EACH (const sc_block, place, &(*piece)->map)
            if (block && (!after_first[block->id] || place->whole < after_first[block->id]))
                after_first[block->id] = place->whole + 1;
    }
    SC_EACH (sc_piece *const, piece, &layout->ranks[rank]) {
        const sc_module *block = sc_block_holding(*piece);
        for (size_t i = 0; block && i < (*piece)->map.count; i++) {
            sc_in_block *in = &blocks[(*piece)->map.items[i].whole];
            if (in->first < 0 || in->first >= after_first[block->id]) in->first = after_first[block->id] - 1;
            if (!in->bypass || in->bypass->source == SC_FIRST_STREAM) in->bypass = &block->bypass;
        }
    }
}

sc_in_block *sc_blocks_of(sc_arena *arena, const sc_layout *layout, int wholes) {
    sc_in_block *blocks = SC_NEW(arena, sc_in_block, wholes);
    for (int whole = 0; whole < wholes; whole++) blocks[whole].first = -1;
    for (int rank = 0; rank < layout->trace->world; rank++) add_rank(layout, rank, blocks);
    return blocks;
}
