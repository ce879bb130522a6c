/* `audit`: one launch with the probes, and one more where that places a wrong gradient. */
#ifndef SC_CHECK_AUDIT_H
#define SC_CHECK_AUDIT_H

#include "verdict/verdict.h"

/* Call it under sc_guard(); the caller frees *out, also after a failure. */
sc_status sc_audit_words(sc_arena *arena, const sc_strings *words, const sc_audit_options *options,
                         sc_verdict **out, sc_error *err);

#endif
