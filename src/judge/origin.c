#include "judge/origin.h"

#include "judge/blocks.h"
#include "judge/parts.h"

static bool was_called(const sc_record *record, int module) {
    SC_EACH (const sc_entry, entry, &record->steps.items[0].entries)
        if (entry->module == module) return true;
    return false;
}

static const sc_module *maker_of(const sc_site *site) {
    int up = site->output == site->backward ? site->module->parent : -1;
    while (up >= 0 && !was_called(site->record, up))
        up = site->record->modules.items[up].parent; /* a list of layers */
    return up >= 0 ? &site->record->modules.items[up] : site->module;
}

const char *sc_site_maker(const sc_site *site) {
    const sc_module *maker = maker_of(site);
    return sc_module_name(maker->parent < 0 ? site->module : maker); /* a root would say nothing */
}

bool sc_lies_in_maker(const sc_site *other, const sc_site *site) {
    int maker = maker_of(site)->id, up = other->record == site->record ? other->module->id : -1;
    while (up >= 0 && up != maker) up = site->record->modules.items[up].parent;
    return up >= 0;
}

const sc_site *sc_gradient_given_to(const sc_sites *sites, const sc_site *passed_on) {
    if (!passed_on->backward || passed_on->output || passed_on->whole < 0) return NULL;
    for (const sc_site *site = passed_on; site > sites->items && site[-1].backward; site--)
        if (site[-1].module == passed_on->module) return site[-1].output ? site - 1 : NULL;
    return NULL;
}

bool sc_vocabulary_is_split(const sc_origin *o) {
    for (size_t i = o->sites.count; i-- > 0;)
        if (!o->sites.items[i].backward && o->sites.items[i].output && o->sites.items[i].whole >= 0 &&
            o->seen[i].type == SC_SLICES)
            return true;
        else if (!o->sites.items[i].backward && o->seen[i].type == SC_COPIES && !o->sites.items[i].is_loss)
            break;
    const sc_pieces *table = &o->facts->layout.by_whole[0];
    return table->count > 1 && !table->items[0]->parameter->gathered &&
           sc_map_count(&table->items[0]->map, 0) < sc_whole_count(sc_whole_at(o->facts, 0));
}

/* The factor by which parts are a multiple of the reference's gradient, or 0 if they are none. */
static double multiple_of_reference(const sc_origin *o, const sc_parts *parts, int whole,
                                    const sc_values *ref) {
    sc_diff diff = sc_parts_measure(parts, whole, ref, 1);
    double factor = sc_diff_scale(&diff);
    if (!(factor > 0) || !isfinite(factor)) return 0;
    diff = sc_parts_measure(parts, whole, ref, factor);
    return sqrt(diff.diff2) <= o->at->gradients[whole].limit && !diff.non_finite_mismatch ? factor : 0;
}

double sc_copies_add_up(const sc_origin *o, int whole) {
    if (!(o->at->gradients[whole].copies_gap > o->at->gradients[whole].noise)) return 0;
    SC_SCRATCH(scratch);
    const sc_shape *shape = &sc_whole_at(o->facts, whole)->start.tensor.shape;
    sc_parts parts = sc_whole_parts(scratch, &o->facts->layout, whole, SC_AT_GRAD, o->step);
    sc_tensor sum = sc_tensor_new(scratch, SC_F64, shape);
    SC_EACH (const sc_part, part, &parts)
        SC_EACH (const sc_block, b, &part->map)
            for (int64_t i = 0; b->whole == whole && i < b->rows * b->columns; i++)
                ((double *)sum.data)[b->at + i / b->columns * b->at_row_stride +
                                     i % b->columns * b->at_column_stride] +=
                    part->values.scale *
                    sc_tensor_at(&part->values.tensor,
                                 b->first + i / b->columns * b->row_stride + i % b->columns);
    sc_block all = sc_block_run(whole, 0, 0, sc_shape_count(shape));
    sc_part summed = {parts.items[0].piece, parts.items[0].entry, {sum, 1, false}, {&all, 1, 1}};
    sc_values ref;
    if (!sc_whole_values(scratch, o->facts->reference, whole, SC_AT_GRAD, o->step, &ref)) return 0;
    return multiple_of_reference(o, &(sc_parts){&summed, 1, 1}, whole, &ref);
}

/* Gradients that are never cleared would have shown at step 2 already. */
static bool begins_with_the_clip(const sc_origin *o) {
    const sc_step *step = sc_trace_step(o->facts->test, 0, o->step);
    return o->step > 2 && step->loss_factor >= 1 && o->facts->test->steer && o->facts->test->world > 1 &&
           (o->at->clip_acts || step->max_value > 0) && 2 * o->at->wrong_gradients > o->facts->wholes;
}

static void found(sc_origin *o, sc_source source, sc_phase phase) {
    o->source = source;
    o->phase = phase;
}

static void found_in_gradient(sc_origin *o) {
    const sc_gradient *gradient = &o->at->gradients[o->whole];
    SC_SCRATCH(scratch);
    sc_parts parts = sc_whole_parts(scratch, &o->facts->layout, o->whole, SC_AT_GRAD, o->step);
    sc_values ref;
    bool one_value = parts.count && !gradient->diff.non_finite_mismatch &&
                     !(gradient->copies_gap > gradient->copies_limit) &&
                     sc_whole_values(scratch, o->facts->reference, o->whole, SC_AT_GRAD, o->step, &ref);
    if (one_value) o->multiple = multiple_of_reference(o, &parts, o->whole, &ref);
    found(o, SC_FROM_GRADIENT,
          one_value && o->multiple == 0 && begins_with_the_clip(o) ? SC_PHASE_NORM : SC_PHASE_GRAD);
}

/* Numbers that are drawn outside all inner modules may go into the loss alone. */
static bool loss_may_be_random(const sc_trace *trace) {
    for (const sc_record *record = trace->ranks; record < trace->ranks + trace->world; record++)
        SC_EACH (const sc_pass, pass, &record->passes)
            SC_EACH (const int, id, &pass->random_modules)
                if (*id == pass->root || record->modules.items[*id].parent < 0) return true;
    return false;
}

/* By the last output that could be compared, or else by a loss that is precise enough to tell. */
static bool forward_ends_right(const sc_origin *o) {
    if (sc_is_bypassed(o)) return false; /* no block's output reaches the end */
    for (size_t i = o->sites.count; i-- > 0;) {
        const sc_site *site = &o->sites.items[i];
        if (!site->backward && site->output && !site->is_loss && o->seen[i].type != SC_UNRELATED)
            return o->seen[i].type > SC_WRONG;
    }
    return o->at->loss.known && !o->at->loss.wrong && !o->facts->arithmetic->narrow;
}

static void search_after_forward(sc_origin *o) {
    const sc_loss_gap *loss = &o->at->loss;
    size_t first = sc_first_backward_site(o);
    o->whole = sc_first_wrong_gradient(o);
    o->weighted_by_batch = first < o->sites.count && o->seen[first].type > SC_WRONG &&
                           o->seen[first].factor_spread > o->seen[first].limit;
    /* Losses from local statistics can average to the right one. */
    bool local = o->whole >= 0 && loss->test.ranks_disagree && loss->factor == 1 && sc_vocabulary_is_split(o);
    if (loss->wrong || local || o->weighted_by_batch) {
        found(o, SC_FROM_LOSS, SC_PHASE_LOSS);
    } else if (o->whole < 0) {
        found(o, SC_FROM_FACTOR, SC_PHASE_GRAD);
    } else {
        o->site = sc_first_wrong_backward(o);
        bool at_the_loss = o->site == (int)first && o->seen[first].type == SC_WRONG;
        if (o->site < 0)
            found_in_gradient(o);
        else
            found(o, SC_FROM_BACKWARD, at_the_loss ? SC_PHASE_LOSS : SC_PHASE_BACKWARD);
    }
    o->forward_right =
        forward_ends_right(o) && !(o->phase == SC_PHASE_LOSS &&
                                   (loss_may_be_random(o->facts->test) || loss_may_be_random(o->facts->ref)));
}

/* In the bypassed step a fault stays in its block, so whatever is right elsewhere says nothing about it. */
static void look_in_one_block(sc_origin *o) {
    const sc_module *wrong = sc_block_holding(sc_whole_at(o->facts, sc_worst_in_blocks(o->facts))->first);
    SC_EACH (const sc_site, site, &o->sites) {
        const sc_module *block = sc_enclosing_block(site->record, site->module);
        if (block ? !wrong || !sc_equal(block->name, wrong->name) : wrong && !site->backward)
            o->seen[site - o->sites.items].type = SC_UNRELATED;
    }
}

static void search_activations(sc_origin *o, const sc_activations *activations) {
    o->sites = activations->sites;
    o->seen = activations->seen;
    if (sc_is_bypassed(o)) look_in_one_block(o);
    o->site = sc_first_wrong_forward(o);
    if (o->site >= 0) {
        found(o, SC_FROM_FORWARD, SC_PHASE_FORWARD);
    } else if (o->facts->inference) {
        o->site = sc_final_output(activations);
        found(o, SC_FROM_OUTPUT, SC_PHASE_FORWARD);
    } else {
        search_after_forward(o);
    }
    sc_relater relater = activations->relater;
    if (o->site >= 0) o->relation = sc_relate(&relater, &o->sites.items[o->site], o->seen[o->site].limit);
}

/* A correct layout may hold any one intermediate differently, so it takes a run of wrong ones: this is the
 * start of the stretch to the end in which they most outnumber the right ones. -1 if there is none. */
static int first_wrong_output(const sc_origin *o) {
    int first = -1, lead = 0, best = 0;
    for (size_t i = o->sites.count; i-- > 0;) {
        lead += (o->seen[i].type == SC_WRONG) - (o->seen[i].type == SC_COPIES);
        if (lead <= best) continue;
        best = lead;
        first = (int)i;
    }
    return first;
}

static bool is_only_scaled(const sc_gradient *g) {
    double across2 = g->error * g->error - pow(g->factor * g->size, 2);
    return fabs(g->factor) > g->factor_limit && across2 <= g->limit * g->limit &&
           g->copies_gap <= g->copies_limit;
}

static void search_sketches(sc_origin *o) {
    const sc_facts *facts = o->facts;
    const sc_activations *activations = sc_compare_sketched_outputs(facts, o->step);
    o->by_sketches = true;
    o->sites = activations->sites;
    o->seen = activations->seen;
    o->site = sc_is_bypassed(o) ? -1 : first_wrong_output(o); /* a bypassed fault does not spread */
    for (int whole = 0; whole < facts->wholes; whole++)
        if (sc_whole_at(facts, whole)->used && sc_gradient_is_wrong(facts, o->step, whole)) o->whole = whole;
    if (sc_is_bypassed(o)) {
        const sc_gradient *worst = &o->at->gradients[o->whole = sc_worst_in_blocks(facts)];
        if (o->at->wrong_gradients == 1 && is_only_scaled(worst)) o->multiple = 1 + worst->factor;
    }
    /* Shards that are clipped by different factors add up to a sketch that is no multiple of the right one.
     */
    bool clipped =
        o->step > 2 && !sc_is_bypassed(o) && o->at->clip_acts && 4 * o->at->wrong_gradients > facts->wholes;
    if (o->site >= 0)
        found(o, SC_FROM_FORWARD, SC_PHASE_FORWARD);
    else if (o->at->loss.wrong)
        found(o, SC_FROM_LOSS, SC_PHASE_LOSS);
    else
        found(o, clipped ? SC_FROM_CLIP : SC_FROM_GRADIENT, clipped ? SC_PHASE_NORM : SC_PHASE_GRAD);
}

const sc_origin *sc_find_origin(const sc_facts *facts, int step) {
    sc_origin *o = SC_NEW(facts->arena, sc_origin, 1);
    *o = (sc_origin){facts, step, &facts->at[step], .site = -1, .whole = -1};
    if (o->at->loss.equal && !sc_is_bypassed(o)) o->clipping = sc_clipping_of(facts, step);
    const sc_hand_over *handed =
        sc_is_bypassed(o) && !o->at->wrong_gradients ? sc_wrong_hand_over(facts, -1) : NULL;
    if (handed) {
        found(o, SC_FROM_HAND_OVER, handed->backward ? SC_PHASE_BACKWARD : SC_PHASE_FORWARD);
    } else if (o->clipping.pattern) {
        found(o, SC_FROM_CLIP, SC_PHASE_NORM);
        o->forward_right = true;
    } else if (facts->sketched && facts->ref->focus_step != step &&
               (o->at->loss.wrong || o->at->wrong_gradients)) {
        search_sketches(o);
    } else {
        search_activations(o, facts->inference ? facts->inference : sc_compare_activations(facts, step));
    }
    return o;
}

static bool lies_in_a_wrong_block(const sc_origin *o) {
    const sc_site *site = o->site >= 0 ? &o->sites.items[o->site] : NULL;
    const sc_module *block = site ? sc_enclosing_block(site->record, site->module) : NULL;
    SC_EACH (const sc_whole, whole, &o->facts->reference->wholes) {
        const sc_module *holder = sc_block_holding(whole->first);
        bool here = site ? block && holder && sc_equal(block->name, holder->name) : whole->index == o->whole;
        if (here) return sc_block_is_wrong(o->facts, whole->index);
    }
    return false;
}

const sc_origin *sc_sharpest_origin(const sc_origin *o) {
    const sc_facts *facts = o->facts;
    int wrong = sc_wrong_blocks(facts);
    if (sc_is_bypassed(o) || !wrong || 2 * wrong > facts->blocks.count ||
        (!o->by_sketches && lies_in_a_wrong_block(o)))
        return o;
    return sc_find_origin(facts, facts->blocks.step);
}

sc_scope sc_origin_scope(sc_arena *arena, const sc_origin *o) {
    sc_scope scope = {1U << o->phase, o->step, o->step};
    if (!o->forward_right) scope.phases |= SC_IN(INIT) | SC_IN(FORWARD);
    if (o->step > 1) scope.phases |= SC_IN(INIT); /* weights that were not matched have moved since */
    for (int whole = 0; o->source == SC_FROM_GRADIENT && whole < o->facts->wholes; whole++)
        if (sc_gradient_is_wrong(o->facts, o->step, whole))
            SC_PUSH(arena, &scope.tensors, sc_strdup(arena, sc_whole_at(o->facts, whole)->name));
    return scope;
}

bool sc_may_be_kernel_noise(const sc_origin *o) {
    const sc_facts *facts = o->facts;
    bool small = facts->arithmetic->narrow && facts->has_twin && !facts->test_twin &&
                 o->at->wrong_gradients && o->sites.count;
    for (int whole = 0; whole < facts->wholes && small; whole++) {
        const sc_gradient *g = &o->at->gradients[whole];
        small = g->copies_gap <= g->copies_limit &&
                (!g->testable || g->error <= g->limit || sc_fits_noisy_kernel(g->error / g->size));
    }
    SC_EACH (const sc_pass, pass, &facts->test->ranks[0].passes)
        small &= !pass->compiled; /* its twin runs other code */
    return small;
}
