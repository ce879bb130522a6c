/* Do ranks with one batch drop the same elements of a replicated activation, and others of a split one? */
#include "judge/checks/check.h"

enum { MOST_READ = 1 << 16, FEWEST_DROPPED = 16 }; /* elements; fewer dropped ones could agree by chance */
static const double SPLIT_FROM = 1.5;              /* between a whole activation and a half */

/* How many elements both ranks dropped, over how many either did; -1 if too few were dropped to tell. */
static double mask_agreement(const sc_entry *const in[2], const sc_entry *const outputs[2]) {
    int64_t both = 0, either = 0;
    for (int64_t i = SC_MIN(sc_tensor_count(outputs[0]->tensor), MOST_READ); i-- > 0;) {
        if (sc_tensor_at(in[0]->tensor, i) == 0 || sc_tensor_at(in[1]->tensor, i) == 0) continue;
        int dropped = (sc_tensor_at(outputs[0]->tensor, i) == 0) + (sc_tensor_at(outputs[1]->tensor, i) == 0);
        both += dropped == 2;
        either += dropped > 0;
    }
    return either < FEWEST_DROPPED ? -1 : (double)both / (double)either;
}

/* Whether a rank has less of a module's output than its share of the batch accounts for. */
static bool is_split(const sc_facts *facts, const sc_entry *own, const sc_module *module) {
    const sc_entry *theirs = facts->ref->world == 1
                                 ? sc_module_tensor(&facts->ref->ranks[0], SC_AT_FORWARD, module->name, true)
                                 : NULL;
    return own && theirs &&
           SPLIT_FROM * (double)sc_tensor_count(own->tensor) * sc_micro_batches(facts->test, 1) *
                   facts->at[1].batch.groups <
               (double)sc_tensor_count(theirs->tensor) * sc_micro_batches(facts->ref, 1);
}

static bool check_stream(const sc_facts *facts, sc_findings *out, const sc_record *const pair[2],
                         const sc_module *module) {
    const sc_entry *in[2], *outputs[2];
    for (int i = 0; i < 2; i++) {
        sc_moment moment = pair[i]->sketched ? SC_AT_HEAD : SC_AT_FORWARD;
        in[i] = sc_module_tensor(pair[i], moment, module->name, false);
        outputs[i] = sc_module_tensor(pair[i], moment, module->name, true);
        if (!in[i] || !outputs[i] || !sc_shape_equal(&in[i]->tensor->shape, &outputs[0]->tensor->shape) ||
            !sc_shape_equal(&outputs[i]->tensor->shape, &outputs[0]->tensor->shape))
            return true;
    }
    double agreement = mask_agreement(in, outputs);
    bool replicated = in[0]->hash == in[1]->hash;
    if (agreement < 0 || replicated == (agreement == 1)) return true;
    /* The terms of a sum rightly share a mask. Copies that part show in the gradients, which decide. */
    if (!replicated && !is_split(facts, sc_module_tensor(pair[0], SC_AT_FORWARD, module->name, true), module))
        return true;
    sc_finding *finding =
        sc_find(out, replicated ? SC_LIKELY_CAUSE : SC_PROVES_BUG, SC_KIND_DROPOUT_SEED_WRONG_GROUP,
                sc_module_name(module), 1, SC_PHASE_FORWARD,
                replicated ? "ranks drop different elements of one replicated activation"
                           : "every shard of this activation gets the same dropout mask");
    for (int i = 0; i < 2; i++) sc_add_rank(out, finding, pair[i]->rank);
    return false;
}

sc_outcome sc_check_dropout_seeds(const sc_facts *facts, sc_findings *out) {
    const sc_record *record = NULL;
    const sc_pass *pass = sc_first_random_pass(facts->test, &record);
    if (!pass) return SC_NOT_TESTED;
    const uint64_t *keys = facts->at[1].batch.keys;
    int other = record->rank + 1;
    while (other < facts->test->world && keys[other] != keys[record->rank]) other++;
    if (other == facts->test->world || !keys[other]) return SC_NOT_TESTED;
    SC_EACH (const int, id, &pass->random_modules)
        if (!check_stream(facts, out, (const sc_record *[]){record, &facts->test->ranks[other]},
                          &record->modules.items[*id]))
            return SC_FAILED;
    return SC_PASSED;
}
