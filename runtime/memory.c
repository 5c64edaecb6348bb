#include "runtime/memory.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/round.h"

// What cuMemAlloc promises, and what cuBLAS assumes.
enum { REGION_ALIGNMENT = 256 };

enum { HAS_BOUND = 1, HAS_UNBOUND = 2 };

static void mark_whole(bool *is_whole, Address address) {
    if (address.kind == ADDRESS_REGION) is_whole[address.index] = true;
}

static void mark_node(bool *is_whole, const Node *node) {
    for (size_t i = 0; node->kind == NODE_KERNEL && i < node->launch.relocation_count; i++)
        if (node->launch.relocations[i].kind == RELOCATE_POINTER)
            mark_whole(is_whole, node->launch.relocations[i].address);
    for (size_t i = 0; node->kind == NODE_CALL && i < node->call.argument_count; i++)
        mark_whole(is_whole, node->call.arguments[i].address);
    if (node->kind == NODE_MEMSET) mark_whole(is_whole, node->memset.to);
    if (node->kind == NODE_COPY) mark_whole(is_whole, node->copy.to.address);
    if (node->kind == NODE_COPY) mark_whole(is_whole, node->copy.from.address);
}

// Which regions are addressed as such, and not through a tensor, as a bucket of gradients is.
static Status find_whole_regions(Pool *pool, const Plan *plan, bool **is_whole) {
    NEW(pool, *is_whole, plan->region_count);
    for (size_t i = 0; i < plan->constant_count; i++)
        mark_whole(*is_whole, plan->constants[i].address);
    for (size_t i = 0; i < plan->tensor_map_count; i++)
        mark_whole(*is_whole, plan->tensor_maps[i].address);
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        for (size_t i = 0; i < graph->node_count; i++) mark_node(*is_whole, &graph->nodes[i]);
        for (size_t i = 0; i < graph->counter_count; i++) {
            mark_whole(*is_whole, graph->counters[i].seed);
            mark_whole(*is_whole, graph->counters[i].offset);
        }
    }
    return STATUS_OK;
}

static Status check_on_device(const Device *device, const Binding *binding) {
    unsigned type = 0, managed = 0;
    int ordinal = -1;
    CUdeviceptr start = 0;
    size_t size = 0;
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&type, &managed, &ordinal, &start, &size};
    TRY(CUDA(&device->driver, cuPointerGetAttributes, LENGTH(attributes), attributes, values,
             binding->address));
    if (type == 0)
        return FAILURE(STATUS_INVALID,
                       "CUDA doesn't know this pointer; allocate it with cudaMalloc or cuMemAlloc");
    if (type == CU_MEMORYTYPE_DEVICE && !managed && ordinal != device->ordinal)
        return FAILURE(STATUS_INVALID, "it is on GPU %d, and the current context is on GPU %d",
                       ordinal, device->ordinal);
    const uint64_t offset = binding->address - start;
    if (offset < size && binding->bytes > size - offset)
        return FAILURE(STATUS_INVALID,
                       "its allocation ends after %" PRIu64 " of its %" PRIu64 " bytes",
                       size - offset, binding->bytes);
    return STATUS_OK;
}

static Status check_binding(Pool *pool, const Device *device, const Plan *plan,
                            const bool *is_whole, const Tensor *tensor, const Binding *binding) {
    if (plan->regions[tensor->region].kind != REGION_MOVABLE)
        return FAILURE(STATUS_INVALID,
                       "the address of a %s is fixed; fill it with megaaot_write_tensor",
                       plan->regions[tensor->region].kind == REGION_GLOBAL ? "module's variable"
                                                                           : "recorded tensor");
    if (is_whole[tensor->region])
        return FAILURE(
            STATUS_INVALID,
            "it is a view into memory that the program uses as a whole, such as a bucket "
            "of gradients; leave it unbound, and get its address from megaaot_find_tensor");
    // A larger buffer would work too, but it is what a wrong shape looks like.
    if (binding->bytes != tensor_bytes(tensor))
        return FAILURE(STATUS_INVALID,
                       "it is %s, which is %" PRIu64 " bytes, not %" PRIu64
                       "; check the request's dims",
                       tensor_show(pool, tensor), tensor_bytes(tensor), binding->bytes);
    if (binding->address % tensor->alignment)
        return FAILURE(STATUS_INVALID, "its pointer must be a multiple of %u, and 0x%llx isn't",
                       tensor->alignment, binding->address);
    return check_on_device(device, binding);
}

typedef struct {
    CUdeviceptr start, end;
    const Tensor *tensor;
} Extent;

static int compare_extents(const void *left, const void *right) {
    const Extent *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

// The graph's edges assume that tensors are distinct. Only those that nothing writes can overlap.
static Status check_overlap(Extent *extents, size_t count) {
    qsort(extents, count, sizeof *extents, compare_extents);
    const Extent *furthest = NULL, *furthest_written = NULL;
    for (const Extent *extent = extents; extent < extents + count; extent++) {
        const bool written = extent->tensor->flags & TENSOR_WRITTEN;
        const Extent *rival = written ? furthest : furthest_written;
        if (rival && rival->end > extent->start)
            return FAILURE(STATUS_INVALID,
                           "cannot bind '%s' and '%s': they overlap, and the program writes '%s'; "
                           "give each its own memory",
                           rival->tensor->name, extent->tensor->name,
                           (written ? extent : rival)->tensor->name);
        if (!furthest || extent->end > furthest->end) furthest = extent;
        if (written) furthest_written = extent;
    }
    return STATUS_OK;
}

static Status check_room(Pool *pool, const Device *device, const Plan *plan, Memory *memory) {
    uint64_t needed = 0;
    NEW(pool, memory->holds, plan->region_count);
    for (size_t i = 0; i < plan->tensor_count; i++)
        memory->holds[plan->tensors[i].region] |= memory->tensors[i] ? HAS_BOUND : HAS_UNBOUND;
    for (size_t i = 0; i < plan->region_count; i++) {
        const Region *region = &plan->regions[i];
        if (region->kind == REGION_STATE || region->kind == REGION_SCRATCH)
            needed += arena_lacks(region);
        else if (region->kind == REGION_SAVED)
            needed += saved_lacks(region);
        else if (region->kind != REGION_GLOBAL && memory->holds[i] != HAS_BOUND)
            needed += region->size;
    }
    return device_check_room(device, needed);
}

Status memory_bind(Pool *pool, const Device *device, const Plan *plan, const Binding *bindings,
                   size_t count, Memory *memory) {
    Extent *extents;
    bool *is_whole = NULL;
    if (count) TRY(find_whole_regions(pool, plan, &is_whole));
    NEW(pool, extents, count);
    NEW(pool, memory->regions, plan->region_count);
    NEW(pool, memory->tensors, plan->tensor_count);
    for (size_t i = 0; i < count; i++) {
        size_t index;
        Status status = plan_find_tensor(plan, bindings[i].name, &index);
        if (!status && memory->tensors[index])
            status = FAILURE(STATUS_INVALID, "it is bound twice");
        if (!status)
            status =
                check_binding(pool, device, plan, is_whole, &plan->tensors[index], &bindings[i]);
        if (status) failure_prefix("cannot bind '%s': ", bindings[i].name);
        TRY(status);
        memory->tensors[index] = bindings[i].address;
        extents[i] = (Extent){bindings[i].address, bindings[i].address + bindings[i].bytes,
                              &plan->tensors[index]};
    }
    TRY(check_overlap(extents, count));
    return check_room(pool, device, plan, memory);
}

static Status find_global(const Device *device, const Region *region, const CUmodule *modules,
                          CUdeviceptr *address) {
    size_t size = 0;
    TRY(CUDA(&device->driver, cuModuleGetGlobal, address, &size, modules[region->module],
             region->symbol));
    if (size != region->size)
        return FAILURE(STATUS_CORRUPT, "the variable '%s' is not the size that the plan says",
                       region->symbol);
    return STATUS_OK;
}

bool tensor_is_given_state(const Plan *plan, const Tensor *tensor) {
    return plan->regions[tensor->region].kind == REGION_STATE && !(tensor->flags & TENSOR_GRADIENT);
}

static Status join_arena(const Device *device, const Plan *plan, const Region *region,
                         Memory *memory) {
    if (region->kind == REGION_CONSTANT)
        return arena_join_pages(device, region->address, region->size);
    if (region->kind == REGION_SCRATCH)
        return arena_need(memory->arena, &memory->arena->scratch, region->size);
    if (region->kind == REGION_SAVED) {
        TRY(saved_join(device, region->address, &memory->saved));
        return saved_need(memory->saved, region->size);
    }
    StateShape shape = {.slot = (int)arena_slot_of(region->address), .bytes = region->size};
    digest_parse(region->symbol, &shape.layout);
    for (size_t i = 0; i < plan->tensor_count; i++)
        shape.tensor_count += tensor_is_given_state(plan, &plan->tensors[i]);
    return arena_join(device, shape, &memory->arena);
}

// One allocation holds every movable region, except those whose tensors are all bound.
static Status place_regions(const Device *device, const Plan *plan, const CUmodule *modules,
                            Memory *memory, uint64_t *total) {
    const uint8_t *holds = memory->holds;
    for (size_t i = 0; i < plan->region_count; i++) {
        const Region *region = &plan->regions[i];
        if (region->kind == REGION_GLOBAL)
            TRY(find_global(device, region, modules, &memory->regions[i]));
        if (region->address) {
            TRY(join_arena(device, plan, region, memory));
            memory->regions[i] = region->address;
        }
        if (region->kind != REGION_MOVABLE || holds[i] == HAS_BOUND) continue;
        memory->regions[i] = *total;
        *total += round_up(region->size, REGION_ALIGNMENT);
    }
    if (*total) TRY(CUDA(&device->driver, cuMemAlloc, &memory->allocation, *total));
    for (size_t i = 0; i < plan->region_count; i++)
        if (plan->regions[i].kind == REGION_MOVABLE && holds[i] != HAS_BOUND)
            memory->regions[i] += memory->allocation;
    return STATUS_OK;
}

// Pages of constants are shared: with other bundles of one recording process, which agree, and by
// rare chance with those of another.
static Status check_free_for(const Driver *driver, CUdeviceptr address, Bytes constant) {
    LOCAL_POOL(pool);
    uint8_t *held;
    NEW(&pool, held, constant.size);
    TRY(CUDA(driver, cuMemcpyDtoH, held, address, constant.size));
    for (size_t i = 0; i < constant.size; i++)
        if (held[i] && held[i] != constant.data[i])
            return FAILURE(STATUS_ENVIRONMENT,
                           "one of its constants lies where another bundle's does, at 0x%llx; "
                           "remove either from the caches and record it again",
                           address);
    return STATUS_OK;
}

static Status write_constants(const Driver *driver, CUstream stream, const Plan *plan,
                              const Memory *memory) {
    for (size_t i = 0; i < plan->constant_count; i++) {
        const Constant *constant = &plan->constants[i];
        const CUdeviceptr address = memory_address(memory, constant->address);
        if (plan->regions[constant->address.index].kind == REGION_CONSTANT)
            TRY(check_free_for(driver, address, constant->bytes));
        TRY(CUDA(driver, cuMemcpyHtoDAsync, address, constant->bytes.data, constant->bytes.size,
                 stream));
    }
    return CUDA(driver, cuStreamSynchronize, stream);
}

Status memory_allocate(const Device *device, const Plan *plan, const CUmodule *modules,
                       Memory *memory) {
    const Driver *driver = &device->driver;
    uint64_t total = 0;
    TRY(place_regions(device, plan, modules, memory, &total));
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (!memory->tensors[i])
            memory->tensors[i] = memory->regions[plan->tensors[i].region] + plan->tensors[i].offset;
    TRY(device_fill(device, memory->allocation, 0, total));
    if (plan->constant_count == 0) return STATUS_OK;
    CUstream stream;
    TRY(CUDA(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    const Status status = write_constants(driver, stream, plan, memory);
    driver->cuStreamDestroy(stream);
    return status;
}

void memory_free(const Device *device, const Plan *plan, Memory *memory) {
    if (memory->allocation) device->driver.cuMemFree(memory->allocation);
    for (size_t i = 0; memory->regions && i < plan->region_count; i++)
        if (plan->regions[i].kind == REGION_CONSTANT && memory->regions[i])
            arena_leave_pages(plan->regions[i].address, plan->regions[i].size);
    saved_leave(memory->saved);
    arena_leave(memory->arena);
    *memory = (Memory){0};
}

CUdeviceptr memory_address(const Memory *memory, Address address) {
    if (address.kind == ADDRESS_NULL) return address.offset;
    return (address.kind == ADDRESS_TENSOR ? memory->tensors : memory->regions)[address.index] +
           address.offset;
}

bool memory_straddles(const Memory *memory, CUdeviceptr address, uint64_t bytes) {
    return (memory->arena && arena_straddles(memory->arena, address, bytes)) ||
           (memory->saved && saved_straddles(memory->saved, address, bytes));
}
