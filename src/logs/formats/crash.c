/* Finds the line that says why a job ended early. */
#include <string.h>

#include "logs/formats/reader.h"

enum { LONGEST_QUOTE = 240, LONGEST_PLAIN_WORD = 19 };
/* The first line of the greatest weight is quoted: launchers add their own errors after the real one. */
enum { FROM_LAUNCHER = 1, STOPPED, FAILED, RAISED };

static bool has_any(const char *text, size_t size, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (memmem(text, size, words[i], strlen(words[i]))) return true;
    return false;
}

static bool looks_random(const char *word, size_t size) {
    size_t run = 0, digits = 0;
    for (size_t i = 0; i < size; i++) {
        bool inside = sc_is_letter(word[i]) || sc_is_digit(word[i]);
        run = inside ? run + 1 : 0;
        digits = inside ? digits + sc_is_digit(word[i]) : 0;
        if (run > LONGEST_PLAIN_WORD && (digits || run > 30)) return true;
    }
    return false;
}

/* An error can repeat a command line or an address, with a key in it. */
static const char *quote(sc_arena *arena, const sc_line *line, const char *from) {
    static const char *const labels[] = {
        "key=",   "key:",   "-key",     "_key",   "token=", "token:",    "-token",
        "_token", "secret", "password", "passwd", "bearer", "credential"};
    static const char *const secrets[] = {"hf_", "sk-", "ghp_", "://"};
    sc_text out = {.arena = arena};
    bool hide_next = false;
    for (const char *at = from; *at && out.size < LONGEST_QUOTE; at += strspn(at, " \t")) {
        size_t size = strcspn(at, " \t"), name = strcspn(at, " \t=:");
        bool label = has_any(at, size, labels, SC_COUNT(labels)) &&
                     !has_any(at, size, (const char *[]){"tokeniz", "tokens"}, 2);
        bool hide = hide_next || looks_random(at, size) || has_any(at, size, secrets, SC_COUNT(secrets));
        hide_next = label && name + 1 >= size;
        size_t shown = hide ? 0 : label && !hide_next ? name + 1 : size;
        sc_text_add(&out, out.size ? " " : "");
        sc_text_append(&out, line->raw + (at - line->text), SC_MIN(shown, LONGEST_QUOTE));
        if (shown < size) sc_text_add(&out, "[hidden]");
        at += size;
    }
    return sc_printable(arena, sc_text_string(&out), false);
}

static const char *word_start(const sc_line *line, const char *at) {
    while (at > line->text && (sc_is_word(at[-1]) || at[-1] == '.')) at--;
    return at;
}

/* `ValueError: ...`, or a bare `AssertionError` that ends a traceback. */
static const char *find_exception(const sc_line *line) {
    static const char *const endings[] = {"error", "exception", "keyboardinterrupt"};
    for (size_t i = 0; i < SC_COUNT(endings); i++)
        for (const char *at = strstr(line->text, endings[i]); at; at = strstr(at + 1, endings[i])) {
            char next = at[strlen(endings[i])];
            if (next != ':' && next) continue;
            const char *start = word_start(line, at), *message = at + strlen(endings[i]);
            if (start == at && sc_is_digit(message[strspn(message, ": ")])) continue; /* `test error: 0.05` */
            if (start < at || i > 0 || next) return start;
        }
    return NULL;
}

static const char *find_failure(const sc_line *line, int *weight) {
    static const char *const stops[] = {"due to time limit", "cancelled at", "due to preemption",
                                        "signalexception", "keyboardinterrupt"};
    static const char *const failures[] = {"segmentation fault", "out of memory", "core dumped", "oom-kill",
                                           "oom_kill",           "bus error",     "nccl timeout"};
    static const char *const launchers[] = {"childfailederror", "srun: ", "calledprocesserror", "elastic"};
    const char *exception = find_exception(line);
    *weight = STOPPED;
    for (size_t i = 0; i < SC_COUNT(stops); i++)
        if (strstr(line->text, stops[i])) return exception ? exception : strstr(line->text, stops[i]);
    *weight =
        exception && has_any(line->text, line->size, launchers, SC_COUNT(launchers)) ? FROM_LAUNCHER : FAILED;
    for (size_t i = 0; i < SC_COUNT(failures) && !exception; i++) exception = strstr(line->text, failures[i]);
    return exception;
}

void sc_crash_line(sc_reader *reader, const sc_line *line) {
    if (strstr(line->text, "traceback (most recent")) reader->state.in_traceback = true;
    int weight = 0;
    const char *from = find_failure(line, &weight);
    if (!from) return;
    size_t before = (size_t)(from - line->text);
    static const char *const harmless[] = {"warn", "info", "ignored", "except ", "raise ", "print("};
    if (has_any(line->text, before, harmless, SC_COUNT(harmless))) return;
    if (weight == FAILED && reader->state.in_traceback) weight = RAISED;
    reader->state.in_traceback = false;
    if (weight <= reader->crash_weight) return;
    reader->crash_weight = weight;
    reader->log->stopped = weight == STOPPED;
    reader->log->crash = sc_strdup(reader->arena, quote(&reader->scratch, line, from));
}
