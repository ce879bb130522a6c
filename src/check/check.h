/* `check`: the reference, its twins and each test, then whatever launches the judge asks for.
 * Call these under sc_guard(); the caller frees the verdicts, also after a failure. */
#ifndef SC_CHECK_CHECK_H
#define SC_CHECK_CHECK_H

#include "check/compare.h"
#include "launch/launch.h"

/* The longest is enough for one optimizer to wait for ten steps of another, twice. */
enum { SC_DEFAULT_STEPS = 3, SC_LONGEST_WINDOW = 24 };

/* A reference and its twins. */
typedef struct {
    const char *command; /* NULL for a stored one, which cannot be run again */
    sc_plan plan;        /* for a test of it */
    const sc_trace *trace;
    SC_VEC(const sc_trace *) twins;
    const sc_trace *test_twin;
    const sc_trace *unpinned; /* see sc_runs */
    double wanted_resolution;
    bool across_precisions;
} sc_baseline;

/* For a run that is steered as a recorded reference was. */
sc_plan sc_plan_to_follow(sc_arena *arena, const sc_trace *reference);

/* As sc_launch(), and once more without the bypassed step if the program fails in that. */
sc_status sc_launch_steps(sc_launcher *launcher, const char *name, const char *role, const char *command,
                          sc_plan plan, sc_trace **out, sc_error *err);

/* The test that will be launched after a reference and its twins, and so may start beside them. */
typedef struct {
    const char *name, *command;     /* NULL if there is none */
    const char *focus, *pins, *map; /* for its plan */
} sc_next_test;

/* Launches `ref`, `twin1`, ... each with `suffix` after its name. Of the plan, steps, stir, pins,
 * what is switched off, in_fp32, trace and the focus count. */
sc_status sc_baseline_record(sc_launcher *launcher, const char *suffix, const char *command, sc_plan plan,
                             int twins, sc_next_test next, sc_baseline *out, sc_error *err);
/* Reads a trace, or the reference and twins with this suffix in an earlier `check`'s folder, and the twins in
 * `more_twins`. */
sc_status sc_baseline_load(sc_arena *arena, const char *folder, const char *suffix,
                           const sc_strings *more_twins, sc_baseline *out, sc_error *err);
/* Reads a test's trace. A `map` file, if given, takes the place of the one that it was recorded with. */
sc_status sc_test_load(sc_arena *arena, const char *folder, const char *map, const sc_trace *ref,
                       sc_trace **out, sc_error *err);
sc_status sc_baseline_judge(const sc_baseline *baseline, const sc_trace *test, sc_verdict **out,
                            sc_follow_up *follow_up, sc_error *err);

/* Hears an answer while launches are still to come, after the verdicts of earlier tests. With such a
 * listener, interrupting the last test's launches ends the check with that answer. `{0}` is none. */
typedef struct {
    void (*hear)(void *context, const sc_verdict *const *verdicts, size_t count, bool final);
    void *context;
} sc_listener;

/* May name a bug's cause more closely, by launches that cannot change the answer. */
sc_status sc_try_other_rotary(sc_launcher *launcher, const sc_baseline *baseline, const sc_trace *test,
                              sc_verdict *verdict, sc_error *err);

/* `ref` is a command, or a folder for sc_baseline_load(). `verdicts` has room for one for each test. */
sc_status sc_check_all(sc_arena *arena, const char *ref, const sc_strings *tests,
                       const sc_check_options *options, sc_listener listener, sc_verdict **verdicts,
                       sc_error *err);
/* Two traces, or two checkpoints. */
sc_status sc_compare_paths(sc_arena *arena, const char *ref, const char *test, const sc_strings *twins,
                           const char *map, double wanted_resolution, sc_verdict **out, sc_error *err);

/* 0 stands for a step that was not given. `reference` may be NULL. */
sc_status sc_check_first_step(int64_t step, const sc_trace *reference, sc_error *err);
sc_status sc_check_lifted(bool in_fp32, const sc_trace *reference, sc_error *err);
sc_status sc_check_steps(int64_t steps, sc_error *err);
sc_status sc_check_wanted_resolution(double share, sc_error *err); /* 0 asks for none */
sc_status sc_check_trace_kind(const char *kind, sc_error *err);    /* accepts NULL */

#endif
