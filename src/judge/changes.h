/* An update that is written by hand gets no stand-in, so each weight's change carries its gradient's noise.
 * It is measured against the twin's. */
#ifndef SC_JUDGE_CHANGES_H
#define SC_JUDGE_CHANGES_H

#include "judge/facts.h"

/* What the steps so far have done to one whole weight. Sizes are L2 norms. */
typedef struct sc_change {
    bool recorded;
    double size; /* of the reference's change */
    double gap,
        factor; /* the test's distance from it, and its multiple of it; NaN where sketches hide that */
    double error, noise, limit; /* with `by_sign`, without the values that went the other way */
    bool by_sign;               /* all values move about equally far, as at Adam's first step */
    bool testable;
    enum { SC_CHANGE_FITS, SC_CHANGE_UNSURE, SC_CHANGE_WRONG } state;
} sc_change;

#endif
