/* Collectives between threads. Values travel hop by hop, and round at each hop, as they do between GPUs.
 * Every member of a group must make the same calls in the same order, on contiguous matrices. */
#ifndef SC_LAB_ENGINE_COLLECTIVES_H
#define SC_LAB_ENGINE_COLLECTIVES_H

#include "base/arena.h"
#include "lab/engine/matrix.h"

/* A ring's order of addition depends on the element. A tree adds neighbours, then neighbouring pairs.
 * A chain adds ranks 0, 1, 2 and so on. */
typedef enum { SC_ROUTE_RING, SC_ROUTE_TREE, SC_ROUTE_CHAIN } sc_route;

typedef struct sc_group sc_group;

typedef struct {
    sc_group *group;
    int index, size;
    sc_route route;
} sc_member;

/* With `spin`, a member that waits keeps its core for a moment: right when each has a core of its own. */
sc_group *sc_group_create(sc_arena *arena, int size, bool spin);

/* Each partial sum is rounded to `wire`. Every member gets the same bits. */
void sc_all_reduce(const sc_member *member, sc_mat values, sc_dtype wire);
void sc_all_reduce_largest(const sc_member *member, sc_mat values);
/* Member i owns block i of the flat values. The other blocks are spoiled by the first, filled by the second.
 */
void sc_reduce_scatter(const sc_member *member, sc_mat values, sc_dtype wire);
void sc_all_gather(const sc_member *member, sc_mat values);

#endif
