/* What the formats share while a log is read. A new format is one file, and one row in lines.c. */
#ifndef SC_LOGS_FORMATS_READER_H
#define SC_LOGS_FORMATS_READER_H

#include "base/json.h"
#include "logs/formats/source.h"
#include "logs/formats/value.h"

enum { SC_MOST_FIELDS = 256, SC_LONGEST_TITLE = 120, SC_UNREAD_RECORDS = 200 };

/* A line with no colour codes. Both forms end in a zero byte, and have the same offsets. */
typedef struct {
    const char *text; /* in lower case */
    const char *raw;
    size_t size;
    bool is_cut; /* the file ends with no line end */
} sc_line;

typedef struct sc_reader sc_reader;

typedef enum { SC_LOSS_OF_STEP, SC_LOSS_IS_MEAN, SC_LOSS_UNKNOWN } sc_averaging;

typedef struct {
    const char *name;
    int trust;      /* where a file holds two formats, the more trusted is read: it has more digits */
    int first_step; /* as in sc_log */
    sc_averaging averaging;
    bool drops_zeros; /* prints 2.5 for 2.5000 */
    bool one_rank_loss;
} sc_log_format;
/* One that any program may write, so that nothing is known of its steps, means or digits. */
#define SC_GENERAL_FORMAT(name, trusted)                                                                     \
    {name, .trust = (trusted), .first_step = -1, .averaging = SC_LOSS_UNKNOWN, .drops_zeros = true}

/* One series of a log: the values under one name, in one format. */
typedef struct {
    const sc_log_format *format;
    const char *name;
    const char *run;           /* the run that its column belongs to, or NULL */
    int group;                 /* of the rows that it came from; see labels.c */
    uint64_t key, other_names; /* the latter is a hash of what else its first record holds */
    sc_meaning meaning;
    sc_log_step *steps; /* from malloc(), so that growth leaves no old copy behind */
    size_t count, capacity;
    size_t in_order; /* the steps after these wait to be sorted */
    size_t latest;   /* where the last record went */
    size_t conflicts, restarts, records, records_in_file;
    int file, first_file, other_run; /* other_run: a file, plus 1, that disagrees and is no other rank */
    int rank;                        /* as its last line gave it, plus 1 */
    bool several_ranks, steps_guessed, redrawn;
    bool evaluation;        /* its lines are marked as an evaluation's */
    bool counted_alone;     /* with no step, and no loss beside it */
    bool by_epoch;          /* its steps are epochs */
    SC_VEC(int64_t) epochs; /* of its records, while they have one and no step */
    size_t rises, falls;    /* of the step on the headings above its records */
    double last_heading;
    sc_log_blanks blanks;
    struct sc_count { /* see steps.c */
        int64_t epoch, start, previous_start, highest, first, last;
        double first_loss, last_loss;
        bool carried;
    } counter;
} sc_track;

typedef struct {
    int64_t step;
    sc_value loss, norm, rate;
    uint8_t skipped, flags;
    int64_t epoch; /* plus 1, where the record has one and no step */
} sc_record;

/* A record whose names the user chose. */
typedef struct {
    const sc_field *field[SC_ROLES]; /* the best for each role; a loss may be blank */
    const sc_field *all;
    size_t count;
    sc_bytes label;  /* the run or experiment that the row names; may be empty */
    const char *run; /* the run that these columns belong to, or NULL */
    int rank;        /* plus 1; 0 where none is given */
    int bonus;       /* added to the fit of each name */
    double total;    /* the 500 of `10/500`; else 0 */
    bool evaluation;
} sc_roles;

/* The rows of one run or experiment, in a file that has several. */
typedef struct {
    const char *name; /* may be NULL */
    uint64_t latest_label;
    double first_epoch, first_step, last_step;
} sc_row_group;

/* All the values under one name. */
typedef struct {
    sc_field field;
    SC_VEC(sc_value) values;
} sc_column;

typedef SC_VEC(sc_column) sc_columns;

typedef struct {
    const sc_log_format *format;
    int group;
    sc_log_unread column;
} sc_unread;

struct sc_reader {
    sc_arena *arena;
    sc_arena scratch; /* emptied between lines */
    sc_log *log;
    sc_log_keys keys;
    SC_VEC(sc_track *) tracks;
    sc_table tracks_by_key;
    SC_VEC(sc_row_group) groups;
    SC_VEC(sc_unread *) unread;
    sc_table unread_by_key;
    sc_strings files;
    sc_strings names_seen; /* of numeric columns, for the hint when none is the loss */
    sc_table meanings;
    long line;
    bool in_folder, line_is_cut, out_of_memory;
    bool saw_difference; /* a column of differences: the others are two runs */
    const char *refusal; /* a limit that a line went past */
    int crash_weight;

    /* What a format remembers between the lines of one file. */
    struct sc_file_state {
        struct sc_megatron *megatron;
        struct sc_csv *csv;
        struct sc_wide_table *wide_table;
        struct sc_hf *hf;
        sc_value olmo_step;
        bool has_steps, in_arguments, argument_was_split, in_traceback;
        sc_log_setting *last_argument;
        sc_value epoch; /* from a line of its own, above the steps */
        struct sc_heading {
            sc_value step;
            uint64_t name;
            bool used, evaluation;
        } heading;                          /* a step on a line of its own, above its loss */
        char title[SC_LONGEST_TITLE + 1];   /* the last line since a record that names a run */
        char caption[SC_LONGEST_TITLE + 1]; /* the last line of words */
        bool is_header;                     /* of the line that is being offered */
        int group;
        sc_track *last_track;
        sc_text unread; /* the lines that no format took, while there are no steps */
    } state;
};

/* track.c */
sc_track *sc_track_for(sc_reader *reader, const sc_log_format *format, const char *name, sc_meaning meaning);
sc_track *sc_track_in(sc_reader *reader, const sc_log_format *format, const char *name, sc_meaning meaning,
                      const char *run, int group);
/* Adds one value to the track of its name, if it is a loss, a norm or a rate. */
sc_track *sc_add_value(sc_reader *reader, const sc_log_format *format, int64_t step, const char *name,
                       sc_meaning meaning, sc_value value);
sc_record sc_record_with(int64_t step, sc_role role, sc_value value);
void sc_track_add(sc_reader *reader, sc_track *track, const sc_record *record);
/* For a format whose loss has one name. Returns whether the step and the loss were there. */
bool sc_add_step(sc_reader *reader, const sc_log_format *format, sc_value step, sc_record record);
void sc_list_validation(sc_reader *reader, sc_value loss);
/* For a format whose validation loss has one name. */
void sc_add_validation(sc_reader *reader, sc_value step, sc_value loss);
extern const sc_log_format sc_validation_format;
void sc_track_sort(sc_reader *reader, sc_track *track);
void sc_track_merge_step(sc_log_step *kept, const sc_log_step *later);

/* record.c: records whose names the user chose */
sc_meaning sc_meaning_of(sc_reader *reader, sc_bytes name);
sc_roles sc_find_roles(sc_reader *reader, sc_field *fields, size_t count);
/* Adds each loss and norm of the record to its track, and returns that of the best loss, if it has one. */
sc_track *sc_add_roles(sc_reader *reader, const sc_log_format *format, const sc_roles *roles);
/* The same for values that come column by column. Returns whether one of them is a loss. */
bool sc_add_columns(sc_reader *reader, const sc_log_format *format, sc_columns *columns);
/* `loss (2)` for the second `loss`. */
sc_bytes sc_numbered_name(sc_arena *arena, sc_bytes name, int copy);
/* The numbers of an object, with nested names joined by `/`. They live in the reader's scratch arena. */
size_t sc_json_fields(sc_reader *reader, const sc_json *object, sc_field *fields);
sc_value sc_json_value(const sc_json *value);
int sc_rank_in(const char *text); /* plus 1; 0 where the text names none */
void sc_saw_name(sc_reader *reader, sc_bytes name);

/* unread.c */
void sc_keep_unread(sc_reader *reader, const sc_log_format *format, int group, int64_t step, sc_bytes name,
                    sc_value value);

/* steps.c: the step of a record, counted on across epochs, or by the records where it has none */
int64_t sc_step_of(sc_reader *reader, sc_track *track, const sc_roles *roles);
/* Counted records that turn out to be one for each epoch take its number. The track must then be sorted. */
void sc_number_by_epochs(sc_track *track);

/* labels.c: runs that take turns in the rows of one file */
void sc_title_line(sc_reader *reader, const sc_line *line);
int sc_row_group_of(sc_reader *reader, const sc_roles *roles);
bool sc_is_label_name(sc_bytes name);
bool sc_is_layout_name(sc_bytes name); /* such as `tp` or `world_size` */
/* What the numbers under a heading such as `tp=2` are: losses, unless the caption says otherwise. */
sc_meaning sc_assumed_meaning(sc_reader *reader);

/* runs.c: tells two runs' losses from two losses of one run, and sets each track's `run`. */
void sc_find_runs(sc_reader *reader, const sc_track *lead);

/* series.c: what the values of a sorted track stand for */
void sc_take_out_blanks(sc_track *track);
sc_log_blanks sc_find_blanks(const sc_log_step *steps, size_t count, int flag);
void sc_finish_series(sc_track *track);

/* choose.c: picks the training loss among the tracks, and fills in the log */
sc_status sc_choose_track(sc_reader *reader, sc_error *err);
SC_PRINTF(2, 3) void sc_log_note(sc_reader *reader, const char *format, ...);

/* Each of these returns whether the line was its own. */
typedef bool sc_line_reader(sc_reader *reader, const sc_line *line);
sc_line_reader sc_megatron_line, sc_deepspeed_line, sc_torchtitan_line, sc_hf_line, sc_nanogpt_line,
    sc_llmc_line, sc_nemo_line, sc_nanotron_line, sc_olmo_line, sc_mllog_line, sc_jsonl_line, sc_csv_line,
    sc_wide_table_line, sc_plain_line, sc_arguments_line;
void sc_settings_line(sc_reader *reader, const sc_line *line);
void sc_crash_line(sc_reader *reader, const sc_line *line);

/* Reads a line as it lies in the file, if it is laid out like the last Megatron-LM line. */
bool sc_megatron_repeat(sc_reader *reader, const char *text, const char *end);
void sc_hf_finish(sc_reader *reader);
void sc_plain_finish(sc_reader *reader);

/* The last resort, for the text of a file with no steps. Each returns whether the text was its own. */
bool sc_read_lists(sc_reader *reader, const char *text);
bool sc_read_bare_rows(sc_reader *reader, const char *text);
/* Columns with no names: works out which is the step and which the loss. */
bool sc_add_bare_columns(sc_reader *reader, sc_columns *columns);
/* Whether the text at `at` goes on as a list of numbers. */
bool sc_is_list(const char *at);

/* Whole files. The JSON readers return whether the document was their own. */
sc_status sc_read_lines(sc_reader *reader, sc_source *source, sc_error *err);
sc_status sc_read_document(sc_reader *reader, sc_source *source, bool *done, sc_error *err);
bool sc_golden_document(sc_reader *reader, const sc_json *root);
bool sc_hf_document(sc_reader *reader, const sc_json *root);
bool sc_records_document(sc_reader *reader, const sc_json *root);
bool sc_is_tfevents(const sc_source *source);
sc_status sc_read_tfevents(sc_reader *reader, sc_source *source, sc_error *err);

#endif
