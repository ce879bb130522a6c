/* The six experiments, and those that a user adds. */
#include <ctype.h>
#include <string.h>

#include "lab/experiments/experiments.h"

enum { LONGEST_NAME = 64 };

static const struct {
    const char *name;
    const char *on_engine, *on_megatron; /* NULL where it cannot run */
    bool half_softmax;
} six[] = {
    {"minimal_single_layer", "", ""},
    {"no_layernorm", "--normalization None", "--norm-epsilon 1.0"},
    {"linear_attention", "--linear-attention", "", .half_softmax = true},
    {"vocab_parallel_only", "--num-layers 0", NULL},
    {"fixed_weights", "--init-method-std 0.0", "--init-method-std 0.0"},
    {"attention_heads_test", "--num-attention-heads 4 --hidden-size 128",
     "--num-attention-heads 4 --hidden-size 128"},
};

static const char LINE_FORM[] = "write one experiment a line, such as `wide: --hidden-size 256`";

sc_strings sc_six_experiments(sc_arena *arena) {
    sc_strings names = {0};
    for (size_t i = 0; i < SC_COUNT(six); i++) SC_PUSH(arena, &names, six[i].name);
    return names;
}

bool sc_split_words(sc_arena *arena, const char *text, sc_strings *words) {
    sc_text word = {.arena = arena};
    char quote = 0;
    for (; *text && (word.data || *text != '#'); text++) {
        if (!quote && (*text == ' ' || *text == '\t')) {
            if (word.data) SC_PUSH(arena, words, word.data);
            word = (sc_text){.arena = arena};
            continue;
        }
        bool is_quote = quote ? *text == quote : *text == '\'' || *text == '"';
        if (is_quote) quote = (char)(quote ? 0 : *text);
        sc_text_append(&word, text, !is_quote); /* a bare pair of quotes starts a word too */
    }
    if (word.data) SC_PUSH(arena, words, word.data);
    return !quote;
}

static const sc_experiment *find(const sc_experiments *list, const char *name) {
    SC_EACH (const sc_experiment, experiment, list)
        if (strcasecmp(experiment->name, name) == 0) return experiment; /* some file systems ignore case */
    return NULL;
}

static bool is_name(const char *name) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    return isalnum((unsigned char)*name) && !name[strspn(name, allowed)] && strlen(name) <= LONGEST_NAME;
}

static sc_status read_line(sc_arena *arena, const char *line, sc_diag place, sc_experiments *list,
                           sc_error *err) {
    line += strspn(line, " \t");
    if (!*line || *line == '#') return SC_OK;
    const char *colon = strchr(line, ':'), *end = colon;
    if (!colon) return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld has no `:` after a name", place.line);
    while (end > line && isblank((unsigned char)end[-1])) end--;
    sc_experiment added = {.name = sc_strndup(arena, line, (size_t)(end - line)), .line = place.line};
    if (!sc_split_words(arena, colon + 1, &added.flags))
        return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld has a quote that is not closed", place.line);
    if (added.flags.count && !sc_starts_with(added.flags.items[0], "--"))
        return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld has `%s` where a flag should be", place.line,
                       added.flags.items[0]);
    place.hint =
        "a name becomes part of file names: give each its own, of up to 64 letters, digits, `_`, `-` and `.`";
    if (!is_name(added.name))
        return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld: `%s` cannot be a name", place.line, added.name);
    if (find(list, added.name))
        return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld: there is already an experiment `%s`",
                       place.line, added.name);
    SC_PUSH(arena, list, added);
    return SC_OK;
}

static sc_status read_added(sc_arena *arena, const char *path, sc_experiments *list, sc_error *err) {
    sc_bytes file;
    SC_TRY(sc_file_map(arena, path, &file, err));
    const char *at = file.data, *end = at + file.size;
    if (file.size >= 3 && memcmp(at, "\xef\xbb\xbf", 3) == 0) at += 3;
    for (sc_diag place = {.file = path, .line = 1, .hint = LINE_FORM}; at < end; place.line++) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        size_t size = (size_t)((newline ? newline : end) - at);
        if (size && at[size - 1] == '\r') size--;
        for (size_t i = 0; i < size; i++)
            if (iscntrl((unsigned char)at[i]) && at[i] != '\t')
                return sc_fail(err, SC_ERR_FORMAT, &place, "line %ld is not text", place.line);
        sc_diag quoted = place;
        quoted.excerpt = sc_strndup(arena, at, size);
        SC_TRY(read_line(arena, quoted.excerpt, quoted, list, err));
        at = newline ? newline + 1 : end;
    }
    return SC_OK;
}

static sc_status keep_only(sc_arena *arena, const sc_strings *only, sc_experiments *list, sc_error *err) {
    sc_experiments kept = {0};
    sc_text names = {.arena = arena};
    SC_EACH (const sc_experiment, experiment, list)
        sc_text_printf(&names, "%s%s", names.size ? ", " : "choose from ", experiment->name);
    SC_EACH (const char *, name, only) {
        const sc_experiment *wanted = find(list, *name);
        if (!wanted) return sc_refuse(err, names.data, "`--only`: there is no experiment `%s`", *name);
        if (!find(&kept, *name)) SC_PUSH(arena, &kept, *wanted);
    }
    *list = kept;
    return SC_OK;
}

sc_status sc_experiments_list(sc_arena *arena, const sc_experiment_options *options, sc_experiments *out,
                              sc_error *err) {
    *out = (sc_experiments){0};
    for (size_t i = 0; i < SC_COUNT(six); i++) {
        sc_experiment experiment = {.name = six[i].name, .half_softmax = six[i].half_softmax};
        const char *flags = options->megatron ? six[i].on_megatron : six[i].on_engine;
        if (flags)
            sc_split_words(arena, flags, &experiment.flags);
        else
            experiment.obstacle = "Megatron-LM cannot run it: `--num-layers 0` divides by zero there";
        SC_PUSH(arena, out, experiment);
    }
    if (options->added) SC_TRY(read_added(arena, options->added, out, err));
    return options->only.count ? keep_only(arena, &options->only, out, err) : SC_OK;
}
