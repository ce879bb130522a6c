#include "report/overview.h"

#include <inttypes.h>

enum { MOST_RANKS = 8 };

const char *sc_trace_extent(sc_arena *arena, const sc_trace *trace) {
    sc_text text = {.arena = arena};
    for (const sc_trace *part = trace; part; part = part->seam.next) {
        if (part != trace) sc_text_printf(&text, "resumed after step %lld: ", (long long)part->lead_in);
        sc_text_printf(&text, "%d rank%s, %d step%s, ", part->world, part->world == 1 ? "" : "s", part->steps,
                       part->steps == 1 ? "" : "s");
    }
    return sc_format(arena, "%s%s", text.data, sc_format_bytes(arena, (double)trace->bytes));
}

static const char *entry_name(const sc_record *record, const sc_entry *entry) {
    if (entry->parameter >= 0) return record->parameters.items[entry->parameter].name;
    if (entry->module >= 0) return record->modules.items[entry->module].name;
    return entry->slot ? entry->slot : sc_moment_names[entry->moment];
}

static const char *entry_role(const sc_entry *entry) {
    if (entry->moment != SC_AT_FORWARD && entry->moment != SC_AT_BACKWARD && entry->moment != SC_AT_RECOMPUTE)
        return NULL;
    return entry->output ? "out" : "in";
}

typedef struct {
    size_t tensors[SC_AT_COUNT];
    int64_t weights; /* elements of this rank's parameters */
} census;

static census count_record(const sc_record *record) {
    census counts = {0};
    SC_EACH (const sc_parameter, parameter, &record->parameters)
        counts.weights += sc_tensor_count(parameter->start.tensor);
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries)
            if (entry->moment < SC_AT_COUNT) counts.tensors[entry->moment]++;
    return counts;
}

/* The sum of what this rank gave to `backward` in a step; false if it gave nothing. */
static bool step_loss(const sc_step *step, double *sum) {
    bool found = false;
    *sum = 0;
    for (size_t i = step->first_kept; i < step->entries.count; i++) {
        const sc_entry *entry = &step->entries.items[i];
        if (entry->moment != SC_AT_LOSS || sc_tensor_count(entry->tensor) != 1) continue;
        *sum += sc_tensor_at(entry->tensor, 0) / entry->scale;
        found = true;
    }
    return found;
}

static const char *mode(sc_arena *arena, const sc_trace *trace) {
    if (!trace->steer) return "watched only";
    return sc_format(arena, "steered%s%s%s%s%s%s",
                     trace->twin ? sc_format(arena, ", twin %" PRId64, trace->twin) : "",
                     trace->stir ? ", constant weights moved apart" : "", trace->pinned ? ", pinned" : "",
                     trace->dropout_off ? ", dropout off" : "", trace->in_fp32 ? ", lifted to fp32" : "",
                     trace->sketched ? ", sketches" : "");
}

static void line(sc_text *out, const char *label, const char *users_text) {
    sc_text_printf(out, "  %-11s %s\n", label, sc_printable(out->arena, users_text ? users_text : "", false));
}

static void rank_text(sc_text *out, const sc_trace *trace, const sc_record *record) {
    sc_arena *arena = out->arena;
    census counts = count_record(record);
    line(out, sc_format(arena, "rank %d", record->rank),
         sc_format(arena, "%zu modules, %zu parameters (%" PRId64 " values), %zu passes",
                   record->modules.count, record->parameters.count, counts.weights, record->passes.count));
    sc_text tensors = {.arena = arena}, losses = {.arena = arena};
    for (int moment = 0; moment < SC_AT_COUNT; moment++)
        if (counts.tensors[moment])
            sc_text_printf(&tensors, "%s%zu %s", tensors.size ? ", " : "tensors: ", counts.tensors[moment],
                           sc_moment_names[moment]);
    line(out, "", sc_text_string(&tensors));
    for (int step = 1; step <= trace->steps; step++) {
        double loss = 0;
        if (step_loss(sc_trace_step(trace, record->rank, step), &loss))
            sc_text_printf(&losses, "%s%.6g", losses.size ? ", " : "loss: ", loss);
    }
    if (losses.size) line(out, "", losses.data);
}

static void entry_text(sc_text *out, const sc_record *record, const sc_entry *entry) {
    const char *role = entry_role(entry);
    sc_text_printf(out, "%4d %4d  %-9s %-3s %-4s %s [", record->rank, entry->step,
                   sc_moment_names[entry->moment], role ? role : "", sc_dtypes[entry->tensor->dtype].label,
                   sc_printable(out->arena, entry_name(record, entry), false));
    for (int axis = 0; axis < entry->tensor->shape.axes; axis++)
        sc_text_printf(out, "%s%" PRId64, axis ? ", " : "", entry->tensor->shape.size[axis]);
    sc_text_add(out, "]\n");
}

typedef void (*entry_writer)(sc_text *out, const sc_record *record, const sc_entry *entry);

static void each_entry(sc_text *out, const sc_record *record, entry_writer write) {
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries)
            if (entry->moment < SC_AT_COUNT) write(out, record, entry); /* else it was superseded */
}

void sc_overview_text(sc_text *out, const sc_trace *trace, bool tensors) {
    sc_arena *arena = out->arena;
    sc_text_printf(out, "%s: %s\n", sc_printable(arena, trace->folder, false), sc_trace_extent(arena, trace));
    line(out, "run", sc_format(arena, "%s, %s", trace->run, mode(arena, trace)));
    if (trace->lead_in)
        line(
            out, "begins",
            sc_format(arena, "at the program's step %" PRId64 ", which is step 1 below", trace->lead_in + 1));
    line(out, "program",
         sc_format(arena, "%s on %s, computing in %s", trace->framework ? trace->framework : "unknown",
                   trace->device ? trace->device : "an unknown device",
                   sc_dtypes[sc_trace_compute(trace)].label));
    const sc_step *first = sc_trace_step(trace, 0, 1);
    for (size_t i = 0; first && i < SC_MIN(first->groups.count, MOST_RANKS); i++) {
        const sc_optimizer_group *group = &first->groups.items[i];
        sc_text settings = {.arena = arena};
        sc_json_put_value(&settings, NULL, group->settings);
        line(out, "optimizer",
             sc_format(arena, "%s on %zu parameters, %s", group->class_name, group->parameters.count,
                       settings.data));
    }
    for (int rank = 0; rank < SC_MIN(trace->world, MOST_RANKS); rank++)
        rank_text(out, trace, &trace->ranks[rank]);
    if (trace->world > MOST_RANKS)
        line(out, "", sc_format(arena, "and %d more ranks; `--json` lists them", trace->world - MOST_RANKS));
    SC_EACH (const char *, note, &trace->notes) line(out, "note", *note);
    SC_EACH (const sc_doubt, doubt, &trace->doubts) line(out, "unsure", doubt->text);
    SC_EACH (const sc_doubt, doubt, &trace->stir_doubts) line(out, "unsure", doubt->text);
    if (!tensors) return;
    sc_text_add(out, "\nrank step  phase         type name and shape\n");
    for (int rank = 0; rank < trace->world; rank++) each_entry(out, &trace->ranks[rank], entry_text);
}

static void put_tensor(sc_text *out, const char *name, const sc_tensor *tensor) {
    sc_json_put_string(out, "name", name);
    sc_json_put_string(out, "dtype", sc_dtypes[tensor->dtype].label);
    sc_json_put_integers(out, "shape", tensor->shape.size, (size_t)tensor->shape.axes);
}

static void entry_json(sc_text *out, const sc_record *record, const sc_entry *entry) {
    sc_json_open(out, NULL, '{');
    put_tensor(out, entry_name(record, entry), entry->tensor);
    sc_json_put_integer(out, "step", entry->step);
    sc_json_put_string(out, "phase", sc_moment_names[entry->moment]);
    sc_json_put_string(out, "role", entry_role(entry));
    sc_json_close(out, '}');
}

static void rank_json(sc_text *out, const sc_trace *trace, const sc_record *record, bool tensors) {
    sc_json_open(out, NULL, '{');
    sc_json_put_integer(out, "rank", record->rank);
    sc_json_put_integer(out, "modules", (int64_t)record->modules.count);
    sc_json_put_integer(out, "passes", (int64_t)record->passes.count);
    sc_json_open(out, "parameters", '[');
    SC_EACH (const sc_parameter, parameter, &record->parameters) {
        sc_json_open(out, NULL, '{');
        put_tensor(out, parameter->name, parameter->start.tensor);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
    sc_json_open(out, "loss", '[');
    for (int step = 1; step <= trace->steps; step++) {
        double loss = 0;
        bool found = step_loss(sc_trace_step(trace, record->rank, step), &loss);
        sc_json_put_or_null(out, NULL, found, loss);
    }
    sc_json_close(out, ']');
    census counts = count_record(record);
    sc_json_open(out, "counts", '{');
    for (int moment = 0; moment < SC_AT_COUNT; moment++)
        if (counts.tensors[moment])
            sc_json_put_integer(out, sc_moment_names[moment], (int64_t)counts.tensors[moment]);
    sc_json_close(out, '}');
    if (tensors) {
        sc_json_open(out, "tensors", '[');
        each_entry(out, record, entry_json);
        sc_json_close(out, ']');
    }
    sc_json_close(out, '}');
}

void sc_overview_json(sc_text *out, const sc_trace *trace, bool tensors) {
    sc_json_open_document(out);
    sc_json_put_string(out, "folder", trace->folder);
    sc_json_put_string(out, "run", trace->run);
    sc_json_put_string(out, "framework", trace->framework);
    sc_json_put_string(out, "device", trace->device);
    sc_json_put_string(out, "compute", sc_dtypes[sc_trace_compute(trace)].label);
    sc_json_put_integer(out, "world", trace->world);
    sc_json_put_integer(out, "steps", trace->steps);
    sc_json_put_integer(out, "from_step", trace->lead_in + 1);
    sc_json_put_integer(out, "bytes", (int64_t)trace->bytes);
    sc_json_put_bool(out, "steered", trace->steer);
    sc_json_put_integer(out, "twin", trace->twin);
    sc_json_open(out, "notes", '[');
    SC_EACH (const char *, note, &trace->notes) sc_json_put_string(out, NULL, *note);
    SC_EACH (const sc_doubt, doubt, &trace->doubts) sc_json_put_string(out, NULL, doubt->text);
    SC_EACH (const sc_doubt, doubt, &trace->stir_doubts) sc_json_put_string(out, NULL, doubt->text);
    sc_json_close(out, ']');
    sc_json_open(out, "ranks", '[');
    for (int rank = 0; rank < trace->world; rank++) rank_json(out, trace, &trace->ranks[rank], tensors);
    sc_text_add(out, "]}\n");
}
