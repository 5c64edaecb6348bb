#include "aot/passes/edges.h"

#include <stdlib.h>

// Keeps the pass linear. An edge that is left in by it is redundant, not wrong.
enum { SEARCH_MAX = 512 };

typedef struct {
    uint32_t *nodes;
    size_t count;
} Nodes;

typedef struct {
    Nodes writer;  // none or one
    Nodes readers; // since then
} Resource;

typedef struct {
    Graph *graph;
    size_t *first_edge; // into each node
    uint32_t *precedes; // one more than the node that each is known to precede
} Order;

static int later_first(const void *left, const void *right) {
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a < b) - (a > b);
}

static int by_source(const void *left, const void *right) {
    return later_first(&((const Edge *)right)->from, &((const Edge *)left)->from);
}

static void mark_ancestors(const Order *order, uint32_t start, uint32_t earliest, uint32_t node) {
    uint32_t queue[SEARCH_MAX] = {start};
    order->precedes[start] = node + 1;
    for (size_t next = 0, count = 1, looked = 0; next < count; next++) {
        for (size_t e = order->first_edge[queue[next]]; e < order->first_edge[queue[next] + 1];
             e++) {
            if (++looked == SEARCH_MAX) return;
            const uint32_t from = order->graph->edges[e].from;
            if (from < earliest || order->precedes[from] == node + 1) continue;
            order->precedes[from] = node + 1;
            queue[count++] = from;
        }
    }
}

static Status connect(Pool *pool, const Order *order, Nodes *before, uint32_t node) {
    Graph *graph = order->graph;
    if (before->count) qsort(before->nodes, before->count, sizeof *before->nodes, later_first);
    for (size_t i = 0; i < before->count; i++) {
        if (order->precedes[before->nodes[i]] == node + 1) continue;
        APPEND(pool, graph->edges, graph->edge_count, (Edge){before->nodes[i], node, EDGE_PLAIN});
        mark_ancestors(order, before->nodes[i], before->nodes[before->count - 1], node);
    }
    const size_t first = order->first_edge[node];
    if (graph->edge_count > first)
        qsort(graph->edges + first, graph->edge_count - first, sizeof(Edge), by_source);
    order->first_edge[node + 1] = graph->edge_count;
    return STATUS_OK;
}

static Status add_earlier(Pool *pool, const Nodes *from, uint32_t node, Nodes *to) {
    for (size_t i = 0; i < from->count; i++)
        if (from->nodes[i] != node) APPEND(pool, to->nodes, to->count, from->nodes[i]);
    return STATUS_OK;
}

static Status apply(Pool *pool, Access access, Resource *resource, Nodes *before) {
    TRY(add_earlier(pool, &resource->writer, access.node, before));
    if (access.writes) {
        TRY(add_earlier(pool, &resource->readers, access.node, before));
        resource->readers.count = resource->writer.count = 0;
    }
    Nodes *joins = access.writes ? &resource->writer : &resource->readers;
    APPEND(pool, joins->nodes, joins->count, access.node);
    return STATUS_OK;
}

Status edges_infer(Pool *pool, const Accesses *accesses, Graph *graph) {
    Order order = {.graph = graph};
    Resource *resources;
    Nodes before = {0};
    NEW(pool, resources, accesses->resource_count);
    NEW(pool, order.first_edge, graph->node_count + 1);
    NEW(pool, order.precedes, graph->node_count);
    size_t next = 0;
    for (uint32_t node = 0; node < graph->node_count; node++) {
        before.count = 0;
        for (; next < accesses->count && accesses->items[next].node == node; next++)
            TRY(apply(pool, accesses->items[next], &resources[accesses->items[next].resource],
                      &before));
        TRY(connect(pool, &order, &before, node));
    }
    return STATUS_OK;
}
