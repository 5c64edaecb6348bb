#include "runtime/collectives.h"

#include <string.h>

#include "bundle/lanes.h"
#include "runtime/communicator_state.h"
#include "runtime/groups.h"
#include "runtime/nccl_calls.h"

static Status check_size(const Collective *collective, uint32_t size) {
    const char *name = collective->communicator;
    const uint32_t wanted =
        collective->group.name ? collective->group.mesh_ranks : collective->ranks;
    if (wanted && wanted != size)
        return FAILURE(STATUS_INVALID,
                       "it is for %u ranks in '%s', and there are %u; start that many, or build it "
                       "with %s" SIZE_DIM_SUFFIX "=%u",
                       wanted, name, size, name, size);
    if (collective->root >= size)
        return FAILURE(STATUS_INVALID, "it broadcasts from rank %u, and '%s' has only %u",
                       collective->root, name, size);
    return STATUS_OK;
}

// A rank by itself only copies, and the loader has no kernel to multiply with.
static Status check_alone(const Collective *collective) {
    const Factor *factor = &collective->factor;
    if (!collective_has_factor(collective) || (!factor->is_on_device && factor->value == 1))
        return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "it has a premultiplied_sum over just one rank, where NCCL isn't used; for one "
                   "rank, multiply in a kernel and use a plain sum");
}

static bool is_by_itself(const Collective *collective, const Communicator *communicator) {
    return !communicator || communicator->size == 1 || collective->ranks == 1;
}

static Status check_one(const Device *device, const Communicators *communicators,
                        const Collective *collective) {
    const char *name = collective->communicator;
    const Communicator *communicator = communicators_find(communicators, name);
    if (!communicator && communicators->missing == MISSING_STANDS_IN) return STATUS_OK;
    if (!communicator && communicators->missing == MISSING_IS_REFUSED)
        return FAILURE(STATUS_INVALID,
                       "it has collectives on '%s', and was given no communicator of that name; "
                       "give one to megaaot_request_communicator (or `megaaot run --id-file FILE "
                       "--communicator %s`)",
                       name, name);
    TRY(check_size(collective, communicator ? (uint32_t)communicator->seen.size : 1));
    if (communicator && communicator->stands_in) return STATUS_OK;
    if (communicator && communicator->size > 1 && communicator->device.context != device->context)
        return FAILURE(STATUS_INVALID, "the communicator '%s' was made in another CUDA context",
                       name);
    return is_by_itself(collective, communicator) ? check_alone(collective)
                                                  : nccl_check_support(communicator, collective);
}

Status collectives_check(const Device *device, const Communicators *communicators,
                         const Graph *graph, const Block *block, bool *has_any, uint32_t *used) {
    *has_any = false;
    *used = 0;
    for (size_t i = block->first; i < block->first + block->count; i++) {
        if (!node_is_collective(&graph->nodes[i])) continue;
        LOCAL_POOL(pool);
        Collective collective;
        *has_any = true;
        TRY(collective_from_node(&pool, &graph->nodes[i], &collective));
        TRY(check_one(device, communicators, &collective));
        for (size_t k = 0; k < communicators->count; k++)
            if (strcmp(communicators->items[k].name, collective.communicator) == 0)
                *used |= 1U << k;
    }
    return STATUS_OK;
}

// A lane's collectives run one after another, so they share their staging memory.
typedef struct {
    Pool *pool;
    const Memory *memory;
    const Communicators *communicators;
    PlanLanes lanes;
    CUdeviceptr staging[LANES_MAX];
    uint64_t staged_bytes[LANES_MAX];
} Binder;

static Status make_addresses_live(const Memory *memory, Collective *collective) {
    LOCAL_POOL(pool);
    CollectiveBuffer *buffers;
    size_t count;
    TRY(collective_buffers(&pool, collective, &buffers, &count));
    for (size_t i = 0; i < count; i++)
        *buffers[i].address = LIVE_ADDRESS(memory_address(memory, *buffers[i].address));
    return STATUS_OK;
}

static Status bind_one(Binder *binder, const Node *node, LiveCollective *live) {
    Collective *collective = &live->collective;
    TRY(collective_from_node(binder->pool, node, collective));
    TRY(lane_of(&binder->lanes, collective, &live->lane));
    TRY(make_addresses_live(binder->memory, collective));
    Communicator *ranks = communicators_find(binder->communicators, collective->communicator);
    if (is_by_itself(collective, ranks))
        return stand_in_copies(binder->pool, collective, &live->route.before);
    live->peers = ranks;
    TRY(route_choose(binder->pool, binder->memory,
                     group_rank(&collective->group, (uint32_t)ranks->rank),
                     binder->staging[live->lane], collective, &live->route));
    if (live->route.staged_bytes > binder->staged_bytes[live->lane])
        binder->staged_bytes[live->lane] = live->route.staged_bytes;
    return STATUS_OK;
}

static Status bind_all(Binder *binder, const Plan *plan, Collectives *collectives) {
    NEW(binder->pool, collectives->at, plan->graph_count);
    for (size_t g = 0; g < plan->graph_count; g++) {
        const Graph *graph = &plan->graphs[g];
        for (size_t i = 0; i < graph->node_count; i++) {
            if (!node_is_collective(&graph->nodes[i])) continue;
            if (!collectives->at[g])
                NEED(collectives->at[g] = (LiveCollective **)pool_alloc(
                         binder->pool, graph->node_count, sizeof(LiveCollective *)));
            NEW(binder->pool, collectives->at[g][i], 1);
            TRY(bind_one(binder, &graph->nodes[i], collectives->at[g][i]));
        }
    }
    return STATUS_OK;
}

// If binding finds that staging memory is needed, it is done again with that.
Status collectives_prepare(Pool *pool, const Device *device, const Plan *plan, const Memory *memory,
                           const Communicators *communicators, Collectives *collectives) {
    Binder binder = {.pool = pool, .memory = memory, .communicators = communicators};
    uint64_t total = 0;
    TRY(bind_all(&binder, plan, collectives));
    for (size_t lane = 0; lane < LANES_MAX; lane++) {
        binder.staging[lane] = total;
        total += binder.staged_bytes[lane];
    }
    if (total == 0) return STATUS_OK;
    TRY(CUDA(&device->driver, cuMemAlloc, &collectives->staging, total));
    for (size_t lane = 0; lane < LANES_MAX; lane++) binder.staging[lane] += collectives->staging;
    return bind_all(&binder, plan, collectives);
}

Status collectives_join_groups(const Plan *plan, const Collectives *collectives) {
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        for (size_t i = 0; i < graph->node_count; i++) {
            LiveCollective *live = collective_at(collectives, plan, graph, i);
            if (live && live->peers)
                TRY(group_channel(live->peers, &live->collective.group, &live->channel));
        }
    }
    return STATUS_OK;
}

void collectives_free(const Device *device, Collectives *collectives) {
    if (collectives->staging) device->driver.cuMemFree(collectives->staging);
    *collectives = (Collectives){0};
}

LiveCollective *collective_at(const Collectives *collectives, const Plan *plan, const Graph *graph,
                              size_t node) {
    LiveCollective **nodes = collectives->at[graph - plan->graphs];
    return nodes ? nodes[node] : NULL;
}

bool collective_calls_nccl(const LiveCollective *live) {
    return live->peers &&
           (live->collective.kind != COLLECTIVE_SEND_RECEIVE || live->collective.message_count);
}

Status collective_queue(const Driver *driver, const LiveCollective *live, CUstream stream) {
    TRY(local_copies_queue(driver, &live->route.before, stream));
    if (collective_calls_nccl(live))
        TRY(nccl_call(live->peers, live->channel, &live->collective, "NCCL's launch", stream));
    return local_copies_queue(driver, &live->route.after, stream);
}
