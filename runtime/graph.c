#include "runtime/graph.h"

#include "bundle/describe.h"
#include "runtime/blocks.h"
#include "runtime/capture.h"
#include "runtime/collective_graph.h"

static Status set_attribute(const Driver *driver, CUgraphNode node,
                            const LaunchAttribute *attribute) {
    const CUlaunchAttribute given = launch_attribute_for_driver(attribute);
    const Status status = CUDA(driver, cuGraphKernelNodeSetAttribute, node, given.id, &given.value);
    if (status) failure_append(" for attribute %d = %u", given.id, attribute->values[0]);
    return status;
}

// `arguments` has room for any kernel's. The driver copies it.
static Status add_kernel(Pool *pool, const Linkage *linkage, const Launch *launch,
                         uint8_t *arguments, CUgraph built, CUgraphNode *node) {
    const Driver *driver = &linkage->device->driver;
    KernelCall call;
    TRY(kernel_call_make(pool, linkage, launch, arguments, &call));
    TRY(CUDA(driver, cuGraphAddKernelNode, node, built, NULL, 0, &call.parameters));
    for (size_t i = 0; i < launch->attribute_count; i++)
        TRY(set_attribute(driver, *node, &launch->attributes[i]));
    return STATUS_OK;
}

static Status add_memset(const Linkage *linkage, const Memset *fill, CUgraph built,
                         CUgraphNode *node) {
    const CUDA_MEMSET_NODE_PARAMS parameters = {
        .dst = memory_address(linkage->memory, fill->to),
        .pitch = fill->pitch,
        .value = fill->value,
        .elementSize = fill->element_size,
        .width = fill->width,
        .height = fill->height,
    };
    return CUDA(&linkage->device->driver, cuGraphAddMemsetNode, node, built, NULL, 0, &parameters,
                linkage->device->context);
}

static Status add_copy(const Linkage *linkage, const Copy *copy, CUgraph built, CUgraphNode *node) {
    const CUDA_MEMCPY3D parameters = copy_for_driver(linkage->memory, copy);
    return CUDA(&linkage->device->driver, cuGraphAddMemcpyNode, node, built, NULL, 0, &parameters,
                linkage->device->context);
}

// A collective that has no peers is a chain of copies.
static Status add_local_copies(const Linkage *linkage, const LocalCopies *copies, CUgraph built,
                               CUgraphNode *first, CUgraphNode *last) {
    for (size_t i = 0; i < copies->count; i++) {
        const Address to = LIVE_ADDRESS(copies->items[i].to),
                      from = LIVE_ADDRESS(copies->items[i].from);
        const uint64_t bytes = copies->items[i].bytes;
        CUgraphNode made;
        TRY(from.offset ? add_copy(linkage, &(Copy){{to, bytes, 1}, {from, bytes, 1}, bytes, 1, 1},
                                   built, &made)
                        : add_memset(linkage, &(Memset){to, 0, 1, bytes, 1, 0}, built, &made));
        if (i == 0)
            *first = made;
        else
            TRY(CUDA(&linkage->device->driver, cuGraphAddDependencies, built, last, &made,
                     &edge_data[EDGE_PLAIN], 1));
        *last = made;
    }
    return STATUS_OK;
}

static Status add_node(Pool *pool, const Linkage *linkage, const Node *node, uint8_t *arguments,
                       CUgraph built, CUgraphNode *made) {
    if (node->kind == NODE_KERNEL)
        return add_kernel(pool, linkage, &node->launch, arguments, built, made);
    if (node->kind == NODE_MEMSET) return add_memset(linkage, &node->memset, built, made);
    if (node->kind == NODE_COPY) return add_copy(linkage, &node->copy, built, made);
    // An empty node, or a collective that has nothing to do.
    return CUDA(&linkage->device->driver, cuGraphAddEmptyNode, made, built, NULL, 0);
}

// One call for each kind, because some drivers give every edge of a call the first edge's data.
// A matmul got its edges when it was captured. The stream orders what comes before the block.
static Status add_edges(Pool *pool, const Driver *driver, const Graph *graph, const Block *block,
                        const CUgraphNode *entries, const CUgraphNode *exits, CUgraph built) {
    const size_t first = first_edge_to(graph, block->first),
                 end = first_edge_to(graph, block->first + block->count);
    CUgraphNode *from, *to;
    CUgraphEdgeData *data;
    NEW(pool, from, end - first);
    NEW(pool, to, end - first);
    NEW(pool, data, end - first);
    for (uint32_t kind = 0; kind < EDGE_KIND_COUNT; kind++) {
        size_t count = 0;
        for (size_t e = first; e < end; e++) {
            const Edge *edge = &graph->edges[e];
            if (edge->kind != kind || edge->from < block->first ||
                node_is_matmul(&graph->nodes[edge->to]))
                continue;
            from[count] = exits[edge->from - block->first];
            to[count] = entries[edge->to - block->first];
            data[count++] = edge_data[kind];
        }
        if (count) TRY(CUDA(driver, cuGraphAddDependencies, built, from, to, data, count));
    }
    return STATUS_OK;
}

static Status add_nodes(Pool *pool, const Linkage *linkage, const Graph *graph, const Block *block,
                        CaptureStream *capture, CUgraphNode *entries, CUgraphNode *exits) {
    // A cubin gives the size of a kernel's arguments in 16 bits.
    uint8_t *arguments = pool_resize(pool, NULL, UINT16_MAX);
    NEED(arguments);
    for (size_t i = 0; i < block->count; i++) {
        const size_t index = block->first + i;
        const Node *node = &graph->nodes[index];
        const LiveCollective *live =
            collective_at(linkage->collectives, linkage->plan, graph, index);
        Status status;
        if (entries[i]) continue;
        if (node_is_matmul(node)) {
            TRY(capture_stream_begin(capture));
            status = matmuls_capture(pool, capture->driver, linkage->matmuls, linkage->plan, graph,
                                     block->first, index, capture->stream, exits);
        } else if (live && live->route.before.count) {
            status = add_local_copies(linkage, &live->route.before, capture->built, &entries[i],
                                      &exits[i]);
        } else {
            status = add_node(pool, linkage, node, arguments, capture->built, &entries[i]);
            exits[i] = entries[i];
        }
        if (status) failure_prefix("node %zu (%s): ", index, node_label(pool, linkage->plan, node));
        TRY(status);
    }
    if (!capture->has_begun) return STATUS_OK;
    // A capture must end with nothing left unjoined.
    return CUDA(capture->driver, cuStreamUpdateCaptureDependencies, capture->stream, exits, NULL,
                block->count, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

Status graph_build(const Linkage *linkage, const Graph *graph, const Block *block, CUgraph built) {
    LOCAL_POOL(pool);
    CaptureStream capture = {.driver = &linkage->device->driver, .built = built};
    CUgraphNode *entries, *exits; // for each of the block's nodes
    NEW(&pool, entries, block->count);
    NEW(&pool, exits, block->count);
    TRY(collectives_add(&pool, linkage, graph, block, built, entries, exits));
    TRY(capture_stream_end(&capture,
                           add_nodes(&pool, linkage, graph, block, &capture, entries, exits)));
    return add_edges(&pool, &linkage->device->driver, graph, block, entries, exits, built);
}
