#include "runtime/nodes.h"

#include <string.h>

const CUgraphEdgeData edge_data[EDGE_KIND_COUNT] = {
    [EDGE_PROGRAMMATIC] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                           .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
    [EDGE_PROGRAMMATIC_START] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
                                 .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
    [EDGE_LAUNCH_ORDER] = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER},
};

const CUlaunchAttributeID launch_attribute_ids[LAUNCH_ATTRIBUTE_COUNT] = {
    [LAUNCH_CLUSTER] = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    [LAUNCH_CLUSTER_POLICY] = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    [LAUNCH_COOPERATIVE] = CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    [LAUNCH_PRIORITY] = CU_LAUNCH_ATTRIBUTE_PRIORITY,
    [LAUNCH_SYNC_DOMAIN] = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
    [LAUNCH_SYNC_DOMAIN_MAP] = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
    [LAUNCH_PREFERRED_CLUSTER] = CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION,
};

// Up to CUDA 13.1, a driver may set a bit in a map that lets Blackwell read ahead, which can fault
// in a tensor of under 128 KiB. NVIDIA's workaround, which CUTLASS and Triton apply, clears it.
static void mend_for_blackwell(const Device *device, const TensorMap *map, CUtensorMap *encoded) {
    enum { FIRST_SM = 100, LAST_DRIVER = 13010, SAFE_BYTES = 128 << 10, BIT = 21 };
    uint64_t last_byte = 0;
    for (size_t a = 0; a < map->rank; a++)
        last_byte += (map->axes[a].size - 1) * map->axes[a].stride;
    if (device->sm >= FIRST_SM && device->driver_version <= LAST_DRIVER &&
        last_byte + 1 < SAFE_BYTES)
        encoded->opaque[1] &= ~(UINT64_C(1) << BIT);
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
    mend_for_blackwell(linkage->device, map, &encoded);
    memcpy(to, &encoded, TENSOR_MAP_BYTES);
    return STATUS_OK;
}

static Status relocate(const Linkage *linkage, const Relocation *relocation, uint8_t *arguments) {
    if (relocation->kind == RELOCATE_TENSOR_MAP)
        return encode_tensor_map(linkage, &linkage->plan->tensor_maps[relocation->tensor_map],
                                 arguments + relocation->at);
    const CUdeviceptr address = memory_address(linkage->memory, relocation->address);
    memcpy(arguments + relocation->at, &address, sizeof address);
    return STATUS_OK;
}

Status kernel_call_make(Pool *pool, const Linkage *linkage, const Launch *launch,
                        uint8_t *arguments, KernelCall *call) {
    const size_t size = launch->arguments.size;
    if (size) memcpy(arguments, launch->arguments.data, size);
    for (size_t i = 0; i < launch->relocation_count; i++)
        TRY(relocate(linkage, &launch->relocations[i], arguments));
    // The driver takes a cooperative launch's arguments only one by one.
    const CubinKernel *kernel = &linkage->details[launch->kernel];
    void **one_by_one = NULL;
    for (size_t i = 0; i < launch->attribute_count; i++)
        if (launch->attributes[i].kind == LAUNCH_COOPERATIVE)
            NEW(pool, one_by_one, kernel->parameter_count);
    for (size_t i = 0; one_by_one && i < kernel->parameter_count; i++)
        one_by_one[i] = arguments + kernel->parameters[i].offset;
    *call = (KernelCall){
        .parameters = {.func = linkage->functions[launch->kernel],
                       .gridDimX = launch->grid[0],
                       .gridDimY = launch->grid[1],
                       .gridDimZ = launch->grid[2],
                       .blockDimX = launch->block[0],
                       .blockDimY = launch->block[1],
                       .blockDimZ = launch->block[2],
                       .sharedMemBytes = launch->shared,
                       .kernelParams = one_by_one,
                       .extra = size && !one_by_one ? call->extra : NULL},
        .extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE,
                  &call->size, CU_LAUNCH_PARAM_END},
        .size = size,
    };
    return STATUS_OK;
}

CUlaunchAttribute launch_attribute_for_driver(const LaunchAttribute *attribute) {
    // The plan keeps the first twelve bytes of the driver's union, which is all that these use.
    CUlaunchAttribute made = {.id = launch_attribute_ids[attribute->kind]};
    memcpy(&made.value, attribute->values, sizeof attribute->values);
    return made;
}

CUDA_MEMCPY3D copy_for_driver(const Memory *memory, const Copy *copy) {
    return (CUDA_MEMCPY3D){
        .srcMemoryType = CU_MEMORYTYPE_DEVICE,
        .srcDevice = memory_address(memory, copy->from.address),
        .srcPitch = copy->from.pitch,
        .srcHeight = copy->from.height,
        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
        .dstDevice = memory_address(memory, copy->to.address),
        .dstPitch = copy->to.pitch,
        .dstHeight = copy->to.height,
        .WidthInBytes = copy->width,
        .Height = copy->height,
        .Depth = copy->depth,
    };
}
