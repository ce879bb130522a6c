#include "cli/cli.h"

#include <math.h>
#include <string.h>

/* Every command takes the first, and those that give a verdict take them all. */
static const sc_flag shared_flags[] = {
    {"--json", NULL, SC_FLAG_SWITCH, offsetof(sc_call, json), "print one JSON document", true},
    {"--markdown", NULL, SC_FLAG_SWITCH, offsetof(sc_call, markdown),
     "print Markdown, for a pull request or a job summary", true},
    {"--html", "FILE", SC_FLAG_STRING, offsetof(sc_call, html_file),
     "also write a self-contained page with charts", true},
    {"--junit", "FILE", SC_FLAG_STRING, offsetof(sc_call, junit_file), "also write JUnit XML", true}};

sc_flags sc_command_flags(sc_arena *arena, const sc_command *command) {
    sc_flags known = {0};
    for (const sc_flag *flag = command->flags; flag && flag->name; flag++) SC_PUSH(arena, &known, *flag);
    for (size_t i = 0; i < (command->gives_verdict ? SC_COUNT(shared_flags) : 1); i++)
        SC_PUSH(arena, &known, shared_flags[i]);
    return known;
}

static bool looks_like_flag(const char *word) { return word[0] == '-' && word[1]; }

static sc_status find_flag(sc_call *call, const sc_command *command, const char *name, const sc_flag **out,
                           sc_error *err) {
    sc_flags known = sc_command_flags(call->arena, command);
    sc_strings names = {0};
    SC_EACH (const sc_flag, candidate, &known) {
        *out = candidate;
        if (sc_equal(candidate->name, name)) return SC_OK;
        SC_PUSH(call->arena, &names, candidate->name);
    }
    const char *near = sc_suggest(name, names.items, names.count);
    const char *hint = near ? sc_format(call->arena, "did you mean `%s`?", near)
                            : sc_format(call->arena, "`shardcheck %s --help` lists its flags", command->name);
    return sc_refuse(err, hint, "`%s` has no flag `%s`", command->name, name);
}

static sc_status store(sc_arena *arena, const sc_flag *flag, void *field, const char *value, sc_error *err) {
    const char *wanted = NULL;
    if (flag->type == SC_FLAG_STEP && sc_equal(value, "epoch-end")) {
        *(int64_t *)field = SC_EPOCH_END;
    } else if (flag->type == SC_FLAG_INTEGER || flag->type == SC_FLAG_STEP) {
        if (!sc_parse_integer(value, field) || *(int64_t *)field < 0)
            wanted =
                flag->type == SC_FLAG_STEP ? "a whole number or `epoch-end`" : "a whole number, 0 or more";
    } else if (flag->type == SC_FLAG_NUMBER) {
        if (!sc_parse_double(value, field) || !isfinite(*(double *)field) || *(double *)field < 0)
            wanted = "a number, 0 or more";
    } else if (!*value) {
        wanted = "some text";
    } else if (flag->type == SC_FLAG_STRING) {
        *(const char **)field = value;
    } else {
        SC_PUSH(arena, (sc_strings *)field, value);
    }
    if (!wanted) return SC_OK;
    const char *hint = sc_format(arena, "`%s %s`: %s", flag->name, flag->value, flag->help);
    return sc_refuse(err, hint, "`%s` needs %s, not `%s`", flag->name, wanted, value);
}

/* Reads the flag at words[*at], and leaves *at on its last word. */
static sc_status read_flag(const sc_command *command, char **words, size_t *at, sc_call *call,
                           sc_error *err) {
    const char *word = words[*at], *value = strchr(word, '=');
    const sc_flag *flag = NULL;
    SC_TRY(find_flag(call, command, sc_strndup(call->arena, word, strcspn(word, "=")), &flag, err));
    void *field = (char *)(flag->shared ? call : call->options) + flag->offset;
    const sc_diag usage = {.hint = sc_format(call->arena, "`%s%s%s`: %s", flag->name, flag->value ? " " : "",
                                             flag->value ? flag->value : "", flag->help)};
    if (flag->type == SC_FLAG_SWITCH) {
        *(bool *)field = true;
        return value ? sc_fail(err, SC_ERR_USAGE, &usage, "`%s` takes no value", flag->name) : SC_OK;
    }
    if (!value && (!words[*at + 1] || sc_starts_with(words[*at + 1], "--")))
        return sc_fail(err, SC_ERR_USAGE, &usage, "`%s` needs a value", flag->name);
    SC_TRY(store(call->arena, flag, field, value ? value + 1 : words[++*at], err));
    while (flag->type == SC_FLAG_LIST && words[*at + 1] && !looks_like_flag(words[*at + 1]))
        SC_TRY(store(call->arena, flag, field, words[++*at], err));
    return SC_OK;
}

sc_status sc_parse_flags(const sc_command *command, char **words, sc_call *call, sc_error *err) {
    call->options = sc_alloc(call->arena, 1, SC_MAX(command->options_size, 1));
    if (command->defaults) memcpy(call->options, command->defaults, command->options_size);
    bool past_flags = !command->flags;
    for (size_t at = 0; words[at]; at++) {
        if (!command->flags && sc_equal(words[at], "--json")) continue;
        if (past_flags)
            SC_PUSH(call->arena, &call->rest, words[at]);
        else if (sc_equal(words[at], "--"))
            past_flags = true;
        else if (looks_like_flag(words[at]))
            SC_TRY(read_flag(command, words, &at, call, err));
        else
            SC_PUSH(call->arena, &call->operands, words[at]);
    }
    if (call->json && call->markdown)
        return sc_refuse(err, "choose one; `--html` and `--junit` write files",
                         "`--json` and `--markdown` both print to stdout");
    return SC_OK;
}
