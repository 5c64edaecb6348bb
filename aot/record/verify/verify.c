#include "aot/record/verify/verify.h"

#include <string.h>

#include "aot/record/verify/compare.h"
#include "base/clock.h"

// How many plain trials and replays there are in all, at each attempt. A few can disagree by
// chance, so a disagreement is tried again with more, which a wrong recording fails every time. The
// last three are only for a gap that the replays have yet to show.
static const struct {
    size_t plain, replays;
} attempts[] = {{2, 2}, {6, 4}, {14, 6}, {14, 12}, {14, 18}, {14, COMPARISON_RUNS_MAX}};
enum { LAST_JUDGED_ATTEMPT = 2 };

// What a second process needs on the GPU besides the plan's memory: a context, code and stacks.
#define PROCESS_BYTES (UINT64_C(2) << 30)
enum { ROOM_PATIENCE_SECONDS = 30 };

typedef struct {
    Verification *given;
    Trial trial;
    MemoryFile inputs, first, others;
    double time_limit;
    bool has_inputs;
    SavedFailure cut_failure; // which the plain step may not have passed on
    Comparison comparison;
    size_t attempt;     // the furthest that has been reached
    bool replay_failed; // the last failure was a replay's, and another could be tried
} Run;

static Status cut_plain(void *context, const Cut *reached) {
    Run *run = context;
    if (!run->cut_failure.status) failure_save(&run->cut_failure, trial_cut(&run->trial, reached));
    return failure_restore(&run->cut_failure);
}

static Status call_plain(void *context, Trial *trial, size_t index) {
    Run *run = context;
    Cuts *cuts = run->given->cuts;
    const size_t graph_count = trial->plan->graph_count;
    const megaaot_call call = {trial->graphs[index % graph_count], (int)(index / graph_count),
                               index == 0, TRIAL_SEED};
    if (run->given->make_inputs(&call, run->given->user))
        return FAILURE(STATUS_INVALID, "making the inputs for verification failed");
    TRY(run->has_inputs ? trial_load_inputs(trial, index) : trial_save_inputs(trial, index));
    cuts->visit = cut_plain;
    cuts->context = run;
    const bool has_failed = run->given->run_plain(&call, run->given->user) != 0;
    cuts->visit = NULL;
    TRY(failure_restore(&run->cut_failure));
    return has_failed ? FAILURE(STATUS_INVALID, "the plain step failed during verification")
                      : STATUS_OK;
}

// Refuses inputs that are the same in every round, since a graph that ignored them would pass.
// Single numbers, such as a count, are exempt: they may have no other valid value.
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
    TRY(arena_need(arena, &arena->state, state_bytes));
    return arena_need(arena, &arena->scratch, scratch_bytes);
}

static Status replay(Pool *pool, Run *run, ReplayJob job) {
    Verification *given = run->given;
    Arena *arena = given->arena;
    const uint64_t state_bytes = arena->state.bytes, scratch_bytes = arena->scratch.bytes;
    // Release the arena only if the child needs the room: another process might take the memory.
    const bool is_full =
        !arena->pins &&
        device_check_room(&arena->device, plan_memory(given->plan) + PROCESS_BYTES) != STATUS_OK;
    if (is_full) TRY(arena_release(arena, &arena->scratch));
    if (is_full) TRY(arena_release(arena, &arena->state));
    SavedFailure saved;
    bool was_stopped = false;
    failure_save(&saved,
                 replay_in_child(pool, given->settings, job,
                                 (ReplayFiles){given->initial_state, &run->inputs, &run->others},
                                 run->time_limit * job.trial_count, &was_stopped));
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

static Summary *result_at(const Run *run, const MemoryFile *file, size_t index) {
    return (Summary *)file->data + index * run->trial.item_count;
}

// Later trials start from a copy of the first's result.
static Status make_room_for(Run *run, size_t trial_count) {
    memory_file_free(&run->others);
    TRY(memory_file_create(trial_count * run->first.size, &run->others));
    for (size_t i = 0; i < trial_count; i++)
        memcpy(result_at(run, &run->others, i), run->first.data, run->first.size);
    return STATUS_OK;
}

static Status add_plain_trials(Run *run, size_t total) {
    while (run->comparison.runs[SIDE_PLAIN] < total) {
        TRY(make_room_for(run, 1));
        Summary *result = result_at(run, &run->others, 0);
        TRY(trial_run(&run->trial, call_plain, run, false, result));
        TRY(comparison_add(&run->comparison, SIDE_PLAIN, result));
    }
    return STATUS_OK;
}

static Status add_replays(Pool *pool, Run *run, ReplayJob job, size_t total) {
    job.trial_count = (uint32_t)(total - run->comparison.runs[SIDE_REPLAY]);
    TRY(make_room_for(run, job.trial_count));
    TRY(replay(pool, run, job));
    for (size_t i = 0; i < job.trial_count; i++)
        TRY(comparison_add(&run->comparison, SIDE_REPLAY, result_at(run, &run->others, i)));
    return STATUS_OK;
}

// Judges these modules by replays of their own, in up to `attempt_count` attempts. The plain trials
// that have been made so far all count.
static Status try_modules(Pool *pool, Run *run, Bytes *parts, size_t attempt_count,
                          const char *advice) {
    Comparison *comparison = &run->comparison;
    ReplayJob job = run->given->job;
    job.parts = parts;
    job.cuts = run->given->cuts->items;
    job.cut_count = run->given->cuts->count;
    comparison->runs[SIDE_REPLAY] = 0;
    run->given->disagreed = run->replay_failed = false;
    for (size_t i = 0; i < attempt_count; i++) {
        if (i > 0) events_retry(run->given->events, "verify", (int)i, (int)attempt_count - 1);
        if (i > run->attempt) run->attempt = i;
        TRY(add_plain_trials(run, attempts[i].plain));
        const bool needs_one = i == 0 && comparison_is_exact(comparison);
        TRY(add_replays(pool, run, job, needs_one ? 1 : attempts[i].replays));
        if (comparison_check_finite(comparison)) break;
        Status status = comparison_judge(comparison);
        if (status == STATUS_INVALID && i >= LAST_JUDGED_ATTEMPT) break;
        if (!status) status = comparison_check_gap(comparison);
        if (status != STATUS_INVALID) return status;
    }
    run->replay_failed = true;
    return disagreement(run->given, "the recording doesn't do what the plain step does: ", advice);
}

// Verifies the pruned modules; if they fail, the whole ones, and then the pruned ones again. An
// entry never changes, so one failure by chance must not store the large bundle for good. If the
// pruned ones have had every attempt, the step is probably wrong, and the whole ones get only one.
static Status try_pruned_and_whole(Pool *pool, Run *run) {
    static const char advice[] = ". Capture freezes all that the host works out, such as a counter "
                                 "or a random number; keep those in state tensors, or pass them as "
                                 "inputs";
    Pruning *pruning = run->given->pruning;
    Bytes *whole = run->given->job.parts;
    if (!prune_is_usable(pruning)) return try_modules(pool, run, whole, LENGTH(attempts), advice);
    Status status = try_modules(pool, run, pruning->parts, LENGTH(attempts), "");
    if (!run->replay_failed) return status;
    const bool was_tried_in_full = run->attempt >= LAST_JUDGED_ATTEMPT;
    TRY(try_modules(pool, run, whole, was_tried_in_full ? 1 : LENGTH(attempts), advice));
    status = try_modules(pool, run, pruning->parts, LENGTH(attempts), "");
    if (!run->replay_failed) return status;
    failure_save(&pruning->fault, status);
    run->given->disagreed = false;
    return STATUS_OK;
}

static Status try_all(Pool *pool, Run *run) {
    Verification *given = run->given;
    const Plan *plan = given->plan;
    Trial *trial = &run->trial;
    TRY(memory_file_create(trial_calls(plan) * trial_role_bytes(plan, ROLE_INPUT), &run->inputs));
    TRY(arena_need(given->arena, &given->arena->scratch, named_scratch_bytes(plan)));
    *trial = (Trial){.device = &given->arena->device,
                     .plan = plan,
                     .graphs = given->job.graphs,
                     .cuts = given->cuts->items,
                     .cut_count = given->cuts->count,
                     .initial_state = given->initial_state->data,
                     .inputs = run->inputs.data,
                     .scratch_bytes = given->arena->scratch.bytes};
    TRY(trial_open(pool, trial));
    TRY(memory_file_create(trial->item_count * sizeof(Summary), &run->first));
    const double start = clock_now();
    TRY(trial_run(trial, call_plain, run, true, result_at(run, &run->first, 0)));
    run->time_limit = 120 + 20 * (clock_now() - start);
    run->has_inputs = true;
    TRY(check_inputs_differ(run));
    TRY(comparison_start(pool, trial->items, trial->item_count, &run->comparison));
    TRY(comparison_add(&run->comparison, SIDE_PLAIN, result_at(run, &run->first, 0)));
    TRY(comparison_check_numbers(&run->comparison));
    return try_pruned_and_whole(pool, run);
}

Status verify(Pool *pool, Verification *verification) {
    Run run = {.given = verification};
    const Status status = try_all(pool, &run);
    trial_close(&run.trial);
    memory_file_free(&run.inputs);
    memory_file_free(&run.first);
    memory_file_free(&run.others);
    return status;
}
