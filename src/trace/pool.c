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
    sc_record *record;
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

static sc_status take(sc_pool *pool, sc_entry *entry, sc_error *err) {
    if (entry->absent && !entry->sketch) return SC_OK;
    sc_tensor stored = sc_entry_stored(entry);
    uint64_t key = sc_hash_pair(entry->hash, sc_tensor_bytes(&stored));
    const char *kept = sc_table_get(&pool->by_hash, key);
    if (!kept) {
        SC_TRY(append(pool, stored.data, sc_tensor_bytes(&stored), &kept, err));
        sc_table_put(&pool->arena, &pool->by_hash, key, (void *)kept);
    }
    if (entry->absent)
        entry->sketch = kept;
    else
        entry->tensor.data = (void *)kept;
    return SC_OK;
}

static sc_status take_all(void *context, sc_error *err) {
    sc_pool *pool = context;
    SC_EACH (sc_parameter, parameter, &pool->record->parameters) {
        SC_TRY(take(pool, &parameter->start, err));
        if (parameter->outline) SC_TRY(take(pool, parameter->outline, err));
    }
    SC_EACH (sc_step, step, &pool->record->steps)
        SC_EACH (sc_entry, entry, &step->entries) SC_TRY(take(pool, entry, err));
    pool->record->files = (sc_step_files){0};
    return drain(pool, err);
}

sc_status sc_pool_take(sc_pool *pool, sc_record *record, sc_error *err) {
    pthread_mutex_lock(&pool->lock);
    pool->record = record;
    sc_status status = sc_guard(take_all, pool, err); /* running out of memory must not skip the unlock */
    pthread_mutex_unlock(&pool->lock);
    return status;
}
