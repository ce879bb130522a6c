/* Pins make a rerun the same job as a source run. The file is one JSON object:
 *
 *   {"source": TRACE, "label": SETTINGS, "clip": {"max_norm": X}, "ranks": [{
 *       "parameters": [{"id", "name", "map": [[the eight numbers of an sc_block], ...], "padding",
 * "settings": [by step]}], "modules": [{"id", "settings"}], "batches": [{"step", "number", "rows": [[source
 * rank, entry, first row, count], ...]}], "data_rank": N}]}
 *
 * `number` counts the rank's inputs and labels in that step, and `entry` the source's tensors in it. A batch
 * with `any_width` takes that of its source. */
#ifndef SC_ALIGN_WEIGHTS_PINS_H
#define SC_ALIGN_WEIGHTS_PINS_H

#include "align/weights/layout.h"

/* One rank's pins. All calls accept NULL, which pins nothing. */
typedef struct sc_pins sc_pins;

sc_status sc_pins_open(sc_arena *arena, const char *path, int rank, sc_pins **out, sc_error *err);
/* Where a parameter lies in the source's wholes. Empty if its values are not pinned. */
sc_map sc_pins_map(sc_pins *pins, const sc_parameter *parameter);
bool sc_pins_weights(const sc_pins *pins, const sc_map *map, int64_t first, sc_tensor *values);
/* The width that a batch must get before it is pinned; 0 leaves it its own. */
int64_t sc_pins_width(const sc_pins *pins, int step, int number);
bool sc_pins_batch(const sc_pins *pins, int step, int number, sc_tensor *batch);
/* How many ranks with other batches come before this one. */
int64_t sc_pins_data_rank(const sc_pins *pins);
/* See sc_recorder_pinned(). */
const sc_json *sc_pins_settings(const sc_pins *pins, const char *what, int id, int step);

#endif
