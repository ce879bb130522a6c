/* Lines that give settings: Megatron-LM's dump of its arguments, and `name=value` in any other program's
 * output. */
#include <string.h>

#include "logs/formats/reader.h"
#include "logs/formats/settings.h"

enum { LONGEST_NAME = 64, LONGEST_SETTINGS_LINE = 32 << 10 };

static sc_bytes name_ending_at(const char *text, const char *end) {
    const char *start = end;
    while (start > text && sc_is_word(start[-1]) && end - start < LONGEST_NAME) start--;
    return (sc_bytes){start, (size_t)(end - start)};
}

/* GPT-NeoX ends a line with dots, and `default` or `updated`. */
static sc_bytes argument_value(const char *at) {
    size_t size = strlen(at);
    if (size >= 7 && (sc_ends_with(at, ".default") || sc_ends_with(at, "updated")))
        for (size -= 7; size && at[size - 1] == '.';) size--;
    return (sc_bytes){at, size};
}

/* `  name ...... value`. Returns the name, or nothing. */
static sc_bytes split_argument(const char *text, sc_bytes *value) {
    for (const char *dots = strstr(text, " ."); dots; dots = strstr(dots + 1, " .")) {
        const char *after = dots + 1 + strspn(dots + 1, ".");
        sc_bytes name = name_ending_at(text, dots);
        if (!name.size || (*after && *after != ' ')) continue;
        *value = *after ? argument_value(after + 1) : (sc_bytes){after, 0};
        return name;
    }
    return (sc_bytes){0};
}

/* A launcher can break a line anywhere, and put its prefix before the rest. So a line that is no whole
 * argument casts doubt on the value before it. */
static void read_argument(sc_reader *reader, const char *text) {
    sc_bytes value = {0}, name = split_argument(text, &value);
    bool indented = name.size && name.data - text >= 2 && name.data[-1] == ' ' && name.data[-2] == ' ';
    bool whole = name.size && (indented || !reader->state.argument_was_split);
    bool long_name = !name.size && strlen(text) > 48; /* it leaves no room for dots */
    const char *last_word = strrchr(text, ' ');
    bool starts_another =
        strstr(text, "  ") && last_word && last_word > text && last_word[-1] == ' ' && !strchr(text, '.');
    if (!whole && !long_name && !starts_another && !name.size && reader->state.last_argument)
        reader->state.last_argument->doubtful = true;
    reader->state.argument_was_split = !name.size;
    reader->state.last_argument = whole ? sc_set_argument(reader, name, value) : NULL;
    if (reader->state.last_argument && (!value.size || reader->line_is_cut))
        reader->state.last_argument->doubtful = true;
}

bool sc_arguments_line(sc_reader *reader, const sc_line *line) {
    const char *mark = strstr(line->text, "arguments --");
    if (mark && mark > line->text + 2) {
        reader->state.in_arguments = mark[-2] == '-';
        reader->state.last_argument = NULL;
        reader->log->all_settings |= !reader->state.in_arguments && sc_log_setting_text(reader->log, "seed");
        return true;
    }
    if (!reader->state.in_arguments) return false;
    read_argument(reader, line->text);
    return reader->state.last_argument != NULL || strstr(line->text, " ..") != NULL;
}

static sc_bytes value_at(const char *at) {
    const char *close = *at == '[' || *at == '(' ? strpbrk(at, "])") : NULL;
    return (sc_bytes){at, close ? (size_t)(close + 1 - at) : strcspn(at, " \t,;)}|")};
}

/* `name=value`, `name: value`, `'name': value` and `name = value`. */
static void read_pairs(sc_reader *reader, const char *text) {
    bool overrides = strstr(text, "overriding: ") != NULL;
    for (const char *at = strpbrk(text, "=:"); at; at = strpbrk(at + 1, "=:")) {
        const char *end = at;
        while (end > text && at - end < 2 && strchr(" '\"", end[-1])) end--;
        sc_bytes name = name_ending_at(text, end);
        if (name.size < 2 || (name.data > text && (name.data[-1] == '/' || name.data[-1] == '$'))) continue;
        sc_bytes value = value_at(at + 1 + strspn(at + 1, " "));
        bool one_rank = sc_word_in(name, "dp tp pp ") && memchr(text, '[', (size_t)(at - text)) &&
                        strchr(at, '|'); /* [INFO|DP=0|PP=0] */
        if (value.size && value.data[0] != '$' && value.data[0] != '{' && !one_rank)
            sc_set_known(reader, name, value, overrides);
    }
}

void sc_settings_line(sc_reader *reader, const sc_line *line) {
    const char *text = line->text;
    if (reader->state.has_steps && reader->log->settings.count) return;
    if (strstr(text, "successfully loaded checkpoint") || strstr(text, "loading the checkpoint from"))
        reader->log->loaded_checkpoint = true;
    if (strstr(text, "padded vocab (size"))
        sc_set_number(reader, "padded_vocab_size", sc_value_after(text, "(new size"));
    else if (!reader->log->all_settings && !reader->state.has_steps && !reader->line_is_cut &&
             line->size <= LONGEST_SETTINGS_LINE)
        read_pairs(reader, text);
}
