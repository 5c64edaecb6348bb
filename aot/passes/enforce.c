#include "aot/passes/enforce.h"

// More branches than this meet in an empty node, so that edges stay in proportion to nodes.
enum { FRONTIER_MAX = 4 };

// Nodes are in their new numbers.
typedef struct {
    Pool *pool;
    Graph *graph;
    // Each node writes a resource of its own, and reads those of the nodes that it follows.
    Accesses follows;
    uint32_t *frontier; // the compute before the last cut that no other compute there follows
    size_t frontier_count;
    uint32_t *open; // the compute since then
    size_t open_count;
    bool *is_open, *is_followed;
    uint32_t launched, awaited; // one more than the last collective, or 0
} Enforcer;

static Status follow(Enforcer *enforcer, uint32_t earlier) {
    APPEND(enforcer->pool, enforcer->follows.items, enforcer->follows.count,
           (Access){(uint32_t)enforcer->graph->node_count, earlier, .writes = false});
    return STATUS_OK;
}

static Status add_node(Enforcer *enforcer, Node node) {
    const uint32_t number = (uint32_t)enforcer->graph->node_count++;
    enforcer->graph->nodes[number] = node;
    APPEND(enforcer->pool, enforcer->follows.items, enforcer->follows.count,
           (Access){number, number, .writes = true});
    return STATUS_OK;
}

static Status follow_frontier(Enforcer *enforcer) {
    for (size_t i = 0; i < enforcer->frontier_count; i++)
        TRY(follow(enforcer, enforcer->frontier[i]));
    return STATUS_OK;
}

static Status narrow_frontier(Enforcer *enforcer) {
    if (enforcer->frontier_count <= FRONTIER_MAX) return STATUS_OK;
    TRY(follow_frontier(enforcer));
    enforcer->frontier[0] = (uint32_t)enforcer->graph->node_count;
    enforcer->frontier_count = 1;
    return add_node(enforcer, (Node){.kind = NODE_EMPTY});
}

static void cut(Enforcer *enforcer) {
    if (enforcer->open_count) enforcer->frontier_count = 0;
    for (size_t i = 0; i < enforcer->open_count; i++) {
        const uint32_t node = enforcer->open[i];
        enforcer->is_open[node] = false;
        if (!enforcer->is_followed[node]) enforcer->frontier[enforcer->frontier_count++] = node;
    }
    enforcer->open_count = 0;
}

static Status add_slot(Enforcer *enforcer, const Timeline *timeline, uint32_t entry,
                       uint32_t *numbers) {
    const Slot *slot = &timeline->slots[entry];
    bool follows_cut = false;
    TRY(narrow_frontier(enforcer));
    for (size_t i = 0; i < slot->need_count; i++) {
        const Slot *need = &timeline->slots[slot->needs[i]];
        const uint32_t earlier = numbers[need->kind == SLOT_WAIT ? need->partner : slot->needs[i]];
        TRY(follow(enforcer, earlier));
        enforcer->is_followed[earlier] = true;
        follows_cut |= enforcer->is_open[earlier];
    }
    if (!follows_cut) TRY(follow_frontier(enforcer));
    const uint32_t number = numbers[entry] = (uint32_t)enforcer->graph->node_count;
    if (slot->kind == SLOT_LAUNCH) {
        if (enforcer->launched) TRY(follow(enforcer, enforcer->launched - 1));
        enforcer->launched = number + 1;
    } else {
        if (!follows_cut && enforcer->awaited) TRY(follow(enforcer, enforcer->awaited - 1));
        enforcer->open[enforcer->open_count++] = number;
        enforcer->is_open[number] = true;
    }
    return add_node(enforcer, timeline->workload.graph->nodes[entry]);
}

static Status renumber_accesses(Pool *pool, const Accesses *old, Enforced *enforced) {
    size_t *next; // for each node, where its next access goes
    NEW(pool, next, enforced->graph.node_count + 1);
    enforced->accesses = *old;
    NEW(pool, enforced->accesses.items, old->count);
    for (size_t i = 0; i < old->count; i++) next[enforced->numbers[old->items[i].node] + 1]++;
    for (size_t i = 0; i < enforced->graph.node_count; i++) next[i + 1] += next[i];
    for (size_t i = 0; i < old->count; i++) {
        Access access = old->items[i];
        access.node = enforced->numbers[access.node];
        enforced->accesses.items[next[access.node]++] = access;
    }
    return STATUS_OK;
}

Status timeline_enforce(Pool *pool, const Timeline *timeline, bool barriers, Enforced *enforced) {
    const Graph *old = timeline->workload.graph;
    const size_t most = old->node_count + old->node_count / FRONTIER_MAX;
    *enforced = (Enforced){.graph.name = old->name};
    Enforcer enforcer = {.pool = pool, .graph = &enforced->graph, .follows.resource_count = most};
    NEW(pool, enforced->graph.nodes, most);
    NEW(pool, enforced->numbers, old->node_count);
    NEW(pool, enforcer.frontier, most);
    NEW(pool, enforcer.open, most);
    NEW(pool, enforcer.is_open, most);
    NEW(pool, enforcer.is_followed, most);
    for (size_t p = 0; p < timeline->count; p++) {
        const Slot *slot = &timeline->slots[timeline->order[p]];
        if (barriers && slot->kind != SLOT_COMPUTE) cut(&enforcer);
        if (slot->kind != SLOT_WAIT)
            TRY(add_slot(&enforcer, timeline, timeline->order[p], enforced->numbers));
        else if (barriers && enforced->numbers[slot->partner] >= enforcer.awaited)
            enforcer.awaited = enforced->numbers[slot->partner] + 1;
    }
    TRY(edges_infer(pool, &enforcer.follows, &enforced->graph));
    return renumber_accesses(pool, timeline->workload.accesses, enforced);
}
