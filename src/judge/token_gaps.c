#include "judge/token_gaps.h"

#include <math.h>

#include "align/weights/map.h"

/* Under this log-probability a token is ruled out: an fp32 probability is zero not far below, and programs
 * write a mask as any large number. */
static const double RULED_OUT = -80;

static double *log_softmax(sc_arena *scratch, const sc_tensor *logits) {
    int64_t count = sc_tensor_count(logits);
    double *values = SC_NEW(scratch, double, count), largest = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        values[i] = sc_tensor_at(logits, i);
        if (values[i] > largest) largest = values[i];
    }
    for (int64_t i = 0; i < count; i++) sum += exp(values[i] - largest);
    double shift = largest + log(sum);
    for (int64_t i = 0; i < count; i++) values[i] -= shift;
    return values;
}

double sc_log_probability(const sc_row *dense, int64_t id) {
    SC_SCRATCH(scratch);
    return id >= 0 && id < sc_tensor_count(&dense->values) ? log_softmax(scratch, &dense->values)[id] : NAN;
}

/* Logits are rounded at their own size, which their spread stands for. */
static double spread_of(const double *values, int64_t width) {
    double sum = 0, square = 0, count = 0;
    for (int64_t i = 0; i < width; i++)
        if (values[i] > RULED_OUT) sum += values[i], count++;
    for (int64_t i = 0; i < width; i++)
        if (values[i] > RULED_OUT) square += (values[i] - sum / count) * (values[i] - sum / count);
    return square > 0 ? sqrt(square / count) : 1;
}

/* `slack` is how far all of the test's may be off together. */
static sc_score_gap compare(const sc_row *ref, const sc_row *test, double slack) {
    if (!ref->values.data || !test->values.data || ref->ids.data) return (sc_score_gap){NAN, NAN, NAN};
    SC_SCRATCH(scratch);
    int64_t width = sc_tensor_count(&ref->values), cut = 0;
    const double *theirs = log_softmax(scratch, &ref->values),
                 *ours = test->ids.data ? NULL : log_softmax(scratch, &test->values);
    double sum = 0, square = 0, count = 0;
    for (int64_t i = 0, given = sc_tensor_count(&test->values); i < given; i++) {
        double id = ours ? (double)i : sc_tensor_at(&test->ids, i);
        if (!(id >= 0 && id < (double)width)) continue;
        double a = theirs[(int64_t)id], b = ours ? ours[i] : sc_tensor_at(&test->values, i);
        if ((a < RULED_OUT && b < RULED_OUT / 2) || (isnan(a) && isnan(b))) continue;
        if (a > RULED_OUT / 2 && b < RULED_OUT) {
            cut++;
        } else if (!(b < 2 * RULED_OUT)) {
            sum += b - a;
            square += (b - a) * (b - a);
            count++;
        }
    }
    if (!count) return (sc_score_gap){cut ? 1 : NAN, NAN, NAN};
    double spread = spread_of(theirs, width), offset = sum / count,
           rest = sqrt(fmax(square / count - offset * offset, 0)),
           nats = hypot(rest, fmax(fabs(offset) - slack, 0));
    return (sc_score_gap){isfinite(square) ? fmax(nats / spread, cut > 0) : INFINITY, offset, rest / spread};
}

/* A server normalises by itself, and llama.cpp adds the probabilities up one by one in fp32. Each that is
 * under the sum's last place is lost, which no twin shows. */
sc_score_gap sc_compare_scores(const sc_row *ref, const sc_row *test) {
    double terms = test->ids.data ? (double)sc_tensor_count(&ref->values) : 0;
    return compare(ref, test, terms * sc_dtypes[SC_F32].roundoff);
}

sc_score_gap sc_compare_scores_like(const sc_row *ref, const sc_row *dense, const sc_row *like) {
    if (!like->ids.data || !dense->values.data) return sc_compare_scores(ref, dense);
    SC_SCRATCH(scratch);
    const double *all = log_softmax(scratch, &dense->values);
    sc_row some = {sc_tensor_new(scratch, SC_F64, &like->ids.shape), like->ids};
    for (int64_t i = sc_tensor_count(&some.ids); i-- > 0;) {
        double id = sc_tensor_at(&some.ids, i);
        if (id >= 0 && id < (double)sc_tensor_count(&dense->values))
            ((double *)some.values.data)[i] = all[(int64_t)id];
    }
    return compare(ref, &some, 0);
}

double sc_row_error(const sc_row *ref, const sc_row *test) {
    if (!ref->values.data || !test->values.data || !sc_shape_equal(&ref->values.shape, &test->values.shape))
        return NAN;
    sc_diff diff = sc_values_measure(&(sc_values){ref->values, 1}, &(sc_values){test->values, 1});
    return sc_diff_error(&diff);
}
