/* One line of an index, as the readers of its events see it. */
#ifndef SC_TRACE_INDEX_LINE_H
#define SC_TRACE_INDEX_LINE_H

#include "trace/index.h"

typedef struct {
    sc_arena *arena;
    sc_keeper *keeper;
    sc_trace *trace;
    sc_record *record;
    const sc_json *line; /* which lasts only for this line */
    sc_step *step;
    int step_number;
    bool skipped; /* the line is from before the steps that are read */
} reader;

static inline const sc_json *field(const reader *r, const char *key) {
    const sc_json *value = sc_json_get(r->line, key);
    return value && value->type != SC_JSON_NULL ? value : NULL;
}

static inline const sc_json *kept(const reader *r, const char *key) {
    return sc_keep_json(r->keeper, field(r, key));
}

static inline const char *text(const reader *r, const char *key) {
    return sc_keep_text(r->keeper, sc_json_string(field(r, key), ""));
}

static inline bool flag(const reader *r, const char *key) { return sc_json_true(field(r, key)); }

/* An id below `count`; -1 if there is none. */
static inline int id_below(const sc_json *value, size_t count) {
    int64_t id = sc_json_integer(value, -1);
    return id >= 0 && (uint64_t)id < count ? (int)id : -1;
}

static inline sc_arena *growing(const reader *r) {
    return r->record->growing ? r->record->growing : r->arena;
}

/* The events of index_tensors.c. Each returns what is wrong with the line, or NULL. */
const char *sc_on_tensor(const reader *r);
const char *sc_on_parameter(const reader *r);
const char *sc_on_start(const reader *r);
const char *sc_on_placed(const reader *r);

#endif
