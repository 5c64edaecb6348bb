#include "runtime/collectives.h"

#include <string.h>

#include "runtime/capture.h"
#include "runtime/watchdog.h"

static Status check_one(Pool *pool, const Device *device, const Communicators *communicators,
                        const Node *node, uint32_t *used) {
    Collective collective;
    TRY(collective_from_node(pool, node, &collective));
    const char *name = collective.communicator;
    const Communicator *communicator = communicators_find(communicators, name);
    if (!communicator && !communicators->is_alone)
        return FAILURE(STATUS_INVALID,
                       "it has collectives on '%s', and was given no communicator of that name; "
                       "give one to megaaot_request_communicator (or `megaaot run --id-file FILE "
                       "--communicator %s`)",
                       name, name);
    const uint32_t size = communicator ? (uint32_t)communicator->size : 1;
    if (collective.ranks && collective.ranks != size)
        return FAILURE(STATUS_INVALID,
                       "it is for %u ranks in '%s', and there are %u; start that many, or build it "
                       "with %s" SIZE_DIM_SUFFIX "=%u",
                       collective.ranks, name, size, name, size);
    if (collective.root >= size)
        return FAILURE(STATUS_INVALID, "it broadcasts from rank %u, and '%s' has only %u",
                       collective.root, name, size);
    if (size > 1 && communicator->device.context != device->context)
        return FAILURE(STATUS_INVALID, "the communicator '%s' was made in another CUDA context",
                       name);
    for (size_t i = 0; i < communicators->count; i++)
        if (strcmp(communicators->items[i].name, name) == 0) *used |= 1U << i;
    return STATUS_OK;
}

Status collectives_check(const Device *device, const Communicators *communicators,
                         const Graph *graph, const Block *block, bool *has_any, uint32_t *used) {
    Pool pool = {0};
    Status status = STATUS_OK;
    *has_any = false;
    *used = 0;
    for (size_t i = block->first; i < block->first + block->count && !status; i++) {
        if (!node_is_collective(&graph->nodes[i])) continue;
        *has_any = true;
        status = check_one(&pool, device, communicators, &graph->nodes[i], used);
    }
    pool_free(&pool);
    return status;
}

static int call_nccl(const Communicator *communicator, const Memory *memory,
                     const Collective *collective, CUstream stream) {
    static const int types[TYPE_COUNT] = {
        [TYPE_I8] = NCCL_I8,   [TYPE_U8] = NCCL_U8,    [TYPE_I32] = NCCL_I32, [TYPE_U32] = NCCL_U32,
        [TYPE_I64] = NCCL_I64, [TYPE_U64] = NCCL_U64,  [TYPE_F16] = NCCL_F16, [TYPE_F32] = NCCL_F32,
        [TYPE_F64] = NCCL_F64, [TYPE_BF16] = NCCL_BF16};
    static const int reductions[REDUCTION_COUNT] = {[REDUCE_SUM] = NCCL_SUM,
                                                    [REDUCE_AVERAGE] = NCCL_AVERAGE,
                                                    [REDUCE_MIN] = NCCL_MIN,
                                                    [REDUCE_MAX] = NCCL_MAX,
                                                    [REDUCE_PRODUCT] = NCCL_PRODUCT};
    const Nccl *nccl = &communicator->nccl;
    NcclComm comm = communicator->data.comm;
    const void *from = (void *)memory_address(memory, collective->from);
    void *to = (void *)memory_address(memory, collective->to);
    const int type = types[collective->type], reduction = reductions[collective->reduction];
    // What is only moved goes as bytes, so that it can be of any type.
    const size_t count = collective->count, bytes = count * type_size(collective->type);
    switch (collective->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return nccl->ncclAllReduce(from, to, count, type, reduction, comm, stream);
    case COLLECTIVE_REDUCE_SCATTER:
        return nccl->ncclReduceScatter(from, to, count, type, reduction, comm, stream);
    case COLLECTIVE_ALL_GATHER: return nccl->ncclAllGather(from, to, bytes, NCCL_U8, comm, stream);
    default:
        return nccl->ncclBroadcast(from, to, bytes, NCCL_U8, (int)collective->root, comm, stream);
    }
}

Status collective_run(Communicator *communicator, const Memory *memory,
                      const Collective *collective, const char *what, CUstream stream) {
    TRY(communicator_begin_call(communicator));
    const int result = call_nccl(communicator, memory, collective, stream);
    return communicator_end_call(communicator, &communicator->data, result, what);
}

// The last nodes of one captured collective.
typedef struct {
    size_t node; // within the block
    const CUgraphNode *items;
    size_t count;
} Tail;

// One capture takes all of a graph's collectives. NCCL then orders what it adds for the host (its
// network's work) as it does for any captured stream, which separate captures would not get.
typedef struct {
    Pool *pool;
    const Linkage *linkage;
    CaptureStream capture;
    Tail *tails;
    size_t tail_count;
} Session;

static Status capture(Session *session, Communicator *communicator, const Collective *collective,
                      size_t index, CUgraphNode *entry) {
    const Driver *driver = &session->linkage->device->driver;
    TRY(capture_stream_begin(&session->capture));
    TRY(CUDA(driver, cuGraphAddEmptyNode, entry, session->capture.built, NULL, 0));
    TRY(CUDA(driver, cuStreamUpdateCaptureDependencies, session->capture.stream, entry, NULL, 1,
             CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
    TRY(collective_run(communicator, session->linkage->memory, collective, "NCCL's capture",
                       session->capture.stream));
    CUstreamCaptureStatus state;
    const CUgraphEdgeData *unused; // an edge from a tail is made plain, which implies any other
    Tail tail = {.node = index};
    TRY(CUDA(driver, cuStreamGetCaptureInfo, session->capture.stream, &state, NULL, NULL,
             &tail.items, &unused, &tail.count));
    NEED(tail.items =
             pool_copy(session->pool, (const void *)tail.items, tail.count * sizeof *tail.items));
    APPEND(session->pool, session->tails, session->tail_count, tail);
    return STATUS_OK;
}

Communicator *collective_peers(const Linkage *linkage, const Collective *collective) {
    Communicator *found = communicators_find(linkage->communicators, collective->communicator);
    return found && found->size > 1 ? found : NULL;
}

static Status capture_all(Session *session, const Graph *graph, const Block *block,
                          CUgraphNode *entries) {
    for (size_t i = 0; i < block->count; i++) {
        const Node *node = &graph->nodes[block->first + i];
        if (!node_is_collective(node)) continue;
        Collective collective;
        TRY(collective_from_node(session->pool, node, &collective));
        Communicator *communicator = collective_peers(session->linkage, &collective);
        const Status status =
            communicator ? capture(session, communicator, &collective, i, &entries[i]) : STATUS_OK;
        if (status)
            failure_prefix("node %zu, %s: ", block->first + i,
                           collective_show(session->pool, &collective));
        TRY(status);
    }
    return STATUS_OK;
}

Status collectives_add(Pool *pool, const Linkage *linkage, const Graph *graph, const Block *block,
                       CUgraph built, CUgraphNode *entries, CUgraphNode *exits) {
    const Driver *driver = &linkage->device->driver;
    Session session = {
        .pool = pool, .linkage = linkage, .capture = {.driver = driver, .built = built}};
    Status status =
        capture_stream_end(&session.capture, capture_all(&session, graph, block, entries));
    for (size_t i = 0; i < session.tail_count && !status; i++) {
        const Tail *tail = &session.tails[i];
        status =
            CUDA(driver, cuGraphAddEmptyNode, &exits[tail->node], built, tail->items, tail->count);
    }
    return status;
}

Status collective_alone(Pool *pool, const Linkage *linkage, const Node *node, Node *alone) {
    Collective collective;
    TRY(collective_from_node(pool, node, &collective));
    const uint64_t bytes = collective_to_bytes(&collective);
    *alone = (Node){.kind = NODE_EMPTY};
    if (memory_address(linkage->memory, collective.from) !=
        memory_address(linkage->memory, collective.to))
        *alone =
            (Node){.kind = NODE_COPY,
                   .copy = {{collective.to, bytes, 1}, {collective.from, bytes, 1}, bytes, 1, 1}};
    return STATUS_OK;
}
