/* Which collectives ran where a finding suspects a missing or an extra one. Only those that Python code
 * starts are seen: not DistributedDataParallel's own, nor those of compiled code. */
#include <string.h>

#include "align/weights/align.h"
#include "diagnose/source.h"

enum { MOST_LISTED = 3 };

typedef SC_VEC(const sc_call_site *) calls;
typedef enum { BEFORE_MODULE, IN_FORWARD, IN_BACKWARD, BEFORE_STEP } stretch;

const char *sc_collective_name(sc_arena *arena, const sc_call_site *call) {
    char *name = sc_strdup(arena, call->what);
    for (char *at = strchr(name, '_'); at; at = strchr(at, '_')) *at = '-';
    return name;
}

static bool is_module(const sc_call_site *call) { return sc_equal(call->what, "module"); }

static calls in_forward(sc_arena *arena, const sc_called *place, bool before) {
    const sc_call_site *first = place->record->code.calls.items,
                       *end = first + place->record->code.calls.count, *call = place->call;
    while (before && call > first && (call == place->call || !is_module(call))) call--;
    calls found = {0};
    for (call++; call < end; call++) {
        bool inner =
            is_module(call) && !before && sc_is_within(place->record, call->module, place->module->id);
        if (!call->collective && !inner) break;
        if (call->values) SC_PUSH(arena, &found, call);
    }
    return found;
}

/* A module's caller may hold the collective that goes with it, unless the module has one itself. */
static calls in_backward(sc_arena *arena, const sc_called *place) {
    const sc_record *record = place->record;
    calls own = {0}, callers = {0};
    int backwards = 0;
    SC_EACH (const sc_call_site, call, &record->code.calls) {
        backwards += sc_equal(call->what, "backward");
        if (backwards > 1) break;
        if (!call->backward || call->module < 0) continue;
        if (sc_is_within(record, call->module, place->module->id))
            SC_PUSH(arena, &own, call);
        else if (call->module == place->module->parent)
            SC_PUSH(arena, &callers, call);
    }
    return own.count ? own : callers;
}

static calls before_step(sc_arena *arena, const sc_record *record, int step) {
    calls found = {0};
    bool begun = false;
    SC_EACH (const sc_call_site, call, &record->code.calls) {
        if (call->step != step) continue;
        if (sc_equal(call->what, "step")) break;
        begun |= sc_equal(call->what, "backward");
        if (begun && call->collective && call->module < 0 && call->values) SC_PUSH(arena, &found, call);
    }
    return found;
}

static calls ran_in(sc_arena *arena, const sc_called *place, stretch where, int step) {
    return where == BEFORE_STEP   ? before_step(arena, place->record, step)
           : where == IN_BACKWARD ? in_backward(arena, place)
                                  : in_forward(arena, place, where == BEFORE_MODULE);
}

static bool are_alike(const sc_call_site *a, const sc_call_site *b) {
    return sc_equal(a->what, b->what) && sc_line_of(a) == sc_line_of(b) && a->size == b->size &&
           (a->values > 1) == (b->values > 1);
}

static void describe(sc_text *out, const sc_call_site *call, size_t times) {
    sc_text_printf(out, "%zu %s%s", times, sc_collective_name(out->arena, call), times > 1 ? "s" : "");
    if (*call->op) sc_text_printf(out, " (%s)", call->op);
    if (call->values == 1) sc_text_add(out, " of one number");
    SC_EACH (const int64_t, rank, &call->group)
        sc_text_printf(out, "%s%lld", rank == call->group.items ? " over ranks " : ", ", (long long)*rank);
    if (call->size > (int64_t)call->group.count) sc_text_printf(out, ", ... (%lld)", (long long)call->size);
    sc_text_printf(out, " at `%s`", sc_line_name(out->arena, sc_line_of(call)));
}

static void list(sc_text *out, const calls *ran) {
    int listed = 0;
    for (size_t i = 0; i < ran->count && listed <= MOST_LISTED; i++) {
        size_t earlier = 0, times = 0;
        while (!are_alike(ran->items[earlier], ran->items[i])) earlier++;
        if (earlier < i) continue;
        for (size_t j = i; j < ran->count; j++) times += are_alike(ran->items[i], ran->items[j]);
        sc_text_add(out, listed ? ", then " : "");
        if (listed++ < MOST_LISTED)
            describe(out, ran->items[i], times);
        else
            sc_text_add(out, "others");
    }
    if (!ran->count) sc_text_add(out, "none was seen");
}

/* The same place in a reference with as many ranks, or else in the test's other blocks, if it runs another
 * number of collectives. */
static void compare(sc_text *out, const sc_facts *facts, const sc_called *place, stretch where, int step,
                    size_t count) {
    const sc_trace *trace = facts->ref && facts->ref->world == facts->test->world ? facts->ref : facts->test;
    const sc_record *record = &trace->ranks[place->record->rank];
    SC_EACH (const sc_module, module, &record->modules) {
        bool fits = where == BEFORE_STEP  ? trace == facts->ref && module == record->modules.items
                    : trace == facts->ref ? sc_equal(module->name, place->module->name)
                                          : sc_name_role(module->name) == sc_name_role(place->module->name) &&
                                                sc_equal(module->class_name, place->module->class_name);
        sc_called other = fits ? sc_called_module(trace, record->rank, module->id, 0, -1) : (sc_called){0};
        if (!fits || !record->code.calls.count || (!other.call && where != BEFORE_STEP)) continue;
        calls ran = ran_in(facts->arena, &other, where, step);
        if (ran.count == count) continue;
        sc_text_add(out, trace == facts->ref ? ". In the reference: "
                                             : sc_format(facts->arena, ". For `%s`: ", module->name));
        list(out, &ran);
        return;
    }
}

static bool all_were_seen(const sc_record *record, stretch where) {
    bool seen = record->code.calls.count;
    SC_EACH (const sc_pass, pass, &record->passes) seen &= !pass->compiled;
    SC_EACH (const sc_call_site, call, &record->code.calls)
        seen &= where != IN_BACKWARD || call->mode != SC_INSIDE_FUNCTION;
    return seen;
}

/* The last one that fits: a sum of more than one number, of one number, or an exchange that sums nothing. */
static const sc_call_site *suspect(const calls *ran, sc_kind kind) {
    bool scalar = kind == SC_KIND_GRAD_NORM_COUNTS_REPLICAS, sum = kind != SC_KIND_EXCHANGE_WRONG_AXIS;
    const sc_call_site *found = NULL;
    SC_EACH (const sc_call_site *const, call, ran)
        if ((*(*call)->op != 0) == sum && ((*call)->values == 1) == scalar) found = *call;
    return found;
}

void sc_tell_collectives(sc_arena *arena, const sc_facts *facts, sc_finding *finding, sc_called place,
                         bool inputs) {
    static const struct {
        sc_kind kind;
        bool at_fault; /* one that ran, and not one that is missing */
    } kinds[] = {{SC_KIND_OUTPUT_NOT_REDUCED},
                 {SC_KIND_OUTPUT_REDUCED_TWICE, true},
                 {SC_KIND_BIAS_ADDED_N_TIMES},
                 {SC_KIND_EXCHANGE_WRONG_AXIS, true},
                 {SC_KIND_INPUT_GRAD_NOT_REDUCED},
                 {SC_KIND_GRAD_REDUCED_TWICE, true},
                 {SC_KIND_BACKWARD_WRONG_SHARD},
                 {SC_KIND_REPLICATED_GRAD_NOT_REDUCED},
                 {SC_KIND_TIED_GRAD_NOT_SYNCED},
                 {SC_KIND_DP_GRAD_NOT_SYNCED},
                 {SC_KIND_GRAD_WRONG_DIVISOR, true},
                 {SC_KIND_EXPERT_GRAD_SCALE},
                 {SC_KIND_BUFFER_RACE, true},
                 {SC_KIND_GRAD_NORM_PARTIAL},
                 {SC_KIND_GRAD_NORM_COUNTS_REPLICAS, true}};
    size_t row = 0;
    while (row < SC_COUNT(kinds) && kinds[row].kind != finding->kind) row++;
    bool unnamed =
        finding->kind == SC_KIND_UNEXPLAINED && (!facts->ref || facts->ref->world == facts->test->world);
    if ((row == SC_COUNT(kinds) && !unnamed) || facts->test->world < 2) return;
    stretch where = finding->phase > SC_PHASE_BACKWARD    ? BEFORE_STEP
                    : finding->phase == SC_PHASE_BACKWARD ? IN_BACKWARD
                    : inputs                              ? BEFORE_MODULE
                                                          : IN_FORWARD;
    if (!place.record) place.record = facts->test->ranks;
    if (!all_were_seen(place.record, where) || (!place.call && where != BEFORE_STEP)) return;
    int step = facts->sketched ? 1 : (int)finding->step;
    calls ran = ran_in(facts->arena, &place, where, step);
    static const char *const phrases[] = {"just before", "in and just after the forward of",
                                          "in and around the backward of"};
    sc_text out = {.arena = arena};
    if (where == BEFORE_STEP)
        sc_text_add(&out, "from Python, between backward and the optimizer's step: ");
    else
        sc_text_printf(&out, "%s `%s`: ", phrases[where], sc_module_name(place.module));
    list(&out, &ran);
    size_t alone = out.size;
    compare(&out, facts, &place, where, step, ran.count);
    /* A list alone says little, unless the kind is about a collective. */
    bool about_one = !unnamed && (ran.count || !kinds[row].at_fault);
    if (about_one || out.size > alone) finding->collectives = out.data;
    const sc_call_site *call = !unnamed && kinds[row].at_fault ? suspect(&ran, finding->kind) : NULL;
    if (call) sc_point_at(arena, finding, call, sc_format(arena, "the %s", sc_collective_name(arena, call)));
}
