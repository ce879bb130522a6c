/* Reading a command's words, and describing them. */
#ifndef SC_CLI_FLAGS_H
#define SC_CLI_FLAGS_H

#include "base/text.h"
#include "cli/cli.h"

/* In the order that help lists them. NULL ends the table. */
extern const sc_command *const sc_commands[];

typedef struct {
    const sc_flag *flag;
    bool shared; /* its offset is into the sc_call, not the command's options */
} sc_known_flag;
typedef SC_VEC(sc_known_flag) sc_known_flags;

/* A command's own flags, then those that it shares with others. */
sc_known_flags sc_command_flags(sc_arena *arena, const sc_command *command);
/* Fills in the call from the words after the command's name. */
sc_status sc_parse_flags(const sc_command *command, char **words, sc_call *call, sc_error *err);

void sc_cli_report_failure(sc_call *call, const sc_error *failure);
/* Prints a script or a page; with `--json`, as the `text` of a document. */
void sc_cli_print_document(sc_call *call, const sc_text *document);

void sc_help_overview(sc_text *out);
void sc_help_command(sc_text *out, const sc_command *command);

#endif
