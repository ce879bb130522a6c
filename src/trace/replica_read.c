#include "trace/replica_read.h"

#include "trace/index.h"
#include "trace/replica_log.h"

static sc_status damaged(const sc_watched_rank *rank, const char *problem, sc_error *err) {
    return sc_fail(err, SC_ERR_FORMAT,
                   (&(sc_diag){.file = rank->path, .line = rank->line, .hint = SC_TRACE_DAMAGED}), "%s",
                   problem);
}

/* NULL after the last whole line. */
static sc_status next_line(sc_arena *scratch, sc_watched_rank *rank, sc_json **out, sc_error *err) {
    const char *text = rank->unread.data,
               *end = rank->unread.size ? memchr(text, '\n', rank->unread.size) : NULL;
    *out = NULL;
    if (!end) return SC_OK;
    size_t size = (size_t)(end + 1 - text);
    rank->unread = (sc_bytes){end + 1, rank->unread.size - size};
    rank->line++;
    sc_error syntax;
    return sc_json_parse(scratch, text, size, out, NULL, &syntax) == SC_OK
               ? SC_OK
               : damaged(rank, syntax.message, err);
}

static sc_status open_rank(sc_replica_reader *reader, const char *folder, int number, const char **run,
                           sc_watched_rank *rank, sc_error *err) {
    sc_arena *arena = reader->arena;
    sc_json *line = NULL;
    rank->path = sc_replica_log_path(arena, folder, number);
    if (!sc_path_exists(rank->path))
        return sc_fail_at(err, SC_ERR_FORMAT, folder,
                          "every rank must call a `torch.optim` optimizer; if the job ran "
                          "on several machines, copy all their files into this folder",
                          "the hashes of rank %d are missing", number);
    SC_TRY(sc_file_map(arena, rank->path, &rank->unread, err));
    SC_TRY(next_line(arena, rank, &line, err));
    int64_t world = sc_json_integer(sc_json_get(line, "world"), 0);
    if (sc_json_integer(sc_json_get(line, "format"), 0) != SC_REPLICA_FORMAT || world < 1 ||
        world > SC_MAX_RANKS || sc_json_integer(sc_json_get(line, "rank"), -1) != number)
        return damaged(rank, "the first line does not open this rank's hashes in format 1", err);
    const char *own_run = sc_json_string(sc_json_get(line, "run"), "");
    if (number && (!sc_equal(own_run, *run) || world != reader->world))
        return sc_fail(
            err, SC_ERR_FORMAT,
            (&(sc_diag){.file = rank->path, .line = 1, .hint = "merge only the folders of one launch"}),
            "rank %d is from another run than rank 0", number);
    *run = own_run;
    reader->world = (int)world;
    sc_bytes failure;
    if (sc_file_map(arena, sc_format(arena, "%s/rank%d.failed", folder, number), &failure, NULL) == SC_OK &&
        failure.size) {
        const char *text = sc_strndup(arena, failure.data, SC_MIN(failure.size, 2048));
        reader->failure =
            sc_format(arena, "rank %d stopped hashing: %.*s", number, (int)strcspn(text, "\n"), text);
    }
    return SC_OK;
}

sc_status sc_replicas_open(sc_arena *arena, const char *folder, sc_replica_reader *out, sc_error *err) {
    *out = (sc_replica_reader){.arena = arena};
    const char *run = NULL;
    sc_watched_rank first = {0};
    SC_TRY(open_rank(out, folder, 0, &run, &first, err));
    out->ranks = SC_NEW(arena, sc_watched_rank, out->world);
    out->ranks[0] = first;
    for (int rank = 1; rank < out->world; rank++)
        SC_TRY(open_rank(out, folder, rank, &run, &out->ranks[rank], err));
    return SC_OK;
}

static sc_status take_hashes(sc_watched_rank *rank, const sc_json *line, sc_error *err) {
    const char *trained = sc_json_string(sc_json_get(line, "trained"), "");
    const sc_json *hashes = sc_json_get(line, "hashes");
    if ((hashes ? hashes->count : 0) != rank->weights.count || strlen(trained) != rank->weights.count)
        return damaged(rank, "this reading does not have one hash for each weight", err);
    sc_watched_weight *weight = rank->weights.items;
    SC_JSON_EACH (hash, hashes) {
        weight->hash = sc_index_hash(hash);
        weight++->trained = *trained++ == '1';
    }
    return SC_OK;
}

static sc_status read_rank(sc_replica_reader *reader, sc_arena *scratch, int number, bool *found,
                           sc_error *err) {
    sc_watched_rank *rank = &reader->ranks[number];
    sc_json *line = NULL;
    for (;;) {
        SC_TRY(next_line(scratch, rank, &line, err));
        *found = line != NULL;
        if (!line) return SC_OK;
        const char *event = sc_json_string(sc_json_get(line, "event"), "");
        if (sc_equal(event, "reading")) break;
        if (!sc_equal(event, "weight") || reader->readings) continue;
        int64_t first_copy = sc_json_integer(sc_json_get(line, "first_copy"), -1);
        SC_PUSH(reader->arena, &rank->weights,
                (sc_watched_weight){sc_strdup(reader->arena, sc_json_string(sc_json_get(line, "name"), "")),
                                    number,
                                    first_copy >= 0 && first_copy < reader->world ? (int)first_copy : -1});
    }
    int64_t after = sc_json_integer(sc_json_get(line, "after"), -1);
    if (after < 0 || (number && after != reader->after))
        return damaged(rank, "this reading is not of the step that rank 0 read", err);
    reader->after = after;
    return take_hashes(rank, line, err);
}

sc_status sc_replicas_next(sc_replica_reader *reader, bool *found, sc_error *err) {
    int64_t before = reader->after;
    *found = true;
    for (int rank = 0; rank < reader->world && *found; rank++) {
        SC_SCRATCH(scratch);
        SC_TRY(read_rank(reader, scratch, rank, found, err));
    }
    if (!*found) reader->after = before;
    reader->readings += *found;
    return SC_OK;
}
