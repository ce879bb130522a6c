/* What the logs of the experiments show, whatever wrote them. */
#ifndef SC_LAB_EXPERIMENTS_ANALYSIS_H
#define SC_LAB_EXPERIMENTS_ANALYSIS_H

#include "lab/experiments/experiments.h"

typedef enum {
    SC_RUNS_OK,
    SC_RUNS_CRASHED,
    SC_RUNS_MISSING,
    SC_RUNS_INCOMPLETE,
    SC_RUNS_UNSUPPORTED
} sc_runs_status;

typedef struct {
    const char *name;
    sc_runs_status status;
    double finals[SC_SIDES], max_rel_diff, mean_rel_diff; /* NaN where the logs give none */
    sc_answer verdict;
    const char *summary; /* why that verdict, or NULL */
    sc_strings problems; /* of any run, with the remedy */

    bool attributed; /* the shares and `rest` add up to the gap in the final loss */
    double shares[SC_SETUP_CAUSES], rest;
    bool rest_is_rounding;
    double resolution;             /* a `rest` below this would not show */
    double padded_vocab[SC_SIDES]; /* 0 where a log does not say */
    bool on_engine;                /* else padding's share includes the weights that it shifts */
} sc_experiment_result;

typedef SC_VEC(sc_experiment_result) sc_experiment_results;

/* Reads `folder`/logs, or the logs in `folder` itself. With no `names`: the six, and any others that are
 * there. */
sc_status sc_experiments_analyze(sc_arena *arena, const char *folder, const sc_strings *names,
                                 sc_experiment_results *out, sc_error *err);

void sc_experiments_report_text(sc_text *out, const sc_experiment_results *results);
void sc_experiments_report_html(sc_text *out, const sc_experiment_results *results);
/* An object with a key for each experiment, as in softmax_tp_analysis.json. */
void sc_experiments_report_json(sc_text *out, const char *key, const sc_experiment_results *results);
sc_strings sc_experiments_conclude(sc_arena *arena, const sc_experiment_results *results);

#endif
