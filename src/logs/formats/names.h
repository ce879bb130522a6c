/* Which of a record's names is the step, the loss, the gradient norm or the learning rate. */
#ifndef SC_LOGS_FORMATS_NAMES_H
#define SC_LOGS_FORMATS_NAMES_H

#include <string.h>

#include "logs/formats/log.h"

typedef enum {
    SC_ROLE_NONE,
    SC_ROLE_STEP,
    SC_ROLE_EPOCH,
    SC_ROLE_LOSS,
    SC_ROLE_VALIDATION,
    SC_ROLE_TERM, /* compared like a loss, but never taken for one: `kl` */
    SC_ROLE_NORM,
    SC_ROLE_RATE,
    SC_ROLE_DIFFERENCE, /* between two other columns */
    SC_ROLES
} sc_role;

enum { SC_FIT_EXACT = 100, SC_FIT_DOUBTFUL = 50 };

#define SC_NORMS_IN_BARS "|g| ||g|| |grad| ||grad|| "

typedef struct {
    sc_role role;
    int fit;    /* among names of one role, the highest is read */
    bool asked; /* `--loss-key` names it */
} sc_meaning;

/* The name and the keys are in lower case. */
sc_meaning sc_name_meaning(sc_bytes text, const sc_log_keys *keys);
/* How surely some text names a run. */
typedef enum {
    SC_NO_RUN,
    SC_RUN_HINT,     /* `before`, `fused`, `main` */
    SC_RUN_LAYOUT,   /* `tp2`, `8 gpus`, `bf16` */
    SC_RUN_REFERENCE /* `baseline` */
} sc_run_clue;

sc_run_clue sc_names_run(sc_bytes text);
/* Whether it names a speed, a size or a score, which is no loss whatever run it belongs to. */
bool sc_names_other_measure(sc_bytes text);
bool sc_names_speed_or_size(sc_bytes text);
/* What is left of a name without the words for quantities: `tp=2` of `tp=2 aux loss`. It may be empty. */
sc_bytes sc_name_label(sc_bytes name);
/* A sum over the words, in any order and but for `train`: that of a part can be taken off the whole's. */
uint64_t sc_name_id(sc_bytes name);
/* Whether the words of `part` stand together in `name`. */
bool sc_name_holds(sc_bytes name, sc_bytes part);
int sc_shared_words(sc_bytes a, sc_bytes b);
/* Whether a word of `text` is in `list`. */
bool sc_has_word(sc_bytes text, const char *list);

static inline sc_bytes sc_bytes_of(const char *text) {
    return (sc_bytes){text ? text : "", text ? strlen(text) : 0};
}

static inline bool sc_bytes_are(sc_bytes bytes, const char *text) {
    return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}
/* Whether `word` is `val`, `eval`, `test` or the like. */
bool sc_word_is_validation(sc_bytes word);
/* Whether `word` is in `list`, which has a space after each of its words. */
bool sc_word_in(sc_bytes word, const char *list);
/* Takes the next run of letters and digits off `rest`. */
bool sc_next_word(sc_bytes *rest, sc_bytes *word);

#endif
