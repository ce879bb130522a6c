/* A command is killed once its steps are recorded, so a later seam would go unseen. Its text tells whether to
 * look for one, and a launch of its own where it lies. */
#include <inttypes.h>

#include "check/seams.h"

enum {
    SCOUTED_STEPS = 32,
    STEPS_AFTER = 2, /* a loaded optimizer brings its learning rate, so a lost schedule shows at the second */
    LONGEST_SCRIPT = 1 << 20
};

typedef struct {
    sc_arena *arena;
    sc_strings programs;
    int launches;     /* one after another */
    int repeats;      /* of a Python program that was started before */
    int mentions;     /* of resuming */
    bool alternative; /* the next program is in another branch than the last */
} reading;

static void read_lines(reading *r, const char *text, bool is_script);

static const char *text_of(sc_arena *arena, const char *path) {
    sc_bytes file;
    bool read = sc_file_map(arena, path, &file, NULL) == SC_OK && file.size <= LONGEST_SCRIPT;
    return read ? sc_strndup(arena, file.data, file.size) : "";
}

/* torchrun's `--max-restarts` and a schedule with restarts say nothing of the kind. */
static bool speaks_of_resuming(const char *text) {
    return strcasestr(text, "resum") || strcasestr(text, "reload") || strcasestr(text, "preempt") ||
           (strcasestr(text, "restart") && !strcasestr(text, "restarts"));
}

/* A Python program that trains nothing itself, and starts others. */
static bool drives_a_resume(sc_arena *arena, const char *path) {
    const char *text = text_of(arena, path);
    return (strstr(text, "subprocess") || strstr(text, "os.system")) && strcasestr(text, "resum") &&
           !strstr(text, "import torch") && !strstr(text, "from torch") && !strstr(text, "transformers");
}

static void read_script(reading *r, const char *path) {
    reading inner = *r;
    read_lines(&inner, text_of(r->arena, path), true);
    /* A script that starts one job may only offer to resume. */
    if (inner.launches < r->launches + 2) inner.mentions = r->mentions;
    *r = inner;
}

static void read_command(reading *r, char *command, bool is_script) {
    static const char *const reads_files[] = {"cp", "mv", "cat", "echo", "sed", "grep", "ls", "test", "["};
    const char *first = NULL, *program = NULL, *last = "";
    for (const char *word = NULL; (word = strsep(&command, " \t\r\"'()\\"));) {
        if (*word == '#') break;
        if (!*word) continue;
        first = first ? first : word;
        const char *name = strrchr(word, '/') && word[0] != '-' ? strrchr(word, '/') : word;
        r->mentions += speaks_of_resuming(name);
        r->alternative |= sc_equal(word, "else") || sc_equal(word, "elif");
        if (!is_script && sc_ends_with(word, ".sh")) read_script(r, word);
        if (!program && (sc_ends_with(word, ".py") || sc_equal(last, "-m")) && !strchr(word, '=') &&
            !sc_starts_with(word, "torch.") && !sc_strings_hold(SC_STRINGS_OF(reads_files), first))
            program = word;
        last = word;
    }
    if (!program) return;
    r->mentions += drives_a_resume(r->arena, program);
    r->launches += !r->alternative;
    r->repeats += !r->alternative && sc_strings_hold(&r->programs, program);
    r->alternative = false;
    SC_PUSH(r->arena, &r->programs, program);
}

static void read_lines(reading *r, const char *text, bool is_script) {
    char *rest = sc_strdup(r->arena, text);
    for (char *at = rest; (at = strstr(at, "\\\n"));) at[0] = at[1] = ' ';
    for (char *command = NULL; (command = strsep(&rest, ";&|\n"));) {
        bool ends_case = rest && rest[0] == ';';
        read_command(r, command, is_script);
        r->alternative |= ends_case;
    }
}

sc_seams sc_seams_expected(sc_arena *arena, const char *ref, const char *test, int64_t given) {
    if (given >= 0) return (sc_seams){(int)SC_MIN(given, SC_MAX_STEPS), given > 0};
    reading theirs = {arena}, ours = {arena};
    read_lines(&theirs, ref, false);
    read_lines(&ours, test, false);
    bool plainly = ours.repeats && ours.mentions;
    if (!plainly && ours.repeats <= theirs.repeats && ours.mentions <= theirs.mentions) return (sc_seams){0};
    return (sc_seams){SC_MAX(ours.repeats, 1), plainly};
}

sc_status sc_seams_scout(sc_launcher *launcher, const char *name, const char *command, int64_t from_step,
                         int64_t steps, sc_seams *seams, sc_error *err) {
    sc_plan plan = {.steps = SC_MAX(steps, SCOUTED_STEPS),
                    .from_step = from_step,
                    .steer = true,
                    .seams = seams->count,
                    .no_bypass = "only its seams are wanted",
                    .trace = "sketch"};
    sc_trace *trace = NULL;
    sc_error failure;
    launcher->planned++;
    sc_status status = sc_launch(launcher, sc_format(launcher->arena, "%s-seams", name),
                                 "the test, to see where it resumes", command, plan, &trace, &failure);
    if (status == SC_ERR_INTERRUPTED || status == SC_ERR_MEMORY) {
        if (err) *err = failure;
        return status;
    }
    /* It may need a file that the reference writes; any other failure comes again, and is reported then. */
    bool all_seen = status == SC_OK && trace->steps < plan.steps;
    *seams = (sc_seams){.awaited = seams->awaited || !all_seen, .steps = all_seen ? trace->steps : 0};
    for (const sc_trace *next = status == SC_OK ? trace->seam.next : NULL; next; next = next->seam.next) {
        int last = SC_MAX(seams->last, next->seam.after);
        *seams = (sc_seams){seams->count + 1, true, SC_MIN(last + STEPS_AFTER, SC_MAX_STEPS), last};
    }
    return SC_OK;
}
