#include "logs/formats/names.h"

#include <string.h>

#include "logs/formats/value.h"

enum { MOST_WORDS = 32 };

typedef struct {
    sc_bytes items[MOST_WORDS];
    size_t count;
} words;

bool sc_word_in(sc_bytes word, const char *list) {
    if (!word.size || !*word.data) return false;
    for (const char *at = strchr(list, *word.data); at; at = strchr(at + 1, *word.data)) {
        if (at > list && at[-1] != ' ') continue;
        size_t size = 1;
        while (size < word.size && at[size] != ' ' && at[size] == word.data[size]) size++;
        if (size == word.size && at[size] == ' ') return true;
    }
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
    if (word->size > 4 && memcmp(word->data, "loss", 4) == 0 && !sc_word_in(*word, "losses lossy lossless "))
        at = word->data + (word->size = 4); /* `loss2`, `lossG` */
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

static bool same_word(sc_bytes a, sc_bytes b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

/* A key matches whatever stands between its words, and may leave out words at the front. */
static int key_fit(const words *name, const char *text) {
    words key;
    split(sc_bytes_of(text), &key);
    if (!key.count || key.count > name->count) return 0;
    size_t extra = name->count - key.count;
    for (size_t i = 0; i < key.count; i++)
        if (!same_word(key.items[i], name->items[extra + i])) return 0;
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
    if (sc_word_in(word, "update ")) /* of two counters on a line, the later of these counts micro-batches */
        fit = 84;
    else if (sc_word_in(word, "step globalstep "))
        fit = 82;
    else if (sc_word_in(word, "iteration iter "))
        fit = 80;
    else if (sc_word_in(word, "steps iterations iters itr it updates "))
        fit = 60;
    else if (sc_word_in(word, "batch i "))
        fit = 40;
    if (!fit) return 0;
    if (has(name, "global optimizer optim opt ")) return SC_MIN(fit + 20, SC_FIT_EXACT);
    return fit - (int)last - (has(name, "micro local mini inner sub fwd forward mb ") ? 25 : 0);
}

/* ms-swift's `global_step/max_steps`. */
static sc_bytes without_total(sc_bytes name) {
    const char *slash = memchr(name.data, '/', name.size);
    size_t size = slash ? (size_t)(slash - name.data) : 0;
    sc_bytes count = {name.data, size}, total = {name.data + size, name.size - size};
    return sc_has_word(count, "step steps iter iteration batch ") && sc_has_word(total, "max total ") &&
                   !sc_has_word(total, "time ")
               ? count
               : name;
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
    if (sc_word_in(word, "policy actor act pg pi surrogate ")) return 4;
    if (sc_word_in(word, "value vf v critic cri entropy ent reward ")) return 25;
    if (sc_word_in(word, "avg average mean epoch final running smoothed smooth ema local samples "))
        return 12;
    if (sc_word_in(word, "aux auxiliary z balancing balance router mtp moe kl reg l2 indexer ")) return 55;
    return 6;
}

static int loss_fit(const words *name) {
    bool cross_entropy = has(name, "cross ") && has(name, "entropy ");
    int fit = cross_entropy ? 80 : 0, cost = 0;
    for (size_t i = 0; i < name->count; i++) {
        sc_bytes word = name->items[i];
        int own = loss_word_fit(word);
        if (sc_word_in(word, "max min best vs ")) return 0;
        if (fit && sc_word_in(word, "scale scaler scaling time ms weight coeff coef factor ppl std var count "
                                    "fn type every \xcf\x83 "))
            return 0;
        if (own > fit)
            fit = own;
        else if (!cross_entropy || !sc_word_in(word, "entropy "))
            cost += cost_of_word(word);
    }
    return fit ? SC_MAX(fit - cost, 1) : 0;
}

/* `loss_var` may be a loss or the variance of one. */
static bool is_term(const words *name) {
    return (has(name, "kl kld kldiv approxkl recon reconstruction elbo ") ||
            (has(name, "loss ") && has(name, "var "))) &&
           !has(name, "coef coeff coefficient weight beta target ctl max min std time ms ") &&
           !has_validation(name);
}

static int norm_fit(const words *name) {
    if (has(name, "max vs param params parameter weight weights update layer layers clip eps epsilon "))
        return 0;
    int fit = SC_FIT_EXACT - (int)name->count - (has(name, "clipped after post ") ? 30 : 0) -
              (has(name, "critic value vf reward ") ? 10 : 0);
    if (has(name, "gradnorm gradientnorm gnorm gradnorms gnorms grdn ") ||
        (has(name, "norm norms ") && has(name, "grad grads gradient gradients g gradnorm ")))
        return fit;
    return sc_word_in(name->items[name->count - 1], "norm norms gn totalnorm globalnorm ") &&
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

/* `diff_loss` is a diffusion model's loss, and `loss_diff` a difference. */
static bool is_difference(const words *name) {
    if (name->count > 1 && sc_word_in(name->items[0], "diff ") && loss_word_fit(name->items[1])) return false;
    return has(name, "diff diffs difference delta gap \xce\x94 \xce\x94loss \xe2\x88\x86 absdiff reldiff ") ||
           (has(name, "abs rel relative absolute ") && has(name, "err error ")) ||
           (has(name, "ratio err error ") && has(name, "loss norm "));
}

sc_meaning sc_name_meaning(sc_bytes text, const sc_log_keys *keys) {
    words name, counter;
    split(text, &name);
    if (!name.count) return (sc_meaning){0};
    int fit = keys->loss_key ? key_fit(&name, keys->loss_key) : 0;
    if (fit) return (sc_meaning){SC_ROLE_LOSS, SC_FIT_EXACT + fit, true};
    split(without_total(text), &counter);
    fit = keys->step_key ? SC_MAX(key_fit(&name, keys->step_key), key_fit(&counter, keys->step_key))
                         : step_fit(&counter);
    if (fit) return (sc_meaning){SC_ROLE_STEP, fit};
    if (is_difference(&name) || memmem(text.data, text.size, "+/-", 3))
        return (sc_meaning){SC_ROLE_DIFFERENCE, SC_FIT_EXACT};
    fit = loss_fit(&name);
    if (fit) return (sc_meaning){has_validation(&name) ? SC_ROLE_VALIDATION : SC_ROLE_LOSS, fit};
    if (sc_word_in(name.items[name.count - 1], "epoch ep ") ||
        (name.count == 2 && sc_word_in(name.items[0], "epoch ") && has(&name, "train training ")))
        return (sc_meaning){SC_ROLE_EPOCH, SC_FIT_EXACT};
    if (is_term(&name)) return (sc_meaning){SC_ROLE_TERM, SC_FIT_DOUBTFUL};
    fit = sc_word_in(text, SC_NORMS_IN_BARS) ? SC_FIT_EXACT - 2 : norm_fit(&name);
    if (fit) return (sc_meaning){SC_ROLE_NORM, fit};
    fit = rate_fit(&name);
    return (sc_meaning){fit ? SC_ROLE_RATE : SC_ROLE_NONE, fit};
}

bool sc_has_word(sc_bytes text, const char *list) {
    for (sc_bytes word; sc_next_word(&text, &word);)
        if (sc_word_in(word, list)) return true;
    return false;
}

static sc_run_clue clue_of_word(sc_bytes word) {
    if (sc_word_in(word, "ref reference baseline golden expected control ")) return SC_RUN_REFERENCE;
    if (sc_word_in(word, "v100 a100 h100 h200 b200 mi250 mi300x tpu ")) return SC_RUN_HINT;
    sc_bytes stem = word; /* `gpu` of `8gpu`, and `tp` of `tp2pp2` */
    for (; stem.size && sc_is_digit(*stem.data); stem.size--) stem.data++;
    size_t letters = 0;
    while (letters < stem.size && sc_is_letter(stem.data[letters])) letters++;
    stem.size = letters;
    if (sc_word_in(stem, "tp dp pp cp sp ep vpp ddp fsdp hsdp gpu gpus xgpu node nodes single multi parallel "
                         "distributed sharded ") ||
        (stem.size < word.size && sc_word_in(stem, "bf fp tf zero ws mbs ")))
        return SC_RUN_LAYOUT;
    return sc_word_in(stem,
                      "before after old new with without off fix fixed pr branch patch patched main master "
                      "base eager compile compiled fused unfused flash ours run seed test orig original "
                      "hf megatron deepspeed torch pytorch jax nemo cpu cuda npu rocm actual candidate ")
               ? SC_RUN_HINT
               : SC_NO_RUN;
}

sc_run_clue sc_names_run(sc_bytes text) {
    sc_run_clue clue = SC_NO_RUN;
    for (sc_bytes word; sc_next_word(&text, &word);) clue = SC_MAX(clue, clue_of_word(word));
    return clue;
}

bool sc_names_speed_or_size(sc_bytes text) {
    return sc_has_word(text,
                       "time times timestamp ms sec secs seconds latency throughput speed speedup tps tok "
                       "tokens samples mfu tflops tflop mem memory gb gib mb mib util utilization id "
                       "rank size count temp power ");
}

bool sc_names_other_measure(sc_bytes text) {
    return sc_names_speed_or_size(text) ||
           sc_has_word(text, "acc accuracy score reward rewards ppl perplexity bleu ");
}

static bool names_quantity(sc_bytes word) {
    return loss_word_fit(word) ||
           sc_word_in(word,
                      "train training lm global total reduced metrics step batch iter language model avg "
                      "average mean epoch final running smoothed smooth ema local history curve list "
                      "values cross grad grads gradient gradients norm norms gnorm gradnorm gn val valid "
                      "validation eval aux auxiliary z balancing load router mtp moe kl reg l1 l2 policy "
                      "actor pg pi value vf critic entropy reward box bbox cls dfl obj mask recon gen "
                      "generator disc discriminator g d diff sum scaled unscaled raw weighted normalized per "
                      "token bits nats "
                      "text image audio chosen rejected real fake pos neg positive negative ");
}

sc_bytes sc_name_label(sc_bytes name) {
    sc_bytes label = {name.data, 0};
    for (sc_bytes word; sc_next_word(&name, &word);) {
        if (names_quantity(word)) continue;
        if (!label.size) label.data = word.data;
        label.size = (size_t)(word.data + word.size - label.data);
    }
    return label;
}

uint64_t sc_name_id(sc_bytes name) {
    uint64_t sum = 0;
    for (sc_bytes word; sc_next_word(&name, &word);) {
        if (sc_word_in(word, "losses ")) word.size = strlen("loss");
        if (!sc_word_in(word, "train training ")) sum += sc_hash_bytes(word.data, word.size);
    }
    return sum;
}

bool sc_name_holds(sc_bytes name, sc_bytes part) {
    words whole, wanted;
    split(name, &whole);
    split(part, &wanted);
    for (size_t start = 0; start + wanted.count <= whole.count; start++) {
        size_t equal = 0;
        while (equal < wanted.count && same_word(whole.items[start + equal], wanted.items[equal])) equal++;
        if (equal == wanted.count) return true;
    }
    return false;
}

int sc_shared_words(sc_bytes a, sc_bytes b) {
    int count = 0;
    for (sc_bytes word; sc_next_word(&a, &word);) count += sc_name_holds(b, word);
    return count;
}
