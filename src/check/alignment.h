/* `show --alignment`: which of the test's weights was matched with what, and on what evidence. */
#ifndef SC_CHECK_ALIGNMENT_H
#define SC_CHECK_ALIGNMENT_H

#include "base/text.h"

/* `folders` are the output of a `check`, or the traces of a reference and a test. `map` may be NULL. */
sc_status sc_show_alignment(const sc_strings *folders, const char *map, bool json, sc_text *out,
                            sc_error *err);

#endif
