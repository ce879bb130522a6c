/* shardcheck: is a parallel training run the same job as its reference run?
 *
 * The library never prints and never exits. Calls take inputs, then outputs, then the error. */
#ifndef SHARDCHECK_H
#define SHARDCHECK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SC_API __attribute__((visibility("default")))

typedef enum sc_status {
    SC_OK = 0,
    SC_ERR_USAGE,   /* a wrong call or option */
    SC_ERR_IO,      /* a file could not be read or written */
    SC_ERR_FORMAT,  /* input is cut, corrupt, past a limit, or from a newer version */
    SC_ERR_COMMAND, /* the user's command failed, hung or recorded nothing */
    SC_ERR_MEMORY,
    SC_ERR_INTERRUPTED
} sc_status;

/* Filled in by a call that fails. Fields that do not apply are empty or zero. */
typedef struct sc_error {
    sc_status status;
    long line, column;
    char file[1024];
    char message[1024];
    char hint[1024];
    char excerpt[4096]; /* the end of a command's output, or the line at fault */
} sc_error;

/* The answers. Their values are the exit codes of the command, except that an audit's `consistent` exits 0.
 */
typedef enum sc_answer {
    SC_ROUNDING = 0,
    SC_BUG = 1,
    SC_SETUP = 3,
    SC_INCONCLUSIVE = 4,
    SC_CONSISTENT = 5
} sc_answer;

/* Receives text from the library. A NULL `write` drops it. */
typedef struct sc_sink {
    void (*write)(void *context, const char *text, size_t size);
    void *context;
} sc_sink;

SC_API const char *sc_version(void);

/* The result of a comparison. The caller frees it. */
typedef struct sc_verdict sc_verdict;
SC_API void sc_verdict_free(sc_verdict *verdict); /* accepts NULL */
SC_API sc_answer sc_verdict_answer(const sc_verdict *verdict);
SC_API const char *sc_verdict_summary(const sc_verdict *verdict); /* one sentence, owned by the verdict */

typedef enum sc_report_format {
    SC_REPORT_TEXT,
    SC_REPORT_JSON,
    SC_REPORT_HTML,
    SC_REPORT_JUNIT,
    SC_REPORT_MARKDOWN
} sc_report_format;
/* Writes the whole report. The findings and the coverage are in the JSON. */
SC_API sc_status sc_verdict_report(const sc_verdict *verdict, sc_report_format format, sc_sink out,
                                   sc_error *err);

/* Judges two traces, with any twins of the reference, or two checkpoints. */
SC_API sc_status sc_compare(const char *ref, const char *test, const char *const *twins, size_t twin_count,
                            sc_verdict **out, sc_error *err);
/* The same for two traces, with a file that says which of the test's weights is what; `map` may be NULL. */
SC_API sc_status sc_compare_mapped(const char *ref, const char *test, const char *const *twins,
                                   size_t twin_count, const char *map, sc_verdict **out, sc_error *err);

#define SC_ENOUGH_STEPS INT32_MIN /* for `steps`: 3, and up to 24 where 3 would not stand for the job */
#define SC_EPOCH_END INT32_MIN    /* for `from_step`: the steps on both sides of the first epoch's end */

/* Start from SC_CHECK_DEFAULTS. `size` lets later versions add fields. */
typedef struct sc_check_options {
    size_t size;
    const char *output;              /* the folder for traces and the commands' output */
    int64_t steps;                   /* optimizer steps to compare */
    int64_t twins;                   /* reruns of the reference that measure its noise */
    bool thorough;                   /* move constant weights apart */
    bool pin;                        /* rerun the test to look behind a set-up difference */
    double timeout;                  /* seconds for each launch; 0 for no limit */
    const char *const *stored_twins; /* traces, where the reference is a stored trace */
    size_t stored_twin_count;
    sc_sink progress;
    const volatile int *interrupt; /* once this is not 0, the commands are stopped; may be NULL */
    const char *trace;             /* "full", "sketch", "sketch+weights" or "auto"; NULL is "auto" */
    int64_t from_step; /* the first step to compare; 0 for the first, or a stored reference's own */
    double resolution; /* the widest relative limit that `rounding` may rest on; 0 asks for none */
    bool no_bypass;    /* leave out the extra step that runs each repeated block alone */
    const char *const *allow_write; /* folders that the commands may really change */
    size_t allow_write_count;
    bool no_guard;   /* let them change any file, upload, and report to trackers */
    bool in_fp32;    /* lift both programs' 16-bit and fp8 arithmetic at once */
    int64_t seams;   /* how often the test stops and resumes; -1 goes by its command */
    const char *map; /* a file that says which of the test's weights is what, or NULL */
} sc_check_options;
/* clang-format off */
#define SC_CHECK_DEFAULTS \
    {sizeof(sc_check_options), "shardcheck-out", SC_ENOUGH_STEPS, 1, true, true, 0, NULL, 0, {NULL, NULL}, NULL, \
     NULL, 0, 0, false, NULL, 0, false, false, -1, NULL}
/* clang-format on */

/* Runs two shell commands for a few steps, and judges them. `ref` may also be the folder of a stored
 * reference, and `options` may be NULL. It installs no signal handler, and leaves no process behind. */
SC_API sc_status sc_check(const char *ref, const char *test, const sc_check_options *options,
                          sc_verdict **out, sc_error *err);

/* Start from SC_AUDIT_DEFAULTS. The fields that sc_check_options has too mean the same. */
typedef struct sc_audit_options {
    size_t size;
    const char *output;
    int64_t directions; /* in which to test the gradient; 0 for the usual number */
    bool own_types;     /* do not lift 16-bit arithmetic to fp32 */
    double timeout;
    sc_sink progress;
    const volatile int *interrupt;
    const char *const *allow_write;
    size_t allow_write_count;
    bool no_guard;
} sc_audit_options;
/* clang-format off */
#define SC_AUDIT_DEFAULTS {sizeof(sc_audit_options), "shardcheck-audit", 0, false, 0, {NULL, NULL}, NULL, NULL, 0, false}
/* clang-format on */

/* Tests one shell command against itself, and answers SC_BUG, SC_CONSISTENT or SC_INCONCLUSIVE. The command's
 * output goes to stderr. `options` may be NULL. */
SC_API sc_status sc_audit(const char *command, const sc_audit_options *options, sc_verdict **out,
                          sc_error *err);

/* Set `size` to sizeof(sc_log_options), and leave at zero what you don't need. */
typedef struct sc_log_options {
    size_t size;
    const char *precision; /* "fp64", "fp32", "tf32", "fp16", "bf16" or "fp8"; NULL: as the logs say */
    const char *loss_key, *step_key;           /* the column, tag or word to read; NULL: chosen by name */
    const char *test_loss_key, *test_step_key; /* where the test's differ from the reference's */
    const char *const *baselines;              /* logs of runs that are known to be healthy */
    size_t baseline_count;
} sc_log_options;

/* Judges two training logs. Each is a file, a folder, or "-" for standard input. `options` may be NULL.
 * To judge the runs that one file holds side by side, give its path twice.
 * The caller frees *out with sc_verdict_free(). It is NULL on failure. */
SC_API sc_status sc_compare_logs(const char *ref, const char *test, const sc_log_options *options,
                                 sc_verdict **out, sc_error *err);

#ifdef __cplusplus
}
#endif
#endif
