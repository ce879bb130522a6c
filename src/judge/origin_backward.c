/* From the first wrong weight gradient back to the activation gradient where the fault came in. */
#include "judge/blocks.h"
#include "judge/origin.h"

static const double LEAST_FACTOR = 1e-3; /* a smaller one is the rounding of a token count */

/* For each whole, the site at which backward completes its gradient; -1 if none was recorded. */
static const int *gradient_sites(const sc_origin *o) {
    int *found = SC_NEW(o->facts->arena, int, o->facts->wholes);
    for (int whole = 0; whole < o->facts->wholes; whole++) found[whole] = -1;
    SC_EACH (const sc_site, site, &o->sites) {
        if (!site->backward || sc_site_is_sketched(site) || site->output != (site->whole >= 0)) continue;
        const sc_pieces *pieces = &o->facts->reference->layout.ranks[site->record->rank];
        SC_EACH (const int, id, &site->module->parameters)
            SC_EACH (const sc_block, block, &pieces->items[*id]->map)
                if (block->rows && block->columns) found[block->whole] = (int)(site - o->sites.items);
    }
    return found;
}

/* Tied lookups of an encoder and a decoder share a site, which stands where backward meets the first. */
static bool has_several_modules(const sc_site *site) {
    SC_EACH (const sc_entry *const, entry, &site->ref)
        if ((*entry)->rank == site->record->rank && (*entry)->module != site->module->id) return true;
    return false;
}

/* The one that backward reaches first. A tied weight is complete only at its last use. */
int sc_first_wrong_gradient(const sc_origin *o) {
    int first = -1, worst = sc_is_bypassed(o) ? sc_worst_in_blocks(o->facts) : -1;
    const int *sites = gradient_sites(o);
    size_t earliest = 0;
    for (int whole = o->facts->wholes; whole-- > 0;) {
        if (!sc_whole_at(o->facts, whole)->used || !sc_gradient_is_wrong(o->facts, o->step, whole)) continue;
        if (worst >= 0 && o->facts->blocks.of[whole].first != o->facts->blocks.of[worst].first) continue;
        size_t site = (size_t)sites[whole];
        if (site < o->sites.count && has_several_modules(&o->sites.items[site])) site = o->sites.count;
        if (first >= 0 && site >= earliest) continue;
        first = whole;
        earliest = site;
    }
    return first;
}

size_t sc_first_backward_site(const sc_origin *o) {
    size_t i = 0;
    while (i < o->sites.count &&
           (!o->sites.items[i].backward || o->seen[i].type == SC_UNRELATED || o->sites.items[i].is_loss))
        i++;
    return i;
}

bool sc_is_scaled(const sc_origin *o, size_t site) {
    const sc_activation *seen = &o->seen[site];
    return seen->type > SC_WRONG && fabs(seen->factor / o->base_factor - 1) > fmax(seen->limit, LEAST_FACTOR);
}

static bool is_off(const sc_origin *o, int site) {
    return o->seen[site].type == SC_WRONG || o->seen[site].type == SC_TERMS || sc_is_scaled(o, (size_t)site);
}

/* If the only wrong gradients are terms of the right ones, summing those would mend it: the activations are
 * not at fault. */
static bool only_terms_fail(const sc_origin *o) {
    for (int whole = 0; whole < o->facts->wholes; whole++)
        if (sc_gradient_is_wrong(o->facts, o->step, whole) && sc_copies_add_up(o, whole) == 0) return false;
    return true;
}

/* A module's backward can spoil both of its results. Then the one that it passes on says more. */
static int spoiled_input_gradient(sc_origin *o, int output) {
    for (size_t i = (size_t)output + 1; i < o->sites.count; i++)
        if (o->sites.items[i].module == o->sites.items[output].module) {
            /* Rows that are right but not where the forward had them are another rank's. */
            if (o->seen[i].reordered && o->seen[i].type != SC_TERMS) {
                o->seen[i].type = SC_WRONG;
                o->seen[i].error = 1;
            }
            return o->seen[i].type != SC_TERMS && is_off(o, (int)i) ? (int)i : output;
        }
    return output;
}

/* Branches, such as queries, keys and values, add up their gradients. The right ones lie between a wrong one
 * and that sum, so the search back from the sum stops short of it. */
static int spoiled_branch(const sc_origin *o, int sum) {
    for (int i = 0; i < sum; i++) {
        const sc_site *given = sc_gradient_given_to(&o->sites, &o->sites.items[i]);
        if (!given || !is_off(o, i) || o->seen[i].type == SC_TERMS) continue;
        int at = (int)(given - o->sites.items);
        if (o->seen[at].type > SC_WRONG && !is_off(o, at) && sc_lies_in_maker(given, &o->sites.items[sum]))
            return i;
    }
    return sum;
}

int sc_first_wrong_backward(sc_origin *o) {
    int first = (int)sc_first_backward_site(o), end = gradient_sites(o)[o->whole];
    while (end >= first && o->seen[end].type == SC_UNRELATED) end--;
    if (end < first) return -1;
    o->base_factor = o->seen[first].type > SC_WRONG ? o->seen[first].factor : 1;
    if (!is_off(o, end)) end = spoiled_input_gradient(o, end);
    if (!is_off(o, end) || only_terms_fail(o)) return -1;
    int terms = -1, scaled = -1, wrong = -1;
    for (int i = end; i >= first; i--) {
        if (o->seen[i].type == SC_WRONG)
            wrong = i;
        else if (sc_is_scaled(o, (size_t)i))
            scaled = i;
        else if (o->seen[i].type == SC_TERMS)
            terms = i;
        else if (o->seen[i].type == SC_COPIES && o->sites.items[i].output)
            break;
    }
    bool never_summed =
        terms >= 0 && scaled < 0 &&
        (wrong < 0 || (wrong > terms && (o->seen[wrong].copies_disagree || o->seen[end].type == SC_TERMS)));
    if (never_summed) return terms;
    return spoiled_branch(o, scaled >= 0 && (wrong < 0 || scaled < wrong) ? scaled : wrong);
}
