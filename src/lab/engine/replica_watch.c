#include "lab/engine/replica_watch.h"

sc_status sc_hash_replicas(sc_replica_log *log, const sc_rank *rank, sc_error *err) {
    if (!sc_replica_log_due(log, rank->updates)) return SC_OK;
    SC_EACH (sc_weight *, listed, &rank->weights) {
        const sc_weight *weight = *listed;
        const sc_tensor values = {
            weight->value.data, weight->value.storage, {1, {sc_mat_count(weight->value)}}};
        SC_TRY(sc_replica_log_weight(log, weight->name, weight->cut == SC_WHOLE ? 0 : rank->tp.index, &values,
                                     err));
    }
    return sc_replica_log_end_reading(log, rank->updates, err);
}
