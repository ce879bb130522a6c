/* Where a command's report goes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "cli/cli.h"
#include "judge/replicas.h"
#include "launch/workspace.h"

bool sc_cli_colour(int file) {
    const char *refusal = getenv("NO_COLOR");
    return isatty(file) && !(refusal && *refusal) && !sc_equal(getenv("TERM"), "dumb");
}

void sc_cli_print_document(sc_call *call, const sc_text *document) {
    sc_text json = {.arena = call->arena};
    sc_json_open_document(&json);
    sc_json_put_string(&json, "text", sc_text_string(document));
    sc_text_add(&json, "}\n");
    sc_emit(&call->out, sc_text_string(call->json ? &json : document));
}

sc_status sc_cli_check_file(sc_call *call, const char *path, sc_error *err) {
    if (!path) return SC_OK;
    SC_EACH (const char *, input, &call->operands)
        if (sc_same_file(*input, path))
            return sc_fail_at(err, SC_ERR_USAGE, path, "name another file",
                              "the report would replace an input");
    const char *nearest = path;
    while (!sc_path_exists(nearest) && strcmp(nearest, ".") != 0)
        nearest = sc_path_parent(call->arena, nearest);
    errno = nearest == path ? EISDIR : ENOTDIR;
    if (sc_is_folder(nearest) == (nearest == path) || access(nearest, W_OK) != 0)
        return sc_fail_errno(err, "write the report", path);
    return SC_OK;
}

sc_status sc_cli_write_file(const char *path, const sc_text *text, sc_error *err) {
    struct stat info;
    SC_TRY(sc_folder_make(sc_path_parent(text->arena, path), err));
    if (lstat(path, &info) != 0 || S_ISREG(info.st_mode))
        return sc_file_write(path, text->data, text->size, 0666, err);
    FILE *file = fopen(path, "w"); /* a link, a pipe or a device must not be replaced */
    if (!file) return sc_fail_errno(err, "write the report", path);
    bool written = fwrite(text->data, 1, text->size, file) == text->size;
    return fclose(file) == 0 && written ? SC_OK : sc_fail_errno(err, "write the report", path);
}

static sc_status write_report(sc_call *call, const char *path, void (*form)(sc_text *, sc_verdicts),
                              sc_verdicts all, sc_error *err) {
    if (!path) return SC_OK;
    sc_text out = {.arena = call->arena};
    form(&out, all);
    return sc_cli_write_file(path, &out, err);
}

sc_status sc_cli_write_reports(sc_call *call, sc_verdicts all, sc_error *err) {
    SC_TRY(write_report(call, call->html_file, sc_report_html, all, err));
    return write_report(call, call->junit_file, sc_report_junit, all, err);
}

sc_status sc_cli_report_all(sc_call *call, sc_verdict *const *verdicts, size_t count, sc_error *err) {
    for (size_t i = 0; i < count; i++) sc_verdict_free_with(call->arena, verdicts[i]);
    const sc_verdicts all = {(const sc_verdict *const *)verdicts, count};
    sc_status written = sc_cli_write_reports(call, all, err);
    if (written != SC_OK && call->json) return written; /* stdout holds one document, the failure */
    sc_text out = {.arena = call->arena};
    if (call->json)
        sc_report_json(&out, all);
    else if (call->markdown)
        sc_report_markdown(&out, all);
    else
        sc_report_text(&out, all, sc_cli_colour(STDOUT_FILENO));
    sc_emit(&call->out, sc_text_string(&out));
    call->exit_code = sc_is_clean(sc_gravest(all)->answer) ? 0 : (int)sc_gravest(all)->answer;
    return written;
}

sc_status sc_cli_report(sc_call *call, sc_verdict *verdict, sc_error *err) {
    return sc_cli_report_all(call, &verdict, 1, err);
}

sc_status sc_cli_report_replicas(sc_call *call, const char *folder, sc_error *err) {
    sc_verdict *verdict = NULL;
    SC_TRY(sc_judge_replicas(call->arena, folder, &verdict, err));
    sc_status status = sc_cli_report(call, verdict, err);
    call->exit_code = 0;
    return status;
}

/* An earlier run's report must not stand for this one. */
static void replace_report(sc_call *call, const char *path, void (*form)(sc_text *, const sc_error *),
                           const sc_error *failure) {
    if (!path || failure->status == SC_ERR_USAGE) return;
    sc_text out = {.arena = call->arena};
    form(&out, failure);
    (void)sc_cli_write_file(path, &out, NULL);
}

void sc_cli_report_failure(sc_call *call, const sc_error *failure) {
    sc_text text = {.arena = call->arena}, document = {.arena = call->arena};
    sc_report_error_text(&text, failure, sc_cli_colour(STDERR_FILENO));
    sc_emit(&call->progress, sc_text_string(&text));
    if (call->json)
        sc_report_error_json(&document, failure);
    else if (call->markdown)
        sc_report_error_markdown(&document, failure);
    sc_emit(&call->out, sc_text_string(&document));
    replace_report(call, call->html_file, sc_report_error_html, failure);
    replace_report(call, call->junit_file, sc_report_error_junit, failure);
}
