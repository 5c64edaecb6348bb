// A trial: three rounds of calls from one state, made either by the plain step or by a replay.
#ifndef AOT_RECORD_TRIAL_H
#define AOT_RECORD_TRIAL_H

#include "aot/record/summary.h"

enum { TRIAL_ROUNDS = 3 };
#define TRIAL_SEED UINT64_C(0x1badc0de5eed)

// Host memory that a child process can map too. A zeroed one can be freed.
typedef struct {
    int descriptor;
    uint8_t *data;
    size_t size;
} Sheet;

Status sheet_create(size_t size, Sheet *sheet);
// Takes the descriptor over.
Status sheet_open(int descriptor, Sheet *sheet);
void sheet_free(Sheet *sheet);

// Inputs are kept call by call, each in order of name. A result is a summary of each output
// likewise, and then of each tensor of the state.
typedef struct {
    const Device *device;
    const Plan *plan;
    const char **graphs; // in the order of their calls
    const uint8_t *initial_state;
    uint8_t *inputs;
    uint64_t scratch_bytes; // that have memory behind them
} Trial;

size_t trial_calls(const Plan *plan);
// The bytes of one call's tensors of that role.
uint64_t trial_role_bytes(const Plan *plan, Role role);
uint64_t trial_result_bytes(const Plan *plan);

// The scratch has been poisoned. Inputs are to be filled and the call made; its work needn't be
// done.
typedef Status TrialCall(void *context, const Trial *trial, size_t call);
Status trial_run(const Trial *trial, TrialCall *make_call, void *context, Summary *result);

// Moves one call's inputs from the device to the trial's store, or back.
Status trial_save_inputs(const Trial *trial, size_t call);
Status trial_load_inputs(const Trial *trial, size_t call);

#endif
