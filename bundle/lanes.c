#include "bundle/lanes.h"

#include <string.h>

Status lane_of(PlanLanes *lanes, const Collective *collective, uint32_t *lane) {
    const RankGroup *group = &collective->group;
    size_t index = 0;
    *lane = 0;
    if (!group->name) return STATUS_OK;
    while (index < lanes->count && strcmp(lanes->items[index].group.name, group->name) != 0)
        index++;
    if (index == RANK_GROUPS_MAX)
        return FAILURE(STATUS_INVALID,
                       "a bundle can have at most %d groups of ranks; give those with the same "
                       "ranks one name",
                       RANK_GROUPS_MAX);
    if (index == lanes->count) {
        lanes->items[index].communicator = collective->communicator;
        lanes->items[lanes->count++].group = *group;
    }
    if (!group_equal(&lanes->items[index].group, group) ||
        strcmp(lanes->items[index].communicator, collective->communicator) != 0)
        return FAILURE(STATUS_INVALID, "two different groups are named '%s'; rename one",
                       group->name);
    *lane = (uint32_t)index + 1;
    return STATUS_OK;
}

// For each node, `follows` gets one more than the lane's last collective that it is or depends on.
static Status check_lane(const Graph *graph, const uint8_t *lane_at, uint32_t lane,
                         size_t *follows) {
    size_t previous = 0, next_edge = 0;
    for (size_t i = 0; i < graph->node_count; i++) {
        follows[i] = 0;
        for (; next_edge < graph->edge_count && graph->edges[next_edge].to == i; next_edge++) {
            const uint32_t from = graph->edges[next_edge].from;
            if (follows[from] > follows[i]) follows[i] = follows[from];
        }
        if (lane_at[i] != lane) continue;
        if (follows[i] != previous)
            return FAILURE(STATUS_CORRUPT, "no edge orders the collectives at nodes %zu and %zu",
                           previous - 1, i);
        follows[i] = previous = i + 1;
    }
    return STATUS_OK;
}

Status lanes_check_order(Pool *pool, PlanLanes *lanes, const Graph *graph) {
    uint8_t *lane_at = NULL; // LANES_MAX for a node that is no collective
    size_t *follows;
    for (size_t i = 0; i < graph->node_count; i++) {
        if (!node_is_collective(&graph->nodes[i])) continue;
        if (!lane_at) {
            NEW(pool, lane_at, graph->node_count);
            memset(lane_at, LANES_MAX, graph->node_count);
        }
        Collective collective;
        uint32_t lane;
        TRY(collective_from_node(pool, &graph->nodes[i], &collective));
        TRY(lane_of(lanes, &collective, &lane));
        lane_at[i] = (uint8_t)lane;
    }
    if (!lane_at) return STATUS_OK;
    NEW(pool, follows, graph->node_count);
    for (uint32_t lane = 0; lane <= lanes->count; lane++)
        TRY(check_lane(graph, lane_at, lane, follows));
    return STATUS_OK;
}
