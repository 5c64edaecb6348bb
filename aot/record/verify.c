#include "aot/record/verify.h"

#include <string.h>

#include "aot/record/compare.h"
#include "base/clock.h"

// Two trials can make a gap look smaller than it is. So a disagreement is tried again, with more
// plain trials and a new replay, which a wrong recording fails every time.
enum { ATTEMPTS = 3, EXTRA_TRIALS = 3 };

typedef struct {
    Verification *given;
    Trial trial;
    Sheet inputs, reference, first_replay, other;
    double time_limit;
    bool has_inputs;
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

// With one batch three times over, an input that the graph ignores would go unnoticed.
static Status check_inputs_differ(const Run *run) {
    const size_t round = run->inputs.size / TRIAL_ROUNDS;
    if (round == 0 || memcmp(run->inputs.data, run->inputs.data + round, 2 * round) != 0)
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

static Status replay(Pool *pool, const Run *run, const Sheet *result) {
    Verification *given = run->given;
    const Status status = replay_in_child(
        pool, given->settings, given->job,
        (ReplaySheets){given->initial_state, &run->inputs, result}, run->time_limit);
    if (status == STATUS_INVALID)
        return disagreement(given, "the recording fails in a fresh process: ", "");
    if (status) failure_prefix("cannot verify the recording in a second process: ");
    return status;
}

static Status try_all(Pool *pool, Run *run) {
    Verification *given = run->given;
    const Plan *plan = given->plan;
    TRY(sheet_create(trial_calls(plan) * trial_role_bytes(plan, ROLE_INPUT), &run->inputs));
    TRY(sheet_create(trial_result_bytes(plan), &run->reference));
    TRY(sheet_create(trial_result_bytes(plan), &run->other));
    run->trial = (Trial){given->device, plan, given->job.graphs, given->initial_state->data,
                         run->inputs.data};
    const double start = clock_now();
    TRY(trial_run(&run->trial, call_plain, run, run->reference.data));
    run->time_limit = 120 + 20 * (clock_now() - start);
    run->has_inputs = true;
    TRY(check_inputs_differ(run));
    Comparison comparison, replays = {0};
    TRY(comparison_list(pool, plan, run->reference.data, &comparison));
    TRY(comparison_check_numbers(&comparison));
    Status status = STATUS_INVALID;
    for (int attempt = 0; attempt < ATTEMPTS && status == STATUS_INVALID; attempt++) {
        for (int i = 0; i < (attempt ? EXTRA_TRIALS : 1); i++) {
            TRY(trial_run(&run->trial, call_plain, run, run->other.data));
            comparison_add(&comparison, run->other.data);
        }
        const bool has_gap = !comparison_is_exact(&comparison);
        if (has_gap && !run->first_replay.data) {
            TRY(sheet_create(trial_result_bytes(plan), &run->first_replay));
            TRY(replay(pool, run, &run->first_replay));
            TRY(comparison_list(pool, plan, run->first_replay.data, &replays));
        }
        TRY(replay(pool, run, &run->other));
        if (has_gap) comparison_add(&replays, run->other.data);
        status = comparison_judge(&comparison, run->other.data);
        if (!status && has_gap) status = comparison_check_gap(&comparison, &replays);
    }
    if (status != STATUS_INVALID) return status;
    return disagreement(given, "the recording doesn't do what the plain step does: ",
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
