#include "aot/passes/lifetimes.h"

// A clock reads 2i as the node at place i of its path starts, and 2i + 1 as it ends. What
// a graph doesn't use ends at 0 there, and starts at UNUSED.
#define UNUSED UINT32_MAX
#define AFTER_ALL (UINT32_MAX - 1)

typedef struct {
    uint32_t length, previous; // of the best path to it; `previous` is one more than a node, or 0
    uint32_t place;            // on this clock's path, or 0
    uint32_t start, end;       // it starts no earlier, and ends no later
    bool was_on_a_path;
} Reading;

// Takes the path with the most nodes that no earlier one had.
static void choose_path(const Graph *graph, Reading *nodes) {
    size_t last = 0;
    for (size_t node = 0, e = 0; node < graph->node_count; node++) {
        Reading best = {.was_on_a_path = nodes[node].was_on_a_path};
        for (; e < graph->edge_count && graph->edges[e].to == node; e++) {
            const Edge edge = graph->edges[e];
            if (edge.kind != EDGE_PLAIN || nodes[edge.from].length < best.length) continue;
            best.length = nodes[edge.from].length;
            best.previous = edge.from + 1;
        }
        best.length += !best.was_on_a_path;
        nodes[node] = best;
        if (best.length >= nodes[last].length) last = node;
    }
    uint32_t place = (uint32_t)graph->node_count;
    for (size_t next = last + 1; next; next = nodes[next - 1].previous) {
        nodes[next - 1].place = place--;
        nodes[next - 1].was_on_a_path = true;
    }
}

static void read_clock(const Graph *graph, Reading *nodes) {
    for (Reading *node = nodes; node < nodes + graph->node_count; node++) {
        node->start = 2 * node->place;
        node->end = node->place ? 2 * node->place + 1 : AFTER_ALL;
    }
    for (size_t e = 0; e < graph->edge_count; e++) {
        const Reading *from = &nodes[graph->edges[e].from];
        Reading *to = &nodes[graph->edges[e].to];
        const uint32_t passed = from->place ? from->end : from->start;
        if (graph->edges[e].kind == EDGE_PLAIN && passed > to->start) to->start = passed;
    }
    for (size_t e = graph->edge_count; e-- > 0;) {
        const Reading *to = &nodes[graph->edges[e].to];
        Reading *from = &nodes[graph->edges[e].from];
        const uint32_t ahead = to->place ? to->start : to->end;
        if (graph->edges[e].kind == EDGE_PLAIN && ahead < from->end) from->end = ahead;
    }
}

static void note_clock(const Accesses *accesses, const Reading *nodes, size_t clock, size_t count,
                       Lifetime *lifetimes) {
    for (size_t i = 0; i < accesses->count; i++) {
        const Access access = accesses->items[i];
        if (access.resource >= count || !lifetimes[access.resource].start) continue;
        uint32_t *start = &lifetimes[access.resource].start[clock],
                 *end = &lifetimes[access.resource].end[clock];
        if (nodes[access.node].start < *start) *start = nodes[access.node].start;
        if (nodes[access.node].end > *end) *end = nodes[access.node].end;
    }
}

Status lifetimes_find(Pool *pool, const Graph *graphs, const Accesses *accesses, size_t graph_count,
                      const uint64_t *bytes, size_t count, Lifetime **lifetimes) {
    NEW(pool, *lifetimes, count);
    for (size_t i = 0; i < count; i++) {
        if (!bytes[i]) continue;
        Lifetime *lifetime = &(*lifetimes)[i];
        NEED(lifetime->end = moment_of_nothing(pool, graph_count));
        NEED(lifetime->start = moment_of_nothing(pool, graph_count));
        for (size_t c = 0; c < graph_count * CLOCKS_PER_GRAPH; c++) lifetime->start[c] = UNUSED;
    }
    for (size_t g = 0; g < graph_count; g++) {
        Reading *nodes;
        NEW(pool, nodes, graphs[g].node_count);
        for (size_t c = 0; c < CLOCKS_PER_GRAPH; c++) {
            choose_path(&graphs[g], nodes);
            read_clock(&graphs[g], nodes);
            note_clock(&accesses[g], nodes, g * CLOCKS_PER_GRAPH + c, count, *lifetimes);
        }
    }
    return STATUS_OK;
}

Moment moment_of_nothing(Pool *pool, size_t graph_count) {
    return pool_alloc(pool, graph_count * CLOCKS_PER_GRAPH, sizeof(uint32_t));
}

bool moment_precedes(const uint32_t *end, const uint32_t *start, size_t graph_count) {
    for (size_t g = 0; g < graph_count; g++) {
        bool is_known = false;
        for (size_t c = g * CLOCKS_PER_GRAPH; c < (g + 1) * CLOCKS_PER_GRAPH; c++)
            is_known |= end[c] <= start[c];
        if (!is_known) return false;
    }
    return true;
}

void moment_join(Moment end, const uint32_t *other, size_t graph_count) {
    for (size_t c = 0; c < graph_count * CLOCKS_PER_GRAPH; c++)
        if (other[c] > end[c]) end[c] = other[c];
}
