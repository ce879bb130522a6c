/* The evidence lines, notes and curve of a verdict from logs. */
#ifndef SC_LOGS_JUDGE_FACTS_H
#define SC_LOGS_JUDGE_FACTS_H

#include "logs/judge/setup.h"

typedef struct {
    sc_log_series series;
    sc_log_limits limits;
    sc_log_setup setup;
    bool precision_given;
} sc_log_case;

/* Call it once the verdict has its answer. */
void sc_add_log_facts(sc_verdict *verdict, const sc_log_case *logs);

#endif
