#include "aot/record/capture/order.h"

#include <stdlib.h>
#include <string.h>

static int by_ends(const void *left, const void *right) {
    const Edge *a = left, *b = right;
    if (a->to != b->to) return a->to < b->to ? -1 : 1;
    return a->from != b->from ? (a->from < b->from ? -1 : 1) : (int)a->kind - (int)b->kind;
}

static Status order_nodes(Pool *pool, Graph *graph, uint32_t *place) {
    size_t *next_edge; // into each node, of those not yet followed
    uint32_t *stack, placed = 0;
    NEW(pool, next_edge, graph->node_count);
    NEW(pool, stack, graph->node_count);
    qsort(graph->edges, graph->edge_count, sizeof(Edge), by_ends);
    for (size_t e = graph->edge_count; e-- > 0;) next_edge[graph->edges[e].to] = e;
    memset(place, 0xff, graph->node_count * sizeof *place);
    for (uint32_t root = 0; root < graph->node_count; root++) {
        size_t depth = 0;
        if (place[root] == UINT32_MAX) stack[depth++] = root;
        while (depth) {
            const uint32_t node = stack[depth - 1];
            const size_t e = next_edge[node]++;
            if (e >= graph->edge_count || graph->edges[e].to != node)
                place[stack[--depth]] = placed++;
            else if (place[graph->edges[e].from] != UINT32_MAX)
                continue;
            else if (depth == graph->node_count)
                return FAILURE(STATUS_INVALID, "its edges form a cycle");
            else
                stack[depth++] = graph->edges[e].from;
        }
    }
    return STATUS_OK;
}

static void renumber_edges(Graph *graph, const uint32_t *place) {
    for (size_t e = 0; e < graph->edge_count; e++)
        graph->edges[e] =
            (Edge){place[graph->edges[e].from], place[graph->edges[e].to], graph->edges[e].kind};
    qsort(graph->edges, graph->edge_count, sizeof(Edge), by_ends);
    // Two edges between one pair become a plain one, which implies any other.
    size_t kept = 0;
    for (size_t e = 0; e < graph->edge_count; e++) {
        if (kept && graph->edges[kept - 1].from == graph->edges[e].from &&
            graph->edges[kept - 1].to == graph->edges[e].to)
            graph->edges[kept - 1].kind = EDGE_PLAIN;
        else
            graph->edges[kept++] = graph->edges[e];
    }
    graph->edge_count = kept;
}

Status graph_order(Pool *pool, Graph *graph, uint32_t **place) {
    NEW(pool, *place, graph->node_count);
    TRY(order_nodes(pool, graph, *place));
    renumber_edges(graph, *place);
    return STATUS_OK;
}
