#include "trace/sketches.h"

#include <stdlib.h>

#include "base/system.h"

void sc_sketch_store(const sc_sketch *sketch, int buckets, float *row) {
    enum { AT_ONCE = 8 }; /* so that the compiler uses vectors */
    for (int first = 0; first < buckets; first += AT_ONCE) {
        double sums[AT_ONCE] = {0};
        for (int from = first; from < SC_BUCKETS; from += buckets) {
#pragma GCC unroll 8
            for (int i = 0; i < AT_ONCE; i++) sums[i] += sketch->buckets[from + i];
        }
#pragma GCC unroll 8
        for (int i = 0; i < AT_ONCE; i++) row[first + i] = (float)sums[i];
    }
    memcpy(row + buckets, &sketch->digest, sizeof sketch->digest);
}

void sc_sketch_add_stored(sc_sketch *sum, const sc_entry *entry, int row, double scale) {
    float values[SC_BUCKETS + SC_DIGEST_FLOATS];
    size_t bytes = (size_t)(entry->buckets + SC_DIGEST_FLOATS) * sizeof *values;
    uint64_t digest = 0;
    memcpy(values, entry->sketch + (size_t)row * bytes, bytes);
    memcpy(&digest, values + entry->buckets, sizeof digest);
    for (int i = 0; i < entry->buckets; i++) sum->buckets[i] += scale * values[i];
    sum->digest += digest;
}

sc_tensor sc_entry_stored(const sc_entry *entry) {
    if (!entry->absent) return *entry->tensor;
    return (sc_tensor){
        (void *)entry->sketch, SC_F32, {2, {entry->sketch_rows, entry->buckets + SC_DIGEST_FLOATS}}};
}

void sc_entry_store_at(sc_entry *entry, const char *bytes) {
    if (entry->absent)
        entry->sketch = bytes;
    else
        sc_entry_point_at(entry, bytes);
}

static void blank(sc_arena *arena, sc_entry *entry, sc_bytes *zeros) {
    size_t bytes = sc_tensor_bytes(entry->tensor);
    if (!entry->absent) return;
    if (!zeros->data || bytes > zeros->size) *zeros = (sc_bytes){sc_zeros(arena, 2 * bytes), 2 * bytes};
    sc_entry_point_at(entry, zeros->data);
}

void sc_record_blank(sc_arena *arena, sc_record *record, sc_bytes *zeros) {
    SC_EACH (sc_parameter, parameter, &record->parameters) blank(arena, &parameter->start, zeros);
    SC_EACH (sc_step, step, &record->steps)
        SC_EACH (sc_entry, entry, &step->entries) blank(arena, entry, zeros);
}

double sc_trace_full_bytes(const sc_trace *trace) {
    double bytes = (double)trace->bytes;
    for (int rank = 0; rank < trace->world; rank++) {
        double most_outputs = 0; /* later steps sketch fewer modules than they would record in full */
        SC_EACH (const sc_step, step, &trace->ranks[rank].steps) {
            double outputs = 0;
            SC_EACH (const sc_entry, entry, &step->entries)
                if (entry->absent && entry->moment != SC_AT_BANDS)
                    *(entry->moment == SC_AT_FORWARD ? &outputs : &bytes) +=
                        (double)sc_tensor_bytes(entry->tensor);
            most_outputs = SC_MAX(most_outputs, outputs);
            if (outputs > 0) bytes += 3 * most_outputs; /* with inputs and gradients */
        }
    }
    return bytes;
}

double sc_full_trace_limit(void) {
    const char *text = getenv("SHARDCHECK_FULL_MB");
    int64_t megabytes = 0;
    return (text && sc_parse_integer(text, &megabytes) ? (double)megabytes : 1024) * 0x1p20;
}

bool sc_trace_went_over_budget(sc_arena *arena, const char *folder) {
    sc_strings names = {0};
    (void)sc_folder_list(arena, folder, &names, NULL);
    SC_EACH (const char *, name, &names)
        if (sc_ends_with(*name, ".failed") &&
            strstr(sc_file_end(arena, sc_path_join(arena, folder, *name), 1024), SC_OVER_BUDGET))
            return true;
    return false;
}
