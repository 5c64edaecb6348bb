// A trial: three rounds of calls from one state, made either by the plain step or by a replay.
#pragma once

#include "aot/record/verify/cuts.h"
#include "aot/record/verify/summary.h"
#include "aot/record/verify/transfer.h"

enum { TRIAL_ROUNDS = 3 };
#define TRIAL_SEED UINT64_C(0x1badc0de5eed)

// Host memory that a child process can map too. A zeroed one can be freed.
typedef struct {
    int descriptor;
    uint8_t *data;
    size_t size;
} MemoryFile;

Status memory_file_create(size_t size, MemoryFile *file);
// Takes the descriptor over.
Status memory_file_open(int descriptor, MemoryFile *file);
void memory_file_free(MemoryFile *file);

typedef enum { ITEM_CUT, ITEM_OUTPUT, ITEM_PARAMETER, ITEM_STATE, ITEM_KIND_COUNT } ItemKind;

// One thing that is compared: a tensor of a cut or an output, in one call, or a tensor of the state
// at the end.
typedef struct {
    const char *name;
    ItemKind kind;
    Type type;
    size_t call;
    uint64_t address, bytes; // in the recording
    // How far on in the list a cut's tensor is in the next round, or from the last in the first. It
    // is 0 for other kinds.
    ptrdiff_t twin;
} Item;

// Fill in all down to `scratch_bytes`, and open it. It can be closed whether or not that went well.
typedef struct {
    const Device *device;
    const Plan *plan;
    const char **graphs; // in the order of their calls
    const Cut *cuts;
    size_t cut_count;
    const uint8_t *initial_state;
    uint8_t *inputs;        // call by call, each in order of name
    uint64_t scratch_bytes; // that have memory behind them

    Transfers transfers;
    Item *items; // in the order in which a trial comes to them
    size_t item_count;
    // Of the trial in progress.
    Summary *result;
    bool is_first;
    size_t call, next_item, next_cut;
} Trial;

size_t trial_calls(const Plan *plan);
// The bytes of one call's tensors of that role.
uint64_t trial_role_bytes(const Plan *plan, Role role);
// Lists the items. Both need the context to be current.
Status trial_open(Pool *pool, Trial *trial);
void trial_close(Trial *trial);

// The scratch has been poisoned. Inputs are to be filled and the call made, with a trial_cut at
// each of its graph's cuts; its work needn't be done.
typedef Status TrialCall(void *context, Trial *trial, size_t call);
// `result` gets a summary of each item. Unless this is the first trial, it must hold the first's
// result, from which the limits of the summaries and the sizes of the noise are taken.
Status trial_run(Trial *trial, TrialCall *make_call, void *context, bool is_first, Summary *result);

// What trial_run does before the first call, and before each. The context must have no work.
Status trial_reset_state(const Trial *trial);
Status trial_poison(const Trial *trial);

// The cut that the call in progress comes to next, or NULL if it has passed them all.
const Cut *trial_next_cut(const Trial *trial);
// Waits for the context's work, summarises the tensors and replaces them with noise. `reached` must
// be that next cut, but may have its tensors at other addresses.
Status trial_cut(Trial *trial, const Cut *reached);

// Moves one call's inputs from the device to the trial's store, or back.
Status trial_save_inputs(const Trial *trial, size_t call);
Status trial_load_inputs(const Trial *trial, size_t call);
