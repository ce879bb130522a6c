/* Each segment is judged against the reference's same steps, so each may have a layout of its own. */
#include "check/seams.h"

static sc_status part_of(sc_arena *arena, const sc_trace *whole, const sc_trace *segment,
                         const sc_trace **out, sc_error *err) {
    sc_trace *part = SC_COPY(arena, whole, 1);
    if (segment->seam.after) SC_TRY(sc_reference_after(arena, whole, segment->seam.after, &part, err));
    if (segment->seam.next && segment->steps < part->steps) {
        part->steps = segment->steps;
        part->bypassed_step = part->bypass_follows = 0;
    }
    *out = part;
    return SC_OK;
}

static sc_status judge_segment(sc_runs runs, const sc_trace *segment, const sc_trace *its_twin,
                               sc_verdict **out, sc_follow_up *asks, sc_error *err) {
    SC_SCRATCH(scratch);
    const sc_trace **twins = SC_NEW(scratch, const sc_trace *, runs.twin_count);
    SC_TRY(part_of(scratch, runs.ref, segment, &runs.ref, err));
    for (size_t i = 0; i < runs.twin_count; i++)
        SC_TRY(part_of(scratch, runs.twins[i], segment, &twins[i], err));
    runs.twins = twins;
    runs.test = segment;
    runs.test_twin = its_twin;
    if (segment->seam.after) runs.unpinned = NULL;
    return sc_judge_traces(&runs, out, asks, err);
}

/* Puts the evidence of the steps before a seam in front of a verdict's own. */
static void prepend(sc_verdict *verdict, const sc_verdict *earlier, int64_t seam_step) {
    sc_verdict own = *verdict;
    sc_arena *arena = &verdict->arena;
    verdict->curve = (__typeof__(own.curve)){0};
    verdict->readings = (__typeof__(own.readings)){0};
    SC_EACH (const sc_curve_point, point, &earlier->curve)
        if (point->step <= seam_step) SC_PUSH(arena, &verdict->curve, *point);
    SC_EACH (const sc_curve_point, point, &own.curve) SC_PUSH(arena, &verdict->curve, *point);
    SC_EACH (const sc_reading, reading, &earlier->readings) {
        if (reading->step > seam_step) continue;
        SC_PUSH(arena, &verdict->readings, *reading);
        verdict->readings.items[verdict->readings.count - 1].tensor = sc_strdup(arena, reading->tensor);
    }
    SC_EACH (const sc_reading, reading, &own.readings) SC_PUSH(arena, &verdict->readings, *reading);
    SC_EACH (const sc_fact, fact, &earlier->facts)
        if (sc_equal(fact->label, "seam")) sc_verdict_fact(verdict, "seam", "%s", fact->text);
}

/* What was lost at the seam makes the jobs differ too, and is not said twice. */
static void drop_echoes(sc_findings *findings) {
    unsigned phases = 0;
    size_t kept = 0;
    SC_EACH (const sc_finding, finding, findings) {
        if (finding->answer == SC_BUG) phases |= 1U << finding->phase;
        if (finding->kind == SC_KIND_RESUME_RANDOM_STATE) phases |= SC_IN(FORWARD) | SC_IN(LOSS);
        if (finding->answer != SC_SETUP || !(phases >> finding->phase & 1))
            findings->items[kept++] = *finding;
    }
    findings->count = kept;
}

static void describe(sc_verdict *verdict, const sc_trace *segment) {
    int from = segment->seam.before->world, to = segment->world;
    const sc_finding *first = verdict->findings.items;
    sc_verdict_fact(
        verdict, "seam", "the test resumes after step %lld%s; the steps until then agree",
        (long long)segment->lead_in,
        from == to ? ""
                   : sc_format(&verdict->arena, ", from %d rank%s to %d", from, from == 1 ? "" : "s", to));
    if (verdict->answer == SC_BUG && sc_starts_with(sc_kind_name(first->kind), "resume_")) {
        drop_echoes(&verdict->findings);
        verdict->summary = sc_format(
            &verdict->arena, "the test resumes wrongly after step %lld%s: %s", (long long)segment->lead_in,
            first->phase == SC_PHASE_INIT ? sc_format(&verdict->arena, ", at `%s`", first->tensor) : "",
            first->what);
    }
    if (verdict->answer == SC_ROUNDING && segment->steps == 1 && !segment->seam.next)
        sc_verdict_note(verdict,
                        "only one step follows the seam: one more would test the schedule's next value");
}

sc_status sc_judge_segments(const sc_runs *runs, sc_verdict **out, sc_follow_up *follow_up, sc_error *err) {
    if (!runs->test->seam.next) return sc_judge_traces(runs, out, follow_up, err);
    sc_runs own = *runs;
    sc_follow_up asks = {.agreed = true}, kept = {0};
    *out = NULL;
    for (const sc_trace *segment = runs->test, *twin = runs->test_twin; segment && asks.agreed;
         segment = segment->seam.next, twin = twin ? twin->seam.next : NULL) {
        sc_verdict *verdict = NULL;
        sc_status status = judge_segment(own, segment, twin, &verdict, &asks, err);
        if (status != SC_OK) {
            sc_verdict_free(*out);
            *out = NULL;
            return status;
        }
        own.seam_drift = asks.seam_drift;
        if (*out && (*out)->answer != SC_ROUNDING && verdict->answer == SC_ROUNDING) {
            sc_verdict_free(verdict); /* the earlier steps' doubt stands */
            continue;
        }
        if (*out) prepend(verdict, *out, segment->lead_in);
        if (*out) describe(verdict, segment);
        sc_verdict_free(*out);
        *out = verdict;
        kept = asks;
    }
    if (follow_up) *follow_up = kept;
    return SC_OK;
}
