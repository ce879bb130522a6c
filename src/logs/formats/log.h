/* A training log, whatever wrote it. */
#ifndef SC_LOGS_FORMATS_LOG_H
#define SC_LOGS_FORMATS_LOG_H

#include "base/file.h"
#include "base/hash.h"

enum {
    SC_STEP_HAS_LOSS = 1,
    SC_STEP_HAS_NORM = 2,
    SC_STEP_HAS_RATE = 4,
    SC_STEP_HIDDEN_NAN = 8,   /* the step ran and its loss was left out, as Megatron-LM does with NaN */
    SC_STEP_SPAN_UNSURE = 16, /* the loss may be this step's own, or a mean since the line before */
    SC_STEP_MAYBE_CUT = 32,   /* the file ends with this step's last digit */
    SC_STEP_BLANK = 64        /* while reading: the record is there, and its value is empty or null */
};

enum { SC_ALL_DECIMALS = 127 }; /* a binary value: no digit was lost */

typedef struct {
    int64_t step;           /* as the file writes it */
    double loss, grad_norm; /* NaN where absent; `flags` tells that from a logged NaN */
    float rate;
    float to_mean;   /* added to `loss`, the mean of all the copies of this step */
    uint16_t span;   /* the loss is a mean over this many steps, ending here */
    uint8_t skipped; /* of those steps */
    uint8_t copies;
    int8_t loss_decimals, norm_decimals, rate_decimals; /* the last printed digit is worth 10^-decimals */
    uint8_t flags;
} sc_log_step;

typedef struct {
    const char *name;  /* in Megatron-LM's spelling; NULL for a setting that we don't know */
    const char *value; /* in lower case. It can hold a secret: print it only through sc_setting_shown() */
    uint64_t key;
    bool doubtful; /* its line was cut, or it appears with several values */
    bool certain;  /* it came from a dump of the arguments, or an override */
} sc_log_setting;

/* Steps that should have a value, by the rhythm of the others, and have none. */
typedef struct {
    int64_t first;
    size_t count;
    bool to_the_end;
} sc_log_blanks;

typedef struct {
    int64_t step;
    double number;
    int8_t decimals;
} sc_log_number;

/* The first values of a column that is no loss and no norm, by rising step. */
typedef struct {
    const char *name;
    SC_VEC(sc_log_number) values;
} sc_log_unread;

typedef enum { SC_LOG_LEAD, SC_LOG_OTHER_LOSS, SC_LOG_OTHER_NORM, SC_LOG_VALIDATION } sc_log_part;

typedef struct sc_log {
    const char *path, *format;
    const char *loss_name,
        *norm_name;            /* the columns, tags or fields that were read; the norm's may be NULL */
    uint64_t loss_id, norm_id; /* equal where two logs name the same quantity */
    struct {
        sc_log_step *items;
        size_t count;
    } steps;             /* in order, each step once */
    int first_step;      /* what the format calls the first step: 0, 1, or -1 if unknown */
    bool steps_guessed;  /* the file has no true step numbers */
    bool ranks_differ;   /* each rank logged a loss of its own */
    bool one_rank_loss;  /* the format logs one rank's loss, not the whole batch's */
    size_t overwritten;  /* records that a later one of the same step replaced */
    bool steps_doubtful; /* most records were, in a format whose step was found by its name */
    sc_log_blanks blank_losses, blank_norms;
    sc_strings always_blank;   /* the names of losses that never have a value */
    SC_VEC(double) validation; /* validation and test losses, in the file's order */
    SC_VEC(sc_log_setting *) settings;
    sc_table settings_by_key;
    bool all_settings;                  /* the program printed its whole configuration */
    bool loaded_checkpoint;             /* the weights did not come from the seed */
    const char *crash;                  /* the error line after the last step, safe to print; or NULL */
    bool stopped;                       /* `crash` is a signal or a time limit, not a failure */
    sc_strings notes;                   /* what the reader chose, guessed or dropped */
    const char *missing, *missing_hint; /* what to say if there are no steps */

    /* The log again for each further loss, beside the lead's norm, and each further norm, beside its loss. */
    SC_VEC(struct sc_log *) others;
    sc_log_part part;
    bool is_term; /* the further loss is not called one, as `kl` is not */
    SC_VEC(sc_log_unread) unread;

    /* Where the file holds several runs: experiment by experiment, each with its reference first. */
    SC_VEC(struct sc_log *) runs;
    const char *run, *experiment; /* the names of one of those; else NULL */
    bool runs_are_others;         /* `others` holds all their series too, under their full names */
} sc_log;

typedef struct {
    const char *loss_key, *step_key; /* NULL: choose by name */
} sc_log_keys;

/* Reads a file, a folder, or standard input for "-". `keys` may be NULL. Everything lives in `arena`.
 * A log with no steps is no failure here, so that its crash line and settings can be read. */
sc_status sc_log_read(sc_arena *arena, const char *path, const sc_log_keys *keys, sc_log **out,
                      sc_error *err);

/* The name of the quantity that one of `others` adds. */
static inline const char *sc_log_part_name(const sc_log *log) {
    return log->part == SC_LOG_OTHER_NORM ? log->norm_name : log->loss_name;
}

/* Fails, and says why, unless the log has a training step. */
sc_status sc_log_require_steps(const sc_log *log, sc_error *err);

const sc_log_setting *sc_log_setting_named(const sc_log *log, const char *name); /* NULL where absent */
/* The value of a known setting, such as "tensor_model_parallel_size" or "padded_vocab_size". */
const char *sc_log_setting_text(const sc_log *log, const char *name);               /* NULL where absent */
double sc_log_setting_number(const sc_log *log, const char *name, double fallback); /* true is 1 */

#endif
