#include "base/arena.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 << 10, WIDE_ALIGNMENT = 64 };
enum { FIRST_BLOCK_BYTES = 4 << 10 }; /* most scratch arenas need no more, and every block is zeroed */
enum { LARGE_ITEM = 64 };             /* bytes: most lists of these, such as a piece's blocks, hold one */

struct sc_arena_block {
    struct sc_arena_block *previous;
};

struct sc_arena_cleanup {
    struct sc_arena_cleanup *previous;
    void (*run)(void *);
    void *context;
};

static _Thread_local jmp_buf *innermost_guard;

_Noreturn static void out_of_memory(void) { longjmp(*innermost_guard, 1); }

sc_status sc_guard(sc_status (*work)(void *context, sc_error *err), void *context, sc_error *err) {
    jmp_buf here;
    jmp_buf *volatile outer = innermost_guard;
    if (setjmp(here)) {
        innermost_guard = outer;
        return sc_fail_with(err, SC_ERR_MEMORY, "use a smaller model or batch, or more memory",
                            "out of memory");
    }
    innermost_guard = &here;
    sc_status status = work(context, err);
    innermost_guard = outer;
    return status;
}

static char *align_up(char *address, size_t alignment) {
    return address + (-(uintptr_t)address & (alignment - 1));
}

static char *new_block(sc_arena *arena, size_t bytes) {
    struct sc_arena_block *block = calloc(1, sizeof *block + WIDE_ALIGNMENT + bytes);
    if (!block) out_of_memory();
    block->previous = arena->blocks;
    arena->blocks = block;
    return align_up((char *)(block + 1), WIDE_ALIGNMENT);
}

void *sc_alloc(sc_arena *arena, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4) out_of_memory();
    if (bytes > BLOCK_BYTES / 4) return new_block(arena, bytes);
    size_t alignment = bytes >= 256 ? WIDE_ALIGNMENT : 16;
    if (!arena->next || bytes + alignment > (size_t)(arena->end - arena->next)) {
        size_t block = arena->next || bytes > FIRST_BLOCK_BYTES ? BLOCK_BYTES : FIRST_BLOCK_BYTES;
        arena->next = new_block(arena, block);
        arena->end = arena->next + block;
    }
    char *memory = align_up(arena->next, alignment);
    arena->next = memory + bytes;
    return memory;
}

void sc_arena_defer(sc_arena *arena, void (*cleanup)(void *), void *context) {
    struct sc_arena_cleanup *entry = SC_NEW(arena, struct sc_arena_cleanup, 1);
    *entry = (struct sc_arena_cleanup){arena->cleanups, cleanup, context};
    arena->cleanups = entry;
}

void sc_arena_free(sc_arena *arena) {
    for (struct sc_arena_cleanup *entry = arena->cleanups; entry; entry = entry->previous)
        entry->run(entry->context);
    struct sc_arena_block *block = arena->blocks;
    *arena = (sc_arena){0}; /* first: the arena may live in one of its own blocks */
    while (block) {
        struct sc_arena_block *previous = block->previous;
        free(block);
        block = previous;
    }
}

void *sc_copy(sc_arena *arena, const void *items, size_t count, size_t size) {
    return count ? memcpy(sc_alloc(arena, count, size), items, count * size) : NULL;
}

char *sc_strndup(sc_arena *arena, const char *text, size_t size) {
    char *copy = sc_alloc(arena, size + 1, 1);
    if (size) memcpy(copy, text, size);
    return copy;
}

char *sc_strdup(sc_arena *arena, const char *text) {
    return text ? sc_strndup(arena, text, strlen(text)) : NULL;
}

char *sc_vformat(sc_arena *arena, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    char brief[128];
    int length = vsnprintf(brief, sizeof brief, format, again);
    va_end(again);
    if ((size_t)length < sizeof brief) return sc_strndup(arena, brief, (size_t)length);
    size_t size = (size_t)SC_MAX(length, 0) + 1;
    char *text = sc_alloc(arena, size, 1);
    vsnprintf(text, size, format, arguments);
    return text;
}

char *sc_format(sc_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = sc_vformat(arena, format, arguments);
    va_end(arguments);
    return text;
}

void *sc_vec_room(sc_arena *arena, void *items, size_t count, size_t *capacity, size_t size) {
    if (items && count < *capacity) return items;
    *capacity = count ? 2 * count : size >= LARGE_ITEM ? 1 : 4;
    void *grown = sc_alloc(arena, *capacity, size);
    if (items) memcpy(grown, items, count * size);
    return grown;
}
