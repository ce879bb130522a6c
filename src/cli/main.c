#include <signal.h>
#include <stdio.h>

#include "base/progress.h"
#include "cli/cli.h"

enum { EXIT_FAILED = 2, EXIT_SIGNALLED = 128 };

/* X(name) stands for `const sc_command sc_name_command`, in the file of that name. */
#ifdef SC_WITHOUT_LAB
#define LAB_COMMANDS(X)
#else
#define LAB_COMMANDS(X) X(train) X(experiments)
#endif
#define COMMANDS(X)                                                                                          \
    X(check) X(audit) X(record) X(compare) X(server) X(show) X(logs) LAB_COMMANDS(X) X(completion) X(man)

#define DECLARE(name) extern const sc_command sc_##name##_command;
#define ADDRESS(name) &sc_##name##_command,
COMMANDS(DECLARE)
const sc_command *const sc_commands[] = {COMMANDS(ADDRESS) NULL};

typedef struct {
    char **words; /* after the program's name */
    sc_call call;
    sc_error err;
} invocation;

static void write_stream(void *stream, const char *text, size_t size) {
    if (fwrite(text, 1, size, stream) == size) (void)fflush(stream); /* main() checks ferror() */
}

static bool has_flag(char **words, const char *flag) {
    for (; *words && !sc_equal(*words, "--"); words++)
        if (sc_equal(*words, flag)) return true;
    return false;
}

static sc_status find_command(sc_arena *arena, const char *name, const sc_command **out, sc_error *err) {
    sc_strings names = {0};
    for (const sc_command *const *command = sc_commands; *command; command++) {
        *out = *command;
        if (sc_equal((*command)->name, name)) return SC_OK;
        SC_PUSH(arena, &names, (*command)->name);
    }
    const char *near = sc_suggest(name, names.items, names.count);
    const char *hint =
        near ? sc_format(arena, "did you mean `%s`?", near) : "`shardcheck --help` lists the commands";
    return sc_refuse(err, hint, "there is no command `%s`", name);
}

static sc_status show_help(sc_call *call, const char *name, sc_error *err) {
    sc_text out = {.arena = call->arena};
    const sc_command *command = NULL;
    if (name) SC_TRY(find_command(call->arena, name, &command, err));
    if (command && !command->flags) {
        SC_TRY(sc_parse_flags(command, (char *[]){"--help", NULL}, call, err));
        return command->run(call, err);
    }
    if (command)
        sc_help_command(&out, command);
    else
        sc_help_overview(&out);
    sc_emit(&call->out, sc_text_string(&out));
    return SC_OK;
}

static sc_status dispatch(void *context, sc_error *err) {
    invocation *self = context;
    sc_call *call = &self->call;
    const char *name = self->words[0];
    if (!name) {
        call->out = call->progress;
        call->exit_code = EXIT_FAILED;
        return show_help(call, NULL, err);
    }
    char **words = self->words + 1;
    if (sc_equal(name, "help")) return show_help(call, words[0], err);
    if (sc_equal(name, "--help") || sc_equal(name, "-h")) return show_help(call, NULL, err);
    if (sc_equal(name, "--version") || sc_equal(name, "-V")) {
        sc_emitf(&call->out, "shardcheck %s\n", sc_version());
        return SC_OK;
    }
    const sc_command *command = NULL;
    SC_TRY(find_command(call->arena, name, &command, err));
    if (has_flag(words, "--help") || has_flag(words, "-h")) return show_help(call, name, err);
    SC_TRY(sc_parse_flags(command, words, call, err));
    SC_TRY(sc_cli_check_file(call, call->html_file, err));
    SC_TRY(sc_cli_check_file(call, call->junit_file, err));
    sc_progress_to(call->progress);
    return command->run(call, err);
}

static sc_status report_failure(void *context, sc_error *err) {
    (void)err;
    invocation *self = context;
    sc_cli_report_failure(&self->call, &self->err);
    return SC_OK;
}

int main(int count, char **arguments) {
    (void)signal(SIGXFSZ, SIG_IGN); /* a file past its size limit is an error that we report */
    sc_arena arena = {0};
    invocation self = {
        .words = arguments + (count > 0),
        .call = {.arena = &arena, .out = {write_stream, stdout}, .progress = {write_stream, stderr}}};
    self.call.json = has_flag(self.words, "--json"); /* known first, so that a wrong flag fails in JSON too */
    sc_status status = sc_guard(dispatch, &self, &self.err);
    if (status == SC_OK && ferror(stdout)) status = sc_fail_errno(&self.err, "write the output", NULL);
    sc_arena_free(&arena);
    if (status != SC_OK && sc_guard(report_failure, &self, NULL) != SC_OK)
        sc_emit(&self.call.progress, "error: out of memory\n");
    sc_arena_free(&arena);
    if (self.call.has_jobs_code) return self.call.exit_code;
    if (status == SC_ERR_INTERRUPTED) return EXIT_SIGNALLED + sc_cli_caught_signal();
    return status == SC_OK ? self.call.exit_code : EXIT_FAILED;
}
