#include "runtime/blocks.h"

#include "bundle/collective.h"

const char *const graph_mode_names[GRAPHS_COUNT + 1] = {
    [GRAPHS_WHOLE] = "whole", [GRAPHS_BLOCK] = "block", [GRAPHS_OFF] = "off"};

Status blocks_split(Pool *pool, const Graph *graph, const uint32_t *positions,
                    size_t position_count, Block **blocks, size_t *count) {
    LOCAL_POOL(brief);
    bool *is_end;
    NEW(&brief, is_end, graph->node_count + 1);
    is_end[graph->node_count] = true;
    for (size_t i = 0; i < position_count; i++) is_end[positions[i]] = true;
    for (size_t i = 0; i < graph->stop_count; i++) is_end[graph->stops[i].position] = true;
    *blocks = NULL;
    *count = 0;
    for (uint32_t first = 0, end = 1; end <= graph->node_count; end++) {
        if (!is_end[end]) continue;
        APPEND(pool, *blocks, *count, (Block){"", first, end - first});
        first = end;
    }
    return STATUS_OK;
}

Status blocks_cover(Pool *pool, const Plan *plan, const Graph *graph, GraphMode mode,
                    Block **blocks, size_t *count) {
    if (graph->stop_count) return blocks_split(pool, graph, NULL, 0, blocks, count);
    // Between two blocks of a recording, another bundle could take the scratch that they share.
    const bool is_split = mode != GRAPHS_WHOLE && !plan_region(plan, REGION_SCRATCH);
    uint32_t covered = 0;
    *blocks = NULL;
    *count = 0;
    for (size_t i = 0; is_split && i < graph->block_count; i++) {
        const Block *block = &graph->blocks[i];
        // A collective right before a block goes with it, so that its compute can hide it.
        uint32_t first = block->first;
        while (first > covered && (graph->nodes[first - 1].kind == NODE_EMPTY ||
                                   node_is_collective(&graph->nodes[first - 1])))
            first--;
        if (first > covered) APPEND(pool, *blocks, *count, (Block){"", covered, first - covered});
        covered = block->first + block->count;
        APPEND(pool, *blocks, *count, (Block){block->name, first, covered - first});
    }
    if (covered < graph->node_count)
        APPEND(pool, *blocks, *count, (Block){"", covered, (uint32_t)graph->node_count - covered});
    return STATUS_OK;
}

size_t first_edge_to(const Graph *graph, size_t node) {
    size_t low = 0, high = graph->edge_count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (graph->edges[middle].to < node)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
