/* What the files of this folder share. */
#ifndef SC_JUDGE_BARE_COMPARISON_H
#define SC_JUDGE_BARE_COMPARISON_H

#include "align/weights/map.h"
#include "base/hash.h"
#include "checkpoint/checkpoint.h"
#include "verdict/verdict.h"

enum { SC_MOST_BARE_FINDINGS = 20 };

/* How the test holds a tensor otherwise than the reference, with the same values. */
typedef enum {
    SC_RENAMED,
    SC_CAST,
    SC_TRANSPOSED,
    SC_FUSED,
    SC_SPLIT,
    SC_PERMUTED,
    SC_RESHAPED,
    SC_TIED,
    SC_CHANGES
} sc_change_of_form;

typedef struct {
    const sc_stored *stored;
    bool settled;                   /* it was paired with something, or all of it was found */
    const struct sc_glance *glance; /* NULL until it is needed */
    double found;                   /* else the share of it that was */
} sc_item;
typedef SC_VEC(sc_item) sc_items;

typedef struct {
    sc_arena *arena;
    sc_verdict *verdict;
    sc_items ref, test;
    size_t compared, identical, failed, reshaped, informative;
    size_t inexact;   /* within their limits, and further apart than a cast leaves them */
    sc_reading worst; /* nearest to its limit, or furthest past it */
    sc_strings changes[SC_CHANGES];
    sc_table renamed_roles; /* see names.c */
} sc_comparison;

/* A tensor of the test, and what it must equal. With a map, that is gathered from `wholes`, and `ref` only
 * gives the name and the type. */
typedef struct {
    const sc_stored *ref, *test;
    const sc_map *map;
    const sc_tensor *wholes;
} sc_pair;

/* values.c */
void sc_judge_pair(sc_comparison *self, sc_pair pair);
bool sc_pair_agrees(sc_pair pair);
/* Equal for tensors with the same values in any order, once both are cast to `type`. */
uint64_t sc_values_in_any_order(const sc_stored *tensor, sc_dtype type);
SC_PRINTF(3, 4) void sc_note_change(sc_comparison *self, sc_change_of_form change, const char *text, ...);

/* names.c: pairs namesakes, whatever wraps them, and judges them. */
void sc_pair_by_name(sc_comparison *self);
/* Notes that the test has a tensor under another name. */
void sc_add_rename(sc_comparison *self, const char *ref, const char *test);
/* Whether the renames so far say that these are one tensor: the same words with the same numbers. */
bool sc_follows_renames(const sc_comparison *self, const char *ref, const char *test);

/* search.c: finds the rest by their values. */
sc_status sc_pair_by_value(sc_comparison *self, sc_error *err);
/* Whether the test's matrix is the reference's transposed. */
bool sc_is_transposed(const sc_stored *ref, const sc_stored *test);
/* Where a namesake's values went, for its finding: nothing changes if that is not known. */
void sc_name_misplacement(sc_comparison *self, sc_pair pair, bool same_size, sc_finding *finding);

#endif
