/* Opens a trace, and refuses one that is not whole. */
#include <limits.h>

#include "base/hash.h"
#include "base/progress.h"
#include "base/threads.h"
#include "trace/frozen.h"
#include "trace/index.h"
#include "trace/pool.h"
#include "trace/sketches.h"

typedef struct {
    sc_arena *arena;
    sc_keeper *keeper;
    sc_arena rank_scratch, line_scratch;
    sc_trace *trace;
    sc_record *record;
    sc_pool *pool; /* or NULL */
    sc_bytes *zeros;
    long line;
    uint64_t hash;
    bool closed;
} opener;

static sc_status damaged(const opener *o, const char *problem, sc_error *err) {
    return sc_fail(err, SC_ERR_FORMAT,
                   (&(sc_diag){.file = o->record->index_path, .line = o->line, .hint = SC_TRACE_DAMAGED}),
                   "%s", problem);
}

static sc_status read_opening(opener *o, const sc_json *line, sc_error *err) {
    sc_trace *trace = o->trace;
    const char *path = o->record->index_path, *run = sc_json_string(sc_json_get(line, "run"), "");
    int64_t format = sc_json_integer(sc_json_get(line, "format"), 0),
            world = sc_json_integer(sc_json_get(line, "world"), 0);
    if (format > SC_TRACE_FORMAT)
        return sc_fail(
            err, SC_ERR_FORMAT,
            (&(sc_diag){.file = path,
                        .line = 1,
                        .hint = "upgrade shardcheck, or record the run again with this version"}),
            "this trace is from a newer version: its format is %lld, and this shardcheck reads up to %d",
            (long long)format, SC_TRACE_FORMAT);
    if (format < 1 || world < 1 || world > SC_MAX_RANKS)
        return damaged(o, "the first line does not open a record of 1 to 65,536 ranks", err);
    if (sc_json_integer(sc_json_get(line, "rank"), -1) != o->record->rank)
        return damaged(o, "this is another rank's record", err);
    if (trace->run && (!sc_equal(run, trace->run) || world != trace->world))
        return sc_fail(
            err, SC_ERR_FORMAT,
            (&(sc_diag){.file = path,
                        .line = 1,
                        .hint = "record into an empty folder, and merge only the folders of one launch"}),
            "rank %d is from another run than rank 0", o->record->rank);
    if (trace->run) return SC_OK;
    trace->run = sc_strdup(o->arena, run);
    trace->world = (int)world;
    trace->format = (int)format;
    trace->steer = sc_json_true(sc_json_get(line, "steer"));
    trace->stir = sc_json_true(sc_json_get(line, "stir"));
    trace->pinned = sc_json_true(sc_json_get(line, "pinned"));
    trace->norms_frozen = sc_json_true(sc_json_get(line, "norms_frozen"));
    trace->host_seeded = sc_json_true(sc_json_get(line, "host_seeded"));
    trace->dropout_off = sc_json_true(sc_json_get(line, "dropout_off"));
    trace->in_fp32 = sc_json_true(sc_json_get(line, "in_fp32"));
    trace->of_test = sc_json_true(sc_json_get(line, "of_test"));
    trace->seam.after = (int)SC_MIN(sc_json_integer(sc_json_get(line, "resumed_after"), 0), SC_MAX_STEPS);
    trace->map = sc_strdup(o->arena, sc_json_string(sc_json_get(line, "map"), NULL));
    trace->twin = sc_json_integer(sc_json_get(line, "twin"), 0);
    return SC_OK;
}

static sc_status map_step_file(opener *o, const sc_json *promise, sc_error *err) {
    const char *path = sc_trace_step_path(&o->rank_scratch, o->trace->folder, o->record->rank,
                                          (int)o->record->files.count + 1);
    const sc_diag place = {.file = path, .hint = SC_TRACE_DAMAGED};
    if (!sc_path_exists(path))
        return sc_fail(err, SC_ERR_FORMAT, &place, "this file of the trace is missing");
    sc_bytes file;
    SC_TRY(sc_file_map(o->pool ? &o->rank_scratch : o->arena, path, &file, err));
    uint64_t header = 0;
    int64_t promised = sc_json_integer(sc_json_get(promise, "bytes"), -1);
    if ((int64_t)file.size != promised || file.size < sizeof header)
        return sc_fail(err, SC_ERR_FORMAT, &place,
                       "the file is cut or changed: it has %zu bytes, and the index says %lld", file.size,
                       (long long)promised);
    if (o->pool) sc_file_read_sparsely(file.data, file.size);
    memcpy(&header, file.data, sizeof header);
    sc_file_fetch(file.data, SC_MIN(header, file.size));
    if (header > file.size - sizeof header ||
        sc_hash_bytes(file.data + sizeof header, header) != sc_index_hash(sc_json_get(promise, "header")))
        return sc_fail(err, SC_ERR_FORMAT, &place, "the file's header is corrupt");
    if (!o->pool) sc_file_release(file.data, file.size);
    SC_PUSH(o->arena, &o->record->files,
            (sc_bytes){file.data + sizeof header + header, file.size - sizeof header - header});
    o->trace->bytes += file.size;
    return SC_OK;
}

static void drop_unknown_ids(sc_ids *ids, size_t known) {
    size_t kept = 0;
    SC_EACH (int, id, ids)
        if ((size_t)*id < known) ids->items[kept++] = *id;
    ids->count = kept;
}

static void keep_record(sc_keeper *keeper, sc_record *record) {
    sc_arena *arena = keeper->arena;
    sc_own_entries entries = sc_record_entries(record->growing, record);
    SC_EACH (sc_entry *const, entry, &entries) (*entry)->tensor = sc_keep_tensor(keeper, (*entry)->tensor);
    record->parameters.items = SC_COPY(arena, record->parameters.items, record->parameters.count);
    record->parameters.capacity = record->parameters.count;
    record->modules.items = SC_COPY(arena, record->modules.items, record->modules.count);
    record->modules.capacity = record->modules.count;
    SC_EACH (sc_step, step, &record->steps) {
        step->entries.items = SC_COPY(arena, step->entries.items, step->entries.count);
        step->entries.capacity = step->entries.count;
    }
}

static sc_status read_closing(opener *o, const sc_json *line, sc_error *err) {
    sc_record *record = o->record;
    if (sc_index_hash(sc_json_get(line, "hash")) != o->hash)
        return damaged(o, "the index is corrupt: its lines do not match their hash", err);
    int64_t steps = sc_json_integer(sc_json_get(line, "steps"), -1) - o->trace->seam.skipped;
    if (steps + 1 != (int64_t)record->steps.count ||
        !sc_equal(sc_json_string(sc_json_get(line, "run"), NULL), o->trace->run) ||
        sc_json_integer(sc_json_get(line, "world"), 0) != o->trace->world)
        return damaged(o, "the closing mark does not fit the record", err);
    SC_JSON_EACH (promise, sc_json_get(line, "files")) SC_TRY(map_step_file(o, promise, err));
    bool inside = true;
    sc_own_entries entries = sc_record_entries(&o->rank_scratch, record);
    SC_EACH (sc_entry *const, entry, &entries) inside &= sc_index_resolve(*entry, &record->files);
    SC_EACH (sc_parameter, parameter, &record->parameters) o->trace->outlined |= parameter->outline != NULL;
    SC_EACH (sc_module, module, &record->modules)
        drop_unknown_ids(&module->parameters, record->parameters.count);
    SC_EACH (sc_step, step, &record->steps)
        SC_EACH (sc_optimizer_group, group, &step->groups)
            drop_unknown_ids(&group->parameters, record->parameters.count);
    o->trace->steps = SC_MIN(o->trace->steps, (int)steps);
    sc_record_blank(o->arena, record, o->zeros);
    o->trace->is_fed |= sc_adopt_frozen_passes(&o->rank_scratch, record);
    sc_mark_rehearsals(&o->rank_scratch, record);
    o->closed = true;
    return inside ? SC_OK : damaged(o, "a tensor lies outside its file", err);
}

static sc_status read_line(opener *o, const char *text, size_t size, sc_error *err) {
    sc_json *line = NULL;
    sc_error syntax;
    if (o->closed) return damaged(o, "a line follows the closing mark", err);
    if (size > SC_MAX_INDEX_LINE) return damaged(o, "a line is longer than the limit of 16 MiB", err);
    if (sc_json_parse(&o->line_scratch, text, size, &line, NULL, &syntax) != SC_OK)
        return damaged(o, syntax.message, err);
    if (o->line == 1) SC_TRY(read_opening(o, line, err));
    const char *event = sc_json_string(sc_json_get(line, "event"), NULL);
    if (sc_equal(event, "audit"))
        return sc_fail_at(
            err, SC_ERR_USAGE, o->trace->folder,
            "`shardcheck show` gives its verdict again; `shardcheck record --steer` makes a trace",
            "this is the record of an audit, which keeps no tensors to compare");
    const char *problem = sc_index_apply(o->keeper, o->trace, o->record, line);
    if (problem) return damaged(o, problem, err);
    if (sc_equal(event, "close")) return read_closing(o, line, err);
    o->hash = sc_hash_pair(o->hash, sc_hash_bytes(text, size));
    return SC_OK;
}

static sc_status refuse_failed(opener *o, const char *path, sc_error *err) {
    sc_bytes file;
    SC_TRY(sc_file_map(&o->rank_scratch, path, &file, err));
    char *lines = sc_strndup(&o->rank_scratch, file.data, SC_MIN(file.size, 2048));
    const char *message = strsep(&lines, "\n"), *hint = strsep(&lines, "\n");
    return sc_fail_at(err, SC_ERR_FORMAT, path, hint, "rank %d could not be recorded: %s", o->record->rank,
                      message);
}

static sc_status read_record(opener *o, sc_error *err) {
    const sc_trace *trace = o->trace;
    sc_record *record = o->record;
    const char *failed = sc_format(&o->rank_scratch, "%s/rank%d.failed", trace->folder, record->rank);
    if (sc_path_exists(failed)) return refuse_failed(o, failed, err);
    record->index_path = sc_trace_index_path(o->arena, trace->folder, record->rank);
    if (!sc_path_exists(record->index_path))
        return sc_fail_at(err, SC_ERR_FORMAT, trace->folder,
                          "name a folder that `shardcheck record` made; if the job ran on "
                          "several machines, copy all their files into it",
                          trace->world ? "the record of rank %d is missing: the run had %d ranks"
                                       : "there is no trace here, or the record of rank %d is missing%.0d",
                          record->rank, trace->world);
    sc_bytes index;
    SC_TRY(sc_file_map(&o->rank_scratch, record->index_path, &index, err));
    const char *at = index.data, *end = at + index.size;
    for (const char *newline = memchr(at, '\n', index.size); newline;
         newline = memchr(at, '\n', (size_t)(end - at))) {
        if (++o->line % 32 == 0) sc_arena_free(&o->line_scratch);
        SC_TRY(read_line(o, at, (size_t)(newline + 1 - at), err));
        at = newline + 1;
    }
    o->trace->bytes += index.size;
    if (o->closed && at == end) return SC_OK;
    return sc_fail(
        err, SC_ERR_FORMAT,
        (&(sc_diag){
            .file = record->index_path,
            .line = o->line + 1,
            .hint =
                "the program was killed, the disk filled, or the copy is incomplete: record the run again"}),
        "the record of rank %d is cut: it does not end with its closing mark", record->rank);
}

static sc_status open_rank(opener o, sc_error *err) {
    o.record->growing = &o.rank_scratch;
    sc_status status = read_record(&o, err);
    if (status == SC_OK && o.pool) status = sc_pool_take(o.pool, o.trace, o.record, err);
    if (status == SC_OK) keep_record(o.keeper, o.record);
    o.record->growing = NULL;
    sc_arena_free(&o.line_scratch);
    sc_arena_free(&o.rank_scratch);
    return status;
}

/* Some ranks, read by one thread. What their lines say of the whole run goes into a copy of the trace. */
typedef struct {
    sc_arena arena;
    sc_trace trace;
    sc_pool *pool;
    sc_status status;
    sc_error error;
} share;

enum { RANKS_IN_A_SHARE = 16 };

static void free_share(void *context) { sc_arena_free(&((share *)context)->arena); }

/* A failure is kept, not returned, so that the lowest rank's is the one reported. */
static sc_status open_share(void *context, size_t index, sc_error *err) {
    (void)err;
    share *s = (share *)context + index;
    int first = 1 + (int)index * RANKS_IN_A_SHARE, end = SC_MIN(first + RANKS_IN_A_SHARE, s->trace.world);
    sc_bytes zeros = {0};
    SC_SCRATCH(scratch);
    sc_keeper keeper = {&s->arena, scratch};
    sc_progress("reading ranks", (size_t)first, (size_t)s->trace.world);
    for (int rank = first; rank < end && s->status == SC_OK; rank++) {
        s->trace.ranks[rank].rank = rank;
        s->status = open_rank(
            (opener){&s->arena, &keeper, .trace = &s->trace, &s->trace.ranks[rank], s->pool, &zeros},
            &s->error);
    }
    return SC_OK;
}

static void merge_share(sc_arena *arena, sc_trace *trace, const sc_trace *part) {
    trace->steps = SC_MIN(trace->steps, part->steps);
    trace->bytes += part->bytes;
    trace->bypassed_step = SC_MAX(trace->bypassed_step, part->bypassed_step);
    trace->bypass_follows = SC_MAX(trace->bypass_follows, part->bypass_follows);
    trace->lead_in = SC_MAX(trace->lead_in, part->lead_in);
    trace->focus_step = SC_MAX(trace->focus_step, part->focus_step);
    trace->against = SC_MAX(trace->against, part->against);
    trace->moved |= part->moved;
    trace->sketched |= part->sketched;
    trace->outlined |= part->outlined;
    trace->random_forward |= part->random_forward;
    trace->unseen_draws |= part->unseen_draws;
    trace->is_fed |= part->is_fed;
    trace->replayed += part->replayed;
    SC_EACH (const char *, text, &part->notes) sc_index_remember(arena, &trace->notes, *text);
    SC_EACH (const sc_doubt, doubt, &part->doubts) sc_doubts_add(arena, &trace->doubts, *doubt);
    SC_EACH (const sc_doubt, doubt, &part->stir_doubts) sc_doubts_add(arena, &trace->stir_doubts, *doubt);
}

static sc_status open_other_ranks(sc_arena *arena, sc_trace *trace, sc_error *err) {
    size_t count = (size_t)(trace->world - 1 + RANKS_IN_A_SHARE - 1) / RANKS_IN_A_SHARE;
    share *shares = SC_NEW(arena, share, count);
    sc_pool *pool = NULL;
    /* Half are left for the traces that it will be compared with. */
    if (count && (long)trace->ranks[0].files.count * trace->world > sc_mappings_left() / 2)
        SC_TRY(sc_pool_open(arena, &pool, err));
    for (share *s = shares; s < shares + count; s++) {
        s->pool = pool;
        s->trace =
            (sc_trace){trace->folder,         trace->run,         .world = trace->world, .steps = INT_MAX,
                       .ranks = trace->ranks, .seam = trace->seam};
        sc_arena_defer(arena, free_share, s);
    }
    SC_TRY(sc_parallel_for(count, 0, open_share, shares, err));
    for (const share *s = shares; s < shares + count; s++) {
        if (s->status != SC_OK && err) *err = s->error;
        SC_TRY(s->status);
        merge_share(arena, trace, &s->trace);
    }
    return SC_OK;
}

sc_status sc_trace_open(sc_arena *arena, const char *folder, sc_trace **out, sc_error *err) {
    SC_TRY(sc_trace_open_from(arena, folder, 0, out, err));
    return sc_open_segments(arena, *out, err);
}

sc_status sc_trace_open_from(sc_arena *arena, const char *folder, int skipped, sc_trace **out,
                             sc_error *err) {
    if (!sc_is_folder(folder))
        return sc_fail_at(err, SC_ERR_IO, folder, "name a folder that `shardcheck record` made",
                          "there is no such folder");
    sc_trace *trace = *out = SC_NEW(arena, sc_trace, 1);
    *trace = (sc_trace){.folder = sc_strdup(arena, folder), .framework = "", .device = "", .steps = INT_MAX};
    trace->seam.skipped = skipped;
    sc_record first = {0};
    SC_SCRATCH(scratch);
    SC_TRY(open_rank(
        (opener){arena, &(sc_keeper){arena, scratch}, .trace = trace, &first, .zeros = &(sc_bytes){0}}, err));
    trace->ranks = SC_NEW(arena, sc_record, trace->world);
    trace->ranks[0] = first;
    SC_TRY(open_other_ranks(arena, trace, err));
    bool finished = trace->bypass_follows && trace->steps == trace->bypass_follows + 1;
    if (!finished || trace->bypassed_step != trace->steps) trace->bypassed_step = 0;
    trace->steps -= finished;
    trace->ended_before_bypass = trace->bypass_follows && !finished;
    return SC_OK;
}
