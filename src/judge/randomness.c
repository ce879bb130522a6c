/* Random masks: they differ by layout, but within one run they must be drawn soundly. */
#include <math.h>

#include "align/activations/sites.h"
#include "judge/trial.h"

static const sc_pass *first_random_pass(const sc_trace *trace, const sc_record **record) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_pass, pass, &trace->ranks[rank].passes) {
            *record = &trace->ranks[rank];
            if (pass->random_modules.count && (pass->training || !trace->steps)) return pass;
        }
    return NULL;
}

static const sc_entry *find_tensor(const sc_record *record, sc_moment moment, const char *name, bool output) {
    SC_EACH (const sc_entry, entry, &record->steps.items[0].entries)
        if (entry->moment == moment && entry->output == output &&
            (moment == SC_AT_HEAD || record->passes.items[entry->pass].has_gradient) &&
            sc_equal(record->modules.items[entry->module].name, name))
            return entry;
    return NULL;
}

static const sc_entry *find_forward(const sc_record *record, const char *name, bool output) {
    return find_tensor(record, SC_AT_FORWARD, name, output);
}

/* How many elements both ranks dropped, over how many either did; -1 if too few were dropped to tell. */
static double mask_agreement(const sc_entry *const in[2], const sc_entry *const out[2]) {
    int64_t both = 0, either = 0;
    for (int64_t i = SC_MIN(sc_tensor_count(&out[0]->tensor), 1 << 16); i-- > 0;) {
        if (sc_tensor_at(&in[0]->tensor, i) == 0 || sc_tensor_at(&in[1]->tensor, i) == 0) continue;
        int dropped = (sc_tensor_at(&out[0]->tensor, i) == 0) + (sc_tensor_at(&out[1]->tensor, i) == 0);
        both += dropped == 2;
        either += dropped > 0;
    }
    return either < 16 ? -1 : (double)both / (double)either;
}

/* Whether a rank has less of a module's output than its share of the batch accounts for. */
static bool is_split(const sc_trial *trial, const sc_entry *own, const sc_module *module) {
    const sc_entry *theirs =
        trial->ref->world == 1 ? find_forward(&trial->ref->ranks[0], module->name, true) : NULL;
    return own && theirs &&
           1.5 * (double)sc_tensor_count(&own->tensor) * sc_micro_batches(trial->test, 1) *
                   trial->evidence[1].data_groups <
               (double)sc_tensor_count(&theirs->tensor) * sc_micro_batches(trial->ref, 1);
}

static bool check_stream(sc_trial *trial, const sc_record *const pair[2], const sc_module *module) {
    const sc_entry *in[2], *out[2];
    for (int i = 0; i < 2; i++) {
        sc_moment moment = pair[i]->sketched ? SC_AT_HEAD : SC_AT_FORWARD;
        in[i] = find_tensor(pair[i], moment, module->name, false);
        out[i] = find_tensor(pair[i], moment, module->name, true);
        if (!in[i] || !out[i] || !sc_shape_equal(&in[i]->tensor.shape, &out[0]->tensor.shape) ||
            !sc_shape_equal(&out[i]->tensor.shape, &out[0]->tensor.shape))
            return true;
    }
    double agreement = mask_agreement(in, out);
    bool replicated = in[0]->hash == in[1]->hash;
    if (agreement < 0 || replicated == (agreement == 1)) return true;
    /* The terms of a sum rightly share a mask. Copies that part show in the gradients, which convict. */
    if (!replicated && !is_split(trial, find_forward(pair[0], module->name, true), module)) return true;
    sc_finding *finding = SC_FIND(trial, replicated ? SC_OMEN : SC_PROOF, SC_KIND_DROPOUT_SEED_WRONG_GROUP,
                                  sc_module_name(module), 1, SC_PHASE_FORWARD,
                                  replicated ? "ranks drop different elements of one replicated activation"
                                             : "every shard of this activation gets the same dropout mask");
    for (int i = 0; i < 2; i++) sc_finding_add_rank(trial, finding, pair[i]->rank);
    return false;
}

static void check_streams(sc_trial *trial, const sc_record *record, const sc_pass *pass) {
    const uint64_t *keys = trial->evidence[1].data_keys;
    int other = record->rank + 1;
    while (other < trial->test->world && keys[other] != keys[record->rank]) other++;
    if (other == trial->test->world || !keys[other]) return;
    SC_EACH (const int, id, &pass->random_modules)
        if (!check_stream(trial, (const sc_record *[]){record, &trial->test->ranks[other]},
                          &record->modules.items[*id]))
            return;
}

static double nearest_forward(const sc_step *step, const sc_entry *again) {
    double nearest = INFINITY;
    sc_values values = sc_entry_values(again);
    bool any = false;
    SC_EACH (const sc_entry, entry, &step->entries) {
        if (entry->moment != SC_AT_FORWARD || !entry->output || entry->module != again->module ||
            !sc_shape_equal(&entry->tensor.shape, &again->tensor.shape))
            continue;
        sc_values first = sc_entry_values(entry);
        sc_diff diff = sc_values_measure(&first, &values);
        nearest = fmin(nearest, sc_diff_error(&diff));
        any = true;
    }
    return any ? nearest : 0;
}

static void check_recomputation(sc_trial *trial, const sc_record *record) {
    SC_EACH (const sc_entry, entry, &record->steps.items[0].entries) {
        double error = entry->moment == SC_AT_RECOMPUTE ? nearest_forward(&record->steps.items[0], entry) : 0,
               limit = trial->limits.ratio * trial->limits.assumed_noise;
        if (error <= limit) continue;
        sc_finding *finding =
            SC_FIND(trial, SC_PROOF, SC_KIND_RECOMPUTE_MISMATCH,
                    sc_module_name(&record->modules.items[entry->module]), 1, SC_PHASE_BACKWARD,
                    "computed again for backward, its output is not what the forward gave");
        finding->error = error;
        finding->limit = limit;
        sc_finding_add_rank(trial, finding, record->rank);
        return;
    }
}

static double twin_error(const sc_trial *trial, const sc_record *record, const sc_module *module,
                         bool output) {
    const sc_entry *own = find_forward(record, module->name, output),
                   *other =
                       find_forward(&trial->twins.items[0].trace->ranks[record->rank], module->name, output);
    if (!own || !other || !sc_shape_equal(&own->tensor.shape, &other->tensor.shape) || !own->tensor.data ||
        !other->tensor.data)
        return 0;
    sc_values theirs = sc_entry_values(own), ours = sc_entry_values(other);
    sc_diff diff = sc_values_measure(&theirs, &ours);
    return sc_diff_error(&diff);
}

/* Without a seed a twin draws other masks, and would pass their effect off as rounding. */
static bool twin_drew_alike(const sc_trial *trial, const sc_record *record, const sc_module *module) {
    if (!trial->twins.count) return true;
    double growth = sc_is_wide(trial->limits.unit) ? 1024 : 16;
    return twin_error(trial, record, module, true) <=
           growth * fmax(twin_error(trial, record, module, false), trial->limits.unit);
}

void sc_check_randomness(sc_trial *trial) {
    for (int rank = 0; rank < trial->test->world && !sc_trial_first(trial, SC_PROOF); rank++)
        check_recomputation(trial, &trial->test->ranks[rank]);
    const sc_record *ref_record = NULL, *test_record = NULL;
    const sc_pass *theirs = first_random_pass(trial->ref, &ref_record),
                  *ours = first_random_pass(trial->test, &test_record);
    if (!theirs && !ours) return;
    trial->follow_up.dropout_off = !trial->test->dropout_off;
    const sc_module *module = theirs ? &ref_record->modules.items[theirs->random_modules.items[0]]
                                     : &test_record->modules.items[ours->random_modules.items[0]];
    bool in_forward = trial->ref->random_forward || trial->test->random_forward;
    SC_FIND(trial, SC_RANDOM, SC_KIND_DROPOUT_STREAMS, in_forward ? sc_module_name(module) : "loss", 1,
            in_forward ? SC_PHASE_FORWARD : SC_PHASE_LOSS, "%s",
            theirs && ours ? "it draws random numbers, and the two layouts draw different ones"
                           : "it draws random numbers in one run only");
    if (theirs && !twin_drew_alike(trial, ref_record, module))
        SC_FIND(trial, SC_DIFFERENCE, SC_KIND_DROPOUT_STREAMS, sc_module_name(module), 1, SC_PHASE_FORWARD,
                "it draws other random numbers in every run")
            ->next = "set a seed (`torch.manual_seed`), or set dropout to 0 in both runs";
    if (ours) check_streams(trial, test_record, ours);
}
