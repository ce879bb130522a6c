#include "logs/formats/value.h"

#include <math.h>
#include <string.h>

enum { EXACT_DIGITS = 15, EXACT_POWER = 22, NAME_WORDS = 4, LONGEST_NAME = 96, LONGEST_REMARK = 24 };

char *sc_lower_copy(sc_arena *arena, const char *text, size_t size) {
    char *copy = sc_strndup(arena, text, size);
    for (size_t i = 0; i < size; i++) copy[i] = sc_lower(copy[i]);
    return copy;
}

static const char *scan_exponent(const char *at, const char *end, int *exponent) {
    if (end - at < 2 || (*at != 'e' && *at != 'E')) return at;
    const char *digit = at + 1 + (at[1] == '-' || at[1] == '+');
    if (digit == end || !sc_is_digit(*digit)) return at;
    for (; digit < end && sc_is_digit(*digit); digit++)
        *exponent = SC_MIN(*exponent * 10 + (*digit - '0'), 9999);
    if (at[1] == '-') *exponent = -*exponent;
    return digit;
}

const char *sc_value_scan(const char *at, const char *end, sc_value *out) {
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    const char *start = at, *first = at += at < end && (*at == '-' || *at == '+');
    uint64_t whole = 0;
    for (; at < end && sc_is_digit(*at); at++) whole = whole * 10 + (uint64_t)(*at - '0');
    ptrdiff_t digits = at - first, decimals = 0;
    if (at < end && *at == '.') {
        for (first = ++at; at < end && sc_is_digit(*at); at++) whole = whole * 10 + (uint64_t)(*at - '0');
        decimals = at - first;
        digits += decimals;
    }
    int exponent = 0;
    at = scan_exponent(at, end, &exponent);
    decimals -= exponent;
    *out = (sc_value){.decimals = (int8_t)SC_MAX(SC_MIN(decimals, 100), -100), .present = true};
    if (digits && digits <= EXACT_DIGITS && decimals >= 0 && decimals <= EXACT_POWER) {
        /* Both operands are exact, so the quotient is the correctly rounded value. */
        out->number = (double)(int64_t)whole / powers[decimals];
        if (*start == '-') out->number = -out->number;
        return at;
    }
    size_t size = sc_scan_double(start, (size_t)(end - start), &out->number);
    out->present = size > 0;
    return size ? start + size : NULL;
}

static bool is_glued(const char *after) {
    return sc_is_word(*after) || (*after == '.' && sc_is_digit(after[1]));
}

sc_value sc_value_after(const char *text, const char *label) {
    sc_value value = {0};
    const char *at = strstr(text, label);
    if (!at) return value;
    at += strlen(label);
    at += strspn(at, " :=");
    const char *after = sc_value_scan(at, at + strnlen(at, 64), &value);
    if (!after || is_glued(after)) return (sc_value){0};
    value.ends_line = !*after;
    return value;
}

static const char *const wrappers[] = {"dtensor(local_tensor=", "tf.tensor(",  "tensor(",   "np.float16(",
                                       "np.float32(",           "np.float64(", "np.int64(", "array("};

const char *sc_skip_wrapper(const char *at, const char *end) {
    for (size_t i = 0; i < SC_COUNT(wrappers) && at < end && sc_is_letter(*at); i++) {
        size_t size = strlen(wrappers[i]);
        if ((size_t)(end - at) > size && memcmp(at, wrappers[i], size) == 0) return at + size;
    }
    return at;
}

static bool is_total(const char *at, const char *end) {
    while (at < end && *at == ' ') at++;
    if (end - at < 2 || *at != '/') return false;
    for (at++; at < end && (sc_is_digit(*at) || *at == ' ');) at++;
    return at == end;
}

sc_value sc_value_of(const char *text, size_t size) {
    const char *end = text + size;
    while (text < end && *text == ' ') text++;
    while (end > text && end[-1] == ' ') end--;
    sc_value value = {0};
    const char *start = sc_skip_wrapper(text, end), *after = sc_value_scan(start, end, &value);
    bool whole = after && (after == end || (start > text && (*after == ')' || *after == ',')) ||
                           (value.decimals == 0 && is_total(after, end)));
    return whole ? value : (sc_value){0};
}

bool sc_value_is_step(sc_value value) {
    return value.present && value.number >= 0 && value.number < 1e15 &&
           value.number == (double)(int64_t)value.number;
}

static bool is_name_character(char c) {
    return sc_is_word(c) || c == '/' || c == '-' || c == '.' || c == '|' || c == '@';
}

/* The words before the number at `at`, going back no further than `floor`. */
static sc_bytes name_before(const char *floor, const char *at) {
    if (at - floor > 1 && at[-1] == '[' && at[-2] == '(') at--;
    for (size_t i = 0; i < SC_COUNT(wrappers) && at > floor && (at[-1] == '(' || at[-1] == '='); i++) {
        size_t size = strlen(wrappers[i]);
        if ((size_t)(at - floor) >= size && memcmp(at - size, wrappers[i], size) == 0) at -= size;
    }
    while (at > floor && strchr(" \t:='\"[(#>", at[-1])) at--;
    if (at - floor > 2 && at[-1] == '-' && (at[-2] == ' ' || at[-2] == '-')) at -= 2; /* `loss -> 2.3` */
    if (at - floor > 3 && memcmp(at - 3, " is", 3) == 0) at -= 3;
    while (at > floor && at[-1] == ' ') at--;
    const char *start = at;
    if (at > floor && at[-1] == '|') { /* `|g|` or `||grad||` */
        while (start > floor && (start[-1] == '|' || sc_is_letter(start[-1]))) start--;
        sc_bytes name = {start, (size_t)(at - start)};
        return sc_word_in(name, SC_NORMS_IN_BARS) ? name : (sc_bytes){at, 0};
    }
    if (at > floor && at[-1] == ')') { /* `loss (train): 2.3` */
        while (start > floor && *start != '(' && at - start < LONGEST_REMARK) start--;
        if (*start != '(') return (sc_bytes){at, 0};
        while (start > floor && start[-1] == ' ') start--;
    }
    for (int words = 0; words < NAME_WORDS && at - start < LONGEST_NAME; words++) {
        const char *end = words && start > floor && start[-1] == ' ' ? start - 1 : start, *word = end;
        while (word > floor && is_name_character(word[-1]) && word[-1] != '|') word--;
        while (word < end && !sc_is_word(*word)) word++;
        if (word == end || sc_is_digit(*word)) break;
        if (strchr("esbi", *word) && word + 1 < end && sc_is_digit(word[1])) break; /* `e1 s20 loss` counts */
        start = word;
    }
    if (start == at) /* a name in another script */
        while (start > floor && (start[-1] & 0x80) && at - start < LONGEST_NAME) start--;
    return (sc_bytes){start, (size_t)(at - start)};
}

/* A decimal comma cannot be told from a list, but `1,000` after a name is a count. */
static const char *add_thousands(const char *after, const char *end, sc_value *value) {
    while (value->decimals == 0 && value->number > 0 && end - after >= 4 && after[0] == ',' &&
           sc_is_digit(after[1]) && sc_is_digit(after[2]) && sc_is_digit(after[3]) &&
           !sc_is_digit(after[4])) {
        double leading = value->number;
        after = sc_value_scan(after + 1, end, value);
        value->number += leading * 1000;
    }
    return after;
}

static bool may_start_number(const char *text, const char *at) {
    if (!sc_is_digit(*at) && *at != '-' && *at != '+' && *at != '.' && *at != 'n' && *at != 'i') return false;
    if (at == text || !(sc_is_word(at[-1]) || at[-1] == '.' || at[-1] == '-')) return true;
    return at - text >= 4 && sc_is_digit(*at) &&
           (memcmp(at - 4, "step", 4) == 0 || memcmp(at - 4, "iter", 4) == 0);
}

/* The end of `None`, `null` or `n/a` where it stands for a value; else NULL. */
static const char *scan_blank(const char *text, const char *at) {
    if (*at != 'n' || at == text || !strchr(" :=", at[-1])) return NULL;
    size_t size = strspn(at, "abcdefghijklmnopqrstuvwxyz/_");
    return sc_word_in((sc_bytes){at, size}, "none null n/a ") ? at + size : NULL;
}

/* A progress bar's percentage and a step's duration are no counts. */
static bool has_unit(const char *after, sc_value value) {
    return *after == '%' || (value.decimals == 0 && sc_starts_with(after, " ms") && !sc_is_word(after[3]));
}

static sc_bytes last_word(sc_bytes text) {
    sc_bytes last = {text.data, 0};
    for (sc_bytes word; sc_next_word(&text, &word);) last = word;
    return last;
}

/* A fraction right after a whole number has its name further back: `loss at step 5: 2.31`, `loss[5] = 2.31`
 * or `loss (tp=2): 2.31`. The `count` fields since `from` are all whole numbers; the result is their new
 * count. */
static size_t name_past_counts(const char *from, sc_bytes between, sc_value value, sc_field *fields,
                               size_t count) {
    static const char counters[] = "step steps iter iteration iterations batch batches epoch epochs update ";
    sc_field *last = &fields[count - 1];
    sc_bytes word = last_word(between), before = last_word(last->name);
    if (word.size ? !sc_word_in(word, "is ") && !sc_word_in(word, counters)
                  : between.size > strspn(between.data, " :=)]") || between.size == strspn(between.data, " "))
        return count;
    const char *loss = memmem(from, (size_t)(between.data - from), "loss", 4);
    const char *start = loss ? name_before(from, loss + 4).data : last->name.data;
    if (!sc_word_in(word, counters) && !sc_word_in(before, counters) && *between.data != ']') {
        sc_bytes name = {start, (size_t)(between.data - start) + (*between.data == ')')};
        if (!word.size && sc_names_run(last->name)) *last = (sc_field){name, value};
        return count;
    }
    if (!loss) return count;
    if (sc_word_in(word, counters)) last->name = word;
    for (size_t i = 0; i < count; i++)
        if (sc_has_word(fields[i].name, "loss ")) fields[i].name = last_word(fields[i].name);
    if (*between.data == ']') last->meaning = (sc_meaning){SC_ROLE_STEP, SC_FIT_DOUBTFUL};
    fields[count] = (sc_field){{start, (size_t)(loss + 4 - start)}, value};
    return count + 1;
}

size_t sc_split_fields(const char *text, size_t size, sc_field *fields, size_t room) {
    size_t count = 0, whole = 0; /* the fields that end the list and are whole numbers, from `since` on */
    const char *since = text;
    const char *end = text + size, *floor = text;
    for (const char *at = text; at < end && count < room;) {
        sc_value value = {0};
        const char *after =
            may_start_number(text, at) ? sc_value_scan(at, SC_MIN(end, at + 64), &value) : NULL;
        if (!after) {
            after = scan_blank(text, at);
            value = (sc_value){.blank = true};
        }
        if (!after || (!isfinite(value.number) && sc_is_word(*after))) {
            at++;
            continue;
        }
        after = add_thousands(after, end, &value);
        value.ends_line = after == end;
        bool decimal_comma = value.present && value.decimals == 0 && after[0] == ',' && sc_is_digit(after[1]);
        if (decimal_comma) { /* only a whole number's own digits follow its comma with no space */
            char copy[64] = {0};
            memcpy(copy, at, SC_MIN((size_t)(end - at), sizeof copy - 1));
            if (after - at < (ptrdiff_t)sizeof copy - 1) copy[after - at] = '.';
            const char *stop = sc_value_scan(copy, copy + strlen(copy), &value);
            after = stop ? SC_MAX(after, at + (stop - copy)) : after;
            value.ends_line = after == end;
        }
        sc_bytes name = name_before(floor, at);
        size_t known = count;
        bool stands_alone = !is_glued(after) && !has_unit(after, value);
        bool is_whole = value.decimals <= 0 && sc_value_is_step(value);
        if (stands_alone && whole && !is_whole && at - floor < LONGEST_REMARK)
            count += name_past_counts(since, (sc_bytes){floor, (size_t)(at - floor)}, value,
                                      fields + count - whole, whole) -
                     whole;
        if (name.size && stands_alone && count == known) fields[count++] = (sc_field){name, value};
        whole = is_whole && count > known ? whole + 1 : 0;
        if (!whole) since = after;
        while (after < end && (sc_is_word(*after) || *after == '.')) after++;
        at = floor = after;
    }
    return count;
}
