/* The first layer in which the first wrong token is wrong, and is not only held another way. */
#include "judge/tokens.h"

#include "align/weights/map.h"

static const double CLEAN_SHARE = 0.5; /* of its limit: a layer within this is surely right */

static sc_row sorted(sc_arena *scratch, sc_row row) {
    sc_tensor copy = sc_tensor_new(scratch, SC_F64, &row.values.shape);
    for (int64_t i = sc_tensor_count(&copy); i-- > 0;)
        ((double *)copy.data)[i] = sc_tensor_at(&row.values, i);
    sc_median(copy.data, (size_t)sc_tensor_count(&copy));
    return (sc_row){copy};
}

/* Any two rows of many values from one distribution are alike once sorted, but not within rounding. */
bool sc_is_permuted(const sc_token_facts *all, const sc_layer *layer, int prefix) {
    SC_SCRATCH(scratch);
    sc_token_gap gap = sc_gap_at(all, layer, prefix);
    if (!layer->ref || !sc_gap_is_wrong(gap) || !isfinite(gap.error)) return false;
    sc_row ref = sorted(scratch, sc_first_row(all->ref, layer->ref, prefix)),
           test = sorted(scratch, sc_row_at(all->test, layer->test, gap.place));
    return sc_row_error(&ref, &test) <= fmin(gap.limit, layer->limit) * CLEAN_SHARE;
}

/* The output of the nearest module around a layer's that the reference called. */
static const sc_layer *enclosing(const sc_token_facts *all, const sc_layer *layer) {
    const sc_module *modules = layer->ref->record->modules.items;
    for (int up = layer->ref->module->parent; up >= 0; up = modules[up].parent) {
        const sc_layer *outer = sc_layer_of(all, &modules[up], 1, true);
        if (outer) return outer;
    }
    return NULL;
}

static bool is_clean(const sc_token_facts *all, const sc_layer *layer) {
    sc_token_gap gap = sc_gap_at(all, layer, all->wrong);
    return gap.error <= CLEAN_SHARE * gap.limit && !(layer->ref->returned && all->proof == &all->scores);
}

/* As a table of rotary angles: a run may count all its positions from elsewhere. */
static bool reads_no_weights(const sc_layer *layer) {
    const sc_module *module = layer->ref->module;
    SC_EACH (const sc_module, other, &layer->ref->record->modules)
        if (other->parent == module->id) return false;
    return !module->parameters.count && layer->ref->record->parameters.count && module->parent >= 0 &&
           layer->ref->record->modules.items[module->parent].parent <= 0 && layer->ref->output;
}

static bool is_forgiven(const sc_token_facts *all, const sc_layer *layer) {
    if (layer->decides || layer->places) return false;
    if (reads_no_weights(layer) || sc_is_permuted(all, layer, all->wrong)) return true;
    const sc_layer *outer = layer->ref->output ? NULL : sc_layer_of(all, layer->ref->module, 1, true);
    for (outer = outer ? outer : enclosing(all, layer); outer; outer = enclosing(all, outer))
        if (is_clean(all, outer)) return true;
    return false;
}

const sc_layer *sc_first_wrong_layer(const sc_token_facts *all) {
    const sc_layer *unseen = NULL; /* the first since the last that was right */
    bool any_right = false;
    SC_EACH (const sc_layer, layer, &all->layers) {
        sc_token_gap gap = sc_gap_at(all, layer, all->wrong);
        /* A fault may stay within a layer's limit in this token, and not in others. */
        if (sc_gap_is_right(gap) && !layer->places && !(layer->decides && layer->wrong)) {
            any_right = true;
            unseen = NULL;
        } else if (gap.place && !is_forgiven(all, layer)) {
            return unseen && layer->ref->returned ? unseen : layer;
        } else if (!layer->test && !unseen && any_right && !layer->ref->returned &&
                   !reads_no_weights(layer)) {
            unseen = layer;
        }
    }
    return unseen ? unseen : all->proof;
}

const char *sc_origin_maker(const sc_token_facts *all) {
    const sc_layer *layer = all->origin;
    if (!layer->ref || layer->ref->returned) return layer->name;
    const sc_layer *input = sc_layer_of(all, layer->ref->module, layer->ref->call, false);
    bool came_in = !layer->ref->output ||
                   (input && input->wrong && (layer->decides || layer->places || !is_clean(all, input)) &&
                    !sc_is_permuted(all, input, all->wrong));
    const sc_layer *outer = came_in ? enclosing(all, layer) : NULL;
    return outer && outer->ref->module->parent >= 0 ? outer->name : layer->name;
}
