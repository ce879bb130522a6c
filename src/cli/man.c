/* The manual page, written from the flag tables. */
#include "cli/cli.h"

static const char OPENING[] =
    ".SH NAME\nshardcheck \\- tell whether a parallel training run is the same job as its reference run\n"
    ".SH SYNOPSIS\n.B shardcheck\n.I COMMAND\n.RI [ FLAGS ]\n"
    ".SH DESCRIPTION\nshardcheck runs or reads a reference run and a test run of one training job. It says "
    "whether they\n"
    "differ by rounding, by their set-up, or through a bug; where they first part; and what to do next.\n"
    ".SH COMMANDS\n";

static const char CLOSING[] =
    ".SH EXIT STATUS\n"
    ".TP\n.B 0\nrounding: everything that must agree was compared, and arithmetic explains the difference.\n"
    "Commands that give no verdict also exit 0 once their work is done.\n"
    ".TP\n.B 1\nbug: the same inputs gave a different result, or copies that must be equal are not.\n"
    ".TP\n.B 2\nA wrong call, unreadable input, or a command that failed.\n"
    ".TP\n.B 3\nsetup: both runs may be right, but they are not the same job.\n"
    ".TP\n.B 4\ninconclusive: the evidence is not enough; the report says how to get more.\n"
    ".SH ENVIRONMENT\n"
    ".TP\n.B NO_COLOR\nTurns colour off.\n"
    ".TP\n.B SHARDCHECK_GUARD\nThe strongest guard to try: overlay (the default), landlock or redirect.\n"
    ".TP\n.B SHARDCHECK_LIBRARY\nThe shared library that recorded programs load, if it is not beside the "
    "executable or in ../lib.\n"
    ".TP\n.B SHARDCHECK_RUN\nAn id for all writers of one launch, where their ranks share no PyTorch store.\n"
    ".TP\n.B SHARDCHECK_THREADS\nHow many cores to use.\n";

/* A line, or several, that roff takes as text. */
static void add_lines(sc_text *out, const char *text) {
    sc_text_add(out, "\\&");
    for (; *text; text++) {
        if (*text == '\\')
            sc_text_add(out, "\\e");
        else if (*text == '-')
            sc_text_add(out, "\\-");
        else if (*text == '\n')
            sc_text_add(out, "\n\\&");
        else
            sc_text_append(out, text, 1);
    }
    sc_text_add(out, "\n");
}

static void describe(sc_text *out, const sc_command *command) {
    sc_text_add(out, ".SS ");
    add_lines(out, sc_format(out->arena, "%s %s", command->name, command->usage));
    add_lines(out, sc_format(out->arena, "%c%s.", command->summary[0] & ~('a' - 'A'), command->summary + 1));
    if (!command->flags)
        add_lines(out, sc_format(out->arena, "shardcheck %s --help lists its flags.", command->name));
    sc_flags known = sc_command_flags(out->arena, command);
    SC_EACH (const sc_flag, flag, &known) {
        sc_text_add(out, ".TP\n.B ");
        add_lines(out, sc_format(out->arena, "%s %s", flag->name, flag->value ? flag->value : ""));
        add_lines(out, flag->help);
    }
    if (command->details) {
        sc_text_add(out, ".PP\n");
        add_lines(out, command->details);
    }
    sc_text_add(out, ".PP\n.nf\n");
    add_lines(out, command->examples);
    sc_text_add(out, ".fi\n");
}

static sc_status run(sc_call *call, sc_error *err) {
    (void)err;
    sc_text out = {.arena = call->arena};
    sc_text_printf(&out, ".TH SHARDCHECK 1 \"\" \"shardcheck %s\"\n%s", sc_version(), OPENING);
    for (const sc_command *const *command = sc_commands; *command; command++) describe(&out, *command);
    sc_text_add(&out, CLOSING);
    sc_cli_print_document(call, &out);
    return SC_OK;
}

const sc_command sc_man_command = {.name = "man",
                                   .usage = "",
                                   .summary = "print the manual page",
                                   .examples = "shardcheck man | man -l -",
                                   .flags = (const sc_flag[]){{0}},
                                   .run = run};
