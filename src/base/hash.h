/* Hashes and a table keyed by them. Traces store these values, so they must never change. */
#ifndef SC_BASE_HASH_H
#define SC_BASE_HASH_H

#include "base/arena.h"

/* A bijection that spreads every bit. */
static inline uint64_t sc_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

static inline uint64_t sc_hash_pair(uint64_t a, uint64_t b) {
    return sc_mix(sc_mix(a + 0x9e3779b97f4a7c15U) + b);
}
uint64_t sc_hash_bytes(const void *data, size_t size);
uint64_t sc_hash_string(const char *text); /* NULL hashes as "" */

/* From a 64-bit hash to a pointer that is not NULL. `{0}` is an empty table. */
typedef struct {
    struct sc_table_slot *slots;
    size_t count, capacity;
} sc_table;

void *sc_table_get(const sc_table *table, uint64_t key);
void sc_table_put(sc_arena *arena, sc_table *table, uint64_t key, void *value);
/* For a table that is only a set: adds `key`, and says whether it was new. */
bool sc_table_add(sc_arena *arena, sc_table *table, uint64_t key);
/* The item under `key`, made as zeros if there is none. */
__attribute__((returns_nonnull)) void *sc_table_item(sc_arena *arena, sc_table *table, uint64_t key,
                                                     size_t size);
#define SC_TABLE_ITEM(arena, table, key, type) ((type *)sc_table_item(arena, table, key, sizeof(type)))

#endif
