#include "runtime/program.h"

#include <string.h>

#include "base/clock.h"
#include "bundle/collective.h"
#include "runtime/collectives.h"
#include "runtime/watchdog.h"

// The format can say more than this runtime can do.
static Status check_supported(const Plan *plan) {
    for (const Graph *graph = plan->graphs; graph < plan->graphs + plan->graph_count; graph++)
        for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
            if (node->kind == NODE_CALL && !node_is_collective(node) && !node_is_matmul(node))
                return FAILURE(STATUS_ENVIRONMENT,
                               "it uses %s, which this megaaot can't load; upgrade megaaot",
                               node->call.function);
    return STATUS_OK;
}

static Status check_shared_memory(const Device *device, const Bundle *bundle) {
    for (size_t i = 0; i < bundle->plan.kernel_count; i++) {
        const uint32_t bytes =
            bundle->plan.kernels[i].shared_limit + bundle->details[i].static_shared;
        if (bytes > device->shared_limit)
            return FAILURE(STATUS_ENVIRONMENT,
                           "kernel '%s' needs %u bytes of shared memory, and this GPU has %u; "
                           "build it for sm_%u",
                           bundle->plan.kernels[i].name, bytes, device->shared_limit, device->sm);
    }
    return STATUS_OK;
}

static Status load_function(const Driver *driver, CUmodule module, const Kernel *kernel,
                            CUfunction *function) {
    TRY(CUDA(driver, cuModuleGetFunction, function, module, kernel->symbol));
    if (kernel->shared_limit)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)kernel->shared_limit));
    if (kernel->carveout)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, (int)kernel->carveout - 1));
    if (kernel->flags & KERNEL_LARGE_CLUSTERS)
        TRY(CUDA(driver, cuFuncSetAttribute, *function,
                 CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    return STATUS_OK;
}

static Status load_code(Pool *pool, Program *program) {
    const Plan *plan = program->plan;
    const Driver *driver = &program->device.driver;
    NEW(pool, program->modules, plan->module_count);
    NEW(pool, program->functions, plan->kernel_count);
    for (size_t i = 0; i < plan->module_count; i++) {
        CUmodule module;
        TRY(CUDA(driver, cuModuleLoadData, &module, plan->modules[i].image.data));
        program->modules[i] = module;
    }
    for (size_t i = 0; i < plan->kernel_count; i++) {
        const Kernel *kernel = &plan->kernels[i];
        const Status status =
            load_function(driver, program->modules[kernel->module], kernel, &program->functions[i]);
        if (status) failure_prefix("kernel '%s': ", kernel->name);
        TRY(status);
    }
    return STATUS_OK;
}

// Adds the time since `mark` to `total`, and moves the mark.
static void lap(double *mark, double *total) {
    const double now = clock_now();
    *total += now - *mark;
    *mark = now;
}

static Status build_graph(Program *program, size_t index, CUgraph *built) {
    CUgraph made;
    TRY(CUDA(&program->device.driver, cuGraphCreate, &made, 0));
    *built = made;
    return graph_build(&(Linkage){&program->device, program->plan, program->functions,
                                  program->details, &program->memory, &program->communicators,
                                  &program->matmuls},
                       &program->plan->graphs[index], made);
}

static Status instantiate(Program *program, size_t index, CUgraph built) {
    CUgraphExec exec;
    TRY(CUDA(&program->device.driver, cuGraphInstantiateWithFlags, &exec, built, 0));
    program->graphs[index] = exec;
    return STATUS_OK;
}

// All are built first. A rank that ran out of memory between two would leave its peers waiting in
// the capture of the second.
static Status load_graphs(Program *program) {
    const Plan *plan = program->plan;
    double mark = clock_now();
    Status status = STATUS_OK;
    size_t at = 0;
    for (; at < plan->graph_count && !status; at++)
        status = build_graph(program, at, &program->built[at]);
    lap(&mark, &program->times.build);
    if (!status)
        for (at = 0; at < plan->graph_count && !status; at++)
            status = instantiate(program, at, program->built[at]);
    if (status) failure_prefix("graph '%s': ", plan->graphs[at - 1].name);
    for (size_t i = 0; i < plan->graph_count; i++)
        if (program->built[i]) program->device.driver.cuGraphDestroy(program->built[i]);
    lap(&mark, &program->times.instantiate);
    return status;
}

static Status index_tensors(Pool *pool, Program *program) {
    const Plan *plan = program->plan;
    NEW(pool, program->input_given, plan->tensor_count);
    NEW(pool, program->state_index, plan->tensor_count);
    for (size_t i = 0, in_state = 0; i < plan->tensor_count; i++) {
        if (tensor_is_given_state(plan, &plan->tensors[i]))
            program->state_index[i] = in_state++;
        else
            program->input_count += plan->tensors[i].role == ROLE_INPUT;
    }
    return STATUS_OK;
}

Status program_prepare(Pool *pool, const Device *device, const Bundle *bundle,
                       const Binding *bindings, size_t binding_count,
                       const Communicators *communicators, Program *program) {
    const Plan *plan = &bundle->plan;
    *program = (Program){.device = *device, .plan = plan, .details = bundle->details};
    double mark = clock_now();
    communicators_copy(&program->communicators, communicators);
    TRY(check_supported(plan));
    NEW(pool, program->has_collectives, plan->graph_count);
    for (size_t i = 0; i < plan->graph_count; i++)
        TRY(collectives_check(device, communicators, &plan->graphs[i],
                              &program->has_collectives[i]));
    TRY(device_check(device, plan, bundle->identity.target));
    TRY(check_shared_memory(device, bundle));
    TRY(memory_bind(pool, device, plan, bindings, binding_count, &program->memory));
    lap(&mark, &program->times.memory);
    TRY(load_code(pool, program));
    lap(&mark, &program->times.modules);
    TRY(memory_allocate(device, plan, program->modules, &program->memory));
    lap(&mark, &program->times.memory);
    TRY(matmuls_prepare(pool, device, plan, &program->memory, &program->matmuls));
    lap(&mark, &program->times.modules);
    if (program->memory.arena) TRY(index_tensors(pool, program));
    NEW(pool, program->built, plan->graph_count);
    NEW(pool, program->graphs, plan->graph_count);
    return STATUS_OK;
}

static bool has_peers(const Program *program) {
    bool has_collectives = false, has_others = false;
    for (size_t i = 0; i < program->plan->graph_count; i++)
        has_collectives |= program->has_collectives[i];
    for (size_t i = 0; i < program->communicators.count; i++)
        has_others |= program->communicators.items[i].communicator->size > 1;
    return has_collectives && has_others;
}

Status program_build(Program *program) {
    program->pins_arena = program->memory.arena && has_peers(program);
    if (program->pins_arena) program->memory.arena->pins++;
    TRY(load_graphs(program));
    program->ready = true;
    return STATUS_OK;
}

// Inputs lie in the scratch, so they are lost when another bundle of the state uses it, or when it
// is released.
static Status claim_scratch(Program *program) {
    Arena *arena = program->memory.arena;
    if (arena->scratch_user == program) return STATUS_OK;
    const Region *scratch = plan_region(program->plan, REGION_SCRATCH);
    const Status status = device_check_room(&program->device, arena_lacks(scratch));
    if (status) failure_prefix("its scratch was released, and can't be had again: ");
    TRY(status);
    TRY(arena_need_scratch(arena, scratch->size));
    arena->scratch_user = program;
    program->inputs_given = 0;
    memset(program->input_given, 0, program->plan->tensor_count);
    return STATUS_OK;
}

static void mark_given(bool *given, size_t *count) {
    *count += !*given;
    *given = true;
}

Status program_write(Program *program, size_t tensor, const void *source, CUstream stream) {
    const Tensor *described = &program->plan->tensors[tensor];
    const CUdeviceptr to = program->memory.tensors[tensor], from = (CUdeviceptr)source;
    bool pushed;
    Arena *arena = program->memory.arena;
    const bool is_in_scratch = program->plan->regions[described->region].kind == REGION_SCRATCH;
    Status status = device_enter(&program->device, &pushed);
    if (!status && is_in_scratch) status = claim_scratch(program);
    if (!status && from != to && tensor_bytes(described))
        status =
            CUDA(&program->device.driver, cuMemcpyAsync, to, from, tensor_bytes(described), stream);
    device_leave(&program->device, pushed);
    if (status || !arena) return status;
    if (tensor_is_given_state(program->plan, described))
        mark_given(&arena->given[program->state_index[tensor]], &arena->given_count);
    else if (described->role == ROLE_INPUT)
        mark_given(&program->input_given[tensor], &program->inputs_given);
    return STATUS_OK;
}

// Zeros for weights, or another step's leavings for a batch, would train without any sign of it.
static Status check_given(Program *program) {
    const Arena *arena = program->memory.arena;
    if (!arena) return STATUS_OK;
    TRY(claim_scratch(program));
    if (arena->given_count == arena->tensor_count && program->inputs_given == program->input_count)
        return STATUS_OK;
    for (size_t i = 0; i < program->plan->tensor_count; i++) {
        const Tensor *tensor = &program->plan->tensors[i];
        if (tensor_is_given_state(program->plan, tensor) && !arena->given[program->state_index[i]])
            return FAILURE(STATUS_INVALID,
                           "a recording holds no weights, and %zu of its state's %zu tensors have "
                           "no value yet; write each with "
                           "megaaot_write_tensor, starting with '%s'",
                           arena->tensor_count - arena->given_count, arena->tensor_count,
                           tensor->name);
        if (!tensor_is_given_state(program->plan, tensor) && tensor->role == ROLE_INPUT &&
            !program->input_given[i])
            return FAILURE(STATUS_INVALID,
                           "the input '%s' has not been written, or another bundle of this state "
                           "has run since; "
                           "write it with megaaot_write_tensor",
                           tensor->name);
    }
    return STATUS_OK;
}

// Two memsets carry the value with them, so no host memory has to outlive the call.
static Status write_word(const Program *program, Address address, uint64_t value, CUstream stream) {
    const CUdeviceptr to = memory_address(&program->memory, address);
    TRY(CUDA(&program->device.driver, cuMemsetD32Async, to, (uint32_t)value, 1, stream));
    return CUDA(&program->device.driver, cuMemsetD32Async, to + 4, (uint32_t)(value >> 32), 1,
                stream);
}

static Status advance_counters(Program *program, const Graph *graph, CUstream stream) {
    if (graph->counter_count && !program->has_seed)
        return FAILURE(STATUS_INVALID,
                       "it draws random numbers; give it a seed with megaaot_set_random");
    for (size_t i = 0; i < graph->counter_count; i++) {
        TRY(write_word(program, graph->counters[i].seed, program->seed, stream));
        TRY(write_word(program, graph->counters[i].offset, program->offset, stream));
        program->offset += graph->counters[i].increment;
    }
    return STATUS_OK;
}

// Even a graph with no collectives is refused after a failure, since it would use what they left.
static Status launch(Program *program, size_t graph, CUstream stream) {
    const Membership *members = program->communicators.items;
    const size_t count = program->communicators.count;
    const bool is_watched = program->has_collectives[graph];
    for (size_t i = 0; i < count; i++)
        TRY(is_watched ? communicator_make_room(members[i].communicator)
                       : communicator_check(members[i].communicator));
    TRY(check_given(program));
    if (program->memory.saved)
        TRY(saved_take_turn(program->memory.saved, program, &program->plan->graphs[graph]));
    TRY(advance_counters(program, &program->plan->graphs[graph], stream));
    TRY(CUDA(&program->device.driver, cuGraphLaunch, program->graphs[graph], stream));
    for (size_t i = 0; is_watched && i < count; i++)
        TRY(communicator_watch_launch(members[i].communicator, stream));
    return STATUS_OK;
}

Status program_launch(Program *program, size_t graph, CUstream stream) {
    bool pushed;
    Status status = device_enter(&program->device, &pushed);
    if (!status) status = launch(program, graph, stream);
    device_leave(&program->device, pushed);
    if (status) failure_prefix("cannot launch '%s': ", program->plan->graphs[graph].name);
    return status;
}

// Whatever fails here, the rest is still worth giving back.
static void give_back(Program *program) {
    const Driver *driver = &program->device.driver;
    if (program->ready) driver->cuCtxSynchronize();
    for (size_t i = 0; program->graphs && i < program->plan->graph_count; i++)
        if (program->graphs[i]) driver->cuGraphExecDestroy(program->graphs[i]);
    matmuls_free(&program->device, program->plan, &program->matmuls);
    memory_free(&program->device, program->plan, &program->memory);
    for (size_t i = 0; program->modules && i < program->plan->module_count; i++)
        if (program->modules[i]) driver->cuModuleUnload(program->modules[i]);
    // Last, because NCCL waits for the graphs that use it to be destroyed.
    communicators_release(&program->communicators);
}

void program_unload(Program *program) {
    if (!program->plan) return;
    SavedFailure saved;
    failure_save(&saved, STATUS_INVALID);
    Arena *arena = program->memory.arena;
    if (arena && arena->scratch_user == program) arena->scratch_user = NULL;
    if (arena && program->pins_arena) arena->pins--;
    SavedArea *area = program->memory.saved;
    if (area && area->writer == program) area->writer = NULL;
    bool pushed, can_wait = true;
    device_enter(&program->device, &pushed);
    for (size_t i = 0; i < program->communicators.count; i++)
        can_wait &= communicator_settle(program->communicators.items[i].communicator);
    if (can_wait) give_back(program);
    device_leave(&program->device, pushed);
    *program = (Program){0};
    failure_restore(&saved);
}
