#include "aot/record/trial.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "aot/record/state.h"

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
    return plan->regions[STATE_REGION].size +
           trial_calls(plan) * trial_role_bytes(plan, ROLE_OUTPUT);
}

static Status move(const Device *device, bool to_host, uint8_t *host, CUdeviceptr address,
                   uint64_t bytes) {
    if (bytes == 0) return STATUS_OK;
    return to_host ? CUDA(&device->driver, cuMemcpyDtoH, host, address, bytes)
                   : CUDA(&device->driver, cuMemcpyHtoD, address, host, bytes);
}

static Status move_role(const Trial *trial, Role role, bool to_host, uint8_t *store, size_t call) {
    const Plan *plan = trial->plan;
    store += call * trial_role_bytes(plan, role);
    TRY(device_synchronise(trial->device));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        if (tensor->role != role) continue;
        TRY(move(trial->device, to_host, store,
                 plan->regions[tensor->region].address + tensor->offset, tensor_bytes(tensor)));
        store += tensor_bytes(tensor);
    }
    return device_synchronise(trial->device);
}

Status trial_save_inputs(const Trial *trial, size_t call) {
    return move_role(trial, ROLE_INPUT, true, trial->inputs, call);
}

Status trial_load_inputs(const Trial *trial, size_t call) {
    return move_role(trial, ROLE_INPUT, false, trial->inputs, call);
}

Status trial_run(const Trial *trial, TrialCall *make_call, void *context, uint8_t *result) {
    const Region *state = &trial->plan->regions[STATE_REGION],
                 *scratch = &trial->plan->regions[SCRATCH_REGION];
    TRY(device_synchronise(trial->device));
    TRY(move(trial->device, false, (uint8_t *)trial->initial_state, state->address, state->size));
    TRY(device_synchronise(trial->device));
    for (size_t call = 0; call < trial_calls(trial->plan); call++) {
        TRY(device_fill(trial->device, scratch->address, POISON, scratch->size));
        TRY(make_call(context, trial, call));
        TRY(move_role(trial, ROLE_OUTPUT, true, result + state->size, call));
    }
    return move(trial->device, true, result, state->address, state->size);
}
