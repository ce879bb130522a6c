/* A fused weight is several in one. In a narrow type, the noise of its strongest part can hide a fault in a
 * faint one: while attention is nearly even, the values' gradient dwarfs the queries' and the keys'. */
#include "align/weights/bands.h"
#include "judge/checks/check.h"

enum {
    FAINT_SHARE = 16,   /* a faint band holds less than the mean band's square over this */
    FAINT_BANDS = 4,    /* and at least one band in so many must be faint */
    FEWEST_VALUES = 256 /* for a factor that noise does not decide */
};

static sc_diff measure_band(const sc_whole *whole, int band, const sc_values *ref, const sc_values *other) {
    const sc_shape *shape = &ref->tensor.shape;
    int64_t width = shape->size[1], first = whole->sketched ? band : sc_band_first(shape, band),
            count = whole->sketched ? 1 : sc_band_first(shape, band + 1) - first;
    sc_block block = sc_band_axis(shape) && !whole->sketched
                         ? (sc_block){whole->index, shape->size[0], count, first, width, first, width, 1}
                         : sc_block_run(whole->index, first * width, first * width, count * width);
    return sc_map_measure(&(sc_map){&block, 1, 1}, whole->index, ref, other);
}

/* A gradient's values, or the sketches of its bands. */
static bool join(sc_arena *scratch, const sc_layout *layout, const sc_whole *whole, sc_values *out) {
    if (whole->sketched) return sc_gradient_bands(scratch, layout, whole, out);
    sc_parts parts = sc_whole_parts(scratch, layout, whole->index, SC_AT_GRAD, SC_BANDED_STEP);
    SC_EACH (const sc_part, part, &parts)
        if (part->values.sketch || part->values.stored || part->values.scale != parts.items[0].values.scale)
            return false;
    return sc_parts_cover(scratch, &parts, whole, NULL) == sc_whole_count(whole) &&
           sc_parts_join(scratch, &parts, whole->index, &whole->start.tensor.shape, out);
}

/* Only the error along the reference counts: noise, however lumpy, has little of that. */
static bool check_whole(const sc_facts *facts, sc_findings *out, const sc_whole *whole) {
    SC_SCRATCH(scratch);
    const sc_step_facts *at = &facts->at[SC_BANDED_STEP];
    const sc_gradient *gradient = &at->gradients[whole->index];
    int bands = sc_band_count(&whole->start.tensor.shape), count = 0, faint[SC_MOST_BANDS];
    sc_values ref, twin, test;
    if (!join(scratch, &facts->reference->layout, whole, &ref)) return true;
    for (int band = 0; band < bands; band++)
        if (FAINT_SHARE * bands * measure_band(whole, band, &ref, &ref).ref2 <
            gradient->size * gradient->size)
            faint[count++] = band;
    if (FAINT_BANDS * count < bands || !join(scratch, at->twin, whole, &twin) ||
        !join(scratch, &facts->layout, whole, &test))
        return true;
    sc_diff noise = {0}, error = {0};
    for (int i = 0; i < count; i++) {
        sc_diff of_twin = measure_band(whole, faint[i], &ref, &twin),
                of_test = measure_band(whole, faint[i], &ref, &test);
        sc_diff_add(&noise, &of_twin);
        sc_diff_add(&error, &of_test);
    }
    double factor = sc_diff_scale(&error),
           limit = sc_faint_part_limit(facts->arithmetic, fmax(facts->twin_scale * sc_diff_error(&noise),
                                                               gradient->noise / gradient->size));
    if (error.count < FEWEST_VALUES || !(fabs(factor - 1) > limit)) return true;
    sc_finding *finding =
        sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, whole->name, SC_BANDED_STEP, SC_PHASE_GRAD,
                "the faint %s of its gradient are %.3g times the reference's",
                sc_band_axis(&whole->start.tensor.shape) ? "columns" : "rows", factor);
    finding->error = fabs(factor - 1);
    finding->limit = limit;
    finding->scope.phases |= SC_IN(FORWARD);
    finding->next = "compare the code that reads this part of the output: in a fused attention weight, the "
                    "scale and positions of the queries and keys. A check in fp32 places it more closely";
    sc_add_holders(facts, out, finding, whole->index);
    return false;
}

/* Such a fault is there from the start, so one step is enough. */
sc_outcome sc_check_faint_parts(const sc_facts *facts, sc_findings *out) {
    const sc_step_facts *at = &facts->at[SC_BANDED_STEP];
    if (!facts->arithmetic->narrow || !facts->compared_steps || !at->twin || at->wrong_gradients ||
        at->wrong_factor || at->loss.wrong)
        return SC_NOT_TESTED;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        /* Not in a vocabulary, whose faint rows all share the rounding of one probability. */
        if (!whole->used || whole->table || whole->start.tensor.shape.axes != 2 ||
            !at->gradients[whole->index].testable)
            continue;
        if (!check_whole(facts, out, whole)) return SC_FAILED;
    }
    return SC_PASSED;
}
