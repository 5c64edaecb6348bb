#include "aot/record/verify.h"

#include <string.h>

#include "aot/record/compare.h"
#include "base/clock.h"

// Two trials can make a gap look smaller than it is. So a disagreement is tried again, with more
// plain trials and a new replay, which a wrong recording fails every time.
enum { ATTEMPTS = 3, EXTRA_TRIALS = 3 };

// What a second process needs on the GPU besides the plan's memory: a context, code and stacks.
#define PROCESS_BYTES (UINT64_C(2) << 30)
enum { ROOM_PATIENCE_SECONDS = 30 };

typedef struct {
    Verification *given;
    Trial trial;
    Sheet inputs, reference, first_replay, other;
    double time_limit;
    bool has_inputs;
    Comparison plain;
    int attempts;
    ReplayJob job;
    bool replay_failed; // the last failure was a replay's, and another could be tried
} Run;

static Status call_plain(void *context, const Trial *trial, size_t index) {
    const Run *run = context;
    const size_t graph_count = trial->plan->graph_count;
    const megaaot_call call = {trial->graphs[index % graph_count], (int)(index / graph_count),
                               index == 0, TRIAL_SEED};
    if (run->given->make_inputs(&call, run->given->user))
        return FAILURE(STATUS_INVALID, "making the inputs for verification failed");
    TRY(run->has_inputs ? trial_load_inputs(trial, index) : trial_save_inputs(trial, index));
    return run->given->run_plain(&call, run->given->user)
               ? FAILURE(STATUS_INVALID, "the plain step failed during verification")
               : STATUS_OK;
}

// With one batch three times over, an input that the graph ignores would go unnoticed. Single
// numbers, such as a count, are no batch, and may have no other valid value.
static Status check_inputs_differ(const Run *run) {
    const Plan *plan = run->given->plan;
    bool has_batch = false;
    for (const Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count;
         tensor++)
        has_batch |= tensor->role == ROLE_INPUT && tensor_bytes(tensor) > type_size(tensor->type);
    const size_t round = run->inputs.size / TRIAL_ROUNDS;
    if (!has_batch || memcmp(run->inputs.data, run->inputs.data + round, 2 * round) != 0)
        return STATUS_OK;
    return FAILURE(
        STATUS_INVALID,
        "the inputs were the same in every round of verification; record with a real batch");
}

static Status disagreement(Verification *verification, const char *before, const char *after) {
    verification->disagreed = true;
    failure_prefix("%s", before);
    failure_append("%s", after);
    return STATUS_INVALID;
}

// The driver may take a moment to free what an ended process had.
static Status take_memory_back(Arena *arena, uint64_t state_bytes, uint64_t scratch_bytes) {
    const double deadline = clock_now() + ROOM_PATIENCE_SECONDS;
    while (device_check_room(&arena->device, state_bytes + scratch_bytes) && clock_now() < deadline)
        clock_sleep(0.05);
    TRY(arena_need_state(arena, state_bytes));
    return arena_need_scratch(arena, scratch_bytes);
}

static Status replay(Pool *pool, Run *run, const Sheet *result) {
    Verification *given = run->given;
    Arena *arena = given->arena;
    const uint64_t state_bytes = arena->state.bytes, scratch_bytes = arena->scratch.bytes;
    // Memory that is given up might be taken by another process, so it is kept if it can be.
    const bool is_full =
        !arena->pins &&
        device_check_room(&arena->device, plan_memory(given->plan) + PROCESS_BYTES) != STATUS_OK;
    if (is_full) TRY(arena_release_scratch(arena));
    if (is_full) TRY(arena_release_state(arena));
    SavedFailure saved;
    bool was_stopped = false;
    failure_save(&saved, replay_in_child(pool, given->settings, run->job,
                                         (ReplaySheets){given->initial_state, &run->inputs, result},
                                         run->time_limit, &was_stopped));
    if (is_full) TRY(take_memory_back(arena, state_bytes, scratch_bytes));
    const Status status = failure_restore(&saved);
    run->replay_failed = status != STATUS_OK && !was_stopped;
    if (status == STATUS_INVALID)
        return disagreement(given, "the recording fails in a fresh process: ", "");
    if (status) failure_prefix("cannot verify the recording in a second process: ");
    return status;
}

static uint64_t named_scratch_bytes(const Plan *plan) {
    uint64_t bytes = 0;
    for (const Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count;
         tensor++)
        if (plan->regions[tensor->region].kind == REGION_SCRATCH &&
            tensor->offset + tensor_bytes(tensor) > bytes)
            bytes = tensor->offset + tensor_bytes(tensor);
    return bytes;
}

static Summary *summaries(const Sheet *sheet) { return (Summary *)sheet->data; }

static Status add_plain_trials(Run *run) {
    for (int i = 0; i < (run->attempts ? EXTRA_TRIALS : 1); i++) {
        TRY(trial_run(&run->trial, call_plain, run, summaries(&run->other)));
        comparison_add(&run->plain, summaries(&run->other));
    }
    run->attempts++;
    return STATUS_OK;
}

// The plain trials and the count of attempts carry over from the pruned modules to the whole ones,
// so a step that is simply wrong costs one attempt's replays more, and no more plain trials.
static Status try_replays(Pool *pool, Run *run, const char *advice) {
    const Plan *plan = run->given->plan;
    Comparison replays = {0};
    for (;;) {
        const bool has_gap = !comparison_is_exact(&run->plain);
        if (has_gap && !replays.reference) {
            sheet_free(&run->first_replay);
            TRY(sheet_create(trial_result_bytes(plan), &run->first_replay));
            TRY(replay(pool, run, &run->first_replay));
            TRY(comparison_list(pool, plan, summaries(&run->first_replay), &replays));
        }
        TRY(replay(pool, run, &run->other));
        if (has_gap) comparison_add(&replays, summaries(&run->other));
        Status status = comparison_judge(&run->plain, summaries(&run->other));
        if (!status && has_gap) status = comparison_check_gap(&run->plain, &replays);
        if (status != STATUS_INVALID) return status;
        if (run->attempts == ATTEMPTS) break;
        TRY(add_plain_trials(run));
    }
    run->replay_failed = true;
    return disagreement(run->given, "the recording doesn't do what the plain step does: ", advice);
}

static Status try_all(Pool *pool, Run *run) {
    Verification *given = run->given;
    const Plan *plan = given->plan;
    TRY(sheet_create(trial_calls(plan) * trial_role_bytes(plan, ROLE_INPUT), &run->inputs));
    TRY(sheet_create(trial_result_bytes(plan), &run->reference));
    TRY(sheet_create(trial_result_bytes(plan), &run->other));
    TRY(arena_need_scratch(given->arena, named_scratch_bytes(plan)));
    run->trial = (Trial){&given->arena->device, plan,
                         given->job.graphs,     given->initial_state->data,
                         run->inputs.data,      given->arena->scratch.bytes};
    const double start = clock_now();
    TRY(trial_run(&run->trial, call_plain, run, summaries(&run->reference)));
    run->time_limit = 120 + 20 * (clock_now() - start);
    run->has_inputs = true;
    TRY(check_inputs_differ(run));
    TRY(comparison_list(pool, plan, summaries(&run->reference), &run->plain));
    TRY(comparison_check_numbers(&run->plain));
    TRY(add_plain_trials(run));
    run->job = given->job;
    if (prune_is_usable(given->pruning)) {
        run->job.parts = given->pruning->parts;
        const Status status = try_replays(pool, run, "");
        if (!run->replay_failed) return status;
        failure_save(&given->pruning->fault, status);
        run->job = given->job;
        given->disagreed = run->replay_failed = false;
    }
    return try_replays(pool, run,
                       ". Capture freezes all that the host works out, such as a counter or a "
                       "random number; keep those in state tensors, or pass them as inputs");
}

Status verify(Pool *pool, Verification *verification) {
    Run run = {.given = verification};
    const Status status = try_all(pool, &run);
    sheet_free(&run.inputs);
    sheet_free(&run.reference);
    sheet_free(&run.first_replay);
    sheet_free(&run.other);
    return status;
}
