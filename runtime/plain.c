#include "runtime/plain.h"

#include "bundle/describe.h"
#include "runtime/confirm.h"
#include "runtime/watchdog.h"

struct PlainNode {
    Node node;
    KernelCall call;
    CUlaunchAttribute *attributes;
};

static Status prepare_node(Pool *pool, const Linkage *linkage, const Node *node, PlainNode *plain) {
    plain->node = *node;
    if (node->kind != NODE_KERNEL) return STATUS_OK;
    const Launch *launch = &node->launch;
    uint8_t *arguments;
    NEW(pool, arguments, launch->arguments.size);
    NEW(pool, plain->attributes, launch->attribute_count);
    for (size_t i = 0; i < launch->attribute_count; i++)
        plain->attributes[i] = launch_attribute_for_driver(&launch->attributes[i]);
    return kernel_call_make(pool, linkage, launch, arguments, &plain->call);
}

static Status blame(const Linkage *linkage, const Graph *graph, size_t node, Status status) {
    if (!status) return STATUS_OK;
    LOCAL_POOL(pool);
    SavedFailure saved;
    failure_save(&saved, status);
    const char *label = node_label(&pool, linkage->plan, &graph->nodes[node]);
    failure_restore(&saved);
    failure_prefix("node %zu (%s): ", node, label);
    return status;
}

Status plain_prepare(Pool *pool, const Linkage *linkage, const Graph *graph, PlainNode **nodes) {
    NEW(pool, *nodes, graph->node_count);
    for (size_t i = 0; i < graph->node_count; i++)
        TRY(blame(linkage, graph, i, prepare_node(pool, linkage, &graph->nodes[i], &(*nodes)[i])));
    return STATUS_OK;
}

static Status queue_kernel(const Driver *driver, const PlainNode *plain, CUstream stream) {
    const CUDA_KERNEL_NODE_PARAMS *kernel = &plain->call.parameters;
    const unsigned attribute_count = (unsigned)plain->node.launch.attribute_count;
    const CUlaunchConfig config = {
        .gridDimX = kernel->gridDimX,
        .gridDimY = kernel->gridDimY,
        .gridDimZ = kernel->gridDimZ,
        .blockDimX = kernel->blockDimX,
        .blockDimY = kernel->blockDimY,
        .blockDimZ = kernel->blockDimZ,
        .sharedMemBytes = kernel->sharedMemBytes,
        .hStream = stream,
        .attrs = attribute_count ? plain->attributes : NULL,
        .numAttrs = attribute_count,
    };
    return CUDA(driver, cuLaunchKernelEx, &config, kernel->func, kernel->kernelParams,
                kernel->extra);
}

// A memset or copy of one row uses a call with no pitch, since a pitch is limited to 2 GiB.
static Status queue_memset(const Linkage *linkage, const Memset *fill, CUstream stream) {
    const Driver *driver = &linkage->device->driver;
    const CUdeviceptr to = memory_address(linkage->memory, fill->to);
    const size_t pitch = fill->pitch, width = fill->width, height = fill->height;
    const uint32_t value = fill->value;
    switch (fill->element_size) {
    case 1:
        return height == 1 ? CUDA(driver, cuMemsetD8Async, to, (uint8_t)value, width, stream)
                           : CUDA(driver, cuMemsetD2D8Async, to, pitch, (uint8_t)value, width,
                                  height, stream);
    case 2:
        return height == 1 ? CUDA(driver, cuMemsetD16Async, to, (uint16_t)value, width, stream)
                           : CUDA(driver, cuMemsetD2D16Async, to, pitch, (uint16_t)value, width,
                                  height, stream);
    default:
        return height == 1
                   ? CUDA(driver, cuMemsetD32Async, to, value, width, stream)
                   : CUDA(driver, cuMemsetD2D32Async, to, pitch, value, width, height, stream);
    }
}

static Status queue_copy(const Linkage *linkage, const Copy *copy, CUstream stream) {
    const Driver *driver = &linkage->device->driver;
    const CUDA_MEMCPY3D given = copy_for_driver(linkage->memory, copy);
    if (copy->height == 1 && copy->depth == 1)
        return CUDA(driver, cuMemcpyAsync, given.dstDevice, given.srcDevice, copy->width, stream);
    return CUDA(driver, cuMemcpy3DAsync, &given, stream);
}

// The wait is the watchdog's, so that a peer that never comes can't make it endless.
static Status run_collective(const Driver *driver, const LiveCollective *live, CUstream stream) {
    if (!live->peers) return collective_queue(driver, live, stream);
    TRY(communicator_make_room(live->peers));
    TRY(collective_queue(driver, live, stream));
    TRY(confirm_launch(live->peers, stream));
    TRY(communicator_track_launch(live->peers, stream));
    return communicator_drain(live->peers);
}

static Status run_node(const Linkage *linkage, const Graph *graph, size_t index,
                       const PlainNode *plain, CUstream stream) {
    const Driver *driver = &linkage->device->driver;
    const Node *node = &plain->node;
    const LiveCollective *live = collective_at(linkage->collectives, linkage->plan, graph, index);
    if (node->kind == NODE_EMPTY) return STATUS_OK;
    if (node->kind == NODE_KERNEL) TRY(queue_kernel(driver, plain, stream));
    if (node->kind == NODE_MEMSET) TRY(queue_memset(linkage, &node->memset, stream));
    if (node->kind == NODE_COPY) TRY(queue_copy(linkage, &node->copy, stream));
    if (node_is_matmul(node))
        TRY(matmuls_run(linkage->matmuls, linkage->plan, graph, index, stream));
    if (live) TRY(run_collective(driver, live, stream));
    return driver_status(driver, driver->cuStreamSynchronize(stream), "its work on the GPU");
}

Status plain_run(const Linkage *linkage, const Graph *graph, const Block *block,
                 const PlainNode *nodes, CUstream stream) {
    const Driver *driver = &linkage->device->driver;
    // Wait first, so that a fault in the trainer's own work isn't blamed on the first node.
    TRY(driver_status(driver, driver->cuStreamSynchronize(stream),
                      "work that was queued before this launch"));
    for (size_t i = block->first; i < block->first + block->count; i++)
        TRY(blame(linkage, graph, i, run_node(linkage, graph, i, &nodes[i], stream)));
    return STATUS_OK;
}
