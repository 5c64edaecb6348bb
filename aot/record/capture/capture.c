#include "aot/record/capture/capture.h"

#include <string.h>

#include "aot/record/capture/launch_attributes.h"
#include "aot/record/capture/order.h"
#include "runtime/graph.h"

static Status read_memset(const Driver *driver, CUgraphNode node, Memset *fill) {
    CUDA_MEMSET_NODE_PARAMS live = {0};
    TRY(CUDA(driver, cuGraphMemsetNodeGetParams, node, &live));
    *fill = (Memset){
        LIVE_ADDRESS(live.dst), live.value, live.elementSize, live.width, live.height, live.pitch};
    return STATUS_OK;
}

static bool is_on_device(CUmemorytype type) {
    return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

static Status read_copy(const Driver *driver, CUgraphNode node, Copy *copy) {
    CUDA_MEMCPY3D live = {0};
    TRY(CUDA(driver, cuGraphMemcpyNodeGetParams, node, &live));
    if (!is_on_device(live.srcMemoryType) || !is_on_device(live.dstMemoryType))
        return FAILURE(STATUS_INVALID,
                       "it copies %s host memory or an array, which a later process won't have; %s",
                       is_on_device(live.srcMemoryType) ? "to" : "from",
                       is_on_device(live.srcMemoryType)
                           ? "return the value as an output"
                           : "pass the data as an input that is already on the GPU");
    *copy = (Copy){
        .to = {LIVE_ADDRESS(live.dstDevice + live.dstXInBytes +
                            (live.dstZ * live.dstHeight + live.dstY) * live.dstPitch),
               live.dstPitch, live.dstHeight},
        .from = {LIVE_ADDRESS(live.srcDevice + live.srcXInBytes +
                              (live.srcZ * live.srcHeight + live.srcY) * live.srcPitch),
                 live.srcPitch, live.srcHeight},
        .width = live.WidthInBytes,
        .height = live.Height,
        .depth = live.Depth,
    };
    return STATUS_OK;
}

static const char *why_refused(CUgraphNodeType type) {
    switch (type) {
    case CU_GRAPH_NODE_TYPE_HOST:
        return "it is a host function, which a later process won't have; call it between steps";
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return "it is a child graph; capture that work directly into the step";
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return "it uses an event that lives outside the graph; record and wait for it between "
               "steps";
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return "it is a stream-ordered allocation, outside the arena; use megaaot_scratch_alloc, "
               "give cuBLAS a workspace from it, and in PyTorch use the native allocator";
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        return "it is a conditional node; record each branch as a step of its own";
    default: return "only kernels, memsets and copies can be recorded; do that work between steps";
    }
}

static Status read_node(Capture *capture, CUgraphNode live, Node *node) {
    CUgraphNodeType type;
    TRY(CUDA(&capture->device->driver, cuGraphNodeGetType, live, &type));
    switch (type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        node->kind = NODE_KERNEL;
        return capture_launch(capture, live, &node->launch);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        node->kind = NODE_MEMSET;
        return read_memset(&capture->device->driver, live, &node->memset);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        node->kind = NODE_COPY;
        return read_copy(&capture->device->driver, live, &node->copy);
    case CU_GRAPH_NODE_TYPE_EMPTY: node->kind = NODE_EMPTY; return STATUS_OK;
    default: return FAILURE(STATUS_INVALID, "%s", why_refused(type));
    }
}

// The edges' ends are indexes into `nodes`.
static Status read_edges(Capture *capture, CUgraph live, const CUgraphNode *nodes, Graph *graph) {
    Pool *pool = capture->pool;
    DigestMap index_of = {.pool = pool};
    CUgraphNode *from, *to;
    CUgraphEdgeData *data;
    for (size_t i = 0; i < graph->node_count; i++)
        TRY(digest_map_put(&index_of, digest_of_handle(nodes[i]), i));
    TRY(CUDA(&capture->device->driver, cuGraphGetEdges, live, NULL, NULL, NULL,
             &graph->edge_count));
    NEW(pool, from, graph->edge_count);
    NEW(pool, to, graph->edge_count);
    NEW(pool, data, graph->edge_count);
    NEW(pool, graph->edges, graph->edge_count);
    if (graph->edge_count)
        TRY(CUDA(&capture->device->driver, cuGraphGetEdges, live, from, to, data,
                 &graph->edge_count));
    for (size_t i = 0; i < graph->edge_count; i++) {
        const size_t *source = digest_map_find(&index_of, digest_of_handle(from[i])),
                     *target = digest_map_find(&index_of, digest_of_handle(to[i]));
        uint32_t kind = 0;
        while (kind < EDGE_KIND_COUNT &&
               (edge_data[kind].type != data[i].type ||
                edge_data[kind].from_port != data[i].from_port || data[i].to_port))
            kind++;
        if (!source || !target || kind == EDGE_KIND_COUNT)
            return FAILURE(STATUS_INVALID,
                           "an edge is of a kind that this megaaot doesn't know; upgrade megaaot");
        graph->edges[i] = (Edge){(uint32_t)*source, (uint32_t)*target, kind};
    }
    return STATUS_OK;
}

// If the graph has a kernel of NCCL's, reports that in place of the current failure. NCCL puts
// event and host nodes before its kernel, and their refusal would hide the real cause.
static void prefer_nccl_refusal(Capture *capture, const CUgraphNode *nodes, size_t count) {
    SavedFailure first;
    failure_save(&first, STATUS_INVALID);
    for (size_t i = 0; i < count; i++)
        if (capture_refuse_nccl(capture, nodes[i]) == STATUS_INVALID) return;
    failure_restore(&first);
}

static Status read_graph(Capture *capture, CUgraph live, Graph *graph) {
    CUgraphNode *nodes;
    uint32_t *place;
    TRY(CUDA(&capture->device->driver, cuGraphGetNodes, live, NULL, &graph->node_count));
    if (graph->node_count == 0 || graph->node_count > PLAN_NODES_MAX)
        return FAILURE(STATUS_INVALID,
                       "it has %zu nodes, and must have from 1 to %d; check that the step runs on "
                       "the stream that was captured",
                       graph->node_count, PLAN_NODES_MAX);
    NEW(capture->pool, nodes, graph->node_count);
    NEW(capture->pool, graph->nodes, graph->node_count);
    TRY(CUDA(&capture->device->driver, cuGraphGetNodes, live, nodes, &graph->node_count));
    TRY(read_edges(capture, live, nodes, graph));
    TRY(graph_order(capture->pool, graph, &place));
    for (size_t i = 0; i < graph->node_count; i++) {
        const Status status = read_node(capture, nodes[i], &graph->nodes[place[i]]);
        if (status) failure_prefix("node %u: ", place[i]);
        if (status == STATUS_INVALID) prefer_nccl_refusal(capture, nodes, graph->node_count);
        TRY(status);
    }
    return STATUS_OK;
}

Status capture_graph(Capture *capture, const char *name, CUgraph live) {
    Plan *plan = capture->plan;
    capture->kernel_of_function.pool = capture->pool;
    for (size_t i = 0; i < plan->graph_count; i++)
        if (strcmp(plan->graphs[i].name, name) == 0)
            return FAILURE(STATUS_INVALID, "two graphs are named '%s'", name);
    Graph graph = {.name = pool_string(capture->pool, name)};
    NEED(graph.name);
    TRY_PREFIXED(capture_check_own_context(capture->device), "cannot record graph '%s': ", name);
    TRY_PREFIXED(read_graph(capture, live, &graph), "cannot record graph '%s': ", name);
    APPEND(capture->pool, plan->graphs, plan->graph_count, graph);
    return STATUS_OK;
}
