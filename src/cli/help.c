#include <string.h>

#include "cli/cli.h"

static void add_indented(sc_text *out, const char *lines) {
    while (*lines) {
        size_t length = strcspn(lines, "\n");
        sc_text_printf(out, "  %.*s\n", (int)length, lines);
        lines += length + (lines[length] == '\n');
    }
}

static const char *const exit_codes = "Exit codes: 0 rounding, 1 bug, 3 setup, 4 inconclusive, 2 a wrong "
                                      "call, bad input or a failed command.\n";

void sc_help_overview(sc_text *out) {
    sc_text_add(out,
                "Is a parallel training run the same job as its reference run? If not, where and why?\n\n"
                "Usage: shardcheck COMMAND [FLAGS]\n\nCommands:\n");
    for (const sc_command *const *command = sc_commands; *command; command++)
        sc_text_printf(out, "  %-13s%s\n", (*command)->name, (*command)->summary);
    sc_text_add(out, "\nExample:\n"
                     "  shardcheck check --ref \"python train.py\" --test \"torchrun --nproc-per-node 2 "
                     "train.py --tp 2\"\n\n");
    sc_text_add(out, exit_codes);
    sc_text_add(
        out,
        "`shardcheck COMMAND --help` gives a command's flags and examples, and `--version` the version.\n");
}

void sc_help_command(sc_text *out, const sc_command *command) {
    sc_text_printf(out, "shardcheck %s: %s\n\nUsage: shardcheck %s %s\n\nFlags:\n", command->name,
                   command->summary, command->name, command->usage);
    sc_flags known = sc_command_flags(out->arena, command);
    SC_EACH (const sc_flag, flag, &known) {
        const char *form = sc_format(out->arena, "%s %s", flag->name, flag->value ? flag->value : "");
        sc_text_printf(out, "  %-22s %s\n", form, flag->help);
    }
    if (command->details) sc_text_printf(out, "\n%s\n", command->details);

    sc_text_add(out, "\nExamples:\n");
    add_indented(out, command->examples);
    if (command->gives_verdict) sc_text_printf(out, "\n%s", exit_codes);
}
