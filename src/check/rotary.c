/* Many faults in attention spare only a sequence's first token. A wrong rotary layout is the usual one, and
 * shows itself if the reference, given the other layout, computes what the test does. */
#include "check/check.h"
#include "judge/tokens.h"

static const double EXPLAINED = 0.2; /* of the error may be left: a narrow type's noise is */

sc_status sc_try_other_rotary(sc_launcher *launcher, const sc_baseline *baseline, const sc_trace *test,
                              sc_verdict *verdict, sc_error *err) {
    sc_finding *finding = verdict->findings.items;
    if (!baseline->command || verdict->answer != SC_BUG || finding->kind != SC_KIND_UNEXPLAINED) return SC_OK;
    sc_plan plan = baseline->plan;
    plan.follow = true;
    double before = sc_scores_error(baseline->trace, test);
    for (plan.rotary = 1; plan.rotary <= 2; plan.rotary++) {
        sc_trace *other = NULL;
        launcher->planned++;
        sc_status status =
            sc_launch(launcher, sc_format(launcher->arena, "ref-rotary%d", launcher->launched),
                      "the reference, with another rotary layout", baseline->command, plan, &other, err);
        if (status != SC_OK) return status == SC_ERR_INTERRUPTED ? status : SC_OK;
        double after = sc_scores_error(other, test);
        if (after == before) break; /* it has no such modules */
        if (!(after < EXPLAINED * before)) continue;
        finding->kind = SC_KIND_ROTARY_LAYOUT;
        finding->next = sc_kind_advice(finding->kind);
        finding->what = sc_format(&verdict->arena,
                                  "the test rotates other pairs of query and key features: with %s paired in "
                                  "the reference too, the "
                                  "error falls from %.1e to %.1e",
                                  plan.rotary == 1 ? "neighbours" : "halves", before, after);
        break;
    }
    return SC_OK;
}
