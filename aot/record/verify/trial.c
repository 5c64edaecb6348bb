#include "aot/record/verify/trial.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "aot/record/state.h"
#include "aot/record/verify/noise.h"

// As a float of any width this is a NaN, and as an index it is out of bounds.
enum { POISON = 0xff };

// The size of the noise for a tensor of zeros.
static const double noise_for_zeros = 1e-3;

// One byte more is mapped, because a mapping can't be empty.
Status memory_file_open(int descriptor, MemoryFile *file) {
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
    *file = (MemoryFile){descriptor, data, (size_t)info.st_size};
    return STATUS_OK;
}

Status memory_file_create(size_t size, MemoryFile *file) {
    const int descriptor = memfd_create("megaaot", MFD_CLOEXEC);
    if (descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0)
        return memory_file_open(descriptor, file);
    failure_set(errno, "cannot get %zu bytes of host memory for verification", size);
    if (descriptor >= 0) close(descriptor);
    return STATUS_ENVIRONMENT;
}

void memory_file_free(MemoryFile *file) {
    if (!file->data) return;
    munmap(file->data, file->size + 1);
    close(file->descriptor);
    *file = (MemoryFile){0};
}

size_t trial_calls(const Plan *plan) { return TRIAL_ROUNDS * plan->graph_count; }

uint64_t trial_role_bytes(const Plan *plan, Role role) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].role == role) total += tensor_bytes(&plan->tensors[i]);
    return total;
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
            TRY(to_host
                    ? transfer_to_host(&trial->transfers, store, address, tensor_bytes(tensor))
                    : transfer_to_device(&trial->transfers, address, store, tensor_bytes(tensor)));
        store += tensor_bytes(tensor);
    }
    return STATUS_OK;
}

Status trial_save_inputs(const Trial *trial, size_t call) { return move_inputs(trial, true, call); }

Status trial_load_inputs(const Trial *trial, size_t call) {
    return move_inputs(trial, false, call);
}

static bool is_of_call(const Trial *trial, const Cut *cut, size_t call) {
    return strcmp(cut->graph, trial->graphs[call % trial->plan->graph_count]) == 0;
}

static Status list_tensor(Pool *pool, Trial *trial, const Tensor *tensor, ItemKind kind,
                          size_t call) {
    APPEND(pool, trial->items, trial->item_count,
           (Item){tensor->name, kind, tensor->type, call, address_of(trial->plan, tensor),
                  tensor_bytes(tensor), 0});
    return STATUS_OK;
}

static Status list_cut(Pool *pool, Trial *trial, const Cut *cut, size_t call) {
    for (const CutTensor *one = cut->tensors; one < cut->tensors + cut->tensor_count; one++)
        if (one->address)
            APPEND(pool, trial->items, trial->item_count,
                   (Item){one->name, ITEM_CUT, one->type, call, one->address, one->bytes, 0});
    return STATUS_OK;
}

// Every round has the same items, and none of the state's is listed yet.
static void link_twins(Trial *trial) {
    const ptrdiff_t count = (ptrdiff_t)trial->item_count, round = count / TRIAL_ROUNDS;
    for (ptrdiff_t i = 0; i < count; i++)
        if (trial->items[i].kind == ITEM_CUT) trial->items[i].twin = (i + round) % count - i;
}

void trial_close(Trial *trial) { transfers_unpin(&trial->transfers); }

Status trial_open(Pool *pool, Trial *trial) {
    trial->transfers = (Transfers){.device = trial->device};
    transfers_pin(&trial->transfers);
    const Plan *plan = trial->plan;
    const Tensor *end = plan->tensors + plan->tensor_count;
    for (size_t call = 0; call < trial_calls(plan); call++) {
        for (size_t i = 0; i < trial->cut_count; i++)
            if (is_of_call(trial, &trial->cuts[i], call))
                TRY(list_cut(pool, trial, &trial->cuts[i], call));
        for (const Tensor *tensor = plan->tensors; tensor < end; tensor++)
            if (tensor->role == ROLE_OUTPUT)
                TRY(list_tensor(pool, trial, tensor, ITEM_OUTPUT, call));
    }
    link_twins(trial);
    for (const Tensor *tensor = plan->tensors; tensor < end; tensor++)
        if (tensor->region == STATE_REGION)
            TRY(list_tensor(pool, trial, tensor,
                            tensor->role == ROLE_PARAMETER ? ITEM_PARAMETER : ITEM_STATE,
                            trial_calls(plan)));
    return STATUS_OK;
}

// The work on the next items, which is shared out among threads.
typedef struct {
    const Trial *trial;
    const uint64_t *addresses; // for each, if they aren't the recording's
} Summing;

typedef enum { READ_HISTOGRAM, READ_DIGEST, READ_SUMMARY } Reading;

static size_t piece_at(const Item *item, uint64_t done) {
    return item->bytes - done < TRANSFER_BYTES ? item->bytes - done : TRANSFER_BYTES;
}

static Status read_item(const Trial *trial, const Item *item, uint8_t *buffer, Reading reading,
                        void *into) {
    for (uint64_t done = 0; done < item->bytes; done += TRANSFER_BYTES) {
        const Bytes piece = {buffer, piece_at(item, done)};
        TRY(CUDA(&trial->device->driver, cuMemcpyDtoH, buffer, item->address + done, piece.size));
        if (reading == READ_HISTOGRAM) histogram_add(into, item->type, piece);
        if (reading == READ_DIGEST) *(Digest *)into = summary_next_digest(*(Digest *)into, piece);
        if (reading == READ_SUMMARY) summary_add(into, item->type, piece);
    }
    return STATUS_OK;
}

static Status summarise(const Trial *trial, const Item *item, uint8_t *buffer, Summary *summary) {
    TierLimits limits = summary->limits;
    if (trial->is_first) {
        Histogram histogram = {{0}};
        TRY(read_item(trial, item, buffer, READ_HISTOGRAM, &histogram));
        limits = histogram_limits(&histogram);
    } else if (item->kind != ITEM_CUT) {
        // Most of these repeat bit for bit, and then the first trial's summary can stay.
        Digest digest = {{0}};
        TRY(read_item(trial, item, buffer, READ_DIGEST, &digest));
        if (digest_equal(digest, summary->digest)) return STATUS_OK;
    }
    *summary = (Summary){.limits = limits};
    return read_item(trial, item, buffer, READ_SUMMARY, summary);
}

// Noise is as large as the first trial's values, so that the update is as large as a real one. This
// is 0 if those weren't finite: an overflow must reach the update, which may skip it or be spoilt.
static double noise_size(const Item *item, const Summary *first) {
    const uint64_t count = item->bytes / type_size(item->type);
    const double norm = summary_norm(first, 0);
    if (first->non_finite || !isfinite(norm)) return 0;
    return norm > 0 ? norm / sqrt((double)count) : noise_for_zeros;
}

static Status handle_item(void *context, size_t index, uint8_t *buffer) {
    const Summing *summing = context;
    const Trial *trial = summing->trial;
    const size_t number = trial->next_item + index;
    Item item = trial->items[number];
    Summary *summary = &trial->result[number];
    if (item.kind != ITEM_CUT) return summarise(trial, &item, buffer, summary);
    item.address = summing->addresses[index];
    double size = trial->is_first ? 0 : noise_size(&item, summary);
    TRY(summarise(trial, &item, buffer, summary));
    if (trial->is_first) size = noise_size(&item, summary);
    for (uint64_t done = 0; size > 0 && done < item.bytes; done += TRANSFER_BYTES) {
        noise_fill(buffer, piece_at(&item, done), item.type, size,
                   (uint64_t)number << 32 | done / TRANSFER_BYTES);
        TRY(CUDA(&trial->device->driver, cuMemcpyHtoD, item.address + done, buffer,
                 piece_at(&item, done)));
    }
    return STATUS_OK;
}

static Status handle_items(Trial *trial, size_t count, const uint64_t *addresses) {
    TRY(transfer_each(&trial->transfers, count, handle_item, &(Summing){trial, addresses}));
    trial->next_item += count;
    return STATUS_OK;
}

const Cut *trial_next_cut(const Trial *trial) {
    for (size_t i = trial->next_cut; i < trial->cut_count; i++)
        if (is_of_call(trial, &trial->cuts[i], trial->call)) return &trial->cuts[i];
    return NULL;
}

static Status other_cuts(const Trial *trial, const char *who, const Cut *cut) {
    return FAILURE(
        STATUS_INVALID,
        "the recording doesn't do what the plain step does: in call %zu, %s has a cut "
        "before the update of '%s' that the other doesn't have; make the step update the "
        "same parameters at every call, captured or not",
        trial->call + 1, who, cut->tensor_count ? cut->tensors[0].name : "");
}

static bool is_same_cut(const Cut *a, const Cut *b) {
    if (a->tensor_count != b->tensor_count) return false;
    for (size_t i = 0; i < a->tensor_count; i++)
        if (strcmp(a->tensors[i].name, b->tensors[i].name) != 0 ||
            a->tensors[i].type != b->tensors[i].type || a->tensors[i].bytes != b->tensors[i].bytes)
            return false;
    return true;
}

Status trial_cut(Trial *trial, const Cut *reached) {
    const Cut *expected = trial_next_cut(trial);
    if (!expected || !is_same_cut(expected, reached))
        return other_cuts(trial, "the plain step", reached);
    trial->next_cut = (size_t)(expected - trial->cuts) + 1;
    LOCAL_POOL(pool);
    uint64_t *addresses;
    size_t count = 0;
    NEW(&pool, addresses, reached->tensor_count);
    for (size_t i = 0; i < reached->tensor_count; i++)
        if (expected->tensors[i].address) addresses[count++] = reached->tensors[i].address;
    return handle_items(trial, count, addresses);
}

// The outputs of the call in progress, or after the last call the state.
static Status handle_rest(Trial *trial) {
    size_t end = trial->next_item;
    while (end < trial->item_count && trial->items[end].call == trial->call) end++;
    return handle_items(trial, end - trial->next_item, NULL);
}

Status trial_reset_state(const Trial *trial) {
    const Region *state = &trial->plan->regions[STATE_REGION];
    return transfer_to_device(&trial->transfers, state->address, trial->initial_state, state->size);
}

Status trial_poison(const Trial *trial) {
    const Region *scratch = &trial->plan->regions[SCRATCH_REGION],
                 *saved = plan_region(trial->plan, REGION_SAVED);
    TRY(device_fill(trial->device, scratch->address, POISON, trial->scratch_bytes));
    if (!saved || trial->call % trial->plan->graph_count) return STATUS_OK;
    return device_fill(trial->device, saved->address, POISON, saved->size);
}

Status trial_run(Trial *trial, TrialCall *make_call, void *context, bool is_first,
                 Summary *result) {
    trial->result = result;
    trial->is_first = is_first;
    trial->next_item = 0;
    TRY(trial_reset_state(trial));
    for (trial->call = 0; trial->call < trial_calls(trial->plan); trial->call++) {
        TRY(trial_poison(trial));
        trial->next_cut = 0;
        TRY(make_call(context, trial, trial->call));
        const Cut *missed = trial_next_cut(trial);
        if (missed) return other_cuts(trial, "the graph", missed);
        TRY(handle_rest(trial));
    }
    return handle_rest(trial);
}
