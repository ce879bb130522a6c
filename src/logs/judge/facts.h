/* What two logs show, and what their settings say. The checks in checks.c read these facts and nothing else.
 */
#ifndef SC_LOGS_JUDGE_FACTS_H
#define SC_LOGS_JUDGE_FACTS_H

#include "logs/judge/limits.h"
#include "logs/judge/verdict.h"

#define SC_CHECK_COMMAND "`shardcheck check --ref \"REF COMMAND\" --test \"TEST COMMAND\"`"

/* A point in training, for asking whether a cause comes before a symptom. */
static inline int64_t sc_onset(int64_t age, bool backward) { return 2 * age + backward; }

/* A symptom in the logged values, or a cause in the settings. */
typedef struct {
    sc_finding finding; /* a symptom's effect holds if the runs were set up alike */
    int64_t onset;
    bool needs_settings; /* of a symptom: other weights or data would look the same */
    bool unmistakable;   /* of a symptom: no other draw of weights, data or masks gives it */
    bool redraw;         /* of a cause: it only gives other random weights, data or masks */
    bool may_be_idle;    /* of a cause: it counts only where there is a symptom to explain */
} sc_log_difference;

typedef SC_VEC(sc_log_difference) sc_log_differences;

typedef struct {
    sc_arena *arena;
    sc_log_series series;
    sc_log_limits limits;
    sc_log_differences symptoms, causes; /* the gravest symptom first, and the earliest cause */
    const char *layout;                  /* the differences that must not matter; NULL if there are none */
    const char *doubt, *start_doubt;     /* why the settings cannot clear any gap, or one in the first loss */
    SC_VEC(sc_log_series) others;        /* the further losses and norms that were compared */
    sc_strings left_out;                 /* the names of those that were not */
    size_t unknown_differences;
    double padding_gap; /* what vocabulary padding alone adds to the test's first loss; NaN if equal */
} sc_log_facts;

void sc_find_log_causes(sc_log_facts *facts);
void sc_find_log_symptoms(sc_log_facts *facts);
void sc_find_other_symptoms(sc_log_facts *facts, const sc_log_judging *how);
/* The columns that are no loss or norm, and that differ between the logs; NULL if there are none. */
const char *sc_unread_that_differ(const sc_log_facts *facts);
/* Where the logs lead with different quantities and one of them has the other's too, makes that its lead. */
void sc_match_leads(sc_arena *arena, const sc_log **ref, const sc_log **test);
/* The view of `log` that holds the same loss or norm as `wanted`; NULL if there is none. */
const sc_log *sc_log_like(const sc_log *log, const sc_log *wanted, sc_log_part part);
/* A constant factor on the loss or the norm, or a constant ln N on the loss. */
sc_log_difference *sc_find_log_factor(sc_log_facts *facts);
/* Adds a symptom with no numbers yet. The pointer holds until the next. */
SC_PRINTF(6, 7)
sc_log_difference *sc_add_symptom(sc_log_facts *facts, sc_effect effect, sc_kind kind,
                                  const sc_log_point *point, sc_phase phase, const char *what, ...);
/* Whether the first loss is so close that both runs must have had the same weights and batch. */
bool sc_same_start(const sc_log_facts *facts);
/* The median of test over reference across the first norms; NaN if there are none. */
double sc_norm_ratio(const sc_log_series *series);

/* Whether the settings explain the symptom. */
bool sc_is_explained(const sc_log_facts *facts, const sc_log_difference *symptom);

void sc_run_log_checks(const sc_log_facts *facts, sc_findings *out);
/* The summary, evidence lines, notes and curve, once the verdict has its answer. */
void sc_add_log_evidence(sc_verdict *verdict, const sc_log_facts *logs);

#endif
