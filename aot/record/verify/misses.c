#include "aot/record/verify/misses.h"

#include "aot/record/state.h"
#include "bundle/stops.h"

// One reading of the state and the inputs, which is shared out among threads.
typedef struct {
    const Program *program;
    const Undo *undos;
    size_t undo_count;
    Digest *digests; // for each of the plan's tensors
} Reading;

// Reads these bytes as they would be once the copies had been put back.
static Status read_undone(const Reading *reading, uint64_t address, size_t size, uint8_t *buffer) {
    const Driver *driver = &reading->program->device.driver;
    const Memory *memory = &reading->program->memory;
    TRY(CUDA(driver, cuMemcpyDtoH, buffer, address, size));
    for (size_t i = 0; i < reading->undo_count; i++) {
        const Undo *undo = &reading->undos[i];
        const uint64_t state = memory_address(memory, undo->state);
        const uint64_t first = state > address ? state : address,
                       end = state + undo->bytes < address + size ? state + undo->bytes
                                                                  : address + size;
        if (first < end)
            TRY(CUDA(driver, cuMemcpyDtoH, buffer + (first - address),
                     memory_address(memory, undo->copy) + (first - state), end - first));
    }
    return STATUS_OK;
}

static Status digest_tensor(void *context, size_t index, uint8_t *buffer) {
    const Reading *reading = context;
    const Tensor *tensor = &reading->program->plan->tensors[index];
    const uint64_t bytes = tensor_bytes(tensor);
    Digest *digest = &reading->digests[index];
    *digest = (Digest){{0}};
    if (tensor->region != STATE_REGION && tensor->role != ROLE_INPUT) return STATUS_OK;
    for (uint64_t done = 0; done < bytes; done += TRANSFER_BYTES) {
        const size_t size = bytes - done < TRANSFER_BYTES ? bytes - done : TRANSFER_BYTES;
        TRY(read_undone(reading, reading->program->memory.tensors[index] + done, size, buffer));
        *digest = summary_next_digest(*digest, (Bytes){buffer, size});
    }
    return STATUS_OK;
}

static Status digest_all(const Trial *trial, Reading reading) {
    return transfer_each(&trial->transfers, trial->plan->tensor_count, digest_tensor, &reading);
}

static bool has_undo(const Graph *graph, const Tensor *tensor) {
    for (size_t i = 0; tensor->region == STATE_REGION && i < graph->undo_count; i++) {
        const Undo *undo = &graph->undos[i];
        if (undo->state.offset < tensor->offset + tensor_bytes(tensor) &&
            tensor->offset < undo->state.offset + undo->bytes)
            return true;
    }
    return false;
}

static Status check_unchanged(const ReplayCall *call, const Trial *trial, const Stop *stop,
                              const Digest *before) {
    LOCAL_POOL(pool);
    const Graph *graph = call->graph->planned;
    Digest *now;
    NEW(&pool, now, trial->plan->tensor_count);
    TRY(digest_all(trial, (Reading){call->program, graph->undos, graph->undo_count, now}));
    for (size_t i = 0; i < trial->plan->tensor_count; i++) {
        const Tensor *tensor = &trial->plan->tensors[i];
        if (digest_equal(now[i], before[i])) continue;
        if (has_undo(graph, tensor))
            return FAILURE(STATUS_INVALID,
                           "its undo copies would not put '%s' back if the assumption at %s "
                           "failed; copy all that changes, before it does and before the first "
                           "assumption, and leave the copy alone",
                           tensor->name, stop->what);
        return FAILURE(STATUS_INVALID,
                       "it changes '%s' before the assumption at %s, and could not take that back "
                       "if the assumption failed; read the value before that change, or after the "
                       "step",
                       tensor->name, stop->what);
    }
    return STATUS_OK;
}

static Status read_assumed(Pool *pool, const Program *program, const Stop *stop, Bytes *value) {
    const Plan *plan = program->plan;
    uint8_t *data;
    NEW(pool, data, stop->expected.size);
    *value = (Bytes){data, stop->expected.size};
    return CUDA(&program->device.driver, cuMemcpyDtoH, data,
                program->memory.tensors[assumption_tensor(plan, stop) - plan->tensors],
                value->size);
}

// Outputs are compared with the plain step's at the end of a call, and a launch reads them earlier.
static Status check_final(Pool *pool, const ReplayCall *call, const Bytes *at_stops) {
    const Graph *graph = call->graph->planned;
    for (size_t i = 0; i < graph->stop_count; i++) {
        const Stop *stop = &graph->stops[i];
        Bytes at_end;
        if (stop->kind != STOP_ASSUMPTION) continue;
        TRY(read_assumed(pool, call->program, stop, &at_end));
        if (!bytes_equal(at_stops[i], at_end))
            return FAILURE(STATUS_INVALID,
                           "it writes '%s' after the assumption at %s, which is about that output; "
                           "mark the assumption after the last write",
                           stop->output, stop->what);
    }
    return STATUS_OK;
}

// Reading a large state is slow, so only the last round does it at every place. That finds a change
// which is gone again by the last assumption. Nothing can have changed before the first node.
static bool is_read_at(const Trial *trial, const Graph *graph, size_t stop, uint32_t last_read) {
    const uint32_t position = graph->stops[stop].position;
    return position > last_read && (trial->call / trial->plan->graph_count == TRIAL_ROUNDS - 1 ||
                                    position == graph->stops[assumptions_end(graph) - 1].position);
}

static Status check_call(Program *program, const Trial *trial) {
    LOCAL_POOL(pool);
    ReplayCall call;
    TRY(replay_call_start(program, trial, &call));
    const Graph *graph = call.graph->planned;
    Digest *before;
    Bytes *at_stops;
    uint32_t last_read = 0;
    NEW(&pool, before, trial->plan->tensor_count);
    NEW(&pool, at_stops, graph->stop_count);
    if (assumptions_end(graph)) TRY(digest_all(trial, (Reading){program, NULL, 0, before}));
    for (size_t i = 0; i < graph->stop_count; i++) {
        const Stop *stop = &graph->stops[i];
        if (stop->kind != STOP_ASSUMPTION) continue;
        TRY(replay_call_run_to(&call, stop->position));
        TRY(read_assumed(&pool, program, stop, &at_stops[i]));
        if (!is_read_at(trial, graph, i, last_read)) continue;
        TRY(check_unchanged(&call, trial, stop, before));
        last_read = stop->position;
    }
    TRY(replay_call_run_to(&call, graph->node_count));
    return check_final(&pool, &call, at_stops);
}

Status misses_check(Program *program, Trial *trial) {
    bool has_assumptions = false;
    for (size_t i = 0; i < trial->plan->graph_count; i++)
        has_assumptions |= assumptions_end(&trial->plan->graphs[i]) > 0;
    if (!has_assumptions) return STATUS_OK;
    TRY(trial_reset_state(trial));
    for (trial->call = 0; trial->call < trial_calls(trial->plan); trial->call++) {
        TRY(trial_poison(trial));
        TRY(check_call(program, trial));
    }
    return STATUS_OK;
}
