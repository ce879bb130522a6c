/* Sketches locate a fault only roughly, and show no signature. */
#include "align/weights/bands.h"
#include "align/weights/sketch.h"
#include "diagnose/signatures.h"

static const double CLEAN_BAND = 0.02; /* of the mean band's squared error */

/* Such as ", in rows 512 to 1023", if nearly all of the error lies in at most half of the bands. */
static const char *wrong_lines(const sc_origin *o, const sc_whole *whole) {
    const sc_shape *shape = &whole->start.tensor.shape;
    SC_SCRATCH(scratch);
    sc_values ref, test;
    int first = -1, last = -1;
    if (o->step == SC_BANDED_STEP && sc_gradient_bands(scratch, &o->facts->reference->layout, whole, &ref) &&
        sc_gradient_bands(scratch, &o->facts->layout, whole, &test)) {
        double mean = sc_values_measure(&ref, &test).diff2 / sc_band_count(shape);
        for (int band = 0; band < sc_band_count(shape); band++) {
            sc_block row = sc_block_run(0, (int64_t)band * SC_BAND_BUCKETS, (int64_t)band * SC_BAND_BUCKETS,
                                        SC_BAND_BUCKETS);
            if (sc_map_measure(&(sc_map){&row, 1, 1}, 0, &ref, &test).diff2 < CLEAN_BAND * mean) continue;
            first = first < 0 ? band : first;
            last = band;
        }
    }
    if (first < 0 || 2 * (last + 1 - first) > sc_band_count(shape)) return "";
    const char *line = sc_band_axis(shape) ? "column" : "row";
    long long from = sc_band_first(shape, first), to = sc_band_first(shape, last + 1) - 1;
    return from == to ? sc_format(o->facts->arena, ", in %s %lld", line, from)
                      : sc_format(o->facts->arena, ", in %ss %lld to %lld", line, from, to);
}

void sc_name_by_sketches(const sc_origin *o, sc_findings *out) {
    if (o->source == SC_FROM_FORWARD) {
        const sc_site *site = &o->sites.items[o->site];
        sc_finding *finding = sc_name(o, out, sc_module_name(site->module), SC_KIND_UNEXPLAINED,
                                      "its output is the first whose sketch is wrong");
        finding->error = o->seen[o->site].error;
        finding->limit = o->seen[o->site].limit;
        SC_EACH (const sc_entry *const, entry, &site->test.items[0].entries)
            sc_add_rank(out, finding, (*entry)->rank);
    } else if (o->source == SC_FROM_LOSS) {
        sc_finding *finding = sc_name(o, out, "loss", SC_KIND_UNEXPLAINED,
                                      "the losses differ, and no sketch of an earlier output does");
        finding->error = o->at->loss.error;
        finding->limit = o->at->loss.limit;
    } else if (o->source == SC_FROM_CLIP) {
        sc_name(o, out, "grad_norm", SC_KIND_UNEXPLAINED,
                "the gradients agree while the clip is idle, and differ once it acts")
            ->next = "check that every rank clips by the norm of the whole model's gradient";
    } else if (o->multiple > 0) {
        sc_name_whole(o, out, sc_scaled_gradient(o));
    } else {
        const sc_gradient *gradient = &o->at->gradients[o->whole];
        const char *what = gradient->copies_gap > gradient->copies_limit
                               ? "the ranks' copies of its gradient disagree"
                           : sc_is_bypassed(o) ? "its gradient is the furthest off"
                                               : "its gradient is the first wrong one that backward reaches";
        what = sc_format(o->facts->arena, "%s%s", what, wrong_lines(o, sc_whole_at(o->facts, o->whole)));
        sc_name_whole(o, out, (sc_signature){SC_KIND_UNEXPLAINED, what});
    }
}
