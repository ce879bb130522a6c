/* Which of a record's names is the step, the loss, the gradient norm or the learning rate. */
#ifndef SC_LOGS_FORMATS_NAMES_H
#define SC_LOGS_FORMATS_NAMES_H

#include "logs/formats/log.h"

typedef enum {
    SC_ROLE_NONE,
    SC_ROLE_STEP,
    SC_ROLE_EPOCH,
    SC_ROLE_LOSS,
    SC_ROLE_VALIDATION,
    SC_ROLE_NORM,
    SC_ROLE_RATE,
    SC_ROLES
} sc_role;

enum { SC_FIT_EXACT = 100, SC_FIT_DOUBTFUL = 50 };

typedef struct {
    sc_role role;
    int fit; /* among names of one role, the highest is read */
} sc_meaning;

/* The name and the keys are in lower case. */
sc_meaning sc_name_meaning(sc_bytes text, const sc_log_keys *keys);
/* Whether `word` is `val`, `eval`, `test` or the like. */
bool sc_word_is_validation(sc_bytes word);
/* Whether `word` is in `list`, which has a space after each of its words. */
bool sc_word_in(sc_bytes word, const char *list);
/* Takes the next run of letters and digits off `rest`. */
bool sc_next_word(sc_bytes *rest, sc_bytes *word);

#endif
