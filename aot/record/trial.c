#include "aot/record/trial.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "aot/record/state.h"
#include "aot/record/transfer.h"

// As a float of any width this is a NaN, and as an index it is out of bounds.
enum { POISON = 0xff };

// One byte more is mapped, because a mapping can't be empty.
Status sheet_open(int descriptor, Sheet *sheet) {
    struct stat info;
    void *data = fstat(descriptor, &info) == 0
                     ? mmap(NULL, (size_t)info.st_size + 1, PROT_READ | PROT_WRITE, MAP_SHARED,
                            descriptor, 0)
                     : MAP_FAILED;
    if (data == MAP_FAILED) {
        failure_set(errno, "cannot map host memory for verification");
        close(descriptor);
        return STATUS_ENVIRONMENT;
    }
    *sheet = (Sheet){descriptor, data, (size_t)info.st_size};
    return STATUS_OK;
}

Status sheet_create(size_t size, Sheet *sheet) {
    const int descriptor = memfd_create("megaaot", MFD_CLOEXEC);
    if (descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0)
        return sheet_open(descriptor, sheet);
    failure_set(errno, "cannot get %zu bytes of host memory for verification", size);
    if (descriptor >= 0) close(descriptor);
    return STATUS_ENVIRONMENT;
}

void sheet_free(Sheet *sheet) {
    if (!sheet->data) return;
    munmap(sheet->data, sheet->size + 1);
    close(sheet->descriptor);
    *sheet = (Sheet){0};
}

size_t trial_calls(const Plan *plan) { return TRIAL_ROUNDS * plan->graph_count; }

uint64_t trial_role_bytes(const Plan *plan, Role role) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].role == role) total += tensor_bytes(&plan->tensors[i]);
    return total;
}

uint64_t trial_result_bytes(const Plan *plan) {
    size_t count = 0;
    for (const Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count;
         tensor++)
        count += tensor->role == ROLE_OUTPUT ? trial_calls(plan) : tensor->region == STATE_REGION;
    return count * sizeof(Summary);
}

static CUdeviceptr address_of(const Plan *plan, const Tensor *tensor) {
    return plan->regions[tensor->region].address + tensor->offset;
}

static Status move_inputs(const Trial *trial, bool to_host, size_t call) {
    const Plan *plan = trial->plan;
    uint8_t *store = trial->inputs + call * trial_role_bytes(plan, ROLE_INPUT);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        if (tensor->role != ROLE_INPUT) continue;
        const CUdeviceptr address = address_of(plan, tensor);
        // One in a saved area has to last from the first graph, as it will in training.
        const bool lasts =
            plan->regions[tensor->region].kind == REGION_SAVED && call % plan->graph_count;
        if (!lasts)
            TRY(to_host ? transfer_to_host(trial->device, store, address, tensor_bytes(tensor))
                        : transfer_to_device(trial->device, address, store, tensor_bytes(tensor)));
        store += tensor_bytes(tensor);
    }
    return STATUS_OK;
}

Status trial_save_inputs(const Trial *trial, size_t call) { return move_inputs(trial, true, call); }

Status trial_load_inputs(const Trial *trial, size_t call) {
    return move_inputs(trial, false, call);
}

typedef struct {
    const Trial *trial;
    const Tensor **tensors;
    Summary *summaries;
} Summing;

static Status summarise_one(void *context, size_t index, uint8_t *buffer) {
    const Summing *summing = context;
    const Tensor *tensor = summing->tensors[index];
    const CUdeviceptr address = address_of(summing->trial->plan, tensor);
    Summary *summary = &summing->summaries[index];
    *summary = (Summary){0};
    for (uint64_t done = 0, bytes = tensor_bytes(tensor); done < bytes; done += TRANSFER_BYTES) {
        const size_t size = bytes - done < TRANSFER_BYTES ? bytes - done : TRANSFER_BYTES;
        TRY(CUDA(&summing->trial->device->driver, cuMemcpyDtoH, buffer, address + done, size));
        summary_add(summary, tensor->type, (Bytes){buffer, size});
    }
    return STATUS_OK;
}

// Of the outputs, or else of the state. Moves `result` past them.
static Status summarise(const Trial *trial, bool outputs, Summary **result) {
    const Plan *plan = trial->plan;
    Pool pool = {0};
    Summing summing = {.trial = trial, .summaries = *result};
    size_t count = 0;
    NEW(&pool, summing.tensors, plan->tensor_count);
    for (const Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count;
         tensor++)
        if (outputs ? tensor->role == ROLE_OUTPUT : tensor->region == STATE_REGION)
            summing.tensors[count++] = tensor;
    const Status status = transfer_each(trial->device, count, summarise_one, &summing);
    pool_free(&pool);
    *result += count;
    return status;
}

Status trial_run(const Trial *trial, TrialCall *make_call, void *context, Summary *result) {
    const Region *state = &trial->plan->regions[STATE_REGION],
                 *scratch = &trial->plan->regions[SCRATCH_REGION];
    const Region *saved = plan_region(trial->plan, REGION_SAVED);
    TRY(transfer_to_device(trial->device, state->address, trial->initial_state, state->size));
    for (size_t call = 0; call < trial_calls(trial->plan); call++) {
        TRY(device_fill(trial->device, scratch->address, POISON, trial->scratch_bytes));
        if (saved && call % trial->plan->graph_count == 0)
            TRY(device_fill(trial->device, saved->address, POISON, saved->size));
        TRY(make_call(context, trial, call));
        TRY(summarise(trial, true, &result));
    }
    return summarise(trial, false, &result);
}
