/* The settings that logs print, and what each does to a run. */
#ifndef SC_LOGS_FORMATS_SETTINGS_H
#define SC_LOGS_FORMATS_SETTINGS_H

#include "base/json.h"
#include "logs/formats/value.h"
#include "verdict/finding.h"

typedef enum {
    SC_ACTS_UNKNOWN,
    SC_ACTS_NEVER,    /* on no value: paths, timers, what is logged */
    SC_ACTS_LAYOUT,   /* how the work is split or scheduled; must not change the mathematics */
    SC_ACTS_AT_ONCE,  /* on the first loss */
    SC_ACTS_BACKWARD, /* on the first gradient */
    SC_ACTS_UPDATE,   /* from the first update on */
    SC_ACTS_SCHEDULE, /* through the learning rate alone */
    SC_ACTS_SOURCE,   /* names where the weights or data come from; two names may hold the same */
    SC_ACTS_DERIVED   /* judged through another setting */
} sc_setting_effect;

typedef struct {
    const char *name; /* NULL: as it was asked for */
    sc_setting_effect effect;
    const char *aliases; /* in other programs, each with a space after it */
    sc_kind kind;        /* of the finding; `hidden_default` if left out */
} sc_known_setting;

/* By name or alias. The effect is SC_ACTS_UNKNOWN for a setting that we don't know. */
sc_known_setting sc_setting_known(sc_bytes name);
/* Whether a name that we don't know says that it changes no value: `wandb_project`, `ckpt_format`. */
bool sc_setting_looks_harmless(sc_bytes name);
bool sc_settings_agree(const sc_log_setting *a, const sc_log_setting *b);
/* The value if it is a number or a plain word of a known setting; otherwise NULL. */
const char *sc_setting_shown(const sc_log_setting *setting);

struct sc_reader;
/* From a dump of all arguments: unknown ones are kept too, by their hash. The last value wins. */
sc_log_setting *sc_set_argument(struct sc_reader *reader, sc_bytes name, sc_bytes value);
/* From any other line: known ones only. Unless it `overrides`, a second value makes the setting doubtful. */
void sc_set_known(struct sc_reader *reader, sc_bytes name, sc_bytes value, bool overrides);
/* The known members of an object whose text is in lower case. */
void sc_set_members(struct sc_reader *reader, const sc_json *object);
void sc_set_text(struct sc_reader *reader, const char *name, sc_bytes value);
void sc_set_number(struct sc_reader *reader, const char *name, sc_value value);

#endif
