#include "align/activations/aligned.h"

#include <math.h>
#include <stdlib.h>

#include "align/activations/relate.h"
#include "align/weights/align.h"

struct sc_aligned {
    sc_arena arena, scratch;
    const char *ref_path, *test_path, *phase;
    sc_moment moment;
    int step;
    const sc_reference *reference;
    sc_layout test;
    sc_sites sites;
    sc_relater relater;
    double tolerance;
    sc_ids items; /* wholes, or sites */
    sc_text listing;
};

static bool of_activations(const sc_aligned *self) {
    return self->moment == SC_AT_FORWARD || self->moment == SC_AT_BACKWARD;
}

static void list(sc_aligned *self, size_t item, const char *name, const sc_shape *shape) {
    SC_PUSH(&self->arena, &self->items, (int)item);
    sc_json_open(&self->listing, NULL, '{');
    sc_json_put_string(&self->listing, "name", name);
    sc_json_put_integers(&self->listing, "shape", shape->size, (size_t)shape->axes);
    sc_json_close(&self->listing, '}');
}

static void list_parameters(sc_aligned *self) {
    SC_EACH (const sc_whole, whole, &self->reference->wholes) {
        if (self->moment == SC_AT_START ||
            sc_whole_parts(&self->scratch, &self->reference->layout, whole->index, self->moment, self->step)
                .count)
            list(self, (size_t)whole->index, whole->name, &whole->start.tensor.shape);
        sc_arena_free(&self->scratch);
    }
}

/* Every site is related once, in order, since later ones use what earlier ones teach. */
static void list_activations(sc_aligned *self, const sc_trace *ref, const sc_trace *test) {
    uint64_t *data_keys = SC_NEW(&self->arena, uint64_t, test->world);
    for (int rank = 0; rank < test->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(test, rank, self->step)->entries)
            if (entry->moment == SC_AT_INPUT) data_keys[rank] += entry->hash;
    /* Between rounding and a fault. It only picks a relation, and judges nothing. */
    self->tolerance = sqrt(sc_dtypes[sc_coarser(sc_trace_compute(ref), sc_trace_compute(test))].roundoff);
    self->sites = sc_sites_of(&self->arena, self->reference, NULL, &self->test, self->step);
    self->relater =
        (sc_relater){&self->arena, &self->scratch, self->reference, &self->test, self->step, data_keys};
    for (size_t i = 0; i < self->sites.count; i++) {
        const sc_site *site = &self->sites.items[i];
        if (!site->test.count) continue;
        sc_relation relation = sc_relate(&self->relater, site, self->tolerance);
        if (site->output && site->backward == (self->moment == SC_AT_BACKWARD) && relation.ref.count)
            list(self, i, sc_module_name(site->module),
                 &(sc_shape){2, {relation.ref.count, relation.ref.width}});
        sc_arena_free(&self->scratch);
    }
}

static sc_status choose_moment(sc_aligned *self, int steps, sc_error *err) {
    static const struct {
        const char *phase;
        sc_moment moment;
    } phases[] = {{"init", SC_AT_START},
                  {"forward", SC_AT_FORWARD},
                  {"backward", SC_AT_BACKWARD},
                  {"grad", SC_AT_GRAD},
                  {"update", SC_AT_WEIGHT}};
    if (self->step < 1 || self->step > SC_MAX(steps, 1))
        return sc_refuse(err, "steps count from 1", "there is no step %d: the traces share %d", self->step,
                         steps);
    for (size_t i = 0; i < SC_COUNT(phases); i++) {
        if (!sc_equal(phases[i].phase, self->phase)) continue;
        self->moment = phases[i].moment;
        self->step +=
            self->moment == SC_AT_WEIGHT; /* an update shows in the weights that the next step reads */
        return SC_OK;
    }
    return sc_refuse(err, "name init, forward, backward, grad or update", "there is no phase `%s`",
                     self->phase);
}

static sc_status align(void *context, sc_error *err) {
    sc_aligned *self = context;
    sc_trace *ref = NULL, *test = NULL;
    SC_TRY(sc_trace_open(&self->arena, self->ref_path, &ref, err));
    SC_TRY(sc_trace_open(&self->arena, self->test_path, &test, err));
    if (ref->sketched || test->sketched)
        return sc_fail_at(err, SC_ERR_USAGE, ref->sketched ? ref->folder : test->folder,
                          "record with `--trace full`", "this trace holds sketches, not tensors");
    SC_TRY(choose_moment(self, SC_MIN(ref->steps, test->steps), err));
    SC_TRY(sc_trace_verify(ref, err));
    SC_TRY(sc_trace_verify(test, err));
    self->reference = sc_reference_build(&self->arena, ref);
    self->test = sc_align(&self->arena, self->reference, test, 0);
    sc_json_open(&self->listing, NULL, '[');
    if (of_activations(self))
        list_activations(self, ref, test);
    else
        list_parameters(self);
    sc_json_close(&self->listing, ']');
    return SC_OK;
}

sc_status sc_aligned_open(const char *ref, const char *test, const char *phase, int step, sc_aligned **out,
                          sc_error *err) {
    sc_aligned *self = malloc(sizeof *self);
    if (!self) return sc_fail(err, SC_ERR_MEMORY, NULL, "out of memory");
    *self = (sc_aligned){
        .ref_path = ref, .test_path = test, .phase = phase, .step = step, .listing = {.arena = &self->arena}};
    sc_status status = sc_guard(align, self, err);
    if (status != SC_OK) sc_aligned_free(self);
    *out = status == SC_OK ? self : NULL;
    return status;
}

const char *sc_aligned_listing(const sc_aligned *aligned) { return sc_text_string(&aligned->listing); }

static void read_parameter(sc_aligned *self, const sc_layout *layout, const sc_whole *whole, double *out) {
    sc_parts parts = sc_whole_parts(&self->scratch, layout, whole->index, self->moment, self->step);
    sc_values values = {0};
    const uint8_t *mask = NULL;
    bool found = sc_parts_join(&self->scratch, &parts, whole->index, &whole->start.tensor.shape, &values);
    sc_parts_cover(&self->scratch, &parts, whole, &mask);
    for (int64_t i = 0; i < sc_whole_count(whole); i++)
        out[i] = found && (mask[i / 8] >> (i % 8) & 1) ? values.scale * sc_tensor_at(&values.tensor, i) : NAN;
}

static void read_activation(sc_aligned *self, const sc_site *site, double *ref, double *test) {
    const sc_relation relation = sc_relate(&self->relater, site, self->tolerance);
    int64_t width = relation.ref.width;
    for (int64_t i = 0; i < relation.ref.count * width; i++) {
        ref[i] = sc_row_value(&relation.ref, i / width, i % width);
        test[i] = NAN;
    }
    for (size_t i = relation.overlays.count; i-- > 0;) {
        const sc_overlay *overlay = &relation.overlays.items[i];
        for (int64_t row = 0; overlay->row_map && row < overlay->rows.count; row++)
            SC_EACH (const sc_block, block, &overlay->columns)
                for (int64_t j = 0; j < block->columns; j++)
                    test[overlay->row_map[row] * width + block->at + j] =
                        sc_row_value(&overlay->rows, row, block->first + j);
    }
}

typedef struct {
    sc_aligned *aligned;
    int item;
    double *ref, *test;
} reading;

static sc_status read_item(void *context, sc_error *err) {
    (void)err;
    const reading *wanted = context;
    sc_aligned *self = wanted->aligned;
    if (of_activations(self)) {
        read_activation(self, &self->sites.items[wanted->item], wanted->ref, wanted->test);
    } else {
        read_parameter(self, &self->reference->layout, &self->reference->wholes.items[wanted->item],
                       wanted->ref);
        read_parameter(self, &self->test, &self->reference->wholes.items[wanted->item], wanted->test);
    }
    return SC_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): they are written through `reading` */
sc_status sc_aligned_read(sc_aligned *aligned, size_t item, double *ref, double *test, sc_error *err) {
    if (item >= aligned->items.count) return sc_fail(err, SC_ERR_USAGE, NULL, "there is no item %zu", item);
    sc_status status = sc_guard(read_item, &(reading){aligned, aligned->items.items[item], ref, test}, err);
    sc_arena_free(&aligned->scratch);
    return status;
}

void sc_aligned_free(sc_aligned *aligned) {
    if (!aligned) return;
    sc_arena_free(&aligned->scratch);
    sc_arena_free(&aligned->arena);
    free(aligned);
}
