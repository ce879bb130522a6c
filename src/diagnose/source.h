/* From a finding to the lines of the test's code, and to the collectives that ran there. */
#ifndef SC_DIAGNOSE_SOURCE_H
#define SC_DIAGNOSE_SOURCE_H

#include "judge/origin.h"

/* A module of one rank, and one of its calls. Either may be NULL. */
typedef struct {
    const sc_record *record;
    const sc_module *module;
    const sc_call_site *call;
} sc_called;

/* The test's side of a site of the origin, and of a weight's holder. */
sc_called sc_called_at(const sc_origin *origin, size_t index);
sc_called sc_called_holder(const sc_facts *facts, int whole);
/* The first call that counts of a trace's module; `turn` counts its calls within one pass. Of passes
 * from different lines it takes the last up to `pass`, which may be -1. */
sc_called sc_called_module(const sc_trace *trace, int rank, int module, int turn, int pass);
/* The first such call in a step, or else in step 1; NULL if there is none. */
const sc_call_site *sc_first_call(const sc_record *record, const char *what, int step);
/* The first such call between two backward passes of a step, or NULL. */
const sc_call_site *sc_call_within_window(const sc_record *record, const char *what, int step);
bool sc_is_within(const sc_record *record, int module, int ancestor); /* true of the module itself */

/* The line that stands for a call: the user's own, if there is one. NULL if none was recorded. */
const sc_line *sc_line_of(const sc_call_site *call);
const char *sc_line_name(sc_arena *arena, const sc_line *line); /* "file.py:123" */
/* Gives a finding that line, unless it has one. `call` may be NULL. */
void sc_point_at(sc_arena *arena, sc_finding *finding, const sc_call_site *call, const char *role);
/* Gives a finding the lines for its phase and kind. Of the facts, only `arena` and `test` must be there. */
void sc_locate(sc_arena *arena, const sc_facts *facts, sc_finding *finding, sc_called subject);

/* Says which collectives ran where a finding suspects one, and points at one that is too many. `inputs`: they
 * are sought before the module's call, not in and after it. */
void sc_tell_collectives(sc_arena *arena, const sc_facts *facts, sc_finding *finding, sc_called place,
                         bool inputs);
const char *sc_collective_name(sc_arena *arena, const sc_call_site *call); /* "all-reduce" */

#endif
