#include "trace/trace.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/progress.h"
#include "base/threads.h"
#include "trace/sketches.h"

char *sc_trace_index_path(sc_arena *arena, const char *folder, int rank) {
    return sc_path_join(arena, folder, sc_format(arena, "rank%d.jsonl", rank));
}

char *sc_trace_step_path(sc_arena *arena, const char *folder, int rank, int step) {
    return sc_path_join(arena, folder, sc_format(arena, "rank%d.step%d.safetensors", rank, step));
}

enum { CHUNK = 4 << 20, CHUNKS_AT_ONCE = 64, HUGE_PAGE = 2 << 20 };

typedef struct {
    const char *data;
    bool mapped;
    char *copy;
    size_t size, count;
    uint64_t hashes[CHUNKS_AT_ONCE];
} chunks;

/* Copying is slower than hashing, since it meets fresh pages. So after the chunks, each page is a task. */
static void hash_or_copy(void *context, size_t first, size_t count) {
    chunks *all = context;
    for (size_t task = first; task < first + count; task++) {
        bool hashes = task < all->count;
        size_t at = hashes ? task * CHUNK : (task - all->count) * HUGE_PAGE,
               size = SC_MIN(all->size - at, hashes ? (size_t)CHUNK : HUGE_PAGE);
        if (hashes)
            all->hashes[task] = sc_hash_bytes(all->data + at, size);
        else
            memcpy(all->copy + at, all->data + at, size);
        if (all->mapped) sc_file_release(all->data + at, size);
    }
}

static uint64_t hash_of(const sc_tensor *tensor, bool mapped, void *copy) {
    uint64_t hash = sc_hash_string(sc_dtypes[tensor->dtype].name);
    chunks some = {tensor->data, mapped, copy};
    for (size_t left = sc_tensor_bytes(tensor); left; left -= some.size, some.data += some.size) {
        some.size = SC_MIN(left, (size_t)CHUNKS_AT_ONCE * CHUNK);
        some.count = (some.size + CHUNK - 1) / CHUNK;
        size_t tasks = some.count + (copy ? (some.size + HUGE_PAGE - 1) / HUGE_PAGE : 0);
        sc_parallel_parts(tasks, some.size > HUGE_PAGE ? 1 : tasks, hash_or_copy, &some);
        for (size_t i = 0; i < some.count; i++) hash = sc_hash_pair(hash, some.hashes[i]);
        if (copy) some.copy += some.size;
    }
    return hash;
}

uint64_t sc_trace_hash(const sc_tensor *tensor, bool mapped) { return hash_of(tensor, mapped, NULL); }

uint64_t sc_trace_hash_and_copy(const sc_tensor *tensor, void *copy) { return hash_of(tensor, false, copy); }

bool sc_trace_rank_closed(const char *folder, int rank) {
    static _Thread_local char tail[128 << 10]; /* holds the closing line of the longest trace */
    snprintf(tail, sizeof tail, "%s/rank%d.jsonl", folder, rank);
    int file = open(tail, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    off_t end = lseek(file, 0, SEEK_END);
    ssize_t size = pread(file, tail, sizeof tail - 1, SC_MAX(end - (off_t)sizeof tail + 1, 0));
    close(file);
    if (size <= 0 || tail[size - 1] != '\n') return false;
    tail[size - 1] = 0;
    const char *last = strrchr(tail, '\n');
    return last && sc_starts_with(last + 1, "{\"event\": \"close\"");
}

bool sc_trace_reached(sc_arena *arena, const char *folder, const char *event) {
    const char *line = sc_format(arena, "{\"event\": \"%s\"", event);
    sc_bytes index;
    return sc_file_map(arena, sc_trace_index_path(arena, folder, 0), &index, NULL) == SC_OK &&
           memmem(index.data, index.size, line, strlen(line));
}

const sc_step *sc_trace_step(const sc_trace *trace, int rank, int step) {
    const sc_record *record = &trace->ranks[rank];
    return step >= 1 && (size_t)step <= record->steps.count ? &record->steps.items[step - 1] : NULL;
}

bool sc_entry_counts(const sc_trace *trace, const sc_entry *entry, bool even_if_dropped) {
    const sc_record *record = &trace->ranks[entry->rank];
    if (trace->steps == 0) return true;
    if (entry->moment == SC_AT_LOSS || entry->pass < 0) {
        const sc_step *step = &record->steps.items[entry->step - 1];
        return even_if_dropped || entry >= step->entries.items + step->first_kept;
    }
    const sc_pass *pass = &record->passes.items[entry->pass];
    if (entry->derived && entry->pass && pass[-1].training && !pass[-1].rehearsal) return false;
    return pass->training && (even_if_dropped || !(pass->rehearsal || pass->cleared));
}

sc_arithmetic sc_trace_arithmetic(const sc_trace *trace) {
    sc_arithmetic coarsest = {SC_F64};
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_pass, pass, &trace->ranks[rank].passes)
            if (pass->training || trace->steps == 0)
                coarsest = sc_arithmetic_join(coarsest, pass->arithmetic);
    return coarsest;
}

sc_dtype sc_trace_compute(const sc_trace *trace) { return sc_trace_arithmetic(trace).type; }

sc_own_entries sc_record_entries(sc_arena *arena, const sc_record *record) {
    sc_own_entries all = {0};
    SC_EACH (sc_parameter, parameter, &record->parameters) {
        SC_PUSH(arena, &all, &parameter->start);
        if (parameter->outline) SC_PUSH(arena, &all, parameter->outline);
    }
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (sc_entry, entry, &step->entries) SC_PUSH(arena, &all, entry);
    return all;
}

enum { WORTH_RELEASING = 64 << 10 }; /* bytes; the pages of smaller tensors go with their rank's */

typedef struct {
    const sc_trace *trace;
    sc_arena arena;
    sc_table seen;
    sc_entries entries;
} verification;

static void queue_entry(verification *v, const sc_entry *entry) {
    sc_tensor stored = sc_entry_stored(entry);
    uint64_t key = sc_hash_pair(sc_hash_pair((uintptr_t)stored.data, sc_tensor_bytes(&stored)), entry->hash);
    if (sc_table_add(&v->arena, &v->seen, key)) SC_PUSH(&v->arena, &v->entries, entry);
}

static sc_status verify_entry(void *context, size_t index, sc_error *err) {
    const verification *v = context;
    const sc_entry *entry = v->entries.items[index];
    sc_tensor stored = sc_entry_stored(entry);
    if (v->trace->world == 1) sc_progress("verifying tensors", index, v->entries.count);
    if (sc_trace_hash(&stored, sc_tensor_bytes(&stored) >= WORTH_RELEASING) == entry->hash) return SC_OK;
    SC_SCRATCH(scratch);
    const char *path = sc_trace_step_path(scratch, v->trace->folder, entry->rank, (int)entry->file);
    return sc_fail_at(err, SC_ERR_FORMAT, path, SC_TRACE_DAMAGED,
                      "the tensor at data offset %lld is corrupt: its bytes do not match their hash",
                      (long long)entry->offset);
}

sc_status sc_record_verify(const sc_trace *trace, const sc_record *record, sc_error *err) {
    if (!record->files.count) return SC_OK; /* it was verified on its way into a pool */
    verification v = {.trace = trace};
    sc_own_entries all = sc_record_entries(&v.arena, record);
    SC_EACH (sc_entry *const, entry, &all)
        if ((*entry)->file && (!(*entry)->absent || (*entry)->sketch)) queue_entry(&v, *entry);
    sc_status status = sc_parallel_for(v.entries.count, 0, verify_entry, &v, err);
    sc_arena_free(&v.arena);
    return status;
}

static sc_status verify_rank(void *context, size_t rank, sc_error *err) {
    const sc_trace *trace = context;
    sc_progress("verifying ranks", rank, (size_t)trace->world);
    sc_status status = sc_record_verify(trace, &trace->ranks[rank], err);
    sc_record_release(&trace->ranks[rank]);
    return status;
}

sc_status sc_trace_verify(const sc_trace *trace, sc_error *err) {
    if (trace->seam.next) SC_TRY(sc_trace_verify(trace->seam.next, err));
    /* The cores share out the ranks if there are plenty, and else each rank's tensors. */
    if (trace->world >= 4 * sc_core_count())
        return sc_parallel_for((size_t)trace->world, 0, verify_rank, (void *)trace, err);
    for (int rank = 0; rank < trace->world; rank++) SC_TRY(verify_rank((void *)trace, (size_t)rank, err));
    return SC_OK;
}

void sc_record_release(const sc_record *record) {
    SC_EACH (const sc_bytes, file, &record->files) sc_file_release(file->data, file->size);
}
