#include "base/hash.h"

#include <string.h>

enum { LANES = 8, AHEAD = 2048 }; /* bytes: the processor's own prefetching stops at each page's end */

static inline void absorb(uint64_t lanes[LANES], const unsigned char *block) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < LANES; lane++) {
        uint64_t word = 0;
        memcpy(&word, block + sizeof word * lane, sizeof word);
        /* Each step is a bijection of the lane, so one changed word always changes it. */
        uint64_t product = (lanes[lane] ^ word) * 0x9e3779b97f4a7c15U;
        lanes[lane] = product ^ product >> 29;
    }
}

uint64_t sc_hash_bytes(const void *data, size_t size) {
    const unsigned char *bytes = data;
    uint64_t lanes[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    unsigned char tail[sizeof lanes] = {0};
    size_t at = 0;
    for (; at + sizeof lanes <= size; at += sizeof lanes) {
        if (at + AHEAD < size) __builtin_prefetch(bytes + at + AHEAD);
        absorb(lanes, bytes + at);
    }
    if (at < size) memcpy(tail, bytes + at, size - at);
    absorb(lanes, tail);
    uint64_t hash = size;
    for (size_t lane = 0; lane < LANES; lane++) hash = sc_mix(hash + lanes[lane]);
    return hash;
}

uint64_t sc_hash_string(const char *text) { return sc_hash_bytes(text, text ? strlen(text) : 0); }

struct sc_table_slot {
    uint64_t key;
    void *value;
};

static struct sc_table_slot *find_slot(const sc_table *table, uint64_t key) {
    size_t mask = table->capacity - 1, at = sc_mix(key) & mask;
    while (table->slots[at].value && table->slots[at].key != key) at = (at + 1) & mask;
    return &table->slots[at];
}

void *sc_table_get(const sc_table *table, uint64_t key) {
    return table->capacity ? find_slot(table, key)->value : NULL;
}

void sc_table_put(sc_arena *arena, sc_table *table, uint64_t key, void *value) {
    if (2 * table->count >= table->capacity) {
        sc_table grown = {.count = table->count, .capacity = SC_MAX(2 * table->capacity, 16)};
        grown.slots = SC_NEW(arena, struct sc_table_slot, grown.capacity);
        for (size_t i = 0; i < table->capacity; i++)
            if (table->slots[i].value) *find_slot(&grown, table->slots[i].key) = table->slots[i];
        *table = grown;
    }
    struct sc_table_slot *slot = find_slot(table, key);
    table->count += !slot->value;
    *slot = (struct sc_table_slot){key, value};
}

bool sc_table_add(sc_arena *arena, sc_table *table, uint64_t key) {
    size_t before = table->count;
    sc_table_put(arena, table, key, table);
    return table->count > before;
}

void *sc_table_item(sc_arena *arena, sc_table *table, uint64_t key, size_t size) {
    void *item = sc_table_get(table, key);
    if (item) return item;
    item = sc_alloc(arena, 1, size);
    sc_table_put(arena, table, key, item);
    return item;
}
