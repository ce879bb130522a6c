/* What the commands share. Only this folder prints. A command is one file and one row in main.c. */
#ifndef SC_CLI_CLI_H
#define SC_CLI_CLI_H

#include "base/text.h"
#include "report/report.h"

typedef enum {
    SC_FLAG_SWITCH,   /* bool */
    SC_FLAG_STRING,   /* const char * */
    SC_FLAG_INTEGER,  /* int64_t, not negative */
    SC_FLAG_STEP,     /* the same, or SC_EPOCH_END */
    SC_FLAG_NUMBER,   /* double, not negative */
    SC_FLAG_REPEATED, /* sc_strings: one value each time the flag is given */
    SC_FLAG_LIST      /* sc_strings: every value up to the next flag */
} sc_flag_type;

typedef struct {
    const char *name;  /* "--steps"; NULL ends a table */
    const char *value; /* "N", as help shows it */
    sc_flag_type type;
    size_t offset; /* into the command's options */
    const char *help;
    bool shared; /* its offset is into the sc_call instead */
} sc_flag;

typedef struct {
    sc_arena *arena;
    void *options;       /* options_size bytes: the defaults, then the flags */
    sc_strings operands; /* words that are no flags */
    sc_strings rest;     /* words after `--`; all words for a command without a flag table */
    bool json;           /* `--json`, which every command takes */
    const char *html_file, *junit_file;
    bool markdown;
    sc_sink out, progress; /* stdout and stderr */
    int exit_code;
    bool has_jobs_code; /* `exit_code` is a watched job's own, and stands after a failure too */
} sc_call;

typedef struct {
    const char *name, *usage, *summary; /* `usage` is what follows the name */
    const char *examples;               /* a command a line */
    const char *details;                /* NULL, or lines that follow the flags */
    const sc_flag *flags;               /* NULL: the command reads `rest` itself, `--help` too */
    size_t options_size;
    const void *defaults; /* NULL: zeros */
    bool gives_verdict;   /* takes the report flags */
    sc_status (*run)(sc_call *call, sc_error *err);
} sc_command;

/* In the order that help lists them. NULL ends the table. */
extern const sc_command *const sc_commands[];

typedef SC_VEC(sc_flag) sc_flags;

/* A command's own flags, then those that it shares with others. */
sc_flags sc_command_flags(sc_arena *arena, const sc_command *command);
/* Fills in the call from the words after the command's name. */
sc_status sc_parse_flags(const sc_command *command, char **words, sc_call *call, sc_error *err);

void sc_cli_report_failure(sc_call *call, const sc_error *failure);
/* Prints a script or a page; with `--json`, as the `text` of a document. */
void sc_cli_print_document(sc_call *call, const sc_text *document);

void sc_help_overview(sc_text *out);
void sc_help_command(sc_text *out, const sc_command *command);

/* Prints or writes the verdict as the report flags ask, sets the exit code, and frees the verdict. */
sc_status sc_cli_report(sc_call *call, sc_verdict *verdict, sc_error *err);
/* The same for a replica watch, in `record` and `show`. They exit 0 once their work is done: a scheduler
 * takes more for a failed job. */
sc_status sc_cli_report_replicas(sc_call *call, const char *folder, sc_error *err);
sc_status sc_cli_report_all(sc_call *call, sc_verdict *const *verdicts, size_t count, sc_error *err);
sc_status sc_cli_write_reports(sc_call *call, sc_verdicts all, sc_error *err); /* `--html` and `--junit` */
/* Fails at once if a report could not be written there later. `path` may be NULL. */
sc_status sc_cli_check_file(sc_call *call, const char *path, sc_error *err);
sc_status sc_cli_write_file(const char *path, const sc_text *text, sc_error *err);
/* Whether text for this file descriptor may have colour. */
bool sc_cli_colour(int file);
/* From now on Ctrl-C and SIGTERM only leave their number in the place that this returns. */
const volatile int *sc_cli_catch_signals(void);
/* After that: counts those, SIGQUIT, SIGUSR1 and SIGUSR2 by their numbers, and lets none of them end us. */
const volatile int *sc_cli_count_signals(void);
int sc_cli_caught_signal(void);

#endif
