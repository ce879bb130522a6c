/* Finds the nearest of many short vectors without reading them all: a k-d tree. */
#ifndef SC_TENSOR_NEAREST_H
#define SC_TENSOR_NEAREST_H

#include "base/arena.h"

enum { SC_POINT_VALUES = 24 };
typedef struct {
    float at[SC_POINT_VALUES]; /* all finite */
} sc_point;
typedef struct sc_kd_tree sc_kd_tree;

/* The squared distance, or any value above `enough` if it is. */
float sc_distance2(const sc_point *a, const sc_point *b, float enough);
/* The points must outlive the tree. It is built as searches go through it. */
sc_kd_tree *sc_kd_tree_of(sc_arena *arena, const sc_point *points, int64_t count);

typedef struct {
    const sc_point *point; /* the first of the nearest; stays NULL unless one is nearer than `distance2` */
    float distance2;
    int64_t compared;
} sc_nearest;
void sc_kd_tree_search(sc_kd_tree *tree, const sc_point *own, sc_nearest *best);

#endif
