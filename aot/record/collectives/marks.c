#include "aot/record/collectives/marks.h"

#include <string.h>

#include "aot/record/capture/capture.h"
#include "aot/record/state.h"

Status marks_open(const Device *device, Marks *marks) {
    *marks = (Marks){.device = device, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return CUDA(&device->driver, cuMemAlloc, &marks->word, sizeof(uint32_t));
}

void marks_free(Marks *marks) {
    if (marks->word) marks->device->driver.cuMemFree(marks->word);
    pool_free(&marks->pool);
}

Status mark_from_public(const megaaot_collective *given, size_t given_size, Mark *mark) {
    // The first two are in the order of Reduction.
    static const char *const operations[] = {"sum", "average", "broadcast", NULL};
    if (given_size < sizeof *given)
        return FAILURE(STATUS_INVALID, "collective_size must be sizeof(megaaot_collective)");
    *mark = (Mark){.collective = {.communicator = given->communicator ? given->communicator : WORLD,
                                  .from = LIVE_ADDRESS(given->data),
                                  .to = LIVE_ADDRESS(given->data)},
                   .contents = given->contents ? given->contents : ""};
    Collective *collective = &mark->collective;
    uint32_t operation;
    TRY(find_word(operations, "operation", given->operation, &operation));
    TRY(find_word(type_names, "type", given->type, &collective->type));
    if (given->bytes % type_size(collective->type))
        return FAILURE(STATUS_INVALID, "%zu bytes are not a whole number of %s", given->bytes,
                       given->type);
    collective->count = given->bytes / type_size(collective->type);
    if (operation > REDUCE_AVERAGE)
        collective->kind = COLLECTIVE_BROADCAST;
    else
        collective->reduction = operation;
    return collective_check(collective);
}

// The thread of a backward pass may have no context yet.
Status marks_capturing(const Marks *marks, CUstream stream, bool *is_capturing) {
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    bool pushed;
    Status status = device_enter(marks->device, &pushed);
    if (!status) status = CUDA(&marks->device->driver, cuStreamIsCapturing, stream, &state);
    device_leave(marks->device, pushed);
    *is_capturing = state != CU_STREAM_CAPTURE_STATUS_NONE;
    return status;
}

// Numbers start at 1, because a driver may turn a memset of four equal bytes into one of bytes.
static Status add(Marks *marks, Mark mark, CUstream stream) {
    if (!mark.is_join) {
        NEED(mark.collective.communicator =
                 pool_string(&marks->pool, mark.collective.communicator));
        NEED(mark.contents = pool_string(&marks->pool, mark.contents));
    }
    APPEND(&marks->pool, marks->items, marks->count, mark);
    return CUDA(&marks->device->driver, cuMemsetD32Async, marks->word, (uint32_t)marks->count, 1,
                stream);
}

Status marks_add(Marks *marks, Mark mark, CUstream stream) {
    bool pushed;
    HOLD_MUTEX(&marks->mutex);
    Status status = device_enter(marks->device, &pushed);
    if (!status) status = add(marks, mark, stream);
    device_leave(marks->device, pushed);
    return status;
}
