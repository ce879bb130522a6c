/* Cuts text into lines, cleans each one, and offers it to the formats. */
#include <string.h>

#include "logs/formats/reader.h"

enum { MOST_UNREAD = 32 << 20 };
enum { LONGEST_LINE = 4 << 20, SCRATCH_BYTES = 64 << 10, ESCAPE = 0x1b, PIECE_BITS = 9, ANY_PIECE = 1 };

/* The first that knows a line takes it. With `--loss-key` or `--step-key`, formats with fixed names stand
 * aside. */
static const struct {
    sc_line_reader *read;
    bool takes_keys;
} formats[] = {
    {sc_megatron_line, true},    {sc_arguments_line, true}, {sc_csv_line, true},   {sc_wide_table_line, true},
    {sc_mllog_line, false},      {sc_hf_line, true},        {sc_nemo_line, false}, {sc_deepspeed_line, false},
    {sc_torchtitan_line, false}, {sc_nanotron_line, false}, {sc_llmc_line, false}, {sc_nanogpt_line, false},
    {sc_olmo_line, true},        {sc_jsonl_line, true},     {sc_plain_line, true},
};

typedef struct {
    char *raw, *lower;
    size_t capacity, since_scratch;
    uint32_t pieces[1 << PIECE_BITS];
    bool has_pieces;
} line_buffers;

/* The end of the terminal sequence that starts after an escape character. */
static const char *skip_escape(const char *at, const char *end) {
    if (at == end) return at;
    if (*at == ']') { /* a title or a link, up to a bell or the next escape */
        while (at < end && *at != '\a' && *at != ESCAPE) at++;
        return at + (at < end && *at == '\a');
    }
    char last_parameter = *at == '[' ? '?' : '/';
    for (at += *at == '['; at < end && *at >= ' ' && *at <= last_parameter;) at++;
    return at + (at < end);
}

/* Word processors and spreadsheets put in their own spaces, minus signs and marks. */
static const char *replace_typography(const char *at, const char *end, char *raw, size_t *size) {
    static const struct {
        const char *bytes, *plain;
    } marks[] = {{"\xc2\xa0", " "},     {"\xe2\x80\xaf", " "}, {"\xe2\x80\x89", " "},  {"\xe2\x88\x92", "-"},
                 {"\xef\xbb\xbf", ""},  {"\xe2\x80\x8b", ""},  {"\xe2\x80\x9c", "\""}, {"\xe2\x80\x9d", "\""},
                 {"\xe2\x94\x82", "|"}, {"\xe2\x94\x83", "|"}, {"\xe2\x95\x91", "|"},  {"\xe3\x80\x80", " "}};
    if (end - at >= 3 && memcmp(at, "\xef\xbc", 2) == 0 && ((unsigned char)at[2] & 0xc0) == 0x80) {
        raw[(*size)++] = (char)(' ' + (at[2] & 0x3f)); /* full-width digits and punctuation */
        return at + 3;
    }
    for (size_t i = 0; i < SC_COUNT(marks); i++) {
        size_t length = strlen(marks[i].bytes);
        if ((size_t)(end - at) < length || memcmp(at, marks[i].bytes, length) != 0) continue;
        if (*marks[i].plain) raw[(*size)++] = *marks[i].plain;
        return at + length;
    }
    raw[(*size)++] = *at;
    return at + 1;
}

static sc_line clean(sc_arena *arena, line_buffers *buffers, const char *at, const char *end) {
    if (!buffers->raw || (size_t)(end - at) >= buffers->capacity) {
        buffers->capacity = 2 * (size_t)(end - at) + 1024;
        buffers->raw = sc_alloc(arena, buffers->capacity, 2);
        buffers->lower = buffers->raw + buffers->capacity;
    }
    char *raw = buffers->raw, *lower = buffers->lower;
    size_t size = 0;
    while (at < end) {
        unsigned char byte = (unsigned char)*at;
        if ((byte >= ' ' && byte < 0xc2) || byte == '\t')
            raw[size++] = *at++;
        else if (byte >= 0xc2)
            at = replace_typography(at, end, raw, &size);
        else
            at = byte == ESCAPE ? skip_escape(at + 1, end) : at + 1;
    }
    raw[size] = 0;
    for (size_t i = 0; i <= size; i++) lower[i] = sc_lower(raw[i]);
    return (sc_line){lower, raw, size};
}

static void offer(sc_reader *reader, const sc_line *line) {
    bool has_keys = reader->keys.loss_key || reader->keys.step_key;
    reader->state.is_header = false;
    for (size_t i = 0; i < SC_COUNT(formats); i++)
        if ((formats[i].takes_keys || !has_keys) && formats[i].read(reader, line)) return;
    sc_settings_line(reader, line);
    sc_crash_line(reader, line);
    sc_title_line(reader, line);
    if (reader->state.has_steps || reader->state.unread.size > MOST_UNREAD) return;
    sc_text_append(&reader->state.unread, line->text, line->size);
    if (!reader->line_is_cut) sc_text_add(&reader->state.unread, "\n");
}

/* Lists and bare numbers say little about themselves, so they count only where nothing else does. */
static void read_unread(sc_reader *reader) {
    const sc_text *text = &reader->state.unread;
    const sc_track *last = reader->state.last_track;
    if (reader->state.has_steps || !text->size || (last && !last->steps_guessed)) return;
    if (text->size > MOST_UNREAD)
        sc_log_note(
            reader,
            "lists and bare numbers are read up to a limit of 32 MB: add a header row, such as `step,loss`");
    else if (!sc_read_lists(reader, text->data))
        sc_read_bare_rows(reader, text->data);
}

/* Between Megatron-LM's steps lie timers and memory reports. Only a line with one of these four-letter pieces
 * can be a step, a validation loss, the arguments of a restart or an error. */
static const char *const pieces_that_matter[] = {"ion ", "loss", "umen", "erro", "exce",
                                                 "trac", "keyb", "faul", "f me", "dump",
                                                 "oom-", "oom_", "eout", "canc", "due "};

static size_t slot_of(uint32_t piece) { return piece * 0x9e3779b1U >> (32 - PIECE_BITS); }

static uint32_t shift_in(uint32_t piece, char byte) { return piece << 8 | (unsigned char)byte | 0x20; }

static bool may_matter(line_buffers *buffers, const char *at, const char *end) {
    uint32_t piece = 0;
    for (size_t i = 0; !buffers->has_pieces && i < SC_COUNT(pieces_that_matter); i++) {
        for (const char *letter = pieces_that_matter[i]; *letter; letter++) piece = shift_in(piece, *letter);
        /* Two pieces in one slot: let everything that lands there through. */
        buffers->pieces[slot_of(piece)] = buffers->pieces[slot_of(piece)] ? ANY_PIECE : piece;
    }
    buffers->has_pieces = true;
    for (piece = 0; at < end; at++) {
        piece = shift_in(piece, *at);
        uint32_t wanted = buffers->pieces[slot_of(piece)];
        if (wanted == piece || wanted == ANY_PIECE || *at == ESCAPE) return true;
    }
    return false;
}

static void take_line(sc_reader *reader, sc_arena *arena, line_buffers *buffers, const char *at,
                      const char *end) {
    if (at == end || (reader->state.megatron && sc_megatron_repeat(reader, at, end))) return;
    if (reader->state.megatron && !reader->state.in_arguments && !reader->keys.loss_key &&
        !may_matter(buffers, at, end))
        return;
    sc_line line = clean(arena, buffers, at, end);
    line.is_cut = reader->line_is_cut;
    if (line.size) offer(reader, &line);
    buffers->since_scratch += line.size;
    if (buffers->since_scratch < SCRATCH_BYTES) return;
    buffers->since_scratch = 0;
    sc_arena_free(&reader->scratch);
}

static const char *find_or_end(const char *at, const char *end, char byte) {
    const char *found = memchr(at, byte, (size_t)(end - at));
    return found ? found : end;
}

/* Takes every whole line that is waiting. The first `searched` bytes are known to hold no line end. */
static void take_lines(sc_reader *reader, sc_source *source, line_buffers *buffers, size_t searched) {
    const char *at = source->data, *end = at + source->size;
    const char *feed = find_or_end(at + searched, end, '\n'),
               *carriage = find_or_end(at + searched, end, '\r');
    for (const char *stop = SC_MIN(feed, carriage); stop < end && stop - at <= LONGEST_LINE;
         stop = SC_MIN(feed, carriage)) {
        take_line(reader, source->arena, buffers, at, stop);
        if (reader->refusal) break;
        at = stop + 1;
        reader->line += stop == feed;
        if (stop == feed)
            feed = find_or_end(at, end, '\n');
        else
            carriage = find_or_end(at, end, '\r');
    }
    sc_source_drop(source, (size_t)(at - source->data));
}

sc_status sc_read_lines(sc_reader *reader, sc_source *source, sc_error *err) {
    line_buffers buffers = {0};
    reader->line = 1;
    reader->state.unread.arena = source->arena;
    for (size_t searched = 0;;) {
        take_lines(reader, source, &buffers, searched);
        if (!reader->refusal && source->size > LONGEST_LINE)
            reader->refusal = "a line is longer than the limit of 4 MB";
        if (reader->refusal || source->ended) break;
        searched = source->size;
        SC_TRY(sc_source_more(source, err));
    }
    reader->line_is_cut = true;
    if (!reader->refusal)
        take_line(reader, source->arena, &buffers, source->data, source->data + source->size);
    if (!reader->refusal) read_unread(reader);
    if (reader->state.is_header && !reader->tracks.count && !reader->in_folder)
        sc_log_note(reader, "the table has a header and no rows");
    reader->line_is_cut = false;
    sc_hf_finish(reader);
    sc_plain_finish(reader);
    if (!reader->refusal) return SC_OK;
    sc_diag place = {.file = source->path,
                     .line = reader->line,
                     .hint = "check that this is a training log, or cut that line out"};
    return sc_fail(err, SC_ERR_FORMAT, &place, "%s", reader->refusal);
}
