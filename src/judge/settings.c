#include "judge/settings.h"

#include <math.h>

#include "align/activations/sites.h"

static const double SAME_NUMBER = 0x1p-22, /* one of the two may have been an fp32 */
    SAME_LOGARITHM = 1e-6;

const sc_optimizer_group *sc_group_of(const sc_piece *piece, int step) {
    if (step < 1 || (size_t)step > piece->record->steps.count) return NULL;
    SC_EACH (const sc_optimizer_group, group, &piece->record->steps.items[step - 1].groups)
        SC_EACH (const int, id, &group->parameters)
            if (*id == piece->parameter->id) return group;
    return NULL;
}

const sc_optimizer_group *sc_group_of_whole(const sc_layout *layout, int whole, int step) {
    SC_EACH (sc_piece *const, piece, &layout->by_whole[whole])
        if (sc_group_of(*piece, step)) return sc_group_of(*piece, step);
    return NULL;
}

static const char *first_word_in(const char *name, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcasestr(name, words[i])) return words[i];
    return NULL;
}

static const char *const element_wise[] = {"adamax",  "nadam",   "radam",    "adam", "sgd",
                                           "rmsprop", "adagrad", "adadelta", "lion"};

/* A class may name two rules, as MuonWithAuxAdam and GaLoreAdamW do. Then the one that needs more counts,
 * unless the group says that it does not use it. */
sc_update_rule sc_rule_of(const sc_optimizer_group *group) {
    static const char *const by_matrix[] = {"lamb",   "lars",   "shampoo",   "soap",     "adafactor",
                                            "galore", "apollo", "adam_mini", "novograd", "adamp"};
    const char *name = group->class_name;
    const sc_json *uses_muon = sc_json_get(group->settings, "use_muon");
    if (uses_muon ? uses_muon->number != 0
                  : strcasestr(name, "muon") || sc_json_get(group->settings, "ns_steps"))
        return SC_RULE_MUON;
    return first_word_in(name, element_wise, SC_COUNT(element_wise)) &&
                   !first_word_in(name, by_matrix, SC_COUNT(by_matrix))
               ? SC_RULE_ELEMENT_WISE
               : SC_RULE_MATRIX;
}

const char *sc_element_wise_family(const sc_optimizer_group *group) {
    return sc_rule_of(group) == SC_RULE_ELEMENT_WISE
               ? first_word_in(group->class_name, element_wise, SC_COUNT(element_wise))
               : NULL;
}

bool sc_settings_equal(const sc_json *a, const sc_json *b) {
    if (!a || !b) return a == b;
    bool numbers = (a->type == SC_JSON_NUMBER || a->type == SC_JSON_BOOL) &&
                   (b->type == SC_JSON_NUMBER || b->type == SC_JSON_BOOL);
    if (numbers)
        return a->number == b->number || fabs(a->number - b->number) <= SAME_NUMBER * fabs(a->number);
    if (a->type != b->type || a->count != b->count) return false;
    for (const sc_json *x = a->first, *y = b->first; x; x = x->next, y = y->next)
        if (!sc_settings_equal(x, y)) return false;
    return a->type != SC_JSON_STRING || sc_equal(a->text, b->text);
}

bool sc_same_kernel(const sc_optimizer_group *a, const sc_optimizer_group *b) {
    return sc_equal(a->class_name, b->class_name) && a->dtype == b->dtype &&
           sc_settings_equal(sc_json_get(a->settings, "fused"), sc_json_get(b->settings, "fused")) &&
           sc_settings_equal(sc_json_get(a->settings, "foreach"), sc_json_get(b->settings, "foreach"));
}

bool sc_is_optimizer_setting(const sc_json *setting) {
    /* Programs keep their own notes in a group, such as a name or a schedule's peak, so only known keys
     * count. */
    static const char *const keys[] = {"lr",
                                       "betas",
                                       "beta1",
                                       "beta2",
                                       "eps",
                                       "weight_decay",
                                       "momentum",
                                       "dampening",
                                       "nesterov",
                                       "amsgrad",
                                       "maximize",
                                       "alpha",
                                       "centered",
                                       "rho",
                                       "lr_decay",
                                       "bias_correction",
                                       "decoupled_weight_decay",
                                       "momentum_decay",
                                       "ns_steps",
                                       "beta2_decay",
                                       "max_grad_norm"};
    for (size_t i = 0; i < SC_COUNT(keys); i++)
        if (sc_equal(setting->key, keys[i])) return true;
    return false;
}

const char *sc_setting_difference(sc_arena *arena, const sc_json *theirs, const sc_json *ours) {
    sc_text text = {.arena = arena};
    sc_text_printf(&text, "`%s` is ", theirs->key);
    for (int side = 0; side < 2; side++) {
        const sc_json *value = side ? theirs : ours;
        sc_text shown = {.arena = arena};
        if (value->type == SC_JSON_NUMBER)
            sc_text_printf(&shown, "%.7g", value->number);
        else
            sc_json_put_value(&shown, NULL, value);
        sc_text_printf(&text, "%s in the %s", shown.data, side ? "reference" : "test and ");
    }
    return text.data;
}

/* A value that is the reference's times or over the number of shards, or its root, was computed from the
 * layout: it is either right or the bug, and no choice of the user's. */
static bool follows_layout(const sc_json *theirs, const sc_json *ours, int worlds) {
    if (theirs->type != SC_JSON_NUMBER || ours->type != SC_JSON_NUMBER || strstr(theirs->key, "eps") ||
        strstr(theirs->key, "drop") || sc_equal(theirs->key, "p"))
        return false;
    double ratio = fabs(log(ours->number / theirs->number));
    for (int n = 2; n <= worlds; n++)
        if (worlds % n == 0 &&
            (fabs(ratio - log(n)) < SAME_LOGARITHM || fabs(2 * ratio - log(n)) < SAME_LOGARITHM))
            return true;
    return false;
}

static void compare_modules(sc_arena *arena, const sc_module *ref, const sc_module *test, int rank,
                            int worlds, sc_module_differences *out) {
    SC_JSON_EACH (theirs, ref->settings) {
        const sc_json *ours = sc_json_get(test->settings, theirs->key);
        if (ours && !sc_settings_equal(theirs, ours) &&
            (sc_equal(theirs->key, "num_heads") || !follows_layout(theirs, ours, worlds)))
            SC_PUSH(arena, out, (sc_module_difference){ref, test, theirs, ours, rank});
    }
}

sc_module_differences sc_differing_modules(sc_arena *arena, const sc_reference *reference,
                                           const sc_layout *test) {
    const sc_trace *ref = reference->layout.trace;
    sc_table by_key = {0};
    sc_module_differences differences = {0};
    for (int rank = 0; rank < ref->world; rank++) {
        const sc_identity *identities = sc_identities(arena, &reference->layout, rank);
        SC_EACH (const sc_module, module, &ref->ranks[rank].modules)
            SC_EACH (const uint64_t, key, &identities[module->id].keys) {
                if (sc_json_first(module->settings) && !sc_table_get(&by_key, *key))
                    sc_table_put(arena, &by_key, *key, (void *)module);
            }
    }
    for (int rank = 0; rank < test->trace->world; rank++) {
        SC_SCRATCH(scratch);
        const sc_identity *identities = sc_identities(scratch, test, rank);
        SC_EACH (const sc_module, module, &test->trace->ranks[rank].modules) {
            const sc_module *match = NULL;
            SC_EACH (const uint64_t, key, &identities[module->id].keys)
                match = match ? match : sc_table_get(&by_key, *key);
            if (match)
                compare_modules(arena, match, module, rank, test->trace->world * ref->world, &differences);
        }
    }
    return differences;
}

const sc_json *sc_loss_settings(const sc_trace *trace) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, 1)->entries)
            if (entry->moment == SC_AT_LABEL && sc_entry_counts(trace, entry, false)) return entry->settings;
    return NULL;
}
