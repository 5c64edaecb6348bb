// Puts collectives where a graph has marks.
#include <string.h>

#include "aot/record/capture/order.h"
#include "aot/record/collectives/marks.h"
#include "bundle/lanes.h"

typedef struct {
    Pool *pool;
    const Marks *marks;
    Graph *graph;
    const Mark **mark_at; // for each node, or NULL
    uint32_t *node_of;    // for each mark, or ABSENT if it is another graph's
    Edge *edges;          // the new ones
    size_t edge_count;
} Splice;

#define ABSENT UINT32_MAX

static Status find_marks(Splice *splice, bool *has_any) {
    const Marks *marks = splice->marks;
    NEW(splice->pool, splice->mark_at, splice->graph->node_count);
    NEW(splice->pool, splice->node_of, marks->count);
    memset(splice->node_of, 0xff, marks->count * sizeof *splice->node_of);
    for (uint32_t i = 0; i < splice->graph->node_count; i++) {
        const Node *node = &splice->graph->nodes[i];
        if (node->kind != NODE_MEMSET || node->memset.to.offset != marks->word) continue;
        const uint32_t index = node->memset.value - 1;
        if (index >= marks->count || splice->node_of[index] != ABSENT)
            return FAILURE(STATUS_INVALID, "node %u is a mark that was changed or copied", i);
        splice->mark_at[i] = &marks->items[index];
        splice->node_of[index] = i;
        *has_any = true;
    }
    return STATUS_OK;
}

static Status add_edge(Splice *splice, uint32_t from, uint32_t to, uint32_t kind) {
    APPEND(splice->pool, splice->edges, splice->edge_count, (Edge){from, to, kind});
    return STATUS_OK;
}

// Makes each node that followed a MARK_BESIDE depend on the mark's predecessors instead, so that it
// runs beside the collective. A mark made its neighbours wait in full, so every edge that
// touched one becomes a plain one.
static Status bypass_collectives(Splice *splice) {
    const Graph *graph = splice->graph;
    size_t *first_into, next = 0; // each node's first new edge
    NEW(splice->pool, first_into, graph->node_count);
    for (uint32_t to = 0; to < graph->node_count; to++) {
        first_into[to] = splice->edge_count;
        for (; next < graph->edge_count && graph->edges[next].to == to; next++) {
            const Edge edge = graph->edges[next];
            const Mark *mark = splice->mark_at[edge.from];
            if (!mark || mark->kind != MARK_BESIDE) {
                TRY(add_edge(splice, edge.from, to,
                             mark || splice->mark_at[to] ? EDGE_PLAIN : edge.kind));
                continue;
            }
            for (size_t e = first_into[edge.from]; splice->edges && e < first_into[edge.from + 1];
                 e++)
                TRY(add_edge(splice, splice->edges[e].from, to, EDGE_PLAIN));
        }
    }
    return STATUS_OK;
}

// A collective follows the last one in its lane, and a join the last in every lane. Marks were made
// in an order that the graph's edges agree with, so this can't close a cycle.
static Status replace_marks(Splice *splice, Text *note) {
    PlanLanes lanes = {0};
    uint32_t last[LANES_MAX];
    memset(last, 0xff, sizeof last);
    for (size_t i = 0, count = 0; i < splice->marks->count; i++) {
        const Mark *mark = &splice->marks->items[i];
        const uint32_t node = splice->node_of[i];
        uint32_t own = 0;
        if (node == ABSENT) continue;
        if (mark->kind != MARK_JOIN) TRY(lane_of(&lanes, &mark->collective, &own));
        for (uint32_t lane = 0; lane <= lanes.count; lane++)
            if (last[lane] != ABSENT && (lane == own || mark->kind == MARK_JOIN))
                TRY(add_edge(splice, last[lane], node, EDGE_PLAIN));
        splice->graph->nodes[node] = (Node){.kind = NODE_EMPTY};
        if (mark->kind == MARK_JOIN) continue;
        TRY(collective_to_node(splice->pool, &mark->collective, &splice->graph->nodes[node]));
        text_format(note, "collective %zu of %s holds: %s\n", count++, splice->graph->name,
                    mark->contents);
        last[own] = node;
    }
    return STATUS_OK;
}

static Status reorder(Pool *pool, Graph *graph) {
    uint32_t *place;
    Node *nodes;
    TRY(graph_order(pool, graph, &place));
    NEW(pool, nodes, graph->node_count);
    for (size_t i = 0; i < graph->node_count; i++) nodes[place[i]] = graph->nodes[i];
    graph->nodes = nodes;
    return STATUS_OK;
}

Status marks_splice(const Marks *marks, Pool *pool, Plan *plan) {
    Splice splice = {.pool = pool, .marks = marks, .graph = &plan->graphs[plan->graph_count - 1]};
    Text text = {.pool = pool};
    Note note = {.name = COLLECTIVES_NOTE};
    bool has_any = false;
    if (marks->count) TRY(find_marks(&splice, &has_any));
    if (!has_any) return STATUS_OK;
    TRY(bypass_collectives(&splice));
    TRY(replace_marks(&splice, &text));
    TRY(text_to_string(&text, &note.text));
    APPEND(pool, plan->notes, plan->note_count, note);
    splice.graph->edge_count = splice.edge_count;
    if (splice.edges) splice.graph->edges = splice.edges;
    return reorder(pool, splice.graph);
}
