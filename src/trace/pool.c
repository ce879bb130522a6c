#include "trace/pool.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/hash.h"
#include "trace/sketches.h"

enum { WINDOW = 256 << 20, ALIGNMENT = 64, WAITING = 1 << 20 };

/* The file is written with pwrite(), which reports a full disk, and read through windows that are mapped
 * before it reaches them. */
struct sc_pool {
    sc_arena arena;
    pthread_mutex_t lock;
    int file;
    const char *path;
    sc_table by_hash;
    SC_VEC(sc_bytes) windows;
    uint64_t window_start, window_end, written;
    sc_text waiting; /* small tensors, to be written together */
};

static void close_pool(void *context) {
    sc_pool *pool = context;
    SC_EACH (const sc_bytes, window, &pool->windows) munmap((void *)window->data, window->size);
    close(pool->file);
    pthread_mutex_destroy(&pool->lock);
    sc_arena_free(&pool->arena);
}

sc_status sc_pool_open(sc_arena *arena, sc_pool **out, sc_error *err) {
    const char *folder = getenv("TMPDIR");
    char *path = sc_path_join(arena, folder && *folder ? folder : "/tmp", "shardcheck-XXXXXX");
    sc_pool *pool = *out = SC_NEW(arena, sc_pool, 1);
    *pool = (sc_pool){.file = mkstemp(path), .path = path, .waiting.arena = &pool->arena};
    if (pool->file < 0) return sc_fail_errno(err, "create the file", path);
    unlink(path);
    fcntl(pool->file, F_SETFD, FD_CLOEXEC);
    pthread_mutex_init(&pool->lock, NULL);
    sc_arena_defer(arena, close_pool, pool);
    return SC_OK;
}

static sc_status write_out(sc_pool *pool, const void *data, size_t size, sc_error *err) {
    pool->written += size;
    return sc_file_write_at(pool->file, pool->path, data, size, pool->written - size, err);
}

static sc_status drain(sc_pool *pool, sc_error *err) {
    size_t size = pool->waiting.size;
    pool->waiting.size = 0;
    return write_out(pool, pool->waiting.data, size, err);
}

static sc_status open_window(sc_pool *pool, size_t least, sc_error *err) {
    SC_TRY(drain(pool, err));
    size_t size = (least / WINDOW + 1) * WINDOW;
    pool->written = pool->window_start = pool->window_end;
    pool->window_end += size;
    void *window = mmap(NULL, size, PROT_READ, MAP_SHARED, pool->file, (off_t)pool->window_start);
    if (window == MAP_FAILED) return sc_fail_errno(err, "map the file", pool->path);
    SC_PUSH(&pool->arena, &pool->windows, (sc_bytes){window, size});
    return SC_OK;
}

static sc_status append(sc_pool *pool, const void *data, size_t size, const char **out, sc_error *err) {
    static const char padding[ALIGNMENT] = {0};
    if (pool->written + pool->waiting.size + size + ALIGNMENT > pool->window_end)
        SC_TRY(open_window(pool, size + ALIGNMENT, err));
    *out = pool->windows.items[pool->windows.count - 1].data +
           (pool->written + pool->waiting.size - pool->window_start);
    if (pool->waiting.size + size > WAITING) SC_TRY(drain(pool, err));
    if (size > WAITING)
        SC_TRY(write_out(pool, data, size, err));
    else
        sc_text_append(&pool->waiting, data, size);
    sc_text_append(&pool->waiting, padding, -size % ALIGNMENT);
    return SC_OK;
}

typedef struct {
    sc_pool *pool;
    sc_own_entries entries;
    bool verified; /* else only what the pool has already is taken */
} taking;

static sc_status take(void *context, sc_error *err) {
    const taking *t = context;
    SC_EACH (sc_entry *const, listed, &t->entries) {
        sc_entry *entry = *listed;
        if (!entry->file || (entry->absent && !entry->sketch)) continue;
        sc_tensor stored = sc_entry_stored(entry);
        uint64_t key = sc_hash_pair(entry->hash, sc_tensor_bytes(&stored));
        const char *kept = sc_table_get(&t->pool->by_hash, key);
        if (!kept && !t->verified) continue;
        if (!kept) {
            SC_TRY(append(t->pool, stored.data, sc_tensor_bytes(&stored), &kept, err));
            sc_table_put(&t->pool->arena, &t->pool->by_hash, key, (void *)kept);
        }
        sc_entry_store_at(entry, kept);
        entry->file = 0;
    }
    return drain(t->pool, err);
}

static sc_status take_in_turn(taking t, sc_error *err) {
    pthread_mutex_lock(&t.pool->lock);
    sc_status status = sc_guard(take, &t, err); /* running out of memory must not skip the unlock */
    pthread_mutex_unlock(&t.pool->lock);
    return status;
}

/* Neighbours are asked for together. */
static void fetch_the_rest(const sc_own_entries *entries) {
    sc_bytes run = {0};
    SC_EACH (sc_entry *const, entry, entries) {
        sc_tensor stored = sc_entry_stored(*entry);
        if (!(*entry)->file || !stored.data) continue;
        if (!run.data || stored.data != run.data + run.size) {
            sc_file_fetch(run.data, run.size);
            run = (sc_bytes){stored.data};
        }
        run.size += sc_tensor_bytes(&stored);
    }
    sc_file_fetch(run.data, run.size);
}

sc_status sc_pool_take(sc_pool *pool, const sc_trace *trace, sc_record *record, sc_error *err) {
    sc_own_entries entries = sc_record_entries(record->growing, record);
    SC_TRY(take_in_turn((taking){pool, entries, false}, err));
    fetch_the_rest(&entries);
    SC_TRY(sc_record_verify(trace, record, err));
    SC_TRY(take_in_turn((taking){pool, entries, true}, err));
    record->files = (sc_step_files){0};
    return SC_OK;
}
