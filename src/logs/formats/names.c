#include "logs/formats/names.h"

#include <string.h>

#include "logs/formats/value.h"

enum { MOST_WORDS = 32 };

typedef struct {
    sc_bytes items[MOST_WORDS];
    size_t count;
} words;

bool sc_word_in(sc_bytes word, const char *list) {
    for (const char *end = strchr(list, ' '); end; list = end + 1, end = strchr(list, ' '))
        if ((size_t)(end - list) == word.size && memcmp(list, word.data, word.size) == 0) return true;
    return false;
}

bool sc_word_is_validation(sc_bytes word) {
    return sc_word_in(word, "val valid validate validation validating eval evaluate evaluation evaluating "
                            "test testing dev valloss ");
}

static bool is_word_character(char c) { return sc_is_letter(c) || sc_is_digit(c) || (c & 0x80); }

bool sc_next_word(sc_bytes *rest, sc_bytes *word) {
    const char *at = rest->data, *end = at + rest->size;
    while (at < end && !is_word_character(*at)) at++;
    word->data = at;
    while (at < end && is_word_character(*at)) at++;
    word->size = (size_t)(at - word->data);
    *rest = (sc_bytes){at, (size_t)(end - at)};
    return word->size > 0;
}

static void split(sc_bytes name, words *out) {
    out->count = 0;
    while (out->count < MOST_WORDS && sc_next_word(&name, &out->items[out->count])) out->count++;
}

static bool has(const words *name, const char *list) {
    for (size_t i = 0; i < name->count; i++)
        if (sc_word_in(name->items[i], list)) return true;
    return false;
}

static bool has_validation(const words *name) {
    for (size_t i = 0; i < name->count; i++)
        if (sc_word_is_validation(name->items[i])) return true;
    return false;
}

/* A key matches whatever stands between its words, and may leave out words at the front. */
static int key_fit(const words *name, const char *text) {
    words key;
    split((sc_bytes){text, strlen(text)}, &key);
    if (!key.count || key.count > name->count) return 0;
    size_t extra = name->count - key.count;
    for (size_t i = 0; i < key.count; i++) {
        sc_bytes a = key.items[i], b = name->items[extra + i];
        if (a.size != b.size || memcmp(a.data, b.data, a.size) != 0) return 0;
    }
    return has_validation(name) && !has_validation(&key) ? 0 : SC_FIT_EXACT - (int)extra;
}

static int step_fit(const words *name) {
    size_t last = name->count - 1;
    if (last && sc_word_in(name->items[last], "idx id index num no number count ")) last--;
    sc_bytes word = name->items[last];
    if (last && sc_word_in(name->items[last - 1],
                           "per total max warmup skipped nan accumulation accum of logging save "))
        return 0;
    if (last && word.data[-1] == '/' &&
        sc_word_in(name->items[last - 1], "s ms sec time tokens tok samples "))
        return 0;
    if (has(name, "loss ")) return 0;
    int fit = 0;
    if (sc_word_in(word, "step iteration iter globalstep "))
        fit = 80;
    else if (sc_word_in(word, "steps iterations iters itr it update updates "))
        fit = 60;
    else if (sc_word_in(word, "batch i "))
        fit = 40;
    if (!fit) return 0;
    if (has(name, "global optimizer opt ")) return fit + 20;
    return fit - (int)last - (has(name, "micro local ") ? 25 : 0);
}

static int loss_word_fit(sc_bytes word) {
    if (word.size >= 4 && memcmp(word.data + word.size - 4, "loss", 4) == 0)
        return word.size == 4 ? SC_FIT_EXACT : 95;
    return sc_word_in(word, "losses nll xent ce crossentropy cost mse ") ? 70 : 0;
}

static int cost_of_word(sc_bytes word) {
    if (sc_word_in(word, "train training lm ")) return 1;
    if (sc_word_in(word, "global total reduced metrics step ce batch main current iter language model "))
        return 3;
    if (sc_word_in(word, "avg average mean epoch final running smoothed smooth ema local samples "))
        return 12;
    if (sc_word_in(word, "aux auxiliary z balancing balance router mtp moe kl reg l2 indexer ")) return 55;
    return 6;
}

static int loss_fit(const words *name) {
    int fit = has(name, "cross ") && has(name, "entropy ") ? 80 : 0, cost = 0;
    for (size_t i = 0; i < name->count; i++) {
        sc_bytes word = name->items[i];
        int own = loss_word_fit(word);
        if (sc_word_in(word, "max min best vs ")) return 0;
        if (fit && sc_word_in(word, "scale scaler scaling time ms weight coeff coef factor ppl std var count "
                                    "fn type ratio diff delta every "))
            return 0;
        if (own > fit)
            fit = own;
        else
            cost += cost_of_word(word);
    }
    return fit ? SC_MAX(fit - cost, 1) : 0;
}

static int norm_fit(const words *name) {
    if (has(name, "max vs param params parameter weight weights update layer layers clip eps epsilon "))
        return 0;
    int fit = SC_FIT_EXACT - (int)name->count - (has(name, "clipped after post ") ? 30 : 0);
    if (has(name, "gradnorm gnorm ") ||
        (has(name, "norm ") && has(name, "grad grads gradient gradients g gradnorm ")))
        return fit;
    return sc_word_in(name->items[name->count - 1], "norm gn ") &&
                   (name->count == 1 || has(name, "total global "))
               ? 60
               : 0;
}

static int rate_fit(const words *name) {
    if (has(name, "vs min max decay warmup decoupled ")) return 0;
    return has(name, "lr learningrate ") || (has(name, "learning ") && has(name, "rate "))
               ? SC_FIT_EXACT - (int)name->count
               : 0;
}

sc_meaning sc_name_meaning(sc_bytes text, const sc_log_keys *keys) {
    words name;
    split(text, &name);
    if (!name.count) return (sc_meaning){0};
    int fit = keys->loss_key ? key_fit(&name, keys->loss_key) : 0;
    if (fit) return (sc_meaning){SC_ROLE_LOSS, fit};
    fit = keys->step_key ? key_fit(&name, keys->step_key) : step_fit(&name);
    if (fit) return (sc_meaning){SC_ROLE_STEP, fit};
    fit = loss_fit(&name);
    if (fit && has_validation(&name)) return (sc_meaning){SC_ROLE_VALIDATION, fit};
    if (fit) return (sc_meaning){keys->loss_key ? SC_ROLE_NONE : SC_ROLE_LOSS, fit};
    if (sc_word_in(name.items[name.count - 1], "epoch ep ")) return (sc_meaning){SC_ROLE_EPOCH, SC_FIT_EXACT};
    fit = norm_fit(&name);
    if (fit) return (sc_meaning){SC_ROLE_NORM, fit};
    fit = rate_fit(&name);
    return (sc_meaning){fit ? SC_ROLE_RATE : SC_ROLE_NONE, fit};
}
