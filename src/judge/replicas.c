/* Equal starting values prove nothing: shards of a constant, and experts or stages from one seed, start equal
 * too. Weights are copies if their framework says so, or if training has moved them and left them equal. */
#include "judge/replicas.h"

#include <inttypes.h>

#include "base/hash.h"
#include "base/text.h"
#include "trace/replica_log.h"
#include "trace/replica_read.h"
#include "trace/trace.h"

enum { PROOFS_NEEDED = 2, NAMES_SHOWN = 3 };

/* A weight among those that it has equalled so far. One with declared copies is a member twice. */
typedef struct member {
    const sc_watched_weight *weight;
    uint64_t family, proved_with;
    int proofs; /* different trained values that its family has had */
    bool declared;
    bool confirmed;             /* it was seen to equal a sure copy on another rank */
    const struct member *left;  /* the sure copy that it first differed from */
    int64_t agreed_at, left_at; /* in steps that were over */
    bool rejoined;
    bool strayed; /* it parted from a namesake that was not known to be a copy */
} member;

typedef SC_VEC(member) members;

/* Tied copies and renumbered stages have other names, so the name counts only between a rank's equal weights.
 */
static void enrol(sc_arena *arena, const sc_watched_rank *rank, members *all) {
    sc_arena scratch = {0};
    sc_table equals = {0};
    SC_EACH (const sc_watched_weight, weight, &rank->weights)
        ++*SC_TABLE_ITEM(&scratch, &equals, weight->hash, int);
    SC_EACH (const sc_watched_weight, weight, &rank->weights) {
        uint64_t name = sc_hash_string(weight->name);
        bool unique = *SC_TABLE_ITEM(&scratch, &equals, weight->hash, int) == 1;
        if (!weight->hash) continue;
        SC_PUSH(arena, all, (member){weight, sc_hash_pair(weight->hash, unique ? 0 : name)});
        if (weight->first_copy >= 0)
            SC_PUSH(arena, all,
                    (member){weight, sc_hash_pair(name, (uint64_t)weight->first_copy), .declared = true});
    }
    sc_arena_free(&scratch);
}

static void compare_with(member *self, member *first, int64_t after) {
    bool sure = self->declared || SC_MIN(self->proofs, first->proofs) >= PROOFS_NEEDED;
    if (first->weight->rank == self->weight->rank) return;
    if (first->weight->hash == self->weight->hash) {
        self->confirmed |= sure;
        first->confirmed |= sure;
        if (!self->left) self->agreed_at = after;
    } else if (!sure) {
        self->strayed |= sc_equal(self->weight->name, first->weight->name);
    } else if (!self->left) {
        self->left = first;
        self->left_at = after;
    }
}

static void take_reading(members *all, int64_t after) {
    sc_arena scratch = {0};
    sc_table firsts = {0};
    SC_EACH (member, self, all) {
        const sc_watched_weight *weight = self->weight;
        if (!weight->hash) continue;
        member *first = sc_table_get(&firsts, self->family);
        if (first)
            compare_with(self, first, after);
        else
            sc_table_put(&scratch, &firsts, self->family, self);
        self->rejoined |= self->left && self->left->weight->hash == weight->hash;
    }
    SC_EACH (member, self, all) {
        self->family = sc_hash_pair(self->family, self->weight->hash);
        if (!self->weight->trained || self->weight->hash == self->proved_with) continue;
        self->proofs = SC_MIN(self->proofs + 1, PROOFS_NEEDED);
        self->proved_with = self->weight->hash;
    }
    sc_arena_free(&scratch);
}

/* The names of some members, each once. */
typedef struct {
    sc_table seen;
    sc_text shown;
} roll;

static void add_name(roll *names, const member *self) {
    uint64_t key = sc_hash_string(self->weight->name);
    if (sc_table_get(&names->seen, key)) return;
    sc_table_put(names->shown.arena, &names->seen, key, (void *)self);
    if (names->seen.count <= NAMES_SHOWN)
        sc_text_printf(&names->shown, "%s`%s`", names->shown.size ? ", " : "", self->weight->name);
    if (names->seen.count == NAMES_SHOWN + 1) sc_text_add(&names->shown, ", ...");
}

static const member *first_to_part(const members *all) {
    const member *first = NULL;
    SC_EACH (const member, self, all)
        if (self->left && (!first || self->rejoined < first->rejoined ||
                           (self->rejoined == first->rejoined && self->left_at < first->left_at)))
            first = self;
    return first;
}

static void add_ranks(sc_arena *arena, sc_verdict *verdict, sc_finding *finding, const members *all,
                      const member *first) {
    roll parted = {.shown.arena = arena};
    SC_PUSH(&verdict->arena, &finding->ranks, first->left->weight->rank);
    SC_EACH (const member, self, all) {
        if (self->left) add_name(&parted, self);
        if (self->left == first->left && self->left_at == first->left_at &&
            finding->ranks.items[finding->ranks.count - 1] != self->weight->rank)
            SC_PUSH(&verdict->arena, &finding->ranks, self->weight->rank);
    }
    finding->consequences = (int)parted.seen.count - 1;
}

static void report_parting(sc_arena *arena, sc_verdict *verdict, const members *all, const member *first) {
    const char *name = first->left->weight->name;
    int64_t from = first->agreed_at + 1, to = first->left_at;
    const char *when = !to          ? "before the first step"
                       : from == to ? sc_format(arena, "in step %" PRId64, to)
                                    : sc_format(arena, "in one of steps %" PRId64 " to %" PRId64, from, to);
    sc_finding *finding =
        sc_find(&verdict->findings, first->rejoined ? SC_NOT_COMPARED : SC_PROVES_BUG,
                to ? SC_KIND_UNEXPLAINED : SC_KIND_REPLICA_INIT_DIFFERS, name, SC_MAX(to, 1),
                to ? SC_PHASE_UPDATE : SC_PHASE_INIT, "its copies parted %s%s", when,
                first->rejoined ? ", and were equal again later" : "");
    if (first->rejoined)
        finding->next = "that is right if the program averages its weights now and then; otherwise a later "
                        "broadcast hides a fault";
    else if (to)
        finding->next = sc_format(
            &verdict->arena, "find the cause with `shardcheck check --from-step %" PRId64 "%s`", from,
            to - from < 2 ? "" : sc_format(arena, " --steps %" PRId64, SC_MIN(to - from + 2, SC_MAX_STEPS)));
    verdict->summary = sc_format(&verdict->arena, "%sthe copies of `%s` part %s%s",
                                 first->rejoined ? "the evidence is not enough: " : "", name, when,
                                 first->rejoined ? ", and agree again later" : "");
    add_ranks(arena, verdict, finding, all, first);
}

static void describe(sc_arena *arena, sc_verdict *verdict, const sc_replica_reader *reader,
                     const members *all) {
    roll names = {.shown.arena = arena}, copies = names, strays = names;
    SC_EACH (const member, self, all) {
        add_name(&names, self);
        if (self->confirmed || self->left) add_name(&copies, self);
        if (self->strayed) add_name(&strays, self);
    }
    sc_verdict_fact(verdict, "watched",
                    "%zu weights on %d rank%s, %zu of them known to have copies; read %" PRId64
                    " time%s, last after step %" PRId64,
                    names.seen.count, reader->world, reader->world == 1 ? "" : "s", copies.seen.count,
                    reader->readings, reader->readings == 1 ? "" : "s", reader->after);
    if (reader->failure) sc_verdict_note(verdict, "%s", reader->failure);
    if (strays.seen.count)
        sc_verdict_note(verdict,
                        "%zu weight%s started equal on several ranks and parted at once, which is right for "
                        "shards, experts and stages, and wrong for copies: %s",
                        strays.seen.count, strays.seen.count == 1 ? "" : "s", strays.shown.data);
    if (verdict->findings.count) return;
    verdict->summary = copies.seen.count ? sc_format(&verdict->arena,
                                                     "the known copies stayed equal through step %" PRId64
                                                     "; one run cannot show more",
                                                     reader->after)
                                         : "no weight was seen to have a copy on another rank";
    verdict->next = "compare the job with a reference: `shardcheck check`";
}

static sc_status judge_start(sc_arena *arena, const char *folder, sc_verdict **out, sc_error *err) {
    sc_replica_reader reader;
    members all = {0};
    bool found = false;
    SC_TRY(sc_replicas_open(arena, folder, &reader, err));
    SC_TRY(sc_replicas_next(&reader, &found, err));
    for (int rank = 0; found && rank < reader.world; rank++) enrol(arena, &reader.ranks[rank], &all);
    while (found) {
        take_reading(&all, reader.after);
        SC_TRY(sc_replicas_next(&reader, &found, err));
    }
    sc_verdict *verdict = *out = sc_verdict_new("sketches");
    verdict->test = sc_strdup(&verdict->arena, folder);
    const member *first = first_to_part(&all);
    if (first) report_parting(arena, verdict, &all, first);
    sc_verdict_decide(verdict, false); /* one run cannot show `rounding` */
    describe(arena, verdict, &reader, &all);
    return SC_OK;
}

/* Each start of a job that torchrun restarted is judged alone. The first in which copies part for good gives
 * the answer; else the first with any finding, else the last. One that died before all ranks hashed is left
 * out. */
sc_status sc_judge_replicas(sc_arena *arena, const char *folder, sc_verdict **out, sc_error *err) {
    int restarts = sc_restart_count(arena, folder), chosen = 0, judged = 0;
    sc_verdict *best = NULL;
    sc_status status = SC_OK;
    for (int start = 0; start <= restarts; start++) {
        sc_verdict *verdict = NULL;
        status = judge_start(arena, sc_restart_folder(arena, folder, start), &verdict, err);
        if (status != SC_OK) continue;
        judged++;
        bool is_better = !best || !best->findings.count ||
                         (sc_verdict_answer(verdict) == SC_BUG && sc_verdict_answer(best) != SC_BUG);
        sc_verdict_free(is_better ? best : verdict);
        if (is_better) best = verdict, chosen = start;
    }
    if (!best) return status;
    if (restarts)
        sc_verdict_note(best,
                        "the job was started %d times, of which %d could be judged; this is start %d, and "
                        "its steps count from there",
                        restarts + 1, judged, chosen + 1);
    *out = best;
    return SC_OK;
}
