/* Finds a random draw of the reference's again in another layout. A draw is known by its site in the model,
 * and each of its rows by the sample that it was drawn for. docs/traces.md has the format. */
#ifndef SC_ALIGN_DRAWS_H
#define SC_ALIGN_DRAWS_H

#include "base/hash.h"
#include "trace/trace.h"

typedef struct {
    const char *site;
    const sc_tensor *samples, *values;
} sc_draw;

typedef struct sc_draws sc_draws;
sc_draws *sc_draws_of(sc_arena *arena, const sc_trace *reference, int step);
/* Gives the draw the reference's values where it has some, and says whether any changed. Equal samples take
 * theirs in turn, after those of the `data_rank` ranks before. */
bool sc_draws_replay(sc_draws *draws, const sc_draw *draw, int64_t data_rank);

typedef struct {
    bool same;       /* the training passes drew the reference's values and no others, and all were seen */
    bool replayable; /* or they could: both runs draw at the same sites, in the same shapes */
    const sc_entry *other_sample; /* a draw outside training, as by a sampler, with other values; or NULL */
    bool same_prompts;            /* each step begins with such a draw, for the reference's samples */
} sc_draws_match;
sc_draws_match sc_compare_draws(const sc_trace *ref, const sc_trace *test, int steps);

#endif
