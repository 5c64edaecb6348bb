#include "runtime/program.h"

#include "base/clock.h"
#include "base/phase.h"
#include "bundle/stops.h"
#include "runtime/graph.h"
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

// Adds the time since `mark` to `total`, and moves the mark.
static void lap(double *mark, double *total) {
    const double now = clock_now();
    *total += now - *mark;
    *mark = now;
}

Linkage program_linkage(const Program *program) {
    return (Linkage){&program->device, program->plan,    program->modules.functions,
                     program->details, &program->memory, &program->collectives,
                     &program->matmuls};
}

static Status build_block(const Program *program, const LiveGraph *graph, LiveBlock *block) {
    const Linkage linkage = program_linkage(program);
    CUgraph made;
    TRY(CUDA(&program->device.driver, cuGraphCreate, &made, 0));
    block->built = made;
    return graph_build(&linkage, graph->planned, &block->nodes, made);
}

static bool has_priorities(const Graph *graph, const Block *block) {
    for (size_t n = block->first; n < block->first + block->count; n++) {
        const Node *node = &graph->nodes[n];
        for (size_t i = 0; node->kind == NODE_KERNEL && i < node->launch.attribute_count; i++)
            if (node->launch.attributes[i].kind == LAUNCH_PRIORITY) return true;
    }
    return false;
}

// Without the flag, every node runs at the priority of the stream that the graph is launched into.
static Status instantiate(const Program *program, const LiveGraph *graph, LiveBlock *block) {
    const unsigned flags = has_priorities(graph->planned, &block->nodes)
                               ? CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
                               : 0;
    CUgraphExec made;
    TRY(CUDA(&program->device.driver, cuGraphInstantiateWithFlags, &made, block->built, flags));
    block->executable = made;
    return STATUS_OK;
}

static Status destroy_built(const Program *program, const LiveGraph *graph, LiveBlock *block) {
    (void)graph;
    if (block->built) program->device.driver.cuGraphDestroy(block->built);
    block->built = NULL;
    return STATUS_OK;
}

static Status destroy_executable(const Program *program, const LiveGraph *graph, LiveBlock *block) {
    (void)graph;
    if (block->executable) program->device.driver.cuGraphExecDestroy(block->executable);
    block->executable = NULL;
    return STATUS_OK;
}

static Status each_block(const Program *program,
                         Status (*visit)(const Program *, const LiveGraph *, LiveBlock *)) {
    for (size_t g = 0; program->graphs && g < program->plan->graph_count; g++) {
        const LiveGraph *graph = &program->graphs[g];
        for (size_t b = 0; b < graph->block_count; b++) {
            const Status status = visit(program, graph, &graph->blocks[b]);
            const char *name = graph->blocks[b].nodes.name;
            if (status && name[0]) failure_prefix("block '%s': ", name);
            if (status) failure_prefix("graph '%s': ", graph->planned->name);
            TRY(status);
        }
    }
    return STATUS_OK;
}

// All are built first. A rank that ran out of memory between two would leave its peers waiting in
// the capture of the second.
static Status load_graphs(Program *program) {
    double mark = clock_now();
    Status status = PHASE("build graphs", each_block(program, build_block));
    lap(&mark, &program->times.build);
    if (!status) status = PHASE("instantiate", each_block(program, instantiate));
    each_block(program, destroy_built);
    lap(&mark, &program->times.instantiate);
    return status;
}

static Status prepare_plain(Pool *pool, Program *program) {
    const Linkage linkage = program_linkage(program);
    for (size_t i = 0; i < program->plan->graph_count; i++) {
        LiveGraph *graph = &program->graphs[i];
        TRY_PREFIXED(plain_prepare(pool, &linkage, graph->planned, &graph->plain),
                     "graph '%s': ", graph->planned->name);
    }
    return STATUS_OK;
}

static Status check_collectives(const Program *program, LiveGraph *graph, LiveBlock *block) {
    TRY(collectives_check(&program->device, &program->communicators, graph->planned, &block->nodes,
                          &block->has_collectives, &block->communicators_used));
    graph->has_collectives |= block->has_collectives;
    return STATUS_OK;
}

static Status set_blocks(Pool *pool, const Program *program, LiveGraph *graph, const Block *blocks,
                         size_t count) {
    NEW(pool, graph->blocks, count);
    graph->block_count = count;
    for (size_t i = 0; i < count; i++) graph->blocks[i].nodes = blocks[i];
    for (size_t i = 0; i < count; i++) TRY(check_collectives(program, graph, &graph->blocks[i]));
    return STATUS_OK;
}

Status program_split(Pool *pool, Program *program, size_t graph, const uint32_t *positions,
                     size_t count) {
    LiveGraph *live = &program->graphs[graph];
    Block *blocks;
    size_t block_count;
    TRY(blocks_split(pool, live->planned, positions, count, &blocks, &block_count));
    program->options.mode = GRAPHS_BLOCK;
    return set_blocks(pool, program, live, blocks, block_count);
}

static Status divide_graphs(Pool *pool, Program *program) {
    const Plan *plan = program->plan;
    if (program->options.mode == GRAPHS_BLOCK && plan_region(plan, REGION_SCRATCH))
        return FAILURE(STATUS_INVALID,
                       "it is a recording, which has no layers to be split at, and the graph mode "
                       "is block; set MEGAAOT_GRAPHS, or the request's option graphs, to whole or "
                       "off, and record each layer by itself to run code between them");
    NEW(pool, program->graphs, plan->graph_count);
    for (size_t i = 0; i < plan->graph_count; i++) {
        Block *blocks;
        size_t count;
        program->graphs[i] = (LiveGraph){.planned = &plan->graphs[i], .failed_assumption = -1};
        TRY(blocks_cover(pool, plan, &plan->graphs[i], program->options.mode, &blocks, &count));
        TRY(set_blocks(pool, program, &program->graphs[i], blocks, count));
    }
    return STATUS_OK;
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

static bool has_collectives(const Program *program) {
    for (size_t i = 0; i < program->plan->graph_count; i++)
        if (program->graphs[i].has_collectives) return true;
    return false;
}

static bool has_peers(const Program *program) {
    for (size_t i = 0; i < program->communicators.count; i++)
        if (program->communicators.items[i].communicator->size > 1) return has_collectives(program);
    return false;
}

Status program_prepare(Pool *pool, const Device *device, const Bundle *bundle,
                       const Binding *bindings, size_t binding_count,
                       const Communicators *communicators, Program *program) {
    const Plan *plan = &bundle->plan;
    *program = (Program){
        .options = program->options, .device = *device, .plan = plan, .details = bundle->details};
    double mark = clock_now();
    communicators_copy(&program->communicators, communicators);
    if (program->options.has_roll_call) program->communicators.missing = MISSING_STANDS_IN;
    TRY(check_supported(plan));
    TRY(divide_graphs(pool, program));
    for (size_t i = 0; has_peers(program) && i < plan->graph_count; i++)
        TRY(stops_check_alone(&plan->graphs[i]));
    TRY(device_check(device, plan, bundle->identity.target));
    TRY(check_shared_memory(device, bundle));
    TRY(PHASE("memory",
              memory_bind(pool, device, plan, bindings, binding_count, &program->memory)));
    lap(&mark, &program->times.memory);
    TRY(PHASE("modules", modules_load(pool, device, plan, program->options.shares_modules,
                                      &program->modules)));
    lap(&mark, &program->times.modules);
    TRY(PHASE("memory", memory_allocate(device, plan, program->modules.handles, &program->memory)));
    TRY(assumptions_prepare(device, plan, &program->assumptions));
    TRY(collectives_prepare(pool, device, plan, &program->memory, &program->communicators,
                            &program->collectives));
    lap(&mark, &program->times.memory);
    TRY(PHASE("matmuls", matmuls_prepare(pool, device, plan, &program->memory, &program->matmuls)));
    lap(&mark, &program->times.modules);
    if (program->memory.arena) TRY(index_tensors(pool, program));
    if (program->options.mode == GRAPHS_OFF) TRY(prepare_plain(pool, program));
    lap(&mark, &program->times.build);
    return STATUS_OK;
}

bool program_needs_roll_call(const Program *program) {
    return program->options.has_roll_call && has_collectives(program);
}

// Keeps the arena's memory in place from now on, if NCCL is to be given its addresses.
static void pin_arena(Program *program) {
    if (program->pins_arena || !program->memory.arena || !has_peers(program)) return;
    program->pins_arena = true;
    program->memory.arena->pins++;
}

// Binding looks at which pieces of memory a buffer lies in. So scratch that was released since the
// load is taken back first, and is not released again.
static Status hold_scratch(Program *program) {
    Arena *arena = program->memory.arena;
    const Region *scratch = plan_region(program->plan, REGION_SCRATCH);
    if (!scratch || !has_peers(program)) return STATUS_OK;
    TRY(arena_need(arena, &arena->scratch, scratch->size));
    pin_arena(program);
    return STATUS_OK;
}

static Status bind_collectives(Pool *pool, Program *program) {
    for (size_t i = 0; i < program->plan->graph_count; i++) {
        LiveGraph *graph = &program->graphs[i];
        for (LiveBlock *block = graph->blocks; block < graph->blocks + graph->block_count; block++)
            TRY(check_collectives(program, graph, block));
    }
    TRY(hold_scratch(program));
    collectives_free(&program->device, &program->collectives);
    TRY(collectives_prepare(pool, &program->device, program->plan, &program->memory,
                            &program->communicators, &program->collectives));
    return program->options.mode == GRAPHS_OFF ? prepare_plain(pool, program) : STATUS_OK;
}

Status program_enroll(Pool *pool, Program *program, Communicator *communicator) {
    bool pushed;
    program->communicators.missing = MISSING_IS_REFUSED;
    TRY(communicators_put(&program->communicators, WORLD, communicator));
    Status status = device_enter(&program->device, &pushed);
    if (!status) status = bind_collectives(pool, program);
    device_leave(&program->device, pushed);
    return status;
}

Status program_build(Program *program) {
    pin_arena(program);
    each_block(program, destroy_executable);
    TRY(collectives_join_groups(program->plan, &program->collectives));
    if (program->options.mode != GRAPHS_OFF) TRY(load_graphs(program));
    program->ready = true;
    return STATUS_OK;
}

// Whatever fails here, the rest is still worth giving back.
static void give_back(Program *program) {
    const Driver *driver = &program->device.driver;
    if (program->ready) driver->cuCtxSynchronize();
    each_block(program, destroy_executable);
    matmuls_free(&program->device, program->plan, &program->matmuls);
    collectives_free(&program->device, &program->collectives);
    assumptions_free(&program->device, &program->assumptions);
    memory_free(&program->device, program->plan, &program->memory);
    modules_free(&program->device, program->plan, &program->modules);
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
    if (area && area->user == program) area->user = NULL;
    bool pushed, can_wait = true;
    device_enter(&program->device, &pushed);
    for (size_t i = 0; i < program->communicators.count; i++)
        can_wait &= communicator_settle(program->communicators.items[i].communicator);
    if (can_wait)
        give_back(program);
    else
        modules_abandon(program->plan, &program->modules);
    device_leave(&program->device, pushed);
    *program = (Program){0};
    failure_restore(&saved);
}
