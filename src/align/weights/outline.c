#include "align/weights/outline.h"

#include "align/weights/place.h"
#include "base/threads.h"

/* Signs are read a word at a time, from any bit of a byte on, so there is room past the last. */
enum { AT_ONCE = 56, SPARE_BYTES = 8 };

static size_t sign_bytes(int64_t count) { return (size_t)(count + 7) / 8 + SPARE_BYTES; }

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static uint64_t signs_from(const uint8_t *signs, int64_t at, int64_t count) {
    return word_at(signs + at / 8) >> at % 8 & ((UINT64_C(1) << count) - 1);
}

/* The top bits of four 16-bit values. */
static unsigned four_signs(uint64_t word) {
    return (unsigned)((word >> 15 & 0x0001000100010001U) * 0x0001000200040008U >> 48);
}

/* The same of 32-bit ones, whose upper halves are first put side by side in the order 0, 2, 1, 3. */
static unsigned four_wide_signs(const uint8_t *bytes) {
    uint64_t word = (word_at(bytes) >> 31 & 0x100000001U) | (word_at(bytes + 8) >> 15 & 0x1000000010000U);
    return (unsigned)(word * 0x0001000400020008U >> 48);
}

typedef struct {
    const sc_tensor *values;
    uint8_t *signs;
} signing;

static void write_some_signs(void *context, size_t done, size_t count) {
    const signing *job = context;
    const uint8_t *bytes = job->values->data;
    uint8_t *signs = job->signs;
    size_t size = sc_dtypes[job->values->dtype].size, end = done + count;
    for (; done + 8 <= end && (size == 2 || size == 4); done += 8) {
        const uint8_t *group = bytes + done * size;
        signs[done / 8] =
            (uint8_t)(size == 2 ? four_signs(word_at(group)) | four_signs(word_at(group + 8)) << 4
                                : four_wide_signs(group) | four_wide_signs(group + 16) << 4);
    }
    for (; done < end; done++) signs[done / 8] |= (uint8_t)(bytes[(done + 1) * size - 1] >> 7 << done % 8);
}

static void write_signs(const sc_tensor *values, uint8_t *signs) { // NOLINT(readability-non-const-parameter)
    sc_parallel_parts((size_t)sc_tensor_count(values), 512 << 10, write_some_signs,
                      &(signing){values, signs});
}

uint8_t *sc_signs_of(sc_arena *arena, const sc_tensor *values) {
    uint8_t *signs = sc_alloc(arena, sign_bytes(sc_tensor_count(values)), 1);
    write_signs(values, signs);
    return signs;
}

static size_t edge_count(const sc_shape *whole) {
    return (size_t)(sc_row_length(whole) + sc_shape_count(whole) / sc_row_length(whole));
}

/* Sets the keys of a whole's first row, and after them of its first column, that a declared part has. */
static void write_edges(const sc_parameter *parameter, uint16_t *keys) {
    SC_SCRATCH(scratch);
    const sc_tensor *values = parameter->start.tensor;
    int64_t width = sc_row_length(&parameter->whole);
    sc_map map = sc_map_declared(scratch, 0, &parameter->whole, &parameter->start);
    SC_EACH (const sc_block, b, &map)
        for (int64_t row = 0; row < b->rows; row++) {
            int64_t first = b->first + row * b->row_stride, at = b->at + row * b->at_row_stride;
            for (int64_t j = 0; j < b->columns && at + j < width; j++)
                keys[at + j] = sc_edge_key(values, first + j);
            for (int64_t j = (width - at % width) % width; j < b->columns; j += width)
                keys[width + (at + j) / width] = sc_edge_key(values, first + j);
        }
}

static size_t outline_bytes(const sc_parameter *parameter) {
    return edge_count(&parameter->whole) * sizeof(uint16_t) +
           sign_bytes(sc_tensor_count(parameter->start.tensor));
}

bool sc_outline_make(sc_arena *arena, const sc_parameter *parameter, sc_tensor *out) {
    int64_t count = sc_tensor_count(parameter->start.tensor), changes = 0;
    if (sc_row_length(&parameter->whole) < SC_NARROWEST_OUTLINED) return false;
    *out = sc_tensor_new(arena, SC_U8, &(sc_shape){1, {(int64_t)outline_bytes(parameter)}});
    uint8_t *signs = (uint8_t *)out->data + edge_count(&parameter->whole) * sizeof(uint16_t);
    write_edges(parameter, out->data);
    write_signs(parameter->start.tensor, signs);
    for (int64_t at = 0; at + 1 < count && SC_SIGN_CHANGES * changes <= count; at += AT_ONCE)
        changes += __builtin_popcountll(signs_from(signs, at, AT_ONCE) ^ signs_from(signs, at + 1, AT_ONCE));
    return SC_SIGN_CHANGES * changes > count;
}

/* A piece's stored outline, or NULL if it kept its values instead. */
static const uint8_t *stored_outline(const sc_parameter *parameter) {
    const sc_entry *outline = parameter->outline;
    bool fits =
        outline && parameter->start.absent && sc_tensor_bytes(outline->tensor) == outline_bytes(parameter);
    return fits ? outline->tensor->data : NULL;
}

const sc_edges *sc_whole_edges(const sc_reference *reference, const sc_whole *whole) {
    const sc_edges **known = &whole->read->edges;
    if (*known) return *known;
    const sc_shape *shape = &whole->start.tensor.shape;
    SC_SCRATCH(scratch);
    size_t count = edge_count(shape);
    uint16_t *keys = SC_NEW(reference->arena, uint16_t, count), *own = SC_NEW(scratch, uint16_t, count);
    if (!whole->outlined)
        write_edges(&(sc_parameter){.start = {&whole->start.tensor, .first = -1}, .whole = *shape}, keys);
    if (!whole->outlined && whole->start.mapped) sc_tensor_release(&whole->start.tensor);
    SC_EACH (sc_piece *const, piece, &reference->layout.by_whole[whole->index]) {
        const sc_parameter *parameter = (*piece)->parameter;
        if (!whole->outlined || !sc_shape_equal(&parameter->whole, shape)) continue;
        if (stored_outline(parameter))
            memcpy(own, stored_outline(parameter), count * sizeof *own);
        else
            write_edges(parameter, own);
        for (size_t i = 0; i < count; i++) keys[i] |= own[i];
    }
    sc_edges *edges = SC_NEW(reference->arena, sc_edges, 1);
    *edges = (sc_edges){keys, keys + sc_row_length(shape)};
    return *known = edges;
}

static void copy_signs(uint8_t *to, int64_t at, const uint8_t *from, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += AT_ONCE) {
        uint8_t *place = to + (at + done) / 8;
        uint64_t word = word_at(place) | signs_from(from, first + done, SC_MIN(count - done, AT_ONCE))
                                             << (at + done) % 8;
        memcpy(place, &word, sizeof word);
    }
}

static const uint8_t *signs_of_piece(sc_arena *arena, const sc_parameter *parameter) {
    const uint8_t *stored = stored_outline(parameter);
    return stored ? stored + edge_count(&parameter->whole) * sizeof(uint16_t)
                  : sc_signs_of(arena, parameter->start.tensor);
}

const uint8_t *sc_whole_signs(const sc_reference *reference, const sc_whole *whole) {
    const uint8_t **known = &whole->read->signs;
    if (*known) return *known;
    if (!sc_piece_declared(whole->first))
        return *known = signs_of_piece(reference->arena, whole->first->parameter);
    uint8_t *joined = sc_alloc(reference->arena, sign_bytes(sc_whole_count(whole)), 1);
    SC_SCRATCH(scratch);
    sc_table seen = {0};
    SC_EACH (sc_piece *const, piece, &reference->layout.by_whole[whole->index]) {
        if (!sc_table_add(scratch, &seen, sc_map_region(&(*piece)->map, whole->index))) continue;
        const uint8_t *own = signs_of_piece(scratch, (*piece)->parameter);
        SC_EACH (const sc_block, b, &(*piece)->map)
            for (int64_t row = 0; row < b->rows; row++)
                copy_signs(joined, b->at + row * b->at_row_stride, own, b->first + row * b->row_stride,
                           b->columns);
    }
    return *known = joined;
}

int64_t sc_sign_run(const sc_reference *reference, const uint8_t *own, const sc_block *block, int64_t row,
                    int64_t most) {
    const sc_whole *whole = &reference->wholes.items[block->whole];
    const uint8_t *theirs = sc_whole_signs(reference, whole);
    int64_t first = block->first + row * block->row_stride, at = block->at + row * block->at_row_stride,
            stride = block->at_column_stride, length = 0;
    if (at < 0 || at >= sc_whole_count(whole)) return 0;
    if (stride) most = SC_MIN(most, (sc_whole_count(whole) - 1 - at) / stride + 1);
    for (; stride == 1 && length < most; length += AT_ONCE) {
        int64_t count = SC_MIN(most - length, AT_ONCE);
        uint64_t differ = signs_from(own, first + length, count) ^ signs_from(theirs, at + length, count);
        if (differ) return length + __builtin_ctzll(differ);
    }
    while (length < most && sc_sign_at(own, first + length) == sc_sign_at(theirs, at + length * stride))
        length++;
    return SC_MIN(length, most);
}
