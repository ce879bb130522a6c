#include "judge/settings.h"

#include <math.h>

#include "align/activations/sites.h"
#include "judge/trial.h"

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

/* The rule behind a class: FusedAdam, DeepSpeedCPUAdam and AdamW are all Adam. NULL if it is not
 * element-wise. */
static const char *rule_of(const sc_optimizer_group *group) {
    static const char *const rules[] = {"adamax",  "nadam",   "radam",    "adam", "sgd",
                                        "rmsprop", "adagrad", "adadelta", "lion"};
    for (size_t i = 0; i < SC_COUNT(rules); i++)
        if (strcasestr(group->class_name, rules[i])) return rules[i];
    return NULL;
}

bool sc_is_element_wise(const sc_optimizer_group *group) { return rule_of(group) != NULL; }

bool sc_settings_equal(const sc_json *a, const sc_json *b) {
    if (!a || !b) return a == b;
    bool numbers = (a->type == SC_JSON_NUMBER || a->type == SC_JSON_BOOL) &&
                   (b->type == SC_JSON_NUMBER || b->type == SC_JSON_BOOL);
    if (numbers)
        return a->number == b->number ||
               fabs(a->number - b->number) <= 0x1p-22 * fabs(a->number); /* one may have been an fp32 */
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

static const char *shown(sc_arena *arena, const sc_json *value) {
    sc_text text = {.arena = arena};
    if (value->type == SC_JSON_NUMBER)
        sc_text_printf(&text, "%.7g", value->number);
    else
        sc_json_put_value(&text, NULL, value);
    return text.data;
}

static void report_setting(sc_trial *trial, sc_kind kind, const char *tensor, int step, sc_phase phase,
                           const char *owner, const sc_json *theirs, const sc_json *ours) {
    sc_finding *finding = SC_FIND(trial, SC_DIFFERENCE, kind, tensor, step, phase,
                                  "%s `%s` is %s in the test and %s in the reference", owner, theirs->key,
                                  shown(trial->arena, ours), shown(trial->arena, theirs));
    if ((kind == SC_KIND_HIDDEN_DEFAULT))
        finding->next =
            sc_format(&trial->verdict->arena, "give `%s` the same value in both runs", theirs->key);
}

static sc_kind kind_of_optimizer_setting(const sc_trial *trial, const sc_json *theirs, const sc_json *ours,
                                         const sc_piece *piece, const sc_whole *whole) {
    if (sc_equal(theirs->key, "weight_decay") && (theirs->number == 0 || ours->number == 0))
        return SC_KIND_WEIGHT_DECAY_GROUPS;
    if (!sc_equal(theirs->key, "lr") || trial->steps < 2 || trial->test->world == trial->ref->world)
        return SC_KIND_HIDDEN_DEFAULT;
    const sc_optimizer_group *first = sc_group_of(piece, 1),
                             *their_first = sc_group_of_whole(&trial->reference->layout, whole->index, 1);
    bool start_alike =
        first && their_first &&
        sc_settings_equal(sc_json_get(first->settings, "lr"), sc_json_get(their_first->settings, "lr"));
    return start_alike ? SC_KIND_LR_SCHEDULE_BY_WORLD : SC_KIND_HIDDEN_DEFAULT;
}

static bool check_group(sc_trial *trial, const sc_whole *whole, const sc_piece *piece, int step,
                        const sc_optimizer_group *theirs) {
    const sc_optimizer_group *ours = sc_group_of(piece, step);
    if (!ours) return true;
    if (rule_of(ours) != rule_of(theirs) && rule_of(ours) && rule_of(theirs)) {
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_HIDDEN_DEFAULT, whole->name, step, SC_PHASE_UPDATE,
                "the optimizer is %s in the test and %s in the reference", ours->class_name,
                theirs->class_name)
            ->next = "use the same optimizer in both runs";
        return false;
    }
    if (ours->dtype != theirs->dtype && sc_piece_start(piece)->dtype == whole->start.tensor.dtype) {
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_MASTER_PRECISION, whole->name, step, SC_PHASE_UPDATE,
                "the optimizer updates %s weights in the test and %s in the reference",
                sc_dtypes[ours->dtype].label, sc_dtypes[theirs->dtype].label);
        return false;
    }
    SC_JSON_EACH (setting, theirs->settings) {
        const sc_json *own = sc_json_get(ours->settings, setting->key);
        bool moot = sc_equal(setting->key, "decoupled_weight_decay") &&
                    sc_json_number(sc_json_get(ours->settings, "weight_decay"), 0) == 0;
        if (!own || moot || !sc_is_optimizer_setting(setting) || sc_settings_equal(setting, own)) continue;
        report_setting(trial, kind_of_optimizer_setting(trial, setting, own, piece, whole), whole->name, step,
                       SC_PHASE_UPDATE, "the optimizer's", setting, own);
        return false;
    }
    if (!sc_equal(ours->class_name, theirs->class_name) && (!rule_of(ours) || !rule_of(theirs)) && step == 1)
        sc_verdict_note(trial->verdict, "the optimizers are %s and %s: they were taken to follow one rule",
                        theirs->class_name, ours->class_name);
    return true;
}

static bool check_trained(sc_trial *trial, const sc_whole *whole, const sc_optimizer_group *theirs) {
    const sc_pieces *pieces = &trial->layout.by_whole[whole->index];
    bool in_ref = theirs && whole->first->parameter->trainable,
         in_test =
             sc_group_of_whole(&trial->layout, whole->index, 1) && pieces->items[0]->parameter->trainable;
    bool seen =
        sc_trace_step(trial->ref, 0, 1)->groups.count && sc_trace_step(trial->test, 0, 1)->groups.count;
    if (in_ref == in_test || !pieces->count || !seen || trial->test->doubts.count || trial->ref->doubts.count)
        return true;
    SC_FIND(trial, SC_SUSPICION, SC_KIND_HIDDEN_DEFAULT, whole->name, 1, SC_PHASE_UPDATE,
            "only the %s trains it", in_ref ? "reference" : "test")
        ->next = "freeze the same weights in both runs, and give all others to the optimizer";
    return false;
}

static void check_optimizers(sc_trial *trial) {
    for (int step = 1; step <= trial->steps; step++) {
        SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
            const sc_optimizer_group *theirs =
                sc_group_of_whole(&trial->reference->layout, whole->index, step);
            if (step == 1 && whole->used && !check_trained(trial, whole, theirs)) return;
            SC_EACH (sc_piece *const, piece, &trial->layout.by_whole[whole->index])
                if (theirs && !check_group(trial, whole, *piece, step, theirs)) return;
        }
    }
}

static void check_clip_by_value(sc_trial *trial) {
    double theirs = sc_trace_step(trial->ref, 0, 1)->max_value,
           ours = sc_trace_step(trial->test, 0, 1)->max_value;
    if (theirs > 0 && ours > 0 && fabs(ours - theirs) > 1e-6 * theirs)
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_HIDDEN_DEFAULT, NULL, 1, SC_PHASE_NORM,
                "gradients are clipped by value at %g in the test and at %g in the reference", ours, theirs)
            ->next = "use one bound in both runs";
}

static void check_clip(sc_trial *trial) {
    check_clip_by_value(trial);
    double theirs = sc_trace_step(trial->ref, 0, 1)->max_norm,
           ours = sc_trace_step(trial->test, 0, 1)->max_norm;
    if (!isfinite(theirs) || !isfinite(ours) || fabs(ours - theirs) <= 1e-6 * theirs) return;
    SC_FIND(trial, SC_DIFFERENCE, SC_KIND_HIDDEN_DEFAULT, NULL, 1, SC_PHASE_NORM,
            "gradients are clipped at %g in the test and at %g in the reference", ours, theirs)
        ->next = "use one clipping threshold (Megatron-LM: `--clip-grad`)";
}

static bool uses_tf32(const sc_trace *trace) {
    SC_EACH (const sc_pass, pass, &trace->ranks[0].passes)
        if (pass->tf32 && pass->compute == SC_F32) return true;
    return false;
}

static void check_precision(sc_trial *trial) {
    sc_dtype theirs = sc_trace_compute(trial->ref), ours = sc_trace_compute(trial->test);
    trial->compute = sc_coarser(theirs, ours);
    trial->limits = sc_limits_for(trial->compute, uses_tf32(trial->ref) || uses_tf32(trial->test));
    if (theirs != ours)
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "the test computes in %s and the reference in %s", sc_dtypes[ours].label,
                sc_dtypes[theirs].label);
    else if (uses_tf32(trial->ref) != uses_tf32(trial->test))
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "only the %s multiplies in TF32", uses_tf32(trial->ref) ? "reference" : "test");
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        const sc_pieces *pieces = &trial->layout.by_whole[whole->index];
        if (theirs != ours || !whole->used || !pieces->count ||
            sc_piece_start(pieces->items[0])->dtype == whole->start.tensor.dtype)
            continue;
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_MASTER_PRECISION, whole->name, 1, SC_PHASE_INIT,
                "it is kept in %s in the test and in %s in the reference",
                sc_dtypes[sc_piece_start(pieces->items[0])->dtype].label,
                sc_dtypes[whole->start.tensor.dtype].label);
        return;
    }
}

/* A value that is the reference's times or over the number of shards, or its root, was computed from the
 * layout: it is either right or the bug, and no choice of the user's. */
static bool follows_layout(const sc_json *theirs, const sc_json *ours, int worlds) {
    if (theirs->type != SC_JSON_NUMBER || ours->type != SC_JSON_NUMBER || strstr(theirs->key, "eps") ||
        strstr(theirs->key, "drop") || sc_equal(theirs->key, "p"))
        return false;
    double ratio = fabs(log(ours->number / theirs->number));
    for (int n = 2; n <= worlds; n++)
        if (worlds % n == 0 && (fabs(ratio - log(n)) < 1e-6 || fabs(2 * ratio - log(n)) < 1e-6)) return true;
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
    typedef SC_VEC(const sc_module *) modules;
    const sc_trace *ref = reference->layout.trace;
    sc_table by_key = {0};
    sc_module_differences differences = {0};
    for (int rank = 0; rank < ref->world; rank++) {
        const sc_identity *identities = sc_identities(arena, &reference->layout, rank);
        SC_EACH (const sc_module, module, &ref->ranks[rank].modules)
            SC_EACH (const uint64_t, key, &identities[module->id].keys) {
                modules *list = SC_TABLE_ITEM(arena, &by_key, *key, modules);
                if (sc_json_first(module->settings) && list->count < 4) SC_PUSH(arena, list, module);
            }
    }
    for (int rank = 0; rank < test->trace->world; rank++) {
        sc_arena scratch = {0};
        const sc_identity *identities = sc_identities(&scratch, test, rank);
        SC_EACH (const sc_module, module, &test->trace->ranks[rank].modules) {
            const modules *matches = NULL;
            SC_EACH (const uint64_t, key, &identities[module->id].keys)
                matches = matches && matches->count ? matches : sc_table_get(&by_key, *key);
            if (matches && matches->count)
                compare_modules(arena, matches->items[0], module, rank, test->trace->world * ref->world,
                                &differences);
        }
        sc_arena_free(&scratch);
    }
    return differences;
}

const sc_json *sc_loss_settings(const sc_trace *trace) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, 1)->entries)
            if (entry->moment == SC_AT_LABEL && sc_entry_counts(trace, entry, false)) return entry->settings;
    return NULL;
}

static void check_modules(sc_trial *trial) {
    sc_module_differences differences = sc_differing_modules(trial->arena, trial->reference, &trial->layout);
    SC_EACH (const sc_module_difference, d, &differences) {
        if (sc_is_buffer(
                d->theirs)) { /* a rank may rightly hold its own, so it counts only if something fails */
            bool at_start = !trial->ref->lead_in; /* later on it may only have drifted */
            if (at_start &&
                fabs(d->ours->number - d->theirs->number) > 4 * trial->limits.unit * d->theirs->number)
                SC_FIND(trial, SC_SUSPICION, SC_KIND_HIDDEN_DEFAULT, sc_module_name(d->ref), 1,
                        SC_PHASE_FORWARD, "its `%s` has other values", d->theirs->key + strlen("buffer "))
                    ->next = "build this buffer from the same settings and seed in both runs";
            continue;
        }
        bool dropout = strcasestr(d->ref->class_name, "drop") || strcasestr(d->theirs->key, "drop");
        report_setting(trial, dropout ? SC_KIND_DROPOUT_STREAMS : SC_KIND_HIDDEN_DEFAULT,
                       sc_module_name(d->ref), 1, SC_PHASE_FORWARD, "its setting", d->theirs, d->ours);
    }
    SC_JSON_EACH (theirs, sc_loss_settings(trial->ref)) {
        const sc_json *ours = sc_json_get(sc_loss_settings(trial->test), theirs->key);
        /* Which index marks padding may differ: the labels themselves are compared. */
        if (ours && !sc_equal(theirs->key, "ignore_index") && !sc_settings_equal(theirs, ours))
            report_setting(trial, SC_KIND_HIDDEN_DEFAULT, "loss", 1, SC_PHASE_LOSS, "the loss function's",
                           theirs, ours);
    }
}

void sc_check_settings(sc_trial *trial) {
    check_precision(trial);
    check_modules(trial);
    if (!trial->steps) return;
    check_optimizers(trial);
    check_clip(trial);
}
