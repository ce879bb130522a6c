/* `experiments`: which runs there are, their scripts, and running them. A plan's folder holds
 *
 *     run_all_softmax_tests.sh
 *     scripts/test_NAME_{single,tp}.sh   logs/NAME_{single,tp}.log
 *     attribution/NAME_RERUN.sh          attribution/NAME_RERUN.log
 *
 * The analysis (analysis.h) needs only the logs. */
#ifndef SC_LAB_EXPERIMENTS_EXPERIMENTS_H
#define SC_LAB_EXPERIMENTS_EXPERIMENTS_H

#include "check/megatron.h"

typedef enum { SC_SIDE_SINGLE, SC_SIDE_TP, SC_SIDES } sc_side;
typedef enum { SC_CAUSE_PADDING, SC_CAUSE_INIT, SC_CAUSE_DROPOUT, SC_SETUP_CAUSES } sc_cause;

/* Causes are removed in this order, each on top of the last, by running one side or both again. */
typedef struct {
    const char *kind;
    const char *reruns[SC_SIDES];
} sc_cause_names;

extern const sc_cause_names sc_causes[SC_SETUP_CAUSES];
extern const char *const sc_side_names[SC_SIDES];

/* Starts a line that follows an engine's log, which like Megatron-LM's prints too few digits to show
 * rounding. */
#define SC_ALL_DIGITS_MARK "[shardcheck] all digits of the last figure: "
/* Starts a line that follows the log of a run that failed, which may itself say nothing of that. */
#define SC_FAILED_MARK "[shardcheck] this run failed: "

typedef struct {
    int64_t tp, jobs; /* 0 jobs: one for each core on the engine, one on Megatron-LM */
    bool bf16, fp16;
    const char *megatron; /* a checkout, or NULL for the engine */
    const char *data_path, *vocab_file, *merge_file;
    const char *added;   /* a file of `name: flags` lines */
    sc_strings only;     /* names; empty for all */
    sc_strings flags;    /* for every run */
    double timeout;      /* seconds for each run of Megatron-LM; 0 for no limit */
    const char *program; /* how scripts call shardcheck */
} sc_experiment_options;

typedef struct {
    const char *label;        /* "fixed_weights_tp" */
    const char *script, *log; /* below the plan's folder */
    sc_strings flags;
} sc_experiment_run;

typedef struct {
    const char *name;
    sc_strings flags;               /* its own */
    long line;                      /* in the file of added experiments, or 0 */
    bool half_softmax;              /* leaves out `--attention-softmax-in-fp32` */
    const char *obstacle;           /* why it cannot run, or NULL */
    SC_VEC(sc_experiment_run) runs; /* single, tp, then the reruns; each may need those before it */
} sc_experiment;

typedef SC_VEC(sc_experiment) sc_experiments;

typedef struct {
    const sc_experiment_options *options;
    const sc_megatron *megatron; /* NULL on the engine */
    sc_experiments experiments;
    sc_strings notes;
} sc_experiment_plan;

/* The six, then the added ones, less those that `only` leaves out. They have no runs yet. */
sc_status sc_experiments_list(sc_arena *arena, const sc_experiment_options *options, sc_experiments *out,
                              sc_error *err);
sc_strings sc_six_experiments(sc_arena *arena);
/* Appends words as a shell splits them, with quotes but no expansion. False if a quote is not closed. */
bool sc_split_words(sc_arena *arena, const char *text, sc_strings *words);

/* Lists the runs and checks their flags. Writes nothing. */
sc_status sc_experiments_plan(sc_arena *arena, const sc_experiment_options *options, sc_experiment_plan *out,
                              sc_error *err);
sc_status sc_experiments_write(sc_arena *arena, const sc_experiment_plan *plan, const char *folder,
                               sc_error *err);
/* Removes an experiment's scripts or logs: `prefix` is that of its two sides' files. */
void sc_experiment_remove(sc_arena *arena, const char *folder, const char *name, const char *prefix,
                          const char *ending);
/* A run that fails says so in its log, and the others go on. */
sc_status sc_experiments_run(sc_arena *arena, const sc_experiment_plan *plan, const char *folder,
                             const sc_sink *progress, sc_error *err);

#endif
