/* Places the pieces that a user's map names. All else is left to the search. */
#ifndef SC_ALIGN_WEIGHTS_GIVEN_H
#define SC_ALIGN_WEIGHTS_GIVEN_H

#include "align/weights/place.h"

/* `text` is from sc_map_text_read(), or NULL. A line that is wrong places nothing. */
void sc_placer_give(sc_placer *placer, const char *text, int world);
void sc_place_given(sc_placer *placer);

/* Finds the first line that is wrong, and names `path` with it. With no `test`, only names in the reference.
 */
sc_status sc_map_check(const char *path, const char *text, const sc_trace *ref, const sc_trace *test,
                       sc_error *err);

#endif
