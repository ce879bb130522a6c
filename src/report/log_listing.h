/* What was read from one log. */
#ifndef SC_REPORT_LOG_LISTING_H
#define SC_REPORT_LOG_LISTING_H

#include "base/text.h"
#include "logs/formats/log.h"
#include "verdict/verdict.h"

void sc_list_log_text(sc_text *out, const sc_log *log, bool with_plot);
void sc_list_log_csv(sc_text *out, const sc_log *log);
/* Writes as it goes, so that a log of millions of steps needs no second copy. `verdict` is that
 * of the log's runs, or NULL. */
void sc_list_log_json(sc_arena *arena, const sc_sink *sink, const sc_log *log, const sc_verdict *verdict);

#endif
