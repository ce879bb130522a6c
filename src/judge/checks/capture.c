/* Did the capture see and steer what it should? */
#include "judge/checks/check.h"

static void add(sc_findings *out, const char *text, sc_scope scope) {
    sc_finding *finding =
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, NULL, scope.first_step, SC_PHASE_GRAD, "%s", text);
    finding->scope = scope;
    finding->next = "see docs/support.md for what can be captured";
}

/* A failure lies in one step, so at most one of the two findings explains it. */
static void report(sc_findings *out, const sc_doubt *doubt) {
    static const unsigned phases[] = {[SC_ACTS_FROM_LOSS] = SC_IN(LOSS) | SC_IN(BACKWARD) | SC_IN(GRAD) |
                                                            SC_IN(NORM) | SC_IN(UPDATE),
                                      [SC_ACTS_FROM_UPDATE] = SC_IN(UPDATE)};
    bool within_step = doubt->onset != SC_ACTS_ANYWHERE;
    if (within_step) add(out, doubt->text, (sc_scope){phases[doubt->onset], doubt->step, doubt->step});
    add(out, doubt->text, (sc_scope){.first_step = doubt->step + within_step});
}

static bool is_cancelled(const sc_doubt *doubt, const sc_trace *other) {
    SC_EACH (const sc_doubt, theirs, &other->doubts)
        if (doubt->cancels && sc_equal(theirs->text, doubt->text)) return true;
    return false;
}

/* Nor was it steered, so it may have moved another way in each run. */
static void report_unreadable(sc_findings *out, const char *name) {
    sc_finding *finding =
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, sc_strdup(out->arena, name), 1, SC_PHASE_GRAD,
                "this weight is trained, but its values or its gradient cannot be read");
    finding->next = "keep it in a plain tensor for the check";
    finding->of_state = true;
    add(out, sc_format(out->arena, "`%s` cannot be read, so it was not steered", name),
        (sc_scope){.first_step = 2});
}

sc_outcome sc_check_capture(const sc_facts *facts, sc_findings *out) {
    const sc_trace *const traces[] = {facts->ref, facts->test};
    for (size_t i = 0; i < SC_COUNT(traces); i++) {
        SC_EACH (const char *, note, &traces[i]->notes) SC_NOTE_THAT(out, "%s", *note);
        SC_EACH (const sc_doubt, doubt, &traces[i]->doubts)
            if (!is_cancelled(doubt, traces[!i])) report(out, doubt);
        SC_EACH (const char *, name, &traces[i]->unreadable)
            if (!i || !sc_strings_hold(&facts->ref->unreadable, *name)) report_unreadable(out, *name);
    }
    return sc_outcome_of(out);
}
