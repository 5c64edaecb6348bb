#include "aot/passes/marks.h"

#include "bundle/collective.h"

static Status add_blocks(Pool *pool, const NodeMark *marks, Graph *graph) {
    const char *open = NULL;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const Node *node = &graph->nodes[i];
        if (!marks[i].block && (node->kind == NODE_EMPTY || node_is_collective(node))) continue;
        if (marks[i].block && marks[i].block != open)
            APPEND(pool, graph->blocks, graph->block_count, (Block){marks[i].block, i, 0});
        open = marks[i].block;
        if (!open) continue;
        Block *block = &graph->blocks[graph->block_count - 1];
        block->count = i + 1 - block->first;
    }
    return STATUS_OK;
}

Status marks_apply(Pool *pool, const NodeMark *marks, size_t count, const uint32_t *numbers,
                   Graph *graph) {
    NodeMark *moved;
    NEW(pool, moved, graph->node_count);
    for (size_t i = 0; i < count; i++) moved[numbers ? numbers[i] : i] = marks[i];
    for (size_t e = graph->edge_count; e-- > 0;) {
        Edge *edge = &graph->edges[e];
        if (!moved[edge->to].is_programmatic || graph->nodes[edge->from].kind != NODE_KERNEL)
            continue;
        edge->kind = EDGE_PROGRAMMATIC;
        moved[edge->to].is_programmatic = false;
    }
    return add_blocks(pool, moved, graph);
}
