// Using a program that is loaded: writing its tensors, and launching its graphs' blocks.
#include "runtime/launch.h"

#include <string.h>

#include "runtime/confirm.h"
#include "runtime/watchdog.h"

// Takes the scratch for this program. If another bundle has used it, or it was released, the inputs
// that lay there are lost and must be written again.
static Status claim_scratch(Program *program) {
    Arena *arena = program->memory.arena;
    if (arena->scratch_user == program) return STATUS_OK;
    const Region *scratch = plan_region(program->plan, REGION_SCRATCH);
    TRY_PREFIXED(device_check_room(&program->device, arena_lacks(scratch)),
                 "its scratch was released, and can't be had again: ");
    TRY(arena_need(arena, &arena->scratch, scratch->size));
    arena->scratch_user = program;
    program->has_lost_memory = true;
    program->inputs_given = 0;
    memset(program->input_given, 0, program->plan->tensor_count);
    return STATUS_OK;
}

static bool is_in(const Plan *plan, size_t tensor, uint32_t kind) {
    return plan->regions[plan->tensors[tensor].region].kind == kind;
}

// Forgets the inputs in the saved area, if another bundle has used that since.
static void claim_saved(Program *program) {
    SavedArea *area = program->memory.saved;
    if (!area || area->user == program) return;
    area->user = program;
    program->has_lost_memory = true;
    for (size_t i = 0; i < program->plan->tensor_count; i++) {
        if (!is_in(program->plan, i, REGION_SAVED)) continue;
        program->inputs_given -= program->input_given[i];
        program->input_given[i] = false;
    }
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
    const bool is_saved = is_in(program->plan, tensor, REGION_SAVED);
    Status status = device_enter(&program->device, &pushed);
    if (!status && (is_saved || is_in(program->plan, tensor, REGION_SCRATCH)))
        status = claim_scratch(program);
    if (!status && is_saved) {
        claim_saved(program);
        // The saved values stay valid only if their own bundle passes the input's own address.
        SavedArea *area = program->memory.saved;
        if (from != to || area->writer != program) area->writer = NULL;
    }
    if (!status && from != to && tensor_bytes(described))
        status =
            CUDA(&program->device.driver, cuMemcpyAsync, to, from, tensor_bytes(described), stream);
    device_leave(&program->device, pushed);
    // A launch that failed its confirmation fails every copy, and CUDA can't say why.
    if (status) TRY(communicators_check(&program->communicators));
    if (status || !arena) return status;
    if (tensor_is_given_state(program->plan, described))
        mark_given(&arena->given[program->state_index[tensor]], &arena->given_count);
    else if (described->role == ROLE_INPUT)
        mark_given(&program->input_given[tensor], &program->inputs_given);
    return STATUS_OK;
}

// Refuses to launch until the state and inputs are written. Stale values would go unnoticed.
static Status check_given(Program *program) {
    const Arena *arena = program->memory.arena;
    if (!arena) return STATUS_OK;
    TRY(claim_scratch(program));
    claim_saved(program);
    if (arena->given_count == arena->tensor_count && program->inputs_given == program->input_count)
        return STATUS_OK;
    for (size_t i = 0; i < program->plan->tensor_count; i++) {
        const Tensor *tensor = &program->plan->tensors[i];
        if (tensor_is_given_state(program->plan, tensor) && !arena->given[program->state_index[i]])
            return FAILURE(STATUS_INVALID,
                           "a recording holds no weights, and %zu of its state's %zu tensors have "
                           "no value yet; write each with megaaot_write_tensor, starting with '%s'",
                           arena->tensor_count - arena->given_count, arena->tensor_count,
                           tensor->name);
        if (!tensor_is_given_state(program->plan, tensor) && tensor->role == ROLE_INPUT &&
            !program->input_given[i])
            return FAILURE(STATUS_INVALID,
                           "the input '%s' has not been written, or another bundle has used its "
                           "memory since; write it with megaaot_write_tensor",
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

Status launch_begin(Program *program, const LiveGraph *graph, CUstream stream) {
    TRY(check_given(program));
    if (program->memory.saved) TRY(saved_take_turn(program->memory.saved, program, graph->planned));
    return advance_counters(program, graph->planned, stream);
}

// Even a block with no collectives is refused after a failure, since it would use what they left.
static Status await_ranks(const Program *program, const LiveBlock *block) {
    const Membership *members = program->communicators.items;
    for (size_t i = 0; i < program->communicators.count; i++)
        TRY(block->has_collectives ? communicator_make_room(members[i].communicator)
                                   : communicator_check(members[i].communicator));
    return STATUS_OK;
}

// Confirms a launch on each communicator whose bit is set in `used`. Several take two passes, since
// garbage can cross between them, and after one pass a rank has checked only its own.
static Status confirm_on(const Communicators *list, uint32_t used, CUstream stream) {
    const int passes = used & (used - 1) ? 2 : 1;
    for (int pass = 0; pass < passes; pass++)
        for (size_t i = 0; i < list->count; i++)
            if (used >> i & 1) TRY(confirm_launch(list->items[i].communicator, stream));
    return STATUS_OK;
}

static Status queue(const Program *program, const LiveGraph *graph, const LiveBlock *block,
                    CUstream stream) {
    if (program->options.mode == GRAPHS_OFF) {
        const Linkage linkage = program_linkage(program);
        return plain_run(&linkage, graph->planned, &block->nodes, graph->plain, stream);
    }
    TRY(CUDA(&program->device.driver, cuGraphLaunch, block->executable, stream));
    TRY(confirm_on(&program->communicators, block->communicators_used, stream));
    for (size_t i = 0; block->has_collectives && i < program->communicators.count; i++)
        TRY(communicator_track_launch(program->communicators.items[i].communicator, stream));
    return STATUS_OK;
}

// This breaks the graph's communicators: another launch would pair this rank's first collectives
// with its peers' later ones. The same goes for roll calls, even in a graph with no collectives.
void launch_abandon(Program *program, const LiveGraph *graph) {
    program->unfinished = NULL;
    failure_append(". The graph may have run in part, so its tensors are not to be trusted");
    SavedFailure saved;
    failure_save(&saved, STATUS_ENVIRONMENT);
    const bool involves_ranks = graph->has_collectives || program->roll_call.call;
    for (size_t i = 0; involves_ranks && i < program->communicators.count; i++) {
        Communicator *communicator = program->communicators.items[i].communicator;
        if (communicator->size > 1) communicator_break(communicator);
        failure_restore(&saved);
    }
}

Status launch_block(Program *program, const LiveGraph *graph, size_t index, bool begins,
                    CUstream stream) {
    const LiveBlock *block = &graph->blocks[index];
    Status status = await_ranks(program, block);
    if (begins) {
        TRY(status);
        TRY(launch_begin(program, graph, stream));
    }
    if (!status) status = queue(program, graph, block, stream);
    if (status && block->nodes.name[0]) failure_prefix("block '%s': ", block->nodes.name);
    // A first block that wasn't queued can be tried again, unless the ranks have agreed to go on.
    if (status && (index > 0 || program->options.mode == GRAPHS_OFF || program->roll_call.call))
        launch_abandon(program, graph);
    TRY(status);
    program->unfinished = index + 1 < graph->block_count ? graph : NULL;
    program->next_block = index + 1;
    program->stream = stream;
    return STATUS_OK;
}

// All graphs share the scratch, and only the stream orders one block after another.
static Status check_turn(const Program *program, const LiveGraph *graph, size_t index,
                         CUstream stream) {
    const LiveGraph *unfinished = program->unfinished;
    if (!unfinished && index > 0)
        return FAILURE(STATUS_INVALID, "block %zu is out of turn; start with block 0", index);
    if (!unfinished) return STATUS_OK;
    if (unfinished != graph || index != program->next_block)
        return FAILURE(STATUS_INVALID,
                       "'%s' is unfinished, and its block %zu comes next; launch all of its %zu "
                       "blocks, in order",
                       unfinished->planned->name, program->next_block, unfinished->block_count);
    if (stream != program->stream)
        return FAILURE(STATUS_INVALID,
                       "block %zu was given another stream than block 0; launch all on one", index);
    return STATUS_OK;
}

Status launch_blocks(Program *program, const LiveGraph *graph, size_t first, size_t end,
                     CUstream stream) {
    bool pushed = false;
    Status status = check_turn(program, graph, first, stream);
    if (!status) status = device_enter(&program->device, &pushed);
    for (size_t i = first; i < end && !status; i++)
        status = launch_block(program, graph, i, i == 0, stream);
    device_leave(&program->device, pushed);
    if (status) failure_prefix("cannot launch '%s': ", graph->planned->name);
    return status;
}
