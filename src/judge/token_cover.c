/* Whether the test read the reference's tokens, and if not, why. */
#include "judge/tokens.h"

enum { FEWEST_CHOICES = 8 };       /* that were all the likeliest token, before a run counts as greedy */
static const double NEAR_TIE = 16; /* limits: both tokens move, and a limit is relative to a few nats */

static const sc_token *first_place(const sc_token_facts *all, int prefix) {
    return &all->ref->tokens.places.items[all->tree.items[prefix].place];
}

/* A token that a run first read after the pass that scored it. */
static bool was_chosen(const sc_keyed *run, const sc_token *token, const sc_token *before) {
    return before->pass < token->pass && before->column == run->tokens.passes.items[before->pass].columns - 1;
}

static bool is_generated(const sc_token_facts *all, int prefix) {
    int parent = all->tree.items[prefix].parent;
    return parent && was_chosen(all->ref, first_place(all, prefix), first_place(all, parent));
}

/* Nothing is made of a sequence's last token, so one run may well not read it. Nor may it read the padding
 * that no mask marks: at the end, or in a batch that goes on generating after one sequence has ended. */
static bool *find_last_tokens(sc_arena *arena, const sc_token_facts *all) {
    const sc_prefix *tree = all->tree.items;
    bool *in_run = SC_NEW(arena, bool, all->tree.count), *last = SC_NEW(arena, bool, all->tree.count);
    for (int prefix = (int)all->tree.count; --prefix > 0;) {
        int next = tree[prefix].child;
        bool ends = next && !tree[next].sibling && in_run[next];
        in_run[prefix] = !next || (ends && tree[next].id == tree[prefix].id);
        last[prefix] = in_run[prefix] || (ends && is_generated(all, prefix));
    }
    return last;
}

/* By prefix: the test's first token after it that the reference does not have there. */
static const sc_token **find_strays(sc_arena *arena, const sc_token_facts *all) {
    const sc_token **strays = SC_NEW(arena, const sc_token *, all->tree.count);
    const sc_keyed *test = all->test;
    SC_EACH (const sc_token, token, &test->tokens.places) {
        int before = token->previous < 0 ? 0 : test->prefixes[token->previous];
        if (token->id >= 0 && before >= 0 && test->prefixes[token - test->tokens.places.items] < 0 &&
            !strays[before])
            strays[before] = token;
    }
    return strays;
}

static bool is_greedy(const sc_token_facts *all) {
    int choices = 0;
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        sc_row row = sc_first_row(all->ref, NULL, all->tree.items[prefix].parent);
        int64_t id = all->tree.items[prefix].id, count = sc_tensor_count(&row.values);
        if (!is_generated(all, prefix) || !row.values.data || id >= count) continue;
        for (int64_t other = 0; other < count; other++)
            if (sc_tensor_at(&row.values, other) > sc_tensor_at(&row.values, id)) return false;
        choices++;
    }
    return choices >= FEWEST_CHOICES;
}

static sc_token_cover how_it_parts(const sc_token_facts *all, int prefix, const sc_token *other) {
    int before = all->tree.items[prefix].parent;
    if (!other) return SC_FEWER_TOKENS;
    if (!before || !was_chosen(all->test, other, all->test->at[before].items[0])) return SC_OTHER_TEXT;
    sc_row row = sc_first_row(all->ref, NULL, before);
    sc_token_gap gap = all->score_gaps[before];
    if (!sc_gap_is_right(gap)) return SC_TEXT_PARTS;
    double lead = sc_log_probability(&row, all->tree.items[prefix].id) - sc_log_probability(&row, other->id);
    return lead > NEAR_TIE * gap.limit && is_greedy(all) ? SC_OTHER_CHOICES : SC_TEXT_PARTS;
}

void sc_find_cover(sc_arena *arena, sc_token_facts *all) {
    const bool *last = find_last_tokens(arena, all);
    const sc_token **strays = find_strays(arena, all);
    bool explained = false;
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        int before = all->tree.items[prefix].parent;
        const sc_token *other = strays[before];
        if (all->test->at[prefix].count) {
            all->tokens++;
        } else if (before && last[prefix] && !(other && is_generated(all, prefix))) {
            all->left_out++;
        } else if (!explained && (!before || all->test->at[before].count)) {
            all->missing = prefix;
            all->other = other;
            all->cover = how_it_parts(all, prefix, other);
            explained = other;
        }
    }
}
