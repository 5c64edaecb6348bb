#include "aot/record/verify/calls.h"

#include "runtime/launch.h"

Status replay_call_start(Program *program, const Trial *trial, ReplayCall *call) {
    const Plan *plan = trial->plan;
    size_t graph;
    TRY(trial_load_inputs(trial, trial->call));
    for (size_t i = 0; i < plan->tensor_count; i++)
        TRY(program_write(program, i, (const void *)program->memory.tensors[i], NULL));
    TRY(plan_find_graph(plan, trial->graphs[trial->call % plan->graph_count], &graph));
    *call = (ReplayCall){program, &program->graphs[graph], 0};
    return STATUS_OK;
}

Status replay_call_run_to(ReplayCall *call, size_t position) {
    const LiveGraph *graph = call->graph;
    for (; call->next_block < graph->block_count &&
           graph->blocks[call->next_block].nodes.first < position;
         call->next_block++)
        TRY(launch_blocks(call->program, graph, call->next_block, call->next_block + 1, NULL));
    // A fault here is the recording's, not the machine's.
    return device_synchronise(&call->program->device) ? STATUS_INVALID : STATUS_OK;
}
