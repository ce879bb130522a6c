/* Shell completion, written from the flag tables. */
#include <string.h>

#include "cli/cli.h"

static const char *flag_names(sc_arena *arena, const sc_command *command) {
    sc_text names = {.arena = arena};
    sc_flags known = sc_command_flags(arena, command);
    SC_EACH (const sc_flag, flag, &known) sc_text_printf(&names, "%s ", flag->name);
    sc_text_add(&names, "--help");
    return names.data;
}

static void bash(sc_text *out) {
    sc_text_add(out, "_shardcheck() {\n    local word=${COMP_WORDS[COMP_CWORD]} choices=\n    if [ "
                     "\"$COMP_CWORD\" = 1 ]; then\n        choices=\"");
    for (const sc_command *const *command = sc_commands; *command; command++)
        sc_text_printf(out, "%s ", (*command)->name);
    sc_text_add(out,
                "--help --version\"\n    elif [[ $word == -* ]]; then\n        case ${COMP_WORDS[1]} in\n");
    for (const sc_command *const *command = sc_commands; *command; command++)
        sc_text_printf(out, "        %s) choices=\"%s\" ;;\n", (*command)->name,
                       flag_names(out->arena, *command));
    sc_text_add(out, "        esac\n    fi\n    COMPREPLY=($(compgen -W \"$choices\" -- \"$word\"))\n}\n"
                     "complete -o default -F _shardcheck shardcheck\n");
}

static const char *described(sc_arena *arena, const char *name, const char *help) {
    return sc_shell_quote(arena, sc_format(arena, "%s:%s", name, help));
}

static void zsh(sc_text *out) {
    sc_arena *arena = out->arena;
    sc_text_add(out, "#compdef shardcheck\n_shardcheck() {\n    local -a choices\n    if (( CURRENT == 2 )); "
                     "then\n        choices=(\n");
    for (const sc_command *const *command = sc_commands; *command; command++)
        sc_text_printf(out, "            %s\n", described(arena, (*command)->name, (*command)->summary));
    sc_text_add(out, "        )\n    elif [[ $PREFIX == -* ]]; then\n        case $words[2] in\n");
    for (const sc_command *const *command = sc_commands; *command; command++) {
        sc_text_printf(out, "        %s) choices=(\n", (*command)->name);
        sc_flags known = sc_command_flags(arena, *command);
        SC_EACH (const sc_flag, flag, &known)
            sc_text_printf(out, "            %s\n", described(arena, flag->name, flag->help));
        sc_text_add(out, "        ) ;;\n");
    }
    sc_text_add(out, "        esac\n    fi\n    if (( $#choices )); then _describe shardcheck choices; else "
                     "_files; fi\n}\n"
                     "if [[ $funcstack[1] == _shardcheck ]]; then _shardcheck \"$@\"; else compdef "
                     "_shardcheck shardcheck; fi\n");
}

static void fish(sc_text *out) {
    for (const sc_command *const *command = sc_commands; *command; command++) {
        const char *name = (*command)->name;
        sc_text_printf(out, "complete -c shardcheck -n __fish_use_subcommand -f -a %s -d %s\n", name,
                       sc_shell_quote(out->arena, (*command)->summary));
        sc_flags known = sc_command_flags(out->arena, *command);
        SC_EACH (const sc_flag, flag, &known) {
            size_t dashes = strspn(flag->name, "-");
            sc_text_printf(out, "complete -c shardcheck -n '__fish_seen_subcommand_from %s' -%c %s%s -d %s\n",
                           name, dashes == 2 ? 'l' : 's', flag->name + dashes, flag->value ? " -r" : "",
                           sc_shell_quote(out->arena, flag->help));
        }
    }
}

static sc_status run(sc_call *call, sc_error *err) {
    static const struct {
        const char *name;
        void (*write)(sc_text *out);
    } shells[] = {{"bash", bash}, {"zsh", zsh}, {"fish", fish}};
    for (size_t i = 0; call->operands.count == 1 && i < SC_COUNT(shells); i++) {
        if (!sc_equal(call->operands.items[0], shells[i].name)) continue;
        sc_text out = {.arena = call->arena};
        shells[i].write(&out);
        sc_cli_print_document(call, &out);
        return SC_OK;
    }
    return sc_refuse(err, "name `bash`, `zsh` or `fish`", "`completion` needs one shell that it knows");
}

const sc_command sc_completion_command = {.name = "completion",
                                          .usage = "bash|zsh|fish",
                                          .summary = "print a shell's completion script",
                                          .examples = "source <(shardcheck completion bash)",
                                          .flags = (const sc_flag[]){{0}},
                                          .run = run};
