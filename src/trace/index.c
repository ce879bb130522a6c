#include "trace/index.h"

#include <math.h>
#include <stdlib.h>

#include "trace/sketches.h"

const char *const sc_moment_names[SC_AT_COUNT] = {"start",     "weight",   "input",  "label", "forward",
                                                  "recompute", "backward", "loss",   "grad",  "route",
                                                  "bands",     "head",     "output", "draw",  "tokens"};

typedef struct {
    sc_arena *arena;
    sc_trace *trace;
    sc_record *record;
    const sc_json *line;
    sc_step *step;
    int step_number;
    bool skipped; /* the line is from before the steps that are read */
} reader;

static const sc_json *field(const reader *r, const char *key) {
    const sc_json *value = sc_json_get(r->line, key);
    return value && value->type != SC_JSON_NULL ? value : NULL;
}

static const char *text(const reader *r, const char *key) {
    const char *value = sc_json_string(field(r, key), "");
    return *value ? sc_strdup(r->arena, value) : "";
}

static bool flag(const reader *r, const char *key) { return sc_json_true(field(r, key)); }

/* An id below `count`; -1 if there is none. */
static int id_below(const sc_json *value, size_t count) {
    int64_t id = sc_json_integer(value, -1);
    return id >= 0 && (uint64_t)id < count ? (int)id : -1;
}

static sc_ids read_ids(const reader *r, const char *key) {
    sc_ids ids = {0};
    SC_JSON_EACH (item, field(r, key))
        if (id_below(item, INT32_MAX) >= 0) SC_PUSH(r->arena, &ids, id_below(item, INT32_MAX));
    return ids;
}

uint64_t sc_index_hash(const sc_json *hexadecimal) {
    return strtoull(sc_json_string(hexadecimal, ""), NULL, 16);
}

bool sc_index_shape(const sc_json *sizes, sc_shape *out) {
    *out = (sc_shape){0};
    if (!sizes || sizes->type != SC_JSON_ARRAY || sizes->count > SC_MAX_AXES) return false;
    double count = 1;
    SC_JSON_EACH (size, sizes) {
        out->size[out->axes++] = sc_json_integer(size, -1);
        if (sc_json_integer(size, -1) < 0) return false;
        count *= fmax(size->number, 1);
    }
    return count < 0x1p44;
}

static bool ranges_fit(const sc_json *ranges, const sc_shape *part, const sc_shape *whole) {
    if (ranges->type != SC_JSON_ARRAY || ranges->count != (uint32_t)whole->axes) return false;
    int axis = 0;
    int64_t count = 1;
    SC_JSON_EACH (list, ranges) {
        int64_t size = 0;
        SC_JSON_EACH (range, list) {
            if (range->count != 2) return false;
            int64_t first = sc_json_integer(range->first, -1),
                    length = sc_json_integer(range->first->next, -1);
            if (first < 0 || length < 0 || (length && first + length > whole->size[axis])) return false;
            size += length;
            if (size > whole->size[axis]) return false;
        }
        count *= size;
        axis++;
    }
    return count == sc_shape_count(part);
}

static const char *read_entry(const reader *r, sc_entry *entry) {
    const sc_record *record = r->record;
    const char *role = sc_json_string(field(r, "role"), "");
    *entry = (sc_entry){.hash = sc_index_hash(field(r, "hash")),
                        .file = sc_json_integer(field(r, "file"), -1),
                        .offset = sc_json_integer(field(r, "offset"), -1),
                        .rank = record->rank,
                        .step = r->step_number,
                        .parameter = id_below(field(r, "parameter"), record->parameters.count),
                        .module = id_below(field(r, "module"), record->modules.count),
                        .pass = id_below(field(r, "pass"), record->passes.count),
                        .call = id_below(field(r, "call"), INT32_MAX),
                        .output = sc_equal(role, "out"),
                        .early = flag(r, "early"),
                        .slot = text(r, field(r, "slot") ? "slot" : "role"),
                        .first = sc_json_integer(field(r, "first"), -1),
                        .classes = sc_json_integer(field(r, "classes"), 0),
                        .scale = sc_json_number(field(r, "scale"), 1),
                        .backward_norm = sc_json_number(field(r, "backward_norm"), NAN),
                        .partial = field(r, "partial"),
                        .ranges = field(r, "ranges"),
                        .settings = field(r, "settings")};
    if (field(r, "slot") && field(r, "slot")->type == SC_JSON_NUMBER)
        entry->slot = sc_strdup(r->arena, field(r, "slot")->text);
    if (!sc_dtype_parse(sc_json_string(field(r, "dtype"), NULL), &entry->tensor.dtype))
        return "unknown `dtype`";
    if (!sc_index_shape(field(r, "shape"), &entry->tensor.shape)) return "invalid `shape`";
    return entry->scale > 0 && isfinite(entry->scale) ? sc_entry_read_sketch(entry, r->line)
                                                      : "`scale` is not positive";
}

static const char *check_parameter_tensor(const reader *r, const sc_entry *entry) {
    if (entry->parameter < 0) return "unknown `parameter`";
    const sc_parameter *parameter = &r->record->parameters.items[entry->parameter];
    int64_t count = sc_tensor_count(&entry->tensor), own = sc_tensor_count(&parameter->start.tensor);
    if (entry->ranges)
        return ranges_fit(entry->ranges, &entry->tensor.shape, &parameter->whole)
                   ? NULL
                   : "`ranges` do not fit the parameter";
    bool fits = entry->first >= 0 ? entry->first + count <= own : count == own;
    return fits ? NULL : "the tensor's size does not fit its parameter";
}

static const char *on_tensor(const reader *r) {
    sc_entry entry;
    const char *problem = read_entry(r, &entry);
    if (problem) return problem;
    entry.moment = SC_AT_WEIGHT;
    const char *phase = sc_json_string(field(r, "phase"), "");
    while (entry.moment < SC_AT_COUNT && !sc_equal(sc_moment_names[entry.moment], phase)) entry.moment++;
    switch (entry.moment) {
    case SC_AT_WEIGHT:
    case SC_AT_BANDS:
    case SC_AT_GRAD: problem = check_parameter_tensor(r, &entry); break;
    case SC_AT_FORWARD:
    case SC_AT_RECOMPUTE:
    case SC_AT_HEAD:
    case SC_AT_OUTPUT:
    case SC_AT_BACKWARD:
        problem = entry.module < 0 || entry.pass < 0 ? "unknown `module` or `pass`" : NULL;
        break;
    case SC_AT_INPUT: problem = entry.pass < 0 ? "unknown `pass`" : NULL; break;
    case SC_AT_LOSS: problem = sc_tensor_count(&entry.tensor) == 1 ? NULL : "a loss is one number"; break;
    default: break; /* a later version's tensor is kept, so that its bytes are still checked */
    }
    if (problem) return problem;
    if (entry.moment == SC_AT_BACKWARD) r->record->passes.items[entry.pass].has_gradient = true;
    if (entry.moment == SC_AT_FORWARD) r->record->passes.items[entry.pass].root = entry.module;
    SC_PUSH(r->record->growing ? r->record->growing : r->arena, &r->step->entries, entry);
    return NULL;
}

/* A parameter that is declared again in another shape leaves earlier tensors that no longer fit it. */
static void forget_tensors_of(sc_record *record, int parameter) {
    SC_EACH (sc_step, step, &record->steps)
        SC_EACH (sc_entry, entry, &step->entries)
            if (entry->parameter == parameter) entry->moment = SC_AT_COUNT;
}

static const char *on_parameter(const reader *r) {
    sc_record *record = r->record;
    sc_parameter parameter = {.id = id_below(field(r, "id"), record->parameters.count + 1),
                              .name = text(r, "name"),
                              .trainable = flag(r, "trainable"),
                              .gathered = flag(r, "gathered"),
                              .split = field(r, "split")};
    if (parameter.id < 0) return "parameter ids must count up from 0";
    sc_entry *start = &parameter.start;
    const char *problem = read_entry(r, start);
    if (problem) return problem;
    start->parameter = parameter.id;
    parameter.whole = start->tensor.shape;
    if ((start->ranges || start->first >= 0) && !sc_index_shape(field(r, "whole"), &parameter.whole))
        return "invalid `whole`";
    if (start->ranges && !ranges_fit(start->ranges, &start->tensor.shape, &parameter.whole))
        return "`ranges` do not fit `whole`";
    if (start->first >= 0 &&
        start->first + sc_tensor_count(&start->tensor) > sc_shape_count(&parameter.whole))
        return "`first` does not fit `whole`";
    if ((size_t)parameter.id == record->parameters.count)
        SC_PUSH(record->growing ? record->growing : r->arena, &record->parameters, parameter);
    else
        forget_tensors_of(record, parameter.id);
    record->parameters.items[parameter.id] = parameter;
    return NULL;
}

/* What follows a `parameter` whose values were `absent`. */
static const char *on_start(const reader *r) {
    int id = id_below(field(r, "parameter"), r->record->parameters.count);
    if (id < 0) return "unknown `parameter`";
    sc_parameter *parameter = &r->record->parameters.items[id];
    if (flag(r, "outline")) {
        parameter->outline = SC_NEW(r->arena, sc_entry, 1);
        const char *problem = read_entry(r, parameter->outline);
        return problem || !parameter->outline->absent ? problem : "an outline has no bytes";
    }
    parameter->start.absent = false;
    parameter->start.file = sc_json_integer(field(r, "file"), -1);
    parameter->start.offset = sc_json_integer(field(r, "offset"), -1);
    return NULL;
}

static const char *on_placed(const reader *r) {
    int id = id_below(field(r, "parameter"), r->record->parameters.count);
    if (id < 0) return "unknown `parameter`";
    sc_parameter *parameter = &r->record->parameters.items[id];
    parameter->stirred = flag(r, "stirred");
    parameter->key = sc_index_hash(field(r, "key"));
    parameter->sketched = flag(r, "sketched");
    if (field(r, "map") && !parameter->map.count) {
        parameter->map.capacity = field(r, "map")->count;
        parameter->map.items = SC_NEW(r->arena, int64_t, parameter->map.capacity);
    }
    SC_JSON_EACH (number, field(r, "map")) SC_PUSH(r->arena, &parameter->map, sc_json_integer(number, -1));
    return field(r, "file") ? on_start(r) : NULL; /* format 1 has no `start` event */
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
    if ((size_t)id == record->modules.count)
        SC_PUSH(record->growing ? record->growing : r->arena, &record->modules, (sc_module){id});
    sc_module *module = &record->modules.items[id];
    module->parent = id_below(field(r, "parent"), (size_t)id);
    module->name = text(r, "name");
    module->class_name = text(r, "class");
    module->parameters = read_ids(r, "parameters");
    module->settings = field(r, "settings");
    return NULL;
}

static const char *on_keeps_shape(const reader *r) {
    int id = id_below(field(r, "module"), r->record->modules.count);
    if (id < 0) return "unknown `module`";
    r->record->modules.items[id].keeps_shape = true;
    r->record->modules.items[id].comes_first = flag(r, "first");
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
                    .training = flag(r, "training") && !r->skipped,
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
    r->trace->unseen_draws |= r->record->passes.items[pass].training && !flag(r, "recorded");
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
                                .settings = field(r, "settings"),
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

static const char *on_call(const reader *r) {
    sc_record *record = r->record;
    return sc_calls_add(r->arena, &record->code, r->line, record->modules.count, record->passes.count);
}

static const char *on_environment(const reader *r) {
    r->trace->environment = r->line;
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
} events[] = {{"tensor", on_tensor},
              {"parameter", on_parameter},
              {"placed", on_placed},
              {"module", on_module},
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
              {"engine", on_engine},
              {"ledger", on_ledger},
              {"state", on_state},
              {"note", on_note},
              {"unsure", on_unsure},
              {"unreadable", on_unreadable},
              {"sketching", on_sketching},
              {"lead_in", on_lead_in},
              {"start", on_start},
              {"replayed", on_replayed},
              {"clip_values", on_clip_values},
              {"keeps_shape", on_keeps_shape},
              {"bypassed", on_bypassed},
              {"hand_over", on_hand_over},
              {"bypass_follows", on_bypass_follows},
              {"no_bypass", on_no_bypass}};

bool sc_index_keeps(const sc_json *line) {
    if (sc_equal(sc_json_string(sc_json_get(line, "event"), NULL), "environment")) return true;
    SC_JSON_EACH (value, line)
        if (sc_equal(value->key, "settings") || sc_equal(value->key, "ranges") ||
            sc_equal(value->key, "partial") || sc_equal(value->key, "split"))
            return true;
    return false;
}

const char *sc_index_apply(sc_arena *arena, sc_trace *trace, sc_record *record, const sc_json *line) {
    reader r = {.arena = arena, .trace = trace, .record = record, .line = line};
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

bool sc_index_resolve(sc_entry *entry, const sc_step_files *files) {
    sc_tensor stored = sc_entry_stored(entry);
    if (entry->absent && !entry->sketch_rows) return entry->moment == SC_AT_START;
    if (entry->file < 1 || (uint64_t)entry->file > files->count || entry->offset < 0) return false;
    const sc_bytes *file = &files->items[entry->file - 1];
    if ((uint64_t)entry->offset + sc_tensor_bytes(&stored) > file->size) return false;
    if (entry->absent)
        entry->sketch = file->data + entry->offset;
    else
        entry->tensor.data = (void *)(file->data + entry->offset);
    return true;
}
