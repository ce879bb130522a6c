/* The further losses and norms that both logs hold. Each is judged as the lead is, beside the lead's norm or
 * loss, and its symptoms join the lead's. */
#include <string.h>

#include "logs/judge/facts.h"

const sc_log *sc_log_like(const sc_log *log, const sc_log *wanted, sc_log_part part) {
    bool norm = part == SC_LOG_OTHER_NORM;
    if (norm && !wanted->norm_name) return NULL;
    if (norm ? log->norm_name && log->norm_id == wanted->norm_id
             : part != SC_LOG_VALIDATION && log->loss_id == wanted->loss_id)
        return log;
    SC_EACH (sc_log *, other, &log->others)
        if ((*other)->part == part &&
            (norm ? (*other)->norm_id == wanted->norm_id : (*other)->loss_id == wanted->loss_id))
            return *other;
    return NULL;
}

static const sc_log *as_lead(sc_arena *arena, const sc_log *log, const sc_log *view) {
    sc_log *lead = SC_COPY(arena, view, 1);
    lead->part = SC_LOG_LEAD;
    lead->notes = log->notes;
    memset(&lead->others, 0, sizeof lead->others);
    SC_EACH (sc_log *, other, &log->others)
        if (*other != view) SC_PUSH(arena, &lead->others, *other);
    sc_log *former = SC_COPY(arena, log, 1);
    former->part = view->part;
    SC_PUSH(arena, &lead->others, former);
    return lead;
}

void sc_match_leads(sc_arena *arena, const sc_log **ref, const sc_log **test) {
    for (sc_log_part part = SC_LOG_OTHER_LOSS; part <= SC_LOG_OTHER_NORM; part++) {
        const sc_log *in_test = sc_log_like(*test, *ref, part), *in_ref = sc_log_like(*ref, *test, part);
        if (in_test && in_test != *test)
            *test = as_lead(arena, *test, in_test);
        else if (!in_test && in_ref)
            *ref = as_lead(arena, *ref, in_ref);
        else
            continue;
        return; /* a view of another norm stands beside the former loss */
    }
}

static bool proves_a_bug(const sc_log_differences *symptoms) {
    SC_EACH (const sc_log_difference, symptom, symptoms)
        if (symptom->finding.effect == SC_PROVES_BUG) return true;
    return false;
}

/* Where the lead has parted, the others follow, and only a factor says more. The limits of a loss were made
 * for a cross entropy, so in another loss a gap proves nothing. A mere term may be a sum in one layout and a
 * mean in another, or NaN on one rank. */
static void take_symptoms(sc_log_facts *facts, const sc_log_facts *other, bool lead_agrees) {
    sc_log_part part = other->series.part;
    SC_EACH (const sc_log_difference, each, &other->symptoms) {
        sc_log_difference symptom = *each;
        sc_finding *finding = &symptom.finding;
        bool of_norm = finding->phase == SC_PHASE_GRAD || finding->phase == SC_PHASE_NORM;
        if (finding->phase == SC_PHASE_UPDATE || of_norm != (part == SC_LOG_OTHER_NORM) ||
            !(lead_agrees || symptom.unmistakable))
            continue;
        if (other->series.ref->is_term || (!of_norm && !symptom.unmistakable && !isnan(finding->error)))
            finding->effect = SC_NOT_COMPARED;
        if (part == SC_LOG_VALIDATION && lead_agrees && !isnan(finding->factor)) {
            finding->effect = SC_JOBS_DIFFER;
            finding->next = sc_kind_advice(finding->kind = SC_KIND_LOGGED_VALUE_DIFFERS);
        }
        symptom.needs_settings &= !sc_same_start(facts);
        const char *name = of_norm ? other->series.test->norm_name : other->series.test->loss_name;
        finding->what = sc_format(facts->arena, "in `%s`, %s", name, finding->what);
        SC_PUSH(facts->arena, &facts->symptoms, symptom);
    }
}

static bool find_other(const sc_log_facts *facts, const sc_log *ref, const sc_log_judging *how,
                       sc_log_facts *out) {
    const sc_log *test = sc_log_like(facts->series.test, ref, ref->part);
    *out = (sc_log_facts){facts->arena};
    if (!test || sc_log_align_like(&facts->series, facts->arena, ref, test, &out->series) != SC_OK)
        return false;
    out->limits = sc_log_limits_for(&out->series, facts->limits.precision);
    for (size_t i = 0; i < how->baseline_count; i++) {
        const sc_log *baseline = sc_log_like(how->baselines[i], ref, ref->part);
        sc_log_series healthy;
        if (baseline && sc_log_align(facts->arena, ref, baseline, false, &healthy, NULL) == SC_OK)
            sc_log_limits_add_baseline(&out->limits, &healthy);
    }
    sc_find_log_symptoms(out);
    return (ref->part == SC_LOG_OTHER_NORM ? out->series.norms : out->series.losses) || out->symptoms.count;
}

static bool are_apart(const sc_log_number *a, const sc_log_number *b) {
    if (!isfinite(a->number) || !isfinite(b->number)) return isfinite(a->number) != isfinite(b->number);
    double last_digit = pow(10, -SC_MIN(a->decimals, b->decimals));
    return fabs(a->number - b->number) > UNREAD_GAP * fabs(a->number) + 1.5 * last_digit;
}

static bool columns_differ(const sc_log_unread *ref, const sc_log_unread *test, int shift) {
    for (size_t i = 0, j = 0; i < ref->values.count && j < test->values.count;) {
        const sc_log_number *a = &ref->values.items[i], *b = &test->values.items[j];
        if (a->step == b->step + shift && are_apart(a, b)) return true;
        i += a->step <= b->step + shift;
        j += b->step + shift <= a->step;
    }
    return false;
}

const char *sc_unread_that_differ(const sc_log_facts *facts) {
    sc_text names = {.arena = facts->arena};
    SC_EACH (const sc_log_unread, ref, &facts->series.ref->unread)
        SC_EACH (const sc_log_unread, test, &facts->series.test->unread)
            if (sc_equal(ref->name, test->name) && columns_differ(ref, test, facts->series.shift))
                sc_text_printf(&names, "%s`%s`", names.size ? ", " : "", ref->name);
    return names.size ? names.data : NULL;
}

void sc_find_other_symptoms(sc_log_facts *facts, const sc_log_judging *how) {
    const sc_log *ref = facts->series.ref, *test = facts->series.test;
    if (facts->series.one_run) return;
    bool lead_agrees = !facts->symptoms.count, settled = proves_a_bug(&facts->symptoms);
    SC_EACH (sc_log *, view, &ref->others) {
        sc_log_facts other;
        const char *name = sc_log_part_name(*view);
        if (!find_other(facts, *view, how, &other)) {
            SC_PUSH(facts->arena, &facts->left_out, name);
            continue;
        }
        SC_PUSH(facts->arena, &facts->others, other.series);
        if (!settled) take_symptoms(facts, &other, lead_agrees);
    }
    SC_EACH (sc_log *, view, &test->others)
        if (!sc_log_like(ref, *view, (*view)->part))
            SC_PUSH(facts->arena, &facts->left_out, sc_log_part_name(*view));
}
