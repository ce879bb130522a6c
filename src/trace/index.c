#include "trace/index.h"

#include <math.h>
#include <stdlib.h>

#include "trace/index_line.h"

const char *const sc_moment_names[SC_AT_COUNT] = {"start",     "weight",   "input",  "label", "forward",
                                                  "recompute", "backward", "loss",   "grad",  "route",
                                                  "bands",     "head",     "output", "draw",  "tokens"};

static sc_ids read_ids(const reader *r, const char *key) {
    size_t listed = field(r, key) ? field(r, key)->count : 0;
    sc_ids ids = {listed ? SC_NEW(r->arena, int, listed) : NULL, 0, listed};
    SC_JSON_EACH (item, field(r, key))
        if (id_below(item, INT32_MAX) >= 0) SC_PUSH(r->arena, &ids, id_below(item, INT32_MAX));
    return ids;
}

uint64_t sc_index_hash(const sc_json *hexadecimal) {
    return strtoull(sc_json_string(hexadecimal, ""), NULL, 16);
}

static const char *on_sketching(const reader *r) {
    r->trace->sketched = r->record->sketched = true;
    r->trace->focus_step = sc_json_integer(field(r, "focus_step"), 0);
    r->trace->against = sc_index_hash(field(r, "against"));
    return NULL;
}

static const char *on_module(const reader *r) {
    sc_record *record = r->record;
    int id = id_below(field(r, "id"), record->modules.count + 1);
    if (id < 0) return "module ids must count up from 0";
    if ((size_t)id == record->modules.count) SC_PUSH(growing(r), &record->modules, (sc_module){id});
    sc_module *module = &record->modules.items[id];
    module->parent = id_below(field(r, "parent"), (size_t)id);
    module->name = text(r, "name");
    module->class_name = text(r, "class");
    module->parameters = read_ids(r, "parameters");
    module->settings = kept(r, "settings");
    return NULL;
}

static const char *on_keeps_shape(const reader *r) {
    int id = id_below(field(r, "module"), r->record->modules.count);
    if (id < 0) return "unknown `module`";
    r->record->modules.items[id].keeps_shape = true;
    r->record->modules.items[id].comes_first = flag(r, "first");
    return NULL;
}

static const char *on_pools_rows(const reader *r) {
    r->trace->pools_rows = true;
    return NULL;
}

static const char *on_statistic(const reader *r) {
    SC_PUSH(r->arena, &r->record->statistics,
            (sc_statistic){sc_json_integer(field(r, "rows"), 0),
                           id_below(field(r, "module"), r->record->modules.count),
                           id_below(field(r, "call"), INT32_MAX)});
    return NULL;
}

static const char *on_bypassed(const reader *r) {
    int id = id_below(field(r, "module"), r->record->modules.count);
    if (id < 0) return "unknown `module`";
    r->record->modules.items[id].bypass = (sc_bypass){SC_MAX(id_below(field(r, "streams"), INT32_MAX), 1),
                                                      !field(r, "direct") ? SC_FIRST_STREAM
                                                      : flag(r, "direct") ? SC_DIRECT_STREAM
                                                                          : SC_CHANGED_STREAM};
    r->trace->bypassed_step = r->step_number;
    return NULL;
}

static const char *on_hand_over(const reader *r) {
    int id = id_below(field(r, "module"), r->record->modules.count);
    if (id < 0) return "unknown `module`";
    sc_hand_over_sums *sums =
        &r->record->modules.items[id].hands_over[sc_equal(text(r, "phase"), "backward")];
    sums->square += sc_json_number(field(r, "square"), NAN);
    sums->gradient_square += sc_json_number(field(r, "gradient_square"), NAN);
    sums->input_sum += sc_json_number(field(r, "input_sum"), NAN);
    return NULL;
}

static const char *on_bypass_follows(const reader *r) {
    r->trace->bypass_follows = r->step_number;
    return NULL;
}

static const char *on_no_bypass(const reader *r) {
    r->trace->no_bypass = text(r, "text");
    return NULL;
}

static const char *on_pass(const reader *r) {
    sc_record *record = r->record;
    sc_pass pass = {.id = id_below(field(r, "pass"), record->passes.count + 1),
                    .step = r->step_number,
                    .root = id_below(field(r, "replays"), record->modules.count),
                    .training = (flag(r, "training") || flag(r, "resting")) && !r->skipped,
                    .frozen = flag(r, "frozen") && !r->skipped,
                    .compiled = flag(r, "compiled")};
    pass.has_gradient = pass.root >= 0 && pass.training; /* a graph shows no tensor by which to tell */
    if (pass.id < 0) return "pass ids must count up from 0";
    if (!sc_arithmetic_read(r->line, &pass.arithmetic)) return "unknown `compute` type";
    if ((size_t)pass.id == record->passes.count) SC_PUSH(r->arena, &record->passes, pass);
    pass.random_modules = record->passes.items[pass.id].random_modules;
    record->passes.items[pass.id] = pass;
    return NULL;
}

static const char *on_random(const reader *r) {
    int pass = id_below(field(r, "pass"), r->record->passes.count),
        module = id_below(field(r, "module"), r->record->modules.count);
    if (pass < 0 || module < 0) return "unknown `module` or `pass`";
    SC_PUSH(r->arena, &r->record->passes.items[pass].random_modules, module);
    r->trace->random_forward |= !flag(r, "in_loss");
    r->trace->unseen_draws |=
        (r->record->passes.items[pass].training || r->record->passes.items[pass].frozen) &&
        !flag(r, "recorded");
    return NULL;
}

static const char *on_host_random(const reader *r) {
    int pass = id_below(field(r, "pass"), r->record->passes.count);
    if (pass < 0) return "unknown `pass`";
    r->record->passes.items[pass].host_state = sc_index_hash(field(r, "state"));
    return NULL;
}

static const char *on_cleared(const reader *r) {
    /* A program may clear its gradients between a forward pass and that pass's backward. */
    int64_t before = sc_json_integer(field(r, "before"), INT32_MAX);
    sc_step *step = r->step;
    while (step->first_kept < step->entries.count && step->entries.items[step->first_kept].pass < before)
        step->first_kept++;
    r->step->overflows += flag(r, "overflow");
    for (size_t i = r->record->passes.count; i-- > 0;) {
        sc_pass *pass = &r->record->passes.items[i];
        if (pass->cleared || pass->step != r->step_number) break;
        pass->cleared = pass->id < before;
    }
    return NULL;
}

static const char *on_optimizer(const reader *r) {
    sc_optimizer_group group = {.class_name = text(r, "class"),
                                .settings = kept(r, "settings"),
                                .parameters = read_ids(r, "parameters"),
                                .reduces = flag(r, "reduces"),
                                .blockwise = flag(r, "blockwise"),
                                .draws = flag(r, "draws"),
                                .state_bits =
                                    (int)SC_MIN(SC_MAX(sc_json_integer(field(r, "state_bits"), 0), 0), 8)};
    if (!sc_dtype_parse(sc_json_string(field(r, "dtype"), NULL), &group.dtype)) return "unknown `dtype`";
    SC_PUSH(r->arena, &r->step->groups, group);
    return NULL;
}

static const char *on_holds(const reader *r) {
    SC_PUSH(r->arena, &r->record->optimizers,
            (sc_optimizer_group){.class_name = text(r, "class"), .parameters = read_ids(r, "parameters")});
    return NULL;
}

static const char *on_clip_values(const reader *r) {
    r->step->max_value = sc_json_number(field(r, "bound"), 0);
    return NULL;
}

static const char *on_clip(const reader *r) {
    r->step->max_norm = sc_json_number(field(r, "max_norm"), INFINITY);
    return NULL;
}

static const char *on_step(const reader *r) {
    r->step->loss_factor = sc_json_number(field(r, "loss_factor"), 1);
    return r->step->loss_factor > 0 && isfinite(r->step->loss_factor) ? NULL
                                                                      : "`loss_factor` is not positive";
}

static const char *on_lead_in(const reader *r) {
    r->trace->lead_in = id_below(field(r, "steps"), INT32_MAX);
    r->trace->moved |= flag(r, "moved");
    return r->trace->lead_in < 0 ? "`steps` is no count" : NULL;
}

static const char *on_replayed(const reader *r) {
    r->trace->replayed += sc_json_number(field(r, "choices"), 0);
    return NULL;
}

static const char *on_ledger(const reader *r) {
    r->record->ledger.after = id_below(field(r, "after"), SC_MAX_STEPS + 1);
    return r->record->ledger.after < 1 ? "`after` is no step" : NULL;
}

static const char *on_state(const reader *r) { return sc_ledger_add(r->arena, &r->record->ledger, r->line); }

static const char *on_carried(const reader *r) {
    SC_PUSH(r->arena, &r->step->carried, sc_carried_of(r->arena, r->line));
    return NULL;
}

static const char *on_awaits_seam(const reader *r) {
    r->trace->seam.awaited = true;
    return NULL;
}

static const char *on_line(const reader *r) {
    return sc_calls_add_line(r->arena, &r->record->code, r->line, r->trace->folder);
}

static const char *on_returned(const reader *r) {
    sc_calls_add_return(r->arena, &r->record->code, r->line);
    return NULL;
}

static const char *on_call(const reader *r) {
    sc_record *record = r->record;
    return sc_calls_add(r->arena, &record->code, r->line, record->modules.count, record->passes.count);
}

static const char *on_environment(const reader *r) {
    r->trace->environment = sc_keep_json(r->keeper, r->line);
    return NULL;
}

static const char *on_program(const reader *r) {
    r->trace->framework = text(r, "framework");
    if (field(r, "version"))
        r->trace->framework = sc_format(r->arena, "%s %s", text(r, "framework"), text(r, "version"));
    r->trace->device = text(r, "device");
    return NULL;
}

static const char *on_engine(const reader *r) {
    r->trace->opaque |= flag(r, "opaque");
    r->trace->unmoved |= flag(r, "unmoved");
    if (field(r, "quantised")) r->trace->quantised = text(r, "quantised");
    if (field(r, "unrecorded")) r->trace->unrecorded = text(r, "unrecorded");
    return NULL;
}

void sc_index_remember(sc_arena *arena, sc_strings *list, const char *remark) {
    if (list->count < 20 && !sc_strings_hold(list, remark)) SC_PUSH(arena, list, sc_strdup(arena, remark));
}

static const char *on_note(const reader *r) {
    sc_index_remember(r->arena, flag(r, "narrow") ? &r->trace->stayed_narrow : &r->trace->notes,
                      sc_json_string(field(r, "text"), ""));
    return NULL;
}

static const char *on_unreadable(const reader *r) {
    sc_index_remember(r->arena, &r->trace->unreadable, sc_json_string(field(r, "name"), ""));
    return NULL;
}

static const char *on_unsure(const reader *r) {
    sc_doubts_add(r->arena, flag(r, "stir") ? &r->trace->stir_doubts : &r->trace->doubts,
                  sc_doubt_of(r->arena, r->line, r->step_number));
    return NULL;
}

static const struct {
    const char *event;
    const char *(*apply)(const reader *r);
} events[] = {{"tensor", sc_on_tensor},
              {"parameter", sc_on_parameter},
              {"placed", sc_on_placed},
              {"module", on_module},
              {"layer", on_module}, /* in an audit's record */
              {"pass", on_pass},
              {"random", on_random},
              {"host_random", on_host_random},
              {"cleared", on_cleared},
              {"optimizer", on_optimizer},
              {"holds", on_holds},
              {"clip", on_clip},
              {"step", on_step},
              {"program", on_program},
              {"carried", on_carried},
              {"environment", on_environment},
              {"awaits_seam", on_awaits_seam},
              {"line", on_line},
              {"call", on_call},
              {"returned", on_returned},
              {"engine", on_engine},
              {"ledger", on_ledger},
              {"state", on_state},
              {"note", on_note},
              {"unsure", on_unsure},
              {"unreadable", on_unreadable},
              {"sketching", on_sketching},
              {"lead_in", on_lead_in},
              {"start", sc_on_start},
              {"replayed", on_replayed},
              {"clip_values", on_clip_values},
              {"keeps_shape", on_keeps_shape},
              {"pools_rows", on_pools_rows},
              {"statistic", on_statistic},
              {"bypassed", on_bypassed},
              {"hand_over", on_hand_over},
              {"bypass_follows", on_bypass_follows},
              {"no_bypass", on_no_bypass}};

const char *sc_index_apply(sc_keeper *keeper, sc_trace *trace, sc_record *record, const sc_json *line) {
    sc_arena *arena = keeper->arena;
    reader r = {.arena = arena, .keeper = keeper, .trace = trace, .record = record, .line = line};
    r.step_number = id_below(field(&r, "step"), SC_MAX_STEPS + 2);
    if (r.step_number < 1) return "`step` is missing, or past the limit of 1,000";
    r.skipped = r.step_number <= trace->seam.skipped;
    r.step_number = SC_MAX(r.step_number - trace->seam.skipped, 1);
    while (record->steps.count < (size_t)r.step_number)
        SC_PUSH(arena, &record->steps, (sc_step){.loss_factor = 1, .max_norm = NAN});
    r.step = &record->steps.items[r.step_number - 1];
    const char *event = sc_json_string(field(&r, "event"), "");
    if (r.skipped && !sc_event_lasts(event)) return NULL;
    for (size_t i = 0; i < SC_COUNT(events); i++)
        if (sc_equal(events[i].event, event)) return events[i].apply(&r);
    return sc_course_add(arena, &r.step->course, event, line, record->modules.count);
}
