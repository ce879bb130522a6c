#include "tensor/nearest.h"

#include <math.h>

#include "base/hash.h"

enum { LEAF_POINTS = 8, AHEAD = 32, AT_ONCE = 6 };
_Static_assert(SC_POINT_VALUES % AT_ONCE == 0, "a distance is summed in whole groups");
#define SUM_SLACK                                                                                            \
    1.001 /* a distance is summed in floats, and a point at the very border must still be seen */

struct sc_kd_tree {
    sc_arena *arena;
    const sc_point **points;
    size_t count;
    int axis;
    float border;
    sc_kd_tree *sides; /* those below the border, and the rest; NULL until a search has come here */
};

float sc_distance2(const sc_point *a, const sc_point *b, float enough) {
    float sum = 0;
    for (int first = 0; first < SC_POINT_VALUES && sum <= enough; first += AT_ONCE)
        for (int j = first; j < first + AT_ONCE; j++) sum += (a->at[j] - b->at[j]) * (a->at[j] - b->at[j]);
    return sum;
}

sc_kd_tree *sc_kd_tree_of(sc_arena *arena, const sc_point *points, int64_t count) {
    sc_kd_tree *tree = SC_NEW(arena, sc_kd_tree, 1);
    *tree = (sc_kd_tree){arena, SC_NEW(arena, const sc_point *, count), (size_t)count};
    for (int64_t i = 0; i < count; i++) tree->points[i] = &points[i];
    return tree;
}

/* Cuts between two points picked by chance, where they differ most. If all are equal, only the first stays.
 */
static void split(sc_kd_tree *tree) {
    const sc_point **points = tree->points;
    size_t count = tree->count, below = 0, pick = sc_mix(count) % count;
    const sc_point *a = points[sc_mix(pick + 1) % count], *b = a;
    for (size_t i = 0; i < count && sc_distance2(a, b, 0) == 0; i++) b = points[(pick + i) % count];
    if (sc_distance2(a, b, 0) == 0) {
        for (tree->count = 1; count--;) points[0] = SC_MIN(points[0], points[count]);
        return;
    }
    int axis = 0;
    for (int j = 0; j < SC_POINT_VALUES; j++)
        if (fabsf(a->at[j] - b->at[j]) > fabsf(a->at[axis] - b->at[axis])) axis = j;
    float border =
        fmaxf((a->at[axis] + b->at[axis]) / 2, nextafterf(fminf(a->at[axis], b->at[axis]), INFINITY));
    for (size_t i = 0; i < count; i++) {
        const sc_point *point = points[i];
        if (i + AHEAD < count) __builtin_prefetch(&points[i + AHEAD]->at[axis]);
        points[i] = points[below];
        points[below] = point;
        below += point->at[axis] < border;
    }
    *tree = (sc_kd_tree){tree->arena, points, count, axis, border, SC_NEW(tree->arena, sc_kd_tree, 2)};
    tree->sides[0] = (sc_kd_tree){tree->arena, points, below};
    tree->sides[1] = (sc_kd_tree){tree->arena, points + below, count - below};
}

/* `outside` is how far `own` lies outside the tree's cell, squared: on each axis, and in all. */
static void search(sc_kd_tree *tree, const sc_point *own, float *outside, double in_all, sc_nearest *best) {
    if (!tree->sides && tree->count > LEAF_POINTS) split(tree);
    if (tree->sides) {
        float gap = own->at[tree->axis] - tree->border, before = outside[tree->axis];
        search(&tree->sides[gap >= 0], own, outside, in_all, best);
        outside[tree->axis] = gap * gap;
        in_all += (double)outside[tree->axis] - before;
        if (in_all <= SUM_SLACK * best->distance2) search(&tree->sides[gap < 0], own, outside, in_all, best);
        outside[tree->axis] = before;
        return;
    }
    for (size_t i = 0; i < tree->count; i++, best->compared++) {
        const sc_point *point = tree->points[i];
        float distance2 = sc_distance2(own, point, best->distance2);
        if (distance2 < best->distance2 ||
            (distance2 == best->distance2 && best->point && point < best->point))
            *best = (sc_nearest){point, distance2, best->compared};
    }
}

void sc_kd_tree_search(sc_kd_tree *tree, const sc_point *own, sc_nearest *best) {
    search(tree, own, (float[SC_POINT_VALUES]){0}, 0, best);
}
