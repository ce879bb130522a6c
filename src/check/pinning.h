/* Works out the pins that make one run the same job as another. align/weights/pins.h has the file's format.
 */
#ifndef SC_CHECK_PINNING_H
#define SC_CHECK_PINNING_H

#include "align/weights/layout.h"

/* In the order in which their shares of the loss gap are measured. */
enum { SC_PIN_WEIGHTS = 1, SC_PIN_BATCHES = 2, SC_PIN_SETTINGS = 4, SC_PIN_PADDING = 8, SC_PIN_ALL = 15 };
enum { SC_PIN_DROPOUT = 16 }; /* the last cause; a plan switches it off, and no pin */

typedef struct {
    const char *text;    /* the file */
    unsigned pinned;     /* what differed and could be pinned */
    unsigned ambiguous;  /* see sc_piece */
    int64_t repeats;     /* how often a larger batch got each of the source's rows */
    bool source_padding; /* the source has rows that the target lacks */
    bool labels_unseen;  /* inputs were replaced, and the labels may not have been */
    bool read_early;     /* a pass without gradients read some of those inputs before that */
    bool loss_settings;  /* some of the settings act on the first loss */
} sc_pinning;

/* `wanted` limits what is pinned, and `fusions` is as for sc_align(). */
sc_pinning sc_pin_test(sc_arena *arena, const sc_trace *source, const sc_trace *target, unsigned wanted,
                       unsigned fusions);
/* Pins a rerun of the reference to its first run: its weights and batches if `repeat`, and masks on the rows
 * that `test` lacks. */
sc_pinning sc_pin_reference(sc_arena *arena, const sc_trace *reference, const sc_trace *test, bool repeat);

/* The `batches` of one rank of the target. */
typedef struct sc_batch_pins sc_batch_pins;
sc_batch_pins *sc_batch_pins_new(sc_arena *arena, const sc_trace *source, const sc_trace *target,
                                 bool even_if_equal);
void sc_batch_pins_put(const sc_batch_pins *pins, int rank, sc_text *out, sc_pinning *result);

#endif
