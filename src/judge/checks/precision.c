/* Do the runs compute in the same types, and keep their weights in the same? */
#include "judge/checks/check.h"

sc_outcome sc_check_precision(const sc_facts *facts, sc_findings *out) {
    sc_dtype theirs = sc_trace_compute(facts->ref), ours = sc_trace_compute(facts->test);

    if (theirs != ours)
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "the test computes in %s and the reference in %s", sc_dtypes[ours].label,
                sc_dtypes[theirs].label);
    else if (sc_uses_tf32(facts->ref) != sc_uses_tf32(facts->test))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "only the %s multiplies in TF32", sc_uses_tf32(facts->ref) ? "reference" : "test");
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
        if (theirs != ours || !whole->used || !pieces->count ||
            sc_piece_start(pieces->items[0])->dtype == whole->start.tensor.dtype)
            continue;
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_MASTER_PRECISION, whole->name, 1, SC_PHASE_INIT,
                "it is kept in %s in the test and in %s in the reference",
                sc_dtypes[sc_piece_start(pieces->items[0])->dtype].label,
                sc_dtypes[whole->start.tensor.dtype].label);
        break;
    }
    return sc_outcome_of(out);
}
