// A lane is the collectives that run one after another. Each group has its own, and all collectives
// that have no group share lane 0, since two communicators' names may stand for one communicator.
// Different lanes can overlap; runtime/collective_graph.h says why they can't deadlock.
#pragma once

#include "bundle/collective.h"

enum { LANES_MAX = RANK_GROUPS_MAX + 1 };

// The groups that have been met so far. Item i has lane i + 1. A zeroed one has none.
typedef struct {
    struct {
        const char *communicator;
        RankGroup group;
    } items[RANK_GROUPS_MAX];
    size_t count;
} PlanLanes;

// Finds or adds the collective's lane, which then points at its names. Fails, in words for a user,
// if there are too many groups or if two have one name.
Status lane_of(PlanLanes *lanes, const Collective *collective, uint32_t *lane);

// Checks that edges put each lane's collectives in one order. The edges must be valid. `lanes` is
// carried from one graph of a plan to the next, and points into the pool.
Status lanes_check_order(Pool *pool, PlanLanes *lanes, const Graph *graph);
