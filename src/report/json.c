#include <math.h>

#include "base/json.h"
#include "report/report.h"

/* In a verdict NaN means "does not apply". */
static void put_measure(sc_text *out, const char *key, double value) {
    sc_json_put_or_null(out, key, !isnan(value), value);
}

static void put_code(sc_text *out, const sc_finding *finding) {
    sc_json_open(out, "code", '[');
    SC_EACH (const sc_code, code, &finding->code) {
        sc_json_open(out, NULL, '{');
        sc_json_put_string(out, "source", code->source);
        sc_json_put_string(out, "role", code->role);
        sc_json_put_integer(out, "from", code->from);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
}

static void put_finding(sc_text *out, const sc_finding *finding) {
    sc_json_open(out, NULL, '{');
    sc_json_put_string(out, "class", sc_answer_name(finding->answer));
    sc_json_put_string(out, "kind", sc_kind_name(finding->kind));
    sc_json_put_string(out, "tensor", finding->tensor);
    sc_json_put_integer(out, "step", finding->step);
    sc_json_put_string(out, "phase", sc_phase_name(finding->phase));
    sc_json_open(out, "ranks", '[');
    SC_EACH (const int, rank, &finding->ranks) sc_json_put_integer(out, NULL, *rank);
    sc_json_close(out, ']');
    if (finding->token.known) {
        sc_json_open(out, "token", '{');
        sc_json_put_integer(out, "sequence", finding->token.sequence);
        sc_json_put_integer(out, "position", finding->token.position);
        sc_json_close(out, '}');
    }
    put_measure(out, "error", finding->error);
    put_measure(out, "limit", finding->limit);
    put_measure(out, "factor", finding->factor);
    sc_json_put_string(out, "next", finding->next);
    sc_json_put_string(out, "what", finding->what);
    sc_json_put_integer(out, "consequences", finding->consequences);
    sc_json_put_string(out, "source", finding->code.count ? finding->code.items[0].source : NULL);
    if (finding->collectives) sc_json_put_string(out, "collectives", finding->collectives);
    if (finding->code.count) put_code(out, finding);
    sc_json_close(out, '}');
}

static void put_resolution(sc_text *out, const sc_resolution *resolution) {
    if (!resolution->tensor) {
        sc_json_put_value(out, "resolution", NULL);
        return;
    }
    sc_json_open(out, "resolution", '{');
    put_measure(out, "median", resolution->median);
    put_measure(out, "worst", resolution->worst);
    sc_json_put_string(out, "tensor", resolution->tensor);
    put_measure(out, "factor", resolution->factor);
    put_measure(out, "between_blocks", resolution->between_blocks > 0 ? resolution->between_blocks : NAN);
    sc_json_close(out, '}');
}

static void put_evidence(sc_text *out, const sc_verdict *verdict) {
    sc_json_open(out, "facts", '[');
    SC_EACH (const sc_fact, fact, &verdict->facts) {
        sc_json_open(out, NULL, '{');
        sc_json_put_string(out, "label", fact->label);
        sc_json_put_string(out, "text", fact->text);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
    sc_json_put_strings(out, "notes", &verdict->notes);
    if (verdict->switched_off.count) sc_json_put_strings(out, "switched_off", &verdict->switched_off);
    if (!verdict->shares.count) return;
    sc_json_open(out, "shares", '[');
    SC_EACH (const sc_share, share, &verdict->shares) {
        sc_json_open(out, NULL, '{');
        sc_json_put_string(out, "cause", share->cause);
        put_measure(out, "loss_gap", share->loss_gap);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
}

static void put_verdict(sc_text *out, const char *key, const sc_verdict *verdict) {
    sc_json_open(out, key, '{');
    sc_report_json_keys(out, verdict);
    sc_json_close(out, '}');
}

void sc_report_json_keys(sc_text *out, const sc_verdict *verdict) {
    sc_json_put_string(out, "verdict", sc_answer_name(verdict->answer));
    sc_json_put_string(out, "summary", verdict->summary);
    sc_json_put_string(out, "evidence", verdict->evidence);
    sc_json_open(out, "findings", '[');
    SC_EACH (const sc_finding, finding, &verdict->findings) put_finding(out, finding);
    sc_json_close(out, ']');
    sc_json_open(out, "coverage", '{');
    put_measure(out, "parameters", verdict->parameter_coverage);
    sc_json_put_strings(out, "unmatched", &verdict->unmatched);
    sc_json_put_strings(out, "uncompared", &verdict->uncompared);
    sc_json_close(out, '}');
    put_resolution(out, &verdict->resolution);
    if (verdict->after_alignment)
        put_verdict(out, "after_alignment", verdict->after_alignment);
    else
        sc_json_put_value(out, "after_alignment", NULL);
    sc_json_put_string(out, "next", sc_next_step(verdict));
    sc_json_put_string(out, "ref", verdict->ref);
    sc_json_put_string(out, "test", verdict->test);
    put_evidence(out, verdict);
    if (!verdict->probes.count) return;
    sc_json_open(out, "probes", '[');
    SC_EACH (const sc_probe, probe, &verdict->probes) {
        sc_json_open(out, NULL, '{');
        sc_json_put_string(out, "name", probe->name);
        sc_json_put_string(out, "outcome", sc_probe_outcome_name(probe->outcome));
        sc_json_put_string(out, "text", probe->text);
        sc_json_close(out, '}');
    }
    sc_json_close(out, ']');
}

void sc_report_json(sc_text *out, sc_verdicts verdicts) {
    sc_json_open_document(out);
    sc_report_json_keys(out, sc_gravest(verdicts));
    if (verdicts.count > 1) {
        sc_json_open(out, "tests", '[');
        for (size_t i = 0; i < verdicts.count; i++) put_verdict(out, NULL, verdicts.items[i]);
        sc_json_close(out, ']');
    }
    sc_text_add(out, "}\n");
}

void sc_report_error_json(sc_text *out, const sc_error *err) {
    sc_json_open_document(out);
    sc_json_open(out, "failure", '{');
    const char *place = err->line ? sc_format(out->arena, "%s:%ld", err->file, err->line) : err->file;
    sc_json_put_string(out, "message",
                       *place ? sc_format(out->arena, "%s: %s", place, err->message) : err->message);
    sc_json_put_string(out, "hint", err->hint);
    if (*err->file) sc_json_put_string(out, "file", err->file);
    if (err->line) sc_json_put_integer(out, "line", err->line);
    if (*err->excerpt) sc_json_put_string(out, "excerpt", err->excerpt);
    sc_text_add(out, "}}\n");
}
