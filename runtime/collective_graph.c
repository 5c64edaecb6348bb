#include "runtime/collective_graph.h"

#include "runtime/capture.h"
#include "runtime/nccl_calls.h"

// NCCL orders its own captured kernels by their starts only from CUDA 12.9, and so does this.
enum { FIRST_DRIVER_TO_OVERLAP = 12090 };

typedef struct {
    CUgraphNode *items;
    size_t count;
} Nodes;

// One collective in the graph.
typedef struct Captured {
    const LiveCollective *live;
    size_t node;                     // within the block
    Nodes before_call, call, last;   // the last nodes before NCCL's, of NCCL's, and of all
    const struct Captured *overlaps; // NCCL's previous call, unless this waits for its end
} Captured;

// One capture takes all of a graph's collectives. NCCL then orders what it adds for the host (its
// network's work) as it does for any captured stream, which separate captures would not get.
typedef struct {
    Pool *pool;
    const Device *device;
    CaptureStream capture;
    Captured *items;
    size_t count;
} Session;

// An edge from one of them is made plain, which implies any other.
static Status note_last_nodes(const Session *session, Nodes *nodes) {
    CUstreamCaptureStatus state;
    const CUgraphNode *items;
    const CUgraphEdgeData *unused;
    TRY(CUDA(session->capture.driver, cuStreamGetCaptureInfo, session->capture.stream, &state, NULL,
             NULL, &items, &unused, &nodes->count));
    NEED(nodes->items = (CUgraphNode *)pool_copy(session->pool, (const void *)items,
                                                 nodes->count * sizeof *items));
    return STATUS_OK;
}

// `how` says whether these replace the nodes that the stream's next work waits for, or add to them.
static Status wait_for(const Session *session, Nodes nodes, unsigned how) {
    return CUDA(session->capture.driver, cuStreamUpdateCaptureDependencies, session->capture.stream,
                nodes.items, NULL, nodes.count, how);
}

static Status capture_call(Session *session, Captured *one) {
    const LiveCollective *live = one->live;
    const Captured *previous = one > session->items ? one - 1 : NULL;
    if (previous && previous->live->lane != live->lane &&
        session->device->driver_version >= FIRST_DRIVER_TO_OVERLAP)
        one->overlaps = previous;
    else if (previous)
        TRY(wait_for(session, previous->call, CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
    if (one->overlaps) TRY(note_last_nodes(session, &one->before_call));
    TRY(nccl_call(live->peers, live->channel, &live->collective, "NCCL's capture",
                  session->capture.stream));
    return note_last_nodes(session, &one->call);
}

static Status capture_one(Session *session, Captured *one, CUgraphNode *entry) {
    const Driver *driver = session->capture.driver;
    TRY(capture_stream_begin(&session->capture));
    TRY(CUDA(driver, cuGraphAddEmptyNode, entry, session->capture.built, NULL, 0));
    TRY(wait_for(session, (Nodes){entry, 1}, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    TRY(local_copies_queue(driver, &one->live->route.before, session->capture.stream));
    TRY(capture_call(session, one));
    TRY(local_copies_queue(driver, &one->live->route.after, session->capture.stream));
    return note_last_nodes(session, &one->last);
}

static Status capture_all(Session *session, size_t first, CUgraphNode *entries) {
    Captured *end = session->items + session->count;
    for (Captured *one = session->items; one < end; one++)
        TRY_PREFIXED(capture_one(session, one, &entries[one->node]),
                     "node %zu, %s: ", first + one->node,
                     collective_show(session->pool, &one->live->collective));
    // A capture must end with nothing left unjoined.
    for (const Captured *one = session->items; one + 1 < end; one++)
        TRY(wait_for(session, one->last, CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
    return STATUS_OK;
}

static Status followers_of(const Session *session, CUgraphNode node, Nodes *followers) {
    const Driver *driver = session->capture.driver;
    CUgraphEdgeData *unused;
    TRY(CUDA(driver, cuGraphNodeGetDependentNodes, node, NULL, NULL, &followers->count));
    NEW(session->pool, followers->items, followers->count);
    NEW(session->pool, unused, followers->count);
    if (followers->count == 0) return STATUS_OK;
    return CUDA(driver, cuGraphNodeGetDependentNodes, node, followers->items, unused,
                &followers->count);
}

// NULL unless the nodes are just one kernel.
static Status only_kernel(const Session *session, Nodes nodes, CUgraphNode *kernel) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    if (nodes.count == 1)
        TRY(CUDA(session->capture.driver, cuGraphNodeGetType, nodes.items[0], &type));
    *kernel = type == CU_GRAPH_NODE_TYPE_KERNEL ? nodes.items[0] : NULL;
    return STATUS_OK;
}

// The edge may be there already, as with NCCL_LAUNCH_ORDER_IMPLICIT, and the driver takes no
// second.
static Status add_edge(const Session *session, CUgraphNode from, CUgraphNode to, EdgeKind kind) {
    Nodes followers;
    TRY(followers_of(session, from, &followers));
    for (size_t i = 0; i < followers.count; i++)
        if (followers.items[i] == to) return STATUS_OK;
    return CUDA(session->capture.driver, cuGraphAddDependencies, session->capture.built, &from, &to,
                &edge_data[kind], 1);
}

// Makes a call start after the one before it has. Only a kernel can say that it has started, so if
// NCCL has made anything else of either, this one waits for the other's end.
static Status order_starts(const Session *session, const Captured *one, CUgraphNode entry) {
    const Nodes earlier = one->overlaps->call;
    Nodes first = {0};
    CUgraphNode from, to;
    if (one->before_call.count == 1) TRY(followers_of(session, one->before_call.items[0], &first));
    TRY(only_kernel(session, earlier, &from));
    TRY(only_kernel(session, first, &to));
    if (from && to) return add_edge(session, from, to, EDGE_LAUNCH_ORDER);
    for (size_t i = 0; i < earlier.count; i++)
        TRY(add_edge(session, earlier.items[i], entry, EDGE_PLAIN));
    return STATUS_OK;
}

Status collectives_add(Pool *pool, const Linkage *linkage, const Graph *graph, const Block *block,
                       CUgraph built, CUgraphNode *entries, CUgraphNode *exits) {
    const Driver *driver = &linkage->device->driver;
    Session session = {pool, linkage->device, .capture = {.driver = driver, .built = built}};
    for (size_t i = 0; i < block->count; i++) {
        const LiveCollective *live =
            collective_at(linkage->collectives, linkage->plan, graph, block->first + i);
        if (live && collective_calls_nccl(live))
            APPEND(pool, session.items, session.count, (Captured){.live = live, .node = i});
    }
    if (session.count == 0) return STATUS_OK;
    TRY(capture_stream_end(&session.capture, capture_all(&session, block->first, entries)));
    for (const Captured *one = session.items; one < session.items + session.count; one++) {
        if (one->overlaps) TRY(order_starts(&session, one, entries[one->node]));
        TRY(CUDA(driver, cuGraphAddEmptyNode, &exits[one->node], built, one->last.items,
                 one->last.count));
    }
    return STATUS_OK;
}
