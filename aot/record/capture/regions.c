#include "aot/record/capture/regions.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/describe.h"

enum { CONSTANT_BYTES_MAX = 64 << 20, HINTS_MAX = 4 };

#define OUTSIDE_CURE "make every tensor that the step uses part of its state, or an input"

typedef struct {
    const Capture *capture;
    Offered *offered; // in order of address
    size_t offered_count;
    uint64_t *live_addresses; // of each region
    uint64_t constant_bytes;
} Resolver;

typedef Status AddressVisitor(Resolver *resolver, Address *address);

static Status visit_addresses(Resolver *resolver, AddressVisitor *visit) {
    const Plan *plan = resolver->capture->plan;
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        for (size_t i = 0; i < graph->node_count; i++) {
            Node *node = &graph->nodes[i];
            Status status = STATUS_OK;
            if (node->kind == NODE_MEMSET) status = visit(resolver, &node->memset.to);
            if (node->kind == NODE_COPY) status = visit(resolver, &node->copy.to.address);
            if (node->kind == NODE_COPY && !status)
                status = visit(resolver, &node->copy.from.address);
            for (size_t a = 0; node->kind == NODE_CALL && a < node->call.argument_count; a++)
                if (!status && !node->call.arguments[a].value[0])
                    status = visit(resolver, &node->call.arguments[a].address);
            if (status)
                failure_prefix("node %zu of graph '%s', a %s, ", i, graph->name,
                               node->kind == NODE_CALL   ? "collective"
                               : node->kind == NODE_COPY ? "copy"
                                                         : "memset");
            TRY(status);
        }
        for (size_t i = 0; i < graph->counter_count; i++) {
            TRY(visit(resolver, &graph->counters[i].seed));
            TRY(visit(resolver, &graph->counters[i].offset));
        }
        for (size_t i = 0; i < graph->undo_count; i++) {
            TRY_PREFIXED(visit(resolver, &graph->undos[i].state), "an undo ");
            TRY(visit(resolver, &graph->undos[i].copy));
        }
    }
    return STATUS_OK;
}

static void mark_in(Resolver *resolver, Bytes bytes);

static void mark(Resolver *resolver, uint64_t pointer) {
    for (size_t i = 0;
         pointer >= ARENA_CONSTANTS && pointer < ARENA_END && i < resolver->offered_count; i++) {
        Offered *offered = &resolver->offered[i];
        if (offered->is_used || pointer - offered->address > offered->bytes.size) continue;
        offered->is_used = true;
        mark_in(resolver, offered->bytes);
    }
}

// Marks each constant that a word in these bytes points into. A stale word only stores a constant
// that isn't needed, and verification catches one that is missed.
static void mark_in(Resolver *resolver, Bytes bytes) {
    for (size_t at = 0; at + sizeof(uint64_t) <= bytes.size; at += 4) {
        uint64_t word;
        memcpy(&word, bytes.data + at, sizeof word);
        mark(resolver, word);
    }
}

static Status mark_address(Resolver *resolver, Address *address) {
    mark(resolver, address->offset);
    return STATUS_OK;
}

static Status add_region(Resolver *resolver, Region region, uint64_t live_address) {
    Plan *plan = resolver->capture->plan;
    size_t count = plan->region_count;
    APPEND(resolver->capture->pool, resolver->live_addresses, count, live_address);
    APPEND(resolver->capture->pool, plan->regions, plan->region_count, region);
    return STATUS_OK;
}

// Adds a constant at this offset in the last region.
static Status add_constant(Resolver *resolver, uint64_t offset, Bytes bytes) {
    Plan *plan = resolver->capture->plan;
    resolver->constant_bytes += bytes.size;
    if (resolver->constant_bytes > CONSTANT_BYTES_MAX)
        return FAILURE(
            STATUS_INVALID,
            "the step has more than 64 MiB of constants; make the large ones part of its state");
    APPEND(resolver->capture->pool, plan->constants, plan->constant_count,
           (Constant){{ADDRESS_REGION, (uint32_t)plan->region_count - 1, offset}, bytes});
    return STATUS_OK;
}

static bool is_initial(const CubinVariable *variable, const uint8_t *value) {
    for (size_t i = 0; i < variable->size; i++)
        if (value[i] != (variable->initial ? variable->initial[i] : 0)) return false;
    return true;
}

static Status add_variable(Resolver *resolver, uint32_t module, const CubinVariable *variable) {
    const Capture *capture = resolver->capture;
    const Driver *driver = &capture->device->driver;
    CUdeviceptr address;
    size_t size = 0;
    uint8_t *value;
    // Skip a variable that the driver can't find by name: the host can't have written it.
    const CUresult found = driver->cuModuleGetGlobal(
        &address, &size, capture->modules[module].handle, variable->symbol);
    if (found == CUDA_ERROR_NOT_FOUND) return STATUS_OK;
    TRY(driver_status(driver, found, "cuModuleGetGlobal"));
    NEW(capture->pool, value, size);
    TRY(CUDA(driver, cuMemcpyDtoH, value, address, size));
    // One that holds addresses of code differs in every process, and the driver fills it in.
    if (size != variable->size || is_initial(variable, value) ||
        cubin_variable_is_linked(&capture->modules[module].cubin, variable))
        return STATUS_OK;
    mark_in(resolver, (Bytes){value, size});
    TRY(add_region(resolver, (Region){REGION_GLOBAL, module, variable->symbol, 0, size}, address));
    return add_constant(resolver, 0, (Bytes){value, size});
}

static Status add_offered(Resolver *resolver, const Offered *offered) {
    Plan *plan = resolver->capture->plan;
    const uint64_t start = offered->address / ARENA_PAGE_BYTES * ARENA_PAGE_BYTES,
                   end = whole_pages(offered->address + offered->bytes.size);
    Region *last = &plan->regions[plan->region_count - 1];
    if (last->kind != REGION_CONSTANT || start > last->address + last->size)
        TRY(add_region(resolver, (Region){REGION_CONSTANT, 0, "", start, 0}, start));
    last = &plan->regions[plan->region_count - 1];
    if (end - last->address > last->size) last->size = end - last->address;
    return add_constant(resolver, offered->address - last->address, offered->bytes);
}

static Status resolve(Resolver *resolver, Address *address) {
    const Plan *plan = resolver->capture->plan;
    for (uint32_t i = 0; i < plan->region_count; i++) {
        if (address->offset - resolver->live_addresses[i] >= plan->regions[i].size) continue;
        *address = (Address){ADDRESS_REGION, i, address->offset - resolver->live_addresses[i]};
        return STATUS_OK;
    }
    return FAILURE(STATUS_INVALID, "uses memory outside the arena, at 0x%" PRIx64 "; " OUTSIDE_CURE,
                   address->offset);
}

static int by_address(const void *left, const void *right) {
    const Offered *a = left, *b = right;
    return (a->address > b->address) - (a->address < b->address);
}

Status regions_resolve(const Capture *capture, const Arena *arena, uint64_t state_bytes,
                       uint64_t scratch_bytes, Region saved, Offered *offered,
                       size_t offered_count) {
    const Plan *plan = capture->plan;
    Resolver resolver = {.capture = capture, .offered = offered, .offered_count = offered_count};
    const uint64_t state = ARENA_STATE(arena->slot), scratch = ARENA_SCRATCH(arena->slot);
    const char *layout = pool_string(capture->pool, digest_hex(arena->layout).text);
    NEED(layout);
    TRY(add_region(&resolver, (Region){REGION_STATE, 0, layout, state, state_bytes}, state));
    TRY(add_region(&resolver, (Region){REGION_SCRATCH, 0, "", scratch, whole_pages(scratch_bytes)},
                   scratch));
    if (saved.address) TRY(add_region(&resolver, saved, saved.address));
    if (offered_count) qsort(offered, offered_count, sizeof *offered, by_address);
    for (uint32_t module = 0; module < plan->module_count; module++) {
        CubinVariable variable;
        for (size_t next = 0;
             cubin_next_variable(&capture->modules[module].cubin, &next, &variable);)
            TRY(add_variable(&resolver, module, &variable));
    }
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++)
        for (size_t i = 0; i < graph->node_count; i++)
            if (graph->nodes[i].kind == NODE_KERNEL)
                mark_in(&resolver, graph->nodes[i].launch.arguments);
    TRY(visit_addresses(&resolver, mark_address));
    for (size_t i = 0; i < offered_count; i++)
        if (offered[i].is_used) TRY(add_offered(&resolver, &offered[i]));
    return visit_addresses(&resolver, resolve);
}

static bool points_outside(const Driver *driver, Bytes arguments) {
    for (size_t at = 0; at + sizeof(uint64_t) <= arguments.size; at += sizeof(uint64_t)) {
        CUdeviceptr word;
        unsigned type = 0;
        memcpy(&word, arguments.data + at, sizeof word);
        if (word >> 32 == 0 || (word >= ARENA_FIRST && word < ARENA_END)) continue;
        driver->cuPointerGetAttributes(1, (CUpointer_attribute[]){CU_POINTER_ATTRIBUTE_MEMORY_TYPE},
                                       (void *[]){&type}, word);
        if (type) return true;
    }
    return false;
}

void regions_hint(const Capture *capture) {
    const Plan *plan = capture->plan;
    size_t count = 0;
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++) {
        for (size_t i = 0; i < graph->node_count && count < HINTS_MAX; i++) {
            const Node *node = &graph->nodes[i];
            if (node->kind != NODE_KERNEL ||
                !points_outside(&capture->device->driver, node->launch.arguments))
                continue;
            failure_append("%s node %zu (%s)",
                           count++ ? "," : ". These may use memory outside the arena:", i,
                           node_label(capture->pool, plan, node));
        }
    }
    if (count) failure_append("; " OUTSIDE_CURE);
}
