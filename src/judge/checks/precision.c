/* Do the runs compute in the same types, and keep their weights in the same? */
#include "judge/checks/check.h"

static void check_weights(const sc_facts *facts, sc_findings *out) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
        if (!whole->used || !pieces->count ||
            sc_piece_start(pieces->items[0])->dtype == whole->start.tensor.dtype)
            continue;
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_MASTER_PRECISION, whole->name, 1, SC_PHASE_INIT,
                "it is kept in %s in the test and in %s in the reference",
                sc_dtypes[sc_piece_start(pieces->items[0])->dtype].label,
                sc_dtypes[whole->start.tensor.dtype].label);
        break;
    }
}

sc_outcome sc_check_precision(const sc_facts *facts, sc_findings *out) {
    sc_arithmetic theirs = sc_trace_arithmetic(facts->ref), ours = sc_trace_arithmetic(facts->test);
    if (facts->across_precisions)
        SC_NOTE_THAT(out, "the precisions still differ, so the limits are those of %s, widened for that",
                     sc_arithmetic_label(out->arena, facts->coarsest));
    else if (sc_arithmetic_differs(theirs, ours))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "the test computes in %s and the reference in %s", sc_arithmetic_label(out->arena, ours),
                sc_arithmetic_label(out->arena, theirs));
    if (theirs.type == ours.type) check_weights(facts, out);
    if (facts->ref->in_fp32 && facts->test->in_fp32)
        SC_NOTE_THAT(
            out,
            "both programs were lifted to fp32, which hides a fault that exists only in a narrower type");
    for (int i = 0; i < 2; i++)
        SC_EACH (const char *, kernel, &(i ? facts->test : facts->ref)->stayed_narrow)
            SC_NOTE_THAT(out, "`%s` could not be lifted to fp32 in the %s, and stayed narrow", *kernel,
                         i ? "test" : "reference");
    return sc_outcome_of(out);
}
