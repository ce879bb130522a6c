/* A fused weight is several in one. In a narrow type, the noise of its strongest part can hide a fault in a
 * faint one: while attention is nearly even, the values' gradient dwarfs the queries' and the keys'. */
#include <math.h>

#include "align/place.h"
#include "judge/trial.h"

enum { MOST_BANDS = 192, FEWEST_VALUES = 256 };

static sc_diff measure_band(const sc_whole *whole, int axis, int band, int bands, const sc_values *ref,
                            const sc_values *other) {
    const int64_t *size = whole->start.tensor.shape.size;
    int64_t first = size[axis] * band / bands, count = size[axis] * (band + 1) / bands - first;
    sc_block block = axis ? (sc_block){whole->index, size[0], count, first, size[1], first, size[1], 1}
                          : sc_block_run(whole->index, first * size[1], first * size[1], count * size[1]);
    return sc_map_measure(&(sc_map){&block, 1, 1}, whole->index, ref, other);
}

static bool join(sc_arena *scratch, const sc_layout *layout, const sc_whole *whole, int step,
                 sc_values *out) {
    sc_parts parts = sc_whole_parts(scratch, layout, whole->index, SC_AT_GRAD, step);
    SC_EACH (const sc_part, part, &parts)
        if (part->values.sketch || part->values.stored || part->values.scale != parts.items[0].values.scale)
            return false;
    return sc_parts_cover(scratch, &parts, whole, NULL) == sc_whole_count(whole) &&
           sc_parts_join(scratch, &parts, whole->index, &whole->start.tensor.shape, out);
}

/* Only the error along the reference counts: noise, however lumpy, has little of that. */
static bool check_axis(sc_trial *trial, int step, const sc_whole *whole, int axis, sc_arena *scratch) {
    const sc_step_evidence *evidence = &trial->evidence[step];
    const sc_gradient *gradient = &evidence->gradients[whole->index];
    int bands = (int)SC_MIN(whole->start.tensor.shape.size[axis], MOST_BANDS), count = 0, faint[MOST_BANDS];
    sc_values ref, twin, test;
    if (!join(scratch, &trial->reference->layout, whole, step, &ref)) return true;
    for (int band = 0; band < bands; band++)
        if (16 * bands * measure_band(whole, axis, band, bands, &ref, &ref).ref2 <
            gradient->size * gradient->size)
            faint[count++] = band;
    if (4 * count < bands || !join(scratch, evidence->twin, whole, step, &twin) ||
        !join(scratch, &trial->layout, whole, step, &test))
        return true;
    sc_diff noise = {0}, error = {0};
    for (int i = 0; i < count; i++) {
        sc_diff of_twin = measure_band(whole, axis, faint[i], bands, &ref, &twin),
                of_test = measure_band(whole, axis, faint[i], bands, &ref, &test);
        sc_diff_add(&noise, &of_twin);
        sc_diff_add(&error, &of_test);
    }
    double factor = sc_diff_scale(&error),
           limit = 2 * trial->limits.ratio * fmax(sc_diff_error(&noise), gradient->noise / gradient->size) *
                   hypot(1, evidence->weight_noise);
    if (error.count < FEWEST_VALUES || !(fabs(factor - 1) > limit)) return true;
    sc_finding *finding = SC_FIND(trial, SC_FAILURE, "unexplained", whole->name, step, SC_PHASE_GRAD,
                                  "the faint %s of its gradient are %.3g times the reference's",
                                  axis ? "columns" : "rows", factor);
    finding->error = fabs(factor - 1);
    finding->limit = limit;
    finding->next = "compare the code that reads this part of the output: in a fused attention weight, the "
                    "scale and positions of the queries and keys. A check in fp32 places it more closely";
    sc_finding_add_holders(trial, finding, whole->index);
    return false;
}

/* Not in a vocabulary, whose faint rows all share the rounding of one probability. */
bool sc_check_faint_parts(sc_trial *trial, int step) {
    bool well = true;
    if (trial->limits.unit < 1e-6 || !trial->evidence[step].twin) return true;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        const sc_shape *shape = &whole->start.tensor.shape;
        if (!well || !whole->used || whole->table || whole->sketched || shape->axes != 2 ||
            !trial->evidence[step].gradients[whole->index].telling)
            continue;
        sc_arena scratch = {0};
        well = check_axis(trial, step, whole, shape->size[1] > shape->size[0], &scratch);
        sc_arena_free(&scratch);
    }
    return well;
}
