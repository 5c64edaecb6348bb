#include "runtime/graph.h"

#include <string.h>

#include "bundle/describe.h"
#include "runtime/capture.h"
#include "runtime/collectives.h"

const CUlaunchAttributeID launch_attribute_ids[LAUNCH_ATTRIBUTE_COUNT] = {
    [LAUNCH_CLUSTER] = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    [LAUNCH_CLUSTER_POLICY] = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    [LAUNCH_COOPERATIVE] = CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    [LAUNCH_PRIORITY] = CU_LAUNCH_ATTRIBUTE_PRIORITY,
    [LAUNCH_SYNC_DOMAIN] = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
    [LAUNCH_SYNC_DOMAIN_MAP] = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
    [LAUNCH_PREFERRED_CLUSTER] = CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION,
};

const CUgraphEdgeData edge_data[EDGE_KIND_COUNT] = {
    [EDGE_PROGRAMMATIC] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                           .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
    [EDGE_PROGRAMMATIC_START] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
                                 .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
    [EDGE_LAUNCH_ORDER] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER},
};

static Status set_attribute(const Driver *driver, CUgraphNode node,
                            const LaunchAttribute *attribute) {
    // The plan keeps the first twelve bytes of the driver's union, which is all that these use.
    CUlaunchAttributeValue value = {{0}};
    memcpy(&value, attribute->values, sizeof attribute->values);
    const CUlaunchAttributeID id = launch_attribute_ids[attribute->kind];
    const Status status = CUDA(driver, cuGraphKernelNodeSetAttribute, node, id, &value);
    if (status) failure_append(" for attribute %d = %u", id, attribute->values[0]);
    return status;
}

static Status encode_tensor_map(const Linkage *linkage, const TensorMap *map, uint8_t *to) {
    cuuint64_t sizes[TENSOR_MAP_RANK_MAX], strides[TENSOR_MAP_RANK_MAX] = {0};
    cuuint32_t boxes[TENSOR_MAP_RANK_MAX], steps[TENSOR_MAP_RANK_MAX];
    for (size_t a = 0; a < map->rank; a++) {
        sizes[a] = map->axes[a].size;
        strides[a] = map->axes[a].stride;
        boxes[a] = map->axes[a].box;
        steps[a] = map->axes[a].step;
    }
    _Alignas(TENSOR_MAP_BYTES) CUtensorMap encoded;
    // The driver knows the first stride from the type.
    TRY(CUDA(&linkage->device->driver, cuTensorMapEncodeTiled, &encoded, map->type,
             (cuuint32_t)map->rank, (void *)memory_address(linkage->memory, map->address), sizes,
             strides + 1, boxes, steps, map->interleave, map->swizzle, map->promotion, map->fill));
    memcpy(to, &encoded, TENSOR_MAP_BYTES);
    return STATUS_OK;
}

static Status relocate(const Linkage *linkage, const Relocation *relocation, uint8_t *block) {
    if (relocation->kind == RELOCATE_TENSOR_MAP)
        return encode_tensor_map(linkage, &linkage->plan->tensor_maps[relocation->tensor_map],
                                 block + relocation->at);
    const CUdeviceptr address = memory_address(linkage->memory, relocation->address);
    memcpy(block + relocation->at, &address, sizeof address);
    return STATUS_OK;
}

// `block` has room for any kernel's arguments. The driver copies it.
static Status add_kernel(Pool *pool, const Linkage *linkage, const Launch *launch, uint8_t *block,
                         CUgraph built, CUgraphNode *node) {
    const Driver *driver = &linkage->device->driver;
    size_t size = launch->arguments.size;
    if (size) memcpy(block, launch->arguments.data, size);
    for (size_t i = 0; i < launch->relocation_count; i++)
        TRY(relocate(linkage, &launch->relocations[i], block));
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, block, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    // The driver takes a cooperative launch's arguments only one by one.
    const CubinKernel *kernel = &linkage->details[launch->kernel];
    void **one_by_one = NULL;
    for (size_t i = 0; i < launch->attribute_count; i++)
        if (launch->attributes[i].kind == LAUNCH_COOPERATIVE)
            NEW(pool, one_by_one, kernel->parameter_count);
    for (size_t i = 0; one_by_one && i < kernel->parameter_count; i++)
        one_by_one[i] = block + kernel->parameters[i].offset;
    const CUDA_KERNEL_NODE_PARAMS parameters = {
        .func = linkage->functions[launch->kernel],
        .gridDimX = launch->grid[0],
        .gridDimY = launch->grid[1],
        .gridDimZ = launch->grid[2],
        .blockDimX = launch->block[0],
        .blockDimY = launch->block[1],
        .blockDimZ = launch->block[2],
        .sharedMemBytes = launch->shared,
        .kernelParams = one_by_one,
        .extra = size && !one_by_one ? extra : NULL,
    };
    TRY(CUDA(driver, cuGraphAddKernelNode, node, built, NULL, 0, &parameters));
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
    const CUDA_MEMCPY3D parameters = {
        .srcMemoryType = CU_MEMORYTYPE_DEVICE,
        .srcDevice = memory_address(linkage->memory, copy->from.address),
        .srcPitch = copy->from.pitch,
        .srcHeight = copy->from.height,
        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
        .dstDevice = memory_address(linkage->memory, copy->to.address),
        .dstPitch = copy->to.pitch,
        .dstHeight = copy->to.height,
        .WidthInBytes = copy->width,
        .Height = copy->height,
        .Depth = copy->depth,
    };
    return CUDA(&linkage->device->driver, cuGraphAddMemcpyNode, node, built, NULL, 0, &parameters,
                linkage->device->context);
}

static Status add_node(Pool *pool, const Linkage *linkage, const Node *node, uint8_t *block,
                       CUgraph built, CUgraphNode *made) {
    Node alone;
    if (node->kind == NODE_CALL) {
        TRY(collective_alone(pool, linkage, node, &alone));
        node = &alone;
    }
    if (node->kind == NODE_KERNEL)
        return add_kernel(pool, linkage, &node->launch, block, built, made);
    if (node->kind == NODE_MEMSET) return add_memset(linkage, &node->memset, built, made);
    if (node->kind == NODE_COPY) return add_copy(linkage, &node->copy, built, made);
    return CUDA(&linkage->device->driver, cuGraphAddEmptyNode, made, built, NULL, 0);
}

// One call for each kind, because some drivers give every edge of a call the first edge's data.
// A matmul got its edges when it was captured.
static Status add_edges(Pool *pool, const Driver *driver, const Graph *graph,
                        const CUgraphNode *entries, const CUgraphNode *exits, CUgraph built) {
    CUgraphNode *from, *to;
    CUgraphEdgeData *data;
    NEW(pool, from, graph->edge_count);
    NEW(pool, to, graph->edge_count);
    NEW(pool, data, graph->edge_count);
    for (uint32_t kind = 0; kind < EDGE_KIND_COUNT; kind++) {
        size_t count = 0;
        for (const Edge *edge = graph->edges; edge && edge < graph->edges + graph->edge_count;
             edge++) {
            if (edge->kind != kind || node_is_matmul(&graph->nodes[edge->to])) continue;
            from[count] = exits[edge->from];
            to[count] = entries[edge->to];
            data[count++] = edge_data[kind];
        }
        if (count) TRY(CUDA(driver, cuGraphAddDependencies, built, from, to, data, count));
    }
    return STATUS_OK;
}

static Status add_nodes(Pool *pool, const Linkage *linkage, const Graph *graph,
                        CaptureStream *capture, CUgraphNode *entries, CUgraphNode *exits) {
    // A cubin gives the size of a kernel's arguments in 16 bits.
    uint8_t *block = pool_resize(pool, NULL, UINT16_MAX);
    NEED(block);
    for (size_t i = 0; i < graph->node_count; i++) {
        const Node *node = &graph->nodes[i];
        Status status;
        if (entries[i]) continue;
        if (node_is_matmul(node)) {
            TRY(capture_stream_begin(capture));
            status = matmuls_capture(pool, capture->driver, linkage->matmuls, linkage->plan, graph,
                                     i, capture->stream, exits);
        } else {
            status = add_node(pool, linkage, node, block, capture->built, &entries[i]);
            exits[i] = entries[i];
        }
        if (status) failure_prefix("node %zu (%s): ", i, node_label(pool, linkage->plan, node));
        TRY(status);
    }
    if (!capture->has_begun) return STATUS_OK;
    // A capture must end with nothing left unjoined.
    return CUDA(capture->driver, cuStreamUpdateCaptureDependencies, capture->stream, exits, NULL,
                graph->node_count, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

static Status build(Pool *pool, const Linkage *linkage, const Graph *graph, CUgraph built) {
    CaptureStream capture = {.driver = &linkage->device->driver, .built = built};
    CUgraphNode *entries, *exits;
    NEW(pool, entries, graph->node_count);
    NEW(pool, exits, graph->node_count);
    TRY(collectives_add(pool, linkage, graph, built, entries, exits));
    TRY(capture_stream_end(&capture, add_nodes(pool, linkage, graph, &capture, entries, exits)));
    return add_edges(pool, &linkage->device->driver, graph, entries, exits, built);
}

Status graph_build(const Linkage *linkage, const Graph *graph, CUgraph built) {
    Pool pool = {0};
    const Status status = build(&pool, linkage, graph, built);
    pool_free(&pool);
    return status;
}
