#include "audit/run.h"

#include <ctype.h>
#include <string.h>

#include "base/system.h"
#include "trace/index.h"

enum { SAMPLES = 32, FEWEST_DISTINCT = 24, HEAD_BYTES = 4096 };

int sc_numbers_in(const sc_json *json, const char *key, double *out, int most) {
    int count = 0;
    memset(out, 0, (size_t)most * sizeof *out);
    SC_JSON_EACH (item, sc_json_get(json, key))
        if (count < most) out[count++] = sc_json_number(item, NAN);
    return count;
}

bool sc_mentions(const char *text, const char *const *words) {
    SC_SCRATCH(scratch);
    char *lower = sc_strdup(scratch, text);
    for (char *letter = lower; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
    while (*words && !strstr(lower, *words)) words++;
    return *words;
}

sc_digest sc_digest_of(const sc_json *json) {
    sc_digest digest = {sc_index_hash(sc_json_get(json, "hash")),
                        sc_json_integer(sc_json_get(json, "count"), 0), sc_number_in(json, "norm")};
    sc_numbers_in(json, "sums", digest.sums, SC_DIGEST_SUMS);
    return digest;
}

double sc_digest_gap(const sc_digest *a, const sc_digest *b) {
    if (a->hash == b->hash || (a->norm == 0 && b->norm == 0)) return 0;
    double gap = 0;
    for (int i = 0; i < SC_DIGEST_SUMS; i++) gap = hypot(gap, a->sums[i] - b->sums[i]);
    return fmax(gap, fabs(a->norm - b->norm)) / fmax(a->norm, b->norm);
}

double sc_digest_fit(const double *a, const double *b, double *factor) {
    double aa = 0, ab = 0, bb = 0;
    for (int i = 0; i < SC_DIGEST_SUMS; i++) aa += a[i] * a[i], ab += a[i] * b[i], bb += b[i] * b[i];
    *factor = ab / bb;
    return aa > 0 && bb > 0 ? sqrt(fmax(0, 1 - ab / aa * ab / bb)) : 1;
}

double sc_copy_limit(const sc_audited *run) { return run->narrow ? 0.05 : 1e-3; }

const sc_events *sc_events_of(const sc_audit_rank *rank, const char *name) {
    static const sc_events none;
    const sc_events *events = sc_table_get(&rank->events, sc_hash_string(name));
    return events ? events : &none;
}

static sc_held *weight_at(const sc_audit_rank *rank, const sc_json *id) {
    uint64_t index = (uint64_t)sc_json_integer(id, -1);
    return index < rank->weights.count ? &rank->weights.items[index] : NULL;
}

const sc_held *sc_weight_of(const sc_audit_rank *rank, const sc_json *id) { return weight_at(rank, id); }

static void add_event(sc_arena *arena, sc_audit_rank *rank, const sc_json *line) {
    const char *name = sc_text_in(line, "event");
    int64_t step = sc_json_integer(sc_json_get(line, "step"), 0);
    if (step < 1 || step > SC_AUDIT_STEPS + 1) return;
    for (int i = 0; i < 2 && sc_equal(name, "cleared"); i++)
        SC_EACH (sc_event, event, sc_events_of(rank, i ? "backward" : "weighting"))
            event->dropped |= event->step == step;
    sc_events *events = SC_TABLE_ITEM(arena, &rank->events, sc_hash_string(name), sc_events);
    SC_PUSH(arena, events, (sc_event){line, (int)step});
}

/* The closing mark has the hash of all lines before it. */
static sc_status read_lines(sc_arena *arena, const char *folder, sc_audit_rank *rank, const sc_json **mark,
                            sc_error *err) {
    const char *path = sc_trace_index_path(arena, folder, rank->index);
    sc_bytes file;
    if (!sc_path_exists(path))
        return sc_fail_at(
            err, SC_ERR_FORMAT, folder,
            "copy every machine's `rank*.jsonl` into one folder, and give it to `shardcheck show`",
            "the record of rank %d is not here", rank->index);
    SC_TRY(sc_file_map(arena, path, &file, err));
    uint64_t hash = 0;
    for (const char *at = file.data, *end; file.size; at = end + 1) {
        end = memchr(at, '\n', file.size - (size_t)(at - file.data));
        sc_json *line = NULL;
        if (!end || sc_json_parse(arena, at, (size_t)(end - at), &line, NULL, NULL) != SC_OK) break;
        if (sc_equal(sc_text_in(line, "event"), "close") &&
            sc_index_hash(sc_json_get(line, "hash")) == hash) {
            *mark = line;
            return SC_OK;
        }
        add_event(arena, rank, line);
        hash = sc_hash_pair(hash, sc_hash_bytes(at, (size_t)(end + 1 - at)));
    }
    return sc_fail_at(err, SC_ERR_FORMAT, path, "run the audit again, or copy the record again",
                      "the record is cut short or corrupt");
}

/* Tables of positions and ramps have many values too, but those repeat or only rise. */
static bool looks_drawn(const sc_json *part) {
    double values[SAMPLES];
    int count = sc_numbers_in(part, "samples", values, SAMPLES), distinct = 0, turns = 0;
    for (int i = 0; i < count; i++) {
        int earlier = 0;
        while (earlier < i && values[earlier] != values[i]) earlier++;
        distinct += earlier == i;
        turns += i > 1 && (values[i] > values[i - 1]) != (values[i - 1] > values[i - 2]);
    }
    return distinct >= FEWEST_DISTINCT && 3 * turns >= count;
}

/* A later line with an id that is known takes the earlier one's place. */
static void read_structure(sc_arena *arena, sc_audit_rank *rank) {
    SC_EACH_EVENT (event, rank, "part") {
        const sc_json *json = event->json, *id = sc_json_get(json, "id");
        if (!weight_at(rank, id)) SC_PUSH(arena, &rank->weights, (sc_held){0});
        sc_held *weight =
            weight_at(rank, id) ? weight_at(rank, id) : &rank->weights.items[rank->weights.count - 1];
        *weight = (sc_held){rank,
                            json,
                            sc_text_in(json, "name"),
                            .start = sc_digest_of(json),
                            .random = looks_drawn(json),
                            .direction = -1};
    }
    SC_EACH_EVENT (event, rank, "layer")
        if (sc_number_in(event->json, "id") == (double)rank->layers.count)
            SC_PUSH(arena, &rank->layers,
                    (sc_layer){sc_text_in(event->json, "name"), sc_text_in(event->json, "class"),
                               (int)sc_json_integer(sc_json_get(event->json, "parent"), -1)});
    SC_EACH_EVENT (event, rank, "layer")
        SC_JSON_EACH (id, sc_json_get(event->json, "parameters")) {
            uint64_t index = (uint64_t)sc_json_integer(sc_json_get(event->json, "id"), -1);
            sc_held *weight = weight_at(rank, id);
            if (weight && !weight->layer && index < rank->layers.count)
                weight->layer = &rank->layers.items[index];
        }
}

static void read_measures(sc_audited *run, sc_audit_rank *rank) {
    SC_EACH_EVENT (event, rank, "digest") {
        const sc_json *json = event->json;
        sc_held *weight = weight_at(rank, sc_json_get(json, "parameter"));
        uint64_t id = (uint64_t)sc_json_integer(sc_json_get(json, "module"), -1);
        if (weight) weight->at[event->step] = sc_digest_of(json);
        if (id >= rank->layers.count || !sc_equal(sc_text_in(json, "phase"), "forward")) continue;
        sc_layer *layer = &rank->layers.items[id];
        bool is_output = sc_equal(sc_text_in(json, "role"), "out");
        if (is_output && !layer->out_json) layer->out = sc_digest_of(layer->out_json = json);
        if (!is_output && !layer->in_json) layer->in = sc_digest_of(layer->in_json = json);
    }
    SC_EACH_EVENT (event, rank, "gradient") {
        sc_held *weight = weight_at(rank, sc_json_get(event->json, "parameter"));
        sc_gradient_run piece = {event->json, sc_digest_of(event->json),
                                 sc_json_integer(sc_json_get(event->json, "first"), 0), weight};
        if (weight && piece.digest.count > 0 && event->step <= SC_AUDIT_STEPS)
            SC_PUSH(run->arena, &weight->gradients[event->step], piece);
    }
    SC_EACH_EVENT (event, rank, "moved") {
        sc_held *weight = weight_at(rank, sc_json_get(event->json, "parameter"));
        int64_t direction = sc_json_integer(sc_json_get(event->json, "direction"), -1);
        if (!weight || direction < 0 || direction >= run->directions) continue;
        weight->direction = (int)direction;
        weight->order = (int)sc_json_integer(sc_json_get(event->json, "order"), 0);
        weight->moved_by = sc_number_in(event->json, "size");
    }
    SC_EACH_EVENT (event, rank, "backward")
        SC_JSON_EACH (id, sc_json_get(event->json, "leftover"))
            if (weight_at(rank, id)) weight_at(rank, id)->leftover[event->step] = !event->dropped;
    SC_EACH_EVENT (event, rank, "batch")
        if (event->step <= SC_AUDIT_STEPS)
            rank->batch[event->step] =
                sc_hash_pair(rank->batch[event->step], sc_index_hash(sc_json_get(event->json, "hash")));
    SC_EACH_EVENT (event, rank, "pass")
        run->narrow |=
            sc_ends_with(sc_text_in(event->json, "compute"), "16") || sc_true_in(event->json, "tf32");
}

/* Tied copies have other names, so the name counts only between a rank's own equal weights. */
static void find_families(sc_audited *run) {
    sc_table families = {0}, repeated = {0};
    SC_EACH_RANK (rank, run) {
        SC_SCRATCH(scratch);
        sc_table seen = {0};
        SC_EACH (const sc_held, weight, &rank->weights)
            if (!sc_table_add(scratch, &seen, weight->start.hash))
                sc_table_add(run->arena, &repeated, weight->start.hash);
    }
    SC_EACH_RANK (rank, run)
        SC_EACH (sc_held, weight, &rank->weights) {
            bool by_name = !weight->random || sc_table_get(&repeated, weight->start.hash);
            uint64_t key = sc_hash_pair(weight->start.hash, by_name ? sc_hash_string(weight->name) : 0);
            sc_family *family = SC_TABLE_ITEM(run->arena, &families, key, sc_family);
            if (!family->count) SC_PUSH(run->arena, &run->families, family);
            SC_PUSH(run->arena, family, weight);
            weight->family = family;
        }
}

static void find_originals(const sc_audited *run, const sc_family *family, int step) {
    SC_SCRATCH(scratch);
    SC_VEC(const sc_gradient_run *) originals = {0};
    SC_EACH (sc_held *const, member, family)
        SC_EACH (sc_gradient_run, piece, &(*member)->gradients[step]) {
            SC_EACH (const sc_gradient_run *, other, &originals)
                if (!piece->original && (*other)->weight->rank != (*member)->rank &&
                    (*other)->first == piece->first && (*other)->digest.count == piece->digest.count &&
                    sc_digest_gap(&(*other)->digest, &piece->digest) <= sc_copy_limit(run))
                    piece->original = *other;
            if (!piece->original) SC_PUSH(scratch, &originals, piece->original = piece);
        }
}

int64_t sc_gradient_cover(const sc_family *family, int step) {
    SC_SCRATCH(scratch);
    SC_VEC(const sc_gradient_run *) runs = {0};
    int64_t cover = 0;
    SC_EACH (sc_held *const, member, family)
        SC_EACH (const sc_gradient_run, piece, &(*member)->gradients[step]) {
            bool known = false;
            SC_EACH (const sc_gradient_run *, other, &runs) {
                int64_t first = (*other)->first, count = (*other)->digest.count;
                known |= first == piece->first && count == piece->digest.count;
                if (!known && first < piece->first + piece->digest.count && piece->first < first + count)
                    return -1;
            }
            if (!known) SC_PUSH(scratch, &runs, piece);
            if (!known) cover += piece->digest.count;
        }
    return cover;
}

bool sc_ranks_step_alone(const sc_audited *run, int step) {
    bool copies = false;
    SC_EACH_RANK (rank, run)
        SC_EACH (const sc_held, weight, &rank->weights)
            SC_EACH (const sc_gradient_run, piece, &weight->gradients[step]) {
                if (piece->original != piece && piece->digest.norm > 0) return false;
                const sc_held *first = weight->family->items[0];
                copies |= weight->random && weight != first && first->gradients[step].count &&
                          piece->digest.count == weight->start.count;
            }
    return copies;
}

static bool takes_data(const sc_audit_rank *rank) {
    SC_EACH_EVENT (event, rank, "border")
        if (sc_true_in(event->json, "from_data")) return true;
    return false;
}

/* A rank's stage is one more than that of the rank whose output it takes in. */
static void find_stages(sc_audited *run) {
    SC_SCRATCH(scratch);
    sc_table senders = {0};
    SC_EACH (sc_audit_rank, rank, &run->ranks) {
        SC_EACH_EVENT (event, rank, "border")
            if (sc_equal(sc_text_in(event->json, "side"), "sent"))
                sc_table_put(scratch, &senders, sc_index_hash(sc_json_get(event->json, "value")), rank);
        SC_EACH_EVENT (event, rank, "border")
            if (sc_equal(sc_text_in(event->json, "side"), "received") && !takes_data(rank))
                rank->stage = SC_UNKNOWN_STAGE;
    }
    for (bool changed = true; changed;) {
        changed = false;
        SC_EACH (sc_audit_rank, rank, &run->ranks)
            SC_EACH_EVENT (event, rank, "border") {
                const sc_audit_rank *sender =
                    sc_table_get(&senders, sc_index_hash(sc_json_get(event->json, "value")));
                if (rank->stage != SC_UNKNOWN_STAGE || !sender || sender->stage == SC_UNKNOWN_STAGE ||
                    !sc_equal(sc_text_in(event->json, "side"), "received"))
                    continue;
                rank->stage = sender->stage + 1;
                changed = true;
            }
    }
}

/* Ranks with one batch must have been dealt the same, or the last step would part their copies. */
static bool were_dealt_alike(const sc_audited *run) {
    SC_SCRATCH(scratch);
    sc_table by_batch = {0};
    SC_EACH_RANK (rank, run) {
        uint64_t slots = 1, *first = SC_TABLE_ITEM(scratch, &by_batch, rank->batch[SC_AUDIT_STEPS], uint64_t);
        SC_EACH_EVENT (event, rank, "dealt")
            slots = sc_hash_pair(slots, sc_index_hash(sc_json_get(event->json, "slot")));
        if (*first && *first != slots && rank->batch[SC_AUDIT_STEPS]) return false;
        *first = slots;
    }
    return true;
}

bool sc_holds_audit(sc_arena *arena, const char *folder) {
    sc_bytes file;
    return sc_file_map(arena, sc_trace_index_path(arena, folder, 0), &file, NULL) == SC_OK && file.size &&
           strstr(sc_strndup(arena, file.data, SC_MIN(file.size, HEAD_BYTES)), "\"event\": \"audit\"");
}

sc_status sc_audited_read(sc_arena *arena, const char *folder, sc_audited *out, sc_error *err) {
    *out = (sc_audited){arena, .steps = SC_AUDIT_STEPS};
    const sc_json *first = NULL, *mark = NULL;
    do {
        sc_audit_rank rank = {(int)out->ranks.count};
        SC_TRY(read_lines(arena, folder, &rank, &mark, err));
        if (!first) first = mark;
        if (!sc_events_of(&rank, "audit")->count)
            return sc_fail_at(err, SC_ERR_USAGE, folder, "compare it with a reference: `shardcheck check`",
                              "only PyTorch programs can be audited");
        if (!sc_equal(sc_text_in(mark, "run"), sc_text_in(first, "run")))
            return sc_fail_at(err, SC_ERR_FORMAT, folder, "run the audit again, with an empty folder",
                              "ranks 0 and %d are from different launches", rank.index);
        const sc_json *head = sc_events_of(&rank, "audit")->items[0].json;
        rank.host = sc_text_in(head, "host");
        out->lifted = sc_true_in(head, "lifted");
        out->directions = (int)fmax(1, fmin(sc_number_in(head, "directions"), SC_MOST_DIRECTIONS));
        out->steps = (int)fmax(0, fmin(out->steps, sc_number_in(mark, "steps")));
        SC_PUSH(arena, &out->ranks, rank);
    } while ((double)out->ranks.count < sc_number_in(first, "world"));
    SC_EACH (sc_audit_rank, rank, &out->ranks) {
        read_structure(arena, rank);
        read_measures(out, rank);
    }
    if (!were_dealt_alike(out)) out->steps = SC_MIN(out->steps, SC_AUDIT_STEPS - 1);
    find_families(out);
    find_stages(out);
    SC_EACH (sc_family *, family, &out->families)
        for (int step = 1; step <= out->steps; step++) find_originals(out, *family, step);
    return SC_OK;
}
