#include "diagnose/source.h"

#include "diagnose/diagnose.h"
#include "judge/tokens.h"

enum { LINES_BEFORE = 24, LINES_AFTER = 2, WIDEST_LINE = 200 }; /* that a report may show */
enum { SHORT_FUNCTION = 4 };                                    /* lines: it only wraps a collective */

static bool counts(const sc_trace *trace, const sc_record *record, const sc_call_site *call) {
    const sc_pass *pass = sc_equal(call->what, "module") ? &record->passes.items[call->pass] : NULL;
    return pass && (!trace->steps || (pass->training && !pass->rehearsal));
}

sc_called sc_called_module(const sc_trace *trace, int rank, int module, int turn, int pass) {
    const sc_record *record = &trace->ranks[rank];
    sc_called found = {record, &record->modules.items[module]};
    int earlier = 0;
    SC_EACH (const sc_call_site, call, &record->code.calls) {
        if (call->module != module || !sc_equal(call->what, "module")) continue;
        bool same_pass = found.call && found.call->pass == call->pass;
        earlier = same_pass ? earlier + 1 : 0;
        if (!found.call || (same_pass ? earlier <= turn
                                      : counts(trace, record, call) &&
                                            (call->pass <= pass || !counts(trace, record, found.call))))
            found.call = call;
    }
    return found;
}

sc_called sc_called_at(const sc_origin *o, size_t index) {
    const sc_site *site = &o->sites.items[index];
    if (!site->test.count) return (sc_called){0};
    int turn = 0, pass = -1;
    for (const sc_site *other = o->sites.items; other < o->sites.items + o->sites.count; other++)
        turn += other->module == site->module && !other->backward && other->output &&
                other->ref.items[0]->pass == site->ref.items[0]->pass &&
                other->ref.items[0]->call < site->ref.items[0]->call;
    /* Of a wrapper and the module inside it, the one with the reference's name. */
    const sc_entry *entry = site->test.items[0].entries.items[0];
    SC_EACH (const sc_counterpart, counterpart, &site->test) {
        const sc_entry *other = counterpart->entries.items[0];
        if (sc_equal(o->facts->test->ranks[other->rank].modules.items[other->module].name,
                     site->module->name))
            entry = other;
    }
    const sc_entries *entries = &site->test.items[0].entries;
    const sc_relation *relation = &o->relation;
    for (size_t i = entries->count;
         (int)index == o->site && relation->overlays.count == entries->count && i-- > 0;)
        if (!relation->overlays.items[i].right && entries->items[i]->module == entry->module &&
            entries->items[i]->rank == entry->rank)
            pass = entries->items[i]->pass;
    return sc_called_module(o->facts->test, entry->rank, entry->module, turn, pass);
}

sc_called sc_called_holder(const sc_facts *facts, int whole) {
    SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole])
        if ((*piece)->module >= 0)
            return sc_called_module(facts->test, (*piece)->record->rank, (*piece)->module, 0, -1);
    return (sc_called){0};
}

const sc_call_site *sc_first_call(const sc_record *record, const char *what, int step) {
    SC_EACH (const sc_call_site, call, &record->code.calls)
        if (call->step == step && sc_equal(call->what, what)) return call;
    return step > 1 ? sc_first_call(record, what, 1) : NULL;
}

const sc_call_site *sc_call_within_window(const sc_record *record, const char *what, int step) {
    const sc_call_site *found = NULL;
    bool begun = false;
    SC_EACH (const sc_call_site, call, &record->code.calls) {
        if (call->step != step) continue;
        if (found && sc_equal(call->what, "backward")) return found;
        begun |= sc_equal(call->what, "backward");
        if (begun && !found && sc_equal(call->what, what)) found = call;
    }
    return NULL;
}

bool sc_is_within(const sc_record *record, int module, int ancestor) {
    while (module >= 0 && module != ancestor) module = record->modules.items[module].parent;
    return module >= 0;
}

static const sc_line *first_own(const sc_stack *stack) {
    SC_EACH (sc_line *const, line, stack)
        if (!(*line)->library) return *line;
    return stack->count ? stack->items[0] : NULL;
}

/* Many collectives share one helper, so its caller says more; in a module, the line in its own code does. */
const sc_line *sc_line_of(const sc_call_site *call) {
    if (!call->collective || !call->stack.count) return first_own(&call->stack);
    size_t last = call->stack.count - 1, at = call->module >= 0 && !call->backward ? last : 0;
    sc_line *const *lines = call->stack.items;
    while (at < last && (lines[at]->library || lines[at]->shared ||
                         (lines[at + 1]->shared && lines[at]->number - lines[at]->begins < SHORT_FUNCTION)))
        at++;
    return lines[at];
}

const char *sc_line_name(sc_arena *arena, const sc_line *line) {
    return line ? sc_format(arena, "%s:%d", line->file, line->number) : "an unknown line";
}

static const char *text_from(sc_arena *arena, const sc_line *line, int first) {
    SC_SCRATCH(scratch);
    sc_bytes file = sc_source_text(scratch, line);
    sc_text text = {.arena = arena};
    int number = 1, column = 0;
    for (size_t at = 0; at < file.size && number <= line->number + LINES_AFTER; at++) {
        char byte = file.data[at];
        column = byte == '\n' ? 0 : column + 1;
        if (number >= first && column <= WIDEST_LINE && byte != '\r')
            sc_text_append(&text, byte == '\t' ? "    " : &byte, byte == '\t' ? 4 : 1);
        number += byte == '\n';
    }
    return sc_text_string(&text);
}

static void add_line(sc_arena *arena, sc_finding *finding, const sc_line *line, int from, const char *role) {
    int first = SC_MAX(SC_MAX(SC_MIN(line->begins, line->number), line->number - LINES_BEFORE), 1);
    SC_PUSH(arena, &finding->code,
            (sc_code){sc_line_name(arena, line), sc_strdup(arena, role), text_from(arena, line, first), first,
                      SC_MIN(from, line->number), line->number});
}

/* `from` is where the suspect lines begin in the function of the innermost line, which is shown too. */
static void point(sc_arena *arena, sc_finding *finding, const sc_stack *stack, const sc_line *main, int from,
                  const char *role) {
    if (finding->code.count || !main) return;
    const sc_line *inner = stack->items[0];
    add_line(arena, finding, main, main == inner ? from : main->number,
             main != inner && inner->library ? "your line that leads to it" : role);
    if (main != inner) add_line(arena, finding, inner, from, inner->library ? role : "the call itself");
}

void sc_point_at(sc_arena *arena, sc_finding *finding, const sc_call_site *call, const char *role) {
    if (call) point(arena, finding, &call->stack, sc_line_of(call), INT32_MAX, role);
}

static const sc_line *in_same_function(const sc_stack *stack, const sc_line *like) {
    SC_EACH (sc_line *const, line, stack)
        if ((*line)->begins == like->begins && sc_equal((*line)->file, like->file)) return *line;
    return NULL;
}

/* The line of the last module that the function of `line` had called before `end`, or the function's first.
 */
static int since_last_module(const sc_called *place, const sc_call_site *end, const sc_line *line) {
    const sc_record *record = place->record;
    for (const sc_call_site *call = end; call-- > record->code.calls.items;) {
        if (!sc_equal(call->what, "module")) continue;
        if (sc_is_within(record, place->module->id, call->module)) break;
        const sc_line *earlier = in_same_function(&call->stack, line);
        if (earlier) return earlier->number;
    }
    return sc_equal(line->function, "<module>") ? line->number : line->begins;
}

static const char *name_of(sc_arena *arena, const char *format, const sc_called *place) {
    return sc_format(arena, "%s `%s`", format, sc_module_name(place->module));
}

static void point_before(sc_arena *arena, sc_finding *finding, const sc_called *place) {
    const sc_stack *stack = &place->call->stack;
    if (stack->count)
        point(arena, finding, stack, first_own(stack), since_last_module(place, place->call, stack->items[0]),
              name_of(arena, "the code that makes the input of", place));
}

static const sc_call_site *end_of(const sc_called *place) {
    const sc_call_site *call = place->call + 1,
                       *end = place->record->code.calls.items + place->record->code.calls.count;
    while (call < end && (call->collective || sc_equal(call->what, "loss") ||
                          (call->module != place->module->id &&
                           sc_is_within(place->record, call->module, place->module->id))))
        call++;
    return call;
}

/* In a forward, all that the module's children gave was right, so only the lines after them are suspect. */
static void point_inside(sc_arena *arena, sc_finding *finding, const sc_called *place, bool forward) {
    const sc_call_site *call = place->call;
    const sc_line *body = first_own(&call->body), *caller = first_own(&call->stack);
    if (!body) {
        sc_point_at(arena, finding, call, name_of(arena, "the call of", place));
    } else if (!finding->code.count) {
        if (body->library && caller && !caller->library)
            add_line(arena, finding, caller, caller->number, "your line that leads to it");
        add_line(arena, finding, body, forward ? since_last_module(place, end_of(place), body) : body->begins,
                 name_of(arena, "the `forward` of", place));
    }
}

/* The module that a finding names, or that holds the weight which it names. */
static sc_called subject_of(const sc_facts *facts, const sc_finding *finding) {
    const sc_origin *o = facts->origin;
    if (!finding->tensor) return (sc_called){0};
    const sc_ids *wholes = sc_wholes_named(facts->reference, finding->tensor);
    if (wholes->count) return sc_called_holder(facts, wholes->items[0]);
    if (o && o->site >= 0 && sc_equal(sc_module_name(o->sites.items[o->site].module), finding->tensor))
        return sc_called_at(o, (size_t)o->site);
    for (size_t i = 0; o && i < o->sites.count; i++)
        if (o->sites.items[i].test.count &&
            sc_equal(sc_module_name(o->sites.items[i].module), finding->tensor))
            return sc_called_at(o, i);
    for (int rank = 0; rank < facts->test->world; rank++)
        SC_EACH (const sc_module, module, &facts->test->ranks[rank].modules)
            if (sc_equal(sc_module_name(module), finding->tensor))
                return sc_called_module(facts->test, rank, module->id, 0, -1);
    return (sc_called){0};
}

/* A pipeline computes its loss on the last rank. */
static const sc_call_site *on_any_rank(const sc_trace *test, const char *what, int64_t step) {
    const sc_call_site *call = NULL;
    for (int rank = test->world; rank-- > 0 && !call;)
        call = sc_first_call(&test->ranks[rank], what, (int)step);
    return call;
}

/* A loss is weighted between its function and `backward`. A trainer may hide either from the user. */
static void point_at_loss(sc_arena *arena, const sc_facts *facts, sc_finding *finding, bool weighting) {
    const sc_call_site *loss = on_any_rank(facts->test, "loss", finding->step),
                       *backward = on_any_rank(facts->test, "backward", finding->step);
    const sc_line *own = backward ? first_own(&backward->stack) : NULL;
    bool hidden = own && own != backward->stack.items[0] && loss && first_own(&loss->stack) != own;
    if (loss && (!weighting || hidden)) sc_point_at(arena, finding, loss, "the loss");
    if (!own) return;
    const sc_record *last = &facts->test->ranks[facts->test->world - 1];
    const sc_call_site *before = loss ? loss : sc_first_call(last, "module", 1);
    const sc_line *from = before ? in_same_function(&before->stack, backward->stack.items[0]) : NULL;
    point(arena, finding, &backward->stack, own, from ? from->number : INT32_MAX,
          from ? "from the loss to its backward" : "the loss's backward");
}

static void point_at_activation(sc_arena *arena, const sc_facts *facts, sc_finding *finding,
                                sc_called subject) {
    const sc_origin *o = facts->origin;
    const sc_site *site =
        o && o->site >= 0 && finding->effect == SC_MISMATCH ? &o->sites.items[o->site] : NULL;
    bool forward = finding->phase == SC_PHASE_FORWARD;
    /* The tensor was made outside its site's module, by the caller. */
    bool outside = site && site->output == site->backward && sc_equal(sc_site_maker(site), finding->tensor);
    sc_called near = outside ? sc_called_at(o, (size_t)o->site) : (sc_called){0};
    if (near.call && forward) {
        sc_tell_collectives(arena, facts, finding, near, true);
        point_before(arena, finding, &near);
    } else if (near.call) {
        sc_tell_collectives(arena, facts, finding, near, false);
        sc_point_at(arena, finding, near.call, name_of(arena, "what follows the call of", &near));
    } else if (subject.call) {
        sc_tell_collectives(arena, facts, finding, subject, false);
        if (finding->answer == SC_BUG) point_inside(arena, finding, &subject, forward && site);
        sc_point_at(arena, finding, subject.call, name_of(arena, "the call of", &subject));
    }
}

/* A prompt and the tokens after it are often read from different lines, so the wrong token's own pass counts.
 */
static void point_at_token(sc_arena *arena, const sc_facts *facts, sc_finding *finding, sc_called subject) {
    const sc_token_facts *all = facts->tokens;
    const sc_series *series = all && all->proof && all->origin ? all->origin->test : NULL;
    const sc_token *place = series ? sc_first_wrong_place(all) : NULL;
    const sc_entry *entry = place ? series->by_pass[place->pass] : NULL;
    if (!entry || !subject.call || subject.record->rank != entry->rank) return;
    sc_called near = sc_called_module(facts->test, entry->rank, entry->module, series->call - 1, entry->pass);
    subject = sc_called_module(facts->test, entry->rank, subject.module->id, 0, entry->pass);
    if (near.call && near.module != subject.module)
        point_before(arena, finding, &near);
    else
        point_inside(arena, finding, &subject, false);
}

static void point_at_making(sc_arena *arena, sc_finding *finding, const sc_called *subject) {
    if (subject->call)
        point(arena, finding, &subject->call->made, first_own(&subject->call->made), INT32_MAX,
              name_of(arena, "the making of", subject));
}

static void point_at_gradient(sc_arena *arena, const sc_facts *facts, sc_finding *finding,
                              sc_called subject) {
    sc_tell_collectives(arena, facts, finding, subject, false);
    switch (finding->kind) {
    case SC_KIND_ACCUMULATION_LOST:
        sc_point_at(arena, finding,
                    sc_call_within_window(facts->test->ranks, "zero_grad", (int)finding->step),
                    "where the gradients are cleared");
        sc_point_at(arena, finding, on_any_rank(facts->test, "step", finding->step), "the optimizer's step");
        break;
    case SC_KIND_WEIGHTS_UNTIED:
    case SC_KIND_TIED_GRAD_NOT_SYNCED: point_at_making(arena, finding, &subject); break;
    case SC_KIND_DP_GRAD_NOT_SYNCED:
    case SC_KIND_BUFFER_RACE:
        sc_point_at(arena, finding, on_any_rank(facts->test, "backward", finding->step),
                    "the loss's backward");
        break;
    default:
        if (facts->origin && facts->origin->source == SC_FROM_FACTOR)
            point_at_loss(arena, facts, finding, true);
        else if (facts->origin && 2 * facts->origin->at->wrong_gradients > facts->wholes &&
                 finding->kind == SC_KIND_UNEXPLAINED && !facts->origin->by_sketches)
            sc_point_at(arena, finding, on_any_rank(facts->test, "backward", finding->step),
                        "the loss's backward");
        else if (subject.call)
            point_inside(arena, finding, &subject, false);
    }
}

void sc_locate(sc_arena *arena, const sc_facts *facts, sc_finding *finding, sc_called subject) {
    const sc_trace *test = facts->test;
    if (finding->kind == SC_KIND_AUX_LOSS_SCALE) point_at_loss(arena, facts, finding, true);
    if (finding->token.known && finding->phase == SC_PHASE_FORWARD && !facts->origin)
        point_at_token(arena, facts, finding, subject);
    switch (finding->phase) {
    case SC_PHASE_INIT: point_at_making(arena, finding, &subject); break;
    case SC_PHASE_INPUT:
        SC_EACH (const sc_call_site, call, &test->ranks[0].code.calls)
            if (counts(test, test->ranks, call))
                sc_point_at(arena, finding, call, "where the batch enters the model");
        break;
    case SC_PHASE_FORWARD:
    case SC_PHASE_BACKWARD: point_at_activation(arena, facts, finding, subject); break;
    case SC_PHASE_LOSS:
        point_at_loss(arena, facts, finding,
                      finding->kind == SC_KIND_MEAN_OF_MEANS || !isnan(finding->factor));
        break;
    case SC_PHASE_GRAD: point_at_gradient(arena, facts, finding, subject); break;
    case SC_PHASE_NORM:
        sc_tell_collectives(arena, facts, finding, subject, false);
        sc_point_at(arena, finding, on_any_rank(test, "clip", finding->step), "the clip");
        sc_point_at(arena, finding, on_any_rank(test, "step", finding->step), "the step after the clip");
        break;
    case SC_PHASE_UPDATE:
        sc_point_at(arena, finding, on_any_rank(test, "step", finding->step), "the optimizer's step");
        break;
    }
}

void sc_find_sources(sc_findings *findings, const sc_facts *facts) {
    SC_EACH (sc_finding, finding, findings)
        if (finding->answer != SC_INCONCLUSIVE || finding->effect == SC_MISMATCH)
            sc_locate(findings->arena, facts, finding, subject_of(facts, finding));
}
