/* The public calls that run or compare two jobs. */
#include "check/audit.h"
#include "check/check.h"

#include "base/progress.h"

typedef struct {
    sc_arena arena;
    const char *ref, *test;
    sc_check_options options;
    sc_audit_options audit;
    sc_verdict *verdict;
} request;

static sc_status check(void *context, sc_error *err) {
    request *self = context;
    return sc_check_all(&self->arena, self->ref, &(sc_strings){&self->test, 1}, &self->options,
                        (sc_listener){0}, &self->verdict, err);
}

static sc_status compare(void *context, sc_error *err) {
    request *self = context;
    const sc_strings twins = {(const char **)self->options.stored_twins, self->options.stored_twin_count};
    return sc_compare_paths(&self->arena, self->ref, self->test, &twins, self->options.map, 0, &self->verdict,
                            err);
}

static sc_status audit(void *context, sc_error *err) {
    request *self = context;
    const sc_strings words = sc_shell_words(&self->arena, self->test);
    return sc_audit_words(&self->arena, &words, &self->audit, &self->verdict, err);
}

static sc_status serve(sc_status (*work)(void *, sc_error *), request *self, sc_verdict **out,
                       sc_error *err) {
    sc_error ignored;
    if (!self->ref || !self->test || !out)
        return sc_fail(err, SC_ERR_USAGE, NULL, "the reference, the test and the result must not be NULL");
    sc_progress_to(self->options.progress);
    sc_status status = sc_guard(work, self, err ? err : &ignored);
    sc_progress_to((sc_sink){0});
    sc_arena_free(&self->arena);
    if (status != SC_OK) sc_verdict_free(self->verdict);
    *out = status == SC_OK ? self->verdict : NULL;
    return status;
}

sc_status sc_check(const char *ref, const char *test, const sc_check_options *options, sc_verdict **out,
                   sc_error *err) {
    request self = {.ref = ref, .test = test, .options = SC_CHECK_DEFAULTS};
    if (out) *out = NULL;
    if (options && (options->size < sizeof options->size || options->size > sizeof *options))
        return sc_refuse(err, "start from SC_CHECK_DEFAULTS, with this library's own header",
                         "the options' size is wrong");
    if (options) memcpy(&self.options, options, options->size);
    if (!self.options.output) self.options.output = ((sc_check_options)SC_CHECK_DEFAULTS).output;
    return serve(check, &self, out, err);
}

sc_status sc_compare_mapped(const char *ref, const char *test, const char *const *twins, size_t twin_count,
                            const char *map, sc_verdict **out, sc_error *err) {
    request self = {.ref = ref,
                    .test = test,
                    .options = {.stored_twins = twins, .stored_twin_count = twin_count, .map = map}};
    return serve(compare, &self, out, err);
}

sc_status sc_compare(const char *ref, const char *test, const char *const *twins, size_t twin_count,
                     sc_verdict **out, sc_error *err) {
    return sc_compare_mapped(ref, test, twins, twin_count, NULL, out, err);
}

sc_status sc_audit(const char *command, const sc_audit_options *options, sc_verdict **out, sc_error *err) {
    request self = {.ref = "", .test = command, .audit = SC_AUDIT_DEFAULTS};
    if (out) *out = NULL;
    if (options && (options->size < sizeof options->size || options->size > sizeof *options))
        return sc_refuse(err, "start from SC_AUDIT_DEFAULTS, with this library's own header",
                         "the options' size is wrong");
    if (options) memcpy(&self.audit, options, options->size);
    if (!self.audit.output) self.audit.output = ((sc_audit_options)SC_AUDIT_DEFAULTS).output;
    return serve(audit, &self, out, err);
}
