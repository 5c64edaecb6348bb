#include "bundle/validate.h"

#include <string.h>

#include "base/round.h"
#include "bundle/lanes.h"
#include "bundle/matmul.h"
#include "bundle/stops.h"

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) return FAILURE(STATUS_CORRUPT, __VA_ARGS__);                             \
    } while (0)

// The bytes that `count` runs of `run` bytes span when they start `pitch` apart.
static uint64_t span(uint64_t count, uint64_t pitch, uint64_t run) {
    uint64_t total;
    if (count == 0 || run == 0 || (count > 1 && pitch < run)) return UINT64_MAX;
    if (__builtin_mul_overflow(count - 1, pitch, &total) ||
        __builtin_add_overflow(total, run, &total))
        return UINT64_MAX;
    return total;
}

static Status check_address(const Plan *plan, Address address, uint64_t size) {
    uint64_t total;
    if (address.kind == ADDRESS_TENSOR && address.index < plan->tensor_count)
        total = tensor_bytes(&plan->tensors[address.index]);
    else if (address.kind == ADDRESS_REGION && address.index < plan->region_count)
        total = plan->regions[address.index].size;
    else
        return FAILURE(STATUS_CORRUPT, "an address names no tensor or region");
    REQUIRE(within(address.offset, size, total),
            "an access is malformed, or reaches past its tensor or region");
    return STATUS_OK;
}

static Status check_modules(Pool *pool, const Plan *plan, Target target, CubinKernel *details) {
    Cubin *cubins;
    NEW(pool, cubins, plan->module_count);
    for (size_t i = 0; i < plan->module_count; i++) {
        const Module *module = &plan->modules[i];
        REQUIRE(module->image.size == module->size &&
                    digest_equal(digest_of(module->image), module->digest),
                "module %zu is not the one that the plan names", i);
        TRY(cubin_open(module->image, &cubins[i]));
        // Not target_serves: a recording for sm_100 may hold sm_100a code, and loads only there.
        REQUIRE(target_runs_on(cubins[i].target, target.sm), "module %zu is for %s, not %s", i,
                target_name(cubins[i].target).text, target_name(target).text);
    }
    for (size_t i = 0; i < plan->kernel_count; i++) {
        const Kernel *kernel = &plan->kernels[i];
        REQUIRE(kernel->module < plan->module_count && kernel->carveout <= 101 &&
                    kernel->flags <= KERNEL_LARGE_CLUSTERS,
                "kernel %zu is malformed", i);
        TRY(cubin_kernel(pool, &cubins[kernel->module], kernel->symbol, &details[i]));
        TRY(kernel_check_shared(&details[i], target, kernel->shared_limit));
    }
    return STATUS_OK;
}

// A recorded plan has a state and a scratch region, which start the two areas of one slot.
static bool is_in_its_place(const Plan *plan, const Region *region) {
    const Region *state = plan_region(plan, REGION_STATE),
                 *scratch = plan_region(plan, REGION_SCRATCH);
    if (!state || !scratch || region->address % ARENA_PAGE_BYTES || region->size % ARENA_PAGE_BYTES)
        return false;
    if (region->kind == REGION_CONSTANT) return region->address >= ARENA_CONSTANTS && region->size;
    if (region->kind == REGION_SAVED)
        return region == plan_region(plan, REGION_SAVED) && region->address >= ARENA_SAVED(0) &&
               region->address < ARENA_END && region->address % ARENA_SAVED_BYTES == 0 &&
               region->size <= ARENA_SAVED_BYTES;
    const uint32_t slot = arena_slot_of(state->address);
    Digest layout;
    return (region == state || region == scratch) && slot < ARENA_SLOTS &&
           region->size <= ARENA_AREA_BYTES && state->address == ARENA_STATE(slot) &&
           scratch->address == ARENA_SCRATCH(slot) && digest_parse(state->symbol, &layout);
}

static Status check_regions(const Plan *plan) {
    uint64_t arena_used = ARENA_FIRST, total = 0;
    for (size_t i = 0; i < plan->region_count; i++) {
        const Region *region = &plan->regions[i];
        REQUIRE(region->kind < REGION_KIND_COUNT && within(total, region->size, PLAN_BYTES_MAX),
                "region %zu is malformed", i);
        total += region->size;
        if (region->kind == REGION_GLOBAL) {
            REQUIRE(region->module < plan->module_count && region->symbol[0] && !region->address,
                    "region %zu names no variable", i);
        } else if (region->kind == REGION_MOVABLE) {
            REQUIRE(!region->address, "region %zu is movable, but has an address", i);
        } else if (region->kind == REGION_SAVED) {
            REQUIRE(is_in_its_place(plan, region), "region %zu is out of its place in the arena",
                    i);
            REQUIRE(plan->graph_count == 2 && strcmp(plan->graphs[0].name, BACKWARD_GRAPH) == 0 &&
                        strcmp(plan->graphs[1].name, FORWARD_GRAPH) == 0,
                    "a saved area needs just the graphs '" FORWARD_GRAPH "' and '" BACKWARD_GRAPH
                    "'");
        } else {
            REQUIRE(region->address >= arena_used &&
                        within(region->address, region->size, ARENA_CONSTANTS_END) &&
                        is_in_its_place(plan, region),
                    "region %zu is out of its place in the arena", i);
            arena_used = region->address + region->size;
        }
    }
    return STATUS_OK;
}

static Status check_tensors(const Plan *plan) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        const uint32_t alignment = tensor->alignment;
        REQUIRE(strcmp(i ? tensor[-1].name : "", tensor->name) < 0,
                "tensor %zu has no name, or is out of order", i);
        REQUIRE(tensor->role < ROLE_COUNT && tensor->type < TYPE_COUNT &&
                    tensor->rank <= PLAN_RANK_MAX &&
                    tensor->flags <= (TENSOR_WRITTEN | TENSOR_GRADIENT),
                "tensor '%s' is malformed", tensor->name);
        for (size_t a = 0; a < tensor->rank; a++)
            REQUIRE(tensor->axes[a].size <= INT64_MAX && tensor->axes[a].stride <= INT64_MAX,
                    "tensor '%s' is malformed", tensor->name);
        REQUIRE(alignment && alignment <= 256 && !(alignment & (alignment - 1)) &&
                    tensor->offset % alignment == 0,
                "tensor '%s' is misaligned", tensor->name);
        TRY(check_address(plan, (Address){ADDRESS_REGION, tensor->region, tensor->offset},
                          tensor_bytes(tensor)));
    }
    return STATUS_OK;
}

static Status check_constants(const Plan *plan) {
    for (size_t i = 0; i < plan->constant_count; i++) {
        const Address address = plan->constants[i].address;
        TRY(check_address(plan, address, plan->constants[i].bytes.size));
        // A constant must never overwrite what the trainer owns, or lie where others write.
        const uint32_t kind =
            address.kind == ADDRESS_REGION ? plan->regions[address.index].kind : REGION_STATE;
        REQUIRE(kind != REGION_STATE && kind != REGION_SCRATCH && kind != REGION_SAVED,
                "constant %zu is not in the bundle's own memory", i);
    }
    for (size_t i = 0; i < plan->tensor_map_count; i++) {
        const TensorMap *map = &plan->tensor_maps[i];
        REQUIRE(map->rank >= 1 && map->rank <= TENSOR_MAP_RANK_MAX, "tensor map %zu is malformed",
                i);
        // The first axis's stride is the size of an element.
        uint64_t extent = map->axes[0].stride;
        for (size_t a = 0; a < map->rank; a++) {
            const uint64_t last = span(map->axes[a].size, map->axes[a].stride, 1) - 1;
            REQUIRE(last < PLAN_BYTES_MAX && extent < PLAN_BYTES_MAX, "tensor map %zu is malformed",
                    i);
            extent += last;
        }
        TRY(check_address(plan, map->address, extent));
    }
    return STATUS_OK;
}

static Status check_launch(const Plan *plan, const CubinKernel *details, const Launch *launch) {
    REQUIRE(launch->kernel < plan->kernel_count, "it names no kernel");
    const CubinKernel *kernel = &details[launch->kernel];
    TRY(kernel_check_grid(kernel, launch->grid));
    TRY(kernel_check_block(kernel, launch->block));
    REQUIRE(launch->shared <= plan->kernels[launch->kernel].shared_limit,
            "it takes more shared memory than its kernel's limit");
    REQUIRE(launch->arguments.size == kernel->argument_bytes,
            "it has %zu bytes of arguments, and its kernel takes %u", launch->arguments.size,
            kernel->argument_bytes);
    uint64_t used = 0;
    for (size_t i = 0; i < launch->relocation_count; i++) {
        const Relocation *relocation = &launch->relocations[i];
        const uint64_t size =
            relocation->kind == RELOCATE_POINTER ? sizeof(uint64_t) : TENSOR_MAP_BYTES;
        REQUIRE(relocation->kind < RELOCATE_KIND_COUNT && relocation->at >= used &&
                    within(relocation->at, size, launch->arguments.size),
                "relocation %zu is malformed", i);
        used = relocation->at + size;
        if (relocation->kind == RELOCATE_POINTER)
            TRY(check_address(plan, relocation->address, 0));
        else
            REQUIRE(relocation->tensor_map < plan->tensor_map_count,
                    "relocation %zu names no tensor map", i);
    }
    for (size_t i = 0; i < launch->attribute_count; i++) {
        const uint32_t kind = launch->attributes[i].kind;
        REQUIRE(kind < LAUNCH_ATTRIBUTE_COUNT && (i == 0 || kind > launch->attributes[i - 1].kind),
                "attribute %zu is unknown or out of order", i);
    }
    return STATUS_OK;
}

static Status check_memset(const Plan *plan, const Memset *fill) {
    const uint32_t size = fill->element_size;
    REQUIRE((size == 1 || size == 2 || size == 4) && fill->to.offset % size == 0,
            "its elements are malformed");
    return check_address(plan, fill->to,
                         span(fill->height, fill->pitch, span(fill->width, size, size)));
}

static Status check_copy_side(const Plan *plan, const Copy *copy, const CopySide *side) {
    uint64_t layer;
    if (__builtin_mul_overflow(side->pitch, side->height, &layer)) layer = UINT64_MAX;
    return check_address(plan, side->address,
                         span(copy->depth, layer, span(copy->height, side->pitch, copy->width)));
}

static Status check_call(const Plan *plan, const Call *call) {
    REQUIRE(call->function[0], "it names no function");
    for (size_t i = 0; i < call->argument_count; i++) {
        const CallArgument *argument = &call->arguments[i];
        const bool has_value = argument->value[0],
                   has_address = argument->address.kind != ADDRESS_NULL;
        REQUIRE(argument->name[0] && has_value != has_address, "argument %zu is malformed", i);
        if (has_address) TRY(check_address(plan, argument->address, 0));
    }
    return STATUS_OK;
}

static Status check_matmul(const Plan *plan, const Node *node) {
    LOCAL_POOL(pool);
    Matmul matmul;
    TRY(matmul_from_node(&pool, node, &matmul));
    for (MatmulPart part = 0; part < MATMUL_PART_COUNT; part++)
        if (matmul_has(&matmul, part))
            TRY(check_address(plan, matmul.operands[part].address, matmul_bytes(&matmul, part)));
    return STATUS_OK;
}

static Status check_node(const Plan *plan, const CubinKernel *details, const Node *node) {
    switch (node->kind) {
    case NODE_KERNEL: return check_launch(plan, details, &node->launch);
    case NODE_MEMSET: return check_memset(plan, &node->memset);
    case NODE_COPY:
        TRY(check_copy_side(plan, &node->copy, &node->copy.to));
        return check_copy_side(plan, &node->copy, &node->copy.from);
    case NODE_CALL:
        TRY(check_call(plan, &node->call));
        return node_is_matmul(node) ? check_matmul(plan, node) : STATUS_OK;
    default: return STATUS_OK;
    }
}

static Status check_collective(Pool *pool, const Plan *plan, const Node *node) {
    Collective collective;
    CollectiveBuffer *buffers;
    size_t count;
    TRY(collective_from_node(pool, node, &collective));
    TRY(collective_buffers(pool, &collective, &buffers, &count));
    for (size_t i = 0; i < count; i++)
        TRY(check_address(plan, *buffers[i].address, buffers[i].bytes));
    return STATUS_OK;
}

static Status check_edges(const Graph *graph) {
    for (size_t i = 0; i < graph->edge_count; i++) {
        const Edge *edge = &graph->edges[i];
        REQUIRE(edge->from < edge->to && edge->to < graph->node_count &&
                    edge->kind < EDGE_KIND_COUNT,
                "edge %zu is malformed", i);
        REQUIRE(i == 0 || edge[-1].to < edge->to ||
                    (edge[-1].to == edge->to && edge[-1].from < edge->from),
                "edge %zu is out of order", i);
        REQUIRE(edge->kind == EDGE_PLAIN || (graph->nodes[edge->from].kind == NODE_KERNEL &&
                                             graph->nodes[edge->to].kind == NODE_KERNEL),
                "edge %zu can only join two kernels", i);
    }
    return STATUS_OK;
}

static bool is_in_region(const Plan *plan, Address address, RegionKind kind) {
    return address.kind == ADDRESS_REGION && plan->regions[address.index].kind == kind;
}

static Status check_stops(const Plan *plan, const Graph *graph) {
    REQUIRE(!graph->stop_count || (plan_region(plan, REGION_SCRATCH) && !graph->block_count),
            "only a recorded graph can have stops");
    for (size_t i = 0; i < graph->stop_count; i++) {
        const Stop *stop = &graph->stops[i];
        REQUIRE(stop->kind < STOP_KIND_COUNT && stop->position <= graph->node_count &&
                    (i == 0 || stop[-1].position <= stop->position),
                "stop %zu is malformed, or out of order", i);
        if (stop->kind == STOP_ASSUMPTION)
            TRY(assumption_check(plan, stop));
        else
            REQUIRE(!stop->output[0] && !stop->expected.size, "stop %zu is malformed", i);
    }
    REQUIRE(!graph->undo_count || assumptions_end(graph), "it has an undo, and no assumption");
    for (size_t i = 0; i < graph->undo_count; i++) {
        const Undo *undo = &graph->undos[i];
        TRY_PREFIXED(check_address(plan, undo->state, undo->bytes), "undo %zu: ", i);
        TRY_PREFIXED(check_address(plan, undo->copy, undo->bytes), "undo %zu: ", i);
        REQUIRE(undo->bytes && is_in_region(plan, undo->state, REGION_STATE) &&
                    is_in_region(plan, undo->copy, REGION_SCRATCH),
                "undo %zu is not from scratch to the state", i);
    }
    TRY(stops_check_order(graph));
    return stops_check_collectives(plan, graph);
}

static Status check_graph(Pool *pool, const Plan *plan, const CubinKernel *details,
                          PlanLanes *lanes, const Graph *graph) {
    REQUIRE(graph->node_count >= 1 && graph->node_count <= PLAN_NODES_MAX, "it has %zu nodes",
            graph->node_count);
    for (size_t i = 0; i < graph->node_count; i++)
        TRY_PREFIXED(check_node(plan, details, &graph->nodes[i]), "node %zu: ", i);
    uint64_t used = 0;
    for (size_t i = 0; i < graph->block_count; i++) {
        const Block *block = &graph->blocks[i];
        REQUIRE(block->count && block->first >= used &&
                    within(block->first, block->count, graph->node_count),
                "block %zu is malformed", i);
        used = (uint64_t)block->first + block->count;
    }
    for (size_t i = 0; i < graph->counter_count; i++) {
        TRY(check_address(plan, graph->counters[i].seed, sizeof(uint64_t)));
        TRY(check_address(plan, graph->counters[i].offset, sizeof(uint64_t)));
    }
    TRY(check_edges(graph));
    for (size_t i = 0; i < graph->node_count; i++)
        if (node_is_collective(&graph->nodes[i]))
            TRY_PREFIXED(check_collective(pool, plan, &graph->nodes[i]), "node %zu: ", i);
    TRY(check_stops(plan, graph));
    return lanes_check_order(pool, lanes, graph);
}

static Status check_plan(Pool *pool, const Plan *plan, Target target, CubinKernel *details) {
    TRY(check_modules(pool, plan, target, details));
    TRY(check_regions(plan));
    TRY(check_tensors(plan));
    TRY(check_constants(plan));
    REQUIRE(plan->graph_count, "it has no graph");
    PlanLanes lanes = {0};
    for (size_t i = 0; i < plan->graph_count; i++) {
        const Graph *graph = &plan->graphs[i];
        REQUIRE(strcmp(i ? graph[-1].name : "", graph->name) < 0,
                "graph %zu has no name, or is out of order", i);
        TRY_PREFIXED(check_graph(pool, plan, details, &lanes, graph), "graph '%s': ", graph->name);
    }
    return STATUS_OK;
}

Status plan_validate(Pool *pool, const Plan *plan, Target target, CubinKernel **details) {
    NEW(pool, *details, plan->kernel_count);
    const Status status = check_plan(pool, plan, target, *details);
    if (status == STATUS_OK || status == STATUS_ENVIRONMENT) return status;
    return FAILURE(STATUS_CORRUPT, "the plan is invalid: %s", failure_message());
}
