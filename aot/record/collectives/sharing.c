#include "aot/record/collectives/sharing.h"

#include "bundle/collective.h"

// An all-reduce or a broadcast over all ranks is what replicas of one model make.
static bool is_for_shards(const Collective *collective) {
    return collective->group.name ||
           (collective->kind != COLLECTIVE_ALL_REDUCE && collective->kind != COLLECTIVE_BROADCAST);
}

static Status check_node(const Node *node, const Identity *identity) {
    LOCAL_POOL(pool);
    Collective collective;
    TRY(collective_from_node(&pool, node, &collective));
    const char *dim = pool_format(&pool, "%s" RANK_DIM_SUFFIX, collective.communicator);
    NEED(dim);
    const Field *field = identity_field(identity, dim);
    if (!is_for_shards(&collective) || (field && field->kind == FIELD_DIM)) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "the step is sharded (%s), and nothing can see whether its kernels hold this "
                   "rank's offsets; set the dim %s, so that each rank has its own recording, or "
                   "call megaaot_record_for_any_rank if the key has all that differs between ranks",
                   collective_names[collective.kind], dim);
}

Status sharing_require_rank(const Plan *plan, const Identity *identity) {
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++)
        for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
            if (node_is_collective(node)) TRY(check_node(node, identity));
    return STATUS_OK;
}
