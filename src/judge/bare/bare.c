#include "judge/bare/bare.h"

#include <math.h>

#include "judge/bare/comparison.h"
#include "judge/resolution.h"

enum { MOST_EXAMPLES = 3 };
static const double SAME_NUMBER = 0x1p-16; /* relative: a saved loss was computed in fp32 */

void sc_note_change(sc_comparison *self, sc_change_of_form change, const char *text, ...) {
    va_list arguments;
    va_start(arguments, text);
    const char *note = sc_vformat(self->arena, text, arguments);
    va_end(arguments);
    SC_PUSH(self->arena, &self->changes[change], note);
}

static const char *some_of(sc_arena *arena, const sc_strings *list) {
    sc_text text = {.arena = arena};
    for (size_t i = 0; i < SC_MIN(list->count, MOST_EXAMPLES); i++)
        sc_text_printf(&text, "%s%s", i ? "; " : "", list->items[i]);
    if (list->count > MOST_EXAMPLES) sc_text_printf(&text, "; and %zu more", list->count - MOST_EXAMPLES);
    return sc_text_string(&text);
}

static void describe_changes(const sc_comparison *self) {
    static const char *const labels[] = {"renamed", "cast",     "transposed", "fused",
                                         "split",   "permuted", "reshaped",   "tied"};
    bool moved = false;
    for (int change = 0; change < SC_CHANGES; change++) {
        if (!self->changes[change].count) continue;
        sc_verdict_fact(self->verdict, labels[change], "%s", some_of(self->arena, &self->changes[change]));
        moved |= change != SC_CAST && change != SC_TIED;
    }
    if (moved)
        sc_verdict_note(self->verdict,
                        "files cannot show that the model which loads the test expects these names and "
                        "this order: `shardcheck check` on a forward pass of each can");
    if (self->inexact)
        sc_verdict_note(self->verdict,
                        "%zu agree within their limits but are no exact copies or casts, as a faithful "
                        "conversion would be",
                        self->inexact);
}

static void report_open(const sc_comparison *self, const sc_items *items, sc_kind kind, const char *own,
                        const char *other) {
    sc_verdict *verdict = self->verdict;
    size_t count = 0;
    SC_EACH (const sc_item, item, items) {
        if (item->settled) continue;
        const char *name = sc_strdup(&verdict->arena, item->stored->name);
        SC_PUSH(&verdict->arena, &verdict->unmatched, name);
        if (count++ >= SC_MOST_BARE_FINDINGS) continue;
        sc_find(
            &verdict->findings, SC_NOT_COMPARED, kind, name, 1, SC_PHASE_FORWARD, "`%s` is %s: %s", name, own,
            item->found > 0 ? sc_format(self->arena, "the %s has only %s of its values", other,
                                        sc_percent(self->arena, item->found))
                            : sc_format(self->arena, "the %s has neither its name nor its values", other));
    }
}

static const char *shown(sc_arena *arena, const sc_json *value) {
    sc_text text = {.arena = arena};
    sc_json_put_value(&text, NULL, value);
    return sc_format(arena, "%.80s", text.data);
}

/* Other numbers, such as a step or a learning rate, make another job. Text is mostly paths and dates. */
static void compare_values(sc_comparison *self, const sc_checkpoint *ref, const sc_checkpoint *test) {
    sc_table ours = {0};
    sc_strings texts = {0};
    size_t shared = 0, differing = 0;
    SC_EACH (sc_plain_value, value, &test->values)
        sc_table_put(self->arena, &ours, sc_hash_string(value->name), value);
    SC_EACH (const sc_plain_value, theirs, &ref->values) {
        const sc_plain_value *own = sc_table_get(&ours, sc_hash_string(theirs->name));
        if (!own) continue;
        const sc_json *a = theirs->value, *b = own->value;
        bool numbers = a->type == SC_JSON_NUMBER && b->type == SC_JSON_NUMBER,
             whole = numbers && a->number == floor(a->number) && b->number == floor(b->number);
        shared++;
        self->informative += numbers;
        if (sc_equal(shown(self->arena, a), shown(self->arena, b)) && sc_equal(a->text, b->text)) continue;
        if (numbers && fabs(a->number - b->number) <= (whole ? 0 : SAME_NUMBER * fabs(a->number))) continue;
        if (a->type == SC_JSON_STRING || b->type == SC_JSON_STRING)
            SC_PUSH(self->arena, &texts, sc_format(self->arena, "`%s`", theirs->name));
        else if (differing++ < SC_MOST_BARE_FINDINGS)
            sc_find(&self->verdict->findings, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, theirs->name, 1,
                    SC_PHASE_FORWARD, "`%s` is %s in the reference and %s in the test", theirs->name,
                    shown(self->arena, a), shown(self->arena, b))
                ->next = "save both at the same step, with the same settings";
    }
    if (texts.count) sc_verdict_note(self->verdict, "some text differs: %s", some_of(self->arena, &texts));
    if (ref->values.count + test->values.count > 2 * shared)
        sc_verdict_note(self->verdict, "%zu plain numbers or texts are in one file only",
                        ref->values.count + test->values.count - 2 * shared);
}

static void report_unread(const sc_comparison *self, const sc_checkpoint *checkpoint) {
    sc_verdict *verdict = self->verdict;
    SC_EACH (const char *, name, &checkpoint->unread) {
        if (verdict->uncompared.count >= SC_MOST_BARE_FINDINGS) break;
        sc_finding *finding =
            sc_find(&verdict->findings, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, *name, 1, SC_PHASE_FORWARD,
                    "`%s` in `%s` holds no plain values, and was not read", *name, checkpoint->path);
        finding->next = "save it as a plain tensor, or leave it out";
        SC_PUSH(&verdict->arena, &verdict->uncompared, finding->tensor);
    }
    if (checkpoint->left_out.count)
        sc_verdict_note(verdict, "other files in `%s` were not compared, unless you name them: %s",
                        checkpoint->path, some_of(self->arena, &checkpoint->left_out));
}

static void conclude(const sc_comparison *self, double wanted_resolution) {
    sc_verdict *verdict = self->verdict;
    size_t left_out = verdict->unmatched.count;
    verdict->parameter_coverage = (double)self->compared / (double)SC_MAX(self->ref.count, 1);
    sc_verdict_fact(verdict, "compared",
                    "%zu of the reference's %zu tensors; %zu differ, and %zu are exactly equal",
                    self->compared, self->ref.count, self->failed, self->identical);
    if (self->worst.tensor)
        sc_verdict_fact(verdict, "largest", "%.1e in `%s`, against a limit of %.1e", self->worst.error,
                        self->worst.tensor, self->worst.limit);
    describe_changes(self);
    sc_verdict_note(verdict, "bare files have no twin, so the limits come from the type alone");
    if (!self->failed && !self->reshaped) {
        sc_verdict_resolve(
            verdict, sc_resolution_among(self->arena, verdict->readings.items, verdict->readings.count));
        sc_require_resolution(verdict->resolution, wanted_resolution, &verdict->findings);
    }
    sc_verdict_decide(verdict, !left_out && self->informative);
    if (verdict->findings.count) {
        verdict->summary = verdict->findings.items[0].what;
    } else if (left_out) {
        verdict->summary =
            sc_format(&verdict->arena, "%zu tensor%s could not be compared; the other %zu agree", left_out,
                      left_out == 1 ? "" : "s", self->compared);
        verdict->next = "save them in fp64, fp32, bf16, fp16, fp8 with a scale, or a signed integer type";
    } else if (!self->informative) {
        verdict->summary = "the files hold no finite value to compare";
        verdict->next = "save the results that must agree";
    } else {
        verdict->summary = "every tensor agrees within the limit of its type";
    }
}

static sc_items items_of(sc_arena *arena, const sc_checkpoint *checkpoint) {
    sc_items items = {0};
    SC_EACH (const sc_stored, tensor, &checkpoint->tensors) SC_PUSH(arena, &items, (sc_item){tensor});
    return items;
}

sc_status sc_judge_bare(sc_arena *arena, const sc_checkpoint *ref, const sc_checkpoint *test,
                        double wanted_resolution, sc_verdict **out, sc_error *err) {
    sc_verdict *verdict = *out = sc_verdict_new("tensors");
    verdict->ref = sc_strdup(&verdict->arena, ref->path);
    verdict->test = sc_strdup(&verdict->arena, test->path);
    sc_comparison self = {arena, verdict, items_of(arena, ref), items_of(arena, test)};
    sc_pair_by_name(&self);
    sc_status status = sc_pair_by_value(&self, err);
    if (status != SC_OK) {
        sc_verdict_free(verdict);
        *out = NULL;
        return status;
    }
    compare_values(&self, ref, test);
    report_open(&self, &self.ref, SC_KIND_TENSOR_MISSING, "missing", "test");
    report_open(&self, &self.test, SC_KIND_TENSOR_EXTRA, "extra", "reference");
    report_unread(&self, ref);
    report_unread(&self, test);
    conclude(&self, wanted_resolution);
    return SC_OK;
}
