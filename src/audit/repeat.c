/* Probe 6: does the same forward twice give the same bits? If not, that is worth a note, and no bug. */
#include "audit/probes.h"

const sc_json *sc_unrepeated_call(const sc_audited *run) {
    SC_EACH_RANK (rank, run)
        SC_EACH_EVENT (event, rank, "repeat")
            if (sc_number_in(event->json, "worst") > sc_forward_noise(run))
                return sc_json_get(event->json, "first");
    return NULL;
}

void sc_probe_repeat(sc_probing *self) {
    int passes = 0;
    bool compiled = false;
    SC_EACH_RANK (rank, self->run)
        SC_EACH_EVENT (event, rank, "repeat") {
            const sc_json *first = sc_json_get(event->json, "first");
            compiled |= sc_true_in(event->json, "compiled");
            if (sc_true_in(event->json, "compiled")) continue;
            passes++;
            if (!first) continue;
            const char *text =
                sc_format(self->run->arena,
                          "`%s` is the first module to give another output, by %.1e, on rank %d (host %s)",
                          sc_text_in(first, "module"), sc_number_in(first, "error"), rank->index, rank->host);
            SC_NOTE_THAT(self->out, "the same forward twice does not give the same bits: %s", text);
            if (sc_unrepeated_call(self->run))
                sc_add_clause(&self->skipped, "a pass reads something that a replay cannot restore");
            else
                sc_add_clause(&self->passed, "the same forward twice differs only by rounding");
            return;
        }
    if (passes)
        sc_add_clause(&self->passed, "the same forward twice gives the same bits in every module");
    else
        sc_add_clause(&self->skipped, compiled ? "a compiled model is replayed without its compiler"
                                               : "no pass could be replayed");
}
