/* Pairs tensors by their names. */
#include <inttypes.h>
#include <stdlib.h>

#include "align/weights/align.h"
#include "judge/bare/comparison.h"

static const char *describe(sc_arena *arena, const sc_stored *tensor) {
    sc_text text = {.arena = arena};
    sc_text_printf(&text, "%s [", tensor->type);
    for (int axis = 0; axis < tensor->shape.axes; axis++)
        sc_text_printf(&text, "%s%" PRId64, axis ? ", " : "", tensor->shape.size[axis]);
    sc_text_add(&text, "]");
    return text.data;
}

static void judge_namesakes(sc_comparison *self, sc_item *theirs, sc_item *ours) {
    const sc_stored *ref = theirs->stored, *test = ours->stored;
    theirs->settled = ours->settled = true;
    if (sc_shape_equal(&ref->shape, &test->shape) &&
        (!ref->known || !test->known || sc_is_float(ref->dtype) == sc_is_float(test->dtype))) {
        sc_judge_pair(self, (sc_pair){ref, test});
        return;
    }
    SC_PUSH(&self->verdict->arena, &self->verdict->unmatched, sc_strdup(&self->verdict->arena, ref->name));
    if (self->reshaped++ >= SC_MOST_BARE_FINDINGS) return;
    bool transposed = sc_is_transposed(ref, test);
    sc_finding *finding =
        sc_find(&self->verdict->findings, SC_JOBS_DIFFER,
                transposed ? SC_KIND_TENSOR_TRANSPOSED : SC_KIND_UNEXPLAINED, ref->name, 1, SC_PHASE_FORWARD,
                "`%s` is %s in the reference and %s in the test%s", ref->name, describe(self->arena, ref),
                describe(self->arena, test), transposed ? ": the same values, transposed" : "");
    if (!transposed) finding->next = "save whole tensors of one shape: join the shards, and drop any padding";
}

/* Less what DDP, FSDP, torch.compile, activation checkpointing and Lightning put into a name. */
static const char *unwrapped(sc_arena *arena, const char *name) {
    static const char *const wrappers[] = {"module", "_orig_mod", "_fsdp_wrapped_module",
                                           "_checkpoint_wrapped_module", "_forward_module"};
    sc_text text = {.arena = arena};
    char *rest = sc_strdup(arena, name);
    for (const char *part = NULL; (part = strsep(&rest, "."));)
        if (!rest || !sc_strings_hold(SC_STRINGS_OF(wrappers), part))
            sc_text_printf(&text, "%s%s", part, rest ? "." : "");
    return sc_text_string(&text);
}

static const char *as_it_is(sc_arena *arena, const char *name) {
    (void)arena;
    return name;
}

typedef const char *(*spelling)(sc_arena *arena, const char *name);

/* The open items by name. A name that two of them have leads to a settled item. */
static sc_table open_names(sc_comparison *self, const sc_items *items, spelling spell) {
    static sc_item taken = {.settled = true};
    sc_table table = {0};
    SC_EACH (sc_item, item, items) {
        if (item->settled) continue;
        uint64_t key = sc_hash_string(spell(self->arena, item->stored->name));
        sc_table_put(self->arena, &table, key, sc_table_get(&table, key) ? &taken : item);
    }
    return table;
}

static void pair_spelled(sc_comparison *self, spelling spell, const char *ref_prefix,
                         const char *test_prefix) {
    sc_table refs = open_names(self, &self->ref, spell), tests = open_names(self, &self->test, spell);
    const sc_stored *first[2] = {0};
    SC_EACH (sc_item, theirs, &self->ref) {
        const char *name = spell(self->arena, theirs->stored->name);
        if (!sc_starts_with(name, ref_prefix) || sc_table_get(&refs, sc_hash_string(name)) != theirs)
            continue;
        sc_item *ours = sc_table_get(
            &tests, sc_hash_string(sc_format(self->arena, "%s%s", test_prefix, name + strlen(ref_prefix))));
        if (!ours || ours->settled) continue;
        if (!first[0]) first[0] = theirs->stored, first[1] = ours->stored;
        judge_namesakes(self, theirs, ours);
    }
    if (first[0] && spell != as_it_is)
        sc_verdict_fact(self->verdict, "prefix", "`%s` in the test is `%s`, and so on", first[1]->name,
                        first[0]->name);
}

typedef struct {
    const char *text;
    size_t votes;
} prefix;

/* The prefix, such as `state_dict.`, without which most of one side's open names are the other's. */
static prefix outer_prefix(sc_comparison *self, const sc_items *longer, const sc_items *shorter) {
    static const char *const usual[] = {"model.", "state_dict.", "model_state_dict.", "app.model."};
    sc_table others = open_names(self, shorter, unwrapped), votes = {0};
    SC_VEC(prefix *) found = {0};
    SC_EACH (const sc_item, item, longer) {
        const char *name = item->settled ? "" : unwrapped(self->arena, item->stored->name);
        for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
            if (!sc_table_get(&others, sc_hash_string(dot + 1))) continue;
            prefix *one =
                SC_TABLE_ITEM(self->arena, &votes, sc_hash_bytes(name, (size_t)(dot - name)), prefix);
            if (!one->votes++) one->text = sc_strndup(self->arena, name, (size_t)(dot + 1 - name));
            if (one->votes == 1) SC_PUSH(self->arena, &found, one);
        }
    }
    prefix best = {""};
    bool tied = false; /* as between a model and its average, which their values can tell apart */
    SC_EACH (prefix *, one, &found) {
        bool wins = (*one)->votes > best.votes ||
                    ((*one)->votes == best.votes && sc_strings_hold(SC_STRINGS_OF(usual), (*one)->text));
        tied = !wins && (tied || (*one)->votes == best.votes);
        if (wins) best = **one;
    }
    bool sure = (!tied || sc_strings_hold(SC_STRINGS_OF(usual), best.text)) && 2 * best.votes > others.count;
    return sure ? best : (prefix){""};
}

void sc_pair_by_name(sc_comparison *self) {
    pair_spelled(self, as_it_is, "", "");
    pair_spelled(self, unwrapped, "", "");
    prefix theirs = outer_prefix(self, &self->ref, &self->test),
           ours = outer_prefix(self, &self->test, &self->ref);
    /* Where names have matched as they are, one that only ends alike is another tensor. */
    size_t matched = self->compared + self->reshaped;
    if (SC_MAX(theirs.votes, ours.votes) > matched)
        pair_spelled(self, unwrapped, theirs.votes > ours.votes ? theirs.text : "",
                     theirs.votes > ours.votes ? "" : ours.text);
    sc_item *ref = self->ref.items, *test = self->test.items;
    if (self->ref.count == 1 && self->test.count == 1 && !ref->settled &&
        (sc_equal(ref->stored->name, "tensor") ||
         sc_equal(test->stored->name, "tensor"))) /* a file with no names */
        judge_namesakes(self, ref, test);
}

/* The layers of one role in both files, such as `h.N.attn.weight` and `layers.N.attention.weight`. */
typedef struct {
    long ref, test;
    const char *ref_name, *test_name;
} layer;
typedef SC_VEC(layer) layers;

static long layer_of(const char *name) { return strtol(name + strcspn(name, "0123456789"), NULL, 10); }

static uint64_t roles_of(const char *ref, const char *test) {
    return sc_hash_pair(sc_name_role(ref), sc_name_role(test));
}

void sc_add_rename(sc_comparison *self, const char *ref, const char *test) {
    layers *seen = SC_TABLE_ITEM(self->arena, &self->renamed_roles, roles_of(ref, test), layers);
    layer own = {layer_of(ref), layer_of(test), ref, test};
    SC_EACH (const layer, other, seen) {
        if (other->ref == own.ref && other->test == own.test) return;
        if (other->ref == own.ref || other->test == own.test ||
            (other->ref < own.ref) == (other->test < own.test))
            continue;
        if (self->reshaped++ < SC_MOST_BARE_FINDINGS)
            sc_find(&self->verdict->findings, SC_JOBS_DIFFER, SC_KIND_TENSOR_MISPLACED, ref, 1,
                    SC_PHASE_FORWARD,
                    "the layers are in another order: `%s` is `%s` in the test, and `%s` is `%s`", ref, test,
                    other->ref_name, other->test_name);
        return;
    }
    SC_PUSH(self->arena, seen, own);
}

bool sc_follows_renames(const sc_comparison *self, const char *ref, const char *test) {
    const layers *seen = sc_table_get(&self->renamed_roles, roles_of(ref, test));
    if (!seen) return false;
    SC_EACH (const layer, other, seen)
        if (other->ref != other->test) return false;
    for (char *a = (char *)ref, *b = (char *)test;;) {
        a += strcspn(a, "0123456789");
        b += strcspn(b, "0123456789");
        if (!*a || !*b) return true;
        if (strtol(a, &a, 10) != strtol(b, &b, 10)) return false;
    }
}
