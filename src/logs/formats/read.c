/* Reads a log from a file, a folder or standard input. The content decides the format. */
#include <string.h>
#include <sys/stat.h>

#include "logs/formats/reader.h"

enum { DEEPEST_FOLDER = 6, MOST_FILES = 20000, SAMPLE = 4096 };

static const char key_hint[] = "name the loss with `--loss-key NAME`, and the step with `--step-key NAME`";

static bool is_binary(const sc_source *source) {
    size_t size = SC_MIN(source->size, SAMPLE), odd = 0;
    for (size_t i = 0; i < size; i++) {
        unsigned char byte = (unsigned char)source->data[i];
        odd += byte < ' ' && byte != 0x1b && (byte < '\b' || byte > '\r');
    }
    return odd * 20 > size;
}

static const char *binary_hint(const sc_source *source) {
    static const struct {
        const char *magic, *hint;
    } known[] = {{"PK\x03\x04", "this is a zip archive or a spreadsheet: unpack it, or save it as CSV"},
                 {"\x28\xb5\x2f\xfd", "unpack it first: `zstd -dc FILE | shardcheck logs -`"},
                 {"\xfd"
                  "7zX",
                  "unpack it first: `xz -dc FILE | shardcheck logs -`"},
                 {"BZh9", "unpack it first: `bzip2 -dc FILE | shardcheck logs -`"},
                 {":W&B", "this is Weights & Biases' own store: export the loss chart as CSV"}};
    for (size_t i = 0; i < SC_COUNT(known); i++)
        if (source->size >= 4 && memcmp(source->data, known[i].magic, 4) == 0) return known[i].hint;
    return "give the job's text output, a CSV or JSON file, or a TensorBoard event file";
}

typedef struct {
    sc_reader *reader;
    const char *path;
    sc_arena arena; /* for this file alone */
} file_job;

static sc_status read_content(void *context, sc_error *err) {
    file_job *job = context;
    sc_reader *reader = job->reader;
    sc_source *source = NULL;
    SC_TRY(sc_source_open(&job->arena, job->path, &source, err));
    bool events = sc_is_tfevents(source), done = false;
    if (!events && (source->size == 0 || is_binary(source))) {
        if (reader->in_folder) return SC_OK;
        const char *hint = source->size ? binary_hint(source)
                                        : "check that the job ran, and that its output went to this file";
        return sc_fail_at(err, SC_ERR_FORMAT, job->path, hint, "%s is %s",
                          sc_equal(job->path, "-") ? "standard input" : "the file",
                          source->size ? "binary, not a log" : "empty");
    }
    SC_TRY(events ? sc_read_tfevents(reader, source, err) : sc_read_document(reader, source, &done, err));
    if (!events && !done) SC_TRY(sc_read_lines(reader, source, err));
    if (reader->refusal)
        return sc_fail_at(err, SC_ERR_FORMAT, job->path, "split the file", "%s", reader->refusal);
    if (source->cut) sc_log_note(reader, "the gzip data is cut short; what came before the cut was read");
    return SC_OK;
}

static sc_status read_file(sc_reader *reader, const char *path, sc_error *err) {
    SC_PUSH(reader->arena, &reader->files, path);
    reader->state = (struct sc_file_state){0};
    reader->refusal = NULL;
    int earlier_weight = reader->crash_weight;
    const char *earlier_crash = reader->log->crash;
    bool earlier_stopped = reader->log->stopped;
    file_job job = {.reader = reader, .path = path};
    sc_status status = sc_guard(read_content, &job, err);
    sc_arena_free(&job.arena);
    sc_arena_free(&reader->scratch);
    if (earlier_weight >= reader->crash_weight) { /* another rank's steps do not undo this rank's crash */
        reader->crash_weight = earlier_weight;
        reader->log->crash = earlier_crash;
        reader->log->stopped = earlier_stopped;
    }
    return status;
}

static bool holds_no_log(const char *name, bool folder) {
    static const char *const endings[] = {".py", ".sh",  ".md",     ".ipynb", ".safetensors", ".bin",
                                          ".pt", ".pth", ".distcp", ".html",  ".sbatch",      ".jinja"};
    sc_bytes rest = {name, strlen(name)}, word = {0};
    if (name[0] == '.') return true;
    if (folder) return sc_next_word(&rest, &word) && sc_word_is_validation(word) && !rest.size;
    for (size_t i = 0; i < SC_COUNT(endings); i++)
        if (sc_ends_with(name, endings[i])) return true;
    return sc_starts_with(name, "tokenizer") || sc_equal(name, "vocab.json") || sc_equal(name, "merges.txt");
}

static sc_status read_folder(sc_reader *reader, const char *folder, int depth, sc_error *err) {
    sc_strings names = {0};
    SC_TRY(sc_folder_list(reader->arena, folder, &names, err));
    SC_EACH (const char *, name, &names) {
        const char *path = sc_path_join(reader->arena, folder, *name);
        struct stat target, link;
        if (stat(path, &target) != 0 || lstat(path, &link) != 0 ||
            holds_no_log(*name, S_ISDIR(target.st_mode)))
            continue;
        if (S_ISDIR(link.st_mode) && depth < DEEPEST_FOLDER)
            SC_TRY(read_folder(reader, path, depth + 1, err));
        if (!S_ISREG(target.st_mode)) continue;
        if (reader->files.count >= MOST_FILES)
            return sc_fail_at(err, SC_ERR_FORMAT, reader->log->path, "name the folder of one run",
                              "the folder has more files than the limit of 20,000");
        sc_error problem = {0};
        sc_status status = read_file(reader, path, &problem);
        if (status == SC_ERR_MEMORY) return sc_fail(err, status, &(sc_diag){.file = path}, "out of memory");
        if (status != SC_OK) sc_log_note(reader, "`%s` was not read to its end: %s", path, problem.message);
    }
    return SC_OK;
}

static const char *names_hint(const sc_reader *reader) {
    SC_EACH (sc_track *, track, &reader->tracks)
        if ((*track)->meaning.role == SC_ROLE_VALIDATION && (*track)->count && !reader->keys.loss_key &&
            (*track)->format != &sc_validation_format)
            return sc_printable(
                reader->arena,
                sc_format(reader->arena,
                          "it has only a validation loss, `%s`: name that with `--loss-key` to compare it",
                          (*track)->name),
                false);
    if (!reader->names_seen.count) return key_hint;
    sc_text hint = {.arena = reader->arena};
    sc_text_printf(&hint, "%s; the log has", key_hint);
    SC_EACH (const char *, name, &reader->names_seen)
        sc_text_printf(&hint, "%s `%s`", name == reader->names_seen.items ? "" : ",", *name);
    return sc_printable(reader->arena, hint.data, false);
}

static const char *lower_key(sc_arena *arena, const char *key) {
    return key ? sc_lower_copy(arena, key, strlen(key)) : NULL;
}

sc_status sc_log_read(sc_arena *arena, const char *path, const sc_log_keys *keys, sc_log **out,
                      sc_error *err) {
    sc_log *log = *out = SC_NEW(arena, sc_log, 1);
    *log = (sc_log){.path = sc_strdup(arena, path), .format = "unknown", .first_step = -1};
    sc_reader reader = {.arena = arena, .log = log};
    if (keys) reader.keys = (sc_log_keys){lower_key(arena, keys->loss_key), lower_key(arena, keys->step_key)};
    bool folder = !sc_equal(path, "-") && sc_is_folder(path);
    reader.in_folder = folder;
    SC_TRY(folder ? read_folder(&reader, log->path, 1, err) : read_file(&reader, log->path, err));
    if (!reader.crash_weight) log->crash = NULL;
    SC_TRY(sc_choose_track(&reader, err));

    const char *under = "";
    if (keys && keys->loss_key) under = sc_format(arena, " named `%s`", keys->loss_key);
    if (keys && keys->step_key)
        under = sc_format(arena, "%s beside a step named `%s`", under, keys->step_key);
    log->missing = sc_format(arena, "the %s has no training loss%s", folder ? "folder" : "log", under);
    log->missing_hint = log->notes.count ? log->notes.items[0] : names_hint(&reader);
    if (log->all_settings && !log->validation.count && !*under)
        log->missing_hint = "it has the arguments but no step: Megatron-LM prints steps on the last rank, so "
                            "give that node's log or the whole folder";
    return SC_OK;
}

sc_status sc_log_require_steps(const sc_log *log, sc_error *err) {
    if (log->steps.count) return SC_OK;
    if (log->crash)
        return sc_fail_at(err, SC_ERR_FORMAT, log->path, "fix that error, and run the job again",
                          "the job %s before it logged a loss: %s", log->stopped ? "was stopped" : "crashed",
                          log->crash);
    return sc_fail_at(err, SC_ERR_FORMAT, log->path, log->missing_hint, "%s", log->missing);
}
