/* The first activation that is wrong, and is not only held another way. */
#include "judge/origin.h"

static const double CLEAN_SHARE = 0.5, /* of its limit: an activation within this is surely right */
    REARRANGED = 0.3;                  /* values in other places are off by about their own size */

static bool is_clean(const sc_activation *seen) {
    return seen->type > SC_WRONG && seen->error <= CLEAN_SHARE * seen->limit;
}

/* A tensor that a layout only holds differently does not pass its error through weights that both runs share.
 */
static bool spreads_through_weights(const sc_origin *o, size_t site) {
    for (size_t i = site; sc_is_forward(o, i + 1) && o->seen[i].type <= SC_WRONG; i++) {
        const sc_site *in = &o->sites.items[i], *out = in + 1;
        if (in->output || out->module != in->module || in->whole < 0 || o->seen[i].type != SC_WRONG) continue;
        if (o->seen[i + 1].type == SC_WRONG ||
            (o->at->wrong_gradients && sc_gradient_is_wrong(o->facts, o->step, in->whole)))
            return true;
    }
    return false;
}

/* A correct layout may hold any intermediate differently: it is forgiven if what is made of it is right. */
static bool is_forgiven(const sc_origin *o, size_t site) {
    if (spreads_through_weights(o, site)) return false;
    const sc_site *own = &o->sites.items[site];
    for (size_t i = site; sc_is_forward(o, i + 1); i++) {
        const sc_site *in = &o->sites.items[i];
        if (in->output || in->ref.items[0]->hash != own->ref.items[0]->hash) continue;
        for (size_t j = i + 1; sc_is_forward(o, j); j++)
            if (o->sites.items[j].module == in->module && is_clean(&o->seen[j]) && o->sites.items[j].output)
                return true;
    }
    for (int up = own->enclosing; up >= 0; up = o->sites.items[up].enclosing)
        if (is_clean(&o->seen[up]) && !o->sites.items[up].is_loss) return true;
    size_t last = site;
    for (size_t i = site; sc_is_forward(o, i); i++)
        if (o->sites.items[i].output && o->seen[i].type != SC_UNRELATED && !o->sites.items[i].is_loss)
            last = i;
    bool loss_right = o->at->loss.known && o->at->loss.equal;
    bool only_feeds_the_loss =
        last == site && own->whole < 0 && o->seen[site].error > REARRANGED; /* as shifted logits */
    bool returned_as_it_is =
        site > 0 && is_clean(&o->seen[site - 1]) && own[-1].ref.items[0]->hash == own->ref.items[0]->hash;
    if (only_feeds_the_loss && returned_as_it_is && loss_right) return true;
    return (is_clean(&o->seen[last]) || (only_feeds_the_loss && loss_right)) &&
           !o->facts->arithmetic->narrow; /* in a wide type nothing real fades below the limit */
}

int sc_first_wrong_forward(const sc_origin *o) {
    for (size_t site = 0; sc_is_forward(o, site); site++)
        if (o->seen[site].type == SC_WRONG && !o->sites.items[site].is_loss && !is_forgiven(o, site))
            return (int)site;
    return -1;
}
