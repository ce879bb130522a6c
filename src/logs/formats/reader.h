/* What the formats share while a log is read. A new format is one file, and one row in lines.c. */
#ifndef SC_LOGS_FORMATS_READER_H
#define SC_LOGS_FORMATS_READER_H

#include "base/json.h"
#include "logs/formats/names.h"
#include "logs/formats/source.h"
#include "logs/formats/value.h"

enum { SC_MOST_FIELDS = 256 };

/* A line with no colour codes. Both forms end in a zero byte, and have the same offsets. */
typedef struct {
    const char *text; /* in lower case */
    const char *raw;
    size_t size;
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

/* One series of a log: the values under one name, in one format. */
typedef struct {
    const sc_log_format *format;
    const char *name;
    uint64_t key;
    sc_meaning meaning;
    sc_log_step *steps; /* from malloc(), so that growth leaves no old copy behind */
    size_t count, capacity;
    size_t in_order; /* the steps after these wait to be sorted */
    size_t latest;   /* where the last record went */
    size_t conflicts, restarts, records_in_file;
    int file, first_file, other_run; /* other_run: a file, plus 1, that disagrees and is no other rank */
    int rank;                        /* as its last line gave it, plus 1 */
    bool several_ranks, steps_guessed, redrawn, counts_epochs;
    int64_t epoch, epoch_start, previous_epoch_start, highest;
} sc_track;

typedef struct {
    int64_t step;
    sc_value loss, norm, rate;
    uint8_t skipped, flags;
} sc_record;

/* The best field of a record for each role. */
typedef struct {
    const sc_field *field[SC_ROLES];
    int fit[SC_ROLES];
} sc_roles;

struct sc_reader {
    sc_arena *arena;
    sc_arena scratch; /* emptied between lines */
    sc_log *log;
    sc_log_keys keys;
    SC_VEC(sc_track *) tracks;
    sc_strings files;
    sc_strings names_seen; /* of numeric columns, for the hint when none is the loss */
    sc_table meanings;
    long line;
    bool line_is_cut, out_of_memory;
    const char *refusal; /* a limit that a line went past */
    int crash_weight;

    /* What a format remembers between the lines of one file. */
    struct sc_file_state {
        struct sc_megatron *megatron;
        struct sc_csv *csv;
        struct sc_hf *hf;
        struct sc_olmo *olmo;
        bool has_steps, in_arguments, argument_was_split, in_traceback;
        sc_log_setting *last_argument;
        sc_value epoch; /* from a line of its own, above the steps */
    } state;
};

/* track.c */
sc_track *sc_track_for(sc_reader *reader, const sc_log_format *format, const char *name, sc_meaning meaning);
void sc_track_add(sc_reader *reader, sc_track *track, const sc_record *record);
/* For a format whose loss has one name. Returns whether the step and the loss were there. */
bool sc_add_step(sc_reader *reader, const sc_log_format *format, sc_value step, sc_record record);
void sc_add_validation(sc_reader *reader, sc_value step, sc_value loss);
void sc_track_sort(sc_reader *reader, sc_track *track);
void sc_track_merge_step(sc_log_step *kept, const sc_log_step *later);

/* record.c: records whose names the user chose */
sc_meaning sc_meaning_of(sc_reader *reader, sc_bytes name);
sc_roles sc_find_roles(sc_reader *reader, const sc_field *fields, size_t count);
sc_record sc_record_of(const sc_roles *roles);
/* Adds the record, and returns its track if it has a loss. `rank` is -1 where none is given. */
sc_track *sc_add_roles(sc_reader *reader, const sc_log_format *format, const sc_roles *roles, int rank);
/* The numbers of an object, with nested names joined by `/`. They live in the reader's scratch arena. */
size_t sc_json_fields(sc_reader *reader, const sc_json *object, sc_field *fields);
sc_value sc_json_value(const sc_json *value);
int sc_rank_in(const char *text);
void sc_saw_name(sc_reader *reader, sc_bytes name);

/* choose.c: picks the training loss among the tracks, and fills in the log */
sc_status sc_choose_track(sc_reader *reader, sc_error *err);
SC_PRINTF(2, 3) void sc_log_note(sc_reader *reader, const char *format, ...);

/* Each of these returns whether the line was its own. */
typedef bool sc_line_reader(sc_reader *reader, const sc_line *line);
sc_line_reader sc_megatron_line, sc_deepspeed_line, sc_torchtitan_line, sc_hf_line, sc_nanogpt_line,
    sc_llmc_line, sc_nemo_line, sc_nanotron_line, sc_olmo_line, sc_mllog_line, sc_jsonl_line, sc_csv_line,
    sc_plain_line, sc_arguments_line;
void sc_settings_line(sc_reader *reader, const sc_line *line);
void sc_crash_line(sc_reader *reader, const sc_line *line);

/* Reads a line as it lies in the file, if it is laid out like the last Megatron-LM line. */
bool sc_megatron_repeat(sc_reader *reader, const char *text, const char *end);
void sc_hf_finish(sc_reader *reader);

/* Whole files. The JSON readers return whether the document was their own. */
sc_status sc_read_lines(sc_reader *reader, sc_source *source, sc_error *err);
sc_status sc_read_document(sc_reader *reader, sc_source *source, bool *done, sc_error *err);
bool sc_golden_document(sc_reader *reader, const sc_json *root);
bool sc_hf_document(sc_reader *reader, const sc_json *root);
bool sc_records_document(sc_reader *reader, const sc_json *root);
bool sc_is_tfevents(const sc_source *source);
sc_status sc_read_tfevents(sc_reader *reader, sc_source *source, sc_error *err);

#endif
