#include "trace/keeper.h"

static const void *remember(sc_keeper *keeper, uint64_t key, void *copy) {
    sc_table_put(keeper->scratch, &keeper->known, key, copy);
    return copy;
}

const char *sc_keep_text(sc_keeper *keeper, const char *text) {
    if (!text) return NULL;
    uint64_t key = sc_hash_string(text);
    const char *known = sc_table_get(&keeper->known, key);
    return known ? known : remember(keeper, key, sc_strdup(keeper->arena, text));
}

static uint64_t hash_of(const sc_json *value) {
    uint64_t hash = sc_hash_pair(value->type, sc_json_true(value));
    if (value->key) hash = sc_hash_pair(hash, sc_hash_string(value->key));
    if (value->text) hash = sc_hash_pair(hash, sc_hash_string(value->text));
    SC_JSON_EACH (child, value) hash = sc_hash_pair(hash, hash_of(child));
    return hash;
}

static sc_json *copy_of(sc_keeper *keeper, const sc_json *value) {
    sc_json *copy = SC_NEW(keeper->arena, sc_json, 1), **link = &copy->first;
    *copy = (sc_json){value->type, value->count, value->number, sc_keep_text(keeper, value->text),
                      sc_keep_text(keeper, value->key)};
    SC_JSON_EACH (child, value) {
        *link = copy_of(keeper, child);
        link = &(*link)->next;
    }
    return copy;
}

const sc_json *sc_keep_json(sc_keeper *keeper, const sc_json *value) {
    if (!value) return NULL;
    uint64_t key = hash_of(value);
    const sc_json *known = sc_table_get(&keeper->known, key);
    return known ? known : remember(keeper, key, copy_of(keeper, value));
}

const sc_tensor *sc_keep_tensor(sc_keeper *keeper, const sc_tensor *tensor) {
    uint64_t key = sc_hash_pair(~(uint64_t)(uintptr_t)tensor->data, tensor->dtype);
    for (int axis = 0; axis < tensor->shape.axes; axis++)
        key = sc_hash_pair(key, (uint64_t)tensor->shape.size[axis]);
    const sc_tensor *known = sc_table_get(&keeper->known, key);
    return known ? known : remember(keeper, key, SC_COPY(keeper->arena, tensor, 1));
}
