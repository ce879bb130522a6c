#include "lab/engine/collectives.h"

#include <pthread.h>
#include <stdatomic.h>

enum { SPINS = 100000 };

struct sc_group {
    pthread_mutex_t lock;
    pthread_cond_t released;
    atomic_uint generation;
    int waiting, spins;
    sc_mat *offered; /* each member's values, during a collective */
};

static void destroy_group(void *context) {
    sc_group *group = context;
    pthread_cond_destroy(&group->released);
    pthread_mutex_destroy(&group->lock);
}

sc_group *sc_group_create(sc_arena *arena, int size, bool spin) {
    sc_group *group = SC_NEW(arena, sc_group, 1);
    group->offered = SC_NEW(arena, sc_mat, size);
    group->spins = spin ? SPINS : 0;
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->released, NULL);
    sc_arena_defer(arena, destroy_group, group);
    return group;
}

static void barrier(const sc_member *member) {
    sc_group *group = member->group;
    pthread_mutex_lock(&group->lock);
    unsigned generation = group->generation;
    if (++group->waiting == member->size) {
        group->waiting = 0;
        group->generation++;
        pthread_cond_broadcast(&group->released);
    }
    pthread_mutex_unlock(&group->lock);
    for (int spin = 0; spin <= group->spins; spin++)
        if (group->generation != generation) return;
    pthread_mutex_lock(&group->lock);
    while (group->generation == generation) pthread_cond_wait(&group->released, &group->lock);
    pthread_mutex_unlock(&group->lock);
}

static void offer(const sc_member *member, sc_mat values) {
    member->group->offered[member->index] = sc_mat_flat(values);
    barrier(member);
}

static sc_mat offered(const sc_member *member, int index) { return member->group->offered[index]; }

static int around(const sc_member *member, int back) {
    return (member->index + 2 * member->size - back) % member->size;
}

typedef struct {
    bool largest;
    sc_dtype wire;
} reduction;

static void combine(sc_mat mine, sc_mat theirs, reduction how) {
    if (how.largest)
        sc_engine_kernels_for(mine.storage)->keep_larger(mine.data, theirs.data, mine.columns);
    else
        sc_mat_add(1, mine, theirs, how.wire);
}

/* Block i sets out from member i + 1, and has met every member when it reaches member i. */
static void ring_reduce(const sc_member *member, reduction how) {
    sc_mat mine = offered(member, member->index), previous = offered(member, around(member, 1));
    for (int hop = 1; hop < member->size; hop++) {
        int block = around(member, hop + 1);
        combine(sc_column_block(mine, block, member->size), sc_column_block(previous, block, member->size),
                how);
        barrier(member);
    }
}

static void ring_gather(const sc_member *member) {
    sc_mat mine = offered(member, member->index), previous = offered(member, around(member, 1));
    for (int hop = 1; hop < member->size; hop++) {
        int block = around(member, hop);
        sc_mat_copy(sc_column_block(mine, block, member->size),
                    sc_column_block(previous, block, member->size));
        barrier(member);
    }
}

static void copy_from(const sc_member *member, int source) {
    sc_mat_copy(offered(member, member->index), offered(member, source));
    barrier(member);
}

static void tree_all_reduce(const sc_member *member, reduction how) {
    for (int reach = 1; reach < member->size; reach *= 2) {
        if (member->index % (2 * reach) == 0 && member->index + reach < member->size)
            combine(offered(member, member->index), offered(member, member->index + reach), how);
        barrier(member);
    }
    copy_from(member, 0);
}

static void chain_all_reduce(const sc_member *member, reduction how) {
    for (int turn = 1; turn < member->size; turn++) {
        if (member->index == turn) combine(offered(member, turn), offered(member, turn - 1), how);
        barrier(member);
    }
    copy_from(member, member->size - 1);
}

static void reduce(const sc_member *member, sc_mat values, reduction how, bool everywhere) {
    if (member->size == 1) return;
    offer(member, values);
    switch (member->route) {
    case SC_ROUTE_TREE: tree_all_reduce(member, how); break;
    case SC_ROUTE_CHAIN: chain_all_reduce(member, how); break;
    case SC_ROUTE_RING:
        ring_reduce(member, how);
        if (everywhere) ring_gather(member);
    }
}

void sc_all_reduce(const sc_member *member, sc_mat values, sc_dtype wire) {
    reduce(member, values, (reduction){.wire = wire}, true);
}

void sc_all_reduce_largest(const sc_member *member, sc_mat values) {
    reduce(member, values, (reduction){.largest = true}, true);
}

void sc_reduce_scatter(const sc_member *member, sc_mat values, sc_dtype wire) {
    reduce(member, values, (reduction){.wire = wire}, false);
}

void sc_all_gather(const sc_member *member, sc_mat values) {
    if (member->size == 1) return;
    offer(member, values);
    ring_gather(member);
}
