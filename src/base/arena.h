/* Memory that is freed all at once. An arena belongs to one thread at a time; `{0}` is an empty one.
 *
 * sc_alloc() never returns NULL: out of memory unwinds to the innermost sc_guard() of this thread. Every
 * public call and every thread runs under one, so the owner of an arena frees it outside the guard. */
#ifndef SC_BASE_ARENA_H
#define SC_BASE_ARENA_H

#include <stdarg.h>

#include "base/error.h"

typedef struct {
    struct sc_arena_block *blocks;
    struct sc_arena_cleanup *cleanups;
    char *next, *end;
} sc_arena;

/* Zeroed. Aligned to 16 bytes, and to 64 from 256 bytes up. */
__attribute__((returns_nonnull)) void *sc_alloc(sc_arena *arena, size_t count, size_t size);
#define SC_NEW(arena, type, count) ((type *)sc_alloc(arena, (size_t)(count), sizeof(type)))
/* Calls `cleanup` when the arena is freed, latest first. */
void sc_arena_defer(sc_arena *arena, void (*cleanup)(void *), void *context);
void sc_arena_free(sc_arena *arena);
/* Declares `sc_arena *name`, which is freed when its block is left. */
#define SC_SCRATCH(name)                                                                                     \
    sc_arena name##_arena __attribute__((cleanup(sc_arena_free))) = {0}, *const name = &name##_arena

/* Runs `work`, and turns running out of memory into SC_ERR_MEMORY. */
sc_status sc_guard(sc_status (*work)(void *context, sc_error *err), void *context, sc_error *err);

/* A copy of `count` items; NULL for none. */
void *sc_copy(sc_arena *arena, const void *items, size_t count, size_t size);
#define SC_COPY(arena, items, count) sc_copy(arena, items, count, sizeof *(items))
char *sc_strndup(sc_arena *arena, const char *text, size_t size);
char *sc_strdup(sc_arena *arena, const char *text); /* NULL stays NULL */
SC_PRINTF(2, 3) char *sc_format(sc_arena *arena, const char *format, ...);
SC_PRINTF(2, 0) char *sc_vformat(sc_arena *arena, const char *format, va_list arguments);

/* A growing array: typedef SC_VEC(int) ints; SC_PUSH(arena, &v, 3); SC_EACH(int, x, &v) use(*x);
 * Growth moves the items, so keep no pointer to one across a push. */
#define SC_VEC(type)                                                                                         \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }
#define SC_PUSH(arena, vec, ...)                                                                             \
    do {                                                                                                     \
        (vec)->items =                                                                                       \
            sc_vec_room(arena, (vec)->items, (vec)->count, &(vec)->capacity, sizeof *(vec)->items);          \
        (vec)->items[(vec)->count] = (__VA_ARGS__);                                                          \
        (vec)->count++;                                                                                      \
    } while (0)
#define SC_EACH(type, item, vec)                                                                             \
    for (type *item = (vec)->items; item && item < (vec)->items + (vec)->count; item++)
__attribute__((returns_nonnull)) void *sc_vec_room(sc_arena *arena, void *items, size_t count,
                                                   size_t *capacity, size_t size);

#endif
