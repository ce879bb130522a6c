/* Settings of optimizers and modules, as the judge and the pins both need them. */
#ifndef SC_JUDGE_SETTINGS_H
#define SC_JUDGE_SETTINGS_H

#include "align/weights/layout.h"
#include "judge/limits.h"

/* The group that updated a piece at this step, or NULL. */
const sc_optimizer_group *sc_group_of(const sc_piece *piece, int step);
/* The same for any piece of a whole. */
const sc_optimizer_group *sc_group_of_whole(const sc_layout *layout, int whole, int step);
sc_update_rule sc_rule_of(const sc_optimizer_group *group);
/* FusedAdam, DeepSpeedCPUAdam and AdamW are all "adam". NULL if the rule is not known to be element-wise. */
const char *sc_element_wise_family(const sc_optimizer_group *group);
bool sc_same_kernel(const sc_optimizer_group *a, const sc_optimizer_group *b);
/* Whether an optimizer's key is part of its mathematics, not a choice of kernel or a counter. */
bool sc_is_optimizer_setting(const sc_json *setting);
/* A module's setting that stands for a buffer. */
static inline bool sc_is_buffer(const sc_json *setting) { return sc_starts_with(setting->key, "buffer "); }
bool sc_settings_equal(const sc_json *a, const sc_json *b);
/* "`eps` is 1e-06 in the test and 1e-08 in the reference" */
const char *sc_setting_difference(sc_arena *arena, const sc_json *theirs, const sc_json *ours);

typedef struct {
    const sc_module *ref, *test;
    const sc_json *theirs, *ours;
    int rank;
} sc_module_difference;
typedef SC_VEC(sc_module_difference) sc_module_differences;

/* Settings that differ between matched modules, but for those that follow from the number of ranks. */
sc_module_differences sc_differing_modules(sc_arena *arena, const sc_reference *reference,
                                           const sc_layout *test);
/* The settings of the first known loss function, or NULL. */
const sc_json *sc_loss_settings(const sc_trace *trace);

#endif
