/* The reference's whole parameters, and how a run's pieces make them up. */
#ifndef SC_ALIGN_WEIGHTS_LAYOUT_H
#define SC_ALIGN_WEIGHTS_LAYOUT_H

#include "align/weights/map.h"
#include "base/hash.h"

typedef enum {
    SC_UNPLACED,
    SC_BY_VALUE,
    SC_BY_STRUCTURE, /* its values say nothing: it follows its matrix, its name or the order of calls */
    SC_BY_SHAPE,     /* its values differ from the reference's: see pair.c */
    SC_BY_GUESS      /* as above, and nothing says which shard it is */
} sc_placement;

enum { SC_AMBIGUOUS_FUSION = 1, SC_AMBIGUOUS_ORDER = 2 };

/* One rank's part of one parameter. */
typedef struct {
    const sc_record *record;
    const sc_parameter *parameter;
    sc_map map;
    sc_placement placement;
    bool constant;
    unsigned ambiguous; /* placed by shape, where another layout would fit too */
    int module;         /* the first that holds it, or -1 */
    int order;          /* among the rank's pieces: by first call where that is known */
    int given;          /* the line of the user's map that placed it, or 0 */
    int padding_of;     /* 1 + the table past whose end all of it lies, or 0 */
    bool used;          /* by a pass that counts */
    sc_entries tensors; /* its weights and gradients, step by step */
} sc_piece;
typedef SC_VEC(sc_piece *) sc_pieces;

typedef struct {
    const sc_trace *trace;
    sc_pieces *ranks; /* by parameter id */
    sc_pieces *by_whole;
    const struct sc_whole *wholes;
    const sc_piece *foreign; /* one whose values are those of a weight with another name and role */
} sc_layout;

typedef struct sc_whole {
    int index;
    const char *name;
    sc_values start;
    uint64_t hash; /* of the starting values and their shape */
    bool constant, stirred, used, sketched;
    bool outlined; /* then `start` reads as zeros: see outline.h */
    struct sc_read {
        const struct sc_edges *edges;
        const uint8_t *signs;
    } *read;               /* so far */
    bool table;            /* it may be a vocabulary, and so be padded: the first, last or largest matrix */
    const sc_piece *first; /* on the lowest rank */
} sc_whole;

typedef struct {
    sc_arena *arena;
    sc_layout layout;
    SC_VEC(sc_whole) wholes;   /* in the order of calls */
    sc_table by_name, by_hash; /* to sc_ids */
} sc_reference;

/* Joins declared shards and merges copies. Shards of a parallel reference that declare nothing stay wholes of
 * their own. */
sc_reference *sc_reference_build(sc_arena *arena, const sc_trace *trace);
const sc_ids *sc_wholes_named(const sc_reference *reference, const char *name); /* never NULL */
const sc_ids *sc_wholes_like(const sc_reference *reference, uint64_t hash);
/* Whether a block that was read from a file lies within its whole, and within a part of `count` elements. */
bool sc_block_is_inside(const sc_reference *reference, const sc_block *block, int64_t count);
uint64_t sc_start_hash(const sc_entry *start);

/* A record's pieces, not yet placed. */
sc_pieces sc_pieces_of(sc_arena *arena, const sc_trace *trace, const sc_record *record);
sc_pieces sc_pieces_in_order(sc_arena *arena, const sc_pieces *pieces);
sc_layout sc_layout_new(sc_arena *arena, const sc_trace *trace);
/* Fills in by_whole from the maps. */
void sc_layout_index(sc_arena *arena, sc_layout *layout, const sc_reference *reference);
/* The layout of another run of the same command. False if its parameters are not the same. */
bool sc_layout_copy(sc_arena *arena, const sc_reference *reference, const sc_layout *layout,
                    const sc_trace *trace, sc_layout *out);

bool sc_is_constant(const sc_tensor *tensor);
static inline const sc_tensor *sc_piece_start(const sc_piece *piece) {
    return piece->parameter->start.tensor;
}
static inline bool sc_piece_declared(const sc_piece *piece) {
    return piece->parameter->start.ranges || piece->parameter->start.first >= 0;
}
static inline int64_t sc_whole_count(const sc_whole *whole) { return sc_tensor_count(&whole->start.tensor); }

/* Values that a piece recorded, with their map. Gradients have shardcheck's factor and the loss scale divided
 * out. */
typedef struct {
    const sc_piece *piece;
    const sc_entry *entry;
    sc_values values;
    sc_map map;
} sc_part;
typedef SC_VEC(sc_part) sc_parts;

/* `moment` is the start, a weight or a gradient. Partial gradients come summed. */
void sc_piece_parts(sc_arena *scratch, const sc_layout *layout, const sc_piece *piece, sc_moment moment,
                    int step, sc_parts *out);
sc_parts sc_whole_parts(sc_arena *scratch, const sc_layout *layout, int whole, sc_moment moment, int step);
/* Puts parts together; what none covers is zero. False if there are none. */
bool sc_parts_join(sc_arena *scratch, const sc_parts *parts, int whole, const sc_shape *shape,
                   sc_values *out);
bool sc_whole_values(sc_arena *scratch, const sc_reference *reference, int whole, sc_moment moment, int step,
                     sc_values *out);
/* How many different elements of the whole the parts cover. `mask`, if given, gets a bit for each element. */
int64_t sc_parts_cover(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole, const uint8_t **mask);

#endif
